//! How a plan cuts a call into tasks.

use core::ops::Range;

/// The size of even pieces of `total` that are no larger than `limit`, or than 1.
pub(crate) fn even(total: usize, limit: usize) -> usize {
    if total <= limit { total } else { total.div_ceil(total.div_ceil(limit.max(1))) }
}

/// `range` in pieces of `step`.
#[inline(always)]
pub(crate) fn pieces(
    Range { mut start, end }: Range<usize>,
    step: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    core::iter::from_fn(move || {
        let first = start;
        start = end.min(first.saturating_add(step));
        (first < end).then_some(first..start)
    })
}

/// A grid of blocks, each of which is one task. Neighbouring tasks differ along the first side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tasks<const N: usize> {
    /// The length of each side of the whole work.
    pub totals: [usize; N],
    /// That of a block.
    pub block: [usize; N],
    pub threads: usize,
    /// The bytes that each thread needs.
    pub scratch: usize,
}

impl<const N: usize> Tasks<N> {
    /// With no scratch yet.
    pub fn new(totals: [usize; N], block: [usize; N], threads: usize) -> Self {
        Self { totals, block, threads, scratch: 0 }
    }

    /// The blocks along one side. Dividing takes much of a small call's time.
    #[inline]
    pub fn along(&self, side: usize) -> usize {
        let (total, block) = (self.totals[side], self.block[side]);
        if total <= block { total.min(1) } else { total.div_ceil(block) }
    }

    pub fn count(&self) -> usize {
        (0..N).map(|side| self.along(side)).fold(1, usize::saturating_mul)
    }

    /// The ranges of a task's block.
    pub fn block(&self, mut task: usize) -> [Range<usize>; N] {
        core::array::from_fn(|side| {
            let mut start = 0;
            if task > 0 {
                (start, task) = (task % self.along(side) * self.block[side], task / self.along(side));
            }
            start..self.totals[side].min(start + self.block[side])
        })
    }

    /// Whether they are too few to balance the threads' load, so that blocks should be cut smaller.
    pub fn wants_more(&self) -> bool {
        /// The fewest with which a slow thread can leave some of its work to others, and from how many an odd one is
        /// no loss.
        const PER_THREAD: Range<usize> = 2..8;
        self.threads > 1 && {
            let (each, odd) = (self.count() / self.threads, self.count() % self.threads);
            each < if odd == 0 { PER_THREAD.start } else { PER_THREAD.end }
        }
    }

    /// Halves a side of the blocks while there should be more, and `may_shrink` allows it.
    pub fn split_for_threads(&mut self, side: usize, may_shrink: impl Fn(&[usize; N]) -> bool) {
        while self.wants_more() && self.block[side] > 1 && may_shrink(&self.block) {
            self.block[side] = self.block[side].div_ceil(2);
        }
    }
}
