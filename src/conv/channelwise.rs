//! Depthwise convolution and pooling: windows over each channel on its own, a block at a time.
//!
//! The routines want `f32`s with channels last. Any other image passes through slabs in scratch that are.

use core::ops::Range;
use core::ptr;

use super::image::Images;
use super::sink::Block;
use super::slide::{self, Area, Slide, Span};
use super::tasks::{Blocks, Crew, even};
use super::{Layer, planes};
use crate::buffer::CACHE_LINE;
use crate::driver::Seats;
use crate::inventory::{Operation, Pass, Strides, Sweep};
use crate::product::Integers;
use crate::{DataType, Error, Executor, Result};

const FLOAT: usize = size_of::<f32>();
/// The channels of the widest vector.
pub(super) const LINE: usize = CACHE_LINE / FLOAT;
/// The sums that are finished together, while they are in cache.
const BLOCK_BYTES: usize = 64 << 10;
const MAX_SLAB_BYTES: usize = 5 << 20;
const MAX_SUM_BYTES: usize = 1 << 19;
/// The taps that take a few microseconds.
const TAPS_PER_THREAD: usize = 1 << 17;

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
    Average([Slide; 2]),
}

impl Fold<'_> {
    /// For windows with no taps.
    pub const ZEROS: Self = Self::Weighted { weights: ptr::null(), stride: 0, integers: None };
}

/// The extent of a task.
#[derive(Clone, Copy)]
struct Extent {
    pixels: [usize; 2],
    channels: usize,
}

struct Channelwise<'a> {
    layer: &'a Layer<'a>,
    fold: Fold<'a>,
    /// The output channels for each input channel.
    multiplier: usize,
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
    seats: &mut Seats,
) -> Result<()> {
    let (sizes, taps) = (layer.sink.y.sizes, layer.slides.map(|slide| slide.taps.min(slide.input)));
    let crew = Crew::new(executor, &[sizes.images, sizes.channels, sizes.area(), taps[0], taps[1]], TAPS_PER_THREAD);
    if let Some(route) = planes::Route::new(layer, &fold) {
        // SAFETY: the caller's promises are the same.
        return unsafe { route.run(crew, seats) };
    }

    let multiplier = (sizes.channels / layer.x.sizes.channels).max(1);
    let mut this = Channelwise { layer, fold, multiplier, extent: Extent::cached(layer) };
    this.shrink(crew)?;
    let sum_bytes = this.sum_bytes();
    crew.run(seats, this.blocks(), sum_bytes + this.slab_bytes(), |block, scratch, (): &mut ()| {
        // SAFETY: the block and the scratch are this thread's alone.
        unsafe { this.run(block, scratch, scratch.wrapping_add(sum_bytes)) }
    })
}

impl Extent {
    /// Blocks that suit the caches, and are long on the side along which memory is contiguous.
    fn cached(layer: &Layer<'_>) -> Self {
        /// With fewer rows, the sides of an image would be single pixels, and slabs would be mostly overlap.
        const ROWS: usize = 8;
        /// With fewer contiguous channels, a block would be many short streams.
        const CHANNELS: usize = 512;
        let (sizes, [down, across], block) = (layer.sink.y.sizes, layer.slides, BLOCK_BYTES / FLOAT);
        let cols = even(sizes.pixels[1], block / ROWS / LINE);
        let rows = even(sizes.pixels[0], ROWS.max(block / 4 / LINE / cols));
        let channels = match layer.x.has_contiguous_channels() {
            true => (block / (rows * cols)).max(CHANNELS),
            // Both slabs stay in the nearest cache, if they can.
            false => block / 4 / down.longest_reach(rows).saturating_mul(across.longest_reach(cols)).max(rows * cols),
        };
        Self {
            pixels: [rows, cols],
            channels: even(sizes.channels, channels.max(LINE)).next_multiple_of(LINE).min(sizes.channels),
        }
    }
}

impl Channelwise<'_> {
    /// Until a block fits in scratch, and there are enough for the threads.
    fn shrink(&mut self, crew: Crew<'_>) -> Result<()> {
        loop {
            let is_too_large = self.slab_bytes() > MAX_SLAB_BYTES || self.sum_bytes() > MAX_SUM_BYTES;
            let is_wanted = is_too_large || crew.wants_more(&self.blocks());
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

    fn needs_slab(&self) -> bool {
        let (x, has_taps) = (&self.layer.x, self.layer.slides[0].taps > 0);
        let is_scattered = self.extent.channels > 1 && (self.multiplier > 1 || !x.has_contiguous_channels());
        has_taps && (x.data != DataType::F32 || is_scattered)
    }

    /// Whether the input is bytes that are turned before they are widened.
    fn turns_bytes(&self) -> bool {
        self.layer.x.data.is_byte() && !self.layer.x.has_contiguous_channels() && self.multiplier == 1
    }

    fn slab_bytes(&self) -> usize {
        let [rows, cols] = [0, 1].map(|axis| self.layer.slides[axis].longest_reach(self.extent.pixels[axis]));
        let sizes = [rows, cols, self.extent.channels, FLOAT + usize::from(self.turns_bytes())];
        sizes.into_iter().fold(self.needs_slab().into(), usize::saturating_mul)
    }

    fn sum_bytes(&self) -> usize {
        let Extent { pixels: [rows, cols], channels } = self.extent;
        if self.layer.sink.holds_sums() { 0 } else { (rows * cols * channels * FLOAT).next_multiple_of(CACHE_LINE) }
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

    unsafe fn run(&self, [cols, rows, channels, images]: [Range<usize>; 4], sums: *mut u8, slab: *mut u8) {
        let (image, area, sink) = (images.start, [rows, cols], &self.layer.sink);
        let y = sink.place_for_sums(image, &channels, &area, sums);
        // SAFETY: the task lies within the output, and scratch has room for the slab and the sums of any.
        unsafe {
            let x = self.input(image, &channels, &area, slab);
            for spans in slide::rectangles(self.layer.slides, area.clone()) {
                self.sweep(&x, &y, &channels, &spans);
            }
            let integers = if let Fold::Weighted { integers, .. } = self.fold { integers } else { None };
            if integers.is_some() {
                to_integers(&y, &area, channels.len());
            }
            sink.finish(&Block::ended(image, channels, &y, &area, integers), &area);
        }
    }

    /// An image of `f32`s that has a contiguous channel for each of these output channels, wherever the area reads.
    unsafe fn input(&self, image: usize, channels: &Range<usize>, area: &Area, memory: *mut u8) -> Images {
        let (layer, multiplier) = (self.layer, self.multiplier);
        if !self.needs_slab() {
            return layer.x.from(image, (channels.start / multiplier).min(layer.x.sizes.channels - 1));
        }
        let reach = [0, 1].map(|axis| layer.slides[axis].reach(&area[axis]));
        let slab = layer.x.slab(memory, DataType::F32, &reach, channels.len());
        let (engine, is_byte) = (layer.sink.finisher.engine, layer.x.data.is_byte());
        let widen = engine.routine(if is_byte { Operation::Dequantize } else { Operation::Copy }, layer.x.data);
        // Less their zero point, bytes are 0 in the padding.
        let quantization = [1.0, layer.zero_point as f32];
        for offset in 0..multiplier.min(channels.len()) {
            let mut x = layer.x.from(image, (channels.start + offset) / multiplier);
            if self.turns_bytes() {
                let floats = reach[0].len() * reach[1].len() * channels.len() * FLOAT;
                let turned = x.slab(memory.wrapping_add(floats), x.data, &reach, channels.len());
                // SAFETY: the reach lies within the image, and its bytes have room after its floats.
                unsafe { x.copy_to(engine, &turned, &reach) };
                x = turned;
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

    unsafe fn sweep(&self, x: &Images, y: &Images, channels: &Range<usize>, spans @ [rows, cols]: &[Span; 2]) {
        let [down, across] = self.layer.slides;
        let first = spans.each_ref().map(|span| span.outputs.start);
        let mut job = Sweep {
            pixels: [rows.outputs.len(), cols.outputs.len()],
            channels: channels.len(),
            taps: if cols.taps.is_empty() { [0, 0] } else { [rows.taps.len(), cols.taps.len()] },
            input: x.steps([down.stride, across.stride]),
            tap: x.steps([down.dilation, across.dilation]),
            output: y.pixel_strides,
            weights: Strides::default(),
            ending: self.layer.sink.ending(channels.start),
        };
        let (operation, weights) = match self.fold {
            Fold::Weighted { weights, stride, .. } => {
                job.weights = Strides { row: (across.taps * stride) as isize, col: stride as isize };
                let tap = job.weights.offset(rows.taps.start, cols.taps.start);
                (Operation::Depthwise, weights.wrapping_offset(tap).wrapping_add(channels.start * FLOAT))
            }
            Fold::Maximum => (Operation::MaxPool, ptr::null()),
            Fold::Average(counted) => {
                job.ending.divisor =
                    [0, 1].map(|axis| counted[axis].taps_of(first[axis]).len() as f32).iter().product();
                (Operation::AveragePool, ptr::null())
            }
        };
        let (input, output) = (x.at(0, 0, [rows.first_input, cols.first_input]), y.at(0, 0, first));
        // SAFETY: the spans' taps lie within the input, and their outputs within the task.
        unsafe { self.layer.sink.finisher.engine.routine(operation, DataType::F32)(&job, input, weights, output) }
    }
}

/// Turns sums that are whole numbers under 2²⁴ into `i32`s, where they lie.
unsafe fn to_integers(sums: &Images, [rows, cols]: &Area, channels: usize) {
    for pixel in rows.clone().flat_map(|row| cols.clone().map(move |col| [row, col])) {
        // SAFETY: the caller has these sums to itself, and they are within the range of an `i32`.
        unsafe {
            for sum in core::slice::from_raw_parts_mut(sums.at(0, 0, pixel).cast::<u32>(), channels) {
                *sum = f32::from_bits(*sum).to_int_unchecked::<i32>() as u32;
            }
        }
    }
}
