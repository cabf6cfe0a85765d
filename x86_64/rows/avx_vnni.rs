//! Integer products on AVX-VNNI. Uncommon formats are left to AVX2.

#[cfg(target_arch = "x86_64")]
use crate::generic::lanewise::Quads;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::words::I32x8;

target! {
    AvxVnni for Arch::X86_64, enable "avx2,fma,f16c,avxvnni",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    with_block_formats!(common: fast_rows! {
        "avxvnni" for AvxVnni, built if target_arch = "x86_64": 8 lanes of I32x8<true>, fused true;
        blocks: 16 x 1, 16 x 4;
    }),
    // The other formats unpack on a pipe that the dot product leaves free.
    fast_rows! {
        tuned: Q6_K "q6_k"; other: ;
        "avxvnni" for AvxVnni, built if target_arch = "x86_64": 8 lanes of I32x8<true>, fused true;
        bytes: 16 x 5, other formats 16 x 5;
    },
    lanewise_rows! {
        "avxvnni_int8" for AvxVnni, built if target_arch = "x86_64": I8 by U8Quads in 8 lanes of Quads<I32x8<true>>;
        tiles: 64 x 1, 32 x 3, 16 x 6;
    },
];
