//! The contract of routines that slide a window over each channel on its own.

use super::Strides;

/// One call of a depthwise convolution or a pooling, whose pointers are the input, the weights and the output.
///
/// For each pixel and channel, the routine folds the window's taps in row-major order. Every tap lies within the
/// input: callers cut an image into rectangles whose windows lose the same taps to the padding. Channels are contiguous
/// in all three operands, and the output overlaps neither of the others. The rules of a [`Job`](super::Job) hold too.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sweep {
    /// The rows and columns of the output, at least 1 each.
    pub pixels: [usize; 2],
    /// At least 1.
    pub channels: usize,
    /// The rows and columns of a window. It may have none.
    pub taps: [usize; 2],
    /// From one pixel's window to the next's.
    pub input: Strides,
    /// From one tap of a window to the next.
    pub tap: Strides,
    /// From one tap's weights to the next's. Pooling has none.
    pub weights: Strides,
    /// From one pixel of the output to the next.
    pub output: Strides,
    /// What an average divides its sum by.
    pub divisor: f32,
}
