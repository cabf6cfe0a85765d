//! Where attention cuts its keys: into blocks for the online softmax, sections for `f64` totals, and split-KV pieces.
//!
//! Whether a call decodes or prefills is [`attention_decodes`](super::attention_decodes), which every build has.

use core::ops::Range;

/// The keys of a block in prefill, and the most in decoding. Blocks end at multiples of their size.
pub(crate) const BLOCK_KEYS: usize = 64;

/// The most pieces that decoding cuts a head's keys into.
pub(crate) const MOST_PIECES: usize = 16;

/// The keys after which sums move to their totals. All other sections are multiples of it.
pub(crate) const SECTION_KEYS: usize = 1024;

/// The same for prefill's weighted values. These take one addition for each block, and not for each key. They are also
/// many, and slow to move.
pub(crate) const PREFILL_VALUES_SECTION_KEYS: usize = 16 * SECTION_KEYS;

/// The keys of a block in decoding, a power of two. A key has this many bytes as the routine reads it, which is as
/// padded `f32` if the KV cache is staged.
pub(crate) fn decoded_block(key_bytes: usize) -> usize {
    /// A block of keys, its values and what is prefetched then fit any L1 cache.
    const BLOCK_BYTES: usize = 8 << 10;
    const FEWEST_KEYS: usize = 16;
    1 << (BLOCK_BYTES / key_bytes).clamp(FEWEST_KEYS, BLOCK_KEYS).ilog2()
}

/// How decoding cuts a head's keys (split-KV). Each piece has an online softmax of its own, and they are merged at the
/// end, even on one thread. So threads can share a head without changing a bit.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    /// The start of the block that has the first key.
    origin: usize,
    /// The keys from there to the last.
    pub span: usize,
    /// The keys of a piece: a whole number of blocks.
    pub len: usize,
    /// At least 1.
    pub count: usize,
}

impl Pieces {
    pub fn of(keys: &Range<usize>) -> Self {
        /// Shorter pieces would not repay starting and merging them.
        const SHORTEST: usize = 256;
        let skipped = keys.start % BLOCK_KEYS;
        let span = keys.len() + skipped;
        let len = span.div_ceil(MOST_PIECES).max(SHORTEST).next_multiple_of(BLOCK_KEYS);
        Self { origin: keys.start - skipped, span, len, count: if span <= len { 1 } else { span.div_ceil(len) } }
    }

    /// Where a piece starts. Its sections are counted from there.
    pub fn start(&self, piece: usize) -> usize {
        self.origin + piece * self.len
    }
}
