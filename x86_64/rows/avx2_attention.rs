//! Attention on AVX2, with 12 registers of sums.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::{avx2::F32x8, words::I32x8};

target!(Avx2F16c for Arch::X86_64, enable "avx2,fma,f16c", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[attention_rows! {
    "avx2" for Avx2F16c, built if target_arch = "x86_64";
    prefill: 3 x 4 of F32x8;
    decode: 3 and 3 of I32x8<false>;
}];

#[cfg(target_arch = "x86_64")]
impl crate::generic::attention::kv_cache::LoadHalves for I32x8<false> {
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        use core::arch::x86_64::*;

        use crate::generic::words::Words;
        // SAFETY: the caller has the instructions, and a half for each lane.
        unsafe { Self::from_bits(F32x8(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))) }
    }
}
