//! The rows that are scheduled for the in-order Cortex-A53 and A55, and the tiers that give them to those cores.

#[cfg(all(test, feature = "full"))]
mod tests;

use super::rows::exact;
use super::rows::floats::{NEON_F32, Neon};
use crate::generic::kernel_spec;
use crate::generic::target::Target;
use crate::inventory::{Form, Kernel, KernelSpec, Layout, Order, Proof, Query, Rows, Tier, extractor_to, reaches};
use crate::isa::{Arch, Cpu, Feature};
use crate::types::{DataType, Format, Precision};

target!(Dotprod for Arch::Aarch64, enable "neon,dotprod", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows = Rows {
    kernels: &[
        A53_F32,
        A55_F32,
        #[cfg(feature = "i8")]
        dense!("a55_int8_16x6", Dotprod, I8 by I8Quads),
        #[cfg(feature = "q4_0")]
        blocks!(Q4_0 "q4_0"),
        #[cfg(feature = "q5_0")]
        blocks!(Q5_0 "q5_0"),
        #[cfg(feature = "q8_0")]
        blocks!(Q8_0 "q8_0"),
        #[cfg(feature = "q4_k")]
        blocks!(Q4_K "q4_k"),
        #[cfg(feature = "q5_k")]
        blocks!(Q5_K "q5_k"),
        #[cfg(feature = "q6_k")]
        blocks!(Q6_K "q6_k"),
    ],
    tiers: &[
        Tier { name: "cortex-a53", precedence: 0, choose: for_a53 },
        Tier { name: "cortex-a55", precedence: 0, choose: for_a55 },
    ],
    ..Rows::NONE
};

const A53_F32: Kernel = dense!("a53_f32_16x6", Neon, F32 by F32);
const A55_F32: Kernel = dense!("a55_f32_16x6", Neon, F32 by F32);

/// An edge costs a whole tile. Out-of-order cores gain nothing from the split loads, and pay for their instructions.
const fn spec<T: Target>(name: &'static str, packing: Layout, form: Form, tokens: usize) -> KernelSpec {
    KernelSpec { boost: -1, takes_bias: false, ..kernel_spec::<T>(name, packing, form, [16, tokens, 16], true) }
}

/// A kernel of `in_order.S`.
macro_rules! dense {
    ($name:literal, $target:ident, $format:ident by $form:ident) => {
        assembled_row!(spec::<$target>($name, Layout::panels(Format::$format), Form::$form, 6), $name in "in_order")
    };
}
use dense;

/// A kernel around the loops of `a55_groups.S`.
#[allow(unused_macros, reason = "each format is a feature")]
macro_rules! blocks {
    ($format:ident $name:literal) => {
        row!(
            spec::<Dotprod>(
                concat!("a55_", $name, "_signed_16x8"),
                Layout { format: Format::$format, order: Order::SignedPanels(4) },
                Format::$format.groups().unwrap(),
                8,
            ),
            built if assembled = "a55_groups",
            super::signed::a55::any_tile::<
                Dotprod,
                crate::generic::blocks::Signed<{ crate::generic::blocks::first_alike_signed(Format::$format) }>,
            >
        )
    };
}
#[allow(unused_imports, reason = "each format is a feature")]
use blocks;

fn for_a53(cpu: &Cpu, query: &Query) -> Option<&'static str> {
    (cpu.core == "cortex-a53" && suits_dense(&A53_F32, query)).then_some(A53_F32.name)
}

fn for_a55(cpu: &Cpu, query: &Query) -> Option<&'static str> {
    /// With fewer, the extractor and the empty part of a tile take what the schedule saves.
    const BLOCK_TOKENS: usize = 6;
    // Sums in `f16` beat any schedule in `f32`.
    let sums_in_f16 = query.weights == Format::F16 && query.accumulators.contains(DataType::F16);
    if cpu.core != "cortex-a55" || sums_in_f16 && cpu.isa.contains(Feature::Fp16) {
        return None;
    }
    let serves = |kernel: &&Kernel| {
        kernel.packing.format == query.weights
            && kernel.needs.contains(Feature::Dotprod)
            && kernel.activations.is_made_from(query.activations)
            && (query.precision == Precision::Fast || !kernel.activations.rounds())
    };
    // Weights that no narrow kernel serves may be extracted to `f32`.
    let kernel = ROWS.kernels.iter().find(serves).unwrap_or(&A55_F32);
    let suits = match kernel.packing.order {
        Order::SignedPanels(_) => reaches(query.n, BLOCK_TOKENS),
        _ => suits_dense(kernel, query),
    };
    suits.then_some(kernel.name)
}

fn suits_dense(kernel: &Kernel, query: &Query) -> bool {
    /// The last words of a tile's depth take a slower loop, which is most of a shallow product.
    const MIN_BYTES: usize = 32;
    // Tiles under three quarters full lose more than the schedule gains. So the GEMV and few-token kernels stay.
    let fills = |size: Option<usize>, side: usize| size.is_none_or(|size| size / 3 >= (side - size % side) % side);
    let lists = const { [NEON_F32.extractors, exact::ROWS.extractors] };
    let extractor = lists.into_iter().find_map(|list| extractor_to(kernel.packing, query, list));
    fills(query.m, kernel.tile.features)
        && fills(query.n, kernel.tile.tokens)
        && reaches(query.k, MIN_BYTES / kernel.activations.quant_size())
        && extractor.is_none_or(|extractor| reaches(query.n, extractor.break_even))
}
