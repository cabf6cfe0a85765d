//! Software prefetch of the rows of the KV cache that are read next.
//!
//! Register tiles read the KV cache in no simple order, which defeats hardware prefetchers, as do pages. Memory is
//! fastest if it is prefetched in address order, a few lines at a time, and only one stage before its use: the values
//! while keys are scored, and the next keys while values are summed.

use core::ops::Range;

use crate::generic::vector::Vector;
use crate::inventory::NextRows;
use crate::types::CACHE_LINE;

/// A cursor that goes through some spans in equal steps.
pub(super) struct Prefetcher {
    next: *const u8,
    end: *const u8,
    /// The spans after this one.
    later: Range<*const Range<*const u8>>,
    advance: usize,
}

impl Prefetcher {
    /// # Safety
    /// The list of spans must be valid while it is used.
    #[inline(always)]
    pub unsafe fn new(rows: &NextRows, steps: usize) -> Self {
        let later = rows.spans..rows.spans.wrapping_add(rows.count);
        // With nothing to prefetch it stays on a line that is at hand, since one that is not mapped would be slow.
        let idle = (&raw const *rows).cast();
        let mut this = Self { next: idle, end: idle, later, advance: rows.bytes.div_ceil(steps.max(1)) };
        this.leave_span();
        this
    }

    #[inline(always)]
    fn leave_span(&mut self) {
        if self.later.is_empty() {
            (self.next, self.end, self.advance) = (self.end.wrapping_sub(1), self.end, 0);
        } else {
            // SAFETY: it is one of the list.
            unsafe {
                (Range { start: self.next, end: self.end }, self.later.start) =
                    (self.later.start.read(), self.later.start.add(1))
            };
        }
    }

    /// Takes a step, in which the caller reads about this many bytes.
    #[inline(always)]
    pub fn step<V: Vector>(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            V::prefetch(self.next.wrapping_add(line * CACHE_LINE));
        }
        self.next = self.next.wrapping_add(self.advance);
        if self.next >= self.end {
            // A span that is not aligned ends in one more line.
            V::prefetch(self.end.wrapping_sub(1));
            self.leave_span();
        }
    }
}

/// Prefetches spans in equal shares, one before each of some tiles, so that the requests are spread over the arithmetic.
pub(super) struct TilePrefetcher {
    prefetcher: Prefetcher,
    steps: usize,
}

impl TilePrefetcher {
    const STEP: usize = 2 * CACHE_LINE;

    /// # Safety
    /// As for a [`Prefetcher`].
    #[inline(always)]
    pub unsafe fn new(rows: &NextRows, tiles: usize) -> Self {
        let steps = rows.bytes.div_ceil(Self::STEP);
        // SAFETY: the caller's promise is the same.
        let prefetcher = unsafe { Prefetcher::new(rows, steps) };
        Self { prefetcher, steps: if steps == 0 { 0 } else { steps.max(rows.count).div_ceil(tiles.max(1)) } }
    }

    #[inline(always)]
    pub fn take<V: Vector>(&mut self) {
        for _ in 0..self.steps {
            self.prefetcher.step::<V>(Self::STEP);
        }
    }
}
