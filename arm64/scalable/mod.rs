//! The assembly rows of SVE and SME, and their tiers.
//!
//! Whether they beat NEON depends on the length of a CPU's vectors, which ranks know nothing of. So they rank below
//! NEON, and only their tiers choose them.

pub(super) mod sme;
pub(super) mod sve;
#[cfg(all(test, feature = "full"))]
mod tests;

use super::rows::exact;
use super::rows::floats::{NEON_F32, Neon};
use crate::generic::kernel_spec;
use crate::inventory::{Block, Extractor, Form, KernelSpec, Layout, Query, extractor_to, reaches};
use crate::isa::{Arch, IsaSet};
use crate::types::Format;

/// A tile is four panels wide at 512 bits and up. With shorter vectors, the kernel crosses it in several steps.
const FEATURES: usize = 4 * Block::PANEL;

const F32_PANELS: Layout = Layout::panels(Format::F32);

/// The features that some rows need, and the boost that takes them below NEON.
#[derive(Clone, Copy)]
struct Unit(&'static str, i8);

const fn spec(name: &'static str, Unit(needs, boost): Unit, packing: Layout, form: Form, tokens: usize) -> KernelSpec {
    let spec = kernel_spec::<Neon>(name, packing, form, [FEATURES, tokens, Block::PANEL], true);
    KernelSpec { needs: IsaSet::for_target(Arch::Aarch64, needs), boost, ..spec }
}

/// Whether a query's weights are packed, or will be.
fn is_packed(query: &Query) -> bool {
    query.packing.is_none_or(|packing| packing == Layout::panels(query.weights))
}

/// Whether one of these extractors makes such panels of a query's weights, and has enough tokens to repay that.
fn repays(extractors: &[Extractor], panels: Layout, query: &Query) -> bool {
    extractor_to(panels, query, extractors).is_some_and(|row| reaches(query.n, row.break_even))
}

/// Whether a query's weights are `f32` panels, or are worth extracting to them.
fn suits_f32_panels(query: &Query) -> bool {
    query.weights == Format::F32 && is_packed(query)
        || [NEON_F32, exact::ROWS].iter().any(|rows| repays(rows.extractors, F32_PANELS, query))
}
