//! 512-bit vectors, with AVX-512 F, BW, DQ and VL.

use core::arch::x86_64::*;

use super::avx2::{F32x8, F64x4};
use super::sse::{F32x4, F64x2, single_instructions};
use super::words::I32x16;
use crate::generic::vector::Vector;
use crate::generic::words::Words;

#[derive(Clone, Copy)]
pub(super) struct F32x16(pub __m512);

#[derive(Clone, Copy)]
pub(super) struct F64x8(__m512d);

/// The first `count` bits, up to 16.
#[inline(always)]
fn first(count: usize) -> u32 {
    (1 << count) - 1
}

/// `vshuff32x4`.
#[inline]
#[target_feature(enable = "avx512f")]
fn shuffle_groups<const PICKS: u8>(low: __m512, high: __m512) -> __m512 {
    let picked;
    // SAFETY: it touches only these registers.
    unsafe {
        core::arch::asm!(
            "vshuff32x4 {}, {}, {}, {}", lateout(zmm_reg) picked, in(zmm_reg) low, in(zmm_reg) high, const PICKS,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    picked
}

impl Vector for F32x16 {
    type Scalar = f32;
    type Narrow = F32x4;
    const LANES: usize = 16;
    const MASKS: bool = true;

    single_instructions! {
        _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_mul_ps, _mm512_fmadd_ps,
        _mm512_max_ps, _mm512_min_ps, _mm512_unpacklo_ps, _mm512_unpackhi_ps
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: masked lanes are not read, and cannot fault.
        Self(unsafe { _mm512_maskz_loadu_ps(first(count) as __mmask16, from) })
    }

    #[inline(always)]
    unsafe fn load_groups(from: *const f32, stride: isize) -> Self {
        // SAFETY: the caller has all four groups.
        unsafe {
            let (low, high) =
                (F32x8::load_groups(from, stride), F32x8::load_groups(from.byte_offset(2 * stride), stride));
            Self(_mm512_insertf32x8::<1>(_mm512_castps256_ps512(low.0), high.0))
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: masked lanes are not written, and cannot fault.
        unsafe { _mm512_mask_storeu_ps(to, first(count) as __mmask16, self.0) }
    }

    #[inline(always)]
    fn zip_groups(self, other: Self) -> [Self; 2] {
        // SAFETY: the same bytes.
        unsafe {
            let [low, high] = F64x8(_mm512_castps_pd(self.0)).zip_groups(F64x8(_mm512_castps_pd(other.0)));
            [Self(_mm512_castpd_ps(low.0)), Self(_mm512_castpd_ps(high.0))]
        }
    }

    #[inline(always)]
    fn always_settled(self) -> Self {
        I32x16::<false>::from_bits(self).settled().bits_as_floats()
    }

    #[inline(always)]
    fn unzip_groups(self, next: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions. Compilers merge two rounds of the intrinsic into more shuffles.
        unsafe {
            [
                Self(shuffle_groups::<0b10_00_10_00>(self.0, next.0)),
                Self(shuffle_groups::<0b11_01_11_01>(self.0, next.0)),
            ]
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector is proof of its instructions, and AVX-512 implies AVX2.
        unsafe { F32x8(_mm512_castps512_ps256(self.0)).add(F32x8(_mm512_extractf32x8_ps::<1>(self.0))).sum() }
    }
}

impl Vector for F64x8 {
    type Scalar = f64;
    type Narrow = F64x2;
    const LANES: usize = 8;
    const MASKS: bool = true;

    single_instructions! {
        _mm512_set1_pd, _mm512_loadu_pd, _mm512_storeu_pd, _mm512_add_pd, _mm512_mul_pd, _mm512_fmadd_pd,
        _mm512_max_pd, _mm512_min_pd, _mm512_unpacklo_pd, _mm512_unpackhi_pd
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: masked lanes are not read, and cannot fault.
        Self(unsafe { _mm512_maskz_loadu_pd(first(count) as __mmask8, from) })
    }

    #[inline(always)]
    unsafe fn load_groups(from: *const f64, stride: isize) -> Self {
        // SAFETY: the same bytes.
        Self(unsafe { _mm512_castps_pd(F32x16::load_groups(from.cast(), stride).0) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: masked lanes are not written, and cannot fault.
        unsafe { _mm512_mask_storeu_pd(to, first(count) as __mmask8, self.0) }
    }

    #[inline(always)]
    fn zip_groups(self, other: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            let (low, high) =
                (_mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15));
            [Self(_mm512_permutex2var_pd(self.0, low, other.0)), Self(_mm512_permutex2var_pd(self.0, high, other.0))]
        }
    }

    #[inline(always)]
    fn sum(self) -> f64 {
        // SAFETY: a vector is proof of its instructions, and AVX-512 implies AVX2.
        unsafe { F64x4(_mm512_castpd512_pd256(self.0)).add(F64x4(_mm512_extractf64x4_pd::<1>(self.0))).sum() }
    }
}
