//! Softmax and its logarithm, in three phases: the greatest value, the sum of exponentials, and the outputs.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::walk::{self, Group, Reduction, SHORT, Span, Stored, Sum, Values, WIDEST};
use crate::generic::math::{Math, exp_nonpositive};
use crate::generic::target::Body;
use crate::inventory::Pass;

/// The greatest value that is not NaN. A NaN reaches the outputs through the sum.
struct Greatest;

impl Reduction for Greatest {
    const NEUTRAL: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn merge<V: Math>(a: V, b: V) -> V {
        a.max(b)
    }

    #[inline(always)]
    fn finish<V: Math>(lanes: V) -> f32 {
        lanes.max_lane()
    }
}

/// A row of exponentials. If it is `PADDED` it has room for whole vectors, whose loads need not wait for masked stores
/// to reach the cache.
#[derive(Clone, Copy)]
struct Kept<const PADDED: bool>(*mut f32);

impl<const PADDED: bool> Kept<PADDED> {
    #[inline(always)]
    fn span(span: Span) -> Span {
        if PADDED { Span::whole(span.col) } else { span }
    }
}

/// The exponentials of a row less its greatest value.
struct Exponentials<const PADDED: bool> {
    x: *const f32,
    greatest: f32,
    /// Where they are kept as they are read.
    kept: Option<Kept<PADDED>>,
    /// A later row, which is prefetched here since this is the only phase that does not wait on memory.
    prefetch_row: *const f32,
}

impl<V: Math, const PADDED: bool> Values<V> for Exponentials<PADDED> {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        span.prefetch::<V>(self.prefetch_row);
        // SAFETY: the caller's columns are those of both rows.
        unsafe {
            let values = exp_nonpositive(span.load::<V>(self.x).sub(V::splat(self.greatest)));
            if let Some(kept) = self.kept {
                Kept::<PADDED>::span(span).store(values, kept.0);
            }
            values
        }
    }
}

/// The exponentials of a row, but for that of its greatest value.
struct Lesser(Exponentials<false>);

impl<V: Math> Values<V> for Lesser {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe {
            let values: V = self.0.at(span);
            V::select(values.less(V::splat(1.0)), values, V::splat(0.0))
        }
    }
}

/// A row times a factor.
struct Scaled<const PADDED: bool>(Kept<PADDED>, f32);

impl<V: Math, const PADDED: bool> Values<V> for Scaled<PADDED> {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe { Kept::<PADDED>::span(span).load::<V>(self.0.0).mul(V::splat(self.1)) }
    }
}

/// A row less two values in turn, of which the first may be far larger.
struct Lowered(*const f32, [f32; 2]);

impl<V: Math> Values<V> for Lowered {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe { span.load::<V>(self.0).sub(V::splat(self.1[0])).sub(V::splat(self.1[1])) }
    }
}

/// The logarithm of a sum that is at least 1, or NaN: that of a power of two, and a series in atanh for the rest.
#[inline(always)]
fn ln(sum: f32) -> f32 {
    use core::f64::consts::{LN_2, SQRT_2};
    let sum = f64::from(sum);
    let biased = (sum * SQRT_2).to_bits() >> 52;
    let power = f64::from_bits(biased << 52);
    let ratio = (sum - power) / (sum + power);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    (f64::from(biased as i32 - 1023) * LN_2 + ratio * series) as f32
}

/// Under this, a sum of exponentials has lost much of what the lesser values add to the greatest one's 1. That is all
/// there is to its logarithm, so they are summed again by themselves.
const NEARLY_ONE: f32 = 1.0 + 1.0 / 256.0;

/// ln(1 + `rest`), where that sum is under [`NEARLY_ONE`].
#[inline(always)]
fn ln_near_one(rest: f32) -> f32 {
    rest * (1.0 - rest * (0.5 - rest / 3.0))
}

/// The softmax of each row of a block, or its logarithm.
pub(crate) struct Softmax<V, const LOG: bool>(PhantomData<V>);

impl<V: Math, const LOG: bool> Body for Softmax<V, LOG> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let group = Group::first(pass, input, output);
        // SAFETY: the caller's promises are the same. Each arm drops the loops that its rows are too short for.
        unsafe {
            match pass.cols {
                cols if V::EMULATED => Self::groups::<false>(group, cols, 0),
                cols @ ..=WIDEST if V::MASKS => Self::groups::<true>(group, cols, WIDEST),
                cols @ ..=SHORT => Self::groups::<true>(group, cols, cols.next_multiple_of(WIDEST)),
                cols => Self::groups::<false>(group, cols, 0),
            }
        }
    }
}

impl<V: Math, const LOG: bool> Softmax<V, LOG> {
    /// If rows are `PADDED`, their exponentials are kept on the stack, `padded` columns apart.
    #[inline(always)]
    unsafe fn groups<const PADDED: bool>(mut group: Group, cols: usize, padded: usize) {
        #[repr(align(64))]
        struct Rows([MaybeUninit<f32>; Group::MAX_ELEMENTS]);
        let mut memory = Rows([MaybeUninit::uninit(); Group::MAX_ELEMENTS]);
        let memory = memory.0.as_mut_ptr().cast::<f32>();
        let (mut greatest, mut last) = ([0.0; Group::MAX_ROWS], [0.0; Group::MAX_ROWS]);
        while group.rows > 0 {
            let rows = group.rows.min(Group::MAX_ROWS);
            // SAFETY: the group's rows are the pass's, and short ones fit the memory with their padding.
            unsafe {
                let kept = |row| Kept::<PADDED>(if PADDED { memory.add(row * padded) } else { group.output(row) });
                for row in 0..rows {
                    greatest[row] = walk::reduce::<V, Greatest, _>(&Stored(group.input(row)), 0..cols);
                }
                for row in 0..rows {
                    let (x, prefetch_row, kept) =
                        (group.input(row), group.input(row + rows), (!LOG).then_some(kept(row)));
                    last[row] = walk::total::<V, Sum, _>(
                        &Exponentials { x, greatest: greatest[row], kept, prefetch_row },
                        cols,
                    );
                }
                for row in 0..rows {
                    last[row] = if !LOG {
                        1.0 / last[row]
                    } else if last[row] < NEARLY_ONE {
                        let x = group.input(row);
                        let lesser = Lesser(Exponentials { x, greatest: greatest[row], kept: None, prefetch_row: x });
                        ln_near_one(walk::total::<V, Sum, _>(&lesser, cols))
                    } else {
                        ln(last[row])
                    };
                }
                for row in 0..rows {
                    let output = group.output(row);
                    if LOG {
                        walk::write::<V, _>(&Lowered(group.input(row), [greatest[row], last[row]]), output, cols);
                    } else {
                        walk::write::<V, _>(&Scaled(kept(row), last[row]), output, cols);
                    }
                }
            }
            group.advance();
        }
    }
}
