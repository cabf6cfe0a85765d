//! Routines that change the type of each element. Most are plain loops over a chunk, which compilers vectorise well.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use half::f16;

use super::ROUNDER;
use super::target::Body;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::Pass;

/// The elements that are converted at once.
const CHUNK: usize = 16;

/// The arithmetic of one conversion.
pub(crate) trait Conversion {
    type From: Copy;
    type To: Copy;
    /// Of the operand, if there is one.
    type Operand: Copy + Default;

    fn one(x: Self::From, y: Self::Operand, scalars: [f64; 2]) -> Self::To;

    /// Converts a chunk. All of it is read before any is written.
    #[inline(always)]
    unsafe fn chunk(from: *const Self::From, y: [Self::Operand; CHUNK], scalars: [f64; 2], to: *mut Self::To) {
        // SAFETY: the caller has a chunk on both sides.
        unsafe {
            let (x, mut results) = (from.cast::<[Self::From; CHUNK]>().read(), [MaybeUninit::uninit(); CHUNK]);
            for index in 0..CHUNK {
                results[index] = MaybeUninit::new(Self::one(x[index], y[index], scalars));
            }
            to.cast::<[MaybeUninit<Self::To>; CHUNK]>().write(results);
        }
    }
}

/// A conversion over a block.
pub(crate) struct Convert<C>(PhantomData<C>);

impl<C: Conversion> Body for Convert<C> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        let unit = [size_of::<C::From>(), size_of::<C::Operand>(), size_of::<C::To>()].map(|size| size as isize);
        let strides = [pass.input.col, if unit[1] == 0 { 0 } else { pass.operand.col }, pass.output.col];
        let ((rows, cols), scalars) = (pass.flattened(strides), pass.scalars);
        for row in 0..rows as isize {
            // SAFETY: the pass has these rows. Each arm makes constants of what it can.
            unsafe {
                let x = input.offset(row * pass.input.row).cast();
                let y = operand.wrapping_offset(row * pass.operand.row).cast();
                let out = output.offset(row * pass.output.row).cast();
                let done = if strides == [unit[0], 0, unit[2]] {
                    Self::chunks::<true>(x, y, scalars, out, cols)
                } else if strides == unit {
                    Self::chunks::<false>(x, y, scalars, out, cols)
                } else {
                    0
                };
                for col in done as isize..cols as isize {
                    let y = Self::operand(y.wrapping_byte_offset(col * strides[1]));
                    out.byte_offset(col * strides[2]).write(C::one(x.byte_offset(col * strides[0]).read(), y, scalars));
                }
            }
        }
    }
}

impl<C: Conversion> Convert<C> {
    #[inline(always)]
    unsafe fn operand(y: *const C::Operand) -> C::Operand {
        // SAFETY: the caller has an operand there, if the conversion takes one.
        if size_of::<C::Operand>() == 0 { C::Operand::default() } else { unsafe { y.read() } }
    }

    /// Converts the start of a contiguous row, and returns how many. Its operand is contiguous too, unless `SHARED`.
    #[inline(always)]
    unsafe fn chunks<const SHARED: bool>(
        x: *const C::From,
        y: *const C::Operand,
        scalars: [f64; 2],
        out: *mut C::To,
        cols: usize,
    ) -> usize {
        // The last chunk overlaps the one before it, unless that has overwritten its input.
        let in_place = x.addr() == out.addr() || y.addr() == out.addr();
        let end = if in_place || cols < CHUNK { cols - cols % CHUNK } else { cols };
        // SAFETY: each chunk lies within the caller's rows.
        unsafe {
            let shared = [Self::operand(y); CHUNK];
            for chunk in 0..end.div_ceil(CHUNK) {
                let col = (chunk * CHUNK).min(end - CHUNK);
                let y = if SHARED { shared } else { y.add(col).cast::<[C::Operand; CHUNK]>().read() };
                C::chunk(x.add(col), y, scalars, out.add(col));
            }
        }
        end
    }
}

pub(crate) struct WidenF16<W>(PhantomData<W>);

impl<W: Words> Conversion for WidenF16<W> {
    type From = f16;
    type To = f32;
    type Operand = ();

    #[inline(always)]
    fn one(x: f16, (): (), _: [f64; 2]) -> f32 {
        x.to_f32_const()
    }

    #[inline(always)]
    unsafe fn chunk(from: *const f16, _: [(); CHUNK], _: [f64; 2], to: *mut f32) {
        for vector in 0..CHUNK / W::LANES {
            // SAFETY: the caller has a chunk on both sides.
            unsafe { W::load_f16(from.add(vector * W::LANES).cast()).store(to.add(vector * W::LANES)) }
        }
    }
}

pub(crate) struct NarrowF16<W>(PhantomData<W>);

impl<W: Words> Conversion for NarrowF16<W> {
    type From = f32;
    type To = f16;
    type Operand = ();

    #[inline(always)]
    fn one(x: f32, (): (), _: [f64; 2]) -> f16 {
        f16::from_f32_const(x)
    }

    #[inline(always)]
    unsafe fn chunk(from: *const f32, _: [(); CHUNK], _: [f64; 2], to: *mut f16) {
        for vector in 0..CHUNK / W::LANES {
            // SAFETY: the caller has a chunk on both sides.
            unsafe { W::store_f16(W::Floats::load(from.add(vector * W::LANES)), to.add(vector * W::LANES).cast()) }
        }
    }
}

/// The nearest `bf16`, ties to even. Unlike `half`'s, it has no branches.
#[inline(always)]
pub(super) fn bf16_bits(x: f32) -> u16 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) } >> 16) as u16
}

/// The low byte of `round(x / scale) + zero`, saturated to the 256 values from `low`.
#[inline(always)]
fn quantize(x: f32, [scale, zero]: [f32; 2], low: f32) -> u8 {
    let (steps, least, most) = (x / scale, low - zero, low + 255.0 - zero);
    let steps = if steps.is_nan() { 0.0 } else { steps };
    let steps = if steps < least { least } else { steps };
    let steps = if steps > most { most } else { steps };
    (steps + ROUNDER + zero).to_bits() as u8
}

macro_rules! conversions {
    ($($name:ident($x:ident: $from:ty, $y:tt: $operand:ty, $scalars:tt) -> $to:ty = $value:expr;)*) => {$(
        pub(crate) struct $name;

        impl Conversion for $name {
            type From = $from;
            type To = $to;
            type Operand = $operand;

            #[inline(always)]
            fn one($x: $from, $y: $operand, $scalars: [f64; 2]) -> $to {
                $value
            }
        }
    )*};
}

conversions! {
    WidenBf16(x: u16, _: (), _) -> f32 = f32::from_bits(u32::from(x) << 16);
    NarrowBf16(x: f32, _: (), _) -> u16 = bf16_bits(x);
    NarrowI8(x: f32, _: (), [a, b]) -> u8 = quantize(x, [a as f32, b as f32], -128.0);
    NarrowU8(x: f32, _: (), [a, b]) -> u8 = quantize(x, [a as f32, b as f32], 0.0);
    QuantizeI8(x: f32, y: [f32; 2], _) -> u8 = quantize(x, y, -128.0);
    QuantizeU8(x: f32, y: [f32; 2], _) -> u8 = quantize(x, y, 0.0);
    DequantizeI8(x: i8, [scale, zero]: [f32; 2], _) -> f32 = (f32::from(x) - zero) * scale;
    DequantizeU8(x: u8, [scale, zero]: [f32; 2], _) -> f32 = (f32::from(x) - zero) * scale;
    CopyBytes(x: u8, _: (), _) -> u8 = x;
    CopyHalves(x: u16, _: (), _) -> u16 = x;
    Offset(x: i32, y: i32, [a, _]) -> i32 = x.wrapping_add(y.wrapping_mul(a as i32));
    Dequantize(x: i32, y: f32, [a, b]) -> f32 = x as f32 * if b == 1.0 { a as f32 * y } else { a as f32 * y / b as f32 };
}
