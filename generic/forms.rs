//! Routines that write activations in a kernel's [`Form`](crate::inventory::Form).

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::convert::bf16_bits;
use super::target::Body;
use super::vector::Vector;
use super::words::Words;
use super::{ROUNDER, integer_bits};
use crate::inventory::{Group32, Group256, Pass};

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
        let in_place = if pass.input.col == size_of::<P::From>() as isize { pass.cols / DEPTH } else { 0 };
        let (mut gathered, mut last) = (core::mem::MaybeUninit::uninit(), core::mem::MaybeUninit::<P::To>::uninit());
        for row in 0..pass.rows {
            for piece in 0..pass.cols.div_ceil(DEPTH) {
                let depth = DEPTH.min(pass.cols - piece * DEPTH);
                // SAFETY: only the row's own elements are read, and its form has room for what is written.
                unsafe {
                    let from = input.offset(pass.input.offset(row, piece * DEPTH));
                    let to = output.offset(pass.output.offset(row, 0)).cast::<P::To>().add(piece);
                    if piece < in_place {
                        P::write(&*from.cast(), to);
                        continue;
                    }
                    let gathered = gathered.write([P::PADDING; DEPTH]);
                    for index in 0..depth {
                        gathered[index] = from.offset(index as isize * pass.input.col).cast::<P::From>().read();
                    }
                    P::write(gathered, last.as_mut_ptr());
                    to.cast::<u8>().copy_from_nonoverlapping(last.as_ptr().cast(), P::bytes(depth));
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

/// Rounds a group into `quants`. Returns its scale, and the sum of each 16 quants.
#[inline(always)]
unsafe fn round_group<W: Words, const DEPTH: usize, const PARTS: usize>(
    values: &[f32; DEPTH],
    quants: *mut u8,
) -> (f32, [i32; PARTS]) {
    /// 2⁻¹⁰⁰. Well below it, 127 over the magnitude would overflow.
    const SMALLEST: u32 = 27 << 23;
    // SAFETY: the caller vouches for the CPU, and has room for the quants.
    unsafe {
        // As integers, magnitudes keep their order, and NaN comes after infinity.
        let mut largest = W::splat(0);
        for vector in 0..DEPTH / W::LANES {
            largest = largest.max(W::load(values.as_ptr().add(vector * W::LANES).cast()).masked(0x7fff_ffff));
        }
        let largest = largest.max_lane();
        let (magnitude, mut sums) = (f32::from_bits(largest), [0; PARTS]);
        if largest < SMALLEST || !magnitude.is_finite() {
            quants.write_bytes(0, DEPTH);
            return (if largest < SMALLEST { 0.0 } else { f32::NAN }, sums);
        }

        let (inverse, rounder) = (W::Floats::splat(127.0 / magnitude), W::Floats::splat(ROUNDER));
        for part in 0..PARTS {
            let mut sum = W::splat(0);
            for vector in 0..16 / W::LANES {
                let first = 16 * part + vector * W::LANES;
                let rounded = W::from_bits(W::Floats::load(values.as_ptr().add(first)).mul(inverse).add(rounder));
                rounded.store_bytes(quants.add(first));
                sum = sum.add(rounded.sub(W::from_bits(rounder)));
            }
            sums[part] = integer_bits(sum.to_floats().sum());
        }
        (magnitude / 127.0, sums)
    }
}

/// Activations rounded to 8 bits, in groups of either length.
pub(crate) struct Groups<W>(PhantomData<W>);

impl<W: Words> Piece<32> for Groups<W> {
    type From = f32;
    type To = Group32;
    const PADDING: f32 = 0.0;

    #[inline(always)]
    unsafe fn write(values: &[f32; 32], to: *mut Group32) {
        // SAFETY: the caller has room for a group, each field of which is written.
        unsafe {
            let (scale, [first, second]) = round_group::<W, _, _>(values, (&raw mut (*to).quants).cast());
            let sum = first + second;
            (*to).scale = scale;
            (*to).offsets = [-8 * sum, -8 * first, -8 * second];
            (*to).scaled_sums = [scale * sum as f32, scale * first as f32, scale * second as f32];
        }
    }
}

impl<W: Words> Piece<256> for Groups<W> {
    type From = f32;
    type To = Group256;
    const PADDING: f32 = 0.0;

    #[inline(always)]
    unsafe fn write(values: &[f32; 256], to: *mut Group256) {
        // SAFETY: the caller has room for a group, each field of which is written.
        unsafe {
            let (scale, sums) = round_group::<W, _, 16>(values, (&raw mut (*to).quants).cast());
            (*to).scale = scale;
            for part in 0..16 {
                ((*to).offsets[part], (*to).sums_of_16[part]) = (-32 * sums[part], sums[part] as i16);
            }
            for pair in 0..8 {
                (*to).sums_of_32[pair] = (sums[2 * pair] + sums[2 * pair + 1]) as i16;
            }
        }
    }
}
