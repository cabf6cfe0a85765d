//! The contract of attention's routines.

use core::cell::Cell;

use super::Operation;
use crate::numerics::{MOST_DECODED_QUERIES, attention_decodes};

/// What one call of an attention routine does to the state of its queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Phase {
    /// Makes it that of no keys.
    Start,
    /// Takes in a block of keys and values.
    Block,
    /// Turns its sums into results.
    Finish,
}

/// Rows that a routine may prefetch, but never reads.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct NextRows {
    /// The first row.
    pub origin: *const u8,
    /// Bytes from one row to the next.
    pub stride: isize,
    /// At most [`Attend::KEYS`].
    pub rows: usize,
    /// The length of each.
    pub row_bytes: usize,
}

/// One call of an attention routine, whose pointers are a block of keys, their values, and the state of some queries.
///
/// A query's state is that of an online softmax: its greatest score so far, the total of its weights, and its weighted
/// sum of values. Keys and values are contiguous rows of the routine's type. All else is `f32`, laid out by the
/// operation:
///
/// | | [`Prefill`](super::Operation::Prefill) | [`Decode`](super::Operation::Decode) |
/// | --- | --- | --- |
/// | queries | columns, in rows of [`Attend::QUERIES`] | rows of `key_size` |
/// | state | a row of greatest scores, a row of totals, and `value_size` rows of sums | for each query and piece, [`Attend::LANES`] copies of its greatest score, as many partial totals, and its sums |
/// | bias | a row for each key | a row of [`Attend::KEYS`] for each query |
/// | head sizes | any | multiples of [`Attend::LANES`] |
///
/// Rows of positions, bias and state are padded to a multiple of [`Attend::LANES`]. The rules of a
/// [`Job`](super::Job) hold too.
#[derive(Clone, Debug)]
#[repr(C)]
pub(crate) struct Attend {
    /// What to do.
    pub phase: Phase,
    /// From 1 to [`Attend::QUERIES`], or to [`Attend::FEW_QUERIES`] when decoding.
    pub queries: usize,
    /// The keys of a block, from 1 to [`Attend::KEYS`].
    pub keys: usize,
    /// The states, one after another, that decoding merges into the first as it finishes. At most [`Attend::LANES`].
    pub pieces: usize,
    /// The length of a query or a key.
    pub key_size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// Bytes from one key to the next.
    pub key_stride: isize,
    /// Bytes from one value to the next.
    pub value_stride: isize,
    /// What to prefetch while scoring keys, and while summing values.
    pub prefetch: [NextRows; 2],
    /// The queries. Prefill scales them where they lie as it starts.
    pub query_data: *mut f32,
    /// A whole number for each query, in rising order.
    pub positions: *const f32,
    /// A query sees the keys from its position plus the first of these up to, but not at, its position plus the second.
    pub reach: [f32; 2],
    /// The factor of each product of a query and a key.
    pub scale: f32,
    /// Unless it is 0, a score `s` becomes `cap * tanh(s / cap)`.
    pub cap: f32,
    /// Unless it is null, what is then added to each score. Minus infinity hides the key.
    pub bias: *const f32,
    /// Whether the bias is just one row of keys, for all queries.
    pub shared_bias: bool,
    /// Whether to pass over values whose weight is 0. That is slower, and matters only if they are not finite.
    pub skips_zeros: bool,
    /// Finishing sets it to whether all results are finite.
    pub finite: Cell<bool>,
}

impl Attend {
    /// The lanes of the widest vector.
    pub const LANES: usize = 16;
    /// The most queries of a prefill job. They make an odd number of cache lines, so rows spread over all cache sets.
    pub const QUERIES: usize = 240;
    /// The most queries of a decoding job.
    pub const FEW_QUERIES: usize = MOST_DECODED_QUERIES;
    /// The most keys of a block.
    pub const KEYS: usize = 64;

    /// The rows of a prefill state that come before its sums.
    pub(crate) const HEADER_ROWS: usize = 2;
    /// The floats of a decoding query's state that come before its sums.
    pub(crate) const HEADER: usize = 2 * Self::LANES;

    /// The floats of one decoding query's state.
    #[inline(always)]
    pub(crate) fn record(&self) -> usize {
        Self::HEADER + self.value_size
    }
}

impl Operation {
    /// The step of attention that serves this many queries of one head of this many keys, with these sizes of a key and
    /// a value. It shapes the result's bits, so it depends on the sizes alone.
    pub fn attention(queries: usize, keys: usize, sizes: [usize; 2]) -> Operation {
        if attention_decodes(queries, keys, sizes) { Operation::Decode } else { Operation::Prefill }
    }
}
