//! x86-64: its rows, described CPUs and detection.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cpus;
#[cfg(any(target_arch = "x86_64", test))]
mod detect;
#[cfg(target_arch = "x86_64")]
mod sse;
#[cfg(target_arch = "x86_64")]
mod words;

use crate::inventory::{Proof, Rows};
use crate::isa::{Arch, Architecture};

pub(crate) const ARCHITECTURE: Architecture = Architecture {
    cpus: cpus::DESCRIBED,
    rows: ROWS,
    #[cfg(target_arch = "x86_64")]
    detect: Some(detect::native),
    #[cfg(not(target_arch = "x86_64"))]
    detect: None,
};

target!(Avx2 for Arch::X86_64, enable "avx2,fma", built if target_arch = "x86_64", proof Proof::Hardware);
target!(Avx2F16c for Arch::X86_64, enable "avx2,fma,f16c", built if target_arch = "x86_64", proof Proof::Hardware);
target!(Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl", built if target_arch = "x86_64", proof Proof::Emulated);

// AVX2 has 16 registers, of which 12 hold sums; AVX-512 has 32, of which 24 do. A GEMV needs 8 chains.
const ROWS: &[Rows] = &[
    float_rows! {
        "avx2_f32" for Avx2, built if target_arch = "x86_64": F32 in 8 lanes of avx2::F32x8, fused true;
        panels: 64 x 1, 32 x 3, 16 x 6;
        columns: 64 x 1, 32 x 3, 24 x 4, 16 x 6, 8 x 8;
        rows: 4 x 1, 2 x 3, 1 x 4;
    },
    float_rows! {
        "avx2_f64" for Avx2, built if target_arch = "x86_64": F64 in 4 lanes of avx2::F64x4, fused true;
        panels: 32 x 1, 16 x 3, 8 x 6;
        columns: 32 x 1, 16 x 3, 12 x 4, 8 x 6, 4 x 8;
        rows: 4 x 1, 2 x 3, 1 x 4;
    },
    float_rows! {
        "avx512_f32" for Avx512, built if target_arch = "x86_64": F32 in 16 lanes of avx512::F32x16, fused true;
        panels: 128 x 1, 128 x 2, 64 x 6, 48 x 8;
        columns: 128 x 1, 128 x 2, 64 x 6, 48 x 8;
        rows: 8 x 1, 4 x 3, 4 x 6;
    },
    float_rows! {
        "avx512_f64" for Avx512, built if target_arch = "x86_64": F64 in 8 lanes of avx512::F64x8, fused true;
        panels: 64 x 1, 64 x 2, 32 x 6, 24 x 8;
        columns: 64 x 1, 64 x 2, 32 x 6, 24 x 8;
        rows: 8 x 1, 4 x 3, 4 x 6;
    },
    with_block_formats!(exact_rows! {
        "avx2" for Avx2F16c, built if target_arch = "x86_64": 8 lanes of words::I32x8<false>, fused true;
        halves: 64 x 1, 32 x 2, 16 x 6; extracted from 48 tokens;
        blocks: 32 x 1, 16 x 4; extracted from 9 tokens;
        bytes: extracted from 13 tokens;
    }),
    with_block_formats!(fast_rows! {
        "avx2" for Avx2F16c, built if target_arch = "x86_64": 8 lanes of words::I32x8<false>, fused true;
        blocks: 16 x 1, 16 x 4;
        bytes: 16 x 4;
    }),
    lanewise_rows! {
        "avx2_int8" for Avx2, built if target_arch = "x86_64":
        I8 by U16Quads in 8 lanes of crate::generic::lanewise::Pairs<words::I32x8<false>>;
        tiles: 32 x 1, 32 x 2, 16 x 6;
    },
];
