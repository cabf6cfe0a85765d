//! The cases of a routine.

use super::approximation::clamped_swiglu;
use super::call::{RunnableRoutine, Source};
use super::matrix::{Matrix, padded, scattered, seeded};
use super::reference::{self, Real};
use super::{Cause, Expected, approximation, conversion, rowwise};
use crate::inventory::{Operation, Pass};
use crate::view::Shape;

/// Two of the widest vectors, and a tail.
pub(super) const MAX_COLS: usize = 35;
/// Rows that reach the unrolled loops, and the aligned ones.
pub(super) const LONG_COLS: [usize; 3] = [64, 131, 531];
const SCALARS: [f64; 2] = [-0.3, 0.7];

/// What the output shares its memory with.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Alias {
    Nothing,
    Input,
    Operand,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    input: Shape,
    operand: Shape,
    output: Shape,
    alias: Alias,
}

pub(super) fn check<T: Real>(routine: &RunnableRoutine<Pass>) -> Result<usize, Cause> {
    let operation = routine.operation;
    let arithmetic = reference::arithmetic::<T>(operation);
    let approximate = |x: f32, y: f32| match operation {
        Operation::ClampedSwiglu => Some(clamped_swiglu(x, y, SCALARS.map(|scalar| scalar as f32))),
        _ => approximation(operation, x),
    };
    if routine.data != T::TYPE || arithmetic.is_none() && approximate(0.0, 0.0).is_none() {
        use Operation::{ArgMax, LogSoftmax, RowMax, RowMin, RowRange, RowSum, Softmax};
        return match operation {
            RowSum | RowMin | RowMax | RowRange | ArgMax => rowwise::check_summary(routine),
            Softmax | LogSoftmax => rowwise::check_softmax(routine),
            _ => conversion::check(routine),
        };
    }
    let reference = |x: T, y: T| {
        let exact = arithmetic.map(|arithmetic| Expected::exactly(arithmetic(x, y, SCALARS.map(T::from_f64)).value()));
        exact.or_else(|| approximate(x.value() as f32, y.value() as f32)).expect("it has one or the other")
    };
    let mut cases = 0;
    for cols in (1..=MAX_COLS).chain(LONG_COLS) {
        // Copies transpose in blocks, so they need many heights too.
        let rows = 1 + cols * 7 % if operation == Operation::Copy { 19 } else { 3 };
        let (by_rows, by_cols, apart) = (padded(rows, cols), padded(cols, rows).transposed(), scattered(rows, cols));
        let broadcasts = [(0, 0), (0, 1), (1, 0)].map(|(row, col)| Shape::strided(rows, cols, row, col));
        let plain = Case { input: by_rows, operand: by_rows, output: by_rows, alias: Alias::Nothing };
        let mut run = |case| {
            cases += 1;
            run(routine, &reference, case)
        };
        for shape in [by_rows, by_cols, apart].into_iter().chain(broadcasts) {
            if operation == Operation::Copy {
                [by_rows, by_cols, apart]
                    .into_iter()
                    .try_for_each(|output| run(Case { input: shape, output, ..plain }))?;
            } else {
                run(Case { operand: shape, ..plain })?;
            }
        }
        let dense = Shape::row_major(rows, cols);
        run(Case { input: dense, operand: dense, output: dense, ..plain })?;
        run(Case { alias: Alias::Input, ..plain })?;
        run(Case { alias: Alias::Operand, ..plain })?;
    }
    Ok(cases)
}

/// Seeded values, of which every fifth is a special one.
fn values<T: Real>(seed: usize) -> impl FnMut(usize, usize) -> T {
    let tiny = T::min_positive_value() * T::epsilon();
    let special = [T::nan(), T::infinity(), T::neg_infinity(), T::zero(), T::neg_zero(), tiny, T::max_value()];
    let mut values = (seed..).zip(seeded::<T>(seed as u64));
    move |_, _| match values.next().unwrap_or_default() {
        (index, _) if index % 5 == 0 => special[index % special.len()],
        (index, value) => value * T::from_f64([1.0, 4.0, 1.0, 100.0][index % 4]),
    }
}

fn run<T: Real>(
    routine: &RunnableRoutine<Pass>,
    reference: &dyn Fn(T, T) -> Expected,
    case: Case,
) -> Result<(), Cause> {
    let Shape { rows, cols, .. } = case.output;
    let x = Matrix::<T>::input(case.input, values(cols))?;
    let y = Matrix::<T>::input(case.operand, values(2 * cols + 1))?;
    let mut output = match (case.alias, Matrix::output(case.output)?) {
        (Alias::Nothing, output) => output,
        (Alias::Input, output) => output.with(|row, col| x.at(row, col)),
        (Alias::Operand, output) => output.with(|row, col| y.at(row, col)),
    };
    let pass =
        Pass { rows, cols, input: x.strides(), operand: y.strides(), output: output.strides(), scalars: SCALARS };
    let input = Source::new(x.as_input(), case.alias == Alias::Input);
    let operand = Source::new(y.as_input(), case.alias == Alias::Operand);
    routine.call(&pass, input, operand, output.as_output())?;
    output.verify_within(format_args!("{case:?}"), |row, col| reference(x.at(row, col), y.at(row, col)))
}
