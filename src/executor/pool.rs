//! The ready thread pool, which has workers of its own in each process that uses it.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;
use core::mem::ManuallyDrop;

use once_cell::race::OnceBox;

use super::process::ProcessId;
use super::workers::Workers;
use super::{Executor, affinity, topology};

/// A pool for back-to-back products. The caller works too, and never waits for a worker to wake.
///
/// Workers spin for 100 microseconds after a call, then sleep. They wake one another, and a call disturbs only those
/// that it needs. A call that finds the pool busy, such as a nested one, runs on its own thread.
///
/// The child of a `fork` may use or drop a pool that it inherits, whatever other threads were doing with it. Its first
/// shared call starts new workers, which are pinned if the old ones were.
pub struct Pool {
    /// Where the workers run. A forked child has a copy of their state, but not the threads.
    process: ProcessId,
    workers: ManuallyDrop<Workers>,
    /// The CPU of each index, or none if the workers are not pinned.
    cpus: Arc<[usize]>,
    threads_per_core: usize,
    /// The pool that takes this one's calls after a `fork`.
    successor: OnceBox<Pool>,
}

// What starts a pool is `#[inline]`, so that it is compiled only into programs that use one. The linker would drop its
// code from the others, but not its unwinding tables.
impl Pool {
    /// A pool of [`Pool::default_threads`] threads: one for each physical performance core.
    #[inline]
    pub fn new() -> Self {
        Self::with_threads(Self::default_threads())
    }

    /// The physical performance cores that the caller's affinity holds, or fewer if the container's quota is lower.
    ///
    /// SMT siblings share one core's multipliers, and efficiency cores make a call wait for their last task, so neither
    /// is counted. Efficiency cores are if the affinity holds no others. Systems other than Linux, Android and Apple's
    /// are not asked about their cores, and every CPU counts.
    #[inline]
    pub fn default_threads() -> usize {
        within_allowance(topology::native().performance_cores().unwrap_or(usize::MAX))
    }

    /// A pool of at most `threads` threads, counting the caller's. The workers inherit the caller's affinity.
    ///
    /// It has fewer if that affinity or the container allows fewer CPUs, or if a thread cannot be started.
    #[inline]
    pub fn with_threads(threads: usize) -> Self {
        Self::start(within_allowance(threads), &[])
    }

    /// As [`Pool::with_threads`], but each worker is pinned to one CPU of the caller's affinity.
    ///
    /// Threads take physical performance cores first, then efficiency cores, then SMT siblings. Neighbouring indices
    /// share a NUMA node and an L3 cache where they can. The caller's affinity is left alone, and the first of
    /// [`Pool::cpus`] is kept free for it. Pools that are made under one affinity take the same CPUs, even in different
    /// processes, so give each its own.
    ///
    /// Only Linux and Android pin threads. Elsewhere this is `with_threads`, and a worker that the system refuses to
    /// pin runs unpinned.
    ///
    /// ```
    /// use millstone::Pool;
    ///
    /// let pool = Pool::pinned(Pool::default_threads());
    /// println!("the caller is best run on CPU {:?}", pool.cpus().first());
    /// ```
    #[inline]
    pub fn pinned(threads: usize) -> Self {
        Self::start(within_allowance(threads), &topology::native().placement())
    }

    /// The CPU that [`Pool::pinned`] chose for each index, starting with the caller's. It is empty if the pool does not pin.
    pub fn cpus(&self) -> &[usize] {
        match self.successor.get() {
            Some(successor) => successor.cpus(),
            None => &self.cpus[..self.cpus.len().min(self.threads())],
        }
    }

    /// Pins the worker of each index that `cpus` has.
    #[inline]
    fn start(threads: usize, cpus: &[usize]) -> Self {
        let (process, cpus) = (ProcessId::current(), Arc::<[usize]>::from(&cpus[..threads.min(cpus.len())]));
        let places = Arc::clone(&cpus);
        let workers = Workers::start(threads - 1, move |index| places.get(index).copied().map_or((), affinity::pin));
        let threads_per_core = match workers.count() {
            0 => 1,
            count => topology::native().threads_per_core(count + 1),
        };
        Self { process, workers: ManuallyDrop::new(workers), cpus, threads_per_core, successor: OnceBox::new() }
    }

    /// A pool like this one, for a forked child.
    #[inline]
    fn restarted(&self) -> Self {
        match self.cpus.first() {
            None => Self::with_threads(self.threads()),
            // The caller has taken the CPU that was kept for it, so its affinity says nothing of the workers'.
            Some(&own) if affinity::allowed() == [own] => Self::start(self.threads(), &self.cpus),
            Some(_) => Self::pinned(self.threads()),
        }
    }
}

/// At least 1, and at most what the caller's affinity and the container's quota allow.
fn within_allowance(threads: usize) -> usize {
    threads.clamp(1, std::thread::available_parallelism().map_or(1, usize::from))
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.workers.count() + 1
    }

    #[inline]
    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            work(0);
        } else if self.process.seems_current() {
            self.workers.run(threads, work);
        } else {
            self.successor.get_or_init(|| Box::new(self.restarted())).run(threads, work);
        }
    }

    fn threads_per_core(&self) -> usize {
        self.successor.get().map_or(self.threads_per_core, |successor| successor.threads_per_core())
    }
}

impl Default for Pool {
    #[inline]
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
