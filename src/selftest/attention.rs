//! The cases of an attention routine. They are held to a bound about the softmax in `f64`.

use alloc::vec::Vec;
use core::cell::Cell;
use core::ptr;

use half::{bf16, f16};

use super::call::{Queries, RunnableRoutine};
use super::matrix::{Matrix, Number, Random, compare, padded};
use super::{Cause, Expected};
use crate::inventory::{Attend, Operation, Phase};
use crate::types::DataType;
use crate::view::Shape;

const TOLERANCE: f64 = 1e-5;
const SCALE: f32 = 0.4;

#[derive(Clone, Copy, Debug)]
struct Case {
    decodes: bool,
    queries: usize,
    /// Two blocks of this many.
    keys: usize,
    key_size: usize,
    value_size: usize,
    /// Whether the blocks have a state each.
    in_pieces: bool,
    reach: [f32; 2],
    cap: f32,
    /// Whether there is a bias, and if so whether it is shared.
    bias: Option<bool>,
    skips_zeros: bool,
}

pub(super) fn check(routine: &RunnableRoutine<Attend>) -> Result<usize, Cause> {
    let decodes = routine.operation == Operation::Decode;
    let size = |seed: usize| if decodes { Attend::LANES * (1 + seed % 7) } else { 1 + seed % 19 };
    for seed in 0..Attend::KEYS {
        let case = Case {
            decodes,
            queries: 1 + if decodes { seed % Attend::FEW_QUERIES } else { seed * 7 % 71 },
            keys: 1 + seed * 27 % Attend::KEYS,
            key_size: size(seed / 2),
            value_size: size(seed),
            in_pieces: decodes && seed % 3 == 0,
            reach: [[-300.0, 300.0], [-300.0, 1.0], [-5.0, 20.0]][seed / 3 % 3],
            cap: if seed % 5 == 4 { 1.5 } else { 0.0 },
            bias: [None, Some(true), Some(false)][seed / 9 % 3],
            skips_zeros: seed % 11 == 10,
        };
        match routine.data {
            DataType::F16 => run::<f16>(routine, case),
            DataType::Bf16 => run::<bf16>(routine, case),
            _ => run::<f32>(routine, case),
        }?;
    }
    Ok(Attend::KEYS)
}

impl Case {
    /// A row of `len` for each query, as the routine lays it out. When decoding, rows are `stride` apart.
    fn by_query(&self, len: usize, stride: usize) -> Shape {
        let rows = if self.decodes { self.queries } else { self.queries.next_multiple_of(Attend::LANES) };
        let (row, col) = if self.decodes { (stride, 1) } else { (1, Attend::QUERIES) };
        Shape::strided(rows, len, row as isize, col as isize)
    }

    fn position(query: usize) -> f32 {
        (query / 2) as f32
    }

    fn bias(&self, query: usize, key: usize) -> f32 {
        match self.bias.map(|shared| (key * 3 + if shared { 0 } else { query }) % 7) {
            None => 0.0,
            Some(0) => f32::NEG_INFINITY,
            Some(step) => step as f32 / 4.0,
        }
    }

    /// The weight of a key of either block, before it is normalised.
    fn weight(&self, query: usize, key: usize, product: f64) -> f64 {
        let (score, cap, key) = (product * f64::from(SCALE), f64::from(self.cap), key % self.keys);
        let score = if cap == 0.0 { score } else { cap * (score / cap).tanh() };
        let seen = (self.reach[0]..self.reach[1]).contains(&(key as f32 - Self::position(query)));
        if seen { (score + f64::from(self.bias(query, key))).exp() } else { 0.0 }
    }
}

fn run<T: Number>(routine: &RunnableRoutine<Attend>, case: Case) -> Result<(), Cause> {
    let Case { queries, keys, key_size, value_size, .. } = case;
    let mut random = Random::new(keys as u64);
    let mut q = Matrix::input(case.by_query(key_size, key_size), |_, _| random.fraction() as f32)?;
    let k = Matrix::input(padded(2 * keys, key_size), |_, _| T::nearest(random.fraction()))?;
    let v = Matrix::input(padded(2 * keys, value_size), |_, _| T::nearest(random.fraction()))?;
    let bias_shape =
        if case.bias == Some(true) { padded(1, Attend::KEYS) } else { case.by_query(Attend::KEYS, Attend::KEYS) };
    let bias = Matrix::input(bias_shape, |query, key| case.bias(query, key))?;
    let positions: Vec<f32> = (0..Attend::QUERIES).map(|query| Case::position(query.min(queries - 1))).collect();
    let weights = |query| {
        let product = |key| (0..key_size).map(|at| q.at(query, at).value() * k.at(key, at).value()).sum();
        (0..2 * keys).map(|key| case.weight(query, key, product(key))).collect()
    };
    let weights: Vec<Vec<f64>> = (0..queries).map(weights).collect();

    let header = if case.decodes { Attend::HEADER } else { Attend::HEADER_ROWS };
    let (shape, pieces) = (case.by_query(header + value_size, header + value_size), 1 + usize::from(case.in_pieces));
    let mut state = Matrix::<f32>::output(Shape { rows: pieces * shape.rows, ..shape })?;
    let mut job = Attend {
        phase: Phase::Start,
        queries,
        keys,
        pieces,
        key_size,
        value_size,
        key_stride: k.strides().row,
        value_stride: v.strides().row,
        prefetch: Default::default(),
        query_data: ptr::null_mut(),
        positions: ptr::null(),
        reach: case.reach,
        scale: SCALE,
        cap: case.cap,
        bias: ptr::null(),
        shared_bias: case.bias == Some(true),
        skips_zeros: case.skips_zeros,
        finite: Cell::new(false),
    };
    let steps = [(Phase::Start, 0), (Phase::Block, 0), (Phase::Start, 1), (Phase::Block, 1), (Phase::Finish, 0)];
    for (phase, block) in steps.into_iter().filter(|&step| case.in_pieces || step != (Phase::Start, 1)) {
        job.phase = phase;
        let inputs = [&k, &v].map(|rows| rows.as_input().offset(rows.strides().offset(block * keys, 0)));
        let piece = state.strides().offset(block % pieces * queries, 0);
        let queries = Queries { data: q.as_output(), positions: &positions, bias: case.bias.map(|_| bias.as_input()) };
        routine.call(&mut job, queries, inputs, state.as_output().offset(piece))?;
    }

    let case = format_args!("{case:?}");
    compare(case, Some((0, 0)), Expected::exactly(1.0), f64::from(job.finite.get()))?;
    for (query, weights) in weights.iter().enumerate() {
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        for at in 0..value_size {
            let value =
                weights.iter().enumerate().map(|(key, weight)| weight * v.at(key, at).value()).sum::<f64>() / total;
            let found = state.at(query, header + at).value();
            compare(case, Some((query, at)), Expected { value, tolerance: TOLERANCE }, found)?;
        }
    }
    state.verify_surroundings(case)
}
