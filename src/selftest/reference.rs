//! The arithmetic that rows must match, one scalar at a time.

use num_traits::MulAdd;

use crate::Float;
use crate::inventory::{KernelSpec, Operation, Summation};

/// A float that has a fused multiply-add, in software if need be.
pub(super) trait Real: Float + MulAdd<Output = Self> {}

impl<T: Float + MulAdd<Output = T>> Real for T {}

/// One output of a kernel whose depth is cut every `segment` products. Segments add in order.
pub(super) fn sum<T: Real>(kernel: &KernelSpec, weights: &[T], activations: &[T], segment: usize) -> T {
    let segments = weights.chunks(segment).zip(activations.chunks(segment));
    segments.fold(T::zero(), |total, (weights, activations)| total + segment_sum(kernel, weights, activations))
}

fn segment_sum<T: Real>(kernel: &KernelSpec, weights: &[T], activations: &[T]) -> T {
    const INTERLEAVED_BYTES: usize = 64;
    let mut count = match kernel.summation {
        Summation::Interleaved => INTERLEAVED_BYTES / size_of::<T>(),
        _ => 1,
    };
    let mut chains = [T::zero(); INTERLEAVED_BYTES / size_of::<f32>()];
    for ((&weight, &activation), chain) in weights.iter().zip(activations).zip((0..count).cycle()) {
        let sum = chains[chain];
        chains[chain] = if kernel.fused { weight.mul_add(activation, sum) } else { weight * activation + sum };
    }
    while count > 1 {
        count /= 2;
        for chain in 0..count {
            chains[chain] = chains[chain] + chains[chain + count];
        }
    }
    chains[0]
}

/// One output of a routine.
pub(super) fn apply<T: Real>(operation: Operation, x: T, y: T, [a, b]: [T; 2]) -> T {
    match operation {
        Operation::Add => x + y,
        Operation::Mul => x * y,
        Operation::Blend => a * x + b * y,
        Operation::Clamp if x < a => a,
        Operation::Clamp if x > b => b,
        _ => x,
    }
}
