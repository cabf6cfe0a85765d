//! The arithmetic that rows must match, one scalar at a time.

use alloc::vec::Vec;

use num_traits::MulAdd;

use super::matrix::Number;
use crate::Float;
use crate::inventory::{KernelSpec, Operation, Summation};

/// A float that has a fused multiply-add, in software if need be.
pub(super) trait Real: Float + Number + MulAdd<Output = Self> {}

impl<T: Float + Number + MulAdd<Output = T>> Real for T {}

pub(super) fn mul_add<T: Real>(kernel: &KernelSpec, a: T, b: T, sum: T) -> T {
    if kernel.fused { a.mul_add(b, sum) } else { a * b + sum }
}

/// One output of a kernel whose depth is cut every `segment` products. Segments add in order.
pub(super) fn sum<T: Real>(kernel: &KernelSpec, weights: &[T], activations: &[T], segment: usize) -> T {
    let segments = weights.chunks(segment).zip(activations.chunks(segment));
    segments.fold(T::zero(), |total, (weights, activations)| total + segment_sum(kernel, weights, activations))
}

fn segment_sum<T: Real>(kernel: &KernelSpec, weights: &[T], activations: &[T]) -> T {
    const INTERLEAVED_BYTES: usize = 64;
    if kernel.summation != Summation::Interleaved {
        return weights.iter().zip(activations).fold(T::zero(), |sum, (&w, &x)| mul_add(kernel, w, x, sum));
    }
    let mut count = INTERLEAVED_BYTES / size_of::<T>();
    let mut chains = [T::zero(); INTERLEAVED_BYTES / size_of::<f32>()];
    for ((&weight, &activation), chain) in weights.iter().zip(activations).zip((0..count).cycle()) {
        chains[chain] = mul_add(kernel, weight, activation, chains[chain]);
    }
    while count > 1 {
        count /= 2;
        for chain in 0..count {
            chains[chain] = chains[chain] + chains[chain + count];
        }
    }
    chains[0]
}

/// One token's activations, rounded as [`Group32`](crate::inventory::Group32) says.
pub(super) struct Rounded {
    /// Padded with zeros to whole groups.
    pub quants: Vec<i32>,
    scales: Vec<f32>,
    group: usize,
}

impl Rounded {
    pub fn new(token: &[f32], group: usize) -> Self {
        let (mut quants, mut scales) = (Vec::new(), Vec::new());
        for values in token.chunks(group) {
            let magnitude = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
            if !values.iter().all(|value| value.is_finite()) {
                scales.push(f32::NAN);
            } else if magnitude < 2f32.powi(-100) {
                scales.push(0.0);
            } else {
                scales.push(magnitude / 127.0);
                quants.extend(values.iter().map(|value| (value * (127.0 / magnitude)).round_ties_even() as i32));
            }
            quants.resize(scales.len() * group, 0);
        }
        Self { quants, scales, group }
    }

    pub fn scale_at(&self, depth: usize) -> f32 {
        self.scales[depth / self.group]
    }
}

/// What a routine makes of an input, an operand and two scalars.
pub(super) type Arithmetic<T> = fn(T, T, [T; 2]) -> T;

/// The arithmetic of an operation that keeps its type.
pub(super) fn arithmetic<T: Real>(operation: Operation) -> Option<Arithmetic<T>> {
    match operation {
        Operation::Copy => Some(|x, _, _| x),
        Operation::Add => Some(|x, y, _| x + y),
        Operation::Mul => Some(|x, y, _| x * y),
        Operation::Blend => Some(|x, y, [a, b]| a * x + b * y),
        Operation::Clamp => Some(|x, _, [a, b]| num_traits::clamp(x, a, b)),
        Operation::Sub => Some(|x, y, _| x - y),
        Operation::Div => Some(|x, y, _| x / y),
        Operation::Min => Some(|x, y, _| if x < y || x.is_nan() { x } else { y }),
        Operation::Max => Some(|x, y, _| if x > y || x.is_nan() { x } else { y }),
        Operation::LeakyRelu => Some(|x, _, [a, _]| if x < T::zero() { a * x } else { x }),
        Operation::HardSigmoid => Some(|x, _, [a, b]| num_traits::clamp(a * x + b, T::zero(), T::one())),
        Operation::HardSwish => Some(|x, _, _| match x * T::from_f64(1.0 / 6.0) + T::from_f64(0.5) {
            gate if gate <= T::zero() => T::zero(),
            gate => x * num_traits::clamp_max(gate, T::one()),
        }),
        _ => None,
    }
}
