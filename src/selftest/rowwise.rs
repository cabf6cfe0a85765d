//! The cases of routines that work on whole rows. Sums and rotations are exact; the others have their stated bounds.

use alloc::vec;
use alloc::vec::Vec;

use super::call::{Output, RunnableRoutine, Source};
use super::matrix::{Matrix, Random, compare, padded};
use super::routine::MAX_COLS;
use super::{Cause, Expected};
use crate::inventory::{Normalize, Operation, Pass, Rotate, Strides};
use crate::view::Shape;

type Outcome = Result<usize, Cause>;

/// Rows and columns: every tail, more rows than go together, and more than one segment.
fn sizes() -> impl Iterator<Item = (usize, usize)> {
    (1..=MAX_COLS).map(|cols| (1 + cols * 5 % 19, cols)).chain([(7, 64), (6, 131), (6, 600), (2, Pass::SEGMENT + 77)])
}

/// Seeded rows. Among them are one of equal values, one far from 0, some with an infinity or a NaN, and one whose
/// magnitudes reach `greatest`.
fn input(rows: usize, cols: usize, greatest: f32) -> Result<Matrix<f32>, Cause> {
    let mut random = Random::new(cols as u64);
    Ok(Matrix::input(padded(rows, cols), |row, col| match (row % 7, 8.0 * random.fraction() as f32) {
        (2, _) => -0.1,
        (3, value) => value + 1000.0,
        (4, _) if col == cols / 2 => f32::NEG_INFINITY,
        (5, _) if col == cols * 7 / 8 => f32::NAN,
        (6, value) => value / 8.0 * greatest,
        (_, value) => value,
    })?)
}

/// Checks a routine that makes a row of each row, in place and not.
fn transforms(
    (rows, cols): (usize, usize),
    greatest: f32,
    call: impl for<'a> Fn(Pass, Source<'a>, Output<'a>) -> crate::types::Result<()>,
    reference: impl Fn(usize, &[f32]) -> Vec<Expected>,
) -> Outcome {
    let x = input(rows, cols, greatest)?;
    let expected: Vec<_> = (0..rows).map(|row| reference(row, x.row(row))).collect();
    for in_place in [false, true] {
        let mut output = Matrix::<f32>::output(x.shape())?;
        if in_place {
            output = output.with(|row, col| x.at(row, col));
        }
        let pass = Pass { rows, cols, input: x.strides(), output: output.strides(), ..Pass::default() };
        call(pass, Source::new(x.as_input(), in_place), output.as_output())?;
        output.verify_within(format_args!("{rows} x {cols}, in place: {in_place}"), |row, col| expected[row][col])?;
    }
    Ok(2)
}

/// In the order that `docs/routines.md` gives.
fn sum(row: &[f32]) -> f32 {
    let halved =
        |chains: Vec<f32>| (0..chains.len() / 2).map(|at| chains[at] + chains[at + chains.len() / 2]).collect();
    let take = |mut chains: Vec<f32>, values: &[f32]| {
        let count = chains.len();
        values.iter().enumerate().for_each(|(index, value)| chains[index % count] += value);
        chains
    };
    let segment = |values: &[f32]| {
        let (runs, rest) = values.split_at(values.len() / 64 * 64);
        let sixteen = take(halved(halved(take(vec![0.0; 64], runs))), rest);
        f64::from(halved(halved(halved(halved(sixteen))))[0])
    };
    row.chunks(Pass::SEGMENT).map(segment).sum::<f64>() as f32
}

/// The column of the first NaN, or else of the first value that no other beats.
fn best(row: &[f32], beats: fn(&f32, &f32) -> bool) -> usize {
    let first = (1..row.len()).fold(0, |best, col| if beats(&row[col], &row[best]) { col } else { best });
    row.iter().position(|value| value.is_nan()).unwrap_or(first)
}

pub(super) fn check_summary(routine: &RunnableRoutine<Pass>) -> Outcome {
    let operation = routine.operation;
    for (rows, cols) in sizes() {
        // Each row has room for any kind of result.
        let results = Shape::row_major(rows, size_of::<u64>());
        let (x, mut results) = (input(rows, cols, 8.0)?, Matrix::<u8>::output(results)?.with(|_, _| 0));
        let output = Strides { col: 0, ..results.strides() };
        let pass = Pass { rows, cols, input: x.strides(), output, ..Pass::default() };
        routine.call(&pass, Source::Apart(x.as_input()), Source::NULL, results.as_output())?;
        let case = format_args!("{rows} x {cols}");
        for row in 0..rows {
            let result = usize::from_ne_bytes(core::array::from_fn(|at| results.at(row, at)));
            let float = |index: usize| f32::from_ne_bytes(core::array::from_fn(|at| results.at(row, 4 * index + at)));
            let values = x.row(row);
            let bound = |beats| match values.iter().all(|value| value.is_finite()) {
                true => Some(values[best(values, beats)]).filter(|value| beats(value, &0.0)).unwrap_or(0.0),
                false => f32::NAN,
            };
            let (expected, found) = match (operation, float(0)) {
                (Operation::RowRange, found) => {
                    compare(case, Some((row, 1)), Expected::exactly(bound(f32::gt).into()), float(1).into())?;
                    (bound(f32::lt), found)
                }
                (Operation::RowSum, found) => (sum(values), found),
                (Operation::RowMin, found) => (values[best(values, f32::lt)], found),
                (Operation::RowMax, found) => (values[best(values, f32::gt)], found),
                _ => (best(values, f32::gt) as f32, result as f32),
            };
            compare(case, Some((row, 0)), Expected::exactly(expected.into()), found.into())?;
        }
        results.verify_surroundings(case)?;
    }
    Ok(sizes().count())
}

pub(super) fn check_softmax(routine: &RunnableRoutine<Pass>) -> Outcome {
    let operation = routine.operation;
    let reference = |_, row: &[f32]| {
        let lowered = row.iter().map(|&x| f64::from(x) - f64::from(row[best(row, f32::gt)]));
        let total: f64 = lowered.clone().map(f64::exp).sum();
        let expected = |x: f64| match (operation, x - total.ln()) {
            (_, log) if !log.is_finite() => {
                Expected::exactly(if operation == Operation::Softmax { log.exp() } else { log })
            }
            (Operation::Softmax, log) => Expected { value: log.exp(), tolerance: (1e-6 - 7e-8 * x) * log.exp() },
            (_, log) => Expected { value: log, tolerance: 1e-6 - 2e-7 * log },
        };
        lowered.map(expected).collect()
    };
    sizes().map(|size| transforms(size, 8.0, |pass, x, to| routine.call(&pass, x, Source::NULL, to), reference)).sum()
}

pub(super) fn check_norm(routine: &RunnableRoutine<Normalize>) -> Outcome {
    let operation = routine.operation;
    const EPSILON: f32 = 1e-3;
    let case = |(rows, cols): (usize, usize)| {
        let mut random = Random::new(rows as u64);
        let mut parameter =
            |given: bool| given.then(|| (0..cols).map(|_| random.fraction() as f32).collect::<Vec<_>>());
        let (scales, biases) = (parameter(cols % 3 != 0), parameter(cols % 5 != 0));
        let parameters = [scales.as_deref(), biases.as_deref()];
        let reference = |_, row: &[f32]| {
            let mean_of = |term: &dyn Fn(f64) -> f64| row.iter().map(|&x| term(x.into())).sum::<f64>() / cols as f64;
            let mean = if operation == Operation::LayerNorm { mean_of(&|x| x) } else { 0.0 };
            let deviation = (mean_of(&|x| (x - mean).powi(2)) + f64::from(EPSILON)).sqrt();
            let expected = |col: usize| {
                let at =
                    |values: &Option<Vec<f32>>, otherwise| values.as_ref().map_or(otherwise, |all| all[col].into());
                let normal = (f64::from(row[col]) - mean) / deviation;
                Expected { value: normal * at(&scales, 1.0) + at(&biases, 0.0), tolerance: 1e-6 * (1.0 + normal.abs()) }
            };
            (0..cols).map(expected).collect()
        };
        transforms((rows, cols), f32::MAX, |pass, x, to| routine.call(pass, parameters, EPSILON, x, to), reference)
    };
    sizes().map(case).sum()
}

pub(super) fn check_rotary(routine: &RunnableRoutine<Rotate>) -> Outcome {
    let operation = routine.operation;
    let case = |pairs: usize| {
        let (rows, heads, head) = (1 + pairs % 6, 1 + pairs % 3, 2 * pairs + [5, 0, 0, 21][pairs % 4]);
        let mut random = Random::new(pairs as u64);
        let mut table = || Matrix::input(padded(rows, pairs), |_, _| random.fraction() as f32);
        let (cos, sin) = (table()?, table()?);
        let tables = [&cos, &sin].map(|table| (table.as_input(), table.strides().row));
        let reference = |row, values: &[f32]| {
            let mut rotated = values.to_vec();
            for (head, pair) in (0..heads).flat_map(|index| (0..pairs).map(move |pair| (index * head, pair))) {
                let places =
                    if operation == Operation::RotaryHalves { [pair, pairs + pair] } else { [2 * pair, 2 * pair + 1] };
                let ([a, b], cos, sin) = (places.map(|at| head + at), cos.at(row, pair), sin.at(row, pair));
                (rotated[a], rotated[b]) = (values[a] * cos - values[b] * sin, values[b] * cos + values[a] * sin);
            }
            rotated.into_iter().map(|value| Expected::exactly(value.into())).collect()
        };
        transforms(
            (rows, heads * head),
            8.0,
            |pass, x, to| routine.call(pass, [heads, pairs], tables, x, to),
            reference,
        )
    };
    (0..=MAX_COLS).map(case).sum()
}
