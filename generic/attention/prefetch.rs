//! Software prefetch of the rows of the KV cache that are read next.
//!
//! Register tiles read the KV cache in no simple order, which defeats hardware prefetchers. Memory is fastest if it is
//! prefetched in address order, a few lines at a time, and only one stage before its use: the values while keys are
//! scored, and the next keys while values are summed.

use crate::generic::vector::Vector;
use crate::inventory::NextRows;
use crate::types::CACHE_LINE;

/// A cursor that prefetches some rows, at the pace at which its caller reads others.
pub(super) struct Prefetcher {
    next: *const u8,
    row_end: *const u8,
    /// From the end of a row to the start of the next.
    gap: isize,
    stride: isize,
    /// Each step moves on by its bytes shifted down by this.
    slowing: u32,
}

impl Prefetcher {
    /// For a stage that reads its own rows `passes` times.
    #[inline(always)]
    pub fn new(NextRows { origin, stride, rows, row_bytes }: NextRows, passes: usize) -> Self {
        let gap = stride.wrapping_sub(row_bytes as isize);
        if gap == 0 {
            let bytes = rows * row_bytes;
            Self {
                next: origin,
                row_end: origin.wrapping_add(bytes),
                gap,
                stride: bytes as isize,
                slowing: passes.ilog2(),
            }
        } else {
            Self { next: origin, row_end: origin.wrapping_add(row_bytes), gap, stride, slowing: 0 }
        }
    }

    /// Prefetches as many bytes as the caller is about to read.
    #[inline(always)]
    pub fn step<V: Vector>(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            V::prefetch(self.next.wrapping_add(line * CACHE_LINE));
        }
        self.next = self.next.wrapping_add(bytes >> self.slowing);
        if self.next >= self.row_end {
            // A row that is not aligned ends in one more line.
            V::prefetch(self.row_end.wrapping_sub(1));
            (self.next, self.row_end) =
                (self.row_end.wrapping_offset(self.gap), self.row_end.wrapping_offset(self.stride));
        }
    }
}

/// Prefetches rows in equal shares, one before each of some tiles, so that the requests are spread over the arithmetic.
pub(super) struct TilePrefetcher {
    prefetcher: Prefetcher,
    steps: usize,
}

impl TilePrefetcher {
    const STEP: usize = 2 * CACHE_LINE;

    #[inline(always)]
    pub fn new(next: NextRows, tiles: usize) -> Self {
        let steps = next.rows * next.row_bytes.div_ceil(Self::STEP);
        Self { prefetcher: Prefetcher::new(next, 1), steps: if steps == 0 { 0 } else { steps.div_ceil(tiles.max(1)) } }
    }

    #[inline(always)]
    pub fn take<V: Vector>(&mut self) {
        for _ in 0..self.steps {
            self.prefetcher.step::<V>(Self::STEP);
        }
    }
}
