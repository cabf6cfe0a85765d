//! Copies of the short runs and the small matrices that images are cut into.

use core::mem::MaybeUninit;
use core::ptr;

use super::tasks::even;
use crate::generic::tile::opaque;
use crate::inventory::{Operation, Pass, Strides};
use crate::types::CACHE_LINE;
use crate::{DataType, Engine};

/// The bytes that every architecture moves at once.
const CHUNK: usize = 16;
const HALF: usize = CHUNK / 2;
/// Rows that lie a multiple of this apart evict one another from the nearest cache, so they are moved in whole lines.
const CROWDED_STRIDE: isize = 1024;
/// A run of more bytes repays a call.
const SHORT_RUN: usize = 192;

/// Pixels that each have one run to copy, with the longer side as columns.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pixels: [usize; 2],
    from: (*const u8, Strides),
    to: (*mut u8, Strides),
}

impl Grid {
    pub fn new([rows, cols]: [usize; 2], from: (*const u8, Strides), to: (*mut u8, Strides)) -> Self {
        match cols >= rows.min(CHUNK) {
            true => Self { pixels: [rows, cols], from, to },
            false => Self { pixels: [cols, rows], from: (from.0, from.1.transposed()), to: (to.0, to.1.transposed()) },
        }
    }

    /// Makes each run contiguous, whose `len` elements are `step` bytes apart.
    ///
    /// # Safety
    /// All runs must be valid on both sides, not empty, and must not overlap.
    pub unsafe fn copy(self, engine: &Engine, data: DataType, len: usize, step: isize) {
        let size = data.size();
        // SAFETY: the caller's promises are the same.
        unsafe {
            if step == size as isize && (len * size <= SHORT_RUN || data != DataType::F32) {
                return self.copy_bytes(len * size);
            }
            let (input, output) =
                (Strides { row: self.from.1.col, col: step }, Strides { row: self.to.1.col, col: size as isize });
            let pass = Pass { rows: self.pixels[1], cols: len, input, output, ..Pass::default() };
            for row in 0..self.pixels[0] {
                copy(
                    engine,
                    data,
                    &pass,
                    self.from.0.offset(self.from.1.offset(row, 0)),
                    self.to.0.offset(self.to.1.offset(row, 0)),
                );
            }
        }
    }

    /// Copies contiguous runs.
    ///
    /// # Safety
    /// As for [`Grid::copy`].
    pub unsafe fn copy_bytes(self, len: usize) {
        // SAFETY: each arm's pieces lie within a run.
        unsafe {
            match len {
                1 => self.each(|from, to| piece::<1>(from, to, 0)),
                2..4 => self.ends::<2, 2>(len),
                4 => self.each(|from, to| piece::<4>(from, to, 0)),
                5..=8 => self.ends::<4, 4>(len),
                9..=16 => self.ends::<8, 8>(len),
                17..=32 => self.ends::<16, 16>(len),
                33..=48 => self.ends::<32, 16>(len),
                49..=64 => self.ends::<32, 32>(len),
                65..=96 => self.ends::<64, 32>(len),
                97..=128 => self.ends::<64, 64>(len),
                129..=SHORT_RUN => self.ends::<128, 64>(len),
                _ => self.each(|from, to| from.copy_to_nonoverlapping(to, len)),
            }
        }
    }

    /// Copies each run as a first piece and a last, which may overlap.
    unsafe fn ends<const FIRST: usize, const LAST: usize>(self, len: usize) {
        // SAFETY: neither piece is longer than the caller's runs.
        self.each(|from, to| unsafe {
            piece::<FIRST>(from, to, 0);
            piece::<LAST>(from, to, len - LAST);
        })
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

#[inline(always)]
unsafe fn piece<const SIZE: usize>(from: *const u8, to: *mut u8, at: usize) {
    // SAFETY: the caller has these bytes on both sides.
    unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), SIZE) }
}

/// Copies a matrix between any strides.
///
/// # Safety
/// Both matrices must be valid for the pass, which must not be empty, and they must not overlap.
pub(super) unsafe fn copy(engine: &Engine, data: DataType, pass: &Pass, from: *const u8, to: *mut u8) {
    let (Pass { rows, cols, input, output, .. }, size) = (*pass, data.size());
    let (is_contiguous, bytes) = ((input.col, output.col) == (size as isize, size as isize), cols * size);
    // SAFETY: the caller's promises are the same.
    unsafe {
        match (size, input, output) {
            _ if is_contiguous && (size < 4 || bytes <= SHORT_RUN) => {
                Grid::new([rows, 1], (from, input), (to, output)).copy_bytes(bytes)
            }
            (4, ..) if is_contiguous || rows.min(cols) >= 4 => {
                engine.routine(Operation::Copy, DataType::F32)(pass, from, ptr::null(), to)
            }
            (1, Strides { row: 1, .. }, Strides { col: 1, .. })
                if try_transpose_bytes([cols, rows], (from, input.col), (to, output.row)) => {}
            (1, Strides { col: 1, .. }, Strides { row: 1, .. })
                if try_transpose_bytes([rows, cols], (from, input.row), (to, output.col)) => {}
            _ => Grid::new([rows, cols], (from, input), (to, output)).copy_bytes(size),
        }
    }
}

/// Transposes bytes between two matrices of contiguous rows, each with its stride, unless they are too small to gain.
/// The source has these sizes.
unsafe fn try_transpose_bytes(
    sizes @ [rows, cols]: [usize; 2],
    from: (*const u8, isize),
    to: (*mut u8, isize),
) -> bool {
    let transpose = match (rows, cols) {
        (CHUNK.., CHUNK..) => transpose::<CHUNK, CHUNK>,
        (HALF.., CHUNK..) => transpose::<HALF, CHUNK>,
        (CHUNK.., HALF..) => transpose::<CHUNK, HALF>,
        _ => return false,
    };
    // SAFETY: the caller's promises are the same, and each square lies within both matrices and fits the buffer.
    unsafe {
        let is_crowded = |stride: isize, rows: usize| stride % CROWDED_STRIDE == 0 && rows >= CHUNK;
        if !is_crowded(from.1, rows) && !is_crowded(to.1, cols) {
            transpose(sizes, from, to);
            return true;
        }
        let mut buffer = MaybeUninit::<[[u8; CACHE_LINE]; CACHE_LINE]>::uninit();
        let buffer = (buffer.as_mut_ptr().cast::<u8>(), CACHE_LINE as isize);
        let square @ [height, width] = sizes.map(|length| even(length, CACHE_LINE).next_multiple_of(CHUNK).min(length));
        let lines = |stride| Strides { row: stride, col: 0 };
        squares(sizes, square, from, to, |source, target| {
            if is_crowded(from.1, rows) {
                Grid::new([height, 1], (source, lines(from.1)), (buffer.0, lines(buffer.1))).copy_bytes(width);
                transpose(square, (buffer.0, buffer.1), (target, to.1));
            } else {
                transpose(square, (source, from.1), buffer);
                Grid::new([width, 1], (buffer.0, lines(buffer.1)), (target, lines(to.1))).copy_bytes(height);
            }
        });
    }
    true
}

/// Visits the parts of a source, with their places in its transpose. A last one is moved back to overlap the one before.
#[inline(always)]
fn squares(
    sizes: [usize; 2],
    square: [usize; 2],
    from: (*const u8, isize),
    to: (*mut u8, isize),
    visit: impl Fn(*const u8, *mut u8),
) {
    let starts =
        |axis: usize| (0..sizes[axis]).step_by(square[axis]).map(move |start| start.min(sizes[axis] - square[axis]));
    for top in starts(0) {
        for left in starts(1) {
            let source = from.0.wrapping_offset(top as isize * from.1).wrapping_add(left);
            visit(source, to.0.wrapping_offset(left as isize * to.1).wrapping_add(top));
        }
    }
}

unsafe fn transpose<const ROWS: usize, const COLS: usize>(
    sizes: [usize; 2],
    from: (*const u8, isize),
    to: (*mut u8, isize),
) {
    // SAFETY: each block lies within the source, and its transpose within the target.
    squares(sizes, [ROWS, COLS], from, to, |source, target| unsafe {
        transpose_block::<ROWS, COLS>((source, from.1), (target, to.1))
    });
}

#[inline(never)]
unsafe fn transpose_block<const ROWS: usize, const COLS: usize>(from: (*const u8, isize), to: (*mut u8, isize)) {
    // SAFETY: the caller has the block on both sides.
    let mut block: [[u8; COLS]; ROWS] =
        core::array::from_fn(|row| unsafe { from.0.offset(row as isize * from.1).cast::<[u8; COLS]>().read() });
    // A perfect shuffle, done once for each bit of a row's number, is a transposition. Compilers make vectors of it.
    for _ in 0..ROWS.ilog2() {
        let before = block;
        let ((upper, lower), after) = (before.as_flattened().split_at(ROWS * COLS / 2), block.as_flattened_mut());
        for index in 0..upper.len() {
            (after[2 * index], after[2 * index + 1]) = (upper[index], lower[index]);
        }
    }
    for (row, bytes) in block.as_flattened().as_chunks::<ROWS>().0.iter().enumerate() {
        // SAFETY: as above.
        unsafe { to.0.offset(row as isize * to.1).cast::<[u8; ROWS]>().write(*bytes) };
    }
}
