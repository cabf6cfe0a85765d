//! The dot products of AVX-512: VNNI and `bf16`.

#[cfg(target_arch = "x86_64")]
use crate::generic::lanewise::Quads;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::words::{Bf16Dot, I32x16};

target! {
    Avx512Vnni for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
    built if target_arch = "x86_64", proof Proof::Hardware
}
target! {
    Avx512Bf16 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    with_block_formats!(common: fast_rows! {
        "avx512vnni" for Avx512Vnni, built if target_arch = "x86_64": 16 lanes of I32x16<true>, fused true;
        blocks: 16 x 1, 32 x 1, 16 x 8, 32 x 6;
        bytes: 32 x 6, other formats 32 x 4;
    }),
    with_block_formats!(uncommon: fast_rows! {
        "avx512vnni" for Avx512Vnni, built if target_arch = "x86_64": 16 lanes of I32x16<true>, fused true;
        blocks: 16 x 1, 32 x 1, 16 x 6;
        bytes: 32 x 6, other formats 32 x 4;
    }),
    lanewise_rows! {
        "avx512vnni_int8" for Avx512Vnni, built if target_arch = "x86_64": I8 by U8Quads in 16 lanes of Quads<I32x16<true>>;
        tiles: 64 x 1, 64 x 3, 64 x 6;
    },
    lanewise_rows! {
        "avx512bf16_bf16" for Avx512Bf16, built if target_arch = "x86_64": Bf16 by Bf16Pairs in 16 lanes of Bf16Dot;
        tiles: 64 x 1, 64 x 3, 64 x 6, 48 x 8;
    },
];
