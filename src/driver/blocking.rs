//! Block sizes: what stays in which cache, what fits in scratch, and how threads share the work.
//!
//! A block of weights, one segment deep, stays in the L2 cache while all of a task's tokens pass over it. Activations
//! are read where they lie, so a product on packed weights copies nothing.

use super::{Call, Capacity, Gather, Geometry, Schedule, Scratch, small};
use crate::buffer::CACHE_LINE;
use crate::dispatch::Choice;
use crate::inventory::{Order, PACKED_SEGMENT, Tile};
use crate::isa::Caches;

// One thread's scratch, by use.
const MAX_EXTRACTED_BYTES: usize = 1 << 20;
const MAX_STAGED_ACTIVATION_BYTES: usize = 4 << 20;
const MAX_STAGED_SUM_BYTES: usize = 1 << 20;
const _: () =
    assert!(MAX_EXTRACTED_BYTES + MAX_STAGED_ACTIVATION_BYTES + MAX_STAGED_SUM_BYTES <= Scratch::MAX_BYTES_PER_THREAD);

/// The depths of a band of columns that are read in place. Each is a stream of its own, and a tile going down all of
/// them would use a few lines of each page.
const BAND: usize = 64;

/// Enough tasks that a slow thread's last one holds nobody up for long.
const TASKS_PER_THREAD: usize = 8;
/// With fewer, a thread at a quarter of the speed would be worse than none.
const LEAST_TASKS_PER_THREAD: usize = 2;

/// The depth that one kernel call sums.
pub(super) fn segment(geometry: &Geometry, choice: &Choice, caches: Caches) -> usize {
    let Geometry { m, k, n, layout, .. } = *geometry;
    if geometry.packed {
        return PACKED_SEGMENT;
    }
    let tile = choice.kernel.tile;
    let is_streamed = m > 2 * tile.features && weight_bytes(geometry) > caches.l2 / 2;
    // Lines a page apart share one set of the L1 cache. That slows one token, and a tile with few lines side by side.
    let is_crowded = geometry.weights.col % 4096 == 0;
    let is_narrow = geometry.block.row_bytes(tile.features) < 2 * CACHE_LINE;
    let longest = match (choice.extractor, layout.order) {
        _ if weight_bytes(geometry) <= small::MAX_WEIGHT_BYTES => PACKED_SEGMENT,
        (Some(_), _) => PACKED_SEGMENT / 2,
        (None, Order::Columns) if is_streamed && is_crowded && n == 1 => BAND / 8,
        (None, Order::Columns) if is_streamed && is_crowded && is_narrow => BAND / 4,
        // The next band is prefetched, and must have room in the cache beside this one.
        (None, Order::Columns) if is_streamed && prefetches_columns(geometry, caches) => BAND / 2,
        (None, Order::Columns) if is_streamed => BAND,
        (None, _) => PACKED_SEGMENT,
    };
    even_segment(k, longest)
}

/// The length of even segments that cover a depth.
#[inline]
pub(super) fn even_segment(depth: usize, longest: usize) -> usize {
    depth.div_ceil(depth.div_ceil(longest).max(1)).next_multiple_of(8).max(1)
}

fn weight_bytes(geometry: &Geometry) -> usize {
    geometry.block.row_bytes(geometry.m).saturating_mul(geometry.k)
}

/// Whether unpacked columns are so large that they come from memory, in more streams than the hardware prefetcher
/// follows. If they are in a cache already, software prefetch only costs time.
fn prefetches_columns(geometry: &Geometry, caches: Caches) -> bool {
    weight_bytes(geometry) > (caches.l3 / 2).max(caches.l2)
}

/// The features whose weights, one segment deep, share the L2 cache well with the activations passing through.
pub(super) fn cached_features(schedule: &Schedule) -> usize {
    let (Geometry { k, n, packed, .. }, kernel) = (schedule.geometry, schedule.choice.kernel);
    // Few tokens wait on memory, which is fastest if each panel is read from end to end before the next.
    if packed && k > schedule.segment && n <= 2 * kernel.tile.tokens {
        return kernel.tile.features;
    }
    let feature_bytes = schedule.kernel_block().row_bytes(schedule.segment.min(k).max(1));
    // The next block of panels is prefetched into the L2 cache beside it.
    let share = if packed { 3 } else { 2 };
    whole_tiles((schedule.caches.l2 / share).min(MAX_EXTRACTED_BYTES) / feature_bytes, kernel.tile.features)
}

/// The most whole tiles within `limit`, but at least one.
fn whole_tiles(limit: usize, tile: usize) -> usize {
    (limit / tile).max(1) * tile
}

/// The size, in whole tiles, of even blocks that cover `total` and are no larger than `limit`.
fn even_blocks(total: usize, limit: usize, tile: usize) -> usize {
    total.div_ceil(total.div_ceil(whole_tiles(limit, tile))).next_multiple_of(tile)
}

/// The stride of staged rows: an odd number of cache lines, so that rows do not compete for the same cache sets.
pub(crate) fn staged_stride(bytes: usize) -> usize {
    (bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE
}

/// What blocking needs to know of a call.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    items: usize,
    is_plain: bool,
    reads_output: bool,
    gathered: Option<Capacity>,
}

impl Needs {
    /// A call with an epilogue. Its blocks also suit one that has none.
    pub const USUAL: Self = Self { items: 1, is_plain: false, reads_output: false, gathered: None };

    pub fn of(call: &dyn Call) -> Self {
        let gathered = call.gather().map(Gather::capacity);
        Self { items: call.items(), is_plain: call.is_plain(), reads_output: call.reads_output(), gathered }
    }

    pub fn are_usual(&self) -> bool {
        !self.reads_output && self.gathered.is_none()
    }
}

/// How one call is cut into tasks.
#[derive(Clone, Debug)]
pub(super) struct Blocking {
    /// The extent of a task.
    pub features: usize,
    pub tokens: usize,
    pub feature_blocks: usize,
    pub token_blocks: usize,
    /// The tokens that are summed and finished together, while their sums are in the nearest cache.
    pub hot_tokens: usize,
    /// See [`Upcoming::share`](crate::inventory::Upcoming::share).
    pub prefetch_share: usize,
    pub scratch: ScratchLayout,
}

/// One thread's scratch. Extracted weights come first.
#[derive(Clone, Debug, Default)]
pub(super) struct ScratchLayout {
    pub activations: Option<Staged>,
    /// The depth of activations that are staged at once: whole segments.
    pub window: usize,
    pub sums: Option<Staged>,
    /// Present if the depth has several sections.
    pub totals: Option<Staged>,
    /// Where a gather's workspace starts.
    pub workspace: usize,
    pub bytes: usize,
}

/// A row for each of a task's tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    pub offset: usize,
    pub stride: usize,
}

impl Blocking {
    pub fn new(schedule: &Schedule, Needs { items, is_plain, reads_output, gathered }: Needs, threads: usize) -> Self {
        let (Geometry { m, k, n, .. }, kernel) = (schedule.geometry, schedule.choice.kernel);
        let (tile, segment) = (kernel.tile, schedule.segment);
        let sum_size = kernel.accumulator.size();
        let stage_activations = k > 0 && gathered.is_none() && !schedule.reads_activations_in_place();
        // Short segments revisit their sums all the time, and many rows of an output may share a few cache sets.
        let revisits = segment <= BAND && k > segment && n > 4;
        let stage_sums = revisits || reads_output || !schedule.sums_fit_output();

        // Wider blocks would not leave room for even one tile of tokens among the hot sums.
        let widest = schedule.caches.l2 / 8 / (tile.tokens * sum_size);
        let widest = gathered.map_or(widest, |most| most.task_features.min(widest));
        let mut features = even_blocks(m, cached_features(schedule).min(widest), tile.features);
        let mut tokens = n.next_multiple_of(tile.tokens);
        let mut window = 0;
        if stage_activations {
            // Whole rows are staged once for all features. Rows too long for that are staged again for each block.
            let longest = MAX_STAGED_ACTIVATION_BYTES / tokens.min(tile.tokens.max(64)) - 2 * CACHE_LINE;
            let is_whole = kernel.activations.bytes(k) <= longest && !schedule.lacks_only_padding();
            window = if is_whole { k } else { segment.min(k) };
            // Weights that cost nothing to read again let each slab be read while it is still near.
            let is_read_again = schedule.extract.is_none() || m <= features && k <= segment;
            let slab = if is_read_again && has_few_weights(schedule) { schedule.caches.l2 / 8 } else { usize::MAX };
            let stride = staged_stride(kernel.activations.bytes(window));
            tokens = tokens.min((slab / stride).max(2 * tile.tokens)).min(MAX_STAGED_ACTIVATION_BYTES / stride);
        }
        // Staged sums and totals each last through the whole depth, for all of a task's tokens.
        let kept_rows = usize::from(stage_sums && k > segment) + usize::from(schedule.section.is_some());
        if kept_rows > 0 {
            tokens = tokens.min(MAX_STAGED_SUM_BYTES / (kept_rows * staged_stride(features * sum_size)));
        }
        tokens = even_blocks(n, gathered.map_or(tokens, |most| most.task_tokens.min(tokens)), tile.tokens);
        if threads > 1 {
            let wanted = wanted_tasks(schedule, items, threads).div_ceil(items);
            let least = gathered.map_or(0, |most| most.least_tokens.next_multiple_of(tile.tokens).min(tokens));
            (features, tokens) = split_for_threads(schedule, Tile { features, tokens }, wanted);
            tokens = tokens.max(least);
        }

        let hot_tokens = match is_plain && !stage_sums {
            true => tokens,
            false => whole_tiles(schedule.caches.l1 / 2 / (features * sum_size), tile.tokens).min(tokens),
        };
        let hot_tokens =
            gathered.map_or(hot_tokens, |most| even_blocks(tokens, most.tokens.min(hot_tokens), tile.tokens));
        let mut scratch = ScratchLayout { window, ..Default::default() };
        if schedule.extract.is_some() {
            scratch.bytes = (features * schedule.kernel_block().row_bytes(segment.min(k))).next_multiple_of(CACHE_LINE);
        }
        if stage_activations {
            scratch.activations = Some(scratch.add_rows(tokens, kernel.activations.bytes(window)));
        }
        if stage_sums {
            scratch.sums = Some(scratch.add_rows(if k > segment { tokens } else { hot_tokens }, features * sum_size));
        }
        scratch.totals = schedule.section.map(|_| scratch.add_rows(tokens, features * sum_size));
        scratch.workspace = scratch.bytes;
        scratch.bytes += gathered.map_or(0, |most| most.bytes);
        let (feature_blocks, token_blocks) = (m.div_ceil(features), n.div_ceil(tokens));
        Self {
            features,
            tokens,
            feature_blocks,
            token_blocks,
            hot_tokens,
            prefetch_share: prefetch_share(schedule, tokens),
            scratch,
        }
    }

    pub fn tasks_per_item(&self) -> usize {
        self.feature_blocks * self.token_blocks
    }
}

/// The bytes of each of the next block's panels that are prefetched for each of a task's tokens.
pub(super) fn prefetch_share(schedule: &Schedule, tokens: usize) -> usize {
    /// A tile that prefetched more at once would wait for the core's miss buffers.
    const MOST: usize = 4 * CACHE_LINE;
    let Geometry { k, layout, block, .. } = schedule.geometry;
    if schedule.choice.kernel.packing.order == Order::Columns {
        return prefetches_columns(&schedule.geometry, schedule.caches).into();
    }
    // Few tokens keep memory busy by themselves.
    if !matches!(layout.order, Order::Panels(_)) || tokens <= 2 * schedule.choice.kernel.tile.tokens {
        return 0;
    }
    (layout.panel_width() * block.row_bytes(schedule.segment.min(k))).div_ceil(tokens).min(MOST)
}

/// Whether the weights cost nothing to read again.
fn has_few_weights(schedule: &Schedule) -> bool {
    let Geometry { m, k, .. } = schedule.geometry;
    m.saturating_mul(schedule.kernel_block().row_bytes(k)) <= schedule.caches.l2 / 8
}

/// The tasks to cut a whole call into.
fn wanted_tasks(schedule: &Schedule, items: usize, threads: usize) -> usize {
    let Geometry { n, layout, .. } = schedule.geometry;
    // Columns that come from memory come faster in long pieces, and claiming a short task may cost more than it saves.
    let in_columns = layout.order == Order::Columns && n <= 4 * schedule.choice.kernel.tile.tokens;
    threads
        * if in_columns { 0 } else { schedule.shares(items) / threads }.clamp(LEAST_TASKS_PER_THREAD, TASKS_PER_THREAD)
}

/// Shrinks a task until one product has about `wanted` of them.
///
/// Each block of features reads all activations again, and each block of tokens all weights, so the longer side goes.
fn split_for_threads(schedule: &Schedule, mut task: Tile, wanted: usize) -> (usize, usize) {
    /// Weights cost more to read again than activations, above all if they are extracted again.
    const TOKENS_PER_FEATURE: usize = 4;
    let (Geometry { m, n, .. }, tile) = (schedule.geometry, schedule.choice.kernel.tile);
    // Whole rows of output share no cache lines between threads.
    let few_weights = has_few_weights(schedule);
    while m.div_ceil(task.features) * n.div_ceil(task.tokens) < wanted {
        let (wide, tall) = (task.features > tile.features, task.tokens > tile.tokens);
        if wide && (!tall || !few_weights && task.features * TOKENS_PER_FEATURE > task.tokens) {
            task.features = even_blocks(m, task.features / 2, tile.features);
        } else if tall {
            task.tokens = even_blocks(n, task.tokens / 2, tile.tokens);
        } else {
            break;
        }
    }
    (task.features, task.tokens)
}

impl ScratchLayout {
    fn add_rows(&mut self, rows: usize, row_bytes: usize) -> Staged {
        let staged = Staged { offset: self.bytes, stride: staged_stride(row_bytes) };
        self.bytes += rows * staged.stride;
        staged
    }
}
