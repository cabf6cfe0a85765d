//! The contracts of the routines that serve convolution and pooling. The rules of a [`Job`](super::Job) hold for all,
//! and no output overlaps an input.

use core::ops::Range;

use super::Strides;
use crate::buffer::CACHE_LINE;

/// The `f32`s of the widest vector.
const LINE: usize = CACHE_LINE / size_of::<f32>();

/// What happens to a window's value before it is stored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Ending {
    /// For convolution: what is added to each channel, unless it is null.
    pub bias: *const f32,
    /// For convolution: the least and the greatest value after that. NaN stays NaN.
    pub bounds: [f32; 2],
    /// For an average: what its sum is divided by.
    pub divisor: f32,
}

impl Ending {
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
        steps_within(-start, self.dilation, self.taps)
            ..steps_within(self.input as isize - start, self.dilation, self.taps)
    }
}

/// How many of the first `count` multiples of a step, from 0 on, are less than a distance.
#[inline(always)]
pub(crate) fn steps_within(distance: isize, step: usize, count: usize) -> usize {
    let distance = distance.max(0) as usize;
    // Dividing takes much of a small window's time.
    count.min(if step <= 2 { (distance + step - 1) >> (step - 1) } else { distance.div_ceil(step) })
}

/// Windows over images whose channels are contiguous. Its pointers are the input, the weights and the output.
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
    /// The last step. Its divisor is not used.
    pub ending: Ending,
}

/// Windows over images whose rows are contiguous. Its pointers are the input, the weights and the output.
///
/// It folds as a [`Sweep`] does, with padding that changes no result. Each pair is for rows, then columns.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Planes {
    /// At least 1.
    pub channels: usize,
    /// The pixels of the input, at least 1 each way.
    pub input_size: [usize; 2],
    /// The pixels of the output, at least 1 each way.
    pub output_size: [usize; 2],
    /// At least 1 each way.
    pub taps: [usize; 2],
    /// From one window to the next: 1 or 2 along a row.
    pub strides: [usize; 2],
    /// From one tap to the next.
    pub dilations: [usize; 2],
    /// The padding before the first window's first input. Only that of rows may be negative.
    pub before: [isize; 2],
    /// From one channel of the input to the next, and from one row to the next.
    pub input: Strides,
    /// The same for the output.
    pub output: Strides,
    /// From one tap's weights, one for each channel, to the next's. Pooling has none.
    pub weight_stride: isize,
    /// The last step.
    pub ending: Ending,
    /// The routine's own [`Planes::scratch_bytes`], on a cache line.
    pub scratch: *mut u8,
}

impl Planes {
    /// The routine copies a plane to scratch, each row as its even columns and then its odd ones if the stride is 2.
    /// This gives the `f32`s before the first such run, and those from each to the next, which hold the padding.
    #[inline(always)]
    pub(crate) fn margin_and_pitch(&self) -> (usize, usize) {
        let halve = |length: usize| (length + self.strides[1] - 1) >> (self.strides[1] - 1);
        let (before, extent) = (self.before[1] as usize, (self.taps[1] - 1) * self.dilations[1] + 1);
        let reach = self.output_size[1] - 1 + halve(extent.saturating_sub(before));
        (
            halve(before).next_multiple_of(LINE),
            reach.max(halve(before) + halve(self.input_size[1])).next_multiple_of(LINE),
        )
    }

    /// The rows that its windows cover, padding included.
    #[inline(always)]
    pub(crate) fn padded_rows(&self) -> usize {
        (self.output_size[0] - 1) * self.strides[0] + (self.taps[0] - 1) * self.dilations[0] + 1
    }

    /// The scratch that it needs. It saturates.
    pub fn scratch_bytes(&self) -> usize {
        let (margin, pitch) = self.margin_and_pitch();
        let runs = self.padded_rows().saturating_mul(self.strides[1]);
        runs.saturating_mul(pitch).saturating_add(margin + LINE).saturating_mul(size_of::<f32>())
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
    /// The last step of the output's transform.
    pub ending: Ending,
}
