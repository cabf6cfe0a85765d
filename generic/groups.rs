//! Rounds activations to 8 bits in groups, for fast precision.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::ROUNDER;
use super::target::Body;
use super::tile::opaque;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Form, Group32, Group256, Pass};

/// The activations that share a scale.
const SPAN: usize = 256;
pub(crate) const GROUPS: usize = SPAN / 32;
const MAX_QUANT: f32 = Group32::MAX_QUANT as f32;
/// The bits of 2⁻¹⁰⁰. Well below it, 120 over the magnitude would overflow.
const SMALLEST: u32 = 27 << MANTISSA_BITS;
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
/// Sums that are this much smaller are still normal floats, times any `f16` scale.
const MOST_HALVINGS: u32 = 96;
/// What is rounded in place of a span that is too small, or not finite.
static ZEROS: [f32; SPAN] = [0.0; SPAN];
/// The spans that go through each phase together. A phase is one long chain for each, which the others' work fills.
const BATCH: usize = 8;

/// The routine that writes [`Group32`]s if their scales are `HALVED`, and else [`Group256`]s.
pub(crate) struct Round<P, const HALVED: bool>(PhantomData<P>);

/// The phases of rounding that work on vectors. Any [`Words`] have them.
pub(crate) trait Phases {
    /// The bits of each group's largest magnitude. As integers they keep their order, and NaN comes after infinity.
    ///
    /// # Safety
    /// The CPU must have the instructions, and there must be values for the groups up to `last`.
    unsafe fn magnitudes(values: *const f32, last: usize) -> [u32; GROUPS];

    /// Also finds their sums and Winograd offsets.
    ///
    /// # Safety
    /// The same, and the span's output must have room for its groups.
    unsafe fn write_quants<const HALVED: bool>(span: &mut Span);

    /// # Safety
    /// The same, and the quants must be written.
    unsafe fn write_headers<const HALVED: bool>(span: &Span);
}

/// One span, on its way through the phases.
pub(crate) struct Span {
    pub values: *const f32,
    pub output: *mut u8,
    /// Of its groups of 32. Those past a row's end stand for this one again.
    pub last: usize,
    pub scale: f32,
    /// For each group: the bits of its largest magnitude, and then those of the factor that rounds it.
    pub factors: [u32; GROUPS],
    /// For each group: its halvings of the scale, in the place of an exponent.
    pub exponents: [u32; GROUPS],
    /// Of each 16 quants.
    pub sums: [i32; 2 * GROUPS],
    /// See [`Group256::winograd_offsets`].
    pub winograd: [i32; GROUPS],
}

impl<P: Phases, const HALVED: bool> Body for Round<P, HALVED> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        let mut batch = [const { MaybeUninit::<Span>::uninit() }; BATCH];
        let mut padded = [MaybeUninit::<[f32; SPAN]>::uninit(); BATCH];
        let (mut row, mut start) = (if pass.cols == 0 { pass.rows } else { 0 }, 0);
        // SAFETY: each span has whole groups of values, and its form has room for them.
        unsafe {
            while row < pass.rows {
                let mut count = 0;
                while count < BATCH && row < pass.rows {
                    let depth = SPAN.min(pass.cols - start);
                    let mut values = input.offset(pass.input.offset(row, start)).cast::<f32>();
                    if !depth.is_multiple_of(if HALVED { 32 } else { SPAN }) {
                        values = pad(values, depth, &mut padded[count]);
                    }
                    let output = output.offset(pass.output.offset(row, 0)).add(Self::FORM.bytes(start));
                    let last = if HALVED { (depth - 1) / 32 } else { GROUPS - 1 };
                    let (factors, exponents, sums) = (P::magnitudes(values, last), [0; GROUPS], [0; 2 * GROUPS]);
                    batch[count].write(Span {
                        values,
                        output,
                        last,
                        scale: 0.0,
                        factors,
                        exponents,
                        sums,
                        winograd: [0; GROUPS],
                    });
                    (row, start) = if start + depth == pass.cols { (row + 1, 0) } else { (row, start + SPAN) };
                    count += 1;
                }
                let batch = batch[..count].assume_init_mut();
                for span in &mut *batch {
                    Self::find_scales(span);
                }
                for span in &mut *batch {
                    P::write_quants::<HALVED>(span);
                }
                for span in &*batch {
                    P::write_headers::<HALVED>(span);
                }
            }
        }
    }
}

#[inline(never)]
unsafe extern "C" fn pad(values: *const f32, depth: usize, room: &mut MaybeUninit<[f32; SPAN]>) -> *const f32 {
    let room = room.write([0.0; SPAN]).as_mut_ptr();
    // SAFETY: the caller has that many values, and no more than a span.
    unsafe { room.copy_from_nonoverlapping(values, depth) };
    room
}

impl<P, const HALVED: bool> Round<P, HALVED> {
    const FORM: Form = if HALVED { Form::Groups32 } else { Form::Groups256 };

    #[inline(always)]
    fn find_scales(span: &mut Span) {
        let mut largest = 0;
        for group in 0..GROUPS {
            largest = largest.max(span.factors[group]);
        }
        let magnitude = f32::from_bits(largest);
        if largest < SMALLEST || !magnitude.is_finite() {
            (span.scale, span.values) = (if largest < SMALLEST { 0.0 } else { f32::NAN }, ZEROS.as_ptr());
            span.factors = [0; GROUPS];
            return;
        }
        span.scale = magnitude / MAX_QUANT;
        for group in 0..GROUPS {
            let halvings = if HALVED { (largest - span.factors[group].max(SMALLEST)) >> MANTISSA_BITS } else { 0 };
            span.exponents[group] = halvings.min(MOST_HALVINGS) << MANTISSA_BITS;
            span.factors[group] = (MAX_QUANT / magnitude).to_bits() + span.exponents[group];
        }
    }
}

impl<W: Words> Phases for W {
    #[inline(always)]
    unsafe fn magnitudes(values: *const f32, last: usize) -> [u32; GROUPS] {
        let mut magnitudes = [0; GROUPS];
        // SAFETY: the caller vouches for the CPU, and the loops stay within the groups.
        unsafe {
            for half in 0..W::count(GROUPS / 4) {
                let mut largest = [W::splat(0); 4];
                for group in 0..W::count(4) {
                    for vector in 0..32 / W::LANES {
                        let bits = W::load(values.add(32 * last.min(4 * half + group) + vector * W::LANES).cast());
                        largest[group] = largest[group].max(bits.masked(0x7fff_ffff));
                    }
                }
                magnitudes[4 * half..][..4].copy_from_slice(&reduce::<W, true>(largest));
            }
        }
        magnitudes
    }

    #[inline(always)]
    unsafe fn write_quants<const HALVED: bool>(span: &mut Span) {
        let (values, output, last) = (span.values, span.output, span.last % GROUPS);
        let stride = if HALVED { size_of::<Group32>() } else { 32 };
        for pair in 0..=last / 2 {
            // SAFETY: the caller vouches for the CPU, and the loops stay within the groups.
            unsafe {
                let mut sums = [W::splat(0); 4];
                for part in 0..W::count(4) {
                    let group = last.min(2 * pair + part / 2);
                    let factor = W::splat(span.factors[group] as i32).bits_as_floats();
                    for vector in 0..16 / W::LANES {
                        let within = 16 * (part % 2) + vector * W::LANES;
                        let steps = W::Floats::load(values.add(32 * group + within)).mul(factor);
                        let quant = W::from_bits(steps.add(W::Floats::splat(ROUNDER)));
                        quant.store_bytes(output.add(group * stride + within));
                        sums[part] = sums[part].add(quant);
                    }
                }
                let sums = reduce::<W, false>(sums);
                for part in 0..4 {
                    span.sums[4 * pair + part] = sums[part].wrapping_sub(ROUNDER.to_bits().wrapping_mul(16)) as i32;
                }
            }
        }
        for group in 0..=last {
            // SAFETY: the group's quants were just written.
            span.winograd[group] = winograd_offset(unsafe { &*output.add(group * stride).cast() });
        }
    }

    #[inline(always)]
    unsafe fn write_headers<const HALVED: bool>(span: &Span) {
        // SAFETY: the caller's promises are the same.
        unsafe { if HALVED { write_headers_of_32(span) } else { write_header_of_256(span) } }
    }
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

#[inline(always)]
unsafe fn write_headers_of_32(span: &Span) {
    for group in 0..=span.last % GROUPS {
        let (low, high) = (span.sums[2 * group], span.sums[2 * group + 1]);
        let (sums, unit) = ([low + high, low, high], f32::from_bits(1f32.to_bits() - span.exponents[group]));
        // SAFETY: the span has room for its groups.
        unsafe {
            let to = span.output.cast::<Group32>().add(opaque(group));
            ((*to).scale, (*to).bias) = (span.scale, ROUNDER * unit);
            (*to).offsets = [-8 * sums[0], -8 * sums[1]];
            (*to).winograd_start = (ROUNDER * unit).to_bits() as i32 - 8 * sums[0] + span.winograd[group];
            for part in 0..3 {
                (*to).scaled_sums[part] = unit * sums[part] as f32;
            }
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn write_header_of_256(&Span { output, scale, sums, winograd, .. }: &Span) {
    let to = output.cast::<Group256>();
    // SAFETY: the span has room for a group.
    unsafe {
        ((*to).scale, (*to).winograd_offsets) = (scale, winograd);
        for part in 0..16 {
            ((*to).offsets[part], (*to).sums_of_16[part]) = (-32 * sums[part], sums[part] as i16);
        }
        for pair in 0..8 {
            (*to).sums_of_32[pair] = (sums[2 * pair] + sums[2 * pair + 1]) as i16;
        }
    }
}

#[inline(always)]
fn winograd_offset([a, b]: &[[i8; 8]; 2]) -> i32 {
    let most = i32::from(Group32::MAX_QUANT);
    let mut offset = -8 * 8 * most;
    for depth in 0..8 {
        offset -= (i32::from(a[depth]) - 8) * (i32::from(b[depth]) + most);
    }
    offset
}
