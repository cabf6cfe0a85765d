//! What a float product costs with vectors across its features, and with vectors along its depth.
//!
//! The unit is one lane of a multiply-add, on vectors of a cache line. The model knows nothing of the CPU, so that the
//! order in which packed weights are summed is the same everywhere.

use crate::buffer::CACHE_LINE;
use crate::inventory::Block;

/// What transposing one element costs.
const TRANSPOSING: u64 = 7;
/// In whole vectors: starting a pass of its own, adding up the lanes of a sum, and storing a vector of sums.
const PASS: u64 = 64;
const FOLDING: u64 = 2;
const STORING: u64 = 2;

/// The sizes of a product.
#[derive(Clone, Copy)]
pub(crate) struct Costs {
    features: u64,
    depth: u64,
    tokens: u64,
    lanes: u64,
}

impl Costs {
    /// The tokens from which transposing weights beats reading them as rows, with the widest vectors.
    pub const BREAK_EVEN: usize = 96;
    /// The same for weights that are in the L1 cache.
    pub const SMALL_BREAK_EVEN: usize = 24;

    /// For elements of `size` bytes.
    #[inline(always)]
    pub fn new(sizes: [usize; 3], size: usize) -> Self {
        /// Sizes are capped, so that no cost overflows.
        const LARGE: usize = 1 << 16;
        let [features, depth, tokens] = [sizes[0].min(LARGE), sizes[1].min(LARGE), sizes[2].min(LARGE)];
        Self {
            features: features as u64,
            depth: depth as u64,
            tokens: tokens as u64,
            lanes: (CACHE_LINE / size) as u64,
        }
    }

    #[inline(always)]
    fn padded(self, size: u64) -> u64 {
        (size + self.lanes - 1) & !(self.lanes - 1)
    }

    /// On columns or panels. A tile of one vector waits on its loads.
    #[inline(always)]
    pub fn across(self) -> u64 {
        self.padded(self.features).max(self.lanes * 9 / 8) * (self.depth + STORING) * self.tokens
    }

    /// On rows, whose tiles are slower by just so much that transposing them pays from `break_even` tokens.
    #[inline(always)]
    pub fn along(self, break_even: usize) -> u64 {
        let depth = self.padded(self.depth);
        let sum = depth + depth * TRANSPOSING / break_even.max(1) as u64 + FOLDING * self.lanes;
        self.features * self.tokens * sum
    }

    /// Edges cost about as much as three more rows and columns.
    #[inline(always)]
    fn transposing(self, rows: u64, cols: u64) -> u64 {
        PASS * self.lanes + TRANSPOSING * (rows + 3) * (cols + 3)
    }

    /// Of a pass that transposes the weights.
    #[inline(always)]
    pub fn transposing_weights(self) -> u64 {
        self.transposing(self.features, self.depth)
    }

    /// Of a pass that transposes the activations.
    #[inline(always)]
    pub fn transposing_activations(self) -> u64 {
        self.transposing(self.tokens, self.depth)
    }

    /// Of a pass that transposes the sums.
    #[inline(always)]
    pub fn transposing_sums(self) -> u64 {
        self.transposing(self.tokens, self.features)
    }

    /// Whether weights that lie as rows had better be transposed, given the tokens from which that pays on large ones.
    #[inline(always)]
    pub fn repays_transposing_rows(self, break_even: usize) -> bool {
        let is_small = self.features * self.depth <= 1 << 14;
        self.across() + self.transposing_weights()
            <= self.along(if is_small { Self::SMALL_BREAK_EVEN } else { break_even })
    }
}

/// Whether weights of this size are packed as rows, since a panel would be mostly padding, and a token's one chain would
/// wait on its own latency. It looks at the weights alone, so that their order of summation is the same at every n.
pub(crate) fn prefers_rows(features: usize, depth: usize, size: usize) -> bool {
    let costs = Costs::new([features, depth, 1], size);
    features < Block::PANEL && costs.along(Costs::BREAK_EVEN) < costs.across()
}
