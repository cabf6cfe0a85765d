//! The rows of `sme.S` and `sme2.S`, and the tiers that give them the products that fill the matrix unit.

use super::{F32_PANELS, FEATURES, Unit, spec, suits_f32_panels};
use crate::inventory::{Form, Kernel, KernelSpec, Layout, Query, Rows, Tier, reaches};
use crate::isa::Cpu;
use crate::types::{Format, Precision};

/// A tier defers where its kernel cannot run, so SME serves a CPU or an assembler that lacks SME2.
pub(in crate::arm64) const ROWS: Rows = Rows {
    kernels: KERNELS,
    tiers: &[
        Tier { name: "sme2", precedence: 0, choose: |cpu, query| choose(cpu, query, SME2_NAMES) },
        Tier { name: "sme", precedence: -1, choose: |cpu, query| choose(cpu, query, SME_NAMES) },
    ],
    ..Rows::NONE
};

const SME: Unit = Unit("neon,sme", -8);
const SME2: Unit = Unit("neon,sme,sme2", -9);

/// The names of a unit's rows.
#[derive(Clone, Copy)]
struct Names {
    f32: &'static str,
    bf16: &'static str,
    int8: &'static str,
}
const SME_NAMES: Names = Names { f32: "sme_f32_64x16", bf16: "sme_bf16_64x16", int8: "sme_int8_64x16" };
const SME2_NAMES: Names = Names { f32: "sme2_f32_64x16", bf16: "sme2_bf16_64x16", int8: "sme2_int8_64x16" };

/// The rows of a ZA tile at 512 bits. At other lengths the kernel cuts a job's tokens for itself.
const TOKENS: usize = 16;

const KERNELS: &[Kernel] = &[
    assembled_row!(spec(SME_NAMES.f32, SME, F32_PANELS, Form::F32, TOKENS), "sme_f32" in "sme"),
    assembled_row!(spec(SME2_NAMES.f32, SME2, F32_PANELS, Form::F32, TOKENS), "sme2_f32" in "sme2"),
    #[cfg(feature = "bf16")]
    assembled_row!(bf16(SME_NAMES.bf16, SME), "sme_bf16" in "sme"),
    #[cfg(feature = "bf16")]
    assembled_row!(bf16(SME2_NAMES.bf16, SME2), "sme2_bf16" in "sme2"),
    #[cfg(feature = "i8")]
    assembled_row!(int8(SME_NAMES.int8, SME), "sme_int8" in "sme"),
    #[cfg(feature = "i8")]
    assembled_row!(int8(SME2_NAMES.int8, SME2), "sme2_int8" in "sme2"),
];

const fn bf16(name: &'static str, unit: Unit) -> KernelSpec {
    spec(name, unit, Layout::panels(Format::Bf16), Form::Bf16Pairs, TOKENS)
}

const fn int8(name: &'static str, unit: Unit) -> KernelSpec {
    spec(name, unit, Layout::panels(Format::I8), Form::I8Quads, TOKENS)
}

fn choose(cpu: &Cpu, query: &Query, names: Names) -> Option<&'static str> {
    /// At 128 bits, an outer product does no more than a cycle of NEON.
    const LEAST_BITS: usize = 256;
    /// With less, moving the sums out of ZA takes longer than making them.
    const LEAST_DEPTH: usize = 16;
    /// The multiply-adds that repay two changes of mode, and the wait for a unit that lies beyond the L1 cache.
    const LEAST_WORK: usize = 1 << 17;

    // An outer product takes as long however few of its rows and columns are in use, and several cores share the unit.
    let half_full = reaches(query.n, cpu.streaming_bits / 32 / 2) && reaches(query.m, FEATURES / 2);
    let work = [query.m, query.k, query.n].into_iter().try_fold(1, |work: usize, size| work.checked_mul(size?));
    if cpu.streaming_bits < LEAST_BITS || !half_full || !reaches(query.k, LEAST_DEPTH) || !reaches(work, LEAST_WORK) {
        return None;
    }
    match (query.weights, query.precision) {
        (Format::I8, _) if query.activations.is_byte() => Some(names.int8),
        (Format::Bf16, Precision::Fast) => Some(names.bf16),
        _ => suits_f32_panels(query).then_some(names.f32),
    }
}
