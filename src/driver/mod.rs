//! The one GEMM loop nest around the microkernels, for every type and ISA. It owns cache blocking, edges, scratch and
//! the split into tasks.
//!
//! ```text
//! for each task: a batch item, a block of tokens and a block of features       tasks.rs, blocking.rs
//!   for each segment of the depth                                              worker.rs
//!     find the weights, or extract them; find the activations, or stage or gather them
//!     for each region of equal tiles: call the kernel                          calls.rs
//!     after each section of a very deep product: move the sums to totals       sections.rs
//!     after the last segment: apply the epilogue
//! ```

mod blocking;
mod calls;
mod gather;
pub(crate) mod grouped;
mod schedule;
mod scratch;
mod sections;
mod small;
mod stage;
mod tasks;
mod worker;

use core::ops::Range;

pub(crate) use blocking::staged_stride;
pub(crate) use gather::{Capacity, Gather, Wanted};
pub(crate) use schedule::{Geometry, Schedule};
pub use scratch::Scratch;
#[cfg(feature = "convolution")]
pub(crate) use sections::SECTION_DEPTH;
#[cfg(feature = "std")]
pub(crate) use sections::section_depth;
pub(crate) use small::{Shortcuts, Small};
pub(crate) use stage::Unstaged;
pub(crate) use tasks::WorkerStates;

use self::blocking::{Blocking, Needs};
use self::calls::KernelCall;
use self::worker::Worker;
use crate::inventory::{Bias, Job, Upcoming};
use crate::{Engine, Executor, Result};

/// The first elements of one product's three matrices.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub weights: *const u8,
    pub activations: *const u8,
    pub output: *mut u8,
}

// SAFETY: the inputs are only read, and each task writes its own part of the output.
unsafe impl Sync for Operands {}

/// Finished sums, and where they belong.
pub(crate) struct Sums {
    pub item: usize,
    pub tokens: Range<usize>,
    pub features: Range<usize>,
    /// The block's first sum: the same address as `output`, unless sums are staged in scratch.
    pub sums: *mut u8,
    pub sum_stride: isize,
    /// The block's first output.
    pub output: *mut u8,
    /// The workspace in which the block's activations were [gathered](Gather), if they were.
    pub workspace: *const u8,
}

impl Sums {
    /// Sums that no gather had a part in.
    pub fn new(
        item: usize,
        tokens: Range<usize>,
        features: Range<usize>,
        (sums, sum_stride): (*mut u8, isize),
        output: *mut u8,
    ) -> Self {
        Self { item, tokens, features, sums, sum_stride, output, workspace: core::ptr::null() }
    }
}

/// The typed side of a call, as the driver sees it.
pub(crate) trait Call: Sync {
    /// The number of products in the batch.
    fn items(&self) -> usize;
    fn operands(&self, item: usize) -> Operands;
    /// Whether the sums are the result, with no epilogue.
    fn is_plain(&self) -> bool;
    /// Whether the epilogue needs the output's old values, so that sums cannot be kept there.
    fn reads_output(&self) -> bool;
    /// Whether kernels add their sums to the output's old values.
    fn accumulates(&self) -> bool {
        false
    }

    /// What kernels apply before the epilogue. There may be one only if the schedule [takes it](Schedule::takes_bias).
    fn bias(&self, _item: usize) -> Bias {
        Bias::default()
    }

    /// Where the activations come from, if they lie in no matrix. Such a call is never plain.
    fn gather(&self) -> Option<&dyn Gather> {
        None
    }

    /// Applies the epilogue and stores the block.
    ///
    /// # Safety
    /// The block must hold initialised sums and lie within the output, and no other thread may use either.
    unsafe fn finish(&self, block: &Sums);
}

/// Computes a batch of products.
///
/// # Safety
/// `schedule` must come from `engine`. Each item's operands must be valid for its geometry, and no two outputs may
/// overlap.
pub(crate) unsafe fn run(
    engine: &Engine,
    schedule: &Schedule,
    call: &dyn Call,
    executor: Option<&dyn Executor>,
    workers: &mut WorkerStates,
) -> Result<()> {
    let (Geometry { m, n, .. }, items) = (schedule.geometry, call.items());
    if m == 0 || n == 0 || items == 0 {
        return Ok(());
    }
    let threads = schedule.useful_threads(items, executor);
    let needs = Needs::of(call);
    let made;
    let blocking = match &schedule.blocking {
        Some(known) if threads == 1 && needs.are_usual() => known,
        _ => {
            made = Blocking::new(schedule, needs, threads);
            &made
        }
    };
    let tasks = items * blocking.tasks_per_item();
    workers.run(executor, threads.min(tasks), tasks, blocking.scratch.bytes, &|scratch, claimed| {
        let mut worker = Worker::new(engine, schedule, blocking, call, scratch);
        // SAFETY: the scratch is this worker's alone, and each task is claimed once.
        claimed.for_each(|task| unsafe { worker.run(task) });
    })
}

/// For callers whose own blocks suit the caches, and need no staging and no extractor.
impl Schedule {
    /// The whole geometry as one job, which prefetches the weights at `next`.
    pub(crate) fn job(&self, next: *const u8) -> Job {
        let Geometry { m, k, n, layout, block, weights, activations, output, .. } = self.geometry;
        let weight_stride = layout.kernel_stride(weights);
        Job {
            depth: k,
            features: m,
            tokens: n,
            weight_stride,
            activation_stride: activations.row,
            activation_step: activations.col,
            sum_stride: output.row,
            accumulate: false,
            block,
            bias: Default::default(),
            upcoming: Upcoming {
                address: next.addr(),
                panel_stride: weight_stride,
                share: blocking::prefetch_share(self, n),
            },
        }
    }

    /// Runs a job of any size on this thread.
    ///
    /// # Safety
    /// The job must not be empty, and the operands must be valid for it and for the kernel.
    pub(crate) unsafe fn multiply(&self, job: Job, operands: Operands) {
        let calls = KernelCall::covering(self.choice.kernel, self.tiles, job, self.geometry.weights);
        // SAFETY: the calls cover just the job.
        calls.for_each(|call| unsafe { call.run(operands) });
    }
}
