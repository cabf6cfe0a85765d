//! Routines that write activations in a kernel's [`Form`](crate::inventory::Form).

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::convert::bf16_bits;
use super::target::Body;
use crate::inventory::Pass;

/// How one piece of a row is written.
pub(crate) trait Piece<const DEPTH: usize> {
    type From: Copy;
    type To;
    /// What stands in for depths past the end of the row.
    const PADDING: Self::From;

    unsafe fn write(values: &[Self::From; DEPTH], to: *mut Self::To);

    /// How much of a piece is written for a row that ends after `depth` of it.
    #[inline(always)]
    fn bytes(_depth: usize) -> usize {
        size_of::<Self::To>()
    }
}

/// The routine that writes each row piece by piece.
pub(crate) struct Stage<P, const DEPTH: usize>(PhantomData<P>);

impl<P: Piece<DEPTH>, const DEPTH: usize> Body for Stage<P, DEPTH> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let contiguous = pass.input.col == size_of::<P::From>() as isize;
        let in_place = if contiguous { pass.cols / DEPTH } else { 0 };
        let (mut gathered, mut last) = (core::mem::MaybeUninit::uninit(), core::mem::MaybeUninit::<P::To>::uninit());
        for row in 0..pass.rows {
            for piece in 0..pass.cols.div_ceil(DEPTH) {
                let depth = DEPTH.min(pass.cols - piece * DEPTH);
                // SAFETY: only the row's own elements are read, and its form has room for what is written.
                unsafe {
                    let from = input.offset(pass.input.offset(row, piece * DEPTH));
                    let to = output.offset(pass.output.offset(row, 0)).cast::<P::To>().add(piece);
                    let values = if piece < in_place {
                        &*from.cast()
                    } else {
                        let gathered = gathered.write([P::PADDING; DEPTH]);
                        if contiguous {
                            gathered.as_mut_ptr().copy_from_nonoverlapping(from.cast(), depth);
                        }
                        for index in 0..if contiguous { 0 } else { depth } {
                            gathered[index] = from.offset(index as isize * pass.input.col).cast::<P::From>().read();
                        }
                        &*gathered
                    };
                    P::write(values, if depth == DEPTH { to } else { last.as_mut_ptr() });
                    if depth < DEPTH {
                        to.cast::<u8>().copy_from_nonoverlapping(last.as_ptr().cast(), P::bytes(depth));
                    }
                }
            }
        }
    }
}

pub(crate) struct Bf16Pairs;

impl Piece<32> for Bf16Pairs {
    type From = f32;
    type To = [u16; 32];
    const PADDING: f32 = 0.0;

    #[inline(always)]
    unsafe fn write(values: &[f32; 32], to: *mut [u16; 32]) {
        let mut rounded = [0; 32];
        for index in 0..32 {
            rounded[index] = bf16_bits(values[index]);
        }
        // SAFETY: the caller has room.
        unsafe { to.write(rounded) }
    }

    #[inline(always)]
    fn bytes(depth: usize) -> usize {
        2 * depth.next_multiple_of(2)
    }
}

/// Bytes, with their top bit flipped if `FLIP` is 128: that moves them between the signed and the unsigned range.
pub(crate) struct ByteQuads<const FLIP: u8>;

impl<const FLIP: u8> Piece<32> for ByteQuads<FLIP> {
    type From = u8;
    type To = [u8; 32];
    const PADDING: u8 = FLIP;

    #[inline(always)]
    unsafe fn write(values: &[u8; 32], to: *mut [u8; 32]) {
        let mut flipped = *values;
        for index in 0..32 {
            flipped[index] ^= FLIP;
        }
        // SAFETY: the caller has room.
        unsafe { to.write(flipped) }
    }
}

pub(crate) struct WideQuads<const FLIP: u8>;

impl<const FLIP: u8> Piece<32> for WideQuads<FLIP> {
    type From = u8;
    type To = [u16; 32];
    const PADDING: u8 = FLIP;

    #[inline(always)]
    unsafe fn write(values: &[u8; 32], to: *mut [u16; 32]) {
        let mut wide = [0; 32];
        for index in 0..32 {
            wide[index] = u16::from(values[index & !3 | (index & 1) << 1 | (index & 2) >> 1] ^ FLIP);
        }
        // SAFETY: the caller has room.
        unsafe { to.write(wide) }
    }
}
