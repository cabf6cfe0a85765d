//! Routines that change the type of each element. The commonest cases are written in vectors, and the others as plain
//! loops, which compilers vectorise well enough.

use core::marker::PhantomData;

use half::f16;

use super::ROUNDER;
use super::math::{Interleave, Math};
use super::target::Body;
use super::tile::opaque;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Pass, Strides};

/// The arithmetic of one conversion.
pub(crate) trait Conversion {
    type From: Copy;
    type To;
    /// Of the operand, if there is one.
    type Operand: Copy + Default;
    /// The elements of a [chunk](Conversion::chunk), or 0 if it has none.
    const CHUNK: usize = 0;

    fn one(x: Self::From, y: Self::Operand, scalars: [f64; 2]) -> Self::To;

    /// Converts a chunk of contiguous elements that share their operand.
    #[inline(always)]
    unsafe fn chunk(_from: *const Self::From, _y: Self::Operand, _scalars: [f64; 2], _to: *mut Self::To) {}
}

/// A conversion over a block.
pub(crate) struct Convert<C>(PhantomData<C>);

impl<C: Conversion> Body for Convert<C> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        let unit = [size_of::<C::From>(), size_of::<C::Operand>(), size_of::<C::To>()].map(|size| size as isize);
        let strides = [pass.input.col, if unit[1] == 0 { 0 } else { pass.operand.col }, pass.output.col];
        let ((rows, cols), scalars, sharing) = (pass.flattened(strides), pass.scalars, [unit[0], 0, unit[2]]);
        let row_of = |row: usize| {
            let at = |origin: *const u8, strides: Strides| origin.wrapping_offset(strides.offset(row, 0));
            [at(input, pass.input), at(operand, pass.operand), at(output, pass.output)]
        };
        // Apart from the other arms, whose set-up would take longer than a short row does.
        if strides == sharing && C::CHUNK > 0 && cols >= C::CHUNK {
            for row in 0..rows {
                let [x, y, out] = row_of(row);
                // SAFETY: the pass has this row.
                unsafe { Self::chunks(x.cast(), Self::operand(y), scalars, out.cast_mut().cast(), cols) }
            }
            return;
        }
        // Where there are chunks, rows that share their operand are too short here for a loop of their own to gain.
        let is_unit = if unit[1] > 0 { strides == unit } else { C::CHUNK == 0 && strides == sharing };
        for row in 0..rows {
            // SAFETY: the pass has this row. Each arm makes constants of what it can, for the loop to vectorise on.
            unsafe {
                if is_unit {
                    Self::elements(row_of(row), unit, scalars, cols);
                } else if C::CHUNK == 0 && strides == sharing {
                    Self::elements(row_of(row), sharing, scalars, cols);
                } else {
                    Self::scattered(row_of(row), strides, scalars, cols);
                }
            }
        }
    }
}

impl<C: Conversion> Convert<C> {
    #[inline(always)]
    unsafe fn operand(y: *const u8) -> C::Operand {
        // SAFETY: the caller has an operand there, if the conversion takes one.
        if size_of::<C::Operand>() == 0 { C::Operand::default() } else { unsafe { y.cast::<C::Operand>().read() } }
    }

    /// The last chunk overlaps the one before it. Only conversions that change size have chunks, so none is in place.
    #[inline(always)]
    unsafe fn chunks(x: *const C::From, y: C::Operand, scalars: [f64; 2], out: *mut C::To, cols: usize) {
        const { assert!(C::CHUNK == 0 || size_of::<C::From>() != size_of::<C::To>()) };
        let (mut col, last) = (0, cols - C::CHUNK);
        // SAFETY: each chunk lies within the caller's rows.
        unsafe {
            while col + C::CHUNK < last {
                C::chunk(x.add(col), y, scalars, out.add(col));
                C::chunk(x.add(col + C::CHUNK), y, scalars, out.add(col + C::CHUNK));
                col += 2 * C::CHUNK;
            }
            if col < last {
                C::chunk(x.add(col), y, scalars, out.add(col));
            }
            C::chunk(x.add(last), y, scalars, out.add(last));
        }
    }

    /// Its counter is behind a compiler barrier, since vectorising and unrolling would only add code.
    #[inline(always)]
    unsafe fn scattered(row: [*const u8; 3], strides: [isize; 3], scalars: [f64; 2], cols: usize) {
        let ([mut x, mut y, mut out], mut left) = (row, cols);
        while left > 0 {
            // SAFETY: the caller's rows have these columns.
            unsafe { Self::elements([x, y, out], strides, scalars, 1) };
            (x, y, out) =
                (x.wrapping_offset(strides[0]), y.wrapping_offset(strides[1]), out.wrapping_offset(strides[2]));
            left = opaque(left - 1);
        }
    }

    #[inline(always)]
    unsafe fn elements([x, y, out]: [*const u8; 3], strides: [isize; 3], scalars: [f64; 2], cols: usize) {
        // SAFETY: the caller's rows have these columns, and at least one.
        unsafe {
            let shared = Self::operand(y);
            for col in 0..cols as isize {
                let y = if strides[1] == 0 { shared } else { Self::operand(y.offset(col * strides[1])) };
                let value = C::one(x.offset(col * strides[0]).cast::<C::From>().read(), y, scalars);
                out.offset(col * strides[2]).cast_mut().cast::<C::To>().write(value);
            }
        }
    }
}

/// A copy of narrow elements, which leaves contiguous rows to the system. A plain loop is slow on short rows, and on
/// long ones it reads the lines that it overwrites.
pub(crate) struct CopyRows<C>(PhantomData<C>);

impl<C: Conversion> Body for CopyRows<C> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let size = size_of::<C::From>();
        let (strides, is_contiguous) = ([pass.input.col, 0, pass.output.col], [size as isize, 0, size as isize]);
        let (rows, cols) = pass.flattened(strides);
        for row in 0..rows {
            // SAFETY: the pass has this row.
            unsafe {
                let (from, to) = (input.offset(pass.input.offset(row, 0)), output.offset(pass.output.offset(row, 0)));
                if strides == is_contiguous {
                    from.copy_to(to, cols * size);
                } else {
                    Convert::<C>::scattered([from, from, to], strides, [0.0; 2], cols);
                }
            }
        }
    }
}

/// A scale and a zero point. As an array it would be read as one wide word, and halve the lanes of its loops.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Affine {
    pub scale: f32,
    pub zero: f32,
}

impl Affine {
    #[inline(always)]
    fn of([scale, zero]: [f64; 2]) -> Self {
        Self { scale: scale as f32, zero: zero as f32 }
    }

    /// The low byte of `round(x / scale) + zero`, saturated to the 256 values from `low`.
    #[inline(always)]
    fn quantize(self, x: f32, low: f32) -> u8 {
        let steps = x / self.scale;
        let steps = if steps.is_nan() { 0.0 } else { steps.max(low - self.zero).min(low + 255.0 - self.zero) };
        (steps + ROUNDER + self.zero).to_bits() as u8
    }

    /// The low bytes of `round(steps) + zero` in the same way, where no step is NaN.
    #[inline(always)]
    pub(super) fn bytes_of<W: Words>(self, steps: W::Floats, low: f32) -> W {
        let steps = steps.at_least(steps.constant(low - self.zero)).at_most(steps.constant(low + 255.0 - self.zero));
        let rounded = W::from_bits(steps.add(steps.constant(ROUNDER)));
        rounded.add(rounded.constant((self.zero + ROUNDER).to_bits()))
    }

    #[inline(always)]
    unsafe fn quantize_vector<W: Words>(self, from: *const f32, low: f32, to: *mut u8) {
        // SAFETY: the caller has a vector's elements on both sides.
        unsafe {
            let steps = W::Floats::load(from).div(Vector::splat(self.scale));
            self.bytes_of::<W>(steps.nan_as_zero(), low).store_bytes(to);
        }
    }

    /// The bytes stand for the 256 values from `low`.
    #[inline(always)]
    unsafe fn dequantize_vector<W: Words<Floats: Math>>(self, from: *const u8, low: f32, to: *mut f32) {
        // SAFETY: the caller has a vector's elements on both sides.
        unsafe {
            let above_low = W::load_bytes(from).xor(W::splat(-low as i32)).to_floats();
            above_low.sub(Vector::splat(self.zero - low)).mul(Vector::splat(self.scale)).store(to);
        }
    }
}

/// The nearest `bf16`, ties to even. Unlike `half`'s, it has no branches.
#[inline(always)]
pub(super) fn bf16_bits(x: f32) -> u16 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) } >> 16) as u16
}

/// [`bf16_bits`], in the upper half of each lane.
#[inline(always)]
fn upper_bf16<W: Words<Floats: Math>>(x: W::Floats) -> W {
    let bits = W::from_bits(x);
    let (rounded, quiet) =
        (bits.add(bits.constant(0x7fff)).add(bits.shr(16).masked(1)), bits.or(bits.constant(1 << 22)));
    W::from_bits(Math::select(x.equal(x), rounded.bits_as_floats(), quiet.bits_as_floats()))
}

/// Declares conversions. Those on words have a chunk of some vectors, unless the words are slower than plain loops.
macro_rules! conversions {
    ($(
        $name:ident$(<$words:ident>)?($x:ident: $from:ty, $y:tt: $operand:ty, $scalars:tt) -> $to:ty = $value:expr
        $(, $vectors:literal vectors($source:ident, $target:ident) $chunk:block)?;
    )*) => {$(
        pub(crate) struct $name$(<$words>(PhantomData<$words>))?;

        impl$(<$words: Words<Floats: Interleave>>)? Conversion for $name$(<$words>)? {
            type From = $from;
            type To = $to;
            type Operand = $operand;
            $(const CHUNK: usize = if $words::EMULATED { 0 } else { $vectors * $words::LANES };)?

            #[inline(always)]
            fn one($x: $from, $y: $operand, $scalars: [f64; 2]) -> $to {
                $value
            }

            $(#[inline(always)]
            unsafe fn chunk($source: *const $from, $y: $operand, $scalars: [f64; 2], $target: *mut $to) {
                // SAFETY: the caller has a chunk on both sides, and each body takes just that.
                unsafe { $chunk }
            })?
        }
    )*};
}

conversions! {
    WidenF16<W>(x: f16, _: (), _) -> f32 = x.to_f32_const(), 1 vectors(from, to) { W::load_f16(from.cast()).store(to) };
    NarrowF16<W>(x: f32, _: (), _) -> f16 = f16::from_f32_const(x), 1 vectors(from, to) {
        W::store_f16(Vector::load(from), to.cast())
    };
    WidenBf16<W>(x: u16, _: (), _) -> f32 = f32::from_bits(u32::from(x) << 16), 2 vectors(from, to) {
        let pairs = W::load(from.cast());
        let [lower, upper] = pairs.shl(16).bits_as_floats().interleave(pairs.masked(0xffff_0000).bits_as_floats());
        lower.store(to);
        upper.store(to.add(W::LANES))
    };
    NarrowBf16<W>(x: f32, _: (), _) -> u16 = bf16_bits(x), 2 vectors(from, to) {
        let [even, odd] = W::Floats::load(from).deinterleave(Vector::load(from.add(W::LANES)));
        upper_bf16::<W>(even).shr(16).or(upper_bf16::<W>(odd).masked(0xffff_0000)).store(to.cast())
    };
    NarrowI8<W>(x: f32, _: (), scalars) -> u8 = Affine::of(scalars).quantize(x, -128.0), 1 vectors(from, to) {
        Affine::of(scalars).quantize_vector::<W>(from, -128.0, to)
    };
    NarrowU8<W>(x: f32, _: (), scalars) -> u8 = Affine::of(scalars).quantize(x, 0.0), 1 vectors(from, to) {
        Affine::of(scalars).quantize_vector::<W>(from, 0.0, to)
    };
    QuantizeI8<W>(x: f32, y: Affine, _) -> u8 = y.quantize(x, -128.0), 1 vectors(from, to) {
        y.quantize_vector::<W>(from, -128.0, to)
    };
    QuantizeU8<W>(x: f32, y: Affine, _) -> u8 = y.quantize(x, 0.0), 1 vectors(from, to) {
        y.quantize_vector::<W>(from, 0.0, to)
    };
    DequantizeI8<W>(x: i8, y: Affine, _) -> f32 = (f32::from(x) - y.zero) * y.scale, 1 vectors(from, to) {
        y.dequantize_vector::<W>(from.cast(), -128.0, to)
    };
    DequantizeU8<W>(x: u8, y: Affine, _) -> f32 = (f32::from(x) - y.zero) * y.scale, 1 vectors(from, to) {
        y.dequantize_vector::<W>(from, 0.0, to)
    };
    CopyBytes(x: u8, _: (), _) -> u8 = x;
    CopyHalves(x: u16, _: (), _) -> u16 = x;
}
