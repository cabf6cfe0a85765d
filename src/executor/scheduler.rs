//! The work-stealing scheduler: it hands the tasks of every operator, and scratch, to an executor's threads.
//!
//! It trusts the executor with nothing. Each task is done once and no two threads share scratch, whether the executor
//! calls a worker or a task twice, late or never. If it swallows a panic, and so leaves tasks undone, the call panics.

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::{Executor, Tasks};
use crate::buffer::Buffer;
use crate::types::{CACHE_LINE, Error, Result};
use crate::view::{Room, require};

const SWALLOWED_PANIC: &str = "the executor caught a panic and did not pass it on";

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
    /// Whether a thread took this state and has not returned. After the call, that means it unwound.
    working: AtomicBool,
}

impl WorkerState {
    /// Takes the right to one of this worker's tasks, so that the owner and those who steal never cross.
    fn claim(&self) -> bool {
        self.unclaimed.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}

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
}

/// The tasks that one thread gets to do.
pub(crate) enum Claims<'a> {
    All(usize),
    Shared(Thread<'a>),
}

pub(crate) struct Thread<'a> {
    executor: &'a dyn Executor,
    workers: &'a [WorkerState],
    index: usize,
}

impl Claims<'_> {
    /// Does them: the thread's own in order, and then what it can steal from the others.
    pub fn for_each(&self, work: &mut dyn FnMut(usize)) {
        let &Thread { executor, workers, index } = match self {
            Self::All(tasks) => return (0..*tasks).for_each(work),
            Self::Shared(thread) => thread,
        };
        let mut next = workers[index].start;
        for victim in (index..workers.len() + index).map(|victim| victim % workers.len()) {
            while workers[victim].claim() {
                let task = if victim == index { next } else { workers[victim].end.fetch_sub(1, Relaxed) - 1 };
                next += 1;
                run_once(executor, &mut || work(task));
            }
        }
    }
}

/// Runs `task` to its end exactly once, however often the executor calls it: later code reads what tasks have written.
fn run_once(executor: &dyn Executor, task: &mut dyn FnMut()) {
    let (mut pending, mut finished) = (Some(task), false);
    let mut once = || {
        if let Some(task) = pending.take() {
            task();
            finished = true;
        }
    };
    executor.around_task(&mut once);
    once();
    assert!(finished, "{SWALLOWED_PANIC}");
}

/// A call's threads and their scratch.
pub(crate) struct Scheduler<'a> {
    executor: Option<&'a dyn Executor>,
    workers: &'a mut WorkerStates,
    /// The most scratch that a thread may be given. A shared room starts there.
    limit: usize,
}

impl<'a> Scheduler<'a> {
    #[inline]
    pub fn new(executor: Option<&'a dyn Executor>, workers: &'a mut WorkerStates) -> Self {
        Self { executor, workers, limit: usize::MAX }
    }

    /// Scratch for the calling thread.
    #[inline]
    pub fn own(&mut self, bytes: usize) -> Result<Room<'_>> {
        require(bytes <= self.limit);
        if self.workers.0.first().is_none_or(|worker| worker.buffer.len() < bytes) {
            self.workers.reserve(1, bytes)?;
        }
        Ok(Room::of(self.workers.0[0].buffer.first(bytes)))
    }

    /// A room of `shared` bytes that all threads may reach, and a scheduler that gives each up to `each` more.
    pub fn with_shared(&mut self, each: usize, shared: usize) -> Result<(Scheduler<'_>, Room<'_>)> {
        let limit = each.next_multiple_of(CACHE_LINE);
        let origin = self.own(limit + shared)?.at(limit).origin_of(shared);
        // SAFETY: the first worker's buffer has these bytes. The new scheduler neither hands them out, nor lets the
        // buffer move by growing.
        Ok((Scheduler { executor: self.executor, workers: self.workers, limit }, unsafe { Room::new(origin, shared) }))
    }

    /// Has each block done once. A thread keeps its `State` from block to block, as it does its scratch.
    #[inline]
    pub fn run<State: Default, const N: usize>(
        &mut self,
        tasks: &Tasks<N>,
        work: impl Fn([Range<usize>; N], Room<'_>, &mut State) + Sync,
    ) -> Result<()> {
        self.run_numbered(tasks.threads, tasks.count(), tasks.scratch, &|room, claims| {
            let mut state = State::default();
            claims.for_each(&mut |task| work(tasks.block(task), room, &mut state));
        })
    }

    /// Has each of `tasks` tasks done once, by up to `threads` threads with `bytes` of scratch each.
    pub fn run_numbered(
        &mut self,
        threads: usize,
        tasks: usize,
        bytes: usize,
        work: &(dyn Fn(Room<'_>, &Claims<'_>) + Sync),
    ) -> Result<()> {
        let threads = threads.min(tasks);
        let Some(executor) = self.executor.filter(|_| threads > 1) else {
            work(self.own(bytes)?, &Claims::All(tasks));
            return Ok(());
        };

        require(bytes <= self.limit);
        self.workers.reserve(threads, bytes)?;
        let boundary = |index: usize| index * (tasks / threads) + index.min(tasks % threads);
        for (index, worker) in self.workers.0[..threads].iter_mut().enumerate() {
            *worker.vacant.get_mut() = worker.buffer.as_mut_ptr();
            (worker.start, *worker.end.get_mut()) = (boundary(index), boundary(index + 1));
            *worker.unclaimed.get_mut() = boundary(index + 1) - worker.start;
            *worker.working.get_mut() = false;
        }
        let workers = &self.workers.0[..threads];
        let run_worker = |index: usize| {
            let scratch =
                workers.get(index).map_or(ptr::null_mut(), |worker| worker.vacant.swap(ptr::null_mut(), Relaxed));
            if !scratch.is_null() {
                workers[index].working.store(true, Relaxed);
                // SAFETY: the buffer has these bytes, and no other thread gets its address.
                work(unsafe { Room::new(scratch, bytes) }, &Claims::Shared(Thread { executor, workers, index }));
                workers[index].working.store(false, Relaxed);
            }
        };
        executor.run(threads, &run_worker);
        // Any one thread does all that is left, so this finds work only if the executor called none.
        run_worker(0);
        assert!(!workers.iter().any(|worker| worker.working.load(Relaxed)), "{SWALLOWED_PANIC}");
        Ok(())
    }
}
