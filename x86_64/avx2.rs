//! 256-bit vectors, with AVX2 and FMA.
//!
//! Edges are read and written in pieces. `vmaskmov` stores are slow on AMD cores, and whether its masked lanes can
//! fault is left to the implementation.

use core::arch::x86_64::*;

use super::sse::{F32x4, F64x2, single_instructions};
use crate::generic::vector::Vector;

#[derive(Clone, Copy)]
pub(super) struct F32x8(pub __m256);

#[derive(Clone, Copy)]
pub(super) struct F64x4(pub __m256d);

#[inline]
#[target_feature(enable = "avx")]
fn settled(mut value: __m256) -> __m256 {
    // SAFETY: it is empty. The compiler must assume that it writes memory, and so cannot move loads across it.
    unsafe { core::arch::asm!("/* {} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

impl Vector for F32x8 {
    type Scalar = f32;
    type Narrow = F32x4;
    const LANES: usize = 8;

    single_instructions! {
        _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_mul_ps, _mm256_fmadd_ps,
        _mm256_max_ps, _mm256_min_ps, _mm256_unpacklo_ps, _mm256_unpackhi_ps
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        unsafe {
            match count {
                8 => Self::load(from),
                ..=4 => Self(_mm256_zextps128_ps256(F32x4::load_first(from, count).0)),
                _ => Self(_mm256_set_m128(F32x4::load_first(from.add(4), count - 4).0, _mm_loadu_ps(from))),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_groups(from: *const f32, stride: isize) -> Self {
        // SAFETY: the caller has both groups.
        Self(unsafe { _mm256_loadu2_m128(from.byte_offset(stride), from) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe {
            match count {
                8 => self.store(to),
                ..=4 => F32x4(_mm256_castps256_ps128(self.0)).store_first(to, count),
                _ => {
                    _mm_storeu_ps(to, _mm256_castps256_ps128(self.0));
                    F32x4(_mm256_extractf128_ps::<1>(self.0)).store_first(to.add(4), count - 4);
                }
            }
        }
    }

    #[inline(always)]
    fn settled(self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { settled(self.0) })
    }

    #[inline(always)]
    fn zip_groups(self, other: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            [
                Self(_mm256_permute2f128_ps::<0x20>(self.0, other.0)),
                Self(_mm256_permute2f128_ps::<0x31>(self.0, other.0)),
            ]
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.group(0).add(self.group(1)).sum()
    }
}

impl Vector for F64x4 {
    type Scalar = f64;
    type Narrow = F64x2;
    const LANES: usize = 4;

    single_instructions! {
        _mm256_set1_pd, _mm256_loadu_pd, _mm256_storeu_pd, _mm256_add_pd, _mm256_mul_pd, _mm256_fmadd_pd,
        _mm256_max_pd, _mm256_min_pd, _mm256_unpacklo_pd, _mm256_unpackhi_pd
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: the same bytes, as twice as many words.
        Self(unsafe { _mm256_castps_pd(F32x8::load_first(from.cast(), 2 * count).0) })
    }

    #[inline(always)]
    unsafe fn load_groups(from: *const f64, stride: isize) -> Self {
        // SAFETY: the same bytes.
        Self(unsafe { _mm256_castps_pd(F32x8::load_groups(from.cast(), stride).0) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: the same bytes, as twice as many words.
        unsafe { F32x8(_mm256_castpd_ps(self.0)).store_first(to.cast(), 2 * count) }
    }

    #[inline(always)]
    fn settled(self) -> Self {
        // SAFETY: a vector is proof of its instructions.
        Self(unsafe { _mm256_castps_pd(settled(_mm256_castpd_ps(self.0))) })
    }

    #[inline(always)]
    fn zip_groups(self, other: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            [
                Self(_mm256_permute2f128_pd::<0x20>(self.0, other.0)),
                Self(_mm256_permute2f128_pd::<0x31>(self.0, other.0)),
            ]
        }
    }

    #[inline(always)]
    fn sum(self) -> f64 {
        self.group(0).add(self.group(1)).sum()
    }
}
