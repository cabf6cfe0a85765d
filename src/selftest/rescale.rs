//! The cases of the routine that finishes integer sums.

use alloc::vec::Vec;

use super::Cause;
use super::call::{Rescaling, RunnableRoutine, Source};
use super::matrix::{Matrix, Number, Random, padded};
use super::routine::{LONG_COLS, MAX_COLS};
use crate::inventory::{PostOps, Rescale, Token};
use crate::types::DataType;

pub(super) fn check(routine: &RunnableRoutine<Rescale>) -> Result<usize, Cause> {
    const VARIANTS: usize = 8;
    let cases = || (1..=MAX_COLS).chain(LONG_COLS).flat_map(|cols| (0..VARIANTS).map(move |variant| (cols, variant)));
    for (cols, variant) in cases() {
        run::<i32>(routine, cols, variant, Some(|bits| bits))?;
        run::<f32>(routine, cols, variant, Some(|bits| f32::from_bits(bits as u32)))?;
        run::<i8>(routine, cols, variant, None)?;
        run::<u8>(routine, cols, variant, None)?;
    }
    Ok(4 * cases().count())
}

/// The bits of a variant say whether the sums are floats, whether tokens differ, and whether the work is in place.
/// Only an output as wide as the sums can start out holding them, and `from_bits` puts them there.
fn run<Z: Number>(
    routine: &RunnableRoutine<Rescale>,
    cols: usize,
    variant: usize,
    from_bits: Option<fn(i32) -> Z>,
) -> Result<(), Cause> {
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
    let (float_bias, bounds, divisor) = match cols % 2 {
        0 => (Some(&float_bias[..]), [-50.0, 60.0], 0.7),
        _ => (None, PostOps::NONE.bounds, PostOps::NONE.divisor),
    };

    let sum = |row: usize, col: usize| (row * 97 + col * 37) as i32 % 401 - 200 + [0, (1 << 24) - 201][col % 9 / 8];
    let stored = |row, col| if from_floats { (sum(row, col) as f32).to_bits() as i32 } else { sum(row, col) };
    let (x, mut y) = (Matrix::input(padded(rows, cols), stored)?, Matrix::<Z>::output(padded(rows, cols))?);
    let job = Rescaling {
        rows,
        cols,
        strides: [x.strides().row, y.strides().row],
        from_floats,
        to: Z::TYPE,
        tokens: &tokens,
        bias: &bias,
        weight_sums: &sums,
        weight_zero_points: &zeros,
        weight_scales: &scales,
        float_bias,
        bounds,
        divisor,
        zero_point: 3 * (cols % 40) as i32,
    };
    let from_bits = from_bits.filter(|_| in_place);
    if let Some(from_bits) = from_bits {
        y = y.with(|row, col| from_bits(x.at(row, col)));
    }
    routine.call(&job, Source::new(x.as_input(), from_bits.is_some()), y.as_output())?;
    y.verify(format_args!("{rows} x {cols} to {:?}, variant {variant}", Z::TYPE), |row, col| {
        let (token, at) = (tokens[row % tokens.len()], |values: &[i32]| i64::from(values[col % values.len()]));
        let offset = at(&bias) - i64::from(token.zero_point) * at(&sums) - i64::from(token.sum) * at(&zeros);
        let sum = (i64::from(sum(row, col)) + offset) as i32;
        let value = sum as f32 * (token.scale * scales[col % scales.len()] / divisor);
        let bias = float_bias.map_or(0.0, |bias| bias[col]);
        Z::nearest(match Z::TYPE {
            DataType::I32 => sum.into(),
            DataType::F32 => (value + bias).clamp(bounds[0], bounds[1]).into(),
            _ if value.is_nan() => job.zero_point.into(),
            _ => f64::from(value.round_ties_even()) + f64::from(job.zero_point),
        })
    })
}
