//! The copy of bytes between any strides, which transposes in vectors.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]
#![allow(unused_assignments, reason = "the last iteration of an unrolled loop steps its pointers too")]

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use crate::generic::convert::{CopyBytes, CopyRows};
use crate::generic::target::Body;
use crate::generic::tile::compiler_barrier;
use crate::generic::vector::{GROUP_BYTES, Vector};
use crate::generic::words::Words;
use crate::inventory::Pass;
use crate::types::CACHE_LINE;

/// The side of a square that every architecture's shuffles transpose.
const SIDE: usize = GROUP_BYTES;
const HALF: usize = SIDE / 2;

/// The first byte of a matrix whose rows are contiguous, and the stride of those.
type Rows = (*mut u8, isize);

pub(crate) struct ByteCopy<W>(PhantomData<W>);

impl<W: Words> Body for ByteCopy<W> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        let (sizes, from, to) = match (pass.input, pass.output) {
            (from, to) if from.col == 1 && to.row == 1 => ([pass.rows, pass.cols], from.row, to.col),
            (from, to) if from.row == 1 && to.col == 1 => ([pass.cols, pass.rows], from.col, to.row),
            _ => ([0, 0], 0, 0),
        };
        // SAFETY: the source has these sizes, and the target their transpose.
        unsafe {
            if sizes[0].min(sizes[1]) >= HALF && sizes[0].max(sizes[1]) >= SIDE {
                Self::transpose(sizes, (input.cast_mut(), from), (output, to));
            } else {
                CopyRows::<CopyBytes>::run(pass, input, operand, output);
            }
        }
    }
}

/// The corners of the blocks that cover a matrix. A last one is moved back to overlap the one before.
macro_rules! for_each_block {
    (($top:ident, $left:ident) in $sizes:expr, by $block:expr => $body:block) => {{
        let ([rows, cols], [height, width]): ([usize; 2], [usize; 2]) = ($sizes, $block);
        for down in 0..rows.div_ceil(height) {
            for across in 0..cols.div_ceil(width) {
                let ($top, $left) = ((down * height).min(rows - height), (across * width).min(cols - width));
                $body
            }
        }
    }};
}

#[inline(always)]
fn at((first, stride): Rows, row: usize, col: usize) -> Rows {
    (first.wrapping_offset(row as isize * stride).wrapping_add(col), stride)
}

impl<W: Words> ByteCopy<W> {
    /// Whether a register holds several squares side by side.
    const IS_WIDE: bool = size_of::<W>() > SIDE && !W::EMULATED;

    #[inline(always)]
    unsafe fn transpose(sizes @ [rows, cols]: [usize; 2], from: Rows, to: Rows) {
        /// Rows that lie a multiple of this apart evict one another from the L1 cache, so they are moved in whole lines.
        const CROWDED_STRIDE: isize = 1024;
        let is_crowded = |stride: isize, rows: usize| stride % CROWDED_STRIDE == 0 && rows >= SIDE;
        let stages_source = is_crowded(from.1, rows) && cols >= CACHE_LINE;
        let stages_target = !stages_source && is_crowded(to.1, cols) && rows >= CACHE_LINE;
        let square @ [height, width] =
            if stages_source || stages_target { sizes.map(|length| length.min(CACHE_LINE)) } else { sizes };
        let mut buffer = MaybeUninit::<[[u8; CACHE_LINE]; CACHE_LINE]>::uninit();
        let buffer = (buffer.as_mut_ptr().cast::<u8>(), CACHE_LINE as isize);
        // SAFETY: each square lies within both matrices, and a staged one fits the buffer.
        unsafe {
            for_each_block!((top, left) in sizes, by square => {
                let (from, to) = (at(from, top, left), at(to, left, top));
                for row in 0..if stages_source { height } else { 0 } {
                    at(buffer, row, 0).0.copy_from_nonoverlapping(at(from, row, 0).0, CACHE_LINE);
                }
                Self::blocks(square, if stages_source { buffer } else { from }, if stages_target { buffer } else { to });
                for row in 0..if stages_target { width } else { 0 } {
                    at(to, row, 0).0.copy_from_nonoverlapping(at(buffer, row, 0).0, CACHE_LINE);
                }
            });
        }
    }

    /// Transposes by the largest blocks that fit.
    #[inline(always)]
    unsafe fn blocks(sizes @ [rows, cols]: [usize; 2], from: Rows, to: Rows) {
        // SAFETY: each block lies within the source, and its transpose within the target.
        unsafe {
            if const { Self::IS_WIDE } {
                if rows >= size_of::<W>() && cols >= SIDE {
                    return for_each_block!((top, left) in sizes, by [size_of::<W>(), SIDE] => {
                        Self::wide_block::<true>(at(from, top, left), at(to, left, top));
                    });
                } else if cols >= size_of::<W>() && rows >= SIDE {
                    return for_each_block!((top, left) in sizes, by [SIDE, size_of::<W>()] => {
                        Self::wide_block::<false>(at(from, top, left), at(to, left, top));
                    });
                }
            }
            match (rows, cols) {
                (SIDE.., SIDE..) => narrow_blocks::<SIDE, SIDE>(sizes, from, to),
                (_, SIDE..) => narrow_blocks::<HALF, SIDE>(sizes, from, to),
                _ => narrow_blocks::<SIDE, HALF>(sizes, from, to),
            }
        }
    }

    /// Transposes a square in each group of a register. They lie below one another if it `IS_TALL`, and else side by side.
    #[inline(always)]
    unsafe fn wide_block<const IS_TALL: bool>(from: Rows, to: Rows) {
        // SAFETY: the caller has the block on both sides.
        unsafe {
            let (mut rows, mut source, mut target) = ([W::splat(0); SIDE], from.0.cast_const(), to.0);
            unrolled!(for W, row in 0..SIDE, of at most [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => {
                rows[row] = match IS_TALL {
                    true => W::from_bits(Vector::load_groups(source.cast(), SIDE as isize * from.1)),
                    false => W::load(source),
                };
                // Behind a compiler barrier, or the compiler would work out every address beforehand, and spill them.
                source = compiler_barrier(source.wrapping_offset(from.1));
            });
            // A perfect shuffle, done once for each bit of a row's number, is a transposition.
            unrolled!(for W, _round in 0..SIDE.ilog2() as usize, of at most [0 1 2 3] => {
                let before = rows;
                unrolled!(for W, pair in 0..HALF, of at most [0 1 2 3 4 5 6 7] => {
                    [rows[2 * pair], rows[2 * pair + 1]] = before[pair].zip_bytes(before[pair + HALF]);
                });
            });
            unrolled!(for W, row in 0..SIDE, of at most [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => {
                if IS_TALL {
                    rows[row].store(target);
                }
                for group in 0..if IS_TALL { 0 } else { size_of::<W>() / SIDE } {
                    let place = at((target, to.1), group * SIDE, 0).0.cast::<<W::Floats as Vector>::Narrow>();
                    place.write_unaligned(rows[row].bits_as_floats().group(group));
                }
                target = compiler_barrier(target.wrapping_offset(to.1)).cast_mut();
            });
        }
    }
}

/// In plain Rust, of which compilers make 16-byte shuffles. All targets share the code.
#[inline(never)]
unsafe fn narrow_blocks<const ROWS: usize, const COLS: usize>(sizes: [usize; 2], from: Rows, to: Rows) {
    // SAFETY: each block lies within the source, and its transpose within the target.
    for_each_block!((top, left) in sizes, by [ROWS, COLS] => { unsafe { narrow_block::<ROWS, COLS>(at(from, top, left), at(to, left, top)) } });
}

#[inline(never)]
unsafe fn narrow_block<const ROWS: usize, const COLS: usize>(from: Rows, to: Rows) {
    // SAFETY: the caller has the block on both sides.
    let mut block: [[u8; COLS]; ROWS] =
        core::array::from_fn(|row| unsafe { at(from, row, 0).0.cast::<[u8; COLS]>().read() });
    for _ in 0..ROWS.ilog2() {
        let before = block;
        let ((upper, lower), after) = (before.as_flattened().split_at(ROWS * COLS / 2), block.as_flattened_mut());
        for index in 0..upper.len() {
            (after[2 * index], after[2 * index + 1]) = (upper[index], lower[index]);
        }
    }
    for (row, bytes) in block.as_flattened().as_chunks::<ROWS>().0.iter().enumerate() {
        // SAFETY: as above.
        unsafe { at(to, row, 0).0.cast::<[u8; ROWS]>().write(*bytes) };
    }
}
