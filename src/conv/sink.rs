//! The way from sums, through the epilogue, to images of any layout.

use core::ops::Range;

use super::Channels;
use super::image::{self, Images};
use super::slide::{self, Area};
use crate::DataType;
use crate::driver::Sums;
use crate::inventory::{Pass, Strides};
use crate::product::{Finisher, Integers};

/// The sums of some pixels and channels of one image: a row for each pixel, of contiguous channels.
pub(super) struct Block<'a> {
    pub image: usize,
    pub channels: Range<usize>,
    pub sums: *mut u8,
    pub strides: Strides,
    /// Present if the sums are integers.
    pub integers: Option<Integers<'a>>,
}

/// The output, or the part of it that one phase of a transposed convolution makes.
#[derive(Clone, Copy)]
pub(super) struct Sink<'a> {
    pub finisher: &'a Finisher<'a>,
    pub y: Images,
    layout: Channels,
    /// Among all of an image's pixels: the number of the first, and the steps to the next row and column.
    numbers: (usize, [usize; 2]),
}

impl<'a> Sink<'a> {
    pub fn new(finisher: &'a Finisher<'a>, y: Images, layout: Channels) -> Self {
        Self { finisher, y, layout, numbers: (0, [y.sizes.pixels[1], 1]) }
    }

    /// The sink of every `step`th pixel from `first` on.
    pub fn part(&self, first: [usize; 2], step: [usize; 2], pixels: [usize; 2]) -> Self {
        let width = self.y.sizes.pixels[1];
        let numbers = (first[0] * width + first[1], [step[0].saturating_mul(width), step[1]]);
        Self { y: self.y.part(first, step, pixels), numbers, ..*self }
    }

    /// Whether its pixels are all of the output's.
    pub fn is_whole(&self) -> bool {
        self.numbers == (0, [self.y.sizes.pixels[1], 1])
    }

    /// Whether sums can be kept where their outputs will be.
    pub fn holds_sums(&self) -> bool {
        self.y.data.size() == size_of::<f32>() && self.y.has_contiguous_channels() && !self.finisher.reads_output()
    }

    /// [`Sink::finish`] for a run of pixels, counted row by row.
    pub unsafe fn finish_pixels(&self, mut block: Block<'_>, pixels: Range<usize>) {
        let width = self.y.sizes.pixels[1];
        // SAFETY: the caller's promises are the same.
        unsafe {
            if self.y.has_even_pixels() && self.is_whole() {
                return self.finish_run(&block, block.sums, [0, pixels.start], pixels);
            }
            for area in slide::areas(pixels, width) {
                self.finish(&block, &area);
                block.sums = block.sums.wrapping_offset(block.strides.offset(0, area[0].len() * area[1].len()));
            }
        }
    }

    /// Finishes an area, whose first pixel the block's sums start with.
    ///
    /// # Safety
    /// The block must hold sums for the area, which must lie within the output. No other thread may use either. If the
    /// sums are not in the output, their rows of pixels must follow one another with no gaps.
    pub unsafe fn finish(&self, block: &Block<'_>, area: &Area) {
        let (first_number, steps) = self.numbers;
        let run = |[row, col]: [usize; 2], pixels: usize| {
            let sums = block.sums.wrapping_offset(block.strides.offset(row - area[0].start, col - area[1].start));
            let number = first_number + row * steps[0] + col * steps[1];
            // SAFETY: the run lies within the area.
            unsafe { self.finish_run(block, sums, [row, col], number..number + pixels) }
        };
        if self.is_whole() || !self.finisher.varies_along(self.layout == Channels::Last) {
            let (runs, pixels) = self.y.runs(area);
            runs.for_each(|first| run(first, pixels));
        } else {
            // An operand's values for these pixels are not next to one another.
            area[0].clone().for_each(|row| area[1].clone().for_each(|col| run([row, col], 1)));
        }
    }

    unsafe fn finish_run(&self, block: &Block<'_>, sums: *mut u8, first: [usize; 2], pixels: Range<usize>) {
        let (item, channels, strides) = (block.image, block.channels.clone(), self.y.by_pixel());
        let output = self.y.at(item, channels.start, first);
        let is_turned = !self.y.has_contiguous_channels() && strides.row == size_of::<f32>() as isize;
        // SAFETY: the caller vouches for the sums and the output.
        unsafe {
            // An epilogue is fastest along the output's own rows, above all with a residual.
            if is_turned && self.y.data == DataType::F32 && block.integers.is_none() && !self.finisher.reads_output() {
                let input = Strides { row: block.strides.col, col: size_of::<f32>() as isize };
                let pass = Pass { rows: pixels.len(), cols: channels.len(), input, output: strides, ..Pass::default() };
                image::copy(self.finisher.engine, DataType::F32, &pass, sums, output);
                let (tokens, features, sum_stride) = (channels, pixels, strides.col);
                return self.finish_by_channel(&Sums::new(item, tokens, features, (output, sum_stride), output));
            }
            let sums = Sums::new(item, pixels, channels, (sums, block.strides.col), output);
            self.finisher.finish(&sums, strides, self.layout == Channels::Last, block.integers);
        }
    }

    /// Finishes float sums whose tokens are channels, and whose features are pixels.
    ///
    /// # Safety
    /// As for [`Call::finish`](crate::driver::Call::finish).
    pub unsafe fn finish_by_channel(&self, sums: &Sums) {
        // SAFETY: the caller's promises are the same.
        unsafe { self.finisher.finish(sums, self.y.by_pixel().transposed(), self.layout == Channels::First, None) }
    }
}
