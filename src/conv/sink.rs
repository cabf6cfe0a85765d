//! The way from sums, through the epilogue, to images of any layout.

use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use super::Channels;
use super::copies;
use super::image::Images;
use super::slide::{self, Area};
use super::tasks::even;
use crate::DataType;
use crate::driver::Sums;
use crate::inventory::{Operation, Pass, PostOps, Strides};
use crate::product::{BiasClamp, Finisher, Integers};

const FLOAT: isize = size_of::<f32>() as isize;

/// The sums of some pixels and channels of one image: a row for each pixel, of contiguous channels.
pub(super) struct Block<'a> {
    pub image: usize,
    pub channels: Range<usize>,
    pub sums: *mut u8,
    pub strides: Strides,
    /// Present if the sums are integers.
    pub integers: Option<Integers<'a>>,
    /// Whether the sink's [post-ops](Sink::post_ops), its bias and clamp, have been applied.
    pub post_ops_done: bool,
}

impl<'a> Block<'a> {
    /// The sums that a routine has left in their [place](Sink::place_for_sums), with the post-ops applied.
    pub fn after_post_ops(
        image: usize,
        channels: Range<usize>,
        place: &Images,
        area: &Area,
        integers: Option<Integers<'a>>,
    ) -> Self {
        let sums = place.at(0, 0, [area[0].start, area[1].start]);
        Self { image, channels, sums, strides: place.pixel_strides, integers, post_ops_done: true }
    }
}

/// The output, or the part of it that one phase of a transposed convolution makes.
#[derive(Clone, Copy)]
pub(super) struct Sink<'a> {
    pub finisher: &'a Finisher<'a>,
    pub y: Images,
    /// The first steps of the epilogue, which come before the finisher's and may be fused into a routine.
    pub bias_clamp: BiasClamp<'a>,
    layout: Channels,
    /// Among all of an image's pixels: the number of the first, and the steps to the next row and column.
    numbers: (usize, [usize; 2]),
}

impl<'a> Sink<'a> {
    pub fn new(finisher: &'a Finisher<'a>, bias_clamp: BiasClamp<'a>, y: Images, layout: Channels) -> Self {
        Self { finisher, y, bias_clamp, layout, numbers: (0, [y.sizes.pixels[1], 1]) }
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

    /// An image for the sums of an area, whose first channel is the first of these: the output, or else a slab.
    pub fn place_for_sums(&self, image: usize, channels: &Range<usize>, area: &Area, slab: *mut u8) -> Images {
        match self.holds_sums() {
            true => self.y.from(image, channels.start),
            false => self.y.slab(slab, DataType::F32, area, channels.len()),
        }
    }

    /// The bias and clamp as a routine's post-ops, for one whose first channel is this one.
    pub fn post_ops(&self, channel: usize) -> PostOps {
        let bias = self.bias_clamp.bias.map_or(ptr::null(), |bias| bias[channel..].as_ptr());
        PostOps { bias, bounds: self.bias_clamp.bounds.unwrap_or(PostOps::NONE.bounds), ..PostOps::NONE }
    }

    /// Applies the bias and clamp in place, as a pass of their own. `biases` has the strides of the channels among the
    /// sums' rows and columns.
    unsafe fn apply_post_ops(&self, channel: usize, sums: (*mut u8, isize), [rows, cols]: [usize; 2], biases: Strides) {
        let (bias, operand) = match self.bias_clamp {
            BiasClamp { bias: Some(bias), .. } => (&bias[channel..], biases),
            BiasClamp { bounds: Some(_), .. } => (&[0.0][..], Strides::default()),
            _ => return,
        };
        let (strides, scalars) = (Strides { row: sums.1, col: FLOAT }, self.post_ops(channel).bounds.map(f64::from));
        let pass = Pass { rows, cols, input: strides, operand, output: strides, scalars };
        // SAFETY: the caller vouches for the sums, and the bias was checked against the output.
        unsafe {
            self.finisher.engine.routine(Operation::AddClamp, DataType::F32)(
                &pass,
                sums.0,
                bias.as_ptr().cast(),
                sums.0,
            )
        }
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
        let (output, sums) = (self.y.at(item, channels.start, first), (sums, block.strides.col));
        let is_transposed = !self.y.has_contiguous_channels() && strides.row == self.y.data.size() as isize;
        // SAFETY: the caller vouches for the sums and the output.
        unsafe {
            if !block.post_ops_done {
                self.apply_post_ops(
                    channels.start,
                    sums,
                    [pixels.len(), channels.len()],
                    Strides { row: 0, col: FLOAT },
                );
            }
            let sums = Sums::new(item, pixels, channels, sums, output);
            if !is_transposed || self.finisher.reads_output() {
                self.finisher.finish(&sums, strides, self.layout == Channels::Last, block.integers);
            } else if self.y.data == DataType::F32 && block.integers.is_none() {
                self.transpose_and_finish(sums);
            } else {
                self.finish_and_transpose(&sums, block.integers);
            }
        }
    }

    /// Transposes the sums into an NCHW output, and applies the epilogue there. An epilogue is fastest along the
    /// output's own rows, above all with a residual.
    unsafe fn transpose_and_finish(&self, Sums { item, tokens, features, sums, sum_stride, output, .. }: Sums) {
        let (input, strides) = (Strides { row: sum_stride, col: FLOAT }, self.y.by_pixel());
        let pass = Pass { rows: tokens.len(), cols: features.len(), input, output: strides, ..Pass::default() };
        // SAFETY: the caller vouches for the sums and the output.
        unsafe {
            copies::copy(self.finisher.engine, DataType::F32, &pass, sums, output);
            self.finish_by_channel(&Sums::new(item, features, tokens, (output, strides.col), output), true);
        }
    }

    /// Applies the epilogue first, and transposes its results into an NCHW output. A conversion of type needs
    /// contiguous rows on both sides, so the results pass through a buffer on the stack.
    unsafe fn finish_and_transpose(&self, block: &Sums, integers: Option<Integers<'_>>) {
        const PIXELS: usize = 64;
        const CHANNELS: usize = 64;
        let mut results = MaybeUninit::<[[f32; CHANNELS]; PIXELS]>::uninit();
        let (results, size, output) = (results.as_mut_ptr().cast(), self.y.data.size() as isize, self.y.by_pixel());
        let (input, sums) =
            (Strides { row: CHANNELS as isize * size, col: size }, Strides { row: block.sum_stride, col: FLOAT });
        let pieces = |all: &Range<usize>, most| {
            let (all, size) = (all.clone(), even(all.len(), most).next_multiple_of(16));
            all.clone().step_by(size).map(move |start| (start - all.start, start..all.end.min(start + size)))
        };
        for (row, pixels) in pieces(&block.tokens, PIXELS) {
            for (col, channels) in pieces(&block.features, CHANNELS) {
                let pass = Pass { rows: pixels.len(), cols: channels.len(), input, output, ..Pass::default() };
                let first = block.sums.wrapping_offset(sums.offset(row, col));
                let piece = Sums::new(block.item, pixels.clone(), channels, (first, sums.row), results);
                // SAFETY: the piece lies within the block, and fits the buffer.
                unsafe {
                    self.finisher.finish(&piece, input, self.layout == Channels::Last, integers);
                    copies::copy(
                        self.finisher.engine,
                        self.y.data,
                        &pass,
                        results,
                        block.output.offset(output.offset(row, col)),
                    );
                }
            }
        }
    }

    /// Finishes float sums whose tokens are channels, and whose features are pixels.
    ///
    /// # Safety
    /// As for [`Call::finish`](crate::driver::Call::finish).
    pub unsafe fn finish_by_channel(&self, block: &Sums, post_ops_done: bool) {
        // SAFETY: the caller's promises are the same.
        unsafe {
            if !post_ops_done {
                let sizes = [block.tokens.len(), block.features.len()];
                self.apply_post_ops(
                    block.tokens.start,
                    (block.sums, block.sum_stride),
                    sizes,
                    Strides { row: FLOAT, col: 0 },
                );
            }
            self.finisher.finish(block, self.y.by_pixel().transposed(), self.layout == Channels::First, None);
        }
    }
}
