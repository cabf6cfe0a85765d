//! The arithmetic of kernels that sum in `f16`, and its error bound.

use alloc::vec::Vec;

use half::f16;

use super::Expected;
use super::reference::add_segments;
use crate::inventory::Summation;
use crate::numerics::PACKED_SEGMENT;
use crate::numerics::f16_fma::{LEAST_STEP, f16_mul_add};

/// One output, which must have the bits of its order. If that order broke the documented bound, the bound is expected.
pub(super) fn sum(summation: Summation, weights: &[f32], token: &[f32]) -> Expected {
    let (ordered, bound) = (f64::from(ordered_sum(summation.f16_chains(), weights, token)), bound(weights, token));
    if !ordered.is_finite() || bound.admits(ordered) { Expected::exactly(ordered) } else { bound }
}

fn ordered_sum(chains: usize, weights: &[f32], token: &[f32]) -> f32 {
    let pairs: Vec<_> = weights.iter().zip(token).map(|(&w, &x)| (f16::from_f32(w), f16::from_f32(x))).collect();
    let run_sum = |run: &[(f16, f16)]| -> f32 {
        let chain =
            |first| run.iter().skip(first).step_by(chains).fold(f16::ZERO, |sum, &(w, x)| f16_mul_add(w, x, sum));
        (0..chains).map(|first| chain(first).to_f32()).sum()
    };
    let segment_sum = |segment: &[_]| segment.chunks(chains * crate::numerics::F16_CHAIN).map(run_sum).sum::<f32>();
    add_segments(pairs.chunks(PACKED_SEGMENT).map(segment_sum), PACKED_SEGMENT)
}

/// A product passes through 129 roundings of at most 2⁻¹¹ each, its activation's included, which come to less than 1/15.
/// Among subnormals each is off by half a step instead.
fn bound(weights: &[f32], token: &[f32]) -> Expected {
    weights.iter().zip(token).fold(Expected::exactly(0.0), |Expected { value, tolerance }, (&weight, &x)| {
        let (product, weight) = (f64::from(weight) * f64::from(x), f64::from(weight));
        let error = product.abs() / 15.0 + (1.0 + weight.abs()) * LEAST_STEP;
        Expected { value: value + product, tolerance: tolerance + error }
    })
}
