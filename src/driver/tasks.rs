//! The work-stealing scheduler: it hands tasks and scratch to an executor's threads.
//!
//! It trusts the executor with nothing. Each task is done once and no two threads share scratch, whether the executor
//! calls a worker twice, late or never.

use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::buffer::{Buffer, CACHE_LINE};
use crate::{Error, Executor, Result};

/// One worker thread's scratch and queue of tasks. Aligned so that claiming a task causes no false sharing.
#[derive(Default)]
#[repr(align(128))]
struct WorkerState {
    buffer: Buffer,
    /// The buffer's address until a thread takes this state, and then null, so that no two threads ever get it.
    vacant: AtomicPtr<u8>,
    /// The worker's own range of tasks. It works from the start and other threads steal from the end, so that repeated
    /// calls give a core the same weights and outputs, which may still be in its cache.
    start: usize,
    end: AtomicUsize,
    unclaimed: AtomicUsize,
}

/// Scratch that all threads of a call may reach.
#[derive(Clone, Copy)]
pub(crate) struct Shared(*mut u8);

// SAFETY: it is only an address, whose users must keep their writes apart.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn at<T>(&self, bytes: usize) -> *mut T {
        self.0.wrapping_add(bytes).cast()
    }
}

/// The work of one thread, given its scratch and the tasks that it claims.
type Work<'a> = dyn Fn(*mut u8, &mut dyn Iterator<Item = usize>) + Sync + 'a;

/// The state of each worker. It is kept from call to call, so that a warmed-up call allocates nothing.
#[derive(Default)]
pub(crate) struct WorkerStates(Vec<WorkerState>);

impl WorkerStates {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|worker| worker.buffer.len()).sum()
    }

    /// Makes sure of `bytes` of scratch for each of `threads` threads.
    pub fn reserve(&mut self, threads: usize, bytes: usize) -> Result<()> {
        if self.0.len() < threads {
            let refused = |_| Error::OutOfMemory { bytes: threads.saturating_mul(size_of::<WorkerState>()) };
            self.0.try_reserve_exact(threads - self.0.len()).map_err(refused)?;
            self.0.resize_with(threads, WorkerState::default);
        }
        self.0[..threads].iter_mut().try_for_each(|worker| worker.buffer.reserve(bytes))
    }

    /// `bytes` of scratch for the calling thread.
    #[inline]
    pub fn own(&mut self, bytes: usize) -> Result<*mut u8> {
        if self.0.first().is_none_or(|worker| worker.buffer.len() < bytes) {
            self.reserve(1, bytes)?;
        }
        Ok(self.0[0].buffer.as_mut_ptr())
    }

    /// Makes sure of `bytes` of scratch for each of `threads` threads, and gives `shared` more for them all. That memory
    /// stays as it is while no later call asks for more than `bytes`.
    pub fn shared(&mut self, threads: usize, bytes: usize, shared: usize) -> Result<Shared> {
        let bytes = bytes.next_multiple_of(CACHE_LINE);
        let origin = self.own(bytes + shared)?;
        self.reserve(threads, bytes)?;
        Ok(Shared(origin.wrapping_add(bytes)))
    }

    /// Has each of `tasks` tasks done once, by up to `threads` threads with `bytes` of scratch each.
    pub fn run(
        &mut self,
        executor: Option<&dyn Executor>,
        threads: usize,
        tasks: usize,
        bytes: usize,
        work: &Work<'_>,
    ) -> Result<()> {
        self.reserve(threads, bytes)?;
        let Some(executor) = executor.filter(|_| threads > 1) else {
            work(self.0[0].buffer.as_mut_ptr(), &mut (0..tasks));
            return Ok(());
        };

        let boundary = |index: usize| index * (tasks / threads) + index.min(tasks % threads);
        for (index, worker) in self.0[..threads].iter_mut().enumerate() {
            *worker.vacant.get_mut() = worker.buffer.as_mut_ptr();
            (worker.start, *worker.end.get_mut()) = (boundary(index), boundary(index + 1));
            *worker.unclaimed.get_mut() = boundary(index + 1) - worker.start;
        }
        let workers = &self.0[..threads];
        let run_worker = |index: usize| {
            let scratch =
                workers.get(index).map_or(ptr::null_mut(), |worker| worker.vacant.swap(ptr::null_mut(), Relaxed));
            if !scratch.is_null() {
                let own = (workers[index].start..).take_while(|_| workers[index].claim());
                let others = workers[index + 1..].iter().chain(&workers[..index]);
                work(scratch, &mut own.chain(others.flat_map(WorkerState::steal)));
            }
        };
        executor.run(threads, &run_worker);
        // Any one thread does all that is left, so this finds work only if the executor called none.
        run_worker(0);
        Ok(())
    }
}

impl WorkerState {
    /// Takes the right to one of this worker's tasks, so that the owner and those who steal never cross.
    fn claim(&self) -> bool {
        self.unclaimed.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }

    /// Steals this worker's remaining tasks, from the far end of its range.
    fn steal(&self) -> impl Iterator<Item = usize> {
        core::iter::from_fn(|| self.claim().then(|| self.end.fetch_sub(1, Relaxed) - 1))
    }
}
