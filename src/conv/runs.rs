//! Convolution by a routine that sums whole windows in registers, on CPUs that have one.
//!
//! It reads each window where it lies, as a few runs of taps. Pixels whose windows lose the same taps to the padding
//! are a class, with runs of its own. Where classes would be too small, a band of the input is padded instead.

use core::mem::MaybeUninit;
use core::ops::Range;

use super::copies::Grid;
use super::filters::Terms;
use super::groups::{Groups, PANEL};
use super::image::Images;
use super::sink::Block;
use super::slide::{Area, Slide};
use super::tasks::{Blocks, Crew, Held, even};
use super::{Layer, direct};
use crate::buffer::CACHE_LINE;
use crate::driver::Seats;
use crate::inventory::{Bias, Convolve, Entry, Form, Operation, Order, PACKED_SEGMENT, Run, Upcoming};
use crate::product::Integers;
use crate::{DataType, Engine, Executor, Quantization, Result};

const WORD: usize = size_of::<f32>();
/// The filters of the widest tile.
const STRIP: usize = 4 * PANEL;
/// Integers are summed in one go, and a strip of deeper filters would not stay in the L2 cache.
const MAX_QUADS: usize = 3 << 10;
const BLOCK_WORDS: usize = PACKED_SEGMENT / WORD;
/// More weights than this come from far away, and are asked for ahead.
const CACHED_BYTES: usize = 512 << 10;
/// Each has a run at most, and each further block of 8-bit weights another.
const MAX_TAPS: usize = 121;
const MAX_RUNS: usize = MAX_TAPS + MAX_QUADS / BLOCK_WORDS;
/// A block's weights, unless one strip has more, and its sums: each stay in the nearest cache.
const NEAR_BYTES: usize = 32 << 10;
/// The pixels of a block.
const PIXELS: Range<usize> = 48..2048;
const MAX_BAND_BYTES: usize = 512 << 10;
/// The products of words that take a few microseconds.
const WORK_PER_THREAD: usize = 1 << 17;

/// How windows move along one axis, without the taps that never leave the padding.
#[derive(Clone, Copy)]
struct Axis {
    slide: Slide,
    /// The first of the filters' taps that the slide has.
    first_tap: usize,
    /// Whether its outputs are cut into classes.
    is_cut: bool,
}

impl Axis {
    fn new(slide: Slide, skips: bool) -> Self {
        let whole = Self { slide, first_tap: 0, is_cut: false };
        let taps = slide.taps_of(slide.output - 1).start..slide.taps_of(0).end;
        if skips && !taps.is_empty() { whole.narrowed(taps) } else { whole }
    }

    /// The same without any but these of the filters' taps.
    fn narrowed(mut self, taps: Range<usize>) -> Self {
        let skipped = taps.start.saturating_sub(self.first_tap);
        self.slide.taps = self.slide.taps.min(taps.end.saturating_sub(self.first_tap)).saturating_sub(skipped);
        self.slide.before -= (skipped * self.slide.dilation) as isize;
        Self { first_tap: self.first_tap + skipped, ..self }
    }

    /// Whether windows read the padding.
    fn is_padded(&self) -> bool {
        !self.is_cut && !self.slide.has_whole_windows()
    }

    /// The inputs that this many outputs cover, padding included.
    fn extent(&self, outputs: usize) -> usize {
        (outputs - 1) * self.slide.stride + self.slide.extent()
    }

    /// The first class of some outputs: where it ends, and its taps.
    fn class(&self, outputs: Range<usize>) -> (usize, Range<usize>) {
        if !self.is_cut {
            return (outputs.end, 0..self.slide.taps);
        }
        let taps = self.slide.taps_of(outputs.start);
        let gains = taps.start.checked_sub(1).map(|tap| self.slide.outputs_of(tap).start);
        let loses = taps.end.checked_sub(1).map(|tap| self.slide.outputs_of(tap).end);
        (outputs.end.min(gains.unwrap_or(usize::MAX)).min(loses.unwrap_or(usize::MAX)), taps)
    }

    fn classes(&self, mut outputs: Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> {
        core::iter::from_fn(move || {
            let (end, taps) = (!outputs.is_empty()).then(|| self.class(outputs.clone()))?;
            Some([core::mem::replace(&mut outputs.start, end)..end, taps])
        })
    }

    /// For all outputs in blocks of this many: the classes, the taps of those, and the taps of all outputs.
    fn census(&self, block: usize) -> [f32; 3] {
        let seams = (self.slide.output - 1) / block;
        let counts =
            self.classes(0..self.slide.output).fold([seams, seams * self.slide.taps, 0], |sum, [outputs, taps]| {
                [sum[0] + 1, sum[1] + taps.len(), sum[2] + outputs.len() * taps.len()]
            });
        counts.map(|count| count as f32)
    }
}

/// The bytes that weights had better be [spaced](super::groups::Spacing) by, if they have no zero points.
pub(super) fn word_of_bytes() -> Result<usize> {
    Ok(Engine::native()?.optional_routine::<Convolve>(Operation::Convolve, DataType::U8).map_or(1, |_| WORD))
}

pub(super) struct Route<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    integers: Option<Integers<'a>>,
    entry: Entry<Convolve>,
    axes: [Axis; 2],
    /// Of a filter, and of each part that is summed from zero: those of the other routes.
    words: usize,
    segment: usize,
    /// The extent of a block.
    filters: usize,
    block_groups: usize,
    pixels: [usize; 2],
    /// Whether the routine can read the image's words as they are.
    is_formed: bool,
    pads: bool,
}

// SAFETY: there are no token sums.
unsafe impl Sync for Route<'_> {}

impl<'a> Route<'a> {
    /// The route, if it can serve the layer.
    pub fn new(layer: &'a Layer<'a>, groups: &'a Groups, terms: Option<&'a Terms>) -> Option<Self> {
        let (x, spacing, [down, across]) = (&layer.x, groups.spacing, layer.slides);
        let data = if x.data.is_byte() { DataType::U8 } else { DataType::F32 };
        let entry = layer.sink.finisher.engine.optional_routine(Operation::Convolve, data)?;
        let words = (groups.weights().depth() * data.size()).div_ceil(WORD);
        let is_in_words = spacing.word * data.size() == WORD && groups.weights().layout().order != Order::Rows;
        if !is_in_words || down.taps * across.taps > MAX_TAPS {
            return None;
        }
        let is_whole = |depth: usize| (depth * data.size()).is_multiple_of(WORD);
        let shift = Form::U8Quads.shift(x.data);
        let integers =
            terms.map(|terms| terms.integers(layer.sink.finisher.input.unwrap_or(Quantization::NONE), shift));
        let skips = layer.zero_point + shift == 0;
        let skips = [skips, skips && is_whole(spacing.tap)];
        let axes = [Axis::new(down, skips[0]), Axis::new(across, skips[1])];

        let segment = match data {
            DataType::F32 if direct::sums_by_rows(layer, words, spacing.row) => spacing.row,
            DataType::F32 => words.min(PACKED_SEGMENT),
            _ if words > MAX_QUADS => return None,
            _ => words,
        };

        let near = NEAR_BYTES / (words * WORD);
        let filters = even(groups.filters, near.max(STRIP) / STRIP * STRIP).next_multiple_of(STRIP).min(groups.filters);
        let block_groups = if groups.filters > STRIP {
            1
        } else {
            even(
                groups.count,
                (4 * STRIP / filters).min(CACHED_BYTES / 2 / CACHE_LINE / words / filters.div_ceil(PANEL)),
            )
        };
        let pixels =
            (NEAR_BYTES / WORD / (filters * block_groups)).max((4 * words).min(448)).clamp(PIXELS.start, PIXELS.end);
        let cols = even(across.output, pixels);
        let pixels = [even(down.output, pixels / cols), cols];
        let is_formed = data == DataType::F32 || x.data == data && is_whole(spacing.channels);
        let mut this = Self {
            layer,
            groups,
            integers,
            entry,
            axes,
            words,
            segment,
            filters,
            block_groups,
            pixels,
            is_formed,
            pads: false,
        };
        this.cut(skips);
        this.pads = !is_formed || this.axes.iter().any(Axis::is_padded);
        while this.band_bytes() > MAX_BAND_BYTES {
            this.halve()?;
        }
        Some(this)
    }

    /// Cuts the axes along which skipping the padding saves more than its classes cost.
    fn cut(&mut self, skips: [bool; 2]) {
        /// In products of vectors: a class, a word of a band, and the layer that is too small for the question.
        const CLASS: f32 = 200.0;
        const BAND_WORD: f32 = 0.4;
        const TINY: f32 = 4000.0;
        let (x, [down, across]) = (&self.layer.x, self.layer.slides);
        let vectors = self.groups.count * self.groups.filters.div_ceil(PANEL);
        let window = vectors as f32 * self.words as f32;
        let may_cut = [0, 1].map(|axis| skips[axis] && self.axes[axis].is_padded());
        if may_cut == [false; 2] || window * (self.layer.sink.y.sizes.area() as f32) < TINY {
            return;
        }
        let tap = window / (down.taps * across.taps) as f32;
        // The pixels that a class's last tile sums in vain.
        let spare = if self.groups.filters <= PANEL { 5.0 } else { 1.5 };
        let blocks = (self.layer.sink.y.sizes.channels / (self.filters * self.block_groups)) as f32;
        let band = BAND_WORD * x.sizes.area() as f32 * (x.sizes.channels * x.data.size() / WORD) as f32;
        let [downs, acrosses] = [0, 1].map(|axis| {
            [false, may_cut[axis]].map(|is_cut| {
                let cut = Axis { is_cut, ..self.axes[axis] };
                (cut, cut.census(self.pixels[axis]), cut.is_padded())
            })
        });
        let mut least = f32::INFINITY;
        for (down, rows, pads_rows) in downs {
            for (across, cols, pads_cols) in acrosses {
                let [classes, class_taps, taps] = [0, 1, 2].map(|count| rows[count] * cols[count]);
                let copy = if pads_rows || pads_cols || !self.is_formed { band } else { 0.0 };
                let cost = (taps + spare * class_taps) * tap + classes * blocks * CLASS + copy;
                if cost < least {
                    (least, self.axes) = (cost, [down, across]);
                }
            }
        }
    }

    /// Makes a block's area smaller, unless it is one pixel. Square ones share the least input with their neighbours.
    fn halve(&mut self) -> Option<()> {
        let [rows, cols] = &mut self.pixels;
        let longer = if 4 * *rows > *cols && *rows > 1 { rows } else { cols };
        (*longer > 1).then(|| *longer = longer.div_ceil(2))
    }

    fn turns(&self) -> bool {
        !self.layer.x.has_contiguous_channels() && (self.layer.x.data.is_byte() || self.pads)
    }

    /// The room for a block's input, padded or turned. A last word may overhang it.
    fn band_bytes(&self) -> usize {
        let pixel = self.block_groups * self.groups.spacing.channels * self.layer.x.data.size();
        let bytes = (0..2).fold(pixel, |bytes, axis| bytes.saturating_mul(self.axes[axis].extent(self.pixels[axis])));
        if self.pads || self.turns() { bytes.saturating_add(WORD) } else { 0 }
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
    pub unsafe fn run(mut self, executor: Option<&dyn Executor>, seats: &mut Seats) -> Result<()> {
        let (sizes, groups) = (self.layer.sink.y.sizes, self.groups);
        let work = [sizes.images, sizes.area(), groups.count, groups.filters.next_multiple_of(PANEL), self.words];
        let crew = Crew::new(executor, &work, WORK_PER_THREAD);
        while crew.wants_more(&self.blocks()) && self.pixels[0] * self.pixels[1] > PIXELS.start {
            self.halve();
        }
        let sums = self.pixels[0] * self.pixels[1] * self.filters * self.block_groups * WORD;
        let [sums, band] = [sums, self.band_bytes()].map(|bytes| bytes.next_multiple_of(CACHE_LINE));
        crew.run(seats, self.blocks(), sums + 2 * band, |block, scratch, held| {
            // SAFETY: each block is one thread's alone, as is the scratch, which has room for any.
            unsafe { self.run_block(block, [scratch, scratch.add(sums), scratch.add(sums + band)], held) }
        })
    }

    unsafe fn run_block(
        &self,
        [filters, groups, cols, rows, images]: [Range<usize>; 5],
        [slab, turned, padded]: [*mut u8; 3],
        held: &mut Held,
    ) {
        let (Layer { sink, .. }, image, area) = (self.layer, images.start, [rows, cols]);
        let (each, inputs, weights) = (self.groups.filters, self.groups.spacing.channels, self.groups.weights());
        let channels = groups.start * each + filters.start..(groups.end - 1) * each + filters.end;
        let y = sink.place_for_sums(image, &channels, &area, slab);
        let layer = Layer { slides: self.axes.map(|axis| axis.slide), ..*self.layer };
        let is_new = held.replace(image * self.groups.count + groups.start, &area);
        let (all_inputs, turned) = (groups.start * inputs..groups.end * inputs, self.turns().then_some(turned));
        // SAFETY: the block lies within the output, and scratch has room for its bands and its sums.
        unsafe {
            let mut x = layer.input_of(image, all_inputs.clone(), &area, turned, is_new);
            let mut corner = [0; 2];
            if self.pads {
                corner = [0, 1].map(|axis| self.axes[axis].slide.start(area[axis].start));
                let whole = [0, 1].map(|axis| 0..self.axes[axis].extent(area[axis].len()));
                let band = x.slab(padded, x.data, &whole, all_inputs.len());
                if is_new {
                    self.pad(&x, &area, &band, corner);
                }
                x = band;
            }
            let mut job = Convolve {
                pixels: [0; 2],
                input: x.steps(self.layer.slides.map(|slide| slide.stride)),
                output: y.pixel_strides,
                runs: &[],
                step: if x.data.is_byte() { WORD as isize } else { x.channel_stride },
                filters: filters.len(),
                panel_stride: weights.strides().offset(PANEL, 0),
                groups: groups.len(),
                group_stride: x.channel_stride.wrapping_mul(inputs as isize),
                accumulate: false,
                bias: if self.segment < self.words { Bias::default() } else { sink.lead.for_kernels(channels.start) },
                upcoming: Upcoming::default(),
            };
            let (panels, mut start) = (self.groups.origin(groups.start, filters.start), 0);
            while start < self.words {
                let end = self.words.min(start + self.segment);
                if weights.bytes() > CACHED_BYTES && filters.len() <= STRIP {
                    let next = match end < self.words {
                        true => panels.wrapping_add(end * CACHE_LINE),
                        false => self.groups.origin(groups.start, filters.end.next_multiple_of(PANEL)),
                    };
                    let share = (self.segment * CACHE_LINE).div_ceil(area[0].len() * area[1].len());
                    job.upcoming = Upcoming { address: next.addr(), panel_stride: job.panel_stride, share };
                }
                self.add_segment(&mut job, (panels, start..end), (&x, corner), &y, &area);
                (start, job.accumulate) = (end, true);
            }
            let is_ended = !job.bias.values.is_null();
            sink.finish(&Block { is_ended, ..Block::ended(image, channels, &y, &area, self.integers) }, &area);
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
                (job.pixels, job.runs) = ([rows.len(), cols.len()], runs);
                if !runs.is_empty() || !job.accumulate {
                    // SAFETY: a class reads only taps that lie within the image, or within the padded band.
                    unsafe { (self.entry)(job, window, panels, y.at(0, 0, [rows.start, cols.start])) };
                    job.upcoming = job.upcoming.from(0, rows.len() * cols.len());
                }
            }
        }
    }

    /// Fills a band, whose first pixel lies at `corner` in the image, with all that an area reads.
    unsafe fn pad(&self, x: &Images, area: &Area, band: &Images, corner: [isize; 2]) {
        let reach = [0, 1].map(|axis| self.axes[axis].slide.reach(&area[axis]));
        let extent = [0, 1].map(|axis| self.axes[axis].extent(area[axis].len()));
        let (memory, pixel) = (band.at(0, 0, [0, 0]), band.pixel_strides.col);
        let (bytes, pixels) = (extent[0] * extent[1] * pixel as usize, reach.each_ref().map(Range::len));
        // SAFETY: the reach lies within both, and the band has room for one more word.
        unsafe {
            let kept = if pixels == extent { bytes } else { 0 };
            memory.add(kept).write_bytes(self.layer.zero_point as u8, bytes - kept + WORD);
            if !pixels.contains(&0) {
                let first = reach.each_ref().map(|inputs| inputs.start);
                let to = band.at(0, 0, [0, 1].map(|axis| (first[axis] as isize - corner[axis]) as usize));
                let joined = if x.pixel_strides.col == pixel { pixels[1] } else { 1 };
                Grid::new(
                    [pixels[0], pixels[1] / joined],
                    (x.at(0, 0, first), x.pixel_strides),
                    (to, band.pixel_strides),
                )
                .copy_bytes(joined * pixel as usize);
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
