//! Routines that make one number of each row.

use core::marker::PhantomData;

use super::walk::{self, Reduction, Span, Stored, Sum, Wide};
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::generic::tile::opaque;
use crate::generic::vector::Vector;
use crate::inventory::Pass;

/// The greatest value, or else the least. NaN if there is one.
struct Extreme<const GREATEST: bool>;

impl<const GREATEST: bool> Reduction for Extreme<GREATEST> {
    const NEUTRAL: f32 = if GREATEST { f32::NEG_INFINITY } else { f32::INFINITY };

    #[inline(always)]
    fn merge<V: Math>(a: V, b: V) -> V {
        if GREATEST { a.max_or_nan(b) } else { a.min_or_nan(b) }
    }

    #[inline(always)]
    fn finish<V: Math>(lanes: V) -> f32 {
        match V::mask_bits(lanes.equal(lanes)) == (1 << V::LANES) - 1 {
            false => f32::NAN,
            true if GREATEST => lanes.max_lane(),
            true => -lanes.xor(lanes.constant(-0.0)).max_lane(),
        }
    }
}

/// What one routine makes of a row.
pub(crate) trait Summary {
    type Output;

    /// # Safety
    /// The row must have these columns, and the CPU the vector's instructions.
    unsafe fn of<V: Math>(row: Stored, cols: usize) -> Self::Output;
}

pub(crate) struct RowSum;
pub(crate) struct RowExtreme<const GREATEST: bool>;
pub(crate) struct RowRange;
pub(crate) struct ArgMax;

impl Summary for RowSum {
    type Output = f32;

    #[inline(always)]
    unsafe fn of<V: Math>(row: Stored, cols: usize) -> f32 {
        // SAFETY: the caller's promises are the same.
        unsafe { walk::total::<V, Sum, _>(&row, cols) }
    }
}

impl<const GREATEST: bool> Summary for RowExtreme<GREATEST> {
    type Output = f32;

    #[inline(always)]
    unsafe fn of<V: Math>(row: Stored, cols: usize) -> f32 {
        // SAFETY: the caller's promises are the same.
        unsafe { walk::reduce::<V, Extreme<GREATEST>, _>(&row, 0..cols) }
    }
}

impl Summary for RowRange {
    type Output = [f32; 2];

    #[inline(always)]
    unsafe fn of<V: Math>(row: Stored, cols: usize) -> [f32; 2] {
        /// The least value, the greatest, and a sum of zeros that only an infinity or a NaN makes NaN.
        #[inline(always)]
        fn take<V: Math>([least, greatest, zeros]: [V; 3], x: V) -> [V; 3] {
            [least.at_most(x), greatest.at_least(x), x.mul_add(x.constant(0.0), zeros)]
        }
        // SAFETY: each span lies within the columns. The lanes that a partial one leaves out are 0.
        unsafe {
            let (mut wide, mut col) = ([Wide::<V>::zero(); 3], 0);
            while !V::EMULATED && col + Wide::<V>::LANES <= cols {
                (wide, col) = (take(wide, Span::whole(col).load(row.0)), col + Wide::<V>::LANES);
            }
            let [mut least, mut greatest, mut zeros] = [V::zero(); 3];
            for part in 0..wide[0].0.len() {
                (least, greatest) = (least.at_most(wide[0].0[part]), greatest.at_least(wide[1].0[part]));
                zeros = zeros.add(wide[2].0[part]);
            }
            while col < cols {
                let x = Span::partial(col, V::LANES.min(cols - col)).load(row.0);
                ([least, greatest, zeros], col) = (take([least, greatest, zeros], x), opaque(col + V::LANES));
            }
            match zeros.sum() == 0.0 {
                true => [0.0 - least.abs().max_lane(), greatest.abs().max_lane()],
                false => [f32::NAN; 2],
            }
        }
    }
}

impl Summary for ArgMax {
    type Output = usize;

    /// Finds the first segment that holds the greatest value, and then searches only that.
    #[inline(always)]
    unsafe fn of<V: Math>(row: Stored, cols: usize) -> usize {
        const SEGMENT: usize = 1024;
        let (mut greatest, mut col) = (f32::NEG_INFINITY, 0);
        // SAFETY: each segment and span lies within the columns.
        unsafe {
            let mut start = 0;
            while start < cols && !greatest.is_nan() {
                let found = walk::reduce::<V, Extreme<true>, _>(&row, start..cols.min(start + SEGMENT));
                if found > greatest || found.is_nan() {
                    (greatest, col) = (found, start);
                }
                start += SEGMENT;
            }
            loop {
                let values: V = Span::partial(col, V::LANES.min(cols - col)).load(row.0);
                let matches = match greatest.is_nan() {
                    true => V::mask_bits(values.equal(values)) ^ ((1 << V::LANES) - 1),
                    false => V::mask_bits(values.equal(values.constant(greatest))),
                };
                if matches != 0 || col + V::LANES >= cols {
                    return col + matches.trailing_zeros() as usize;
                }
                col += V::LANES;
            }
        }
    }
}

/// A summary of each row of a block.
pub(crate) struct Summaries<V, S>(PhantomData<(V, S)>);

impl<V: Math, S: Summary> Body for Summaries<V, S> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        for row in 0..pass.rows {
            // SAFETY: the pass has this row, and an output for it.
            unsafe {
                let summary = S::of::<V>(Stored(input.offset(pass.input.offset(row, 0)).cast()), pass.cols);
                output.offset(pass.output.offset(row, 0)).cast::<S::Output>().write(summary);
            }
        }
    }
}
