//! The routine for many queries of each KV head, whose vectors run across them.

use super::Routine;
use crate::attention::kv_cache::KvShape;
use crate::attention::layout::Steps;
use crate::attention::problem::Problem;
use crate::dispatch::{Applies, Planner};
use crate::inventory::Attend;
use crate::types::Format;

/// The queries of a full tile, on every instruction set a multiple of them.
const STRIP: usize = 48;

/// A key and its value at a head size of 128.
const USUAL_KV_BYTES: usize = 2 * 128 * size_of::<f32>();

pub(super) struct Prefill;

impl Routine for Prefill {
    const NAMES: [&'static str; 2] = ["flash-prefill", "split-kv-prefill"];

    fn applies(_: &Problem<'_>) -> Applies {
        Ok(())
    }

    fn lanes(rows: usize) -> usize {
        rows.div_ceil(Attend::LANES).saturating_mul(Attend::LANES)
    }

    #[inline(always)]
    fn steps(planner: &Planner<'_>, problem: &Problem<'_>, blocks: usize) -> Steps {
        let rows = problem.part.rows;
        // A short head stays in the L2 cache from one task to the next.
        let is_short = problem.part.keys <= planner.budgets.band / USUAL_KV_BYTES;
        let has_whole_blocks = problem.batch.page_size().is_none_or(|size| size.is_multiple_of(Attend::KEYS));
        // Rows that lie far apart share few cache sets, so a copy pays if there are many and several strips will read it.
        let is_staged = |kv: &KvShape| {
            let is_close = kv.raw.strides[2].unsigned_abs() <= kv.row_bytes();
            let is_readable = kv.format == Format::F32 && kv.raw.is_contiguous(3) && has_whole_blocks;
            !(is_readable && (is_close || is_short || rows <= STRIP))
        };
        let is_staged = [is_staged(&problem.kv_cache[0]), is_staged(&problem.kv_cache[1])];
        // Several strips share the cost of fetching a block of keys, but one keeps its gathered queries in the L1 cache.
        let most = if is_staged == [false; 2] && is_short && problem.group > 1 { STRIP } else { Attend::QUERIES };
        let even = rows.div_ceil(blocks.max(rows.div_ceil(most)));
        let queries = if even <= 2 * Attend::LANES { 2 * Attend::LANES } else { even.next_multiple_of(STRIP) };
        let (formats, queries) = ([Format::F32; 2], queries.min(Self::lanes(rows)));
        Steps { is_prefill: true, formats, sizes: problem.sizes(), is_staged, prefetches: !is_short, queries }
    }
}
