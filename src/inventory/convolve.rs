//! The contract of the routine that sums whole windows of a dense convolution.

use super::{Bias, Rescale, Strides, Upcoming};

/// One call of [`Operation::Convolve`](super::Operation::Convolve), whose pointers are the first pixel's window, the
/// first panel of filters and the first sum. The rules of a [`Job`](super::Job) hold too.
///
/// It counts in words of four bytes: an `f32`, or four `u8`s that meet four `i8` weights. For each pixel and filter it
/// sums the products of all runs' words, in order and from zero. Only those words need exist, so a window may start
/// outside the input.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Convolve {
    /// At least 1. They are counted row by row.
    pub pixels: usize,
    /// The pixels of a row, at least 1.
    pub width: usize,
    /// From one pixel's window to the next's.
    pub input: Strides,
    /// From one pixel's sums, which are contiguous through all groups, to the next's.
    pub output: Strides,
    /// What is read of each window. There may be none.
    pub runs: *const [Run],
    /// From one word of a run's input to the next.
    pub step: isize,
    /// Of one group, at least 1. Each group's start a panel.
    pub filters: usize,
    /// From one panel to the next, and from one line to the next within it. A line has a word for each of 16 filters.
    pub panels: Strides,
    /// At least 1.
    pub groups: usize,
    /// From one group's input to the next's.
    pub group_stride: isize,
    /// Only for `f32` sums: whether they are added to those of earlier runs.
    pub accumulate: bool,
    /// Only for `f32` sums, and never with `accumulate`. It has a value for each filter of all groups.
    pub bias: Bias,
    /// Only for integer sums, and otherwise null: how they become the bytes that are stored in their place. Its tokens
    /// share their terms, and it has a column for each filter of all groups. Its sizes and strides are not read.
    pub rescale: *const Rescale,
    /// The weights to prefetch. It is only a hint, whose tokens are the pixels.
    pub prefetch: Upcoming,
}

/// Words of a window that lie evenly in the input, and whose weights are lines that follow one another.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Run {
    /// From the window to the first word.
    pub input: isize,
    /// From the start of a panel to the first line.
    pub weights: isize,
    /// At least 1.
    pub words: usize,
}
