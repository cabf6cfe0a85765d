//! Where parallel work runs.

#[cfg(feature = "std")]
mod affinity;
#[cfg(feature = "std")]
mod pool;
#[cfg(feature = "std")]
mod process;
#[cfg(feature = "rayon")]
mod rayon;
mod scheduler;
mod tasks;
#[cfg(feature = "std")]
mod topology;
#[cfg(feature = "std")]
mod workers;

#[cfg(feature = "std")]
pub use self::pool::Pool;
#[cfg(feature = "rayon")]
pub use self::rayon::Rayon;
pub(crate) use self::scheduler::{Scheduler, WorkerStates};
pub(crate) use self::tasks::{Tasks, even, pieces};

/// A source of threads, such as the host's own pool. Results never depend on it.
///
/// The threads share out the work among themselves, so any one of them will finish it if the others are slow or never
/// start. An executor that is busy can therefore simply call `work(0)`.
pub trait Executor: Sync {
    /// How many threads it can run at once, counting the caller's.
    fn threads(&self) -> usize;

    /// Calls `work(0)` up to `work(threads - 1)`, in parallel if it can, and returns when all that started are done.
    ///
    /// Giving an index to the same thread each time keeps that thread's weights in its cache.
    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync));

    /// How many of its threads run on one physical core, and so share its caches. Blocks shrink to suit.
    fn threads_per_core(&self) -> usize {
        1
    }

    /// Called around each task of a shared call, on the thread that claimed it. A profiler overrides it to time them.
    ///
    /// The task runs exactly once: at the first call of `task`, or after this returns if there was none.
    fn around_task(&self, task: &mut dyn FnMut()) {
        task();
    }
}
