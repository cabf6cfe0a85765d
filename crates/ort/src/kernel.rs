//! One island, as a node that the runtime runs.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result};
use millstone_graph::{Graph, Host, Program, Tensor, Type, Value};
use smallvec::SmallVec;

use crate::api::{self, KernelContext, Status, check, guarded};
use crate::model::{self, Node, Translation};
use crate::provider::Session;

/// It starts as an `OrtNodeComputeInfo`.
#[repr(C)]
pub struct Kernel {
    version: u32,
    create_state: extern "system" fn(&Self, *mut c_void, &mut *mut c_void) -> Status,
    compute: extern "system" fn(&Self, *mut c_void, &KernelContext) -> Status,
    release_state: extern "system" fn(&Self, *mut c_void),
    /// With its outputs. It waits until the runtime has dropped the model's weights, so that each is freed once packed.
    graph: Mutex<Option<(Graph, Vec<Value>)>>,
    program: OnceLock<Program>,
    /// The runtime's number for each of the program's inputs.
    inputs: Vec<usize>,
    session: Arc<Session>,
}

impl Kernel {
    /// For the nodes of `graph`, whose inputs and outputs are those of `fused`.
    pub fn new(session: &Arc<Session>, graph: &api::Graph, fused: &api::Node) -> Result<Self> {
        let (fused, nodes) = (Node::new(fused)?, model::nodes(graph)?);
        let (mut translation, mut inputs) =
            (Translation::new(Graph::new().allow_winograd(session.allows_winograd)), Vec::new());
        for (index, input) in fused.inputs.iter().enumerate() {
            if let Some(input) = input.as_ref().filter(|input| !input.is_constant()) {
                translation.input(input)?;
                inputs.push(index);
            }
        }
        for node in &nodes {
            translation.add(node).with_context(|| format!("node `{}`", node.name))?;
        }
        let mut outputs = Vec::new();
        for output in fused.outputs.iter().flatten() {
            let value = translation.value(output)?;
            outputs.push(translation.graph.cast(value, output.kind()?)?);
        }
        Ok(Self {
            version: api::VERSION,
            create_state,
            compute,
            release_state,
            graph: Some((translation.graph, outputs)).into(),
            program: OnceLock::new(),
            inputs,
            session: session.clone(),
        })
    }

    fn compile(&self) -> Result<()> {
        if let Some((graph, outputs)) = self.graph.lock().unwrap_or_else(PoisonError::into_inner).take() {
            _ = self.program.set(graph.compile(&outputs, &self.session.runtime)?);
        }
        Ok(())
    }

    fn run(&self, context: &KernelContext) -> Result<()> {
        let program = self.program.get().context("the runtime did not prepare the node")?;
        let input = |&index: &usize| {
            let mut value = None;
            check(api::input(context, index, &mut value))?;
            // SAFETY: a run keeps none of its inputs.
            unsafe { model::tensor(value.context("an input is missing")?, None) }
        };
        let inputs = || self.inputs.iter().map(input).collect::<Result<Vec<_>>>();
        self.session.first_run.call_once(millstone_graph::release_free_memory);
        let pool = self.session.census.pool(context);
        if self.session.profiles {
            let [traced, timed] = [true, false].map(|traces| program.profile(inputs()?, Some(&pool), traces));
            for (own, timed) in traced?.iter().zip(timed?) {
                let (passes, kernels) = (own.trace.passes.join("+"), own.trace.kernels.join(" "));
                eprintln!(
                    "millstone\t{:.1}\t{passes}\t{:?}\t{:?}\t{kernels}",
                    timed.time.as_secs_f64() * 1e6,
                    own.dims,
                    own.name
                );
            }
        }
        program.run(inputs()?, Some(&pool), &mut Outputs(context))
    }
}

/// The runtime calls it in the last stage of making a session.
extern "system" fn create_state(kernel: &Kernel, _: *mut c_void, state: &mut *mut c_void) -> Status {
    *state = std::ptr::null_mut();
    guarded(|| kernel.compile())
}

extern "system" fn release_state(_: &Kernel, _: *mut c_void) {}

extern "system" fn compute(kernel: &Kernel, _: *mut c_void, context: &KernelContext) -> Status {
    guarded(|| kernel.run(context))
}

struct Outputs<'a>(&'a KernelContext);

impl Host for Outputs<'_> {
    fn output(&mut self, index: usize, _: Type, dims: &[usize]) -> Result<Tensor> {
        let (dims, mut value) = (SmallVec::<[_; 6]>::from_iter(dims.iter().map(|&len| len as i64)), None);
        // SAFETY: the runtime reads so many dimensions. A run keeps none of its outputs.
        unsafe {
            check(api::output(self.0, index, dims.as_ptr(), dims.len(), &mut value))?;
            model::tensor(value.context("an output is missing")?, None)
        }
    }
}
