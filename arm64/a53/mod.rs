//! The row of `a53_f32.S`, and the tier that gives it to the Cortex-A53.

#[cfg(test)]
mod tests;

use super::{NEON_F32, Neon};
use crate::dispatch::{Query, Tier};
use crate::generic::target::Target;
use crate::inventory::{Form, Kernel, KernelSpec, Layout, Rows, Summation, Tile};
use crate::isa::Cpu;
use crate::{DataType, Format};

pub(super) const ROWS: Rows =
    Rows { kernels: &[KERNEL], tiers: &[Tier { name: "cortex-a53", precedence: 0, choose }], ..Rows::NONE };

const SPEC: KernelSpec = KernelSpec {
    name: "a53_f32_16x6",
    needs: Neon::NEEDS,
    proof: Neon::PROOF,
    packing: Layout::panels(Format::F32),
    activations: Form::F32,
    accumulator: DataType::F32,
    tile: Tile { features: 16, tokens: 6 },
    // An edge costs a whole tile.
    lanes: 16,
    // Out-of-order cores gain nothing from its split loads, and pay for the extra instructions.
    boost: -1,
    summation: Summation::Chain,
    takes_bias: false,
    fused: true,
};

const KERNEL: Kernel = row!(SPEC, built if assembled = "a53_f32", assembly::any_tile);

#[cfg(assembled = "a53_f32")]
mod assembly {
    use crate::inventory::{Entry, Job, Tile};

    include!(concat!(env!("OUT_DIR"), "/job_offsets.rs"));

    unsafe extern "C" {
        #[link_name = concat!(env!("MILLSTONE_SYMBOL_PREFIX"), "a53_f32_16x6")]
        fn run(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8);
    }

    pub fn any_tile(_: Tile) -> Entry<Job> {
        run
    }
}

fn choose(cpu: &Cpu, query: &Query) -> Option<&'static str> {
    /// The last depths of a tile take a slower loop, which is most of a shallow product.
    const MIN_DEPTH: usize = 8;
    // Tiles under three quarters full lose more than the schedule gains. So the GEMV and few-token kernels stay.
    let fills = |size: Option<usize>, side: usize| size.is_none_or(|size| size / 3 >= (side - size % side) % side);
    let extractor = NEON_F32.extractors.iter().find(|extractor| Some(extractor.from) == query.packing);
    let suits = cpu.core == "cortex-a53"
        && fills(query.m, SPEC.tile.features)
        && fills(query.n, SPEC.tile.tokens)
        && query.k.is_none_or(|k| k >= MIN_DEPTH)
        && extractor.is_none_or(|extractor| query.n.is_none_or(|n| n >= extractor.break_even));
    suits.then_some(SPEC.name)
}
