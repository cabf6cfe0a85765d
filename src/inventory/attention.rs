//! The contract of attention's routines.

use core::cell::Cell;
use core::ops::Range;

use super::Operation;
use crate::numerics::attention::BLOCK_KEYS;
use crate::types::{DataType, Format};

/// What one call of an attention routine does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Phase {
    /// Scales the queries where they lie, and makes their state that of no keys.
    Start,
    /// Prefill only: takes in a block of keys and their values.
    Block,
    /// Decoding only: takes in a block of keys, and writes their weights.
    Score,
    /// Decoding only: takes in their values. They may have another format, and so another routine.
    Sum,
    /// Decoding only: writes a block of rows of `key_size` as `f32`, with no gaps, where the state would be.
    Widen,
    /// Moves the state of a segment to the totals, and makes it that of no keys. The first only writes the totals.
    MergeFirst,
    /// The same for a later segment.
    Merge,
    /// Adds the totals to the state of the last segment.
    MergeLast,
    /// Turns the state's sums into results.
    Finish,
}

/// Memory that a routine may prefetch, but never reads.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct NextRows {
    /// The spans, in the order in which they will be read.
    pub spans: *const Range<*const u8>,
    /// How many there are, which may be 0.
    pub count: usize,
    /// Their length in all.
    pub bytes: usize,
}

/// One call of an attention routine, whose pointers are a block of keys, their values, and the state of some queries.
///
/// A query's state is that of an online softmax: its greatest score so far, the total of its weights, and its weighted
/// sum of values. Keys and values are contiguous rows of the routine's format. All else is `f32`, laid out by the
/// operation:
///
/// | | [`Prefill`](super::Operation::Prefill) | Decoding |
/// | --- | --- | --- |
/// | keys, values | the first row | the address of each row; the last repeats, to a multiple of [`Attend::LANES`] |
/// | queries | columns, in rows of `stride` | rows of `key_size` |
/// | state | a row of greatest scores, a row of totals, and `value_size` rows of sums | for each query, [`Attend::LANES`] copies of its greatest score and of its total, and its sums |
/// | bias | a row for each key | a row of [`Attend::KEYS`] for each query |
/// | head sizes | any | multiples of [`Attend::LANES`], and of the format's block |
///
/// Rows of positions, slopes, sinks, bias and state are padded to a multiple of [`Attend::LANES`]. The rules of a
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
    /// The length of a query or a key.
    pub key_size: usize,
    /// The length of a value.
    pub value_size: usize,
    /// In prefill, the floats from one row of queries, bias or state to the next.
    pub stride: usize,
    /// In prefill, the bytes from one key to the next, and from one value to the next.
    pub kv_strides: [isize; 2],
    /// What to prefetch while scoring keys, and while summing values.
    pub prefetch: [NextRows; 2],
    /// The queries.
    pub query_data: *mut f32,
    /// In decoding, [`Attend::WEIGHTS`] floats for each query, which take a block from one phase to the next.
    pub weights: *mut f32,
    /// The merged segments, laid out as the state is. Only merging needs them.
    pub totals: *mut f64,
    /// A whole number for each query, in rising order.
    pub positions: *const f32,
    /// A query sees the keys from its position plus the first of these up to, but not at, its position plus the second.
    pub reach: [f32; 2],
    /// The factor of each product of a query and a key.
    pub scale: f32,
    /// Unless it is 0, a score `s` becomes `cap * tanh(s / cap)`.
    pub cap: f32,
    /// Unless it is null, each query's ALiBi slope: its scores fall by that times their keys' distance from it.
    pub slopes: *const f32,
    /// The key, counted from the block's first, at which a query of position 0 stands.
    pub origin: f32,
    /// Unless it is null, what is then added to each score. Minus infinity hides the key.
    pub bias: *const f32,
    /// Whether the bias is just one row of keys, for all queries.
    pub shared_bias: bool,
    /// Unless it is null, each query's sink: one more score, whose value is zeros.
    pub sinks: *const f32,
    /// Whether finishing turns the greatest scores into log-sum-exps.
    pub wants_log_sum_exp: bool,
    /// Whether to pass over values whose weight is 0. That is slower, and matters only if they are not finite.
    pub skips_zeros: bool,
    /// Finishing sets it to whether all results are finite.
    pub finite: Cell<bool>,
}

impl Attend {
    /// The lanes of the widest vector.
    pub const LANES: usize = 16;
    /// The most queries of a prefill job.
    pub const QUERIES: usize = 240;
    /// The most queries of a decoding job.
    pub const FEW_QUERIES: usize = 12;
    /// The most keys of a block.
    pub const KEYS: usize = BLOCK_KEYS;
    /// A weight for each key, and then copies of the factor by which the sums so far decay.
    pub const WEIGHTS: usize = Self::KEYS + Self::LANES;

    /// The rows of a prefill state that come before its sums.
    pub const HEADER_ROWS: usize = 2;
    /// The floats of a decoding query's state that come before its sums.
    pub const HEADER: usize = Self::HEADER_ROWS * Self::LANES;

    /// The floats of one decoding query's state.
    #[inline(always)]
    pub fn record(&self) -> usize {
        Self::HEADER + self.value_size
    }

    /// The decoding routine of each format that a KV cache may have.
    pub const DECODERS: [(Format, Operation, DataType); 5] = [
        (Format::F32, Operation::Decode, DataType::F32),
        (Format::F16, Operation::Decode, DataType::F16),
        (Format::Bf16, Operation::Decode, DataType::Bf16),
        (Format::Q8_0, Operation::DecodeQ8_0, DataType::U8),
        (Format::Q4_0, Operation::DecodeQ4_0, DataType::U8),
    ];
}

impl Operation {
    /// The step of attention that serves this many queries of one head of this many keys, with these sizes of a key and
    /// a value. Both give the same bits.
    pub fn attention(queries: usize, keys: usize, sizes: [usize; 2]) -> Operation {
        let most = match sizes.map(|size| size % Attend::LANES) {
            _ if keys <= Attend::LANES => Attend::FEW_QUERIES / 3,
            [0, 0] => Attend::FEW_QUERIES,
            // Decoding has to copy these.
            _ => Attend::FEW_QUERIES * 2 / 3,
        };
        if queries <= most { Operation::Decode } else { Operation::Prefill }
    }
}
