//! The ready thread pool, which has workers of its own in each process that uses it.

use alloc::boxed::Box;
use core::fmt;
use core::mem::ManuallyDrop;

use once_cell::race::OnceBox;

use super::Executor;
use super::process::ProcessId;
use super::workers::Workers;

/// A pool for back-to-back products. The caller works too, and never waits for a worker to wake.
///
/// Workers spin for 100 microseconds after a call, then sleep. A call that finds the pool busy, such as a nested one,
/// runs on its own thread.
///
/// The child of a `fork` may use or drop a pool that it inherits, whatever other threads were doing with it. Its first
/// shared call starts new workers.
pub struct Pool {
    /// Where the workers run. A forked child has a copy of their state, but not the threads.
    process: ProcessId,
    workers: ManuallyDrop<Workers>,
    /// The pool that takes this one's calls after a `fork`.
    successor: OnceBox<Pool>,
}

impl Pool {
    /// A pool with a thread for each CPU that this process may use.
    pub fn new() -> Self {
        Self::with_threads(usize::MAX)
    }

    /// A pool of at most `threads` threads, counting the caller's. The workers inherit the caller's affinity.
    ///
    /// It has fewer if that affinity or the container allows fewer CPUs, or if a thread cannot be started.
    pub fn with_threads(threads: usize) -> Self {
        let threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
        let (process, workers) = (ProcessId::current(), Workers::start(threads.saturating_sub(1)));
        Self { process, workers: ManuallyDrop::new(workers), successor: OnceBox::new() }
    }
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.workers.count() + 1
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            work(0);
        } else if self.process.seems_current() {
            self.workers.run(threads, work);
        } else {
            self.successor.get_or_init(|| Box::new(Self::with_threads(self.threads()))).run(threads, work);
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A forked child leaks its parent's workers. To join one would wait for ever, or for a new thread with its id.
        if self.process == ProcessId::current() {
            // SAFETY: nothing uses them after this.
            unsafe { ManuallyDrop::drop(&mut self.workers) }
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} threads)", self.threads())
    }
}
