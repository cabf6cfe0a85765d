//! Attention on AVX2, with 12 registers of sums.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::{avx2::F32x8, words::I32x8};

target!(Avx2F16c for Arch::X86_64, enable "avx2,fma,f16c", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[attention_rows! {
    "avx2" for Avx2F16c, built if target_arch = "x86_64";
    prefill: 3 x 4 of F32x8;
    decode: 3 of I32x8<false>;
}];
