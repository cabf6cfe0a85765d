//! The phases of [rounding to groups](crate::generic::groups) on AVX-512 VNNI. They sum bytes by dot products, and work
//! out the headers of a span's eight groups side by side.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::arch::x86_64::*;
use core::mem::{offset_of, transmute};

use crate::generic::ROUNDER;
use crate::generic::groups::{GROUPS, Phases, Span, write_header_of_256};
use crate::inventory::Group32;

pub(super) struct Vnni;

/// A register with a constant in each 32-bit lane, given as an expression of the lane's number.
macro_rules! lanes {
    ($lane:ident => $value:expr) => {
        const {
            let (mut lanes, mut $lane) = ([0i32; 16], 0i32);
            while $lane < 16 {
                lanes[$lane as usize] = $value;
                $lane += 1;
            }
            transmute::<[i32; 16], __m512i>(lanes)
        }
    };
}

impl Phases for Vnni {
    #[inline(always)]
    unsafe fn magnitudes(values: *const f32, last: usize) -> [u32; GROUPS] {
        // SAFETY: the caller vouches for the CPU, and the loop stays within the groups.
        unsafe {
            let (mut most, unsigned) = ([splat(0); GROUPS], splat(0x7fff_ffff));
            for group in 0..GROUPS {
                if group <= last {
                    let [low, high] = values.cast::<[__m512i; 2]>().add(group).read_unaligned();
                    most[group] = _mm512_max_epi32(_mm512_and_si512(low, unsigned), _mm512_and_si512(high, unsigned));
                }
            }
            // Each round halves the lanes of each group, and the registers.
            for round in 0..GROUPS.ilog2() {
                for index in 0..GROUPS >> (round + 1) {
                    let (a, b) = (most[2 * index], most[2 * index + 1]);
                    let even = _mm512_permutex2var_epi32(a, lanes!(lane => 2 * lane), b);
                    most[index] = _mm512_max_epi32(even, _mm512_permutex2var_epi32(a, lanes!(lane => 2 * lane + 1), b));
                }
            }
            transmute(_mm512_cvtepi64_epi32(_mm512_max_epi32(most[0], swap_neighbours(most[0]))))
        }
    }

    #[inline(always)]
    unsafe fn write_quants<const HALVED: bool>(span: &mut Span) {
        let stride = if HALVED { size_of::<Group32>() } else { 32 };
        // SAFETY: the caller vouches for the CPU, and the loops stay within the groups.
        unsafe {
            let (mut quants, mut words) = ([splat(0); GROUPS / 2], [splat(0); GROUPS]);
            for group in 0..GROUPS {
                if !HALVED || group <= span.last {
                    let [low, high] = span.values.cast::<[__m512; 2]>().add(group).read_unaligned();
                    let factor = _mm512_castsi512_ps(splat(span.factors[if HALVED { group } else { 0 }]));
                    let (low, high) = (_mm512_mul_ps(low, factor), _mm512_mul_ps(high, factor));
                    words[group] = _mm512_packs_epi32(_mm512_cvtps_epi32(low), _mm512_cvtps_epi32(high));
                }
            }
            for pair in 0..GROUPS / 2 {
                quants[pair] = transposed(_mm512_packs_epi16(words[2 * pair], words[2 * pair + 1]));
            }
            let groups: [__m256i; GROUPS] = transmute(quants);
            for group in 0..GROUPS {
                if !HALVED || group <= span.last {
                    _mm256_storeu_si256(span.output.add(group * stride).cast(), groups[group]);
                }
            }
            span.sums = transmute::<__m512i, [i32; 16]>(sums_of_16(&quants));
            span.winograd = transmute::<__m256i, [i32; 8]>(_mm512_cvtepi64_epi32(winograd_offsets(&quants)));
        }
    }

    #[inline(always)]
    unsafe fn write_headers<const HALVED: bool>(span: &Span) {
        // SAFETY: the caller's promises are the same.
        unsafe { if HALVED { write_headers_of_32(span) } else { write_header_of_256(span) } }
    }
}

#[inline(always)]
unsafe fn splat(bits: u32) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe { _mm512_set1_epi32(bits as i32) }
}

/// The lanes as a transposed 4 x 4 matrix. Packing works within each quarter of a register, and this undoes that.
#[inline(always)]
unsafe fn transposed(lanes: __m512i) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe { _mm512_permutexvar_epi32(lanes!(lane => lane % 4 * 4 + lane / 4), lanes) }
}

#[inline(always)]
unsafe fn swap_neighbours(lanes: __m512i) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe { _mm512_shuffle_epi32::<0b10_11_00_01>(lanes) }
}

/// The sum of each 16 quants, in order.
#[inline(always)]
unsafe fn sums_of_16(quants: &[__m512i; GROUPS / 2]) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let (mut fours, ones) = (*quants, splat(0x0001_0001));
        for pair in 0..GROUPS / 2 {
            fours[pair] = _mm512_dpbusd_epi32(_mm512_setzero_si512(), splat(0x0101_0101), quants[pair]);
        }
        let low = _mm512_madd_epi16(_mm512_packs_epi32(fours[0], fours[1]), ones);
        let high = _mm512_madd_epi16(_mm512_packs_epi32(fours[2], fours[3]), ones);
        transposed(_mm512_madd_epi16(_mm512_packs_epi32(low, high), ones))
    }
}

/// Each group's [offset](crate::inventory::Group256::winograd_offsets), in lanes `2 * group` and `2 * group + 1`.
#[inline(always)]
unsafe fn winograd_offsets(quants: &[__m512i; GROUPS / 2]) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        // The first eight quants of four groups, and then their next eight.
        let picks = lanes!(lane => lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2);
        let low = _mm512_permutex2var_epi32(quants[0], picks, quants[1]);
        let high = _mm512_permutex2var_epi32(quants[2], picks, quants[3]);
        let a = _mm512_sub_epi8(_mm512_shuffle_i32x4::<0b01_00_01_00>(low, high), _mm512_set1_epi8(8));
        let b = _mm512_add_epi8(_mm512_shuffle_i32x4::<0b11_10_11_10>(low, high), _mm512_set1_epi8(Group32::MAX_QUANT));
        // (a - 8)(b + 120) lacks 8 * 120 for each of a lane's four products.
        let terms = _mm512_dpbusd_epi32(splat(4 * 8 * Group32::MAX_QUANT as u32), b, a);
        _mm512_sub_epi32(_mm512_setzero_si512(), _mm512_add_epi32(terms, swap_neighbours(terms)))
    }
}

#[inline(always)]
unsafe fn write_headers_of_32(span: &Span) {
    const ODD: u16 = 0xaaaa;
    const _: () = assert!(offset_of!(Group32, scale) == 32 && offset_of!(Group32, bias) == 36);
    const _: () = assert!(offset_of!(Group32, offsets) == 40 && offset_of!(Group32, winograd_start) == 48);
    const _: () = assert!(offset_of!(Group32, scaled_sums) == 52 && size_of::<Group32>() == 64);
    // SAFETY: the caller vouches for the CPU, and has room for that many groups.
    unsafe {
        let (halves, scale) = (transmute::<[i32; 16], __m512i>(span.sums), span.scale);
        let (exponents, winograd) = (each_twice(span.exponents.as_ptr().cast()), each_twice(span.winograd.as_ptr()));
        let (swapped, unit) = (swap_neighbours(halves), _mm512_sub_epi32(splat(1f32.to_bits()), exponents));
        let (whole, bias) = (_mm512_add_epi32(halves, swapped), _mm512_sub_epi32(splat(ROUNDER.to_bits()), exponents));
        let offsets = _mm512_mullo_epi32(_mm512_mask_blend_epi32(ODD, whole, swapped), _mm512_set1_epi32(-8));
        let scaled_whole = _mm512_mul_ps(_mm512_cvtepi32_ps(whole), _mm512_castsi512_ps(unit));
        let scaled_halves = _mm512_mul_ps(_mm512_cvtepi32_ps(halves), _mm512_castsi512_ps(unit));
        let start = _mm512_add_epi32(_mm512_add_epi32(bias, offsets), winograd);
        // The header's fields two by two, with each group's in its two lanes. They go through a transposition.
        let fields = [
            _mm512_mask_blend_epi32(ODD, splat(scale.to_bits()), bias),
            offsets,
            _mm512_mask_blend_epi32(ODD, start, _mm512_castps_si512(scaled_whole)),
            _mm512_castps_si512(scaled_halves),
        ];
        let even = [_mm512_unpacklo_epi64(fields[0], fields[1]), _mm512_unpacklo_epi64(fields[2], fields[3])];
        let odd = [_mm512_unpackhi_epi64(fields[0], fields[1]), _mm512_unpackhi_epi64(fields[2], fields[3])];
        for pair in 0..GROUPS / 2 {
            let picks = _mm512_add_epi32(lanes!(lane => lane % 8 / 4 * 16 + lane % 4), splat(4 * pair as u32));
            for (group, [first, second]) in [(2 * pair, even), (2 * pair + 1, odd)] {
                if group <= span.last {
                    let header = _mm512_castsi512_si256(_mm512_permutex2var_epi32(first, picks, second));
                    _mm256_storeu_si256((&raw mut (*span.output.cast::<Group32>().add(group)).scale).cast(), header);
                }
            }
        }
    }
}

/// A value for each group, in lanes `2 * group` and `2 * group + 1`.
#[inline(always)]
unsafe fn each_twice(values: *const i32) -> __m512i {
    // SAFETY: the caller vouches for the CPU and the values.
    unsafe {
        _mm512_permutexvar_epi32(lanes!(lane => lane / 2), _mm512_castsi256_si512(_mm256_loadu_si256(values.cast())))
    }
}
