//! A compiled graph.

use std::array;
use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use millstone::Executor;
use smallvec::SmallVec;

use crate::graph::{Fused, Node, Value};
use crate::operators::{Call, Context, Host, Inputs, Outputs, Runtime, Serial, Stage, Trace};
use crate::tensor::{Layout, Tensor, Type};

/// A node whose values are places: first the program's constants, and then the slots of a run.
#[derive(Debug)]
pub struct Instruction {
    pub node: Node,
    /// For each of its outputs, which of the program's that is.
    pub targets: SmallVec<[Option<usize>; 1]>,
    /// The slots that it is the last to read.
    pub frees: SmallVec<[usize; 2]>,
}

/// Operators with their weights packed, for inputs of any shape. Any number of threads can run it at once.
#[derive(Debug)]
pub struct Program {
    pub(crate) constants: Vec<Tensor>,
    /// They take the first slots.
    pub(crate) inputs: Vec<Type>,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) slots: usize,
    pub(crate) runtime: Runtime,
}

/// One operator's part in a run.
#[derive(Clone, Debug)]
pub struct Profile {
    /// That of the model's node.
    pub name: String,
    /// Those of its first output.
    pub dims: Vec<usize>,
    /// It is empty if the run was not traced.
    pub trace: Trace,
    /// Tracing adds to it.
    pub time: Duration,
}

/// A host that only gives memory.
struct Heap(Vec<Option<Tensor>>);

impl Host for Heap {
    fn output(&mut self, index: usize, kind: Type, dims: &[usize]) -> Result<Tensor> {
        let tensor = self.0[index].insert(Tensor::allocate(kind, Layout::dense(dims), None)?);
        // SAFETY: the tensor stays here, untouched, until the run is over.
        unsafe { Tensor::of_host(kind, dims, tensor.address(), None) }
    }
}

impl Program {
    /// Runs it on these threads, into the host's tensors.
    pub fn run(&self, inputs: Vec<Tensor>, executor: Option<&dyn Executor>, host: &mut dyn Host) -> Result<()> {
        self.execute(inputs, &Context::new(&self.runtime, executor.unwrap_or(&Serial), host, self.outputs.len()), None)
    }

    /// Runs it on the calling thread, into new tensors.
    pub fn evaluate(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut heap = Heap(vec![None; self.outputs.len()]);
        self.run(inputs, None, &mut heap)?;
        Ok(heap.0.into_iter().flatten().collect())
    }

    /// Runs it, and gives each operator's time, and if it `traces`, what each called.
    pub fn profile(&self, inputs: Vec<Tensor>, executor: Option<&dyn Executor>, traces: bool) -> Result<Vec<Profile>> {
        let (mut heap, mut profiles) = (Heap(vec![None; self.outputs.len()]), Vec::new());
        let mut cx = Context::new(&self.runtime, executor.unwrap_or(&Serial), &mut heap, self.outputs.len());
        cx.trace = traces.then(RefCell::default);
        self.execute(inputs, &cx, Some(&mut profiles))?;
        Ok(profiles)
    }

    fn execute(&self, inputs: Vec<Tensor>, cx: &Context<'_>, mut profiles: Option<&mut Vec<Profile>>) -> Result<()> {
        ensure!(
            inputs.iter().map(Tensor::kind).eq(self.inputs.iter().copied()),
            "it takes {:?}, not {inputs:?}",
            self.inputs
        );
        let mut slots = Vec::with_capacity(self.slots);
        slots.extend(inputs.into_iter().map(Some));
        slots.resize_with(self.slots, || None);
        let mut start = profiles.is_some().then(Instant::now);
        let mut record = |name: &str, dims: &[usize]| {
            if let Some((profiles, start)) = profiles.as_mut().zip(start.as_mut()) {
                let (time, trace) = (start.elapsed(), cx.trace.as_ref().map(RefCell::take).unwrap_or_default());
                profiles.push(Profile { name: name.into(), dims: dims.into(), trace, time });
                *start = Instant::now();
            }
        };
        for instruction @ Instruction { node, frees, .. } in &self.instructions {
            let outputs = self.step(instruction, &slots, cx).with_context(|| format!("node `{}`", node.name))?;
            record(&node.name, outputs[0].dims());
            for (place, output) in node.outputs.iter().zip(outputs) {
                slots[place.0 - self.constants.len()] = Some(output);
            }
            frees.iter().for_each(|&slot| slots[slot] = None);
        }
        for (index, &place) in self.outputs.iter().enumerate().filter(|&(index, _)| !cx.is_delivered(index)) {
            let output = self.at(place, &slots).context("an output was not computed")?;
            cx.copy_whole(output, &mut cx.output(Some(index), output.kind(), Layout::dense(output.dims()))?)?;
            record("output", output.dims());
        }
        Ok(())
    }

    fn at<'a>(&'a self, place: Value, slots: &'a [Option<Tensor>]) -> Option<&'a Tensor> {
        self.constants.get(place.0).or_else(|| slots.get(place.0 - self.constants.len())?.as_ref())
    }

    fn step(
        &self,
        Instruction { node, targets, .. }: &Instruction,
        slots: &[Option<Tensor>],
        cx: &Context<'_>,
    ) -> Result<Outputs> {
        let at = |&place: &Value| self.at(place, slots);
        let (mut inputs, mut stages) = (Inputs::new(), SmallVec::<[_; 6]>::new());
        node.inputs.iter().for_each(|place| inputs.push(at(place)));
        for Fused { op, inputs, side } in &node.stages {
            stages.push(Stage { op, inputs: array::from_fn(|slot| at(inputs.get(slot)?)), side: *side });
        }
        node.op.run(Call { cx, inputs: &inputs, stages: &stages, targets })
    }
}
