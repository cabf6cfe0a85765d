//! Narrow formats on AVX2.

#[cfg(target_arch = "x86_64")]
use crate::generic::lanewise::Pairs;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::words::I32x8;

target!(Avx2F16c for Arch::X86_64, enable "avx2,fma,f16c", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[
    with_block_formats!(exact_rows! {
        "avx2" for Avx2F16c, built if target_arch = "x86_64": 8 lanes of I32x8<false>, fused true;
        halves: 64 x 1, 32 x 3, 16 x 6; extracted from 96 tokens;
        blocks: 32 x 1, 16 x 4; extracted from 5 tokens;
        bytes: extracted from 21 tokens;
    }),
    with_block_formats!(fast_rows! {
        "avx2" for Avx2F16c, built if target_arch = "x86_64": 8 lanes of I32x8<false>, fused true;
        blocks: 16 x 1, 32 x 1, 16 x 5;
        bytes: 16 x 5, other formats 16 x 4;
    }),
    lanewise_rows! {
        "avx2_int8" for Avx2F16c, built if target_arch = "x86_64": I8 by U16Quads in 8 lanes of Pairs<I32x8<false>>;
        tiles: 32 x 1, 32 x 2, 16 x 6;
    },
];
