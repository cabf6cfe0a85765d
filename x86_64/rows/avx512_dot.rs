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
        blocks: 16 x 1, 32 x 1, 16 x 8, 32 x 8;
    }),
    with_block_formats!(uncommon: fast_rows! {
        "avx512vnni" for Avx512Vnni, built if target_arch = "x86_64": 16 lanes of I32x16<true>, fused true;
        blocks: 16 x 1, 32 x 1, 16 x 6;
        blocks of other formats: 32 x 4;
    }),
    // Decoding these takes most of the time and the code, so only the GEMV has two panels, whose chains overlap.
    with_block_formats!(grids: fast_rows! {
        "avx512vnni" for Avx512Vnni, built if target_arch = "x86_64": 16 lanes of I32x16<true>, fused true;
        blocks: 32 x 1;
        blocks of other formats: 16 x 4;
    }),
    with_block_formats!(span_rows! {
        "avx512vnni" for Avx512Vnni, built if target_arch = "x86_64": I32x16<true>;
        winograd: Q4_0 "q4_0" Q4_1 "q4_1" Q4_K "q4_k" Tq1_0 "tq1_0" Tq2_0 "tq2_0" NBits4 "nbits4" NBits2Z "nbits2z" NBits4Z "nbits4z";
    }),
    rows_with!(
        "conversions",
        Rows {
            routines: const {
                &[
                    routine!("avx512vnni_f32_to_groups32", for Avx512Vnni, built if target_arch = "x86_64": ToGroups32 of F32, Pass => crate::generic::groups::Round<crate::x86_64::groups::Vnni, true>),
                    routine!("avx512vnni_f32_to_groups256", for Avx512Vnni, built if target_arch = "x86_64": ToGroups256 of F32, Pass => crate::generic::groups::Round<crate::x86_64::groups::Vnni, false>),
                ]
            },
            ..Rows::NONE
        }
    ),
    lanewise_rows! {
        "avx512vnni_int8" for Avx512Vnni, built if target_arch = "x86_64": I8 by U8Quads in 16 lanes of Quads<I32x16<true>>;
        tiles: 64 x 1, 64 x 3, 64 x 6;
    },
    lanewise_rows! {
        "avx512bf16_bf16" for Avx512Bf16, built if target_arch = "x86_64": Bf16 by Bf16Pairs in 16 lanes of Bf16Dot;
        tiles: 64 x 1, 64 x 3, 64 x 6, 48 x 8;
    },
];
