//! [`Unzip`] on AVX2 and AVX-512.

use core::arch::x86_64::*;

use super::avx2::F32x8;
use super::avx512::F32x16;
use crate::generic::window::planes::Unzip;

impl Unzip for F32x8 {
    #[inline(always)]
    fn unzip(self, next: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions. Shuffles stay within halves, so those are sorted first.
        unsafe {
            let low = _mm256_permute2f128_ps::<0x20>(self.0, next.0);
            let high = _mm256_permute2f128_ps::<0x31>(self.0, next.0);
            [Self(_mm256_shuffle_ps::<0b10_00_10_00>(low, high)), Self(_mm256_shuffle_ps::<0b11_01_11_01>(low, high))]
        }
    }
}

impl Unzip for F32x16 {
    #[inline(always)]
    fn unzip(self, next: Self) -> [Self; 2] {
        // SAFETY: a vector is proof of its instructions.
        unsafe {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [Self(_mm512_permutex2var_ps(self.0, even, next.0)), Self(_mm512_permutex2var_ps(self.0, odd, next.0))]
        }
    }
}
