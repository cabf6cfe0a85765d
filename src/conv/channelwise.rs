//! Depthwise convolution and pooling: windows over each channel on its own, a block at a time.
//!
//! The routines want NHWC images, and most of them `f32`s. Any other image is copied, a block at a time, to a slab in
//! scratch that has that layout and type.

use core::ops::Range;
use core::ptr;

use super::image::Images;
use super::pieces::Pieces;
use super::sink::Block;
use super::slide::{Area, Slide};
use super::tasks::{Blocks, Scheduler, even};
use super::{Layer, planes, sweeps};
use crate::driver::WorkerStates;
use crate::inventory::{Operation, Pass, PostOps, Strides, Sweep};
use crate::isa::Feature;
use crate::product::Integers;
use crate::types::CACHE_LINE;
use crate::{DataType, Error, Executor, Result};

const FLOAT: usize = size_of::<f32>();
/// The channels of the widest vector.
pub(super) const LINE: usize = CACHE_LINE / FLOAT;
/// The extent of a block that is read where it lies.
const STRIP_CHANNELS: usize = 256;
const STRIP_ROWS: usize = 32;
const COLS: usize = 128;
/// A larger image comes from far away, and prefetchers follow only a few of its rows at once.
const LARGE_IMAGE_BYTES: usize = 2 << 20;
const STREAMED_ROWS: usize = 4;
/// The slab and the sums of a block of bytes, which stay in the L2 cache.
const WIDENED_BYTES: usize = 128 << 10;
/// The size of each slab of a block that is transposed from NCHW. It stays in the L1 cache, unless it would then have
/// so few rows that most of them overlap the next block's.
const TRANSPOSED_BYTES: usize = 16 << 10;
const TRANSPOSED_ROWS: usize = 8;
/// With few registers, a byte that more windows read is better widened once, in a slab.
const MOST_READS: usize = 9;
const MAX_SLAB_BYTES: usize = 5 << 20;
const MAX_SUM_BYTES: usize = 1 << 19;
/// The taps that take a few microseconds.
const TAPS_PER_THREAD: usize = 1 << 18;
/// Fetching the new inputs of a window and storing its output take about as long as this many taps.
const OUTPUT_TAPS: usize = 9;

/// What is made of each window.
#[derive(Clone, Copy)]
pub(super) enum Fold<'a> {
    /// Each tap has a row of weights, `stride` bytes after the last, with one for each channel of the output.
    Weighted {
        weights: *const u8,
        stride: usize,
        integers: Option<Integers<'a>>,
    },
    Maximum,
    /// The divisor counts the taps that lie within the input of these slides.
    Average {
        counted: [Slide; 2],
        is_wide: bool,
        /// The window as the caller gave it. The slides may have laid its rows end to end.
        taps: [usize; 2],
    },
}

impl Fold<'_> {
    /// For windows with no taps.
    pub const ZEROS: Self = Self::Weighted { weights: ptr::null(), stride: 0, integers: None };

    /// How a layer's windows are cut, if they are too large to be summed whole.
    pub fn pieces(&self, layer: &Layer<'_>) -> Option<Pieces> {
        let slid = layer.slides.map(|slide| slide.taps);
        match *self {
            Self::Weighted { .. } => Pieces::new(slid, false),
            Self::Maximum => None,
            Self::Average { taps, is_wide, .. } => {
                Pieces::new(taps, is_wide).map(|pieces| if taps == slid { pieces } else { pieces.flattened() })
            }
        }
    }
}

/// The extent of a task.
#[derive(Clone, Copy)]
struct Extent {
    pixels: [usize; 2],
    channels: usize,
}

struct Channelwise<'a> {
    layer: &'a Layer<'a>,
    fold: &'a Fold<'a>,
    /// The output channels for each input channel.
    multiplier: usize,
    /// Whether the routine on bytes is the faster.
    takes_bytes: bool,
    /// Whether it is a pooling whose rows are run [flat](sweeps::as_flat_rows).
    is_flat: bool,
    pieces: Option<Pieces>,
    extent: Extent,
}

// SAFETY: the weights are only read, and there are no token sums.
unsafe impl Sync for Channelwise<'_> {}

/// # Safety
/// The output's channels must be a multiple of the input's, unless the windows have no taps. The weights must be valid
/// for the layer, and any integers must have been checked against it.
pub(super) unsafe fn run(
    layer: &Layer<'_>,
    fold: Fold<'_>,
    executor: Option<&dyn Executor>,
    workers: &mut WorkerStates,
) -> Result<()> {
    let (sizes, taps) = (layer.sink.y.sizes, layer.slides.map(|slide| slide.taps.min(slide.input)));
    let work = taps[0].saturating_mul(taps[1]).saturating_add(OUTPUT_TAPS);
    let scheduler_for =
        |channels| Scheduler::new(executor, &[sizes.images, channels, sizes.area(), work], TAPS_PER_THREAD);
    if let Some(algorithm) = planes::PlanesAlgorithm::new(layer, &fold) {
        // SAFETY: the caller's promises are the same.
        return unsafe { algorithm.run(scheduler_for(sizes.channels), workers) };
    }

    let multiplier = if sizes.channels > layer.x.sizes.channels { sizes.channels / layer.x.sizes.channels } else { 1 };
    let reads = || taps[0].saturating_mul(taps[1]) / layer.slides[0].stride / layer.slides[1].stride;
    let is_integer = matches!(fold, Fold::Weighted { integers: Some(_), .. });
    let takes_bytes =
        is_integer && (has_wide_vectors(layer) || reads() <= MOST_READS) && multiplier == 1 && sizes.channels >= LINE;
    let is_flat = !matches!(fold, Fold::Weighted { .. }) && suits_flat_rows(layer);
    let mut extent = Extent::cached(layer, takes_bytes);
    if is_flat {
        extent.channels = sizes.channels;
    }
    let mut this =
        Channelwise { layer, fold: &fold, multiplier, takes_bytes, is_flat, pieces: fold.pieces(layer), extent };
    let scheduler = scheduler_for(sizes.channels.next_multiple_of(LINE));
    this.shrink(scheduler)?;
    let sum_bytes = this.sum_bytes();
    scheduler.run(workers, this.blocks(), sum_bytes + this.slab_bytes(), |block, scratch, (): &mut ()| {
        // SAFETY: the block and the scratch are this thread's alone.
        unsafe { this.run(block, scratch, scratch.wrapping_add(sum_bytes)) }
    })
}

/// Whether the routines have 32 registers of a cache line each, with masks. It changes only which algorithm is the
/// faster, and never a result.
pub(super) fn has_wide_vectors(layer: &Layer<'_>) -> bool {
    layer.sink.finisher.engine.host().cpu().isa.contains(Feature::Avx512f)
}

impl Extent {
    /// Blocks that suit the caches.
    fn cached(layer: &Layer<'_>, takes_bytes: bool) -> Self {
        let (sizes, [down, across]) = (layer.sink.y.sizes, layer.slides);
        let channels = |most: usize| even(sizes.channels, most.max(LINE)).next_multiple_of(LINE).min(sizes.channels);
        let pixels = |rows: usize, cols: usize| [even(sizes.pixels[0], rows), even(sizes.pixels[1], cols)];
        match (layer.x.has_contiguous_channels(), layer.x.data.is_byte()) {
            // The routine goes down strips, and the rows that their windows share stay in the nearest cache.
            (true, false) => {
                let channels = channels(if down.taps <= 3 { STRIP_CHANNELS } else { STRIP_CHANNELS / 2 });
                let is_large = layer.x.sizes.area().saturating_mul(sizes.channels) > LARGE_IMAGE_BYTES / FLOAT;
                let pixels = if is_large { pixels(STREAMED_ROWS, 8 * COLS) } else { pixels(STRIP_ROWS, COLS) };
                Self { pixels, channels }
            }
            // Whole rows are widened and finished with the fewest calls.
            (is_contiguous, true) => {
                let channels = channels(STRIP_CHANNELS / if is_contiguous { 2 } else { 4 });
                let inputs = if takes_bytes { 0 } else { down.stride.saturating_mul(across.stride) };
                let area = WIDENED_BYTES / FLOAT / channels.next_multiple_of(LINE) / inputs.saturating_add(1);
                let cols = even(sizes.pixels[1], (area / down.taps.max(1)).max(LINE));
                Self { pixels: pixels((area / cols).max(down.taps), cols), channels }
            }
            (false, false) => {
                let cols = even(sizes.pixels[1], COLS);
                let pixels @ [rows, _] = pixels(TRANSPOSED_ROWS.max(TRANSPOSED_BYTES / FLOAT / LINE / cols), cols);
                let area = down.longest_reach(rows).saturating_mul(across.longest_reach(cols)).max(rows * cols);
                Self { pixels, channels: channels(TRANSPOSED_BYTES / FLOAT / area) }
            }
        }
    }
}

impl Channelwise<'_> {
    /// Until a block fits in scratch, and there are enough for the threads.
    fn shrink(&mut self, scheduler: Scheduler<'_>) -> Result<()> {
        loop {
            let is_too_large = self.slab_bytes() > MAX_SLAB_BYTES || self.sum_bytes() > MAX_SUM_BYTES;
            let is_wanted = is_too_large || scheduler.wants_more(&self.blocks());
            match &mut self.extent {
                _ if !is_wanted => return Ok(()),
                // Threads that shared pixels would each fetch the other's lines.
                Extent { pixels: [rows @ (7..), _], .. } => *rows = rows.div_ceil(2),
                Extent { channels, .. } if *channels > 4 * LINE => *channels = (*channels / 2).next_multiple_of(LINE),
                Extent { pixels: [length @ (2..), _] | [_, length @ (2..)], .. } => *length = length.div_ceil(2),
                _ if !is_too_large => return Ok(()),
                Extent { channels: channels @ 2.., .. } => *channels /= 2,
                _ => return Err(Error::InvalidArgument("a window over 8-bit images spans at most 2^20 pixels")),
            }
        }
    }

    /// Whether the routine takes the input's bytes as they are, which needs a whole vector in each block.
    fn reads_bytes(&self) -> bool {
        let (all, block) = (self.layer.x.sizes.channels, self.extent.channels);
        self.takes_bytes && block >= LINE && !(1..LINE).contains(&(all % block))
    }

    /// Whether the input is first copied to a slab of NHWC `f32`s.
    fn needs_slab(&self) -> bool {
        let (x, has_taps) = (&self.layer.x, self.layer.slides[0].taps > 0);
        let is_scattered = self.extent.channels > 1 && (self.multiplier > 1 || !x.has_contiguous_channels());
        has_taps && !self.reads_bytes() && (x.data != DataType::F32 || is_scattered)
    }

    /// Whether the input is 8-bit and not NHWC, so that its bytes are transposed to NHWC first.
    fn transposes_bytes(&self) -> bool {
        let x = &self.layer.x;
        x.data.is_byte() && !x.has_contiguous_channels() && self.multiplier == 1 && self.layer.slides[0].taps > 0
    }

    /// Whether a slab takes even the columns that no window reads. Whole rows are one contiguous run, which is
    /// transposed faster than many short ones.
    fn takes_whole_rows(&self) -> bool {
        let across = self.layer.slides[1];
        !self.layer.x.has_contiguous_channels() && across.input < 2 * LINE && self.extent.pixels[1] == across.output
    }

    fn slab_bytes(&self) -> usize {
        let size = FLOAT * usize::from(self.needs_slab()) + usize::from(self.transposes_bytes());
        if size == 0 {
            return 0;
        }
        let ([down, across], [rows, cols]) = (&self.layer.slides, self.extent.pixels);
        let (rows, cols) =
            (down.longest_reach(rows), if self.takes_whole_rows() { across.input } else { across.longest_reach(cols) });
        [rows, cols, self.extent.channels].into_iter().fold(size, usize::saturating_mul)
    }

    fn outputs(&self) -> usize {
        self.extent.pixels[0] * self.extent.pixels[1] * self.extent.channels
    }

    /// The room for the totals of a block's pieces.
    fn total_bytes(&self) -> usize {
        self.pieces.map_or(0, |_| Pieces::scratch_bytes(self.outputs()))
    }

    /// The room for those totals, and then for the block's sums.
    fn sum_bytes(&self) -> usize {
        let sums = if self.layer.sink.holds_sums() { 0 } else { (self.outputs() * FLOAT).next_multiple_of(CACHE_LINE) };
        self.total_bytes() + sums
    }

    fn blocks(&self) -> Blocks<4> {
        let (Extent { pixels, channels }, sizes) = (self.extent, self.layer.sink.y.sizes);
        Blocks([
            (sizes.pixels[1], pixels[1]),
            (sizes.pixels[0], pixels[0]),
            (sizes.channels, channels),
            (sizes.images, 1),
        ])
    }

    unsafe fn run(&self, [cols, rows, channels, images]: [Range<usize>; 4], totals: *mut u8, slab: *mut u8) {
        let (image, area, sink) = (images.start, [rows, cols], &self.layer.sink);
        let y = sink.place_for_sums(image, &channels, &area, totals.wrapping_add(self.total_bytes()));
        // SAFETY: the task lies within the output, and scratch has room for the slab and the sums of any.
        unsafe {
            let x = self.input(image, &channels, &area, slab);
            self.sweep(&x, &y, &channels, &area, totals.cast());
            let integers = if let Fold::Weighted { integers, .. } = *self.fold { integers } else { None };
            // A bias and a clamp must wait for all pieces.
            let post_ops_done = self.pieces.is_none();
            sink.finish(&Block { post_ops_done, ..Block::after_post_ops(image, channels, &y, &area, integers) }, &area);
        }
    }

    /// An image that has a contiguous channel for each of these output channels, wherever the area reads.
    unsafe fn input(&self, image: usize, channels: &Range<usize>, area: &Area, memory: *mut u8) -> Images {
        let (layer, multiplier) = (self.layer, self.multiplier);
        if self.reads_bytes() {
            // SAFETY: the caller has room for the band of any task.
            return unsafe {
                layer.input_of(image, channels.clone(), area, self.transposes_bytes().then_some(memory), true)
            };
        }
        if !self.needs_slab() {
            return layer.x.from(image, (channels.start / multiplier).min(layer.x.sizes.channels - 1));
        }
        let [down, across] = layer.slides;
        let reach =
            [down.reach(&area[0]), if self.takes_whole_rows() { 0..across.input } else { across.reach(&area[1]) }];
        let slab = layer.x.slab(memory, DataType::F32, &reach, channels.len());
        let (engine, is_byte) = (layer.sink.finisher.engine, layer.x.data.is_byte());
        let widen = engine.routine(if is_byte { Operation::Dequantize } else { Operation::Copy }, layer.x.data);
        // Less their zero point, bytes are 0 in the padding.
        let quantization = [1.0, layer.zero_point as f32];
        for offset in 0..multiplier.min(channels.len()) {
            let mut x = layer.x.from(image, (channels.start + offset) / multiplier);
            if self.transposes_bytes() {
                let floats = reach[0].len() * reach[1].len() * channels.len() * FLOAT;
                let transposed = x.slab(memory.wrapping_add(floats), x.data, &reach, channels.len());
                // SAFETY: the reach lies within the image, and its bytes have room after its floats.
                unsafe { x.copy_to(engine, &transposed, &reach) };
                x = transposed;
            }
            let output = Strides { col: (multiplier * FLOAT) as isize, ..slab.by_pixel() };
            let ((runs, rows), cols) = (x.runs(&reach), (channels.len() - offset).div_ceil(multiplier));
            let pass = Pass { rows, cols, input: x.by_pixel(), output, ..Pass::default() };
            for first in runs {
                // SAFETY: the run lies within the image and the slab.
                unsafe { widen(&pass, x.at(0, 0, first), quantization.as_ptr().cast(), slab.at(0, offset, first)) };
            }
        }
        slab
    }

    unsafe fn sweep(
        &self,
        x: &Images,
        y: &Images,
        channels: &Range<usize>,
        area @ [rows, cols]: &Area,
        totals: *mut f64,
    ) {
        let part = |[down, across]: &[Slide; 2]| [down.part(rows), across.part(cols)];
        let slides = part(&self.layer.slides);
        let mut job = Sweep {
            slides,
            counted: slides,
            is_wide: false,
            channels: channels.len(),
            is_signed: x.data == DataType::I8,
            zero_point: self.layer.zero_point,
            input: x.pixel_strides,
            output: y.pixel_strides,
            weights: Strides::default(),
            post_ops: self.layer.sink.post_ops(channels.start),
        };
        let (operation, weights) = match self.fold {
            &Fold::Weighted { weights, stride, .. } => {
                job.weights = Strides { row: (slides[1].taps * stride) as isize, col: stride as isize };
                (Operation::Depthwise, weights.wrapping_add(channels.start * FLOAT))
            }
            Fold::Maximum => (Operation::MaxPool, ptr::null()),
            Fold::Average { counted, is_wide, .. } => {
                (job.counted, job.is_wide) = (part(counted), *is_wide);
                (Operation::AveragePool, ptr::null())
            }
        };
        let data = if self.reads_bytes() { DataType::U8 } else { DataType::F32 };
        let output = y.at(0, 0, [rows.start, cols.start]);
        let routine = self.layer.sink.finisher.engine.routine(operation, data);
        let is_flat = self.is_flat && channels.len() == self.layer.x.sizes.channels;
        let sweep = |job: &Sweep, origin: *const u8, weights: *const u8| {
            let run = |job: &Sweep, input: isize, output_offset: isize| {
                // SAFETY: the input has all that the area's windows span, and each part lies within the area.
                unsafe { routine(job, origin.wrapping_offset(input), weights, output.wrapping_offset(output_offset)) }
            };
            if is_flat { sweeps::as_flat_rows(job, &run) } else { sweeps::in_phases(job, &run) }
        };
        let Some(pieces) = self.pieces else { return sweep(&job, x.at(0, 0, [0, 0]), weights) };
        let counted = (operation == Operation::AveragePool).then_some(job.counted);
        // SAFETY: the area lies within the output, and the caller has room for its totals.
        unsafe {
            pieces.run(slides, counted, (&y.cropped(area, channels.len()), totals), &|piece| {
                let job = Sweep { slides: piece.slides, counted: piece.slides, post_ops: PostOps::NONE, ..job };
                sweep(
                    &job,
                    x.at(0, 0, piece.first_input),
                    weights.wrapping_offset(job.weights.offset(0, piece.first_tap)),
                );
            });
        }
    }
}

/// Whether a pooling can run [flat](sweeps::as_flat_rows), and its windows either share few loads or leave most lanes empty.
fn suits_flat_rows(layer: &Layer<'_>) -> bool {
    let (across, channels) = (layer.slides[1], layer.x.sizes.channels);
    let is_dense = |images: &Images| {
        images.data == DataType::F32
            && images.has_contiguous_channels()
            && images.pixel_strides.col == (channels * FLOAT) as isize
    };
    let gains =
        across.taps <= 2 && across.output > 1 || channels <= LINE / 4 && across.output >= LINE + across.extent();
    across.stride == 1 && gains && is_dense(&layer.x) && is_dense(&layer.sink.y)
}
