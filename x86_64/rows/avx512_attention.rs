//! Attention on AVX-512, with up to 24 registers of sums.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::{avx512::F32x16, words::I32x16};

target! {
    Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[attention_rows! {
    "avx512" for Avx512, built if target_arch = "x86_64";
    prefill: 3 x 8 of F32x16;
    decode: 8 and 4 of I32x16<false>;
}];

#[cfg(target_arch = "x86_64")]
impl crate::generic::attention::kv_cache::LoadHalves for I32x16<false> {
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        use core::arch::x86_64::*;

        use crate::generic::words::Words;
        // SAFETY: the caller has the instructions, and a half for each lane.
        unsafe { Self::from_bits(F32x16(_mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))) }
    }

    /// Loads put rows in the halves of a register for free, and unpacking within those is the cheapest shuffle.
    #[inline(always)]
    unsafe fn load_f16_quads(rows: [*const u8; 4], offset: usize) -> Option<[F32x16; 2]> {
        use core::arch::x86_64::*;
        // SAFETY: the caller has the instructions, and eight halves in each row.
        unsafe {
            let even = _mm256_loadu2_m128i(rows[2].add(offset).cast(), rows[0].add(offset).cast());
            let odd = _mm256_loadu2_m128i(rows[3].add(offset).cast(), rows[1].add(offset).cast());
            let (first, second) = (_mm256_unpacklo_epi64(even, odd), _mm256_unpackhi_epi64(even, odd));
            Some([F32x16(_mm512_cvtph_ps(first)), F32x16(_mm512_cvtph_ps(second))])
        }
    }
}
