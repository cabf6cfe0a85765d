//! Pieces of 128 bits, from which the wider vectors build their edges and reductions.

use core::arch::x86_64::*;

/// Reads `words` 32-bit words, from 1 to 4. The rest are zero.
#[inline(always)]
pub(super) unsafe fn load_words(from: *const f32, words: usize) -> __m128 {
    // SAFETY: each arm reads just `words` words.
    unsafe {
        match words {
            4 => _mm_loadu_ps(from),
            1 => _mm_load_ss(from),
            _ => {
                let pair = _mm_castsi128_ps(_mm_loadl_epi64(from.cast()));
                if words == 2 { pair } else { _mm_movelh_ps(pair, _mm_load_ss(from.add(2))) }
            }
        }
    }
}

/// Writes the first `words` 32-bit words, from 1 to 4.
#[inline(always)]
pub(super) unsafe fn store_words(to: *mut f32, value: __m128, words: usize) {
    // SAFETY: each arm writes just `words` words.
    unsafe {
        match words {
            4 => _mm_storeu_ps(to, value),
            1 => _mm_store_ss(to, value),
            _ => {
                _mm_storel_epi64(to.cast(), _mm_castps_si128(value));
                if words == 3 {
                    _mm_store_ss(to.add(2), _mm_movehl_ps(value, value));
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// The methods of [`Vector`](crate::generic::vector::Vector) that are one instruction, given their intrinsics.
macro_rules! single_instructions {
    ($splat:ident, $load:ident, $store:ident, $add:ident, $mul:ident, $fma:ident, $max:ident, $min:ident, $low:ident, $high:ident) => {
        const FUSED: bool = true;

        #[inline(always)]
        unsafe fn splat(value: Self::Scalar) -> Self {
            // SAFETY: the caller vouches for the CPU.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn load(from: *const Self::Scalar) -> Self {
            // SAFETY: the caller vouches for the CPU and the memory.
            Self(unsafe { $load(from) })
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut Self::Scalar) {
            // SAFETY: the caller vouches for the memory.
            unsafe { $store(to, self.0) }
        }

        #[inline(always)]
        fn add(self, other: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { $add(self.0, other.0) })
        }

        #[inline(always)]
        fn mul(self, other: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { $mul(self.0, other.0) })
        }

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
        fn zip(self, other: Self) -> [Self; 2] {
            // SAFETY: a vector is proof of its instructions.
            unsafe { [Self($low(self.0, other.0)), Self($high(self.0, other.0))] }
        }

        #[inline(always)]
        fn prefetch(address: *const u8) {
            super::sse::prefetch(address);
        }
    };
}
pub(super) use single_instructions;
