//! Working memory that outlives a call, so that the next one allocates nothing.

use alloc::vec::Vec;
use core::fmt;

use crate::dispatch::PlanSummary;
use crate::driver::{MAX_SCRATCH_BYTES, Schedules};
use crate::executor::{Executor, Scheduler, WorkerStates};
use crate::inventory::Kernel;
use crate::types::Result;

/// The working memory of products, and their latest dispatch decisions.
///
/// Each calling thread has one by default. Pass your own to [`Product::scratch`](crate::Product::scratch) to decide
/// when it is allocated and freed, or to avoid allocation without the `std` feature. It grows to what calls need, and
/// never past [`Scratch::MAX_BYTES_PER_THREAD`] for each thread that a call has used.
#[derive(Default)]
pub struct Scratch {
    workers: WorkerStates,
    schedules: Schedules,
    log: Log,
}

/// What has run, for a profiler.
#[derive(Default)]
pub(crate) struct Log {
    last_kernel: Option<&'static Kernel>,
    /// Present while plans are recorded.
    plans: Option<Vec<PlanSummary>>,
}

impl Log {
    /// Notes a plan that is about to run, with its kernel if it has one.
    #[inline]
    pub fn record(&mut self, kernel: Option<&'static Kernel>, summary: impl FnOnce() -> PlanSummary) {
        self.last_kernel = kernel.or(self.last_kernel);
        if let Some(plans) = &mut self.plans {
            plans.push(summary());
        }
    }
}

/// A scratch in its parts, which a call borrows apart.
pub(crate) struct Resources<'a> {
    pub scheduler: Scheduler<'a>,
    pub schedules: &'a mut Schedules,
    pub log: &'a mut Log,
}

impl Scratch {
    /// The most that any product needs for one thread, whatever its size.
    pub const MAX_BYTES_PER_THREAD: usize = MAX_SCRATCH_BYTES;

    /// An empty scratch, which allocates as it is used.
    pub const fn new() -> Self {
        Self { workers: WorkerStates::new(), schedules: Schedules::new(), log: Log { last_kernel: None, plans: None } }
    }

    /// A scratch with which no call on up to `threads` threads will allocate.
    pub fn preallocated(threads: usize) -> Result<Self> {
        let mut scratch = Self::new();
        scratch.schedules.reserve();
        scratch.workers.reserve(threads.max(1), Self::MAX_BYTES_PER_THREAD)?;
        Ok(scratch)
    }

    /// The working memory that it holds now.
    pub fn bytes(&self) -> usize {
        self.workers.bytes()
    }

    /// The kernel that dispatch chose for the latest product here, for a profiler to show. A convolution counts if it
    /// runs as a product, and not if a routine sums its windows.
    pub fn last_kernel(&self) -> Option<&'static Kernel> {
        self.log.last_kernel
    }

    /// Starts or stops keeping the plan of each product, convolution, pooling and attention that runs here. That
    /// allocates. A group has one for each of its products, and a transposed convolution one for each phase.
    pub fn record_plans(&mut self, records: bool) {
        self.log.plans = records.then(|| self.take_plans());
    }

    /// The plans that were recorded since they were last taken, in the order in which they ran.
    pub fn take_plans(&mut self) -> Vec<PlanSummary> {
        self.log.plans.as_mut().map(core::mem::take).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn resources<'a>(&'a mut self, executor: Option<&'a dyn Executor>) -> Resources<'a> {
        let Self { workers, schedules, log } = self;
        Resources { scheduler: Scheduler::new(executor, workers), schedules, log }
    }

    /// Calls `work` with the caller's own scratch, or else the thread's.
    #[inline]
    pub(crate) fn with<R>(own: Option<&mut Self>, work: impl Fn(&mut Self) -> R) -> R {
        if let Some(own) = own {
            return work(own);
        }
        #[cfg(feature = "std")]
        {
            std::thread_local!(static SCRATCH: core::cell::RefCell<Scratch> = const { core::cell::RefCell::new(Scratch::new()) });
            // It is taken if a work-stealing executor nests calls on one thread, and gone while the thread exits.
            if let Ok(Some(result)) = SCRATCH.try_with(|cell| Some(work(&mut *cell.try_borrow_mut().ok()?))) {
                return result;
            }
        }
        work(&mut Self::new())
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scratch({} bytes)", self.bytes())
    }
}
