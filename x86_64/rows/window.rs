//! Depthwise convolution and pooling on AVX2 and AVX-512.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(all(target_arch = "x86_64", feature = "convolution"))]
use crate::x86_64::{
    avx2::F32x8,
    avx512::F32x16,
    words::{I32x8, I32x16},
};

target!(Avx2 for Arch::X86_64, enable "avx2,fma", built if target_arch = "x86_64", proof Proof::Hardware);
target! {
    Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    window_rows!("avx2" for Avx2, built if target_arch = "x86_64": F32x8, I32x8<false>),
    window_rows!("avx512" for Avx512, built if target_arch = "x86_64": F32x16, I32x16<false>, squares::Squares on Avx512),
];
