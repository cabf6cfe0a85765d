//! Layer norm and RMS norm.
//!
//! The mean is taken about the row's first value and kept in two parts, and the variance is taken about the mean. So
//! a large common offset costs no accuracy, and equal values give exact zeros.

use core::marker::PhantomData;

use super::walk::{self, Group, Span, Stored, Sum, SumOfSquares, Values};
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::inventory::Normalize;

/// A row less a value.
struct Deviations(*const f32, f32);

impl<V: Math> Values<V> for Deviations {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's promises are the same.
        unsafe { span.load::<V>(self.0).sub(V::splat(self.1)) }
    }
}

/// One row of outputs.
struct Normalized<const CENTRED: bool> {
    x: *const f32,
    /// A row to fetch meanwhile.
    upcoming: *const f32,
    mean: f32,
    factor: f32,
    /// What the rest of the mean adds to a normalised value.
    correction: f32,
    scale: *const f32,
    bias: *const f32,
}

impl<V: Math, const CENTRED: bool> Values<V> for Normalized<CENTRED> {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        span.prefetch::<V>(self.upcoming);
        // SAFETY: the caller's columns are those of all three rows.
        unsafe {
            let (x, factor) = (span.load::<V>(self.x), V::splat(self.factor));
            let normal = match CENTRED {
                true => x.sub(V::splat(self.mean)).mul_add(factor, V::splat(self.correction)),
                false => x.mul(factor),
            };
            match (self.scale.is_null(), self.bias.is_null()) {
                (false, false) => normal.mul_add(span.load(self.scale), span.load(self.bias)),
                (false, true) => normal.mul(span.load(self.scale)),
                (true, false) => normal.add(span.load(self.bias)),
                (true, true) => normal,
            }
        }
    }
}

/// The layer norm of each row of a block if `CENTRED`, or else the RMS norm.
pub(crate) struct Norm<V, const CENTRED: bool>(PhantomData<V>);

impl<V: Math, const CENTRED: bool> Body for Norm<V, CENTRED> {
    type Job = Normalize;

    #[inline(always)]
    unsafe fn run(job: &Normalize, input: *const u8, _: *const u8, output: *mut u8) {
        let Normalize { ref pass, scale, bias, epsilon } = *job;
        let (mut group, cols) = (Group::first(pass, input, output), pass.cols);
        let share = 1.0 / cols as isize as f32;
        let [mut means, mut rests, mut factors] = [[0.0; Group::MAX_ROWS]; 3];
        while group.rows > 0 {
            let rows = group.rows.min(Group::MAX_ROWS);
            // SAFETY: the group's rows are the pass's, and whole vectors fill the arrays.
            unsafe {
                for row in 0..if CENTRED { rows } else { 0 } {
                    let (x, first) = (group.input(row), group.input(row).read());
                    let offset = walk::total::<V, Sum, _>(&Deviations(x, first), cols) * share;
                    means[row] = first + offset;
                    rests[row] = offset - (means[row] - first);
                }
                for row in 0..rows {
                    let squares = match CENTRED {
                        true => walk::total::<V, SumOfSquares, _>(&Deviations(group.input(row), means[row]), cols),
                        false => walk::total::<V, SumOfSquares, _>(&Stored(group.input(row)), cols),
                    };
                    factors[row] = squares * share - if CENTRED { rests[row] * rests[row] } else { 0.0 };
                }
                for vector in 0..rows.div_ceil(V::LANES) {
                    let place = factors.as_mut_ptr().add(vector * V::LANES);
                    let variances = V::load(place).at_least(V::zero());
                    V::splat(1.0).div(variances.add(V::splat(epsilon)).sqrt()).store(place);
                }
                for row in 0..rows {
                    let (x, mean, factor) = (group.input(row), means[row], factors[row]);
                    let values = Normalized::<CENTRED> {
                        x,
                        upcoming: group.input(row + rows),
                        mean,
                        factor,
                        correction: -rests[row] * factor,
                        scale,
                        bias,
                    };
                    walk::write::<V, _>(&values, group.output(row), cols);
                }
            }
            group.advance();
        }
    }
}
