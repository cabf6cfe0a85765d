//! The cases of the routine that finishes integer sums.

use alloc::vec::Vec;

use super::Cause;
use super::matrix::{Matrix, Number, Random, padded};
use super::routine::{LONG_COLS, MAX_COLS};
use crate::DataType;
use crate::inventory::{Entry, PostOps, Rescale, Token, Values};

/// # Safety
/// `entry` must be the routine's code, and this CPU must be able to run it.
pub(super) unsafe fn check(entry: Entry<Rescale>) -> Result<usize, Cause> {
    const VARIANTS: usize = 8;
    let cases = || (1..=MAX_COLS).chain(LONG_COLS).flat_map(|cols| (0..VARIANTS).map(move |variant| (cols, variant)));
    for (cols, variant) in cases() {
        // SAFETY: the caller vouches for the entry.
        unsafe {
            run::<i32>(entry, cols, variant)?;
            run::<f32>(entry, cols, variant)?;
            run::<i8>(entry, cols, variant)?;
            run::<u8>(entry, cols, variant)?;
        }
    }
    Ok(4 * cases().count())
}

/// The bits of a variant say whether the sums are floats, whether tokens differ, and whether the work is in place.
unsafe fn run<Z: Number>(entry: Entry<Rescale>, cols: usize, variant: usize) -> Result<(), Cause> {
    let [from_floats, tokens_differ, in_place] = [1, 2, 4].map(|bit| variant & bit != 0);
    let (rows, mut random) = (1 + cols % 3, Random::new((cols << 8 | variant) as u64));
    // Some cases wrap, and the rest stay in the range of a byte or near it.
    let reach = if cols.is_multiple_of(5) { f64::from(i32::MAX) } else { 100.0 };
    let mut draw = |most: usize, reach: f64| -> Vec<i32> {
        let count = if random.byte() < 64 { 1 } else { most };
        (0..count).map(|_| (random.fraction() * reach) as i32).collect()
    };
    let [bias, sums, zeros, steps] = [reach, reach, 3.0, 8.0].map(|reach| draw(cols, reach));
    let scales: Vec<_> = steps.iter().map(|&step| if step == 7 { f32::NAN } else { step as f32 / 8.0 }).collect();
    let token =
        |row: usize| Token { scale: [0.5, 0.3, 1.0][row], zero_point: 2 - row as i32, sum: 40 * row as i32 - 9 };
    let tokens: Vec<_> = (0..if tokens_differ { rows } else { 1 }).map(token).collect();
    let float_bias: Vec<_> = (0..cols).map(|col| col as f32 / 4.0).collect();
    let post_ops = match cols % 2 {
        0 => PostOps { bias: float_bias.as_ptr(), bounds: [-50.0, 60.0], divisor: 0.7 },
        _ => PostOps::NONE,
    };

    let sum = |row: usize, col: usize| (row * 97 + col * 37) as i32 % 401 - 200 + [0, (1 << 24) - 201][col % 9 / 8];
    let stored = |row, col| if from_floats { (sum(row, col) as f32).to_bits() as i32 } else { sum(row, col) };
    let (mut x, mut y) = (Matrix::input(padded(rows, cols), stored)?, Matrix::<Z>::output(padded(rows, cols))?);
    let job = Rescale {
        rows,
        cols,
        strides: [x.strides().row, y.strides().row],
        from_floats,
        to: Z::TYPE,
        tokens: Values::new(&tokens, 0),
        bias: Values::new(&bias, 0),
        weight_sums: Values::new(&sums, 0),
        weight_zero_points: Values::new(&zeros, 0),
        weight_scales: Values::new(&scales, 0),
        post_ops,
        zero_point: 3 * (cols % 40) as i32,
    };
    let (output, in_place) = (y.origin(), in_place && !Z::TYPE.is_byte());
    // SAFETY: both matrices have the job's sizes, and equal strides if their elements have one size.
    unsafe {
        for row in 0..if in_place { rows } else { 0 } {
            output.offset(row as isize * job.strides[1]).cast::<i32>().copy_from(x.row(row).as_ptr(), cols);
        }
        entry(&job, if in_place { output } else { x.origin() }, core::ptr::null(), output);
    }
    y.verify(format_args!("{rows} x {cols} to {:?}, variant {variant}", Z::TYPE), |row, col| {
        let (token, at) = (tokens[row % tokens.len()], |values: &[i32]| i64::from(values[col % values.len()]));
        let offset = at(&bias) - i64::from(token.zero_point) * at(&sums) - i64::from(token.sum) * at(&zeros);
        let sum = (i64::from(sum(row, col)) + offset) as i32;
        let value = sum as f32 * (token.scale * scales[col % scales.len()] / post_ops.divisor);
        let bias = if post_ops.bias.is_null() { 0.0 } else { float_bias[col] };
        Z::nearest(match Z::TYPE {
            DataType::I32 => sum.into(),
            DataType::F32 => (value + bias).clamp(post_ops.bounds[0], post_ops.bounds[1]).into(),
            _ if value.is_nan() => job.zero_point.into(),
            _ => f64::from(value.round_ties_even()) + f64::from(job.zero_point),
        })
    })
}
