//! A batch of images without its type or its layout, and copies of its parts.

use alloc::vec::Vec;

use super::Channels;
use super::copies::copy;
use super::slide::Area;
use crate::inventory::{Pass, Strides};
use crate::view::Axes;
use crate::{DataType, Engine, Error, Result};

/// The sizes of a batch of images.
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
        let axes: Vec<_> = dims.iter().map(|&len| crate::view::Axis { len, stride: 0 }).collect();
        let [images, channels, rows, cols] = layout.axes(&axes)?.map(|axis| axis.len);
        Ok(Self { rank: dims.len() - 2, images, channels, pixels: [rows, cols] })
    }

    pub fn dims(&self, layout: Channels) -> Vec<usize> {
        let (images, channels, pixels) = ([self.images], [self.channels], &self.pixels[2 - self.rank..]);
        match layout {
            Channels::First => [&images, &channels, pixels].concat(),
            Channels::Last => [&images, pixels, &channels].concat(),
        }
    }

    /// The items, rows and columns that an epilogue sees.
    pub fn as_matrices(&self, layout: Channels) -> [usize; 3] {
        match layout {
            Channels::First => [self.images, self.channels, self.area()],
            Channels::Last => [self.images, self.area(), self.channels],
        }
    }

    /// Checks an output against these sizes.
    pub fn check_output(&self, found: &Self) -> Result<()> {
        Error::check_size("dimensions of y", self.rank + 2, found.rank + 2)?;
        Error::check_size("images of y", self.images, found.images)?;
        Error::check_size("channels of y", self.channels, found.channels)?;
        Error::check_size("the height of y", self.pixels[0], found.pixels[0])?;
        Error::check_size("the width of y", self.pixels[1], found.pixels[1])
    }

    /// The pixels of one image. It saturates, which only those of an empty batch can.
    pub fn area(&self) -> usize {
        self.pixels[0].saturating_mul(self.pixels[1])
    }

    pub fn is_empty(&self) -> bool {
        [self.images, self.channels, self.area()].contains(&0)
    }
}

/// A checked view, with strides in bytes. It lives no longer than the call that made it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Images {
    origin: *mut u8,
    pub data: DataType,
    pub sizes: Sizes,
    image_stride: isize,
    pub channel_stride: isize,
    pub pixel_strides: Strides,
}

// SAFETY: it stands for a borrowed view. Inputs are only read, and each task writes its own outputs.
unsafe impl Sync for Images {}

impl Images {
    pub fn new(origin: *const u8, axes: &Axes, data: DataType, layout: Channels) -> Result<Self> {
        let [images, channels, rows, cols] = layout.axes(axes.own())?;
        let sizes = Sizes {
            rank: axes.own().len() - 2,
            images: images.len,
            channels: channels.len,
            pixels: [rows.len, cols.len],
        };
        // The strides of an empty view are unchecked.
        let size = if sizes.is_empty() { 0 } else { data.size() as isize };
        let bytes = |stride: isize| stride.wrapping_mul(size);
        let this = Self {
            origin: origin.cast_mut(),
            data,
            sizes,
            image_stride: bytes(images.stride),
            channel_stride: bytes(if channels.len == 1 { 1 } else { channels.stride }),
            pixel_strides: Strides { row: bytes(rows.stride), col: bytes(cols.stride) },
        };
        Ok(this.part([0, 0], [1, 1], sizes.pixels))
    }

    /// The images of every `step`th pixel from `first` on.
    pub fn part(&self, first: [usize; 2], step: [usize; 2], pixels: [usize; 2]) -> Self {
        let Strides { mut row, mut col } = self.steps(step);
        // A stride that is never followed is given the value that makes the pixels even.
        match pixels {
            [1, 1] => (row, col) = (0, 0),
            [_, 1] => col = row,
            [1, cols] => row = col.wrapping_mul(cols as isize),
            _ => {}
        }
        let (origin, sizes) = (self.at(0, 0, first), Sizes { pixels, ..self.sizes });
        Self { origin, sizes, pixel_strides: Strides { row, col }, ..*self }
    }

    /// The strides of steps of this many rows and columns. One that is never taken may wrap.
    pub fn steps(&self, [rows, cols]: [usize; 2]) -> Strides {
        let Strides { row, col } = self.pixel_strides;
        Strides { row: row.wrapping_mul(rows as isize), col: col.wrapping_mul(cols as isize) }
    }

    /// The first image is this one, and its first channel is that one.
    pub fn from(&self, image: usize, channel: usize) -> Self {
        Self { origin: self.at(image, channel, [0, 0]), ..*self }
    }

    /// An area of this many channels, as images of their own.
    pub fn cropped(&self, [rows, cols]: &Area, channels: usize) -> Self {
        let part = self.part([rows.start, cols.start], [1, 1], [rows.len(), cols.len()]);
        Self { sizes: Sizes { channels, ..part.sizes }, ..part }
    }

    pub fn at(&self, image: usize, channel: usize, [row, col]: [usize; 2]) -> *mut u8 {
        let outer = image as isize * self.image_stride + channel as isize * self.channel_stride;
        self.origin.wrapping_offset(outer).wrapping_offset(self.pixel_strides.offset(row, col))
    }

    pub fn has_contiguous_channels(&self) -> bool {
        self.channel_stride == self.data.size() as isize
    }

    /// Whether one stride leads from each pixel to the next, across the ends of rows too.
    pub fn has_even_pixels(&self) -> bool {
        self.pixel_strides.row == self.pixel_strides.col.wrapping_mul(self.sizes.pixels[1] as isize)
    }

    pub fn has_contiguous_pixels(&self) -> bool {
        self.has_even_pixels() && self.pixel_strides.col == self.data.size() as isize
    }

    /// The strides of a matrix of pixels by channels.
    pub fn by_pixel(&self) -> Strides {
        Strides { row: self.pixel_strides.col, col: self.channel_stride }
    }

    /// One image of this size, of which only `area` exists: at `memory`, in NHWC order and with no gaps.
    pub fn slab(&self, memory: *mut u8, data: DataType, area: &Area, channels: usize) -> Self {
        let col = (channels * data.size()) as isize;
        let pixel_strides = Strides { row: col * area[1].len() as isize, col };
        Self {
            origin: memory.wrapping_offset(-pixel_strides.offset(area[0].start, area[1].start)),
            data,
            sizes: Sizes { images: 1, channels, ..self.sizes },
            image_stride: 0,
            channel_stride: data.size() as isize,
            pixel_strides,
        }
    }

    /// The matrices of pixels by channels that make up an area: each one's first pixel, and their height.
    pub fn runs(&self, [rows, cols]: &Area) -> (impl Iterator<Item = [usize; 2]> + use<>, usize) {
        let is_one = self.has_even_pixels() && cols.len() == self.sizes.pixels[1];
        let (rows_at_once, col) = (if is_one { rows.len().max(1) } else { 1 }, cols.start);
        let rows = if cols.is_empty() { 0..0 } else { rows.clone() };
        (rows.step_by(rows_at_once).map(move |row| [row, col]), rows_at_once * cols.len())
    }

    /// Copies the first image's `area` to a [slab](Images::slab) of the same type.
    ///
    /// # Safety
    /// The area and the slab's channels must lie within the image, and the slab must have been made for that area.
    pub unsafe fn copy_to(&self, engine: &Engine, slab: &Self, area: &Area) {
        let (runs, rows) = self.runs(area);
        let (channels, input, output) = (slab.sizes.channels, self.by_pixel(), slab.by_pixel());
        let pass = Pass { rows, cols: channels, input, output, ..Pass::default() };
        // SAFETY: each run lies within both.
        runs.for_each(|first| unsafe { copy(engine, self.data, &pass, self.at(0, 0, first), slab.at(0, 0, first)) });
    }
}
