//! A compiled graph.

use std::array;
use std::cell::{Cell, RefCell};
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
struct Heap<'a> {
    outputs: Vec<Option<Tensor>>,
    /// When the current operator started. Fresh pages are slow, and hosts keep theirs, so their time is left out.
    start: &'a Cell<Instant>,
}

impl Host for Heap<'_> {
    fn output(&mut self, index: usize, kind: Type, dims: &[usize]) -> Result<Tensor> {
        let asked = Instant::now();
        let tensor = self.outputs[index].insert(Tensor::allocate(kind, Layout::dense(dims), None)?);
        self.start.set(self.start.get() + asked.elapsed());
        // SAFETY: the tensor stays here, untouched, until the run is over.
        unsafe { Tensor::of_host(kind, dims, tensor.address(), None) }
    }
}

impl Program {
    /// Runs it on these threads, into the host's tensors.
    pub fn run(&self, inputs: Vec<Tensor>, executor: Option<&dyn Executor>, host: &mut dyn Host) -> Result<()> {
        self.execute(
            inputs,
            &Context::new(&self.runtime, executor.unwrap_or(&Serial), host, self.outputs.len()),
            &mut |_, _| {},
        )
    }

    /// Runs it on the calling thread, into new tensors.
    pub fn evaluate(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut heap = Heap { outputs: vec![None; self.outputs.len()], start: &Cell::new(Instant::now()) };
        self.run(inputs, None, &mut heap)?;
        Ok(heap.outputs.into_iter().flatten().collect())
    }

    /// Runs it, and gives each operator's time, and if it `traces`, what each called.
    pub fn profile(&self, inputs: Vec<Tensor>, executor: Option<&dyn Executor>, traces: bool) -> Result<Vec<Profile>> {
        let (start, mut profiles) = (Cell::new(Instant::now()), Vec::new());
        let mut heap = Heap { outputs: vec![None; self.outputs.len()], start: &start };
        let mut cx = Context::new(&self.runtime, executor.unwrap_or(&Serial), &mut heap, self.outputs.len());
        cx.trace = traces.then(RefCell::default);
        self.execute(inputs, &cx, &mut |name, output| {
            let (time, trace) = (start.get().elapsed(), cx.trace.as_ref().map(RefCell::take).unwrap_or_default());
            profiles.push(Profile { name: name.into(), dims: output.dims().into(), trace, time });
            start.set(Instant::now());
        })?;
        Ok(profiles)
    }

    /// `record` is told of each operator that has run, and of its first output.
    fn execute(&self, inputs: Vec<Tensor>, cx: &Context<'_>, record: &mut dyn FnMut(&str, &Tensor)) -> Result<()> {
        ensure!(
            inputs.iter().map(Tensor::kind).eq(self.inputs.iter().copied()),
            "it takes {:?}, not {inputs:?}",
            self.inputs
        );
        let mut slots = Vec::with_capacity(self.slots);
        slots.extend(inputs.into_iter().map(Some));
        slots.resize_with(self.slots, || None);
        for instruction @ Instruction { node, frees, .. } in &self.instructions {
            let outputs = self.step(instruction, &slots, cx).with_context(|| format!("node `{}`", node.name))?;
            record(&node.name, &outputs[0]);
            for (place, output) in node.outputs.iter().zip(outputs) {
                slots[place.0 - self.constants.len()] = Some(output);
            }
            frees.iter().for_each(|&slot| slots[slot] = None);
        }
        for (index, &place) in self.outputs.iter().enumerate().filter(|&(index, _)| !cx.is_delivered(index)) {
            let output = self.at(place, &slots).context("an output was not computed")?;
            cx.copy_whole(output, &mut cx.output(Some(index), output.kind(), Layout::dense(output.dims()))?)?;
            record("output", output);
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
