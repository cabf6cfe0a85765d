//! GGUF's block formats by their definitions, one weight at a time. Nothing here is shared with packing.

use core::ops::Range;

use half::f16;

use super::Term;
use crate::selftest::matrix::Random;
use crate::types::{Format, grids};

const IQ4: [i32; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the magnitudes of E2M1.
const E2M1: [i32; 8] = [0, 1, 2, 3, 4, 6, 8, 12];
/// The magnitudes that the ranks in a grid stand for.
const IQ2: [i32; 3] = [8, 25, 43];
const IQ3_XXS: [i32; 8] = [4, 12, 20, 28, 36, 44, 52, 62];

/// How a block holds its scale, and any min.
enum Factors {
    /// One `f16` in these bytes, or two.
    Halves(Range<usize>),
    /// An `f16` in the first two bytes, over this.
    HalfOver(f32),
    /// An eighth of an `f16`, whose nibbles top the last four 16-bit fields.
    Nibbles,
    /// An exponent in the first byte.
    Exponent,
    /// An E4M3 float for each 16 weights, in the first bytes.
    E4m3,
}

pub(super) struct Definition {
    /// The weights in a block.
    pub depth: usize,
    factors: Factors,
    /// The integers of one weight of a block: its quant less the format's zero, its sub-scale and its sub-min.
    integers: fn(&[u8], usize) -> [i32; 3],
}

impl Definition {
    pub fn of(format: Format) -> Option<Self> {
        use Factors::{E4m3, Exponent, HalfOver, Halves, Nibbles};
        let block = |depth, factors, integers| Some(Self { depth, factors, integers });
        match format {
            Format::Q4_0 => block(32, Halves(0..2), |b, i| plain(nibble(&b[2..], i) - 8)),
            Format::Q4_1 => block(32, Halves(0..4), |b, i| plain(nibble(&b[4..], i))),
            Format::Q5_0 => block(32, Halves(0..2), |b, i| plain(five_bits(&b[2..], i) - 16)),
            Format::Q5_1 => block(32, Halves(0..4), |b, i| plain(five_bits(&b[4..], i))),
            Format::Q8_0 => block(32, Halves(0..2), |b, i| plain((b[2 + i] as i8).into())),
            Format::Iq4Nl => block(32, Halves(0..2), |b, i| plain(IQ4[nibble(&b[2..], i) as usize])),
            Format::Mxfp4 => block(32, Exponent, |b, i| plain(e2m1(nibble(&b[1..], i)))),
            Format::Q2_K => block(256, Halves(80..84), q2_k),
            Format::Q3_K => block(256, Halves(108..110), q3_k),
            Format::Q4_K => block(256, Halves(0..4), |b, i| q4_k(b, &b[16..], i, 0)),
            Format::Q5_K => block(256, Halves(0..4), |b, i| q4_k(b, &b[48..], i, bits(b[16 + i % 32], i / 32, 1))),
            Format::Q6_K => block(256, Halves(208..210), q6_k),
            Format::Iq4Xs => block(256, Halves(0..2), iq4_xs),
            Format::Tq1_0 => block(256, Halves(52..54), tq1_0),
            Format::Tq2_0 => block(256, Halves(64..66), |b, i| plain(two_bits(b, i) - 1)),
            Format::Iq1S => block(256, HalfOver(8.0), iq1_s),
            Format::Iq1M => block(256, Nibbles, iq1_m),
            Format::Iq2Xxs => block(256, HalfOver(8.0), iq2_xxs),
            Format::Iq2Xs => block(256, HalfOver(8.0), iq2_xs),
            Format::Iq2S => block(256, HalfOver(8.0), iq2_s),
            Format::Iq3Xxs => block(256, HalfOver(4.0), iq3_xxs),
            Format::Iq3S => block(256, Halves(0..2), iq3_s),
            Format::Nvfp4 => block(64, E4m3, |b, i| plain(e2m1(bits(b[4 + i / 16 * 8 + i % 8], i % 16 / 8, 4)))),
            Format::Q1_0 => block(128, Halves(0..2), |b, i| plain(2 * bits(b[2 + i / 8], i % 8, 1) - 1)),
            Format::Q2_0 => block(64, Halves(0..2), |b, i| plain(bits(b[2 + i / 4], i % 4, 2) - 1)),
            _ => None,
        }
    }

    /// The depths whose integer sums fast precision folds into `f32` at once.
    pub fn fold_depth(&self) -> usize {
        match self.factors {
            _ if self.depth == 256 => 256,
            Factors::E4m3 => 16,
            _ => 32,
        }
    }

    /// Gives a block of random bytes factors that are finite, and of a usual size.
    pub fn make_finite(&self, block: &mut [u8], random: &mut Random) {
        let mut half = || f16::from_f32(super::source::scale(random)).to_le_bytes();
        match &self.factors {
            Factors::Halves(bytes) => block[bytes.clone()].as_chunks_mut().0.fill_with(half),
            Factors::HalfOver(_) => block[..2].copy_from_slice(&half()),
            Factors::Nibbles => {
                let half = half();
                for (part, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte % 16 + 16 * bits(half[part / 2], part % 2, 4) as u8;
                }
            }
            Factors::Exponent => {}
            // Zeros there would hide the least quants.
            Factors::E4m3 => block[..4].fill_with(|| random.byte()),
        }
        // Every format draws one, and the tests' checksums count on that.
        let exponent = 120 + random.byte() % 8;
        if matches!(self.factors, Factors::Exponent) {
            block[0] = exponent;
        }
    }

    /// The scale and the min of one weight.
    fn factors(&self, block: &[u8], index: usize) -> (f32, f32) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        match &self.factors {
            Factors::Halves(bytes) if bytes.len() == 2 => (half(bytes.start), 0.0),
            Factors::Halves(bytes) if self.depth == 256 => (half(bytes.start), -half(bytes.start + 2)),
            Factors::Halves(bytes) => (half(bytes.start), half(bytes.start + 2)),
            Factors::HalfOver(divisor) => (half(0) / divisor, 0.0),
            Factors::Nibbles => {
                let nibbles = (0..4).map(|part| u16::from(block[49 + 2 * part] / 16) << (4 * part));
                (f16::from_bits(nibbles.sum()).to_f32() / 8.0, 0.0)
            }
            Factors::Exponent => (2f64.powi(i32::from(block[0]) - 128) as f32, 0.0),
            Factors::E4m3 if block[index / 16] == 0x7f => (0.0, 0.0),
            Factors::E4m3 => (super::source::e4m3(block[index / 16]).abs() / 2.0, 0.0),
        }
    }

    /// The weights of one block.
    pub fn terms(&self, block: &[u8]) -> impl Iterator<Item = Term> {
        (0..self.depth).map(move |index| {
            let ([quant, sub_scale, sub_min], (scale, min)) =
                ((self.integers)(block, index), self.factors(block, index));
            let value = scale * sub_scale as f32 * quant as f32 + min * sub_min as f32;
            Term { value, quant, sub_scale, sub_min, scale, min }
        })
    }
}

fn plain(quant: i32) -> [i32; 3] {
    [quant, 1, 1]
}

/// Field `index` of a byte whose fields have `width` bits.
pub(super) fn bits(byte: u8, index: usize, width: usize) -> i32 {
    i32::from(byte) >> (index * width) & ((1 << width) - 1)
}

fn nibble(bytes: &[u8], i: usize) -> i32 {
    bits(bytes[i % 16], i / 16, 4)
}

fn five_bits(bytes: &[u8], i: usize) -> i32 {
    nibble(&bytes[4..], i) + 16 * bits(bytes[i / 8], i % 8, 1)
}

fn two_bits(bytes: &[u8], i: usize) -> i32 {
    bits(bytes[i / 128 * 32 + i % 32], i % 128 / 32, 2)
}

fn e2m1(code: i32) -> i32 {
    E2M1[code as usize % 8] * if code < 8 { 1 } else { -1 }
}

fn q2_k(b: &[u8], i: usize) -> [i32; 3] {
    [two_bits(&b[16..], i), bits(b[i / 16], 0, 4), bits(b[i / 16], 1, 4)]
}

fn q3_k(b: &[u8], i: usize) -> [i32; 3] {
    let j = i / 16;
    let sub_scale = bits(b[96 + j % 8], j / 8, 4) + 16 * bits(b[104 + j % 4], j / 4, 2);
    [two_bits(&b[32..], i) + 4 * bits(b[i % 32], i / 32, 1) - 4, sub_scale - 32, 0]
}

fn q4_k(b: &[u8], nibbles: &[u8], i: usize, fifth_bit: i32) -> [i32; 3] {
    let (j, s) = (i / 32, &b[4..16]);
    let (sub_scale, sub_min) = match j {
        ..4 => (s[j] % 64, s[j + 4] % 64),
        _ => (s[j + 4] % 16 + s[j - 4] / 64 * 16, s[j + 4] / 16 + s[j] / 64 * 16),
    };
    [bits(nibbles[j / 2 * 32 + i % 32], j % 2, 4) + 16 * fifth_bit, sub_scale.into(), sub_min.into()]
}

fn q6_k(b: &[u8], i: usize) -> [i32; 3] {
    let low = bits(b[i / 128 * 64 + i % 64], i % 128 / 64, 4);
    [low + 16 * two_bits(&b[128..], i) - 32, (b[192 + i / 16] as i8).into(), 0]
}

fn iq4_xs(b: &[u8], i: usize) -> [i32; 3] {
    let j = i / 32;
    let sub_scale = bits(b[4 + j / 2], j % 2, 4) + 16 * bits(b[2 + j / 4], j % 4, 2);
    [IQ4[nibble(&b[8 + 16 * j..], i % 32) as usize], sub_scale - 32, 0]
}

/// A byte is a fraction of 256, whose base-3 digits are the quants.
fn tq1_0(b: &[u8], i: usize) -> [i32; 3] {
    let (byte, digit) = match i {
        ..160 => (b[i % 32], i / 32),
        160..240 => (b[32 + i % 16], (i - 160) / 16),
        _ => (b[48 + i % 4], (i - 240) / 4),
    };
    plain(i32::from(byte) * 3i32.pow(digit as u32 + 1) / 256 % 3 - 1)
}

/// The `width` bits that start at this bit of little-endian bytes.
fn bits_at(bytes: &[u8], start: usize, width: usize) -> usize {
    (0..width).map(|bit| usize::from(bytes[(start + bit) / 8] >> ((start + bit) % 8) & 1) << bit).sum()
}

/// Field `index` of a point in a grid.
fn rank(point: u16, index: usize, width: usize) -> usize {
    bits_at(&point.to_le_bytes(), index * width, width)
}

/// Whether weight `i` of eight is negative, by seven stored signs. The last makes their parity even.
fn sign_of_seven(seven: usize, i: usize) -> usize {
    if i % 8 < 7 { seven >> (i % 8) & 1 } else { seven.count_ones() as usize % 2 }
}

fn with_odd_scale(magnitude: i32, sign: usize, scale: usize) -> [i32; 3] {
    [if sign == 1 { -magnitude } else { magnitude }, 2 * scale as i32 + 1, 0]
}

/// Eight times a weight of IQ1's grid that is shifted by an eighth.
fn iq1(index: usize, i: usize, is_down: usize, scale: usize) -> [i32; 3] {
    with_odd_scale(8 * (rank(grids::IQ1[index], i % 8, 2) as i32 - 1) + 1 - 2 * is_down as i32, 0, scale)
}

fn iq1_s(b: &[u8], i: usize) -> [i32; 3] {
    let group = &b[34 + i / 32 * 2..];
    let index = usize::from(b[2 + i / 8]) + 256 * bits_at(group, i % 32 / 8 * 3, 3);
    iq1(index, i, bits_at(group, 15, 1), bits_at(group, 12, 3))
}

fn iq1_m(b: &[u8], i: usize) -> [i32; 3] {
    let index = usize::from(b[i / 8]) + 256 * bits_at(&b[32..], i / 8 * 4, 3);
    iq1(index, i, bits_at(&b[32..], i / 8 * 4 + 3, 1), bits_at(&b[48 + i / 64 * 2..], i % 64 / 16 * 3, 3))
}

fn iq2_xxs(b: &[u8], i: usize) -> [i32; 3] {
    let (group, point) = (&b[2 + i / 32 * 8..], i % 32 / 8);
    let magnitude = IQ2[rank(grids::IQ2_XXS[usize::from(group[point])], i % 8, 2)];
    with_odd_scale(magnitude, sign_of_seven(bits_at(group, 32 + 7 * point, 7), i), bits_at(group, 60, 4))
}

fn iq2_xs(b: &[u8], i: usize) -> [i32; 3] {
    let point = &b[2 + i / 8 * 2..];
    let magnitude = IQ2[rank(grids::IQ2_XS[bits_at(point, 0, 9)], i % 8, 2)];
    with_odd_scale(magnitude, sign_of_seven(bits_at(point, 9, 7), i), bits_at(&b[66..], i / 16 * 4, 4))
}

fn iq2_s(b: &[u8], i: usize) -> [i32; 3] {
    let index = usize::from(b[2 + i / 8]) + 256 * bits_at(&b[66..], i / 8 * 2, 2);
    let magnitude = IQ2[rank(grids::IQ2_S[index], i % 8, 2)];
    with_odd_scale(magnitude, bits_at(&b[34..], i, 1), bits_at(&b[74..], i / 16 * 4, 4))
}

fn iq3_xxs(b: &[u8], i: usize) -> [i32; 3] {
    let (magnitude, group) =
        (IQ3_XXS[rank(grids::IQ3_XXS[usize::from(b[2 + i / 4])], i % 4, 3)], &b[66 + i / 32 * 4..]);
    with_odd_scale(magnitude, sign_of_seven(bits_at(group, i % 32 / 8 * 7, 7), i), bits_at(group, 28, 4))
}

fn iq3_s(b: &[u8], i: usize) -> [i32; 3] {
    let index = usize::from(b[2 + i / 4]) + 256 * bits_at(&b[66..], i / 4, 1);
    let magnitude = 2 * rank(grids::IQ3_S[index], i % 4, 3) as i32 + 1;
    with_odd_scale(magnitude, bits_at(&b[74..], i, 1), bits_at(&b[106..], i / 32 * 4, 4))
}
