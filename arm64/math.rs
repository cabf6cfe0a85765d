//! [`Math`] on NEON.

use core::arch::aarch64::*;

use super::neon::F32x4;
use crate::generic::math::{Interleave, Math};
use crate::generic::vector::Vector;

/// Methods that are one instruction on the bits of two vectors.
macro_rules! bitwise {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { vreinterpretq_f32_u32($intrinsic(vreinterpretq_u32_f32(self.0), vreinterpretq_u32_f32(other.0))) })
        }
    )*};
}

impl Math for F32x4 {
    type Mask = uint32x4_t;

    bitwise! { and: vandq_u32, or: vorrq_u32, xor: veorq_u32 }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { vsubq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn div(self, divisor: Self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vdivq_f32(self.0, divisor.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vsqrtq_f32(self.0) })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn exponent_as_low_bits(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vreinterpretq_f32_u32(vshrq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn less(self, other: Self) -> uint32x4_t {
        // SAFETY: as above.
        unsafe { vcltq_f32(self.0, other.0) }
    }

    #[inline(always)]
    fn equal(self, other: Self) -> uint32x4_t {
        // SAFETY: as above.
        unsafe { vceqq_f32(self.0, other.0) }
    }

    #[inline(always)]
    fn select(mask: uint32x4_t, yes: Self, no: Self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vbslq_f32(mask, yes.0, no.0) })
    }

    #[inline(always)]
    fn mask_bits(mask: uint32x4_t) -> u32 {
        // SAFETY: only vectors make masks.
        unsafe { vaddvq_u32(vandq_u32(mask, vld1q_u32([1, 2, 4, 8].as_ptr()))) }
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        // SAFETY: a vector is proof of its instructions.
        unsafe { vmaxvq_f32(self.0) }
    }
}

impl Interleave for F32x4 {
    #[inline(always)]
    fn deinterleave(self, next: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        unsafe { [Self(vuzp1q_f32(self.0, next.0)), Self(vuzp2q_f32(self.0, next.0))] }
    }

    #[inline(always)]
    fn interleave(self, odd: Self) -> [Self; 2] {
        self.zip(odd)
    }
}
