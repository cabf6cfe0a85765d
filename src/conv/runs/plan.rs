//! Whether the algorithm serves a layer, and its choice of blocks, classes and bands.

use core::ops::Range;

use super::classes::{self, Axis, Costs};
use super::{CACHED_BYTES, MAX_QUADS, MAX_TAPS, RunsAlgorithm, WORD, WORK_PER_THREAD, routine};
use crate::conv::Layer;
use crate::conv::filters::Terms;
use crate::conv::groups::{Groups, PANEL};
use crate::conv::tasks::{Blocks, Scheduler, even, halve};
use crate::driver::SECTION_DEPTH;
use crate::inventory::{Form, Order, PACKED_SEGMENT};
use crate::{DataType, Executor};

/// The filters of the widest tile.
const STRIP: usize = 4 * PANEL;
/// Sums that stay in the nearest cache until they are finished.
const SLAB_BYTES: usize = 32 << 10;
const MAX_SLAB_BYTES: usize = 256 << 10;
const MAX_BAND_BYTES: usize = 768 << 10;
/// The output channels of a block.
const MAX_CHANNELS: usize = 1024;
/// The pixels of a block, and those that repay fetching deep weights.
const PIXELS: Range<usize> = 48..2048;
const DEEP_PIXELS: usize = 448;
/// With fewer pixels, large weights take longer to fetch than to multiply.
const STREAMING_PIXELS: usize = 3;
/// The products of vectors that are too few to repay any planning.
const TINY: usize = 6000;

impl<'a> RunsAlgorithm<'a> {
    /// The algorithm, if it can serve the layer and a product on the driver would not be faster.
    #[inline]
    pub fn new(layer: &'a Layer<'a>, groups: &'a Groups, terms: Option<&'a Terms>) -> Option<Self> {
        let (x, spacing, [down, across]) = (&layer.x, groups.spacing, layer.slides);
        let is_streamed = layer.sink.y.sizes.area() < STREAMING_PIXELS && groups.weights().bytes() > CACHED_BYTES;
        if groups.count == 1 && layer.is_matrix() || is_streamed {
            return None;
        }
        let (entry, size) = (routine(layer.sink.finisher.engine, x.data)?, x.data.size());
        let words = (groups.weights().depth() * size).div_ceil(WORD);
        let is_in_words = spacing.word * size == WORD && groups.weights().layout().order != Order::Rows;
        let segment = match x.data {
            _ if !is_in_words || down.taps * across.taps > MAX_TAPS => return None,
            // Only the driver keeps totals for sums of several sections.
            DataType::F32 => (words <= SECTION_DEPTH).then_some(words.min(PACKED_SEGMENT))?,
            _ => (words <= MAX_QUADS).then_some(words)?,
        };
        let is_whole = |depth: usize| (depth * size).is_multiple_of(WORD);
        let may_skip = layer.zero_point + Form::U8Quads.shift(x.data) == 0;
        let axes = [Axis::new(down, may_skip), Axis::new(across, may_skip && is_whole(spacing.tap))];
        // Signed bytes need a shift, and a word that overhangs its run may overhang the image.
        let pads = x.data == DataType::I8 || !is_whole(spacing.channels);
        let (filters, block_groups, pixels) = (groups.filters, groups.count, layer.sink.y.sizes.pixels);
        let mut this = Self {
            layer,
            groups,
            terms,
            entry,
            axes,
            words,
            segment,
            filters,
            block_groups,
            pixels,
            transposes: false,
            pads,
        };
        let vectors = groups.count * groups.filters.div_ceil(PANEL);
        if layer.sink.y.sizes.area().saturating_mul(vectors).saturating_mul(words) > TINY {
            this.fit_caches();
            this.skip_padding();
        }
        this.pads |= this.axes.iter().any(|axis| axis.is_padded);
        this.transposes = !x.has_contiguous_channels() && (this.pads || !this.reads_planes());
        while this.band_bytes() > MAX_BAND_BYTES || this.slab_bytes() > MAX_SLAB_BYTES {
            match this.block_groups {
                1 => halve(&mut this.pixels)?,
                groups => this.block_groups = groups.div_ceil(2),
            }
        }
        Some(this)
    }

    fn fit_caches(&mut self) {
        /// The rows of a band for each that it shares with the next.
        const ROWS_PER_OVERLAP: usize = 4;
        let (Layer { x, sink, slides: [down, across], .. }, groups) = (self.layer, self.groups);
        let cached = CACHED_BYTES / WORD / self.segment;
        // An NCHW output is transposed as it is finished, which is fast only for many pixels together. The fewer
        // channels a block has, the more pixels' sums fit in the L1 cache.
        let is_transposed = !sink.y.has_contiguous_channels() && sink.y.sizes.area() > PIXELS.start;
        let most = (cached / 2).clamp(STRIP, if is_transposed { STRIP } else { MAX_CHANNELS }).min(cached);
        let whole = if most < STRIP { PANEL } else { STRIP };
        self.filters = even(groups.filters, most / whole * whole).next_multiple_of(whole).min(groups.filters);
        let is_narrow = groups.filters <= STRIP.min(self.filters);
        self.block_groups = if is_narrow { even(groups.count, most / self.filters.next_multiple_of(PANEL)) } else { 1 };

        // In a band of its own, a narrow group's many short runs join into a few.
        if groups.count > 1
            && x.data == DataType::F32
            && across.dilation == 1
            && across.taps > groups.spacing.channels.max(3)
        {
            (self.block_groups, self.pads) = (1, true);
        }

        let near = SLAB_BYTES / WORD / (self.filters * self.block_groups);
        let has_slab = self.terms.is_some() || !sink.holds_sums();
        let pixels = if has_slab { near.max(DEEP_PIXELS.min(4 * self.words)) } else { near.max(DEEP_PIXELS) * 2 };
        let pixels = pixels.clamp(PIXELS.start, PIXELS.end);
        let overlap = if x.has_contiguous_channels() { 0 } else { (down.extent() - 1) / down.stride };
        let cols = even(across.output, pixels.max(DEEP_PIXELS / 2));
        let rows = (pixels / cols).max((ROWS_PER_OVERLAP * overlap).min(PIXELS.end / cols));
        self.pixels = [even(down.output, rows), cols];
    }

    fn skip_padding(&mut self) {
        /// In products of vectors.
        const CLASS: f32 = 300.0;
        const BAND_WORD: f32 = 0.4;
        let (Layer { x, slides: [down, across], .. }, groups) = (self.layer, self.groups);
        if self.axes.iter().any(|axis| axis.is_padded) {
            let count = |count: usize| count as isize as f32;
            let calls = count(groups.count * groups.filters) / count(self.filters * self.block_groups);
            let covered = |axis: usize| {
                let (axis, block) = (&self.axes[axis], self.pixels[axis]);
                count(axis.extent(block)) * count(axis.slide.output) / count(block)
            };
            let band_words = covered(0) * covered(1) * count(x.sizes.channels * x.data.size() / WORD);
            let (spare_pixels, least_pixels) = if groups.filters <= PANEL { (3.5, 8.0) } else { (1.2, 4.5) };
            let costs = Costs {
                tap: count(groups.count * groups.filters.div_ceil(PANEL) * self.words) / count(down.taps * across.taps),
                spare_pixels,
                least_pixels,
                class: CLASS * calls * count(self.words) / count(self.segment),
                band: if self.pads { 0.0 } else { BAND_WORD * band_words },
                is_segmented: self.segment <= groups.spacing.row && self.segment < self.words,
            };
            classes::skip_padding(&mut self.axes, self.pixels, &costs);
        }
    }

    /// Whether channels that are not contiguous had best be read where they lie.
    fn reads_planes(&self) -> bool {
        /// The lines that a tile may read, of which so many may share a set of the nearest cache.
        const LINES: usize = 384;
        const WAYS: usize = 8;
        let (x, channels, [down, across]) = (&self.layer.x, self.groups.spacing.channels, self.layer.slides);
        let sets = 4096 >> x.channel_stride.trailing_zeros().clamp(6, 12);
        let is_read_once = across.taps == 1 && self.groups.filters <= STRIP;
        x.data == DataType::F32 && (is_read_once || channels * down.taps <= LINES && channels <= WAYS * sets)
    }

    /// A scheduler with the threads that the layer repays. It cuts blocks until there are enough for them.
    pub(super) fn share<'e>(&mut self, executor: Option<&'e dyn Executor>) -> Scheduler<'e> {
        /// Finishing and storing a sum take as long as multiplying this many words for it.
        const FINISH: usize = 6;
        let (sizes, groups) = (self.layer.sink.y.sizes, self.groups);
        let work =
            [sizes.images, sizes.area(), groups.count, groups.filters.next_multiple_of(PANEL), self.words + FINISH];
        let scheduler = Scheduler::new(executor, &work, WORK_PER_THREAD);
        while scheduler.wants_more(&self.blocks()) {
            // Threads that share pixels each read only their own weights.
            let has_many_pixels = self.pixels[0] * self.pixels[1] > PIXELS.start.max(self.filters * self.block_groups);
            match (self.block_groups, self.filters) {
                _ if has_many_pixels => drop(halve(&mut self.pixels)),
                (groups @ 2.., _) => self.block_groups = groups.div_ceil(2),
                (_, filters) if filters > STRIP => self.filters = filters.div_ceil(2).next_multiple_of(STRIP),
                _ => break,
            }
        }
        scheduler
    }

    /// The room for a block's sums.
    pub(super) fn slab_bytes(&self) -> usize {
        let sums = self.pixels[0] * self.pixels[1] * self.filters * self.block_groups;
        if self.layer.sink.holds_sums() { 0 } else { sums * WORD }
    }

    pub(super) fn blocks(&self) -> Blocks<5> {
        let sizes = self.layer.sink.y.sizes;
        Blocks([
            (self.groups.filters, self.filters),
            (self.groups.count, self.block_groups),
            (sizes.pixels[1], self.pixels[1]),
            (sizes.pixels[0], self.pixels[0]),
            (sizes.images, 1),
        ])
    }
}
