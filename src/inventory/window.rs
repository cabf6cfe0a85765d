//! The contracts of the routines that serve convolution and pooling. The rules of a [`Job`](super::Job) hold for all,
//! and no output overlaps an input.

use core::ops::Range;

use super::Strides;
use crate::types::CACHE_LINE;

/// The `f32`s of the widest vector.
const LINE: usize = CACHE_LINE / size_of::<f32>();

/// The post-ops that a routine fuses: what it does to each value in registers, before it stores it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct PostOps {
    /// For convolution: what is added to each channel, unless it is null.
    pub bias: *const f32,
    /// For convolution: the least and the greatest value after that. NaN stays NaN.
    pub bounds: [f32; 2],
    /// For rescaling: what its factors are divided by.
    pub divisor: f32,
}

impl PostOps {
    /// It changes nothing.
    pub const NONE: Self = Self { bias: core::ptr::null(), bounds: [f32::NEG_INFINITY, f32::INFINITY], divisor: 1.0 };
}

/// A window's way along one axis. Output `o` reads the inputs `o * stride + tap * dilation - before`, and skips those
/// that lie outside the input. The stride and the dilation are at least 1.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Slide {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: isize,
}

impl Slide {
    /// The inputs from a window's first tap to its last.
    #[inline(always)]
    pub(crate) fn extent(&self) -> usize {
        self.taps.saturating_sub(1) * self.dilation + 1
    }

    /// Where an output's window starts.
    #[inline(always)]
    pub(crate) fn start(&self, output: usize) -> isize {
        (output * self.stride) as isize - self.before
    }

    /// The taps of an output's window that lie within the input.
    #[inline(always)]
    pub(crate) fn taps_of(&self, output: usize) -> Range<usize> {
        let start = self.start(output);
        if start >= 0 && start as usize + self.extent() <= self.input {
            return 0..self.taps;
        }
        steps_within(-start, self.dilation, self.taps)
            ..steps_within(self.input as isize - start, self.dilation, self.taps)
    }

    /// Whether it has one window, whose taps are just the inputs.
    #[inline(always)]
    pub(crate) fn is_global(&self) -> bool {
        (self.taps, self.extent(), self.before, self.output) == (self.input, self.input, 0, 1)
    }

    /// Dilated windows share inputs only with those a multiple of some outputs away. This gives that number, and the
    /// taps by which each such window lies past the last.
    pub(crate) fn phases(&self) -> (usize, usize) {
        if self.dilation == 1 {
            return (1, self.stride);
        }
        let (mut common, mut rest) = (self.dilation, self.stride);
        while rest > 0 {
            (common, rest) = (rest, common % rest);
        }
        (self.dilation / common, self.stride / common)
    }
}

/// How many of the first `count` multiples of a step, from 0 on, are less than a distance.
#[inline(always)]
pub(crate) fn steps_within(distance: isize, step: usize, count: usize) -> usize {
    let distance = distance.max(0) as usize;
    // Dividing takes much of a small window's time.
    count.min(if step <= 2 { (distance + step - 1) >> (step - 1) } else { distance.div_ceil(step) })
}

/// Windows over NHWC images, whose channels are contiguous. Its pointers are the input, the weights and the output.
///
/// For each pixel and channel, the routine folds the taps that lie within the input, in row-major order. The input's
/// pointer is that of its pixel (0, 0), though only the rectangle that the windows span need exist.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Sweep {
    /// Down the rows and across the columns, with at least one output each. A window may have no taps.
    pub slides: [Slide; 2],
    /// An average is divided by the number of taps that lie within the inputs of these.
    pub counted: [Slide; 2],
    /// For an average: whether it is made of [several chains](crate::numerics::WIDE_CHAINS), and not one.
    pub is_wide: bool,
    /// At least 1, or for a routine on bytes at least 16.
    pub channels: usize,
    /// For a routine on bytes: whether they are `i8`.
    pub is_signed: bool,
    /// What it takes off each of them. Its weights and its output are `f32` all the same.
    pub zero_point: i32,
    /// From one pixel of the input to the next.
    pub input: Strides,
    /// From one tap's weights, which are contiguous too, to the next's. Pooling has none.
    pub weights: Strides,
    /// From one pixel of the output to the next.
    pub output: Strides,
    /// What is applied to each output before it is stored.
    pub post_ops: PostOps,
}

/// Windows over NCHW images, whose rows are contiguous. Its pointers are the input, the weights and the output.
///
/// It folds as a [`Sweep`] does, with padding that changes no result.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Planes {
    /// Down the rows and across the columns, with at least one input, tap and output each. Only the padding before
    /// the rows may be negative.
    pub slides: [Slide; 2],
    /// As in a [`Sweep`].
    pub counted: [Slide; 2],
    /// As in a [`Sweep`].
    pub is_wide: bool,
    /// Whether the output is too large for the caches, so that it pays to prefetch its lines.
    pub is_streamed: bool,
    /// At least 1.
    pub channels: usize,
    /// From one channel of the input to the next, and from one row to the next.
    pub input: Strides,
    /// The same for the output.
    pub output: Strides,
    /// From one tap's weights, one for each channel, to the next's. Pooling has none.
    pub weight_stride: isize,
    /// What is applied to each output before it is stored.
    pub post_ops: PostOps,
    /// The routine's own [`Planes::scratch_bytes`], on a cache line.
    pub scratch: *mut u8,
}

impl Planes {
    /// The inputs of a row that a routine on 512-bit vectors picks each vector of taps from.
    pub const PICKED_FROM: usize = 2 * LINE;

    /// Whether a routine that picks its taps reads the planes where they lie, for filters or else for pooling.
    pub(crate) fn has_small_squares(&self, is_weighted: bool) -> bool {
        let [down, across] = &self.slides;
        let is_small = |slide: &Slide| slide.extent().max(slide.stride) <= Self::PICKED_FROM;
        let has_code =
            || matches!((down.taps, down.phases().1, is_weighted), (2, _, false) | (3, 1 | 2, _) | (5, 1, true));
        down.taps == across.taps && !self.is_wide && is_small(down) && is_small(across) && has_code()
    }

    /// The planes that share each vector of such a routine, and the outputs that it has of each. Two halves leave fewer
    /// lanes empty in short rows, but take two stores.
    pub(crate) fn strips(&self) -> (usize, usize) {
        let across = &self.slides[1];
        let width = |planes: usize| {
            steps_within(
                (Self::PICKED_FROM / planes + 1) as isize - across.extent() as isize,
                across.stride,
                LINE / planes,
            )
        };
        let (whole, half) = (width(1), width(2));
        let is_halved =
            self.channels > 1 && half > 0 && 5 * across.output.div_ceil(half) < 8 * across.output.div_ceil(whole);
        if is_halved { (2, half) } else { (1, whole) }
    }

    /// Whether each plane is one row, which is one window of a maximum or a wide average. It then needs no scratch.
    #[inline(always)]
    pub(crate) fn is_global(&self, is_maximum: bool) -> bool {
        (is_maximum || self.is_wide)
            && self.slides[0].taps == 1
            && self.slides[0].is_global()
            && self.slides[1].is_global()
    }

    /// Any other plane is copied to scratch, each row as a run of columns for each remainder of the stride.
    /// This gives the `f32`s before the first such run, and those from each to the next, which hold the padding.
    pub(crate) fn margin_and_pitch(&self) -> (usize, usize) {
        let across = &self.slides[1];
        let (strides, before) =
            (|length: usize| steps_within(length as isize, across.stride, length), across.before as usize);
        let reach = across.output - 1 + strides(across.extent().saturating_sub(before)).max(1);
        (
            strides(before).next_multiple_of(LINE),
            reach.max(strides(before) + strides(across.input)).next_multiple_of(LINE),
        )
    }

    /// The rows that its windows cover, padding included.
    #[inline(always)]
    pub(crate) fn padded_rows(&self) -> usize {
        (self.slides[0].output - 1) * self.slides[0].stride + self.slides[0].extent()
    }

    /// The scratch that it needs, with the taps that averages count in one more run and for each row. It saturates.
    pub fn scratch_bytes(&self) -> usize {
        let (margin, pitch) = self.margin_and_pitch();
        let runs = self.padded_rows().saturating_mul(self.slides[1].stride).saturating_add(1);
        runs.saturating_mul(pitch)
            .saturating_add(margin + LINE + self.slides[0].output)
            .saturating_mul(size_of::<f32>())
    }
}

/// One of the two transforms of Winograd's F(2 x 2, 3 x 3), between tiles of an image and 16 matrices.
///
/// Its pointers are the source, null and the target. An image's is that of its pixel (0, 0), though only the pixels
/// of these tiles need exist. Each matrix has a row for each tile, in row-major order. Channels are contiguous in both.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Winograd {
    /// The rows and columns of tiles, which are two pixels apart.
    pub tiles: [usize; 2],
    /// The first tile's first pixel.
    pub corner: [isize; 2],
    /// The image's rows and columns. Pixels outside them are read as zeros, and are not written.
    pub size: [usize; 2],
    /// At least 1.
    pub channels: usize,
    /// From one pixel to the next.
    pub image: Strides,
    /// From one matrix to the next, and from one tile to the next.
    pub matrices: Strides,
    /// What the output's transform applies to each output before it is stored.
    pub post_ops: PostOps,
}
