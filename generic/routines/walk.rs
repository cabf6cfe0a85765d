//! The two ways along a row: writing its values, and reducing them to one.
#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::ops::Range;

use crate::generic::math::{Bundle, Math};
use crate::generic::tile::opaque;
use crate::generic::vector::Vector;
use crate::inventory::Pass;
use crate::types::CACHE_LINE;

/// The vectors that a loop has in flight.
const IN_FLIGHT: usize = 4;
pub(crate) type Wide<V> = Bundle<V, IN_FLIGHT>;

/// The columns of one vector.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub col: usize,
    /// How many, if they may not fill it.
    count: Option<usize>,
}

impl Span {
    #[inline(always)]
    pub fn whole(col: usize) -> Self {
        Self { col, count: None }
    }

    #[inline(always)]
    pub fn partial(col: usize, count: usize) -> Self {
        Self { col, count: Some(count) }
    }

    #[inline(always)]
    pub fn lanes<V: Vector>(self) -> usize {
        self.count.unwrap_or(V::LANES)
    }

    /// Prefetches the whole cache lines that it covers of any row.
    #[inline(always)]
    pub fn prefetch<V: Vector>(self, row: *const V::Scalar) {
        for line in 0..size_of::<V>() / CACHE_LINE {
            V::prefetch(row.wrapping_add(self.col).wrapping_byte_add(line * CACHE_LINE).cast());
        }
    }

    /// # Safety
    /// The row must have these columns, and the CPU the vector's instructions.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(self, row: *const V::Scalar) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match self.count {
                Some(count) => V::load_first(row.add(self.col), count),
                None => V::load(row.add(self.col)),
            }
        }
    }

    /// # Safety
    /// The row must have these columns.
    #[inline(always)]
    pub unsafe fn store<V: Vector>(self, values: V, row: *mut V::Scalar) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.count {
                Some(count) => values.store_first(row.add(self.col), count),
                None => values.store(row.add(self.col)),
            }
        }
    }
}

/// A row that is computed as it is read.
pub(crate) trait Values<V> {
    /// # Safety
    /// The row must have these columns, and the CPU the vector's instructions.
    unsafe fn at(&self, span: Span) -> V;
}

/// A row in memory.
pub(crate) struct Stored(pub *const f32);

impl<V: Math> Values<V> for Stored {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe { span.load(self.0) }
    }
}

/// Writes a row. Each value is read just once and before it is written, so the output may be its source.
///
/// # Safety
/// Both rows must have `cols` columns, and the CPU the vector's instructions.
#[inline(always)]
pub(crate) unsafe fn write<V: Vector, R: Values<V> + Values<Wide<V>>>(values: &R, output: *mut V::Scalar, cols: usize) {
    /// From this many columns on, a short first vector pays for itself by keeping stores within cache lines.
    const ALIGNED_FROM: usize = SHORT + 1;
    let mut col = 0;
    // SAFETY: each span lies within the columns.
    unsafe {
        if !V::EMULATED && cols >= ALIGNED_FROM {
            col = output.addr().wrapping_neg() / size_of::<V::Scalar>() % V::LANES;
            if col > 0 {
                write_span::<V, R>(values, output, Span::partial(0, col));
            }
        }
        while !V::EMULATED && col + IN_FLIGHT * V::LANES <= cols {
            write_span::<Wide<V>, R>(values, output, Span::whole(col));
            col += IN_FLIGHT * V::LANES;
        }
        while col + V::LANES <= cols {
            write_span::<V, R>(values, output, Span::whole(col));
            // Behind a compiler barrier, since unrolling this loop would only add code.
            col = opaque(col + V::LANES);
        }
        if col < cols {
            write_span::<V, R>(values, output, Span::partial(col, (cols - col) % V::LANES));
        }
    }
}

#[inline(always)]
unsafe fn write_span<V: Vector, R: Values<V>>(values: &R, output: *mut V::Scalar, span: Span) {
    // SAFETY: both of the caller's rows have the span.
    unsafe { span.store(values.at(span), output) }
}

/// How values become one.
pub(crate) trait Reduction {
    /// The result of no values, and a value that changes no result.
    const NEUTRAL: f32;

    fn merge<V: Math>(a: V, b: V) -> V;
    fn finish<V: Math>(lanes: V) -> f32;

    #[inline(always)]
    fn take<V: Math>(so_far: V, value: V) -> V {
        Self::merge(so_far, value)
    }
}

pub(crate) struct SumOf<const SQUARES: bool>;
pub(crate) type Sum = SumOf<false>;
pub(crate) type SumOfSquares = SumOf<true>;

impl<const SQUARES: bool> Reduction for SumOf<SQUARES> {
    const NEUTRAL: f32 = 0.0;

    #[inline(always)]
    fn merge<V: Math>(a: V, b: V) -> V {
        a.add(b)
    }

    #[inline(always)]
    fn finish<V: Math>(lanes: V) -> f32 {
        lanes.sum()
    }

    #[inline(always)]
    fn take<V: Math>(so_far: V, value: V) -> V {
        if SQUARES { value.mul_add(value, so_far) } else { so_far.add(value) }
    }
}

/// The lanes of the widest vector, which narrower ones imitate so that all give the same bits.
pub(crate) const WIDEST: usize = 16;
/// Rows up to this long get code of their own, since the set-up of loops is much of their time.
pub(crate) const SHORT: usize = 256;
const CHAINS: usize = IN_FLIGHT * WIDEST;

/// Reduces some columns, in an order that no instruction set changes. 64 chains take whole runs of 64 values in turn,
/// and merge by halves into 16. Those take the remaining values in turn, and merge by halves into one.
///
/// # Safety
/// The row must have the columns, and the CPU the vector's instructions.
#[inline(always)]
pub(crate) unsafe fn reduce<V: Math, F: Reduction, R: Values<V> + Values<Wide<V>>>(
    values: &R,
    cols: Range<usize>,
) -> f32 {
    /// Runs the body for each vector of the widest one's lanes.
    macro_rules! for_each_part {
        ($part:ident => $body:block) => {
            unrolled!(for V, $part in 0..WIDEST / V::LANES, of at most [0 1 2 3] => $body)
        };
    }
    let (Range { start: mut col, end }, parts) = (cols, WIDEST / V::LANES);
    // SAFETY: each span lies within the columns.
    unsafe {
        let neutral = V::splat(F::NEUTRAL);
        let mut chains = [neutral; CHAINS / 4];
        if col + CHAINS <= end {
            while col + CHAINS <= end {
                for_each_part!(part => {
                    let Bundle(wide): Wide<V> = values.at(Span::whole(col + part * IN_FLIGHT * V::LANES));
                    for index in 0..IN_FLIGHT {
                        chains[part * IN_FLIGHT + index] = F::take(chains[part * IN_FLIGHT + index], wide[index]);
                    }
                });
                col += CHAINS;
            }
            halve::<V, F>(&mut chains, 4 * parts);
            halve::<V, F>(&mut chains, 2 * parts);
        }
        while col + WIDEST <= end {
            for_each_part!(part => { chains[part] = F::take(chains[part], values.at(Span::whole(col + part * V::LANES))) });
            col += WIDEST;
        }
        for_each_part!(part => {
            if col + part * V::LANES < end {
                let count = ((end - col) % WIDEST - part * V::LANES).min(V::LANES);
                let value: V = values.at(Span::partial(col + part * V::LANES, count));
                chains[part] = F::take(chains[part], value.first_or(count, neutral));
            }
        });
        halve::<V, F>(&mut chains, parts);
        halve::<V, F>(&mut chains, parts / 2);
        F::finish(chains[0])
    }
}

/// Merges the upper half of `count` vectors into the lower.
#[inline(always)]
fn halve<V: Math, F: Reduction>(chains: &mut [V; CHAINS / 4], count: usize) {
    for index in 0..count / 2 {
        chains[index] = F::merge(chains[index], chains[index + count / 2]);
    }
}

/// A sum whose error does not grow with its length: segments are [reduced](reduce) on their own, and added in `f64`.
///
/// # Safety
/// As for [`reduce`].
#[inline(always)]
pub(crate) unsafe fn total<V: Math, F: Reduction, R: Values<V> + Values<Wide<V>>>(values: &R, cols: usize) -> f32 {
    let (mut col, mut earlier) = (0, 0.0);
    loop {
        let end = cols.min(col + Pass::SEGMENT);
        // SAFETY: the segment lies within the columns.
        let sum = unsafe { reduce::<V, F, R>(values, col..end) };
        if cols <= Pass::SEGMENT {
            return sum;
        }
        (col, earlier) = (end, earlier + f64::from(sum));
        if col == cols {
            return earlier as f32;
        }
    }
}

/// Rows that go through each phase of a routine together. Each phase ends in a long wait for one number, which the
/// next row's work then fills.
pub(crate) struct Group {
    input: *const u8,
    output: *mut u8,
    strides: [isize; 2],
    pub rows: usize,
    left: usize,
}

impl Group {
    pub const MAX_ROWS: usize = WIDEST;
    /// With their outputs, this many fit any L1 cache.
    pub const MAX_ELEMENTS: usize = 3072;

    #[inline(always)]
    pub fn first(pass: &Pass, input: *const u8, output: *mut u8) -> Self {
        let rows = (Self::MAX_ELEMENTS >> pass.cols.next_power_of_two().trailing_zeros()).clamp(1, Self::MAX_ROWS);
        Self { input, output, strides: [pass.input.row, pass.output.row], rows: rows.min(pass.rows), left: pass.rows }
    }

    /// Moves on. After the last group it has no rows.
    #[inline(always)]
    pub fn advance(&mut self) {
        (self.input, self.output) = (self.input(self.rows).cast(), self.output(self.rows).cast());
        self.left -= self.rows;
        self.rows = self.rows.min(self.left);
    }

    #[inline(always)]
    pub fn input(&self, row: usize) -> *const f32 {
        self.input.wrapping_offset((row as isize).wrapping_mul(self.strides[0])).cast()
    }

    #[inline(always)]
    pub fn output(&self, row: usize) -> *mut f32 {
        self.output.wrapping_offset((row as isize).wrapping_mul(self.strides[1])).cast()
    }
}
