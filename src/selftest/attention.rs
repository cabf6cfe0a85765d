//! The cases of an attention routine. They are held to a bound about the softmax in `f64`.

use alloc::vec::Vec;
use core::cell::Cell;
use core::ptr;

use half::{bf16, f16};

use super::call::{Queries, RunnableRoutine};
use super::matrix::{Matrix, Number, Random, compare, padded};
use super::sample::dequantized_blocks;
use super::{Cause, Expected};
use crate::inventory::{Attend, Operation, Phase};
use crate::types::{DataType, Format};
use crate::view::{MatRef, Shape};

const TOLERANCE: f64 = 1e-5;
const SCALE: f32 = 0.4;
const ORIGIN: f32 = 7.0;
/// Each is one call of the routine on this many keys.
const BLOCKS: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Case {
    decodes: bool,
    queries: usize,
    /// Of each block.
    keys: usize,
    key_size: usize,
    value_size: usize,
    /// Whether each block is a segment of its own.
    merges: bool,
    reach: [f32; 2],
    cap: f32,
    /// Whether there is a bias, and if so whether it is shared.
    bias: Option<bool>,
    has_slopes: bool,
    has_sinks: bool,
    skips_zeros: bool,
}

pub(super) fn check(routine: &RunnableRoutine<Attend>) -> Result<usize, Cause> {
    let decodes = routine.operation != Operation::Prefill;
    let size = |seed: usize| match routine.data {
        DataType::U8 => 2 * Attend::LANES * (1 + seed % 4),
        _ if decodes => Attend::LANES * (1 + seed % 7),
        _ => 1 + seed % 19,
    };
    for seed in 0..Attend::KEYS {
        let case = Case {
            decodes,
            queries: 1 + if decodes { seed % Attend::FEW_QUERIES } else { seed * 7 % 71 },
            keys: 1 + seed * 27 % Attend::KEYS,
            key_size: size(seed / 2),
            value_size: size(seed / 3 + seed),
            merges: seed % 3 == 0,
            reach: [[-300.0, 300.0], [-300.0, 1.0], [-5.0, 20.0]][seed / 3 % 3],
            cap: if seed % 5 == 4 { 1.5 } else { 0.0 },
            bias: [None, Some(true), Some(false)][seed / 9 % 3],
            has_slopes: seed % 7 == 3,
            has_sinks: seed % 4 == 1,
            skips_zeros: seed % 11 == 10,
        };
        match routine.data {
            DataType::F16 => run::<f16>(routine, case),
            DataType::Bf16 => run::<bf16>(routine, case),
            DataType::U8 => run::<u8>(routine, case),
            _ => run::<f32>(routine, case),
        }?;
    }
    Ok(Attend::KEYS)
}

impl Case {
    /// A row of `len` for each query, as the routine lays it out.
    fn by_query(&self, len: usize) -> Shape {
        match self.decodes {
            true => Shape::row_major(self.queries, len),
            false => Shape::strided(self.queries.next_multiple_of(Attend::LANES), len, 1, self.stride() as isize),
        }
    }

    fn stride(&self) -> usize {
        self.queries.next_multiple_of(Attend::LANES) + Attend::LANES
    }

    fn position(query: usize) -> f32 {
        (query / 2) as f32
    }

    fn slope(query: usize) -> f32 {
        (query % 5) as f32 / 16.0
    }

    fn sink(query: usize) -> f32 {
        [f32::NEG_INFINITY, -1.0, 4.0][query % 3]
    }

    fn bias(&self, query: usize, key: usize) -> f32 {
        match self.bias.map(|shared| (key * 3 + if shared { 0 } else { query }) % 7) {
            None => 0.0,
            Some(0) => f32::NEG_INFINITY,
            Some(step) => step as f32 / 4.0,
        }
    }

    /// The weight of a key of any block, before it is normalised.
    fn weight(&self, query: usize, key: usize, product: f64) -> f64 {
        let (score, cap, key) = (product * f64::from(SCALE), f64::from(self.cap), key % self.keys);
        let score = if cap == 0.0 { score } else { cap * (score / cap).tanh() };
        let ahead = key as f32 - Self::position(query);
        let penalty = if self.has_slopes { Self::slope(query) * (ahead - ORIGIN).abs() } else { 0.0 };
        let seen = (self.reach[0]..self.reach[1]).contains(&ahead);
        if seen { (score + f64::from(self.bias(query, key) - penalty)).exp() } else { 0.0 }
    }
}

/// Seeded rows in a format, and their values.
fn rows<T: Number>(
    format: Format,
    [count, size]: [usize; 2],
    random: &mut Random,
) -> Result<(Matrix<T>, Vec<f64>), Cause> {
    let floats: Vec<f32> = (0..count * size).map(|_| random.fraction() as f32).collect();
    if T::TYPE != DataType::U8 {
        let rows = Matrix::input(padded(count, size), |row, col| T::nearest(floats[row * size + col].into()))?;
        return Ok((rows, floats.into_iter().map(|value| T::nearest(value.into()).value()).collect()));
    }
    let (bytes, width) = (format.quantize(MatRef::row_major(&floats, count, size)?)?, format.row_bytes(size)?);
    let rows = Matrix::input(padded(count, width), |row, col| T::nearest(bytes[row * width + col].into()))?;
    Ok((rows, dequantized_blocks(format, &bytes)?.into_iter().map(f64::from).collect()))
}

fn run<T: Number>(routine: &RunnableRoutine<Attend>, case: Case) -> Result<(), Cause> {
    let Case { decodes, queries, keys, key_size, value_size, .. } = case;
    let mut random = Random::new(keys as u64);
    let mut q = Matrix::input(case.by_query(key_size), |_, _| random.fraction() as f32)?;
    let (k, key_values) = rows::<T>(routine.format(), [BLOCKS * keys, key_size], &mut random)?;
    let (v, values) = rows::<T>(routine.format(), [BLOCKS * keys, value_size], &mut random)?;
    let bias_shape = if case.bias == Some(true) { padded(1, Attend::KEYS) } else { case.by_query(Attend::KEYS) };
    let bias = Matrix::input(bias_shape, |query, key| case.bias(query, key))?;
    let [positions, slopes, sinks] = [Case::position, Case::slope, Case::sink]
        .map(|term| Vec::from_iter((0..Attend::QUERIES).map(|query| term(query.min(queries - 1)))));
    let weights = |query| {
        let product =
            |key: usize| (0..key_size).map(|at| q.at(query, at).value() * key_values[key * key_size + at]).sum();
        (0..BLOCKS * keys).map(|key| case.weight(query, key, product(key))).collect()
    };
    let weights: Vec<Vec<f64>> = (0..queries).map(weights).collect();

    let header = if decodes { Attend::HEADER } else { Attend::HEADER_ROWS };
    let (mut state, mut totals) = (
        Matrix::<f32>::output(case.by_query(header + value_size))?,
        Matrix::<f64>::output(case.by_query(header + value_size))?,
    );
    let (mut own_weights, mut widened) = (
        Matrix::<f32>::output(Shape::row_major(queries, Attend::WEIGHTS))?,
        Matrix::<f32>::output(Shape::row_major(keys, key_size))?,
    );
    let mut job = Attend {
        phase: Phase::Start,
        queries,
        keys,
        key_size,
        value_size,
        stride: case.stride(),
        kv_strides: [k.strides().row, v.strides().row],
        prefetch: Default::default(),
        query_data: ptr::null_mut(),
        weights: ptr::null_mut(),
        totals: ptr::null_mut(),
        positions: ptr::null(),
        reach: case.reach,
        scale: SCALE,
        cap: case.cap,
        slopes: ptr::null(),
        origin: ORIGIN,
        bias: ptr::null(),
        shared_bias: case.bias == Some(true),
        sinks: ptr::null(),
        wants_log_sum_exp: true,
        skips_zeros: case.skips_zeros,
        finite: Cell::new(false),
    };
    let mut steps = Vec::from_iter([(Phase::Start, 0)].into_iter().chain(decodes.then_some((Phase::Widen, 0))));
    for (block, merge) in [Phase::MergeFirst, Phase::Merge, Phase::MergeLast].into_iter().enumerate() {
        let phases = if decodes { &[Phase::Score, Phase::Sum][..] } else { &[Phase::Block] };
        steps.extend(phases.iter().chain(case.merges.then_some(&merge)).map(|&phase| (phase, block)));
    }
    for (phase, block) in steps.into_iter().chain([(Phase::Finish, 0)]) {
        job.phase = phase;
        let inputs = [&k, &v].map(|rows| rows.as_input().offset(rows.strides().offset(block * keys, 0)));
        let queries = Queries {
            data: q.as_output(),
            weights: own_weights.as_output(),
            totals: totals.as_output(),
            positions: &positions,
            slopes: case.has_slopes.then_some(&slopes),
            sinks: case.has_sinks.then_some(&sinks),
            bias: case.bias.map(|_| bias.as_input()),
        };
        routine.call(
            &mut job,
            queries,
            inputs,
            if phase == Phase::Widen { widened.as_output() } else { state.as_output() },
        )?;
    }

    let has_sinks = case.has_sinks;
    let case = format_args!("{case:?}");
    compare(case, Some((0, 0)), Expected::exactly(1.0), f64::from(job.finite.get()))?;
    for (query, weights) in weights.iter().enumerate() {
        let total = weights.iter().sum::<f64>() + if has_sinks { f64::from(sinks[query]).exp() } else { 0.0 };
        compare(
            case,
            Some((query, 0)),
            Expected { value: total.ln(), tolerance: TOLERANCE },
            state.at(query, 0).value(),
        )?;
        for at in 0..value_size {
            let sum: f64 =
                weights.iter().zip(values[at..].iter().step_by(value_size)).map(|(weight, value)| weight * value).sum();
            let expected = Expected { value: sum / total.max(f64::MIN_POSITIVE), tolerance: TOLERANCE };
            compare(case, Some((query, at)), expected, state.at(query, header + at).value())?;
        }
    }
    if decodes {
        widened.verify(case, |key, at| key_values[key * key_size + at] as f32)?;
    }
    own_weights.verify_surroundings(case)?;
    totals.verify_surroundings(case)?;
    state.verify_surroundings(case)
}
