//! [`Math`] on SIMD128.

use core::arch::wasm32::*;

use super::vector::{F32x4, binary};
use crate::generic::math::{Interleave, Math};
use crate::generic::vector::Vector;

impl Math for F32x4 {
    type Mask = Self;

    binary! { sub: f32x4_sub, div: f32x4_div, max: f32x4_pmax, less: f32x4_lt, equal: f32x4_eq }
    binary! { and: v128_and, or: v128_or, xor: v128_xor, zero_where: v128_andnot }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(f32x4_sqrt(self.0))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(i32x4_shl(self.0, 23))
    }

    #[inline(always)]
    fn exponent_as_low_bits(self) -> Self {
        Self(u32x4_shr(self.0, 23))
    }

    #[inline(always)]
    fn select(mask: Self, yes: Self, no: Self) -> Self {
        // Engines agree on the relaxed one wherever each lane of the mask is all ones or all zeros.
        #[cfg(target_feature = "relaxed-simd")]
        return Self(i32x4_relaxed_laneselect(yes.0, no.0, mask.0));
        #[cfg(not(target_feature = "relaxed-simd"))]
        Self(v128_bitselect(yes.0, no.0, mask.0))
    }

    #[inline(always)]
    fn mask_bits(mask: Self) -> u32 {
        i32x4_bitmask(mask.0).into()
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        let [first, second] = self.max(self.upper_half()).lower_half();
        if first < second { second } else { first }
    }
}

impl Interleave for F32x4 {
    #[inline(always)]
    fn deinterleave(self, next: Self) -> [Self; 2] {
        [Self(i32x4_shuffle::<0, 2, 4, 6>(self.0, next.0)), Self(i32x4_shuffle::<1, 3, 5, 7>(self.0, next.0))]
    }

    #[inline(always)]
    fn interleave(self, odd: Self) -> [Self; 2] {
        self.zip(odd)
    }
}
