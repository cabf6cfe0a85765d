//! Narrow formats on AVX-512 without its dot products.
//!
//! Fast precision is left to AVX2. Kernels of its own would serve one generation of CPUs, at an eighth of the library's size.

#[cfg(target_arch = "x86_64")]
use crate::generic::lanewise::Pairs;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::words::I32x16;

target! {
    Avx512Bw for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    with_block_formats!(exact_rows! {
        "avx512" for Avx512Bw, built if target_arch = "x86_64": 16 lanes of I32x16<false>, fused true;
        halves: 64 x 1, 64 x 3, 64 x 6; extracted from 64 tokens;
        blocks: 64 x 1, 32 x 1, 32 x 8; extracted from 17 tokens;
        bytes: extracted from 25 tokens;
    }),
    lanewise_rows! {
        "avx512_int8" for Avx512Bw, built if target_arch = "x86_64": I8 by U16Quads in 16 lanes of Pairs<I32x16<false>>;
        tiles: 64 x 1, 64 x 4;
    },
];
