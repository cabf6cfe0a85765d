//! The sine and the cosine: the argument less its nearest multiple of π, and an odd polynomial in that.

use core::f32::consts::FRAC_1_PI;
use core::f64::consts::TAU;

use super::Math;
use crate::generic::ROUNDER;

/// π in parts, of which the first three have 11 bits or fewer. So their multiples are exact up to [`MAX_ANGLE`].
const PI: [f32; 4] = [1608.0 / (1 << 9) as f32, 2029.0 / (1 << 21) as f32, 1297.0 / (1u64 << 33) as f32, 5.126_688e-12];
pub(crate) const MAX_ANGLE: f32 = 8192.0;
/// Taylor's, from the third power to the 13th.
const TERMS: [f32; 6] =
    [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0, -1.0 / 39_916_800.0, 1.0 / 6_227_020_800.0];

/// The sine of `x` plus `shift` times π, where `x` is within ±[`MAX_ANGLE`] or not finite.
#[inline(always)]
pub(crate) fn shifted_sine<V: Math>(x: V, shift: f32) -> V {
    let rounder = x.constant(ROUNDER);
    let half_turns = x.mul_add(x.constant(FRAC_1_PI), x.constant(shift)).add(rounder).sub(rounder);
    let (multiple, mut angle) = (half_turns.sub(x.constant(shift)), x);
    for part in PI {
        angle = multiple.mul_add(x.constant(-part), angle);
    }
    // Each half turn changes the sign. This moves their lowest bit to the ninth, and from there to the sign's.
    let (angle, square) =
        (angle.xor(half_turns.mul_add(x.constant(256.0), rounder).low_bits_as_exponent()), angle.mul(angle));
    angle.mul(square).mul_add(square.polynomial(TERMS), angle)
}

/// A finite angle beyond [`MAX_ANGLE`], less its nearest whole turns. Any other stays as it is.
///
/// It is Payne and Hanek's reduction: only 64 bits of 1 / 2π bear on the fraction of a turn.
pub(crate) fn reduced_angle(x: f32) -> f32 {
    const TURNS_PER_RADIAN: [u64; 4] = [0, 0x28be_60db_9391_054a, 0x7f09_d5f4_7d4d_3770, 0x36d8_a566_4f10_e410];
    if !(x.abs() > MAX_ANGLE && x.is_finite()) {
        return x;
    }
    // The magnitude is this integer times 2 to the power of the biased exponent less 150.
    let (integer, exponent) = (x.to_bits() & 0x7f_ffff | 1 << 23, x.abs().to_bits() as usize >> 23);
    let (word, bit) = ((exponent + 64 - 150) / 64, (exponent + 64 - 150) % 64);
    let window = (u128::from(TURNS_PER_RADIAN[word]) << 64 | u128::from(TURNS_PER_RADIAN[word + 1])) << bit >> 64;
    let turn = (window as u64).wrapping_mul(integer.into()) as i64 as f64 / (1u128 << 64) as f64;
    (turn * TAU) as f32 * x.signum()
}
