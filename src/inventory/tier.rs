//! Tiers, and the tests that the built-in ones share.

use super::{Extractor, Layout, Query};
use crate::isa::Cpu;

/// An opinion that outranks the general rules, such as the kernel that suits one core.
#[derive(Clone, Copy, Debug)]
pub struct Tier {
    /// Its name, unique in the inventory.
    pub name: &'static str,
    /// Tiers are asked from the highest precedence down, and by name among equals. The built-in ones are at 1 or below.
    pub precedence: i32,
    /// Names a kernel. With `None`, or a kernel that is not suitable, the tier defers to the next.
    /// Answers are remembered, so they must depend on the arguments alone.
    pub choose: fn(&Cpu, &Query) -> Option<&'static str>,
}

/// Whether one of a query's sizes is at least this. An unknown size counts as large.
pub(crate) fn reaches(size: Option<usize>, least: usize) -> bool {
    size.is_none_or(|size| size >= least)
}

/// The one of these extractors that makes such panels of a query's weights.
pub(crate) fn extractor_to<'a>(panels: Layout, query: &Query, among: &'a [Extractor]) -> Option<&'a Extractor> {
    let source = query.packing.unwrap_or(Layout::panels(query.weights));
    among.iter().find(|row| (row.from, row.to) == (source, panels))
}
