//! What a running operator is given: its inputs, threads, memory, and the host that takes its outputs.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result, ensure};
use millstone::inventory::Operation;
use millstone::{DataType, Engine, Executor, Product, Routines, Scratch};
use smallvec::{SmallVec, smallvec};

use super::Op;
use super::memo::Memos;
use crate::tensor::{Layout, Spares, Tensor, Type};

/// What the programs of one model share: the memory of their intermediate tensors.
#[derive(Clone, Debug, Default)]
pub struct Runtime(Arc<Spares>);

impl Runtime {
    /// It keeps up to so many bytes between runs. The default keeps none.
    pub fn new(max_spare_bytes: usize) -> Self {
        Self(Arc::new(Spares::new(max_spare_bytes)))
    }
}

/// Where a program's outputs go.
pub trait Host {
    /// A row-major tensor that the program will fill, and that has no clone. Each is asked for once.
    fn output(&mut self, index: usize, kind: Type, dims: &[usize]) -> Result<Tensor>;
}

/// What one step of a program did.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Its passes over memory, such as `Linear`, `Map` and `Rearrange`.
    pub passes: Vec<&'static str>,
    /// millstone's kernels and routines.
    pub kernels: Vec<&'static str>,
}

/// The calling thread alone.
pub struct Serial;

impl Executor for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, _: usize, work: &(dyn Fn(usize) + Sync)) {
        work(0);
    }
}

/// The state of one run.
pub struct Context<'a> {
    pub executor: &'a dyn Executor,
    pub spares: Option<&'a Arc<Spares>>,
    host: Option<RefCell<&'a mut dyn Host>>,
    /// The outputs that the host has been asked for.
    delivered: RefCell<SmallVec<[bool; 16]>>,
    pub trace: Option<RefCell<Trace>>,
    pub memos: Memos,
}

impl<'a> Context<'a> {
    pub fn new(runtime: &'a Runtime, executor: &'a dyn Executor, host: &'a mut dyn Host, outputs: usize) -> Self {
        let (host, delivered) = (Some(host.into()), RefCell::new(smallvec![false; outputs]));
        Self { executor, spares: Some(&runtime.0), host, delivered, ..Self::detached() }
    }

    /// For work on constants.
    pub fn detached() -> Self {
        Self {
            executor: &Serial,
            spares: None,
            host: None,
            delivered: RefCell::default(),
            trace: None,
            memos: Memos::default(),
        }
    }

    pub fn allocate(&self, kind: Type, layout: Layout) -> Result<Tensor> {
        Tensor::allocate(kind, layout, self.spares)
    }

    /// The host's own tensor if this is one of the program's outputs and row-major, which saves a copy.
    pub fn output(&self, target: Option<usize>, kind: Type, layout: Layout) -> Result<Tensor> {
        let Some((index, host)) = target.zip(self.host.as_ref()).filter(|_| layout.is_dense()) else {
            return self.allocate(kind, layout);
        };
        self.delivered.borrow_mut()[index] = true;
        let tensor = host.borrow_mut().output(index, kind, layout.dims())?;
        ensure!((tensor.kind(), tensor.dims()) == (kind, layout.dims()), "the host gave {tensor:?} for an output");
        Ok(tensor)
    }

    pub fn is_delivered(&self, output: usize) -> bool {
        self.delivered.borrow()[output]
    }

    pub fn routines(&self) -> Routines<'a> {
        Routines::new().executor(self.executor)
    }

    /// Runs a product on the run's threads, and notes its kernel.
    pub fn product(&self, pass: &'static str, run: impl FnOnce(Product<'_>) -> Result<()>) -> Result<()> {
        let product = Product::new().executor(self.executor);
        self.with_scratch(pass, |scratch| run(if let Some(own) = scratch { product.scratch(own) } else { product }))
    }

    /// A traced run has a scratch of its own, which tells the kernel.
    pub fn with_scratch(&self, pass: &'static str, run: impl FnOnce(Option<&mut Scratch>) -> Result<()>) -> Result<()> {
        let Some(trace) = &self.trace else { return run(None) };
        let mut scratch = Scratch::new();
        run(Some(&mut scratch))?;
        trace.borrow_mut().kernels.extend(scratch.last_kernel().map(|kernel| kernel.name));
        self.note(pass, None);
        Ok(())
    }

    /// Adds a pass to the trace, with its routine.
    pub fn note(&self, pass: &'static str, routine: Option<Operation>) {
        if let Some(trace) = &self.trace {
            trace.borrow_mut().passes.push(pass);
            self.note_routines(routine);
        }
    }

    pub fn note_routines(&self, operations: impl IntoIterator<Item = Operation>) {
        if let Some((trace, Ok(engine))) = self.trace.as_ref().map(|trace| (trace, Engine::native())) {
            let routine = |operation| {
                [DataType::F32, DataType::U8].into_iter().find_map(|data| engine.dispatcher().routine(operation, data))
            };
            trace.borrow_mut().kernels.extend(operations.into_iter().filter_map(routine).map(|routine| routine.name));
        }
    }

    /// Shares tasks among the threads, if they have enough elements in all to repay waking those.
    pub fn share<T>(
        &self,
        elements: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        const ELEMENTS_PER_THREAD: usize = 1 << 15;
        let threads = self.executor.threads().min(elements / ELEMENTS_PER_THREAD);
        if threads < 2 {
            return tasks.into_iter().try_for_each(work);
        }
        let (tasks, outcome) = (Mutex::new(tasks), Mutex::new(Ok(())));
        self.executor.run(threads, &|_| {
            let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Err(error) = std::iter::from_fn(next).try_for_each(&work) {
                *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
            }
        });
        outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// By their places, with gaps for those that are left out.
pub type Inputs<'a> = SmallVec<[Option<&'a Tensor>; 4]>;

/// An operator that has been fused into the one before it, whose result is its input on one side.
#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub op: &'a Op,
    pub inputs: [Option<&'a Tensor>; 3],
    pub side: usize,
}

impl<'a> Stage<'a> {
    /// With this operand on its right.
    pub fn with(op: &'a Op, operand: Option<&'a Tensor>) -> Self {
        Self { op, inputs: [None, operand, None], side: 0 }
    }

    /// The other input of two.
    pub fn operand(&self) -> Option<&'a Tensor> {
        self.inputs[1 - self.side.min(1)]
    }
}

/// One run of an operator.
#[derive(Clone, Copy)]
pub struct Call<'a, 'r> {
    pub cx: &'a Context<'r>,
    pub inputs: &'a [Option<&'a Tensor>],
    pub stages: &'a [Stage<'a>],
    /// For each of its outputs, which of the program's that is.
    pub targets: &'a [Option<usize>],
}

impl<'a, 'r> Call<'a, 'r> {
    pub fn new(cx: &'a Context<'r>, inputs: &'a [Option<&'a Tensor>]) -> Self {
        Self { cx, inputs, stages: &[], targets: &[] }
    }

    pub fn optional(&self, slot: usize) -> Option<&'a Tensor> {
        *self.inputs.get(slot)?
    }

    pub fn input(&self, slot: usize) -> Result<&'a Tensor> {
        self.optional(slot).with_context(|| format!("it lacks input {slot}"))
    }

    pub fn target(&self, slot: usize) -> Option<usize> {
        *self.targets.get(slot)?
    }
}
