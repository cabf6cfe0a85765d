//! Direct convolution by a routine that sums whole windows in registers, on CPUs that have one. It needs no im2col.
//!
//! It reads each window where it lies, as a few runs of taps. Pixels whose windows lose the same taps to the padding
//! are a class, with runs of its own. Where classes would be too small, a band of the input is padded instead.

mod band;
mod classes;
mod plan;

use core::mem::MaybeUninit;
use core::ops::Range;

use self::classes::Axis;
use super::Layer;
use super::filters::Terms;
use super::groups::{Groups, PANEL};
use super::image::Images;
use super::sink::Block;
use super::slide::Area;
use super::tasks::Held;
use crate::driver::WorkerStates;
use crate::inventory::{Bias, Convolve, Entry, Form, Operation, PACKED_SEGMENT, Run, Strides, Upcoming};
use crate::types::CACHE_LINE;
use crate::{DataType, Engine, Executor, Quantization, Result};

const WORD: usize = size_of::<f32>();
/// The words in a block of 8-bit weights.
const BLOCK_WORDS: usize = PACKED_SEGMENT / WORD;
/// Integers are summed in one go, and a panel of deeper filters would crowd the L2 cache.
const MAX_QUADS: usize = 1 << 13;
/// Each has a run at most, and each further block of 8-bit weights another.
pub(super) const MAX_TAPS: usize = 121;
const MAX_RUNS: usize = MAX_TAPS + MAX_QUADS / BLOCK_WORDS;
/// The bytes of weights that stay in the L2 cache beside the images. Weights of over twice this size are prefetched.
const CACHED_BYTES: usize = 512 << 10;
/// A block with fewer pixels leaves no time to prefetch the next weights.
const PREFETCHING_PIXELS: usize = 16;
/// The products of words that take a few microseconds.
pub(super) const WORK_PER_THREAD: usize = 1 << 17;

/// The routine for images of this type, if the CPU has one.
pub(super) fn routine(engine: &Engine, data: DataType) -> Option<Entry<Convolve>> {
    engine.optional_routine(Operation::Convolve, if data.is_byte() { DataType::U8 } else { DataType::F32 })
}

pub(super) struct RunsAlgorithm<'a> {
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
    /// Whether a block's input is transposed to NHWC, and whether it is then copied to a padded band.
    transposes: bool,
    pads: bool,
}

impl RunsAlgorithm<'_> {
    /// # Safety
    /// The layer must fit the filters, and any integers must be theirs and have been checked against it.
    pub unsafe fn run(&mut self, executor: Option<&dyn Executor>, workers: &mut WorkerStates) -> Result<()> {
        let scheduler = self.share(executor);
        let [sums, band] = [self.slab_bytes(), self.band_bytes()].map(|bytes| bytes.next_multiple_of(CACHE_LINE));
        scheduler.run(workers, self.blocks(), sums + 2 * band, |block, scratch, held| {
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
                step: word_step(&x),
                filters: filters.len(),
                panels: Strides { row: weights.strides().offset(PANEL, 0), col: CACHE_LINE as isize },
                groups: groups.len(),
                group_stride: x.channel_stride.wrapping_mul(inputs as isize),
                accumulate: false,
                bias: if self.segment < self.words {
                    Bias::default()
                } else {
                    sink.bias_clamp.for_kernels(channels.start)
                },
                prefetch: Upcoming::default(),
            };
            let (panels, mut start) = (self.groups.origin(groups.start, filters.start), 0);
            let pixels = area[0].len() * area[1].len();
            while start < self.words {
                let end = self.words.min(start + self.segment);
                if weights.bytes() > 2 * CACHED_BYTES && pixels >= PREFETCHING_PIXELS {
                    let next = match end < self.words {
                        true => panels.wrapping_add(end * CACHE_LINE),
                        false => self.groups.origin(groups.start, filters.end.next_multiple_of(PANEL)),
                    };
                    let share = (self.segment * CACHE_LINE).div_ceil(pixels);
                    job.prefetch = Upcoming { address: next.addr(), panel_stride: job.panels.row, share };
                }
                self.add_segment(&mut job, (panels, start..end), (&x, corner), &y, &area);
                (start, job.accumulate) = (end, true);
            }
            let input = sink.finisher.input.unwrap_or(Quantization::NONE);
            let integers = self.terms.map(|terms| terms.integers(input, Form::U8Quads.shift(x.data)));
            let post_ops_done = !job.bias.values.is_null();
            sink.finish(&Block { post_ops_done, ..Block::after_post_ops(image, channels, &y, &area, integers) }, &area);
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
                    job.prefetch = job.prefetch.from(0, job.pixels);
                }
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
                    let input = steps.offset(row, col).wrapping_add(word_step(x).wrapping_mul((word - first) as isize));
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

/// From one word of a run to the next. Bytes must be contiguous.
fn word_step(x: &Images) -> isize {
    if x.data.is_byte() { WORD as isize } else { x.channel_stride }
}
