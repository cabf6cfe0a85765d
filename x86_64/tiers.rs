//! The tiers of x86-64.

use crate::dispatch::{Query, Tier};
use crate::inventory::Rows;
use crate::isa::Cpu;
use crate::{Format, Precision};

pub(super) const ROWS: Rows =
    Rows { tiers: &[Tier { name: "zen-unpacking", precedence: 0, choose: unpack_in_the_kernel }], ..Rows::NONE };

/// These cores have two vector pipes beside those that multiply. So a kernel unpacks weights for free, where an extractor
/// would cost a pass of its own and double the bytes in the cache.
fn unpack_in_the_kernel(cpu: &Cpu, query: &Query) -> Option<&'static str> {
    let at_least = |size: Option<usize>, least: usize| size.is_none_or(|size| size >= least);
    // The shape rules serve what one tile can take.
    if !matches!(cpu.core, "zen4" | "zen5") || !at_least(query.n, 9) || !at_least(query.m, 17) {
        return None;
    }
    // Five-bit quants take too many instructions even so, and six-bit ones do for many tokens.
    Some(match (query.weights, query.precision) {
        (Format::F16, _) => "avx512_f16_64x6",
        (Format::Bf16, Precision::Exact) => "avx512_bf16_64x6",
        (Format::Q4_0, _) => "avx512vnni_q4_0_32x6",
        (Format::Q8_0, _) => "avx512vnni_q8_0_32x6",
        (Format::Q4_K, _) => "avx512vnni_q4_k_32x6",
        (Format::Q6_K, _) if !at_least(query.n, 128) => "avx512vnni_q6_k_32x6",
        (Format::NBits4, _) => "avx512vnni_nbits4_32x6",
        (Format::NBits4Z, _) => "avx512vnni_nbits4z_32x6",
        _ => return None,
    })
}
