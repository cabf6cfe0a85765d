//! Softmax and its logarithm, in three phases: the greatest value, the sum of exponentials, and the outputs.

use core::marker::PhantomData;

use super::walk::{self, Group, Reduction, Span, Stored, Sum, Values};
use crate::buffer::CACHE_LINE;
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

/// The exponentials of a row less its greatest value.
struct Exponentials {
    x: *const f32,
    greatest: f32,
    /// Where they are kept as they are read.
    kept: Option<*mut f32>,
    /// A row to fetch meanwhile, since this is the only phase that does not wait on memory.
    upcoming: *const f32,
}

impl<V: Math> Values<V> for Exponentials {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        for line in 0..size_of::<V>() / CACHE_LINE {
            V::prefetch(self.upcoming.wrapping_add(span.col).wrapping_byte_add(line * CACHE_LINE).cast());
        }
        // SAFETY: the caller's columns are those of both rows.
        unsafe {
            let values = exp_nonpositive(span.load::<V>(self.x).sub(V::splat(self.greatest)));
            if let Some(kept) = self.kept {
                span.store(values, kept);
            }
            values
        }
    }
}

/// A row times a factor.
struct Scaled(*const f32, f32);

impl<V: Math> Values<V> for Scaled {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe { span.load::<V>(self.0).mul(V::splat(self.1)) }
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

/// The softmax of each row of a block, or its logarithm.
pub(crate) struct Softmax<V, const LOG: bool>(PhantomData<V>);

impl<V: Math, const LOG: bool> Body for Softmax<V, LOG> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let (mut group, cols) = (Group::first(pass, input, output), pass.cols);
        let (mut greatest, mut last) = ([0.0; Group::MAX_ROWS], [0.0; Group::MAX_ROWS]);
        while group.rows > 0 {
            let rows = group.rows.min(Group::MAX_ROWS);
            // SAFETY: the group's rows are the pass's.
            unsafe {
                for row in 0..rows {
                    greatest[row] = walk::reduce::<V, Greatest, _>(&Stored(group.input(row)), 0..cols);
                }
                for row in 0..rows {
                    let (x, upcoming) = (group.input(row), group.input(row + rows));
                    let kept = if LOG { None } else { Some(group.output(row)) };
                    let sum =
                        walk::total::<V, Sum, _>(&Exponentials { x, greatest: greatest[row], kept, upcoming }, cols);
                    last[row] = if LOG { ln(sum) } else { 1.0 / sum };
                }
                for row in 0..rows {
                    let output = group.output(row);
                    if LOG {
                        walk::write::<V, _>(&Lowered(group.input(row), [greatest[row], last[row]]), output, cols);
                    } else {
                        walk::write::<V, _>(&Scaled(output, last[row]), output, cols);
                    }
                }
            }
            group.advance();
        }
    }
}
