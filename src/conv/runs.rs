//! Convolution by a routine that sums whole windows in registers, on CPUs that have one.
//!
//! It reads each window where it lies, as a few runs of taps. Pixels whose windows lose the same taps to the padding
//! are a class, with runs of its own. Where classes would be too small, a band of the input is padded instead.

use core::mem::MaybeUninit;
use core::ops::Range;

use super::Layer;
use super::classes::{self, Axis, Costs};
use super::copies::Grid;
use super::filters::Terms;
use super::groups::{Groups, PANEL};
use super::image::Images;
use super::sink::Block;
use super::slide::Area;
use super::tasks::{Blocks, Crew, Held, even};
use crate::buffer::CACHE_LINE;
use crate::driver::Seats;
use crate::inventory::{Bias, Convolve, Entry, Form, Operation, Order, PACKED_SEGMENT, Run, Strides, Upcoming};
use crate::{DataType, Engine, Executor, Quantization, Result};

const WORD: usize = size_of::<f32>();
/// The filters of the widest tile.
const STRIP: usize = 4 * PANEL;
/// The words in a block of 8-bit weights.
const BLOCK_WORDS: usize = PACKED_SEGMENT / WORD;
/// Integers are summed in one go, and a panel of deeper filters would crowd the L2 cache.
const MAX_QUADS: usize = 1 << 13;
/// Each has a run at most, and each further block of 8-bit weights another.
pub(super) const MAX_TAPS: usize = 121;
const MAX_RUNS: usize = MAX_TAPS + MAX_QUADS / BLOCK_WORDS;
/// Weights that stay in the L2 cache beside the images. Far more are asked for ahead, if the pixels leave time for that.
const CACHED_BYTES: usize = 512 << 10;
const PREVIEWING_PIXELS: usize = 16;
/// Sums that stay in the nearest cache until they are finished.
const SLAB_BYTES: usize = 32 << 10;
const MAX_SLAB_BYTES: usize = 256 << 10;
const MAX_BAND_BYTES: usize = 768 << 10;
/// Shorter rows are turned whole, since that is fast only for many pixels together.
const LONG_ROW: usize = 64;
const MAX_CHANNELS: usize = 1024;
/// The pixels of a block, and those that repay fetching deep weights.
const PIXELS: Range<usize> = 48..2048;
const DEEP_PIXELS: usize = 448;
/// The products of vectors that are too few to repay any planning.
const TINY: usize = 6000;
/// The products of words that take a few microseconds.
pub(super) const WORK_PER_THREAD: usize = 1 << 17;

/// The routine for images of this type, if the CPU has one.
pub(super) fn routine(engine: &Engine, data: DataType) -> Option<Entry<Convolve>> {
    engine.optional_routine(Operation::Convolve, if data.is_byte() { DataType::U8 } else { DataType::F32 })
}

pub(super) struct Route<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    terms: Option<&'a Terms>,
    entry: Entry<Convolve>,
    axes: [Axis; 2],
    /// Of a filter, and of each part that is summed from zero, as in a product.
    words: usize,
    segment: usize,
    /// The extent of a block.
    filters: usize,
    block_groups: usize,
    pixels: [usize; 2],
    /// Whether a block's input is turned to channels last, and whether it is then copied to a padded band.
    turns: bool,
    pads: bool,
}

impl<'a> Route<'a> {
    /// The route, if it can serve the layer and that is no plain product, which the driver does better.
    #[inline]
    pub fn new(layer: &'a Layer<'a>, groups: &'a Groups, terms: Option<&'a Terms>) -> Option<Self> {
        let (x, spacing, [down, across]) = (&layer.x, groups.spacing, layer.slides);
        if groups.count == 1 && layer.is_matrix() {
            return None;
        }
        let (entry, size) = (routine(layer.sink.finisher.engine, x.data)?, x.data.size());
        let words = (groups.weights().depth() * size).div_ceil(WORD);
        let is_in_words = spacing.word * size == WORD && groups.weights().layout().order != Order::Rows;
        let segment = match x.data {
            _ if !is_in_words || down.taps * across.taps > MAX_TAPS => return None,
            DataType::F32 => words.min(PACKED_SEGMENT),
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
            turns: false,
            pads,
        };
        let vectors = groups.count * groups.filters.div_ceil(PANEL);
        if layer.sink.y.sizes.area().saturating_mul(vectors).saturating_mul(words) > TINY {
            this.fit_caches();
            this.skip_padding();
        }
        this.pads |= this.axes.iter().any(|axis| axis.is_padded);
        this.turns = !x.has_contiguous_channels() && (this.pads || !this.reads_planes());
        while this.band_bytes() > MAX_BAND_BYTES || this.slab_bytes() > MAX_SLAB_BYTES {
            this.halve_area()?;
        }
        Some(this)
    }

    fn fit_caches(&mut self) {
        /// The rows of a band for each that it shares with the next.
        const ROWS_PER_OVERLAP: usize = 4;
        let (Layer { x, sink, slides: [down, across], .. }, groups) = (self.layer, self.groups);
        let cached = CACHED_BYTES / WORD / self.segment;
        let most = (cached / 2).clamp(STRIP, MAX_CHANNELS).min(cached);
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
        const BAND_WORD: f32 = 0.5;
        let (Layer { x, slides: [down, across], .. }, groups) = (self.layer, self.groups);
        if self.axes.iter().any(|axis| axis.is_padded) {
            let count = |count: usize| count as isize as f32;
            let calls = count(groups.count * groups.filters) / count(self.filters * self.block_groups);
            let input_words = count(x.sizes.area()) * count(x.sizes.channels * x.data.size() / WORD);
            let (spare_pixels, least_pixels) = if groups.filters <= PANEL { (5.0, 10.0) } else { (1.2, 4.5) };
            let costs = Costs {
                tap: count(groups.count * groups.filters.div_ceil(PANEL) * self.words) / count(down.taps * across.taps),
                spare_pixels,
                least_pixels,
                class: CLASS * calls * count(self.words) / count(self.segment),
                band: if self.pads { 0.0 } else { BAND_WORD * input_words },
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

    /// Makes a block's area smaller, unless it is one pixel. Square ones share the least input with their neighbours.
    fn halve_area(&mut self) -> Option<()> {
        let [rows, cols] = &mut self.pixels;
        let longer = if 4 * *rows > *cols && *rows > 1 { rows } else { cols };
        (*longer > 1).then(|| *longer = longer.div_ceil(2))
    }

    /// The room for a block's sums.
    fn slab_bytes(&self) -> usize {
        let sums = self.pixels[0] * self.pixels[1] * self.filters * self.block_groups;
        if self.layer.sink.holds_sums() { 0 } else { sums * WORD }
    }

    /// The room for a block's input, padded or turned. A last word may overhang it.
    fn band_bytes(&self) -> usize {
        let pixel = self.block_groups * self.groups.spacing.channels * self.layer.x.data.size();
        let [rows, cols] = [0, 1].map(|axis| self.axes[axis].extent(self.pixels[axis]));
        let cols = cols.max(self.whole_row().unwrap_or(0));
        if self.pads || self.turns { pixel.saturating_mul(rows).saturating_mul(cols).saturating_add(WORD) } else { 0 }
    }

    fn whole_row(&self) -> Option<usize> {
        Some(self.layer.slides[1].input).filter(|&width| self.turns && width < LONG_ROW)
    }

    fn blocks(&self) -> Blocks<5> {
        let sizes = self.layer.sink.y.sizes;
        Blocks([
            (self.groups.filters, self.filters),
            (self.groups.count, self.block_groups),
            (sizes.pixels[1], self.pixels[1]),
            (sizes.pixels[0], self.pixels[0]),
            (sizes.images, 1),
        ])
    }

    /// # Safety
    /// The layer must fit the filters, and any integers must be theirs and have been checked against it.
    pub unsafe fn run(&mut self, executor: Option<&dyn Executor>, seats: &mut Seats) -> Result<()> {
        let (sizes, groups) = (self.layer.sink.y.sizes, self.groups);
        let work = [sizes.images, sizes.area(), groups.count, groups.filters.next_multiple_of(PANEL), self.words];
        let crew = Crew::new(executor, &work, WORK_PER_THREAD);
        while crew.wants_more(&self.blocks()) {
            // Threads that share pixels each read only their own weights.
            let has_many_pixels = self.pixels[0] * self.pixels[1] > PIXELS.start.max(self.filters * self.block_groups);
            match (self.block_groups, self.filters) {
                _ if has_many_pixels => drop(self.halve_area()),
                (groups @ 2.., _) => self.block_groups = groups.div_ceil(2),
                (_, filters) if filters > STRIP => self.filters = filters.div_ceil(2).next_multiple_of(STRIP),
                _ => break,
            }
        }
        let [sums, band] = [self.slab_bytes(), self.band_bytes()].map(|bytes| bytes.next_multiple_of(CACHE_LINE));
        crew.run(seats, self.blocks(), sums + 2 * band, |block, scratch, held| {
            // SAFETY: each block is one thread's alone, as is the scratch, which has room for any.
            unsafe { self.run_block(block, [scratch, scratch.add(sums), scratch.add(sums + band)], held) }
        })
    }

    unsafe fn run_block(
        &self,
        [filters, groups, cols, rows, images]: [Range<usize>; 5],
        [slab, bands @ ..]: [*mut u8; 3],
        held: &mut Held,
    ) {
        let (Layer { sink, .. }, image, area) = (self.layer, images.start, [rows, cols]);
        let (each, inputs, weights) = (self.groups.filters, self.groups.spacing.channels, self.groups.weights());
        let channels = groups.start * each + filters.start..(groups.end - 1) * each + filters.end;
        let y = sink.place_for_sums(image, &channels, &area, slab);
        let is_new = held.replace(image * self.groups.count + groups.start, &area);
        let x = self.layer.x.from(image, groups.start * inputs);
        // SAFETY: the block lies within the output, and scratch has room for its bands and its sums.
        unsafe {
            let (x, corner) = self.input(x, groups.len() * inputs, &area, bands, is_new);
            let mut job = Convolve {
                pixels: 0,
                width: 0,
                input: x.steps(self.layer.slides.map(|slide| slide.stride)),
                output: y.pixel_strides,
                runs: &[],
                step: if x.data.is_byte() { WORD as isize } else { x.channel_stride },
                filters: filters.len(),
                panels: Strides { row: weights.strides().offset(PANEL, 0), col: CACHE_LINE as isize },
                groups: groups.len(),
                group_stride: x.channel_stride.wrapping_mul(inputs as isize),
                accumulate: false,
                bias: if self.segment < self.words { Bias::default() } else { sink.lead.for_kernels(channels.start) },
                upcoming: Upcoming::default(),
            };
            let (panels, mut start) = (self.groups.origin(groups.start, filters.start), 0);
            let pixels = area[0].len() * area[1].len();
            while start < self.words {
                let end = self.words.min(start + self.segment);
                if weights.bytes() > 2 * CACHED_BYTES && pixels >= PREVIEWING_PIXELS {
                    let next = match end < self.words {
                        true => panels.wrapping_add(end * CACHE_LINE),
                        false => self.groups.origin(groups.start, filters.end.next_multiple_of(PANEL)),
                    };
                    let share = (self.segment * CACHE_LINE).div_ceil(pixels);
                    job.upcoming = Upcoming { address: next.addr(), panel_stride: job.panels.row, share };
                }
                self.add_segment(&mut job, (panels, start..end), (&x, corner), &y, &area);
                (start, job.accumulate) = (end, true);
            }
            let input = sink.finisher.input.unwrap_or(Quantization::NONE);
            let integers = self.terms.map(|terms| terms.integers(input, Form::U8Quads.shift(x.data)));
            let is_ended = !job.bias.values.is_null();
            sink.finish(&Block { is_ended, ..Block::ended(image, channels, &y, &area, integers) }, &area);
        }
    }

    /// Sums some words of each window. The first pixel of `x` lies at `corner` in the image.
    unsafe fn add_segment(
        &self,
        job: &mut Convolve,
        (panels, words): (*const u8, Range<usize>),
        (x, corner): (&Images, [isize; 2]),
        y: &Images,
        area: &Area,
    ) {
        let [mut down, across] = self.axes;
        if words.len() < self.words {
            let row_words = self.groups.spacing.row;
            down = down.narrowed(words.start / row_words..words.end.div_ceil(row_words));
        }
        let mut runs = [const { MaybeUninit::uninit() }; MAX_RUNS];
        for [rows, tap_rows] in down.classes(area[0].clone()) {
            for [cols, tap_cols] in across.classes(area[1].clone()) {
                let first = [down.slide.start(rows.start) - corner[0], across.slide.start(cols.start) - corner[1]];
                let window = x.at(0, 0, first.map(|place| place as usize));
                let runs = self.runs(x, [(&down, tap_rows.clone()), (&across, tap_cols)], &words, &mut runs);
                (job.pixels, job.width, job.runs) = (rows.len() * cols.len(), cols.len(), runs);
                if !runs.is_empty() || !job.accumulate {
                    // SAFETY: a class reads only taps that lie within the image, or within the padded band.
                    unsafe { (self.entry)(job, window, panels, y.at(0, 0, [rows.start, cols.start])) };
                    job.upcoming = job.upcoming.from(0, job.pixels);
                }
            }
        }
    }

    /// What an area reads of some channels, and where the first pixel of that lies in the image. The bands must hold it
    /// already, unless it `is_new`.
    unsafe fn input(
        &self,
        mut x: Images,
        channels: usize,
        area: &Area,
        [turned, padded]: [*mut u8; 2],
        is_new: bool,
    ) -> (Images, [isize; 2]) {
        if !self.turns && !self.pads {
            return (x, [0; 2]);
        }
        let reach = [0, 1].map(|axis| self.axes[axis].slide.reach(&area[axis]));
        if self.turns {
            let rows = [reach[0].clone(), self.whole_row().map_or(reach[1].clone(), |width| 0..width)];
            let band = x.slab(turned, x.data, &rows, channels);
            if is_new {
                // SAFETY: the rows lie within the image, and the band was made for them.
                unsafe { x.copy_to(self.layer.sink.finisher.engine, &band, &rows) };
            }
            x = band;
        }
        if !self.pads {
            return (x, [0; 2]);
        }
        let corner = [0, 1].map(|axis| self.axes[axis].slide.start(area[axis].start));
        let extent = [0, 1].map(|axis| self.axes[axis].extent(area[axis].len()));
        let band = x.slab(padded, x.data, &extent.map(|length| 0..length), channels);
        if is_new {
            // SAFETY: the reach lies within the image and the extent, and the band has room for one more word.
            unsafe { self.pad(&x, &reach, &band, corner, extent) };
        }
        (band, corner)
    }

    /// Fills a band with an image's `reach`, and with padding around it. Its bytes become `u8`s.
    unsafe fn pad(&self, x: &Images, reach: &Area, band: &Images, corner: [isize; 2], extent: [usize; 2]) {
        let (memory, pixel) = (band.at(0, 0, [0, 0]), band.pixel_strides.col as usize);
        let (bytes, pixels @ [rows, cols]) = (extent[0] * extent[1] * pixel, reach.each_ref().map(Range::len));
        let kept = if pixels == extent { bytes } else { 0 };
        // SAFETY: the caller's promises are the same.
        unsafe {
            memory.add(kept).write_bytes(self.layer.zero_point as u8, bytes - kept + WORD);
            if rows > 0 && cols > 0 {
                let first = reach.each_ref().map(|inputs| inputs.start);
                let to = band.at(0, 0, [0, 1].map(|axis| (first[axis] as isize - corner[axis]) as usize));
                let (runs, length) =
                    if x.pixel_strides.col == pixel as isize { (1, cols * pixel) } else { (cols, pixel) };
                Grid::new([rows, runs], (x.at(0, 0, first), x.pixel_strides), (to, band.pixel_strides))
                    .copy_bytes(length);
            }
            if x.data == DataType::I8 {
                core::slice::from_raw_parts_mut(memory, bytes).iter_mut().for_each(|byte| *byte ^= 0x80);
            }
        }
    }

    /// The runs of some taps along both axes, as far as they lie within a segment.
    fn runs<'r>(
        &self,
        x: &Images,
        [(down, rows), (across, cols)]: [(&Axis, Range<usize>); 2],
        segment: &Range<usize>,
        runs: &'r mut [MaybeUninit<Run>; MAX_RUNS],
    ) -> &'r [Run] {
        let (spacing, size) = (self.groups.spacing, x.data.size());
        let steps = x.steps([down.slide.dilation, across.slide.dilation]);
        let joined = if spacing.joins_taps(x, across.slide.dilation) { cols.len() } else { 1 };
        let length = (joined * spacing.channels * size).div_ceil(WORD);
        let step = if x.data.is_byte() { WORD as isize } else { x.channel_stride };
        // Bytes come in blocks, each after a header.
        let header = usize::from(self.groups.weights().block().header) * PANEL;
        let mut count = 0;
        for row in rows {
            let mut col = cols.start;
            while col < cols.end {
                let first = spacing.start([down.first_tap + row, across.first_tap + col]) * size / WORD;
                let (mut word, end) = (first.max(segment.start), segment.end.min(first + length));
                while word < end {
                    let block = word / BLOCK_WORDS;
                    let words = if header > 0 { end.min((block + 1) * BLOCK_WORDS) } else { end } - word;
                    let input = steps.offset(row, col).wrapping_add(step.wrapping_mul((word - first) as isize));
                    runs[count].write(Run {
                        input,
                        weights: ((block + 1) * header + word * CACHE_LINE) as isize,
                        words,
                    });
                    (count, word) = (count + 1, word + words);
                }
                col += joined;
            }
        }
        // SAFETY: that many have been written.
        unsafe { runs[..count].assume_init_ref() }
    }
}
