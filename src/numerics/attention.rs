//! The order of attention's sums. It depends only on where a key lies among the keys, so a query's result is the same
//! whichever routine, algorithm or thread makes it, and whatever other queries the call has.

/// A dot product, and the total of a block's weights, deal their terms to this many chains in turn. Those then add as
/// `(0 + 2) + (1 + 3)`, which is the same whichever comes first.
///
/// Four fill a 16-byte group of lanes, for a routine whose vectors run along the head. One whose vectors run across
/// queries takes them one after another, for three more additions.
pub(crate) const CHAINS: usize = 4;

/// The online softmax finds its greatest score, and rescales its sums, once for each block of this many keys. Blocks
/// start at multiples of it.
pub(crate) const BLOCK_KEYS: usize = 64;

/// Each segment of this many keys has an online softmax of its own, so threads can share a head (split-KV). Segments
/// start at multiples of it, and merge in order, in `f64`, which keeps the error from growing with their number.
pub(crate) const SEGMENT_KEYS: usize = 512;

/// The merged sums are rescaled only for a segment whose greatest score, in powers of two, is this far above the one
/// that they are relative to. Each rescaling then at least halves the errors of those before it.
pub(crate) const LEAST_RISE: f32 = 1.0;
