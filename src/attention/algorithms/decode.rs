//! The routine for a few queries of each KV head, whose vectors run along the head.

use super::Routine;
use crate::attention::kv_cache::KvShape;
use crate::attention::layout::Steps;
use crate::attention::problem::Problem;
use crate::dispatch::{Applies, Planner, needs};
use crate::inventory::{Attend, Operation};
use crate::types::Format;

pub(super) struct Decode;

impl Routine for Decode {
    const NAMES: [&'static str; 2] = ["flash-decode", "split-kv-decode"];

    #[inline(always)]
    fn applies(problem: &Problem<'_>) -> Applies {
        let operation = Operation::attention(problem.part.rows, problem.batch.longest(), problem.sizes());
        needs(operation == Operation::Decode, "so many queries for each KV head are prefilled")
    }

    #[inline(always)]
    fn reads_slowly_by_head(problem: &Problem<'_>) -> bool {
        problem.part.segments > 1 && problem.kv_cache.iter().all(KvShape::has_interleaved_heads)
    }

    fn lanes(rows: usize) -> usize {
        rows
    }

    /// One task takes all the queries of a head, so that its keys are read once.
    #[inline(always)]
    fn steps(_: &Planner<'_>, problem: &Problem<'_>, _: usize) -> Steps {
        let sizes = problem.sizes().map(|size| size.next_multiple_of(Attend::LANES));
        let is_staged =
            |side: usize| sizes[side] != problem.kv_cache[side].size || !problem.kv_cache[side].raw.is_contiguous(3);
        let format = |side: usize| if is_staged(side) { Format::F32 } else { problem.kv_cache[side].format };
        let (formats, is_staged) = ([format(0), format(1)], [is_staged(0), is_staged(1)]);
        Steps {
            is_prefill: false,
            formats,
            sizes,
            is_staged,
            prefetches: problem.part.keys > Attend::KEYS,
            queries: problem.part.rows,
        }
    }
}
