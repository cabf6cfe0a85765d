//! Routines that change the type of each element. Most are plain loops, which compilers vectorise well.

use core::marker::PhantomData;

use half::f16;

use super::round_to_even;
use super::target::Body;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::Pass;

/// The arithmetic of one conversion.
pub(crate) trait Conversion {
    type From: Copy;
    type To;
    /// Of the operand, if there is one.
    type Operand: Copy + Default;

    fn one(x: Self::From, y: Self::Operand, scalars: [f64; 2]) -> Self::To;

    /// Converts the start of a contiguous row, if there is a faster way. Returns how many.
    #[inline(always)]
    unsafe fn many(_from: *const Self::From, _to: *mut Self::To, _len: usize) -> usize {
        0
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
        for row in 0..pass.rows as isize {
            // SAFETY: the pass has these rows. Each arm makes constants of what it can, for the loop to vectorise on.
            unsafe {
                let (x, y, out) = (
                    input.offset(row * pass.input.row),
                    operand.wrapping_offset(row * pass.operand.row),
                    output.offset(row * pass.output.row),
                );
                let in_place = unit[0] == unit[2] && x == out;
                if strides == unit && in_place {
                    Self::row(pass, [out, y, out], unit, 0);
                } else if strides == unit {
                    Self::row(pass, [x, y, out], unit, C::many(x.cast(), out.cast(), pass.cols));
                } else if strides == [unit[0], 0, unit[2]] && in_place {
                    Self::row(pass, [out, y, out], [unit[0], 0, unit[2]], 0);
                } else {
                    Self::row(pass, [x, y, out], strides, 0);
                }
            }
        }
    }
}

impl<C: Conversion> Convert<C> {
    #[inline(always)]
    unsafe fn row(pass: &Pass, [x, y, out]: [*const u8; 3], strides: [isize; 3], first: usize) {
        // SAFETY: the caller's rows have the pass's columns, and at least one.
        unsafe {
            let shared =
                if size_of::<C::Operand>() == 0 { C::Operand::default() } else { y.cast::<C::Operand>().read() };
            for col in first as isize..pass.cols as isize {
                let y = if strides[1] == 0 { shared } else { y.offset(col * strides[1]).cast::<C::Operand>().read() };
                let value = C::one(x.offset(col * strides[0]).cast::<C::From>().read(), y, pass.scalars);
                out.offset(col * strides[2]).cast_mut().cast::<C::To>().write(value);
            }
        }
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
    unsafe fn many(from: *const f16, to: *mut f32, len: usize) -> usize {
        for vector in 0..len / W::LANES {
            // SAFETY: both rows have `len` elements.
            unsafe { W::load_f16(from.add(vector * W::LANES).cast()).store(to.add(vector * W::LANES)) }
        }
        len - len % W::LANES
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
    unsafe fn many(from: *const f32, to: *mut f16, len: usize) -> usize {
        for vector in 0..len / W::LANES {
            // SAFETY: both rows have `len` elements.
            unsafe { W::store_f16(W::Floats::load(from.add(vector * W::LANES)), to.add(vector * W::LANES).cast()) }
        }
        len - len % W::LANES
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
fn quantize(x: f32, [scale, zero]: [f64; 2], low: f32) -> u8 {
    let (steps, zero) = (x / scale as f32, zero as f32);
    let steps = if steps.is_nan() { 0.0 } else { steps.max(low - zero).min(low + 255.0 - zero) };
    super::integer_bits(round_to_even(steps) + zero) as u8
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
    NarrowI8(x: f32, _: (), scalars) -> u8 = quantize(x, scalars, -128.0);
    NarrowU8(x: f32, _: (), scalars) -> u8 = quantize(x, scalars, 0.0);
    Offset(x: i32, y: i32, [a, _]) -> i32 = x.wrapping_add(y.wrapping_mul(a as i32));
    Dequantize(x: i32, y: f32, [a, b]) -> f32 = x as f32 * if b == 1.0 { a as f32 * y } else { a as f32 * y / b as f32 };
}
