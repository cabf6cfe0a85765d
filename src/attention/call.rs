//! A problem with its memory.

use super::Options;
use super::kv_cache::KvCache;
use super::problem::Problem;
use crate::engine::Engine;
use crate::view::Raw;

/// What all tasks of a call share. Tensors are `[batch, heads, length, size]`.
pub(super) struct Call<'a> {
    pub engine: &'a Engine,
    pub problem: &'a Problem<'a>,
    pub options: &'a Options<'a>,
    pub queries: &'a Raw<'a, 4>,
    /// The keys and the values.
    pub kv_cache: &'a [KvCache<'a>; 2],
    /// Each task writes only the rows of its own queries.
    pub output: &'a Raw<'a, 4>,
    /// Broadcast to the dimensions of the scores.
    pub mask: Option<Raw<'a, 4>>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(
        engine: &'a Engine,
        problem: &'a Problem<'a>,
        options: &'a Options<'a>,
        [queries, output]: [&'a Raw<'a, 4>; 2],
        kv_cache: &'a [KvCache<'a>; 2],
    ) -> Self {
        let scores = |axis: usize| 0..if axis < 3 { queries.dims[axis] } else { problem.batch.longest() };
        let broadcast = |mask: Raw<'a, 4>| (0..4).fold(mask, |mask, axis| mask.broadcast_slice(axis, scores(axis)));
        let mask = options.mask.as_ref().map(|mask| broadcast(mask.tensor));
        Self { engine, problem, options, queries, kv_cache, output, mask }
    }

    /// Whether each value is the start of its key, as in multi-head latent attention (MLA).
    pub fn values_are_keys(&self) -> bool {
        let [keys, values] = self.kv_cache;
        (keys.raw.origin(), keys.raw.strides, keys.format) == (values.raw.origin(), values.raw.strides, values.format)
            && values.size <= keys.size
    }
}
