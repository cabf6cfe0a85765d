//! Copies of the short runs and the small matrices that images are cut into.

use super::image::{CHANNEL, COL, Image, ROW};
use crate::engine::Engine;
use crate::generic::tile::opaque;
use crate::types::{DataType, Strides};
use crate::view::{RawMatrix, require};

/// The bytes that every architecture moves at once.
const CHUNK: usize = 16;
/// A run of more bytes repays a call.
const SHORT_RUN: usize = 192;

/// Copies between any strides. The two must not overlap.
#[inline(always)]
pub(super) fn copy(engine: &Engine, from: &Image<'_>, to: &Image<'_>) {
    require((from.data, from.dims) == (to.data, to.dims));
    let (mut from, mut to) = (*from, *to);
    if from.is_empty() {
        return;
    }
    let is_nhwc = from.is_nhwc() && to.is_nhwc();
    if is_nhwc && from.is_joinable(COL, CHANNEL) && to.is_joinable(COL, CHANNEL) {
        (from, to) = (from.joined(COL, CHANNEL), to.joined(COL, CHANNEL));
    }
    let bytes = from.channels() * from.data.size();
    if is_nhwc && (bytes <= SHORT_RUN || from.data != DataType::F32) {
        let (source, target) = ((from.origin(), from.strides_of(ROW, COL)), (to.origin_mut(), to.strides_of(ROW, COL)));
        // SAFETY: each pixel of both views has these contiguous bytes.
        unsafe { Grid::new(from.pixels(), source, target).copy(bytes) }
    } else {
        copy_lines(engine, from, to);
    }
}

/// Copies as few matrices of pixels by channels as it can.
#[inline(never)]
fn copy_lines(engine: &Engine, mut from: Image<'_>, mut to: Image<'_>) {
    if from.has_even_pixels() && to.has_even_pixels() {
        return copy_matrix(engine, from.by_pixel(), to.by_pixel());
    }
    // Each takes the longer side, unless that would spoil a transposition.
    let ([rows, cols], is_transposed) = (from.pixels(), from.is_contiguous(COL) && !from.is_nhwc());
    if cols < rows.min(if is_transposed { 2 } else { CHUNK }) {
        (from, to) = (from.axes([COL, ROW, CHANNEL]), to.axes([COL, ROW, CHANNEL]));
    }
    (0..from.dims[ROW]).for_each(|row| copy_matrix(engine, from.line(row), to.line(row)));
}

/// The same for a matrix, which must not be empty.
#[inline]
pub(super) fn copy_matrix(engine: &Engine, from: RawMatrix<'_>, to: RawMatrix<'_>) {
    require((from.data, from.dims) == (to.data, to.dims) && !from.is_empty());
    let ([rows, cols], size, input, output) = (from.dims, from.data.size(), from.job_strides(), to.job_strides());
    let (is_contiguous, source, target) =
        (from.is_contiguous(1) && to.is_contiguous(1), from.origin(), to.origin_mut());
    // SAFETY: each arm moves just the elements of both views.
    unsafe {
        match size {
            _ if is_contiguous && (size < 4 || cols * size <= SHORT_RUN) => {
                Grid::new([rows, 1], (source, input), (target, output)).copy(cols * size)
            }
            4 if is_contiguous || rows.min(cols) >= 4 => engine.copy(from, to),
            1 if rows.min(cols) >= CHUNK / 2 => engine.copy(from, to),
            _ => Grid::new([rows, cols], (source, input), (target, output)).copy(size),
        }
    }
}

/// Pixels that each have one contiguous run to copy.
#[derive(Clone, Copy)]
struct Grid {
    pixels: [usize; 2],
    from: (*const u8, Strides),
    to: (*mut u8, Strides),
}

impl Grid {
    /// With the longer side as columns.
    #[inline(always)]
    fn new([rows, cols]: [usize; 2], from: (*const u8, Strides), to: (*mut u8, Strides)) -> Self {
        match cols >= rows.min(CHUNK) {
            true => Self { pixels: [rows, cols], from, to },
            false => Self { pixels: [cols, rows], from: (from.0, from.1.transposed()), to: (to.0, to.1.transposed()) },
        }
    }

    /// # Safety
    /// Runs of `len` bytes, at least 1, must be valid on both sides, and must not overlap.
    unsafe fn copy(self, len: usize) {
        /// Copies each run as a first piece and a last, which may overlap. Pieces of a constant size are a few moves.
        macro_rules! ends {
            ($first:literal, $last:literal) => {
                self.each(|from, to| {
                    from.copy_to_nonoverlapping(to, $first);
                    from.add(len - $last).copy_to_nonoverlapping(to.add(len - $last), $last);
                })
            };
        }
        // SAFETY: each arm's pieces lie within a run.
        unsafe {
            match len {
                1 => ends!(1, 0),
                2..4 => ends!(2, 2),
                4 => ends!(4, 0),
                5..=8 => ends!(4, 4),
                9..=16 => ends!(8, 8),
                17..=32 => ends!(16, 16),
                33..=48 => ends!(32, 16),
                49..=64 => ends!(32, 32),
                65..=96 => ends!(64, 32),
                97..=128 => ends!(64, 64),
                129..=SHORT_RUN => ends!(128, 64),
                _ => self.each(|from, to| from.copy_to_nonoverlapping(to, len)),
            }
        }
    }

    #[inline(always)]
    fn each(self, copy: impl Fn(*const u8, *mut u8)) {
        for row in 0..self.pixels[0] {
            let mut from = self.from.0.wrapping_offset((row as isize).wrapping_mul(self.from.1.row));
            let mut to = self.to.0.wrapping_offset((row as isize).wrapping_mul(self.to.1.row));
            let mut left = self.pixels[1];
            while left > 0 {
                copy(from, to);
                // Behind a compiler barrier, since unrolling this loop would only add code.
                left = opaque(left - 1);
                (from, to) = (from.wrapping_offset(self.from.1.col), to.wrapping_offset(self.to.1.col));
            }
        }
    }
}
