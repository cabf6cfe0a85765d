//! [`Math`] on AVX2 and AVX-512.

use core::arch::x86_64::*;

use super::avx2::F32x8;
use super::avx512::F32x16;
use crate::generic::math::{Exponent, Interleave, Math};
use crate::generic::vector::Vector;
#[cfg(feature = "convolution")]
use crate::generic::window::squares::Pick;

/// The methods that both widths make alike from their own intrinsics.
macro_rules! shared_methods {
    ($sqrt:ident, $max:ident, $compare:ident; $($method:ident: $intrinsic:ident),*) => {
        $(#[inline(always)]
        fn $method(self, other: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { $intrinsic(self.0, other.0) })
        })*

        #[inline(always)]
        fn sqrt(self) -> Self {
            // SAFETY: as above.
            Self(unsafe { $sqrt(self.0) })
        }

        #[inline(always)]
        fn max(self, other: Self) -> Self {
            // SAFETY: as above. On NaN, it returns its second operand.
            Self(unsafe { $max(other.0, self.0) })
        }

        #[inline(always)]
        fn less(self, other: Self) -> Self::Mask {
            // SAFETY: as above.
            unsafe { $compare::<_CMP_LT_OQ>(self.0, other.0) }
        }

        #[inline(always)]
        fn equal(self, other: Self) -> Self::Mask {
            // SAFETY: as above.
            unsafe { $compare::<_CMP_EQ_OQ>(self.0, other.0) }
        }
    };
}

impl Math for F32x8 {
    type Mask = __m256;

    shared_methods! {
        _mm256_sqrt_ps, _mm256_max_ps, _mm256_cmp_ps;
        sub: _mm256_sub_ps, div: _mm256_div_ps, and: _mm256_and_ps, or: _mm256_or_ps, xor: _mm256_xor_ps
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn exponent_as_low_bits(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn select(mask: __m256, yes: Self, no: Self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_blendv_ps(no.0, yes.0, mask) })
    }

    #[inline(always)]
    fn zero_where(self, mask: __m256) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_andnot_ps(mask, self.0) })
    }

    #[inline(always)]
    fn mask_bits(mask: __m256) -> u32 {
        // SAFETY: only vectors make masks.
        unsafe { _mm256_movemask_ps(mask) as u32 }
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Math for F32x16 {
    type Mask = __mmask16;

    shared_methods! {
        _mm512_sqrt_ps, _mm512_max_ps, _mm512_cmp_ps_mask;
        sub: _mm512_sub_ps, div: _mm512_div_ps, and: _mm512_and_ps, or: _mm512_or_ps, xor: _mm512_xor_ps
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn exponent_as_low_bits(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm512_castsi512_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn select(mask: __mmask16, yes: Self, no: Self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm512_mask_blend_ps(mask, no.0, yes.0) })
    }

    #[inline(always)]
    fn first_or(self, count: usize, other: Self) -> Self {
        Self::select(((1u32 << count.min(16)) - 1) as __mmask16, self, other)
    }

    #[inline(always)]
    fn mask_bits(mask: __mmask16) -> u32 {
        mask.into()
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        // SAFETY: a vector is proof of its instructions, and AVX-512 implies AVX2.
        unsafe { F32x8(_mm512_castps512_ps256(self.0)).max(F32x8(_mm512_extractf32x8_ps::<1>(self.0))).max_lane() }
    }

    /// `vscalefps` rounds once, as the multiplications that it stands for do.
    #[inline(always)]
    fn scaled(self, exponent: Exponent<Self>) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm512_scalef_ps(self.0, exponent.value.0) })
    }

    #[inline(always)]
    fn scaled_far(self, exponent: Exponent<Self>) -> Self {
        self.scaled(exponent)
    }
}

impl F32x8 {
    /// Exchanges the two middle pairs of lanes, which takes shuffles within halves to shuffles of the whole.
    #[inline(always)]
    fn crossed(self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(_mm256_castps_pd(self.0))) })
    }
}

impl Interleave for F32x8 {
    #[inline(always)]
    fn deinterleave(self, next: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        let (even, odd) = unsafe {
            (_mm256_shuffle_ps::<0b10_00_10_00>(self.0, next.0), _mm256_shuffle_ps::<0b11_01_11_01>(self.0, next.0))
        };
        [Self(even).crossed(), Self(odd).crossed()]
    }

    #[inline(always)]
    fn interleave(self, odd: Self) -> [Self; 2] {
        self.crossed().zip(odd.crossed())
    }
}

impl F32x16 {
    /// These lanes of this vector and the next, and those that lie `step` further on.
    #[inline(always)]
    fn picked(self, next: Self, lanes: [i32; 16], step: i32) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions, and there is an index for each lane.
        unsafe {
            let first = _mm512_loadu_epi32(lanes.as_ptr());
            let second = _mm512_add_epi32(first, _mm512_set1_epi32(step));
            [Self(_mm512_permutex2var_ps(self.0, first, next.0)), Self(_mm512_permutex2var_ps(self.0, second, next.0))]
        }
    }
}

impl Interleave for F32x16 {
    #[inline(always)]
    fn deinterleave(self, next: Self) -> [Self; 2] {
        self.picked(next, [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30], 1)
    }

    #[inline(always)]
    fn interleave(self, odd: Self) -> [Self; 2] {
        self.picked(odd, [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23], 8)
    }
}

#[cfg(feature = "convolution")]
impl Pick for F32x16 {
    type Picks = __m512i;

    #[inline(always)]
    fn picks(self) -> __m512i {
        // SAFETY: a vector is proof of its instructions.
        unsafe { _mm512_cvttps_epi32(self.0) }
    }

    #[inline(always)]
    fn pick([first, second]: [Self; 2], picks: __m512i) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm512_permutex2var_ps(first.0, picks, second.0) })
    }

    #[inline(always)]
    unsafe fn load_where(self, from: *const f32, bits: u32) -> Self {
        // SAFETY: masked lanes are not read, and cannot fault.
        Self(unsafe { _mm512_mask_loadu_ps(self.0, bits as __mmask16, from) })
    }

    #[inline(always)]
    unsafe fn store_where(self, to: *mut f32, bits: u32) {
        // SAFETY: masked lanes are not written, and cannot fault.
        unsafe { _mm512_mask_storeu_ps(to, bits as __mmask16, self.0) }
    }
}
