//! Elementwise and row operators, through their public API.

mod accuracy;
mod bytes;
mod errors;
mod faults;
mod maps;
mod rows;
mod tensors;

use millstone::inventory::Operation;
use millstone::{Engine, Routines, Step};

use crate::support::hash;

/// The steps that approximate, with the operations whose bounds they keep.
const ACTIVATIONS: [(Step<'static>, Operation); 11] = [
    (Step::Exp, Operation::Exp),
    (Step::Tanh, Operation::Tanh),
    (Step::Sigmoid, Operation::Sigmoid),
    (Step::Silu, Operation::Silu),
    (Step::Erf, Operation::Erf),
    (Step::Gelu, Operation::Gelu),
    (Step::GeluTanh, Operation::GeluTanh),
    (Step::Softplus, Operation::Softplus),
    (Step::Log, Operation::Log),
    (Step::Sin, Operation::Sin),
    (Step::Cos, Operation::Cos),
];

fn on(engine: &Engine) -> Routines<'_> {
    Routines::new().engine(engine)
}

/// Whether its routines are an architecture's own, which all have a fused multiply-add.
fn is_fused(engine: &Engine) -> bool {
    !engine.dispatcher().routine(Operation::Exp, millstone::DataType::F32).unwrap().needs.is_empty()
}

/// A seeded value from -8 to 8 that every float type holds exactly.
fn coarse(seed: usize, row: usize, col: usize) -> f64 {
    (hash(seed, row, col) % 256) as f64 / 16.0 - 8.0
}

/// Seeded values from -8 to 8 that use every bit.
fn fine(seed: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| hash(seed, index, 0) as i32 as f32 / (1 << 28) as f32).collect()
}

/// All NaNs count as equal, as do both zeros.
fn same<T: Copy + Into<f64>>(a: &[T], b: &[T]) -> bool {
    let equal = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan();
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| equal(a.into(), b.into()))
}
