//! What the activations stand for, and how far from that they may be.

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::Expected;
use crate::inventory::Operation;

/// Results under this may be 0.
const VANISHING: f64 = 1e-38;

/// The true value of an activation at `x`, and the error that `docs/routines.md` allows. `None` for other operations.
///
/// A value beyond the range of `f32` is given as infinite.
pub fn approximation(operation: Operation, x: f32) -> Option<Expected> {
    let (angle, x) = (f64::from(x), above_minus_infinity(x));
    let small = x.abs().min(1.0);
    let (value, relative, absolute) = match operation {
        Operation::Exp => (x.exp(), 2.5e-7, 0.0),
        Operation::Tanh => (x.tanh(), 3e-7, 0.0),
        Operation::Erf => (erf(x), 5e-7, 0.0),
        Operation::Sigmoid => (sigmoid(x), 5e-7, VANISHING),
        Operation::Silu => (x * sigmoid(x), 6e-7, 100.0 * VANISHING),
        Operation::Gelu => (0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)), 6e-8, 6e-7 * small),
        Operation::GeluTanh => (x * sigmoid(FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044715 * x.powi(3))), 3e-7, 3e-8 * small),
        Operation::Softplus => (x.clamp(0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p(), 4e-7, 0.0),
        Operation::Log => (x.ln(), 1.5e-7, 0.0),
        Operation::Sin => (angle.sin(), 0.0, 2.5e-7 * small),
        Operation::Cos => (angle.cos(), 0.0, 2.5e-7),
        _ => return None,
    };
    Some(within(value, relative, absolute))
}

/// The same for [`Operation::ClampedSwiglu`]. Rounding the sigmoid's argument costs most where that is far below 0.
pub(super) fn clamped_swiglu(gate: f32, up: f32, [alpha, limit]: [f32; 2]) -> Expected {
    let gate = above_minus_infinity(gate.clamp(f32::NEG_INFINITY, limit));
    let (argument, factor) = (f64::from(alpha) * gate, f64::from(up.clamp(-limit, limit)) + 1.0);
    let relative = 7e-7 - 6e-8 * argument.min(0.0);
    within(gate * sigmoid(argument) * factor, relative, VANISHING * (gate.abs() + 1.0) * factor.abs())
}

/// So that an infinity times a vanishing factor is 0.
fn above_minus_infinity(x: f32) -> f64 {
    if x == f32::NEG_INFINITY { f32::MIN.into() } else { x.into() }
}

fn within(value: f64, relative: f64, absolute: f64) -> Expected {
    let least_subnormal = f64::from(f32::from_bits(1));
    match value as f32 {
        rounded if rounded.is_finite() => {
            Expected { value, tolerance: relative * value.abs() + absolute + least_subnormal }
        }
        rounded => Expected::exactly(rounded.into()),
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By the series whose terms are all of one sign.
fn erf(x: f64) -> f64 {
    if x.abs() >= 6.0 {
        return x.signum();
    }
    let terms = (1..).scan(x, |term, n| Some(core::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    FRAC_2_SQRT_PI * (-x * x).exp() * terms.take_while(|term| term.abs() > 1e-17 * x.abs()).sum::<f64>()
}
