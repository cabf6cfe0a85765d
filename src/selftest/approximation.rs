//! What the activations stand for, and how far from that they may be.

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::Expected;
use crate::inventory::Operation;

/// The true value of an activation at `x`, and the error that `docs/routines.md` allows. `None` for other operations.
///
/// A value beyond the range of `f32` is given as infinite.
pub fn approximation(operation: Operation, x: f32) -> Option<Expected> {
    /// Results under this may be 0.
    const VANISHING: f64 = 1e-38;
    // So that an infinity times a vanishing factor is 0.
    let x = if x == f32::NEG_INFINITY { f32::MIN.into() } else { f64::from(x) };
    let small = x.abs().min(1.0);
    let (value, relative, absolute) = match operation {
        Operation::Exp => (x.exp(), 2.5e-7, 0.0),
        Operation::Tanh => (x.tanh(), 3e-7, 0.0),
        Operation::Erf => (erf(x), 5e-7, 0.0),
        Operation::Sigmoid => (sigmoid(x), 5e-7, VANISHING),
        Operation::Silu => (x * sigmoid(x), 6e-7, 100.0 * VANISHING),
        Operation::Gelu => (0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)), 6e-8, 6e-7 * small),
        Operation::GeluTanh => (x * sigmoid(FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044715 * x.powi(3))), 3e-7, 3e-8 * small),
        _ => return None,
    };
    let least_subnormal = f64::from(f32::from_bits(1));
    Some(match value as f32 {
        rounded if rounded.is_finite() => {
            Expected { value, tolerance: relative * value.abs() + absolute + least_subnormal }
        }
        rounded => Expected::exactly(rounded.into()),
    })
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
