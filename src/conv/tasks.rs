//! How the algorithms that do not run on the product driver cut their work into blocks, and share it among threads.

use core::ops::Range;

use super::slide::Area;
use crate::driver::WorkerStates;
use crate::{Executor, Result};

/// The fewest with which a slow thread can leave some of its work to others, and from how many an odd one is no loss.
const TASKS_PER_THREAD: Range<usize> = 2..8;

/// The size of even pieces of `total` that are no larger than `limit`, or than 1.
pub(super) fn even(total: usize, limit: usize) -> usize {
    if total <= limit { total } else { total.div_ceil(total.div_ceil(limit.max(1))) }
}

/// Makes an area smaller, unless it is one pixel. Square ones share the least of their input with their neighbours.
pub(super) fn halve([rows, cols]: &mut [usize; 2]) -> Option<()> {
    let longer = if 4 * *rows > *cols && *rows > 1 { rows } else { cols };
    (*longer > 1).then(|| *longer = longer.div_ceil(2))
}

/// Schedules a layer's blocks on as many of an executor's threads as the work repays.
#[derive(Clone, Copy)]
pub(super) struct Scheduler<'a> {
    executor: Option<&'a dyn Executor>,
    threads: usize,
}

impl<'a> Scheduler<'a> {
    /// The work is the product of its factors, and a `share` of it takes a few microseconds.
    pub fn new(executor: Option<&'a dyn Executor>, work: &[usize], share: usize) -> Self {
        let shares = || work.iter().copied().fold(1, usize::saturating_mul) / share;
        Self { executor, threads: executor.map_or(1, |executor| executor.threads().min(shares()).max(1)) }
    }

    /// Whether the blocks are too few to balance the threads' load, so that they should be cut smaller.
    pub fn wants_more<const N: usize>(&self, blocks: &Blocks<N>) -> bool {
        self.threads > 1 && {
            let (each, odd) = (blocks.count() / self.threads, blocks.count() % self.threads);
            each < if odd == 0 { TASKS_PER_THREAD.start } else { TASKS_PER_THREAD.end }
        }
    }

    /// Has each block done once, with `bytes` of scratch. A thread keeps its `State` from block to block.
    pub fn run<State: Default, const N: usize>(
        &self,
        workers: &mut WorkerStates,
        blocks: Blocks<N>,
        bytes: usize,
        work: impl Fn([Range<usize>; N], *mut u8, &mut State) + Sync,
    ) -> Result<()> {
        let tasks = blocks.count();
        workers.run(self.executor, self.threads.min(tasks), tasks, bytes, &|scratch, claimed| {
            let mut state = State::default();
            claimed.for_each(|task| work(blocks.get(task), scratch, &mut state));
        })
    }
}

/// For each side of some work: its length, and that of a block. Blocks go along the first side first.
#[derive(Clone, Copy)]
pub(super) struct Blocks<const N: usize>(pub [(usize, usize); N]);

impl<const N: usize> Blocks<N> {
    /// Dividing takes much of a small call's time.
    fn along((total, size): (usize, usize)) -> usize {
        if total <= size { 1 } else { total.div_ceil(size) }
    }

    fn count(&self) -> usize {
        self.0.iter().copied().map(Self::along).product()
    }

    fn get(&self, mut index: usize) -> [Range<usize>; N] {
        let mut block = [const { 0..0 }; N];
        for (range, &side @ (total, size)) in block.iter_mut().zip(&self.0) {
            let mut start = 0;
            if index > 0 {
                (start, index) = (index % Self::along(side) * size, index / Self::along(side));
            }
            *range = start..total.min(start + size);
        }
        block
    }
}

/// Names the input that a thread's latest block left in scratch, which the next often needs too.
#[derive(Default)]
pub(super) struct Held(Option<[usize; 3]>);

impl Held {
    /// Whether the input of this item and area is yet to be made. From now on it counts as held.
    pub fn replace(&mut self, item: usize, [rows, cols]: &Area) -> bool {
        let wanted = [item, rows.start, cols.start];
        self.0.replace(wanted) != Some(wanted)
    }
}
