//! Depthwise convolution and pooling on AVX2 and AVX-512.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Avx2 for Arch::X86_64, enable "avx2,fma", built if target_arch = "x86_64", proof Proof::Hardware);
target! {
    Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    window_rows!("avx2_f32" for Avx2, built if target_arch = "x86_64": crate::x86_64::avx2::F32x8),
    window_rows!("avx512_f32" for Avx512, built if target_arch = "x86_64": crate::x86_64::avx512::F32x16),
];
