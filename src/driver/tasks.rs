//! Hands tasks and scratch to an executor's threads, trusting the executor with nothing.

use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::buffer::Buffer;
use crate::{Executor, Result};

/// A thread's place in a call. Aligned so that claiming a task disturbs no other core.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    buffer: Buffer,
    /// The buffer's address until a thread takes the seat, so that no two threads ever get it.
    vacant: AtomicPtr<u8>,
    /// The seat's own run of tasks. Repeated calls give a core the same weights, which may still be in its cache.
    next: AtomicUsize,
    end: usize,
}

/// The work of one thread, given its scratch and the tasks that it claims.
type Work<'a> = dyn Fn(*mut u8, &mut dyn Iterator<Item = usize>) + Sync + 'a;

#[derive(Default)]
pub(crate) struct Seats(Vec<Seat>);

impl Seats {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|seat| seat.buffer.len()).sum()
    }

    /// Makes sure of `bytes` of scratch for each of `threads` threads.
    pub fn reserve(&mut self, threads: usize, bytes: usize) -> Result<()> {
        if self.0.len() < threads {
            self.0.resize_with(threads, Seat::default);
        }
        self.0[..threads].iter_mut().try_for_each(|seat| seat.buffer.reserve(bytes))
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

        let boundary = |seat: usize| seat * (tasks / threads) + seat.min(tasks % threads);
        for (index, seat) in self.0[..threads].iter_mut().enumerate() {
            *seat.vacant.get_mut() = seat.buffer.as_mut_ptr();
            (*seat.next.get_mut(), seat.end) = (boundary(index), boundary(index + 1));
        }
        let seats = &self.0[..threads];
        let sit = |index: usize| {
            let scratch = seats.get(index).map_or(ptr::null_mut(), |seat| seat.vacant.swap(ptr::null_mut(), Relaxed));
            if !scratch.is_null() {
                // Its own tasks first, then whatever the others have not reached.
                let (before, from) = seats.split_at(index);
                work(scratch, &mut from.iter().chain(before).flat_map(Seat::claims));
            }
        };
        executor.run(threads, &sit);
        // Any one thread does all that is left, so this finds work only if the executor called none.
        sit(0);
        Ok(())
    }
}

impl Seat {
    fn claims(&self) -> impl Iterator<Item = usize> {
        let claim = || self.next.fetch_update(Relaxed, Relaxed, |task| (task < self.end).then_some(task + 1)).ok();
        core::iter::from_fn(claim)
    }
}
