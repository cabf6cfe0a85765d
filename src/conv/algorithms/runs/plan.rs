//! Whether the algorithm serves a layer, and its choice of blocks, classes and bands.

use core::ops::Range;

use super::band::LONG_ROW;
use super::classes::{self, Axis, Costs};
use super::{MAX_QUADS, MAX_TAPS, Runs, WORD, routine};
use crate::conv::algorithms::{Planning, Then, across_filters};
use crate::conv::image::{CHANNEL, COL, ROW, halve};
use crate::conv::layer::Layer;
use crate::conv::packing::{Groups, PANEL};
use crate::dispatch::{Applies, Planner, needs};
use crate::driver::Schedules;
use crate::executor::{Tasks, even};
use crate::inventory::Form;
use crate::numerics::{PACKED_SEGMENT, SECTION_DEPTH};
use crate::tuning::{CostModel, Cycles, count};
use crate::types::{CACHE_LINE, DataType, Order, Result};
use crate::view::Regions;

/// The filters of the widest tile.
const STRIP: usize = 4 * PANEL;
/// The scratch for a block's sums, and for each band.
const MAX_SLAB_BYTES: usize = 256 << 10;
const MAX_BAND_BYTES: usize = 768 << 10;
/// The pixels of a block.
const PIXELS: Range<usize> = 48..2048;

/// Of a filter.
fn words(layer: &Layer, groups: &Groups) -> usize {
    (groups.weights.depth * layer.x.data.size()).div_ceil(WORD)
}

/// Whether this many channels of the input are whole words.
fn are_words(layer: &Layer, channels: usize) -> bool {
    (channels * layer.x.data.size()).is_multiple_of(WORD)
}

/// Whether padding may be left out of the sums, in which it then stands for 0.
fn may_skip_padding(layer: &Layer) -> bool {
    layer.zero_point + Form::U8Quads.shift(layer.x.data) == 0
}

/// Signed bytes need a shift, and a word that overhangs its run may overhang the image.
fn must_copy(layer: &Layer, groups: &Groups) -> bool {
    layer.x.data == DataType::I8 || !are_words(layer, groups.spacing.channels)
}

/// Whether bands have room for a block of one pixel and one group.
fn has_room_for_bands(layer @ Layer { slides: [down, across], .. }: &Layer, groups: &Groups) -> bool {
    let cols = across.extent().max(if across.input < LONG_ROW { across.input } else { 0 });
    down.extent().saturating_mul(cols).saturating_mul(groups.spacing.channels * layer.x.data.size())
        <= MAX_BAND_BYTES - WORD
}

pub(super) fn applies(planner: &Planner<'_>, layer @ Layer { x, slides: [down, across], .. }: &Layer) -> Applies {
    let groups = layer.product().map(|_| layer.word_groups())?;
    needs(routine(planner.dispatcher, x.data).is_some(), "the CPU has no routine that sums whole windows")?;
    needs(!groups.has_zero_points, "the weights have zero points")?;
    needs(groups.weights.layout.order != Order::Rows, "so few filters are packed as rows")?;
    // Only the driver keeps totals for sums of several sections.
    let most = if x.data.is_byte() { MAX_QUADS } else { SECTION_DEPTH };
    needs(down.taps * across.taps <= MAX_TAPS && words(layer, groups) <= most, "the filters are too large")?;
    let reads_in_place = || x.is_nhwc() && !must_copy(layer, groups) && may_skip_padding(layer);
    needs(has_room_for_bands(layer, groups) || reads_in_place(), "the windows are too large to copy")
}

pub(super) fn cost(planner: &Planner<'_>, layer: &Layer) -> Cycles {
    /// With fewer pixels, large weights take longer to fetch than to multiply, and the GEMV kernels fetch them better.
    const STREAMING_PIXELS: usize = 3;
    let (model, groups) = (planner.model, layer.word_groups());
    let is_streamed = layer.y.area() < STREAMING_PIXELS && groups.bytes() > planner.budgets.resident;
    let fetching =
        if is_streamed { count(groups.bytes() / CACHE_LINE) * count(layer.images()) * model.copy } else { 0.0 };
    // Listing the runs takes about a call.
    across_filters(&CostModel { multiply_add: model.convolve, ..*model }, layer, groups) + fetching + model.call
}

pub(super) fn plan(
    &Planning { planner, layer, threads }: &Planning<'_>,
    _: &mut Schedules,
    then: Then<'_>,
) -> Result<()> {
    /// The products of vectors that are too few to repay any planning.
    const TINY: usize = 6000;
    let (Layer { x, y, slides: [down, across], .. }, groups) = (layer, layer.word_groups());
    let (words, may_skip) = (words(layer, groups), may_skip_padding(layer));
    let totals = [groups.filters(), groups.count, across.output, down.output, layer.images()];
    let mut plan = Runs {
        data: x.data,
        tasks: Tasks::new(totals, [totals[0], totals[1], totals[2], totals[3], 1], threads),
        axes: [Axis::new(*down, may_skip), Axis::new(*across, may_skip && are_words(layer, groups.spacing.tap))],
        words,
        segment: if x.data.is_byte() { words } else { words.min(PACKED_SEGMENT) },
        transposes: false,
        pads: must_copy(layer, groups),
        bands: [0; 2],
        prefetches: groups.bytes() > planner.budgets.prefetched_filters,
        prefetches_input: x.area().saturating_mul(x.channels() * x.data.size()) > planner.budgets.resident,
    };
    if y.area().saturating_mul(groups.count * groups.filters().div_ceil(PANEL)).saturating_mul(words) > TINY {
        plan.fit_caches(planner, layer);
        plan.skip_padding(planner.model, layer);
    }
    if !has_room_for_bands(layer, groups) {
        (plan.pads, plan.axes[ROW].is_padded, plan.axes[COL].is_padded) = (false, false, false);
    }
    plan.pads |= plan.axes.iter().any(|axis| axis.is_padded);
    plan.transposes = !x.is_nhwc() && (plan.pads || !reads_planes(planner, layer));
    while (plan.band_bytes(layer) > MAX_BAND_BYTES || plan.slab_bytes(layer) > MAX_SLAB_BYTES)
        && (plan.halve_groups() || plan.halve_pixels())
    {}
    plan.split_for_threads();

    let (band, mut scratch) = (plan.band_bytes(layer), Regions::default());
    scratch.add(plan.slab_bytes(layer));
    plan.bands = [plan.transposes, plan.pads].map(|is_needed| scratch.add(if is_needed { band } else { 0 }));
    plan.tasks.scratch = scratch.bytes;
    then(&plan)
}

/// Whether channels that are not contiguous had best be read where they lie.
fn reads_planes(planner: &Planner<'_>, layer @ Layer { x, slides: [down, across], .. }: &Layer) -> bool {
    /// The lines that may share a set of the nearest cache.
    const WAYS: usize = 8;
    let (groups, sets) = (layer.word_groups(), 4096 >> x.strides[CHANNEL].trailing_zeros().clamp(6, 12));
    let (channels, is_read_once) = (groups.spacing.channels, across.taps == 1 && groups.filters() <= STRIP);
    let is_cached = channels * down.taps <= planner.budgets.hot_block / CACHE_LINE && channels <= WAYS * sets;
    x.data == DataType::F32 && (is_read_once || is_cached)
}

impl Runs {
    fn fit_caches(&mut self, planner: &Planner<'_>, layer @ Layer { x, y, slides: [down, across], .. }: &Layer) {
        /// The output channels of a block.
        const MOST_CHANNELS: usize = 1024;
        /// The pixels that repay fetching deep weights.
        const DEEP_PIXELS: usize = 448;
        /// The rows of a band for each that it shares with the next.
        const ROWS_PER_OVERLAP: usize = 4;
        let (all, cached) = (layer.word_groups(), (planner.budgets.resident / WORD / self.segment).max(PANEL));
        // An NCHW output is transposed as it is finished, which is fast only for many pixels together. The fewer
        // channels a block has, the more pixels' sums fit in the L1 cache.
        let is_transposed = !y.is_nhwc() && y.area() > PIXELS.start;
        let most = (cached / 2).clamp(STRIP, if is_transposed { STRIP } else { MOST_CHANNELS }).min(cached);
        let whole = if most < STRIP { PANEL } else { STRIP };
        let filters = even(all.filters(), most / whole * whole).next_multiple_of(whole).min(all.filters());
        let mut groups = if all.filters() <= STRIP.min(filters) { even(all.count, most / all.pitch()) } else { 1 };

        // In a band of its own, a narrow group's many short runs join into a few.
        if all.count > 1 && x.data == DataType::F32 && across.dilation == 1 && across.taps > all.spacing.channels.max(3)
        {
            (groups, self.pads) = (1, true);
        }

        let near = planner.budgets.sum_slab / WORD / (filters * groups);
        let has_slab = x.data.is_byte() || !layer.holds_sums();
        let pixels = if has_slab { near.max(DEEP_PIXELS.min(4 * self.words)) } else { near.max(DEEP_PIXELS) * 2 };
        let pixels = pixels.clamp(PIXELS.start, PIXELS.end);
        let overlap = if x.is_nhwc() { 0 } else { (down.extent() - 1) / down.stride };
        let cols = even(across.output, pixels.max(DEEP_PIXELS / 2));
        let rows = (pixels / cols).max((ROWS_PER_OVERLAP * overlap).min(PIXELS.end / cols));
        self.tasks.block = [filters, groups, cols, even(down.output, rows), 1];
    }

    fn skip_padding(&mut self, model: &CostModel, layer @ Layer { x, slides: [down, across], .. }: &Layer) {
        /// Listing a class's runs and starting its tiles, in calls.
        const CLASS: f64 = 4.7;
        /// Filling a band and then copying to it, in copies.
        const BAND: f64 = 1.6;
        if self.axes.iter().any(|axis| axis.is_padded) {
            let (all, [filters, groups, cols, rows, _]) = (layer.word_groups(), self.tasks.block);
            let calls = count(all.count * all.filters()) / count(filters * groups);
            let covered =
                |axis: &Axis, block: usize| count(axis.extent(block)) * count(axis.slide.output) / count(block);
            let band_bytes =
                covered(&self.axes[ROW], rows) * covered(&self.axes[COL], cols) * count(x.channels() * x.data.size());
            let (spare_pixels, least_pixels) = if all.filters() <= PANEL { (3.5, 8.0) } else { (1.2, 4.5) };
            let products = count(all.count * all.filters().div_ceil(PANEL) * self.words);
            let costs = Costs {
                tap: products * model.multiply_add / count(down.taps * across.taps),
                spare_pixels,
                least_pixels,
                class: CLASS * model.call * calls * count(self.words) / count(self.segment),
                band: if self.pads { 0.0 } else { BAND * model.copy * band_bytes / count(CACHE_LINE) },
                is_segmented: self.segment <= all.spacing.row && self.segment < self.words,
            };
            classes::skip_padding(&mut self.axes, [rows, cols], &costs);
        }
    }

    /// Cuts blocks until there are enough for the threads.
    fn split_for_threads(&mut self) {
        while self.tasks.wants_more() {
            // Threads that share pixels each read only their own weights.
            let [filters, groups, cols, rows, _] = self.tasks.block;
            if rows * cols > PIXELS.start.max(filters * groups) {
                self.halve_pixels();
            } else if !self.halve_groups() {
                if filters <= STRIP {
                    break;
                }
                self.tasks.block[0] = filters.div_ceil(2).next_multiple_of(STRIP);
            }
        }
    }

    /// Whether there was more than one.
    fn halve_groups(&mut self) -> bool {
        let groups = &mut self.tasks.block[1];
        core::mem::replace(groups, groups.div_ceil(2)) > 1
    }

    /// Whether there was more than one.
    fn halve_pixels(&mut self) -> bool {
        let [_, _, cols, rows, _] = &mut self.tasks.block;
        halve(rows, cols)
    }

    /// The room for a block's sums.
    fn slab_bytes(&self, layer: &Layer) -> usize {
        if layer.holds_sums() { 0 } else { self.tasks.block.iter().product::<usize>() * WORD }
    }
}
