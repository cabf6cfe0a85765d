//! The tiers of x86-64.

use crate::dispatch::{Query, Tier};
use crate::inventory::Rows;
use crate::isa::Cpu;
use crate::{Format, Precision};

pub(super) const ROWS: Rows =
    Rows { tiers: &[Tier { name: "zen-blocks", precedence: 0, choose: unpack_in_the_kernel }], ..Rows::NONE };

/// These cores have two vector pipes beside those that multiply. So a kernel unpacks quants for free, where an extractor
/// would cost a pass of its own and double the bytes in the cache.
fn unpack_in_the_kernel(cpu: &Cpu, query: &Query) -> Option<&'static str> {
    /// The shape rules serve what one tile can take.
    const MANY_TOKENS: usize = 9;
    let suits = matches!(cpu.core, "zen4" | "zen5")
        && query.precision == Precision::Fast
        && query.n.is_none_or(|n| n >= MANY_TOKENS)
        && query.m.is_none_or(|m| m > 16);
    // Five-bit quants take too many instructions even so.
    Some(match query.weights {
        Format::Q4_0 => "avx512vnni_q4_0_32x6",
        Format::Q8_0 => "avx512vnni_q8_0_32x6",
        Format::Q4_K => "avx512vnni_q4_k_32x6",
        Format::Q6_K => "avx512vnni_q6_k_32x6",
        Format::NBits4 => "avx512vnni_nbits4_32x6",
        Format::NBits4Z => "avx512vnni_nbits4z_32x6",
        Format::NBits8 => "avx512vnni_nbits8_32x6",
        _ => return None,
    })
    .filter(|_| suits)
}
