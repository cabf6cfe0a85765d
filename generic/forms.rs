//! Routines that write activations in a kernel's [`Form`](crate::inventory::Form), element by element.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::convert::bf16_bits;
use super::target::Body;
use super::tile::{compiler_barrier, opaque};
use crate::inventory::Pass;

/// The depths that are written in vectors at a time.
const PIECE: usize = 32;

/// How a form is made from activations.
pub(crate) trait Elements {
    type From: Copy;
    type To: Copy + Default;
    /// A row is padded with zeros to a multiple of this depth.
    const PADDING: usize = PIECE;
    /// Depths change places only within runs of this many.
    const RUN: usize = 1;

    fn convert(value: Self::From) -> Self::To;

    #[inline(always)]
    fn place(depth: usize) -> usize {
        depth
    }
}

/// The routine that writes each row.
pub(crate) struct Stage<E>(PhantomData<E>);

impl<E: Elements> Body for Stage<E> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let (step, size) = (pass.input.col, size_of::<E::To>() as isize);
        let (rows, cols) = pass.flattened([step, 0, size]);
        let in_pieces = if step == size_of::<E::From>() as isize && cols >= 4 { cols - cols % E::RUN } else { 0 };
        for row in 0..rows {
            // SAFETY: only the row's own elements are read, and its form has room for them and their padding.
            unsafe {
                let from = input.offset(pass.input.offset(row, 0)).cast::<E::From>();
                let to = output.offset(pass.output.offset(row, 0)).cast::<E::To>();
                if !cols.is_multiple_of(E::PADDING) {
                    // Behind a compiler barrier, or compilers merge this store with what follows into a call.
                    compiler_barrier(to.add(cols - cols % E::PADDING)).cast_mut().write_bytes(0, E::PADDING);
                }
                match in_pieces {
                    0 => {}
                    1..8 => Self::pieces::<4>(from, to, in_pieces),
                    8..PIECE => Self::pieces::<8>(from, to, in_pieces),
                    _ => Self::pieces::<PIECE>(from, to, in_pieces),
                }
                let mut depth = in_pieces;
                while depth < cols {
                    to.add(E::place(depth)).write(E::convert(from.byte_offset(depth as isize * step).read()));
                    depth = opaque(depth + 1);
                }
            }
        }
    }
}

impl<E: Elements> Stage<E> {
    /// Writes at least `N` depths, `N` at a time. The last piece overlaps the one before.
    #[inline(always)]
    unsafe fn pieces<const N: usize>(from: *const E::From, to: *mut E::To, depths: usize) {
        let mut done = 0;
        while done < depths {
            let (start, mut converted) = (done.min(depths - N), [E::To::default(); N]);
            // SAFETY: the piece lies within the caller's depths, on both sides.
            unsafe {
                let values = from.add(start).cast::<[E::From; N]>().read();
                for depth in 0..N {
                    converted[E::place(depth)] = E::convert(values[depth]);
                }
                to.add(start).cast::<[E::To; N]>().write(converted);
            }
            done = opaque(done + N);
        }
    }
}

pub(crate) struct Bf16Pairs;

impl Elements for Bf16Pairs {
    type From = f32;
    type To = u16;
    const PADDING: usize = 2;

    #[inline(always)]
    fn convert(value: f32) -> u16 {
        bf16_bits(value)
    }
}

/// Bytes, with their top bit flipped if `FLIP` is 128: that moves them between the signed and the unsigned range.
pub(crate) struct ByteQuads<const FLIP: u8, const PADDING: usize>;

impl<const FLIP: u8, const PADDING: usize> Elements for ByteQuads<FLIP, PADDING> {
    type From = u8;
    type To = u8;
    const PADDING: usize = PADDING;

    #[inline(always)]
    fn convert(value: u8) -> u8 {
        value ^ FLIP
    }
}

pub(crate) struct WideQuads<const FLIP: u8>;

impl<const FLIP: u8> Elements for WideQuads<FLIP> {
    type From = u8;
    type To = u16;
    const RUN: usize = 4;

    #[inline(always)]
    fn convert(value: u8) -> u16 {
        u16::from(value ^ FLIP)
    }

    #[inline(always)]
    fn place(depth: usize) -> usize {
        depth & !3 | (depth & 1) << 1 | (depth & 2) >> 1
    }
}
