//! Sines in a form that the compiler vectorises. Vocoders take one of each activation.

use std::f32::consts::FRAC_1_PI;

use anyhow::Result;

use super::context::Context;
use crate::tensor::Tensor;

/// Pi in parts, of which the first three have 11 bits or fewer. So their multiples are exact up to [`MAX_ANGLE`].
const PI: [f32; 4] = [1608.0 / (1 << 9) as f32, 2029.0 / (1 << 21) as f32, 1297.0 / (1u64 << 33) as f32, 5.126_688e-12];
const MAX_ANGLE: f64 = 8192.0;
/// Adding this leaves a number's nearest integer in its low bits.
const ROUNDS: f32 = 12_582_912.0;
/// Taylor's, from the 13th power to the third.
const TERMS: [f32; 6] =
    [1.0 / 6_227_020_800.0, -1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0];

/// The sine of `x` plus this share of pi.
#[inline(always)]
fn shifted_sine(x: f32, shift: f32) -> f32 {
    let rounded = (x * FRAC_1_PI + shift) + ROUNDS;
    let turns = (rounded - ROUNDS) - shift;
    let angle = PI.iter().fold(x, |angle, part| angle - turns * part);
    let square = angle * angle;
    let sine = angle + angle * square * TERMS[1..].iter().fold(TERMS[0], |sum, term| sum * square + term);
    f32::from_bits(sine.to_bits() ^ (rounded.to_bits() << 31))
}

pub fn sine(cx: &Context<'_>, x: &Tensor, is_cosine: bool) -> Result<Tensor> {
    let (shift, exact) = if is_cosine { (0.5, f32::cos as fn(f32) -> f32) } else { (0.0, f32::sin as _) };
    if cx.largest(x)? <= MAX_ANGLE {
        return cx.zip([x], move |[x]| shifted_sine(x, shift));
    }
    cx.zip([x], |[x]: [f32; 1]| if f64::from(x.abs()) <= MAX_ANGLE { shifted_sine(x, shift) } else { exact(x) })
}

#[test]
fn it_is_within_2e_7_up_to_the_largest_angle() {
    for x in (-200_000..=200_000)
        .flat_map(|step| [1.0, 1e-3].map(|scale| (f64::from(step) * scale * MAX_ANGLE / 2e5) as f32))
    {
        let errors = [(0.0, f64::from(x).sin()), (0.5, f64::from(x).cos())]
            .map(|(shift, exact)| f64::from(shifted_sine(x, shift)) - exact);
        assert!(errors.iter().all(|error| error.abs() < 2e-7), "{x}: {errors:?}");
    }
}
