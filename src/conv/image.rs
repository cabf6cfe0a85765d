//! Images as raw views, whose axes are in one order whatever their layout in memory, and blocks of them.

use alloc::vec::Vec;
use core::ops::Range;

use super::Channels;
use super::slide::Area;
use crate::types::{CACHE_LINE, DataType, Element, Error, Result, Strides};
use crate::view::{Axis, Raw, RawMatrix, RawShape, Room, TensorMut, TensorRef};

pub(super) const ROW: usize = 0;
pub(super) const COL: usize = 1;
pub(super) const CHANNEL: usize = 2;
pub(super) const IMAGE: usize = 3;

pub(super) const FLOAT: usize = size_of::<f32>();
/// The `f32` channels of the widest vector.
pub(super) const LINE: usize = CACHE_LINE / FLOAT;

/// Rows, columns and channels.
pub(super) type Image<'a> = Raw<'a, 3>;
/// A batch of them, along a fourth axis.
pub(super) type Images<'a> = Raw<'a, 4>;

/// The sizes of a batch of images, as callers give them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// An image's own dimensions: 1 or 2.
    pub rank: usize,
    pub images: usize,
    pub channels: usize,
    pub pixels: [usize; 2],
}

impl Sizes {
    pub fn of_dims(layout: Channels, dims: &[usize]) -> Result<Self> {
        let axes = Vec::from_iter(dims.iter().map(|&len| Axis { len, stride: 0 }));
        Ok(layout.shape(&axes, DataType::F32)?.sizes())
    }

    pub fn dims(&self, layout: Channels) -> Vec<usize> {
        let (images, channels, pixels) = ([self.images], [self.channels], &self.pixels[2 - self.rank..]);
        match layout {
            Channels::First => [&images, &channels, pixels].concat(),
            Channels::Last => [&images, pixels, &channels].concat(),
        }
    }

    /// Checks an output against these sizes.
    #[inline]
    pub fn check_output(&self, found: &Self) -> Result<()> {
        Error::check_size("dimensions of y", self.rank + 2, found.rank + 2)?;
        Error::check_size("images of y", self.images, found.images)?;
        Error::check_size("channels of y", self.channels, found.channels)?;
        Error::check_size("the height of y", self.pixels[0], found.pixels[0])?;
        Error::check_size("the width of y", self.pixels[1], found.pixels[1])
    }
}

/// A tensor's shape as images.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub raw: RawShape<4>,
    rank: usize,
}

impl Shape {
    #[inline(always)]
    pub fn sizes(&self) -> Sizes {
        Sizes {
            rank: self.rank,
            images: self.raw.dims[IMAGE],
            channels: self.raw.channels(),
            pixels: self.raw.pixels(),
        }
    }
}

impl Channels {
    #[inline(always)]
    pub(super) fn shape(self, axes: &[Axis], data: DataType) -> Result<Shape> {
        let [images, channels, rows, cols] = self.axes(axes)?;
        let dims = [rows.len, cols.len, channels.len, images.len];
        // The strides of an empty view are unchecked.
        let size = if dims.contains(&0) { 0 } else { data.size() as isize };
        let bytes = |stride: isize| stride.wrapping_mul(size);
        let channel = bytes(if channels.len == 1 { 1 } else { channels.stride });
        let raw =
            RawShape { data, dims, strides: [bytes(rows.stride), bytes(cols.stride), channel, bytes(images.stride)] };
        Ok(Shape { raw: raw.every([1, 1], raw.pixels()), rank: axes.len() - 2 })
    }

    /// A tensor that is read, as images.
    #[inline(always)]
    pub(super) fn input<'a, T: Element>(self, tensor: &TensorRef<'a, T>) -> Result<(Shape, Images<'a>)> {
        let shape = self.shape(tensor.axes.own(), T::TYPE)?;
        // SAFETY: it has just the tensor's elements.
        Ok((shape, unsafe { Raw::new(tensor.as_ptr().cast(), shape.raw, false) }))
    }

    /// The same for one that is written.
    #[inline(always)]
    pub(super) fn output<'a, T: Element>(self, tensor: &'a mut TensorMut<'_, T>) -> Result<(Shape, Images<'a>)> {
        let shape = self.shape(tensor.axes.own(), T::TYPE)?;
        // SAFETY: it has just the tensor's elements, and borrows them.
        Ok((shape, unsafe { Raw::new(tensor.as_ptr().cast(), shape.raw, true) }))
    }
}

impl<const N: usize> RawShape<N> {
    pub(super) fn pixels(&self) -> [usize; 2] {
        [self.dims[ROW], self.dims[COL]]
    }

    pub(super) fn channels(&self) -> usize {
        self.dims[CHANNEL]
    }

    /// The pixels of one image. It saturates, which only those of an empty batch can.
    pub(super) fn area(&self) -> usize {
        self.dims[ROW].saturating_mul(self.dims[COL])
    }

    /// The shape of so many pixels that are these steps apart.
    #[inline(always)]
    pub(super) fn every(mut self, steps: [usize; 2], pixels: [usize; 2]) -> Self {
        let Strides { row, col } = self.steps(steps);
        // A stride that is never followed is given the value that makes the pixels even.
        (self.strides[ROW], self.strides[COL]) = match pixels {
            [1, 1] => (0, 0),
            [_, 1] => (row, row),
            [1, cols] => (col.wrapping_mul(cols as isize), col),
            _ => (row, col),
        };
        [self.dims[ROW], self.dims[COL]] = pixels;
        self
    }

    /// The strides of steps of this many rows and columns. One that is never taken may wrap.
    pub(super) fn steps(&self, [rows, cols]: [usize; 2]) -> Strides {
        Strides {
            row: self.strides[ROW].wrapping_mul(rows as isize),
            col: self.strides[COL].wrapping_mul(cols as isize),
        }
    }

    /// Whether each pixel's channels are contiguous.
    pub(super) fn is_nhwc(&self) -> bool {
        self.is_contiguous(CHANNEL)
    }

    /// Whether one stride leads from each pixel to the next, across the ends of rows too.
    pub(super) fn has_even_pixels(&self) -> bool {
        self.is_joinable(ROW, COL)
    }

    pub(super) fn has_contiguous_pixels(&self) -> bool {
        self.has_even_pixels() && self.is_contiguous(COL)
    }

    /// Even pixels by this many channels.
    pub(super) fn matrix(&self, channels: usize) -> RawShape<2> {
        RawShape { data: self.data, dims: [self.area(), channels], strides: [self.strides[COL], self.strides[CHANNEL]] }
    }
}

impl<'a> Images<'a> {
    /// Some channels of one image.
    #[inline(always)]
    pub(super) fn image(&self, image: usize, channels: Range<usize>) -> Image<'a> {
        self.slice(IMAGE, image..image + 1).slice(CHANNEL, channels).axes([ROW, COL, CHANNEL])
    }
}

impl<'a> Image<'a> {
    #[inline(always)]
    pub(super) fn cropped(self, [rows, cols]: &Area) -> Self {
        self.slice(ROW, rows.clone()).slice(COL, cols.clone())
    }

    /// The matrix at one index of its first axis, such as the pixels of a row.
    #[inline(always)]
    pub(super) fn line(&self, index: usize) -> RawMatrix<'a> {
        self.slice(0, index..index + 1).axes([1, 2])
    }

    /// A row of channels for each pixel. They must be [even](RawShape::has_even_pixels).
    #[inline(always)]
    pub(super) fn by_pixel(self) -> RawMatrix<'a> {
        self.joined(ROW, COL).axes([COL, CHANNEL])
    }

    /// The same elements of `count` windows along each row, which start `step` columns apart from `first` on. Elements
    /// are counted through a pixel's channels, and on into the next pixels if those follow with no gaps.
    #[inline(always)]
    pub(super) fn windows(self, [first, step, count]: [usize; 3], elements: Range<usize>) -> Self {
        let channels = self.channels();
        if elements.end <= channels {
            return self.stepped(COL, first, step, count).slice(CHANNEL, elements);
        }
        let rows = self.joined(COL, CHANNEL);
        let rest = rows.slice(CHANNEL, first * channels + elements.start..rows.channels());
        rest.runs(COL, CHANNEL, count, step.saturating_mul(channels), elements.len())
    }
}

impl<'a> Room<'a> {
    /// An NHWC image with no gaps.
    #[inline(always)]
    pub(super) fn image(self, data: DataType, [rows, cols]: [usize; 2], channels: usize) -> Image<'a> {
        let pixel = channels * data.size();
        self.view(data, [rows, cols, channels], [cols * pixel, pixel, data.size()])
    }
}

/// Some outputs of one image, which one thread makes together.
pub(super) struct Block {
    pub image: usize,
    pub area: Area,
    pub channels: Range<usize>,
}

impl Block {
    pub fn pixels(&self) -> [usize; 2] {
        [self.area[0].len(), self.area[1].len()]
    }
}

/// Makes an area smaller, and says whether it could. Square ones share the least of their input with their neighbours.
pub(super) fn halve(rows: &mut usize, cols: &mut usize) -> bool {
    let longer = if 4 * *rows > *cols && *rows > 1 { rows } else { cols };
    core::mem::replace(longer, longer.div_ceil(2)) > 1
}

/// Names the input that a thread's latest block left in scratch, which the next often needs too.
#[derive(Default)]
pub(super) struct Held(Option<[usize; 4]>);

impl Held {
    /// Whether the input of this block and group is yet to be made. From now on it counts as held.
    pub fn replace(&mut self, Block { image, area: [rows, cols], .. }: &Block, group: usize) -> bool {
        let wanted = [*image, group, rows.start, cols.start];
        self.0.replace(wanted) != Some(wanted)
    }
}
