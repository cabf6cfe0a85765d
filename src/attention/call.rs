//! A problem with its memory.

use super::Mask;
use super::problem::Problem;
use crate::engine::Engine;
use crate::view::Raw;

/// What all tasks of a call share. Tensors are `[batch, heads, length, size]`.
pub(super) struct Call<'a> {
    pub engine: &'a Engine,
    pub problem: &'a Problem,
    pub queries: Raw<'a, 4>,
    /// The keys and the values.
    pub kv_cache: [Raw<'a, 4>; 2],
    /// Each task writes only the rows of its own queries.
    pub output: Raw<'a, 4>,
    /// Broadcast to the dimensions of the scores.
    pub mask: Option<Raw<'a, 4>>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(engine: &'a Engine, problem: &'a Problem, tensors: &[Raw<'a, 4>; 4], mask: Option<Mask<'a>>) -> Self {
        let tensor = |index: usize| tensors[index].restrided(problem.shapes[index]);
        let [batch, heads, tokens, _] = problem.shapes[0].dims;
        let scores = [batch, heads, tokens, problem.length()];
        let mask = mask.map(|mask| (0..4).fold(mask.tensor, |mask, axis| mask.broadcast_slice(axis, 0..scores[axis])));
        Self { engine, problem, queries: tensor(0), kv_cache: [tensor(1), tensor(2)], output: tensor(3), mask }
    }
}
