//! Layer norm and RMS norm.
//!
//! The mean is taken about the row's first value and kept in two parts, and the variance is taken about the mean. So
//! a large common offset costs no accuracy, and equal values give exact zeros.
//!
//! A row whose squares leave the range of `f32` shows that in its variance, and is done again in `f64`.

use core::marker::PhantomData;

use super::walk::{self, Group, Span, Stored, Sum, SumOfSquares, Values};
use crate::generic::math::{Math, inverse_sqrt};
use crate::generic::target::Body;
use crate::inventory::{Normalize, Pass};

/// The least and the greatest, epsilon included. Under 2⁻¹⁰⁰, squares that underflowed may be missing from it.
const TRUSTED_VARIANCES: [f32; 2] = [1.0 / (1u128 << 100) as f32, f32::MAX];

/// A mean has an error in proportion to its distance from the value that it is taken about. So it is taken again if the
/// square of that distance is over this many variances, which only a row of more values than this can bring about.
const OUTLIER: usize = 64;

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
    /// A later row, which is prefetched while this one is computed.
    prefetch_row: *const f32,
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
        span.prefetch::<V>(self.prefetch_row);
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
                    if CENTRED && cols > OUTLIER {
                        let distance = means[row] - group.input(row).read();
                        if distance * distance > squares * share * OUTLIER as f32 {
                            let deviations = Deviations(group.input(row), means[row]);
                            rests[row] = walk::total::<V, Sum, _>(&deviations, cols) * share;
                        }
                    }
                    factors[row] = squares * share - if CENTRED { rests[row] * rests[row] } else { 0.0 };
                }
                // A bit for each row whose factor can be trusted.
                let mut in_range = 0;
                for vector in 0..rows.div_ceil(V::LANES) {
                    let place = factors.as_mut_ptr().add(vector * V::LANES);
                    let variances = V::load(place).at_least(V::zero()).add(V::splat(epsilon));
                    V::splat(1.0).div(variances.sqrt()).store(place);
                    in_range |=
                        V::mask_bits(variances.within(TRUSTED_VARIANCES).equal(variances)) << (vector * V::LANES);
                }
                for row in 0..rows {
                    let (x, mean, factor) = (group.input(row), means[row], factors[row]);
                    if in_range >> row & 1 == 0 {
                        continue;
                    }
                    let values = Normalized::<CENTRED> {
                        x,
                        prefetch_row: group.input(row + rows),
                        mean,
                        factor,
                        correction: -rests[row] * factor,
                        scale,
                        bias,
                    };
                    walk::write::<V, _>(&values, group.output(row), cols);
                }
                let out_of_range = !in_range & ((1 << rows) - 1);
                if out_of_range != 0 {
                    normalize_rows_in_f64(job, CENTRED, (group.input(0), group.output(0)), out_of_range);
                }
            }
            group.advance();
        }
    }
}

/// The rows whose bits are set, counted from these first ones.
///
/// # Safety
/// They must be rows of the job.
#[cold]
#[inline(never)]
unsafe fn normalize_rows_in_f64(job: &Normalize, is_centred: bool, (x, output): (*const f32, *mut f32), rows: u32) {
    let Pass { input: x_strides, output: output_strides, .. } = job.pass;
    for row in (0..Group::MAX_ROWS).filter(|row| rows >> row & 1 == 1) {
        // SAFETY: both sides have this row.
        unsafe {
            let (x, output) =
                (x.byte_offset(x_strides.offset(row, 0)), output.byte_offset(output_strides.offset(row, 0)));
            normalize_in_f64(job, is_centred, x, output);
        }
    }
}

/// One row, in a type whose range holds the square of any `f32`.
///
/// # Safety
/// Both rows must have the job's columns. They may be the same.
unsafe fn normalize_in_f64(job: &Normalize, is_centred: bool, x: *const f32, output: *mut f32) {
    let cols = job.pass.cols;
    // SAFETY: it is given only columns of the job, in rows that have them.
    let at = |row: *const f32, col: usize| f64::from(unsafe { row.add(col).read() });
    let mean_of = |term: &dyn Fn(f64) -> f64| (0..cols).map(|col| term(at(x, col))).sum::<f64>() / cols as f64;

    let first = if is_centred { at(x, 0) } else { 0.0 };
    let offset = if is_centred { mean_of(&|x| x - first) } else { 0.0 };
    let deviation = |x: f64| x - first - offset;
    let factor = inverse_sqrt(mean_of(&|x| deviation(x) * deviation(x)) + f64::from(job.epsilon));
    for col in 0..cols {
        let scale = if job.scale.is_null() { 1.0 } else { at(job.scale, col) };
        let bias = if job.bias.is_null() { 0.0 } else { at(job.bias, col) };
        // SAFETY: the output has this column, and the input's has been read for the last time.
        unsafe { output.add(col).write((deviation(at(x, col)) * factor * scale + bias) as f32) };
    }
}
