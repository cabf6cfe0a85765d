//! A problem with its memory.

use super::Mask;
use super::problem::Problem;
use crate::engine::Engine;
use crate::view::Raw;

/// What all tasks of a call share. Tensors are `[batch, heads, length, size]`.
pub(super) struct Call<'a> {
    pub engine: &'a Engine,
    pub problem: &'a Problem,
    pub queries: &'a Raw<'a, 4>,
    /// The keys and the values.
    pub kv_cache: [Raw<'a, 4>; 2],
    /// Each task writes only the rows of its own queries.
    pub output: &'a Raw<'a, 4>,
    /// Broadcast to the dimensions of the scores.
    pub mask: Option<Raw<'a, 4>>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(
        engine: &'a Engine,
        problem: &'a Problem,
        tensors: &'a [Raw<'a, 4>; 4],
        mask: &Option<Mask<'a>>,
    ) -> Self {
        let [queries, keys, values, output] = tensors;
        let kv_cache = [keys.restrided(problem.kv_cache[0]), values.restrided(problem.kv_cache[1])];
        let scores = |axis: usize| 0..if axis < 3 { queries.dims[axis] } else { problem.length() };
        let mask =
            mask.as_ref().map(|mask| (0..4).fold(mask.tensor, |mask, axis| mask.broadcast_slice(axis, scores(axis))));
        Self { engine, problem, queries, kv_cache, output, mask }
    }
}
