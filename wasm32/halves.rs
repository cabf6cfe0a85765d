//! Conversions of `f16`, which SIMD128 has no instructions for. None makes a subnormal `f32`, since those are slow.

use core::arch::wasm32::*;

use super::vector::F32x4;
use super::words::I32x4;
use crate::generic::math::Math;
use crate::generic::vector::Vector;
use crate::generic::words::Words;

/// The bits of mantissa that an `f32` has beyond an `f16`'s.
const EXTRA_BITS: u32 = 13;
const LEAST_NORMAL: f32 = power_of_two(-14);

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// The values of `f16` bits that are sign-extended to a word.
#[inline(always)]
pub(super) fn widen(halves: I32x4) -> F32x4 {
    // With the three top bits of the exponent set, infinities and NaNs are right, and normal values 2¹¹² too large.
    let large = halves.shl(EXTRA_BITS).or(halves.constant(0x7000_0000)).bits_as_floats();
    let normal = large.abs().mul(large.constant(power_of_two(-112)));
    // A subnormal value has been given a leading one. This takes it off again, and only makes the others larger.
    let subnormal = normal.add(normal).sub(large.constant(LEAST_NORMAL));
    normal.at_most(subnormal).with_sign_of(large)
}

/// The bits of the nearest `f16`s, ties to even.
#[inline(always)]
pub(super) fn narrow(floats: F32x4) -> u64 {
    const QUIET_NAN: u32 = 0x7e00;
    // The clamp's bits come out as those of infinity.
    let magnitude = floats.abs().at_most(floats.constant(power_of_two(16)));
    let bits = I32x4::from_bits(floats);
    let binade = I32x4::from_bits(magnitude.at_least(floats.constant(LEAST_NORMAL))).masked(0x7f80_0000);
    // Floats of this size count in the last place of the result, so adding it rounds.
    let rounder = binade.add(bits.constant(EXTRA_BITS << 23));
    let mantissa = I32x4::from_bits(magnitude.add(rounder.bits_as_floats())).sub(rounder);
    // The mantissa's leading one adds to the exponent.
    let number = binade.sub(bits.constant(LEAST_NORMAL.to_bits())).shr(EXTRA_BITS).add(mantissa);
    let unsigned = v128_bitselect(number.0, u32x4_splat(QUIET_NAN), floats.equal(floats).0);
    let halves = I32x4(unsigned).or(bits.shr(16).masked(0x8000));
    u64x2_extract_lane::<0>(u16x8_narrow_i32x4(halves.0, halves.0))
}
