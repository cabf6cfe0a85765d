//! 128-bit vectors with FMA, from which the wider ones build their edges and reductions.

use core::arch::x86_64::*;

use crate::generic::vector::Vector;

#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// The methods of [`Vector`](crate::generic::vector::Vector) that are one instruction, given their intrinsics.
macro_rules! single_instructions {
    ($splat:ident, $load:ident, $store:ident, $add:ident, $mul:ident, $fma:ident, $max:ident, $min:ident, $low:ident, $high:ident) => {
        const FUSED: bool = true;

        plain_instructions!($splat, $load, $store, $add, $mul, $low, $high);

        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { $fma(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        fn at_least(self, bound: Self) -> Self {
            // SAFETY: a vector is proof of its instructions. On NaN, they return their second operand.
            Self(unsafe { $max(bound.0, self.0) })
        }

        #[inline(always)]
        fn at_most(self, bound: Self) -> Self {
            // SAFETY: as above.
            Self(unsafe { $min(bound.0, self.0) })
        }

        #[inline(always)]
        fn prefetch(address: *const u8) {
            super::sse::prefetch(address);
        }
    };
}
pub(super) use single_instructions;

#[derive(Clone, Copy)]
pub(super) struct F32x4(pub __m128);

#[derive(Clone, Copy)]
pub(super) struct F64x2(pub __m128d);

impl Vector for F32x4 {
    type Scalar = f32;
    type Narrow = Self;
    const LANES: usize = 4;

    single_instructions! {
        _mm_set1_ps, _mm_loadu_ps, _mm_storeu_ps, _mm_add_ps, _mm_mul_ps, _mm_fmadd_ps, _mm_max_ps, _mm_min_ps,
        _mm_unpacklo_ps, _mm_unpackhi_ps
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        Self(unsafe {
            match count {
                4 => _mm_loadu_ps(from),
                1 => _mm_load_ss(from),
                _ => {
                    let pair = _mm_castsi128_ps(_mm_loadl_epi64(from.cast()));
                    if count == 2 { pair } else { _mm_movelh_ps(pair, _mm_load_ss(from.add(2))) }
                }
            }
        })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe {
            match count {
                4 => self.store(to),
                1 => _mm_store_ss(to, self.0),
                _ => {
                    _mm_storel_epi64(to.cast(), _mm_castps_si128(self.0));
                    if count == 3 {
                        _mm_store_ss(to.add(2), _mm_movehl_ps(self.0, self.0));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            let two = _mm_add_ps(self.0, _mm_movehl_ps(self.0, self.0));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Vector for F64x2 {
    type Scalar = f64;
    type Narrow = Self;
    const LANES: usize = 2;

    single_instructions! {
        _mm_set1_pd, _mm_loadu_pd, _mm_storeu_pd, _mm_add_pd, _mm_mul_pd, _mm_fmadd_pd, _mm_max_pd, _mm_min_pd,
        _mm_unpacklo_pd, _mm_unpackhi_pd
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        Self(unsafe { if count == 2 { _mm_loadu_pd(from) } else { _mm_load_sd(from) } })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe { if count == 2 { self.store(to) } else { _mm_store_sd(to, self.0) } }
    }

    #[inline(always)]
    fn sum(self) -> f64 {
        // SAFETY: a vector is proof of its instructions.
        unsafe { _mm_cvtsd_f64(_mm_add_sd(self.0, _mm_unpackhi_pd(self.0, self.0))) }
    }
}
