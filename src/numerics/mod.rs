//! The rules that decide a result's bits: where sums are cut, and in which order they add.
//!
//! They look at the operands' types and sizes, and never at threads, caches or tuning. A change here changes users'
//! results. Everything else that the planner decides changes only speed.

pub(crate) mod attention;
#[cfg(feature = "std")]
pub(crate) mod f16_fma;
pub(crate) mod unpacked;
#[cfg(feature = "convolution")]
pub(crate) mod windows;

use crate::types::{Block, CACHE_LINE};

/// With packed weights, each chain of sums is cut into segments of this depth, which add in order.
pub(crate) const PACKED_SEGMENT: usize = 1024;

/// A product on packed weights has one section up to this depth. Sections add with their errors carried along.
pub(crate) const SECTION_DEPTH: usize = 1 << 16;

/// The most products in a chain of `f16`. Longer chains would be less exact, and shorter ones slower.
pub(crate) const F16_CHAIN: usize = 128;

/// Routines cut their sums along a row into segments of this length, which add in `f64`.
pub(crate) const ROW_SEGMENT: usize = 4096;

/// The chains of a wide average, whose windows are all whole. Taps are dealt to them in turn, and then the upper half
/// of the chains is added to the lower until one is left. So they can be the lanes of a vector.
pub(crate) const WIDE_CHAINS: usize = 16;

/// The depth of a section, in whole segments.
pub(crate) fn section_depth(segment: usize) -> usize {
    /// Unpacked products may have segments of only a few depths, and then this is the tighter limit.
    const MOST_SEGMENTS: usize = 1024;
    segment * SECTION_DEPTH.div_ceil(segment).min(MOST_SEGMENTS)
}

/// Whether weights of floats of this size have *few features*. Those are packed as rows and summed in interleaved
/// chains, since a panel would be mostly padding, and a token's one chain would wait on its own latency.
///
/// It weighs the lanes that each way multiplies for one token. It looks at the weights alone, so their order of
/// summation is the same at every n. Saved weights depend on it too, so it is frozen.
pub(crate) fn has_few_features(features: usize, depth: usize, size: usize) -> bool {
    let (lanes, depth) = (CACHE_LINE / size, depth.min(1 << 16));
    let padded = depth.next_multiple_of(lanes);
    let as_rows = || features * (padded + padded * 7 / 96 + 2 * lanes);
    let as_panels = || features.next_multiple_of(lanes).max(lanes * 9 / 8) * (depth + 2);
    features < Block::PANEL && as_rows() < as_panels()
}
