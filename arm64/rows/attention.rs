//! Attention on NEON, with up to 24 registers of sums.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows = attention_rows! {
    "neon" for Neon, built if target_arch = "aarch64";
    prefill: 3 x 8 of super::neon::F32x4;
    decode: 4 and 4 of super::words::I32x4<false>;
};

#[cfg(target_arch = "aarch64")]
impl crate::generic::attention::kv_cache::LoadHalves for super::words::I32x4<false> {
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        use core::arch::aarch64::*;

        // SAFETY: the caller has the instructions, and a half for each lane.
        unsafe { Self(vreinterpretq_s32_u32(vmovl_u16(vld1_u16(from)))) }
    }
}
