//! The way from sums, through the epilogue, to images of any layout.

use core::mem::MaybeUninit;
use core::ops::Range;

use super::Channels;
use super::copies::copy_matrix;
use super::image::{Block, CHANNEL, COL, Image, Images, LINE, ROW};
use super::layer::Layer;
use super::slide;
use crate::engine::Engine;
use crate::epilogue::{BiasClamp, Epilogue, Integers, Sums};
use crate::executor::{even, pieces};
use crate::inventory::Operation;
use crate::types::DataType;
use crate::view::{RawMatrix, Room, require};

/// A call's epilogue, in two parts.
pub(super) struct PostOps<'a> {
    /// Its first steps, which may be fused into a kernel or a routine.
    pub bias_clamp: BiasClamp<'a>,
    pub epilogue: Epilogue<'a>,
    /// That in which its operands see the output.
    pub layout: Channels,
}

/// What a block's sums are.
#[derive(Clone, Copy)]
pub(super) enum Stage<'a> {
    /// Floats, to which nothing has been done.
    Bare,
    /// Floats with the bias and the clamp applied.
    Clamped,
    Integers(&'a Integers<'a>),
}

impl<'a> Stage<'a> {
    pub fn new(integers: &'a Option<Integers<'a>>, is_clamped: bool) -> Self {
        integers.as_ref().map_or(if is_clamped { Self::Clamped } else { Self::Bare }, Self::Integers)
    }
}

/// A layer's output.
pub(super) struct Sink<'a> {
    pub engine: &'a Engine,
    pub layer: &'a Layer,
    pub post_ops: &'a PostOps<'a>,
    pub y: Images<'a>,
    /// Of the call's whole output, in which the epilogue's operands count pixels.
    pub width: usize,
}

impl<'a> Sink<'a> {
    #[inline(always)]
    pub fn output(&self, block: &Block) -> Image<'a> {
        self.y.image(block.image, block.channels.clone()).cropped(&block.area)
    }

    /// An NHWC image for a block's sums: its output, or else a slab.
    #[inline(always)]
    pub fn sums(&self, block: &Block, slab: Room<'a>) -> Image<'a> {
        match self.layer.holds_sums() {
            true => self.output(block).cast(DataType::F32),
            false => slab.image(DataType::F32, block.pixels(), block.channels.len()),
        }
    }

    #[inline]
    pub fn bias_clamp(&self, channels: &Range<usize>) -> BiasClamp<'a> {
        self.post_ops.bias_clamp.of(channels.clone())
    }

    /// Finishes a block, whose sums are where [`Sink::sums`] put them.
    #[inline]
    pub fn finish(&self, block: &Block, sums: &Image<'_>, stage: Stage<'_>) {
        let PostOps { bias_clamp, epilogue, .. } = self.post_ops;
        let is_clamped = match stage {
            Stage::Bare => bias_clamp.bias.is_none() && bias_clamp.bounds.is_none(),
            stage => matches!(stage, Stage::Clamped),
        };
        if !(is_clamped && epilogue.passes() == 0 && self.layer.holds_sums()) {
            self.finish_area(block, sums, stage);
        }
    }

    /// The same for sums that lie anywhere. It takes the longest runs of pixels that lie evenly in them, in the output and
    /// in the epilogue's operands.
    pub fn finish_area(&self, block @ Block { area: [rows, cols], .. }: &Block, sums: &Image<'_>, stage: Stage<'_>) {
        let (output, Layer { first_output: first, output_steps: steps, .. }) = (self.output(block), self.layer);
        let run = match block.pixels() {
            _ if !self.layer.is_whole() && self.post_ops.epilogue.varies_along(self.is_nhwc()) => [1, 1],
            all if self.y.has_even_pixels() && sums.has_even_pixels() && cols.len() == self.y.dims[COL] => all,
            [_, cols] => [1, cols],
        };
        for down in pieces(0..rows.len(), run[ROW]) {
            for across in pieces(0..cols.len(), run[COL]) {
                let row = first[ROW] + (rows.start + down.start) * steps[ROW];
                let pixel = row * self.width + first[COL] + (cols.start + across.start) * steps[COL];
                let area = [down.clone(), across];
                let [sums, output] = [sums.cropped(&area).by_pixel(), output.cropped(&area).by_pixel()];
                self.finish_run(block.image, [pixel, block.channels.start], [sums, output], stage);
            }
        }
    }

    /// Finishes a run of pixels, counted row by row, with a row of sums for each.
    pub fn finish_pixels(&self, image: usize, [pixel, channel]: [usize; 2], sums: RawMatrix<'_>, stage: Stage<'_>) {
        let (mut pixels, channels) = (pixel..pixel + sums.rows(), channel..channel + sums.cols());
        if self.y.has_even_pixels() && self.layer.is_whole() {
            let output = self.y.image(image, channels).by_pixel().slice(0, pixels);
            return self.finish_run(image, [pixel, channel], [sums, output], stage);
        }
        for area in slide::areas(pixels.clone(), self.y.dims[COL]) {
            let block = Block { image, area, channels: channels.clone() };
            let [rows, cols] = block.pixels();
            let own = sums.slice(0, pixels.start - pixel..sums.rows()).with_outer_axes();
            self.finish_area(&block, &own.runs(ROW, COL, rows, cols, cols), stage);
            pixels.start += rows * cols;
        }
    }

    /// Whether the epilogue's operands have a row for each pixel.
    fn is_nhwc(&self) -> bool {
        self.post_ops.layout == Channels::Last
    }

    fn finish_run(&self, item: usize, corner: [usize; 2], [sums, output]: [RawMatrix<'_>; 2], stage: Stage<'_>) {
        if let Stage::Bare = stage {
            self.apply_bias_clamp(corner[1]..corner[1] + sums.cols(), sums, false);
        }
        let integers = if let Stage::Integers(integers) = stage { Some(integers) } else { None };
        let block = Sums { item, corner, is_transposed: !self.is_nhwc(), sums, output };
        if self.y.is_contiguous(CHANNEL) || !self.y.is_contiguous(COL) || self.layer.reads_output {
            self.post_ops.epilogue.apply(self.engine, &block, integers);
        } else if self.y.data == DataType::F32 && integers.is_none() {
            // An epilogue is fastest along the output's own rows, above all with a residual.
            copy_matrix(self.engine, sums, output);
            self.finish_planes(item, [corner[1], corner[0]], [output.transposed(); 2], true);
        } else {
            self.finish_and_transpose(&block, integers);
        }
    }

    /// Applies the epilogue first, and transposes its results into an NCHW output. A conversion of type needs
    /// contiguous rows on both sides, so the results pass through a buffer on the stack.
    fn finish_and_transpose(&self, block: &Sums<'_>, integers: Option<&Integers<'_>>) {
        const SIDE: usize = 64;
        let mut memory = [MaybeUninit::<f32>::uninit(); SIDE * SIDE];
        let (room, data) = (Room::of(&mut memory), self.y.data);
        let cut = |length: usize| pieces(0..length, even(length, SIDE).next_multiple_of(LINE));
        for pixels in cut(block.sums.rows()) {
            for channels in cut(block.sums.cols()) {
                let corner = [block.corner[0] + pixels.start, block.corner[1] + channels.start];
                let sums = block.sums.block(pixels.clone(), channels.clone());
                let output = room.rows(data, sums.dims, SIDE * data.size());
                self.post_ops.epilogue.apply(self.engine, &Sums { corner, sums, output, ..*block }, integers);
                copy_matrix(self.engine, output, block.output.block(pixels.clone(), channels));
            }
        }
    }

    /// Finishes float sums that have a row of pixels for each channel. `corner` is their first channel and pixel.
    #[inline]
    pub fn finish_planes(&self, item: usize, corner: [usize; 2], [sums, output]: [RawMatrix<'_>; 2], is_clamped: bool) {
        if !is_clamped {
            self.apply_bias_clamp(corner[0]..corner[0] + sums.rows(), sums, true);
        }
        let block = Sums { item, corner, is_transposed: self.is_nhwc(), sums, output };
        self.post_ops.epilogue.apply(self.engine, &block, None);
    }

    /// Applies them in place, in one pass, to sums whose columns are these channels; or else, whose rows are.
    fn apply_bias_clamp(&self, channels: Range<usize>, sums: RawMatrix<'_>, by_row: bool) {
        let own = self.bias_clamp(&channels);
        if own.bias.is_some() || own.bounds.is_some() {
            let bias = RawMatrix::of_slice(own.bias.unwrap_or(&[0.0])).transposed_if(by_row);
            let (bias, bounds) = (bias.broadcast_block(0..sums.rows(), 0..sums.cols()), own.post_ops().bounds);
            require(sums.data == DataType::F32 && sums.has_contiguous_rows());
            // SAFETY: the operand is one value for each row, or one contiguous row for all, and is as large as the sums.
            unsafe {
                self.engine.pass((Operation::AddClamp, DataType::F32), [&sums, &bias, &sums], bounds.map(f64::from))
            }
        }
    }
}
