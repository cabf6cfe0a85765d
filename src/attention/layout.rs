//! The part of a plan that says how one thread goes through keys, and how its scratch is laid out.

use super::kv_cache::decoder;
use crate::inventory::{Attend, Operation};
use crate::types::{DataType, Format};
use crate::view::Regions;

/// What an algorithm asks of its routines.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    pub is_prefill: bool,
    /// The formats of a key and a value, as the routines read them.
    pub formats: [Format; 2],
    /// Their sizes, as the routines read them.
    pub sizes: [usize; 2],
    /// Whether blocks of each are first copied to `f32` rows of those sizes.
    pub is_staged: [bool; 2],
    pub prefetches: bool,
    /// The most queries of a task.
    pub queries: usize,
}

impl Steps {
    /// The slot of the routine that reads the keys, or else the values.
    #[inline(always)]
    pub fn routine(&self, side: usize) -> (Operation, DataType) {
        decoder(self.formats[side]).filter(|_| !self.is_prefill).unwrap_or((Operation::Prefill, DataType::F32))
    }

    /// [`Attend::stride`]: an odd number of cache lines, so that rows spread over all cache sets.
    pub fn stride(&self) -> usize {
        (self.queries.div_ceil(Attend::LANES) | 1) * Attend::LANES
    }

    /// The rows and columns of a task's queries, as [`Attend`] wants them.
    pub fn query_dims(&self) -> [usize; 2] {
        if self.is_prefill { [self.sizes[0], self.stride()] } else { [self.queries, self.sizes[0]] }
    }

    /// The same of one state.
    pub fn state_dims(&self) -> [usize; 2] {
        match self.is_prefill {
            true => [Attend::HEADER_ROWS + self.sizes[1], self.stride()],
            false => [self.queries, Attend::HEADER + self.sizes[1]],
        }
    }

    pub fn state_bytes(&self) -> usize {
        float_bytes(self.state_dims())
    }

    /// Totals are a state in `f64`.
    pub fn totals_bytes(&self) -> usize {
        2 * self.state_bytes()
    }
}

/// The offsets of the regions of one thread's scratch.
pub(super) struct Layout {
    pub steps: Steps,
    /// A row each of the queries' positions, slopes and sinks.
    pub terms: usize,
    pub queries: usize,
    pub state: usize,
    /// There is room for them if a sequence sees several segments.
    pub totals: usize,
    /// In decoding.
    pub weights: usize,
    /// A row for each query: of bias, or in prefill also of queries or results on their way to or from a transposition.
    pub rows: usize,
    /// The transposed bias, if there is a mask and the routine wants a row for each key.
    pub bias_columns: Option<usize>,
    /// A block of keys and one of values, for those that are staged.
    pub staged: [usize; 2],
    pub bytes: usize,
}

impl Layout {
    #[inline(always)]
    pub fn new(steps: Steps, segments: usize, has_mask: bool) -> Self {
        let (Steps { sizes: [key_size, value_size], queries, is_prefill, .. }, mut regions) =
            (steps, Regions::default());
        let mut add_if = |needed: bool, dims| regions.add(if needed { float_bytes(dims) } else { 0 });
        let row = if is_prefill { key_size.max(value_size).max(Attend::KEYS) } else { Attend::KEYS };
        let (terms, query_data) = (add_if(true, [3, steps.stride()]), add_if(true, steps.query_dims()));
        let (state, weights) = (add_if(true, steps.state_dims()), add_if(!is_prefill, [queries, Attend::WEIGHTS]));
        let rows = add_if(true, [queries, row]);
        let bias_columns = (is_prefill && has_mask).then(|| add_if(true, [Attend::KEYS, steps.stride()]));
        let staged = [
            add_if(steps.is_staged[0], [Attend::KEYS, key_size]),
            add_if(steps.is_staged[1], [Attend::KEYS, value_size]),
        ];
        let totals = regions.add(if segments > 1 { steps.totals_bytes() } else { 0 });
        Self {
            steps,
            terms,
            queries: query_data,
            state,
            totals,
            weights,
            rows,
            bias_columns,
            staged,
            bytes: regions.bytes,
        }
    }
}

fn float_bytes([rows, cols]: [usize; 2]) -> usize {
    rows * cols * size_of::<f32>()
}
