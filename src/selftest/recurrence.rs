//! The cases of the delta rule, the selective scan and the short convolution.

use alloc::vec::Vec;
use core::ptr;

use super::call::RunnableRoutine;
use super::matrix::{Matrix, compare, padded, seeded};
use super::reference::fuses;
use super::routine::{LONG_COLS, MAX_COLS};
use super::{Cause, approximation};
use crate::inventory::{Operation, PerToken, Recur, RoutineSpec, Taps};
use crate::types::Result;

const RATE: f32 = -0.7;
const FACTOR: f32 = 0.3;

/// The queries, keys, gates, strengths and values of some tokens.
type Inputs = [Matrix<f32>; 5];

fn mul_add_of(routine: &RoutineSpec) -> fn(f32, f32, f32) -> f32 {
    if fuses(routine.needs, !routine.needs.is_empty()) { f32::mul_add } else { |a, b, sum| a * b + sum }
}

pub(super) fn check(routine: &RunnableRoutine<Recur>) -> core::result::Result<usize, Cause> {
    let is_delta_rule = routine.operation == Operation::DeltaRule;
    let mul_add = mul_add_of(routine);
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

pub(super) fn check_convolution(routine: &RunnableRoutine<Taps>) -> core::result::Result<usize, Cause> {
    let (mul_add, widths) = (mul_add_of(routine), (1..=MAX_COLS).chain(LONG_COLS));
    for channels in widths.clone() {
        let (tokens, taps, mut random) = (1 + channels % 6, 1 + channels % 5, seeded::<f32>(channels as u64));
        let mut input = |rows| Matrix::input(padded(rows, channels), |_, _| random.next().unwrap_or_default());
        let (history, weights) = (input(taps - 1 + tokens)?, input(taps)?);
        let x = Matrix::input(padded(tokens, channels), |token, col| history.at(taps - 1 + token, col))?;
        let mut state = Matrix::output(padded(taps - 1, channels))?.with(|row, col| history.at(row, col));
        let mut y = Matrix::<f32>::output(x.shape())?;
        let job = Taps {
            tokens,
            channels,
            taps,
            state: ptr::null_mut(),
            state_stride: state.strides().row,
            input_stride: x.strides().row,
            weight_stride: weights.strides().row,
            output_stride: y.strides().row,
            is_followed: channels % 2 == 0,
        };
        routine.call(job, [x.as_input(), weights.as_input()], [state.as_output(), y.as_output()])?;

        let case = format_args!("{tokens} tokens by {taps} taps, in {channels} channels");
        y.verify(case, |token, col| {
            (0..taps).fold(0.0, |sum, tap| mul_add(weights.at(tap, col), history.at(token + tap, col), sum))
        })?;
        state.verify(format_args!("the state after {case}"), |row, col| history.at(tokens + row, col))?;
    }
    Ok(widths.count())
}
