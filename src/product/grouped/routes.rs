//! The assignments of tokens to experts.

use core::slice;

use crate::types::{Error, Result};
use crate::view::Room;

/// Which experts each token goes to, in a mixture of experts (MoE). A token and one of its experts make an *expert
/// assignment*, which error messages call a route.
#[derive(Clone, Copy, Debug)]
pub struct Routes<'a> {
    pub(super) experts: &'a [u32],
    pub(super) per_token: usize,
    pub(super) weights: Option<&'a [f32]>,
}

impl<'a> Routes<'a> {
    /// The most assignments of one call.
    pub const MAX: usize = 1 << 17;

    /// The indices of each token's `per_token` experts, token after token.
    pub fn new(experts: &'a [u32], per_token: usize) -> Self {
        Self { experts, per_token, weights: None }
    }

    /// Multiplies each assignment's product by its weight.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Checks them, and counts their tokens.
    pub(super) fn tokens(&self) -> Result<usize> {
        let assignments = self.experts.len();
        if self.per_token == 0 || !assignments.is_multiple_of(self.per_token) {
            return Err(Error::InvalidArgument("each token has the same number of experts, at least one"));
        }
        if assignments > Self::MAX {
            return Err(Error::InvalidArgument("one call takes at most `Routes::MAX` routes"));
        }
        Error::check_size(
            "routing weights, one for each route",
            assignments,
            self.weights.map_or(assignments, <[f32]>::len),
        )?;
        Ok(assignments / self.per_token)
    }
}

/// The indices of all assignments, sorted by expert, so that each expert's tokens make one product.
pub(super) struct SortedAssignments<'a> {
    order: &'a [u32],
    /// Where the assignments of each expert that has any end.
    ends: &'a [u32],
}

impl<'a> SortedAssignments<'a> {
    pub const fn bytes(assignments: usize) -> usize {
        2 * assignments * size_of::<u32>()
    }

    /// The room must start on a cache line, and nothing else may use its first [bytes](SortedAssignments::bytes).
    pub fn new(routes: &Routes<'_>, room: Room<'a>) -> Self {
        let len = routes.experts.len();
        let memory = room.origin_of(Self::bytes(len)).cast::<u32>();
        // SAFETY: the room has this many, which are written before they are borrowed.
        let (order, ends) = unsafe {
            (0..2 * len).for_each(|index| memory.add(index).write(index as u32));
            slice::from_raw_parts_mut(memory, 2 * len).split_at_mut(len)
        };
        let expert = |assignment: u32| routes.experts[assignment as usize];
        order.sort_unstable_by_key(|&assignment| (expert(assignment), assignment));
        let (mut experts, mut end) = (0, 0);
        for run in order.chunk_by(|&a, &b| expert(a) == expert(b)) {
            end += run.len() as u32;
            ends[experts] = end;
            experts += 1;
        }
        Self { order, ends: &ends[..experts] }
    }

    /// The number of experts that have assignments.
    pub fn experts(&self) -> usize {
        self.ends.len()
    }

    /// The assignments of one of those.
    pub fn of(&self, index: usize) -> &'a [u32] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.order[start as usize..self.ends[index] as usize]
    }
}
