//! Depthwise convolution and pooling: windows over each channel on its own, a block at a time.
//!
//! The routines want `f32`s with channels last. Any other image passes through slabs in scratch that are.

use core::ops::Range;
use core::ptr;

use super::Layer;
use super::image::{self, Images};
use super::sink::Block;
use super::slide::{self, Area, Slide, Span};
use crate::buffer::CACHE_LINE;
use crate::driver::Seats;
use crate::inventory::{Operation, Pass, Strides, Sweep};
use crate::product::Integers;
use crate::{DataType, Error, Executor, Result};

const FLOAT: usize = size_of::<f32>();
/// The channels of the widest vector.
pub(super) const LINE: usize = CACHE_LINE / FLOAT;
/// The sums that are finished together, while they are in the nearest cache.
const BLOCK_BYTES: usize = 16 << 10;
const MAX_SLAB_BYTES: usize = 4 << 20;
/// The taps that take a few microseconds.
const TAPS_PER_THREAD: usize = 1 << 17;
const TASKS_PER_THREAD: usize = 4;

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
    let (sizes, [down, across]) = (layer.sink.y.sizes, layer.slides);
    let taps = [down, across].map(|slide| slide.taps.min(slide.input));
    let work =
        [sizes.images, sizes.channels, sizes.area(), taps[0], taps[1]].into_iter().fold(1, usize::saturating_mul);
    let threads = executor.map_or(1, |executor| executor.threads().min(work / TAPS_PER_THREAD).max(1));

    let multiplier = (sizes.channels / layer.x.sizes.channels).max(1);
    let mut this = Channelwise { layer, fold, multiplier, extent: Extent { pixels: sizes.pixels, channels: 1 } };
    this.choose_extent(if threads > 1 { threads * TASKS_PER_THREAD } else { 1 })?;
    let (tasks, sum_bytes) = (this.tasks(), this.sum_bytes());
    seats.run(executor, threads.min(tasks), tasks, sum_bytes + this.slab_bytes(), &|scratch, claimed| {
        // SAFETY: the scratch is this thread's alone, and each task is claimed once.
        claimed.for_each(|task| unsafe { this.run(task, scratch, scratch.wrapping_add(sum_bytes)) });
    })
}

/// The size of even pieces of `total` that are no larger than `limit`, which is at least 1.
fn even(total: usize, limit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit))
}

impl Channelwise<'_> {
    fn choose_extent(&mut self, tasks: usize) -> Result<()> {
        /// Fewer rows than this would read most of their input again as the next block's.
        const ROWS: usize = 4;
        /// Fewer columns than this would be mostly edges.
        const COLS: usize = 16;
        let (x, sizes, block) = (&self.layer.x, self.layer.sink.y.sizes, BLOCK_BYTES / FLOAT);
        let [height, width] = sizes.pixels;
        // Blocks follow the side along which memory is contiguous.
        self.extent = if x.has_contiguous_channels() {
            let channels = even(sizes.channels, block / ROWS).next_multiple_of(LINE).min(sizes.channels);
            let cols = even(width, (block / channels).max(COLS));
            Extent { pixels: [even(height, (block / channels / cols).max(1)), cols], channels }
        } else {
            let cols = even(width, block / LINE);
            let rows = even(height, (2 * block / LINE / cols).max(2 * ROWS));
            let pixels =
                self.layer.slides[0].longest_reach(rows).saturating_mul(self.layer.slides[1].longest_reach(cols));
            let channels = (block / LINE / pixels.max(rows * cols)).max(1) * LINE;
            Extent { pixels: [rows, cols], channels: channels.min(sizes.channels) }
        };

        loop {
            let (is_too_large, is_too_few) = (self.slab_bytes() > MAX_SLAB_BYTES, self.tasks() < tasks);
            match &mut self.extent {
                _ if !is_too_large && !is_too_few => return Ok(()),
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

    fn slab_bytes(&self) -> usize {
        let [rows, cols] = [0, 1].map(|axis| self.layer.slides[axis].longest_reach(self.extent.pixels[axis]));
        [rows, cols, self.extent.channels, FLOAT].into_iter().fold(self.needs_slab().into(), usize::saturating_mul)
    }

    fn sum_bytes(&self) -> usize {
        let Extent { pixels: [rows, cols], channels } = self.extent;
        if self.layer.sink.holds_sums() { 0 } else { (rows * cols * channels * FLOAT).next_multiple_of(CACHE_LINE) }
    }

    /// The blocks along the columns, the rows and the channels, with their sizes and totals. The first vary fastest.
    fn cuts(&self) -> [(usize, usize); 3] {
        let (Extent { pixels, channels }, sizes) = (self.extent, self.layer.sink.y.sizes);
        [(pixels[1], sizes.pixels[1]), (pixels[0], sizes.pixels[0]), (channels, sizes.channels)]
    }

    fn tasks(&self) -> usize {
        self.cuts()
            .into_iter()
            .fold(self.layer.sink.y.sizes.images, |tasks, (size, total)| tasks * total.div_ceil(size))
    }

    unsafe fn run(&self, mut task: usize, sums: *mut u8, slab: *mut u8) {
        let [cols, rows, channels] = self.cuts().map(|(size, total)| {
            let start = task % total.div_ceil(size) * size;
            task /= total.div_ceil(size);
            start..total.min(start + size)
        });
        let (image, area, sink) = (task, [rows, cols], &self.layer.sink);
        let y = match sink.holds_sums() {
            true => sink.y.from(image, channels.start),
            false => sink.y.slab(sums, DataType::F32, &area, channels.len()),
        };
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
            let sums = y.at(0, 0, [area[0].start, area[1].start]);
            sink.finish(&Block { image, channels, sums, strides: y.pixel_strides, integers }, &area);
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
        for offset in 0..multiplier.min(channels.len()) {
            let x = layer.x.from(image, (channels.start + offset) / multiplier);
            let output = Strides { col: (multiplier * FLOAT) as isize, ..slab.by_pixel() };
            let ((runs, rows), cols) = (x.runs(&reach), (channels.len() - offset).div_ceil(multiplier));
            let pass = Pass { rows, cols, input: x.by_pixel(), output, ..Pass::default() };
            for first in runs {
                let (from, to) = (x.at(0, 0, first), slab.at(0, offset, first));
                // SAFETY: the run lies within the image and the slab.
                unsafe {
                    match x.data {
                        DataType::F32 => image::copy(layer.sink.finisher.engine, x.data, &pass, from, to),
                        DataType::I8 => widen::<i8>(&pass, from, to, layer.zero_point),
                        _ => widen::<u8>(&pass, from, to, layer.zero_point),
                    }
                }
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
            ..Sweep::default()
        };
        let (operation, weights) = match self.fold {
            Fold::Weighted { weights, stride, .. } => {
                job.weights = Strides { row: (across.taps * stride) as isize, col: stride as isize };
                let tap = job.weights.offset(rows.taps.start, cols.taps.start);
                (Operation::Depthwise, weights.wrapping_offset(tap).wrapping_add(channels.start * FLOAT))
            }
            Fold::Maximum => (Operation::MaxPool, ptr::null()),
            Fold::Average(counted) => {
                job.divisor = [0, 1].map(|axis| counted[axis].taps_of(first[axis]).len() as f32).iter().product();
                (Operation::AveragePool, ptr::null())
            }
        };
        let (input, output) = (x.at(0, 0, [rows.first_input, cols.first_input]), y.at(0, 0, first));
        // SAFETY: the spans' taps lie within the input, and their outputs within the task.
        unsafe { self.layer.sink.finisher.engine.routine(operation, DataType::F32)(&job, input, weights, output) }
    }
}

/// Copies bytes as `f32`s less their zero point, which makes padding 0.
unsafe fn widen<T: Into<i32>>(pass: &Pass, from: *const u8, to: *mut u8, zero_point: i32) {
    for row in 0..pass.rows {
        let copy_with = |input: isize, output: isize| {
            for col in 0..pass.cols as isize {
                // SAFETY: the caller has both matrices.
                unsafe {
                    let value = from.offset(pass.input.offset(row, 0) + col * input).cast::<T>().read().into();
                    to.offset(pass.output.offset(row, 0) + col * output)
                        .cast::<f32>()
                        .write((value - zero_point) as f32);
                }
            }
        };
        // Twice, so that the usual strides are constants that the loop vectorises on.
        match (pass.input.col, pass.output.col as usize) {
            (1, FLOAT) => copy_with(1, FLOAT as isize),
            _ => copy_with(pass.input.col, pass.output.col),
        }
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
