//! Block sizes: what stays in which cache, what fits in scratch, and how threads share the work.
//!
//! A block of weights, one segment deep, stays in the L2 cache while all of a task's tokens pass over it. Activations
//! are read where they lie, so a product on packed weights copies nothing.

use super::{Capacity, Geometry, Schedule};
use crate::dispatch::{Blocking, PlanSummary, Planner};
use crate::executor::Tasks;
use crate::inventory::{Order, Tile};
use crate::numerics::unpacked::BAND;
use crate::tuning::count;
use crate::types::CACHE_LINE;
use crate::view::{Regions, staged_stride};

/// The most scratch that any call needs for one thread.
pub(crate) const MAX_SCRATCH_BYTES: usize = 6 << 20;
// Its parts. No budget passes the rest, which is for extracted weights.
const MAX_STAGED_ACTIVATION_BYTES: usize = 4 << 20;
const MAX_STAGED_SUM_BYTES: usize = 1 << 20;

/// Enough tasks that a slow thread's last one holds nobody up for long.
const TASKS_PER_THREAD: usize = 8;
/// With fewer, a thread at a quarter of the speed would be worse than none.
const LEAST_TASKS_PER_THREAD: usize = 2;

/// What blocking needs to know of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    pub items: usize,
    /// Whether the sums are the result, with no epilogue.
    pub is_plain: bool,
    /// Whether sums cannot be kept in the output, as when the epilogue needs its old values.
    pub reads_output: bool,
    /// Whether kernels add their sums to the output's old values.
    pub accumulates: bool,
    pub gathered: Option<Capacity>,
}

impl Needs {
    /// A call with an epilogue. Its blocks also suit one that has none.
    pub const USUAL: Self = Self { items: 1, is_plain: false, reads_output: false, accumulates: false, gathered: None };
}

/// How one call is cut up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    /// Features, tokens and items. Tasks that follow one another share their tokens, and so their staged activations.
    pub tasks: Tasks<3>,
    /// The tokens that are summed and finished together, while their sums are in the nearest cache.
    pub(super) hot_tokens: usize,
    pub(super) accumulates: bool,
    /// See [`Upcoming::share`](crate::inventory::Upcoming::share).
    pub(super) prefetch_share: usize,
    // One thread's scratch, after the extracted weights.
    pub(super) activations: Option<Staged>,
    /// The depth of activations that are staged at once: whole segments.
    pub(super) window: usize,
    pub(super) sums: Option<Staged>,
    /// Present if the depth has several sections.
    pub(super) totals: Option<Staged>,
    /// Where a gather's workspace starts.
    pub(super) workspace: usize,
}

/// A row in scratch for each of a task's tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    pub offset: usize,
    pub stride: usize,
}

impl Blocks {
    pub fn new(planner: &Planner<'_>, schedule: &Schedule, needs: Needs, threads: usize) -> Self {
        let (Geometry { m, k, n, .. }, kernel, budgets) = (schedule.geometry, schedule.choice.kernel, &planner.budgets);
        // The other sizes of an empty output can be anything, since no memory lies behind them.
        let [m, k, n] = if m == 0 || n == 0 { [0; 3] } else { [m, k, n] };
        let (Needs { items, gathered, accumulates, .. }, tile, segment) = (needs, kernel.tile, schedule.segment);
        let sum_size = kernel.accumulator.size();
        let stages_activations = k > 0 && gathered.is_none() && !schedule.reads_in_place;
        // Short segments revisit their sums all the time, and many rows of an output may share a few cache sets.
        let revisits = segment <= BAND && k > segment && n > 4;
        let stages_sums = revisits || needs.reads_output || !schedule.sums_fit_output();

        // Wider blocks would not leave room for even one tile of tokens among the hot sums.
        let hot_sums = if kernel.unpacks_once() { budgets.band } else { budgets.slab };
        let widest = hot_sums.min(MAX_STAGED_SUM_BYTES / 4) / (tile.tokens * sum_size);
        let widest = gathered.map_or(widest, |most| most.task_features.min(widest));
        let mut features = even_blocks(m, cached_features(planner, schedule).min(widest), tile.features);
        let (mut tokens, mut window) = (n.max(1).next_multiple_of(tile.tokens), 0);
        if stages_activations {
            // Whole rows are staged once for all features. Rows too long for that are staged again for each block.
            let longest = MAX_STAGED_ACTIVATION_BYTES / tokens.min(tile.tokens.max(64)) - 2 * CACHE_LINE;
            let is_whole = kernel.activations.bytes(k) <= longest && !schedule.lacks_only_padding();
            window = if is_whole { k } else { segment.min(k) };
            // Weights that cost nothing to read again let each slab be read while it is still near.
            let is_read_again = schedule.choice.extractor.is_none() || m <= features && k <= segment;
            let slab = if is_read_again && has_few_weights(planner, schedule) { budgets.slab } else { usize::MAX };
            let stride = staged_stride(kernel.activations.bytes(window));
            tokens = tokens.min((slab / stride).max(2 * tile.tokens)).min(MAX_STAGED_ACTIVATION_BYTES / stride);
        }
        // Staged sums and totals each last through the whole depth, for all of a task's tokens.
        let kept_rows = usize::from(stages_sums && k > segment) + usize::from(schedule.section.is_some());
        if kept_rows > 0 {
            tokens = tokens.min(MAX_STAGED_SUM_BYTES / (kept_rows * staged_stride(features * sum_size)));
        }
        tokens = even_blocks(n, gathered.map_or(tokens, |most| most.task_tokens.min(tokens)), tile.tokens);
        if threads > 1 {
            let wanted = wanted_tasks(planner, schedule, items, threads).div_ceil(items);
            let least = gathered.map_or(0, |most| most.least_tokens.next_multiple_of(tile.tokens).min(tokens));
            Tile { features, tokens } = split_for_threads(planner, schedule, Tile { features, tokens }, wanted);
            tokens = tokens.max(least);
        }

        let hot_tokens = match needs.is_plain && !stages_sums {
            true => tokens,
            false => whole_tiles(budgets.hot_block / (features * sum_size), tile.tokens).min(tokens),
        };
        let hot_tokens =
            gathered.map_or(hot_tokens, |most| even_blocks(tokens, most.tokens.min(hot_tokens), tile.tokens));
        let mut scratch = Regions::default();
        if schedule.choice.extractor.is_some() {
            scratch.add(features * schedule.kernel_block().row_bytes(segment.min(k)));
        }
        let mut rows = |is_needed: bool, rows: usize, bytes: usize| {
            let stride = staged_stride(bytes);
            is_needed.then(|| Staged { offset: scratch.add(rows * stride), stride })
        };
        let activations = rows(stages_activations, tokens, kernel.activations.bytes(window));
        let sums = rows(stages_sums, if k > segment { tokens } else { hot_tokens }, features * sum_size);
        let totals = rows(schedule.section.is_some(), tokens, features * sum_size);
        let workspace = scratch.add(gathered.map_or(0, |most| most.bytes));
        let tasks = Tasks { totals: [m, n, items], block: [features, tokens, 1], threads, scratch: scratch.bytes };
        let prefetch_share = schedule.prefetch_share(planner, tokens);
        Self { tasks, hot_tokens, accumulates, prefetch_share, activations, window, sums, totals, workspace }
    }

    /// The same blocks for a call that differs only in what they do not depend on.
    #[inline]
    pub(super) fn serving(mut self, needs: Needs) -> Self {
        (self.tasks.totals[2], self.accumulates) = (needs.items, needs.accumulates);
        self
    }

    /// The plan of an algorithm that is the loop nest on these blocks.
    pub fn summary(&self, algorithm: &'static str, schedule: &Schedule) -> PlanSummary {
        let blocking = Blocking::of(["features", "tokens", "items"], &self.tasks);
        PlanSummary::on_kernel(
            algorithm,
            schedule.choice,
            blocking.with("depths", schedule.geometry.k, schedule.segment),
        )
    }
}

impl Schedule {
    /// The bytes of each of the next block's panels that are prefetched for each of a task's tokens.
    pub fn prefetch_share(&self, planner: &Planner<'_>, tokens: usize) -> usize {
        /// A tile that prefetched more at once would wait for the core's miss buffers.
        const MOST: usize = 4 * CACHE_LINE;
        let (Geometry { m, k, layout, block, .. }, kernel) = (self.geometry, self.choice.kernel);
        if kernel.packing.order == Order::Columns {
            // Columns from memory come in more streams than the hardware prefetcher follows. If they are in a cache
            // already, software prefetch only costs time.
            return (block.row_bytes(m).saturating_mul(k) > planner.budgets.prefetched_weights).into();
        }
        // Few tokens keep memory busy by themselves.
        if !matches!(layout.order, Order::Panels(_)) || tokens <= 2 * kernel.tile.tokens && !kernel.unpacks_once() {
            return 0;
        }
        (layout.panel_width() * block.row_bytes(self.segment.min(k))).div_ceil(tokens).min(MOST)
    }
}

/// The features whose weights, one segment deep, share the L2 cache well with the activations passing through.
pub(super) fn cached_features(planner: &Planner<'_>, schedule: &Schedule) -> usize {
    let (Geometry { k, n, packed, .. }, kernel) = (schedule.geometry, schedule.choice.kernel);
    // Few tokens wait on memory, which is fastest if each panel is read from end to end before the next.
    if packed && k > schedule.segment && n <= 2 * kernel.tile.tokens.min(16) {
        return kernel.tile.features;
    }
    let budget = if packed { planner.budgets.packed_weights } else { planner.budgets.resident };
    whole_tiles(budget / schedule.kernel_block().row_bytes(schedule.segment.min(k).max(1)), kernel.tile.features)
}

/// The most whole tiles within `limit`, but at least one.
fn whole_tiles(limit: usize, tile: usize) -> usize {
    (limit / tile).max(1) * tile
}

/// The size, in whole tiles, of even blocks that cover `total` and are no larger than `limit`.
#[inline(never)]
fn even_blocks(total: usize, limit: usize, tile: usize) -> usize {
    crate::executor::even(total.max(1), whole_tiles(limit, tile)).next_multiple_of(tile)
}

/// Whether the weights cost nothing to read again.
fn has_few_weights(planner: &Planner<'_>, schedule: &Schedule) -> bool {
    let Geometry { m, k, .. } = schedule.geometry;
    m.saturating_mul(schedule.kernel_block().row_bytes(k)) <= planner.budgets.slab
}

/// The tasks to cut a whole call into.
fn wanted_tasks(planner: &Planner<'_>, schedule: &Schedule, items: usize, threads: usize) -> usize {
    let Geometry { n, layout, .. } = schedule.geometry;
    // Columns that come from memory come faster in long pieces, and claiming a short task may cost more than it saves.
    let in_columns = layout.order == Order::Columns && n <= 4 * schedule.choice.kernel.tile.tokens;
    let each = if in_columns { 0 } else { planner.model.shares(schedule.work * count(items)) / threads };
    threads.saturating_mul(each.clamp(LEAST_TASKS_PER_THREAD, TASKS_PER_THREAD))
}

/// Shrinks a task until one product has about `wanted` of them.
///
/// Each block of features reads all activations again, and each block of tokens all weights, so the longer side goes.
fn split_for_threads(planner: &Planner<'_>, schedule: &Schedule, mut task: Tile, wanted: usize) -> Tile {
    /// Weights cost more to read again than activations, above all if they are extracted again.
    const TOKENS_PER_FEATURE: usize = 4;
    /// The fewest for a kernel that unpacks once: two of its register tiles.
    const UNPACKING_TOKENS: usize = 12;
    let (Geometry { m, n, .. }, kernel) = (schedule.geometry, schedule.choice.kernel);
    let tile = kernel.tile;
    // Whole rows of output share no cache lines between threads.
    let few_weights = has_few_weights(planner, schedule);
    while m.div_ceil(task.features).saturating_mul(n.div_ceil(task.tokens)) < wanted {
        let wide = task.features > tile.features;
        // A kernel that unpacks once does so for each block of tokens, so its tile is cut only when nothing else can be.
        let step = if kernel.unpacks_once() && !wide { UNPACKING_TOKENS } else { tile.tokens };
        let tall = task.tokens > step;
        if wide && (!tall || !few_weights && task.features * TOKENS_PER_FEATURE > task.tokens) {
            task.features = even_blocks(m, task.features / 2, tile.features);
        } else if tall {
            task.tokens = even_blocks(n, task.tokens.min(n.next_multiple_of(step)) / 2, step);
        } else {
            break;
        }
    }
    task
}
