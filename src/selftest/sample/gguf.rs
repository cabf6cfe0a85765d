//! GGUF's block formats by their definitions, one weight at a time. Nothing here is shared with packing.

use core::ops::Range;

use half::f16;

use super::Term;
use crate::types::Format;

const IQ4: [i32; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the magnitudes of E2M1.
const E2M1: [i32; 8] = [0, 1, 2, 3, 4, 6, 8, 12];

pub(super) struct Definition {
    /// The weights in a block.
    pub depth: usize,
    /// Where the scale and any min lie: `f16`s, or one exponent byte.
    pub factors: Range<usize>,
    /// The integers of one weight of a block: its quant less the format's zero, its sub-scale and its sub-min.
    integers: fn(&[u8], usize) -> [i32; 3],
}

impl Definition {
    pub fn of(format: Format) -> Option<Self> {
        let block = |depth, factors, integers| Some(Self { depth, factors, integers });
        match format {
            Format::Q4_0 => block(32, 0..2, |b, i| plain(nibble(&b[2..], i) - 8)),
            Format::Q4_1 => block(32, 0..4, |b, i| plain(nibble(&b[4..], i))),
            Format::Q5_0 => block(32, 0..2, |b, i| plain(five_bits(&b[2..], i) - 16)),
            Format::Q5_1 => block(32, 0..4, |b, i| plain(five_bits(&b[4..], i))),
            Format::Q8_0 => block(32, 0..2, |b, i| plain((b[2 + i] as i8).into())),
            Format::Iq4Nl => block(32, 0..2, |b, i| plain(IQ4[nibble(&b[2..], i) as usize])),
            Format::Mxfp4 => block(32, 0..1, |b, i| plain(e2m1(nibble(&b[1..], i)))),
            Format::Q2_K => block(256, 80..84, q2_k),
            Format::Q3_K => block(256, 108..110, q3_k),
            Format::Q4_K => block(256, 0..4, |b, i| q4_k(b, &b[16..], i, 0)),
            Format::Q5_K => block(256, 0..4, |b, i| q4_k(b, &b[48..], i, bits(b[16 + i % 32], i / 32, 1))),
            Format::Q6_K => block(256, 208..210, q6_k),
            Format::Iq4Xs => block(256, 0..2, iq4_xs),
            Format::Tq1_0 => block(256, 52..54, tq1_0),
            Format::Tq2_0 => block(256, 64..66, |b, i| plain(two_bits(b, i) - 1)),
            _ => None,
        }
    }

    /// The weights of one block.
    pub fn terms(&self, block: &[u8]) -> impl Iterator<Item = Term> {
        let half = |low, high| f16::from_le_bytes([low, high]).to_f32();
        let (scale, min) = match block[self.factors.clone()] {
            [a, b, c, d] => (half(a, b), if self.depth == 256 { -half(c, d) } else { half(c, d) }),
            [a, b] => (half(a, b), 0.0),
            _ => (2f64.powi(i32::from(block[0]) - 128) as f32, 0.0),
        };
        (0..self.depth).map(move |index| {
            let [quant, sub_scale, sub_min] = (self.integers)(block, index);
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
