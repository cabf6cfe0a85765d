//! Rounds activations to 8 bits in groups, for fast precision.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::ROUNDER;
use super::forms::Piece;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Form, Group32, Group256};

/// The activations that share a scale.
const SPAN: usize = 256;
const GROUPS: usize = SPAN / 32;
/// The bits of 2⁻¹⁰⁰. Well below it, 127 over the magnitude would overflow.
const SMALLEST: u32 = 27 << MANTISSA_BITS;
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
/// Sums that are this much smaller are still normal floats, times any `f16` scale.
const MOST_HALVINGS: u32 = 96;

/// What rounding one span gives, beside its quants.
struct Rounded {
    scale: f32,
    /// For each group of 32: its halvings of the scale, in the place of an exponent.
    exponents: [u32; GROUPS],
    /// Of each 16 quants.
    sums: [i32; 2 * GROUPS],
}

/// Writes the quants of each 32 activations `stride` bytes after those before. Only with `HALVE` do groups differ.
#[inline(always)]
unsafe fn round<W: Words, const HALVE: bool>(values: &[f32; SPAN], quants: *mut u8, stride: usize) -> Rounded {
    let mut rounded = Rounded { scale: 0.0, exponents: [0; GROUPS], sums: [0; 2 * GROUPS] };
    // SAFETY: the caller vouches for the CPU, and has room for the quants.
    unsafe {
        let magnitudes = magnitudes::<W>(values);
        let mut largest = 0;
        for group in 0..GROUPS {
            largest = largest.max(magnitudes[group]);
        }
        let magnitude = f32::from_bits(largest);
        if largest < SMALLEST || !magnitude.is_finite() {
            for group in 0..GROUPS {
                quants.add(group * stride).write_bytes(0, 32);
            }
            return Rounded { scale: if largest < SMALLEST { 0.0 } else { f32::NAN }, ..rounded };
        }

        rounded.scale = magnitude / 127.0;
        for group in 0..if HALVE { GROUPS } else { 0 } {
            let halvings = (largest - magnitudes[group].max(SMALLEST)) >> MANTISSA_BITS;
            rounded.exponents[group] = halvings.min(MOST_HALVINGS) << MANTISSA_BITS;
        }
        let (inverse, rounder) = (W::from_bits(W::Floats::splat(127.0 / magnitude)), W::Floats::splat(ROUNDER));
        for pair in 0..W::count(GROUPS / 2) {
            let mut sums = [W::splat(0); 4];
            for part in 0..W::count(4) {
                let group = 2 * pair + part / 2;
                let inverse = inverse.add(W::splat(rounded.exponents[group] as i32)).bits_as_floats();
                for vector in 0..16 / W::LANES {
                    let within = 16 * (part % 2) + vector * W::LANES;
                    let steps = W::Floats::load(values.as_ptr().add(32 * group + within)).mul(inverse);
                    let quant = W::from_bits(steps.add(rounder));
                    quant.store_bytes(quants.add(group * stride + within));
                    sums[part] = sums[part].add(quant);
                }
            }
            let sums = reduce::<W, false>(sums);
            for part in 0..4 {
                rounded.sums[4 * pair + part] = sums[part].wrapping_sub(ROUNDER.to_bits().wrapping_mul(16)) as i32;
            }
        }
    }
    rounded
}

/// The bits of each group's largest magnitude. As integers they keep their order, and NaN comes after infinity.
#[inline(always)]
unsafe fn magnitudes<W: Words>(values: &[f32; SPAN]) -> [u32; GROUPS] {
    let mut magnitudes = [0; GROUPS];
    // SAFETY: the caller vouches for the CPU, and the loops stay within the span.
    unsafe {
        for half in 0..W::count(GROUPS / 4) {
            let mut largest = [W::splat(0); 4];
            for group in 0..W::count(4) {
                for vector in 0..32 / W::LANES {
                    let bits = W::load(values.as_ptr().add(32 * (4 * half + group) + vector * W::LANES).cast());
                    largest[group] = largest[group].max(bits.masked(0x7fff_ffff));
                }
            }
            magnitudes[4 * half..][..4].copy_from_slice(&reduce::<W, true>(largest));
        }
    }
    magnitudes
}

/// The wrapping sum, or the greatest, of each register's lanes. Four registers share their shuffles.
#[inline(always)]
fn reduce<W: Words, const GREATEST: bool>([a, b, c, d]: [W; 4]) -> [u32; 4] {
    #[inline(always)]
    fn merge<W: Words, const GREATEST: bool>(a: W, b: W) -> W {
        let [low, high] = a.bits_as_floats().zip(b.bits_as_floats());
        let (low, high) = (W::from_bits(low), W::from_bits(high));
        if GREATEST { low.max(high) } else { low.add(high) }
    }
    merge::<W, GREATEST>(merge::<W, GREATEST>(a, c), merge::<W, GREATEST>(b, d)).fold_to_four::<GREATEST>()
}

/// Eight [`Group32`] at a time.
pub(crate) struct Groups32<W>(PhantomData<W>);

impl<W: Words> Piece<SPAN> for Groups32<W> {
    type From = f32;
    type To = [Group32; GROUPS];
    const PADDING: f32 = 0.0;

    #[inline(always)]
    unsafe fn write(values: &[f32; SPAN], to: *mut Self::To) {
        // SAFETY: the caller has room for the groups, each field of which is written.
        unsafe {
            let Rounded { scale, exponents, sums } = round::<W, true>(values, to.cast(), size_of::<Group32>());
            for group in 0..GROUPS {
                let (to, sums) = (&raw mut (*to)[group], [sums[2 * group], sums[2 * group + 1]]);
                let sums = [sums[0] + sums[1], sums[0], sums[1]];
                let unit = f32::from_bits(1f32.to_bits() - exponents[group]);
                ((*to).scale, (*to).bias) = (scale, ROUNDER * unit);
                for part in 0..3 {
                    ((*to).offsets[part], (*to).scaled_sums[part]) = (-8 * sums[part], unit * sums[part] as f32);
                }
            }
        }
    }

    #[inline(always)]
    fn bytes(depth: usize) -> usize {
        Form::Groups32.bytes(depth)
    }
}

pub(crate) struct Groups256<W>(PhantomData<W>);

impl<W: Words> Piece<SPAN> for Groups256<W> {
    type From = f32;
    type To = Group256;
    const PADDING: f32 = 0.0;

    #[inline(always)]
    unsafe fn write(values: &[f32; SPAN], to: *mut Group256) {
        // SAFETY: the caller has room for a group, each field of which is written.
        unsafe {
            let Rounded { scale, sums, .. } = round::<W, false>(values, to.cast(), 32);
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
