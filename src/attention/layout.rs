//! The part of a plan that says how one thread goes through keys, and how its scratch is laid out.

use super::totals::Sums;
use crate::inventory::{Attend, Operation};
use crate::numerics::attention::{BLOCK_KEYS, MOST_PIECES};
use crate::types::DataType;
use crate::view::Regions;

const _: () = assert!(BLOCK_KEYS == Attend::KEYS && MOST_PIECES <= Attend::LANES, "the routines must take these");

/// What an algorithm asks of its routine.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    /// [`Operation::Prefill`] or [`Operation::Decode`].
    pub operation: Operation,
    /// The type of keys and values, as the routine reads them.
    pub data: DataType,
    /// The sizes of a key and a value, as it reads them.
    pub sizes: [usize; 2],
    /// Whether blocks of the KV cache are first copied to `f32` rows of those sizes.
    pub is_staged: bool,
    pub prefetches: bool,
    /// The most queries of a task.
    pub queries: usize,
    /// The keys of a block: a power of two, up to [`Attend::KEYS`].
    pub keys: usize,
    /// The states that are merged into each result.
    pub pieces: usize,
}

impl Steps {
    pub fn is_prefill(&self) -> bool {
        self.operation == Operation::Prefill
    }

    /// The rows and columns of a task's queries, as [`Attend`] wants them.
    pub fn query_dims(&self) -> [usize; 2] {
        if self.is_prefill() { [self.sizes[0], Attend::QUERIES] } else { [self.queries, self.sizes[0]] }
    }

    /// The same of one state.
    pub fn state_dims(&self) -> [usize; 2] {
        match self.is_prefill() {
            true => [Attend::HEADER_ROWS + self.sizes[1], Attend::QUERIES],
            false => [self.queries, Attend::HEADER + self.sizes[1]],
        }
    }

    pub fn state_bytes(&self) -> usize {
        float_bytes(self.state_dims())
    }
}

/// The offsets of the regions of one thread's scratch.
pub(super) struct Layout {
    pub steps: Steps,
    pub positions: usize,
    pub queries: usize,
    /// A state for each piece.
    pub states: usize,
    /// A row for each query: of bias, or in prefill also of queries or results on their way to or from a transposition.
    pub rows: usize,
    /// The transposed bias, if there is a mask and the routine wants a row for each key.
    pub bias_columns: Option<usize>,
    /// A block of keys and one of values, if they are staged.
    pub staged: Option<[usize; 2]>,
    /// Those of the sums that have more than one section.
    pub totals: [Option<(Sums, usize)>; 2],
    pub bytes: usize,
}

impl Layout {
    /// For states that each take in keys from the first `span` after the origin of their sections.
    #[inline(always)]
    pub fn new(steps: Steps, span: usize, has_mask: bool) -> Self {
        let (Steps { sizes: [key_size, value_size], queries, .. }, is_prefill) = (steps, steps.is_prefill());
        let ([state_rows, state_cols], mut regions) = (steps.state_dims(), Regions::default());
        let mut add = |dims| regions.add(float_bytes(dims));
        let row = if is_prefill { key_size.max(value_size).max(Attend::KEYS) } else { Attend::KEYS };
        let positions = add([1, if is_prefill { Attend::QUERIES } else { Attend::LANES }]);
        let (query_data, states) = (add(steps.query_dims()), add([steps.pieces * state_rows, state_cols]));
        let rows = add([queries, row]);
        let bias_columns = (is_prefill && has_mask).then(|| add([Attend::KEYS, Attend::QUERIES]));
        let staged = steps.is_staged.then(|| [add([Attend::KEYS, key_size]), add([Attend::KEYS, value_size])]);
        let mut totals = |sums: Sums| {
            let bytes = sums.total_rows(state_rows) * state_cols * size_of::<f64>();
            (span > sums.section_keys()).then(|| (sums, regions.add(bytes)))
        };
        let totals = if is_prefill {
            [totals(Sums::PrefillWeights), totals(Sums::PrefillValues)]
        } else {
            [totals(Sums::Decoded), None]
        };
        Self { steps, positions, queries: query_data, states, rows, bias_columns, staged, totals, bytes: regions.bytes }
    }
}

fn float_bytes([rows, cols]: [usize; 2]) -> usize {
    rows * cols * size_of::<f32>()
}
