//! The cases of the delta rule and the selective scan.

use alloc::vec::Vec;
use core::ptr;

use super::call::RunnableRoutine;
use super::matrix::{Matrix, compare, padded, seeded};
use super::reference::fuses;
use super::routine::{LONG_COLS, MAX_COLS};
use super::{Cause, approximation};
use crate::inventory::{Operation, PerToken, Recur};
use crate::types::Result;

const RATE: f32 = -0.7;
const FACTOR: f32 = 0.3;

/// The queries, keys, gates, strengths and values of some tokens.
type Inputs = [Matrix<f32>; 5];

pub(super) fn check(routine: &RunnableRoutine<Recur>) -> core::result::Result<usize, Cause> {
    let is_delta_rule = routine.operation == Operation::DeltaRule;
    let is_fused = fuses(routine.needs, !routine.needs.is_empty());
    let mul_add = |a: f32, b: f32, sum: f32| if is_fused { a.mul_add(b, sum) } else { a * b + sum };
    let widths = (1..=MAX_COLS).chain(LONG_COLS);
    for value_size in widths.clone() {
        let (tokens, key_size) = (1 + value_size % 5, 1 + value_size * 7 % 19);
        let mut random = seeded::<f32>(value_size as u64);
        let inputs = &inputs(tokens, [key_size, value_size], |_| random.next().unwrap_or_default())?;
        let mut expected: Vec<Vec<f32>> = (0..value_size).map(|_| random.by_ref().take(key_size).collect()).collect();
        let mut state = Matrix::output(padded(key_size, value_size))?.with(|row, col| expected[col][row]);
        let output = run(routine, inputs, &mut state)?;

        let ([queries, keys, gates, strengths, values], mut results) = (inputs, Vec::new());
        let dot = |row: &[f32], column: &[f32]| row.iter().zip(column).fold(0.0, |sum, (&a, &b)| mul_add(a, b, sum));
        for token in 0..tokens {
            let (decay, key) = (decay(routine, gates.at(token, 0))?, keys.row(token));
            for (column, &value) in expected.iter_mut().zip(values.row(token)) {
                let error = if is_delta_rule { value - decay * dot(key, column) } else { value };
                let delta = strengths.at(token, 0) * error;
                column.iter_mut().zip(key).for_each(|(state, &key)| *state = mul_add(key, delta, decay * *state));
                let answer = dot(queries.row(token), column);
                results.push(if is_delta_rule { FACTOR * answer } else { mul_add(FACTOR, value, answer) });
            }
        }
        let case = format_args!("{tokens} tokens on a state of {key_size} x {value_size}");
        output.verify(case, |token, col| results[token * value_size + col])?;
        state.verify(format_args!("the state after {case}"), |row, col| expected[col][row])?;
    }
    Ok(widths.count())
}

/// The routine's own decay, which is what it leaves of a state of 1. It must keep the bound of any exponential.
fn decay(routine: &RunnableRoutine<Recur>, gate: f32) -> core::result::Result<f32, Cause> {
    let mut state = Matrix::output(padded(1, 1))?.with(|_, _| 1.0);
    run(routine, &inputs(1, [1, 1], |input| [0.0, 0.0, gate, 0.0, 0.0][input])?, &mut state)?;
    let expected = approximation(Operation::Exp, RATE * gate).expect("it has a bound");
    compare(format_args!("a gate of {gate}"), Some((0, 0)), expected, state.at(0, 0).into())?;
    Ok(state.at(0, 0))
}

/// Each element is a value for the index of its input.
fn inputs(tokens: usize, [key_size, value_size]: [usize; 2], mut value: impl FnMut(usize) -> f32) -> Result<Inputs> {
    let mut input = |index: usize, cols: usize| Matrix::input(padded(tokens, cols), |_, _| value(index));
    Ok([input(0, key_size)?, input(1, key_size)?, input(2, 1)?, input(3, 1)?, input(4, value_size)?])
}

fn run(routine: &RunnableRoutine<Recur>, inputs: &Inputs, state: &mut Matrix<f32>) -> Result<Matrix<f32>> {
    let mut output = Matrix::output(inputs[4].shape())?;
    let [queries, keys, gates, strengths, values] =
        inputs.each_ref().map(|input| PerToken { first: ptr::null(), stride: input.strides().row });
    let job = Recur {
        tokens: output.shape().rows,
        key_size: state.shape().rows,
        value_size: state.shape().cols,
        state: ptr::null_mut(),
        state_stride: state.strides().row,
        next_state: isize::MAX,
        queries,
        keys,
        gates,
        strengths,
        value_stride: values.stride,
        output_stride: output.strides().row,
        rate: RATE,
        factor: FACTOR,
    };
    routine.call(job, inputs.each_ref().map(Matrix::as_input), [state.as_output(), output.as_output()])?;
    Ok(output)
}
