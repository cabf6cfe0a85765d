//! One island, as a node that the runtime runs.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result};
use millstone_graph::{Graph, Host, Program, Tensor, Type};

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
    program: Program,
    /// The runtime's number for each of the program's inputs.
    inputs: Vec<usize>,
    session: Arc<Session>,
}

impl Kernel {
    /// For the nodes of `graph`, whose inputs and outputs are those of `fused`.
    pub fn compile(session: &Arc<Session>, graph: &api::Graph, fused: &api::Node) -> Result<Self> {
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
        let program = translation.graph.compile(&outputs, &session.runtime)?;
        Ok(Self {
            version: api::VERSION,
            create_state,
            compute,
            release_state,
            program,
            inputs,
            session: session.clone(),
        })
    }

    fn run(&self, context: &KernelContext) -> Result<()> {
        let input = |&index: &usize| {
            let mut value = None;
            check(api::input(context, index, &mut value))?;
            // SAFETY: a run keeps none of its inputs.
            unsafe { model::tensor(value.context("an input is missing")?) }
        };
        let inputs = || self.inputs.iter().map(input).collect::<Result<Vec<_>>>();
        self.session.first_run.call_once(millstone_graph::release_free_memory);
        let pool = self.session.census.pool(context);
        if self.session.profiles {
            let [traced, timed] = [true, false].map(|traces| self.program.profile(inputs()?, Some(&pool), traces));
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
        self.program.run(inputs()?, Some(&pool), &mut Outputs(context))
    }
}

extern "system" fn create_state(_: &Kernel, _: *mut c_void, state: &mut *mut c_void) -> Status {
    *state = std::ptr::null_mut();
    None
}

extern "system" fn release_state(_: &Kernel, _: *mut c_void) {}

extern "system" fn compute(kernel: &Kernel, _: *mut c_void, context: &KernelContext) -> Status {
    guarded(|| kernel.run(context))
}

struct Outputs<'a>(&'a KernelContext);

impl Host for Outputs<'_> {
    fn output(&mut self, index: usize, _: Type, dims: &[usize]) -> Result<Tensor> {
        let (dims, mut value) = (Vec::from_iter(dims.iter().map(|&len| len as i64)), None);
        // SAFETY: the runtime reads so many dimensions. A run keeps none of its outputs.
        unsafe {
            check(api::output(self.0, index, dims.as_ptr(), dims.len(), &mut value))?;
            model::tensor(value.context("an output is missing")?)
        }
    }
}
