//! Formats that files hold as plain rows: floats, and GGUF's blocks.
//!
//! Each weight is decoded by its format's formula, so a fault in the library's packing shows too. The formulas that need
//! a grid are those of the library's scalar reference.

use std::borrow::Cow;

use anyhow::{Result, bail};
use fastrand::Rng;
use millstone::selftest::dequantized_blocks;
use millstone::{Format, PackedWeights, Packer, bf16, f16};

use super::{Weights, field, random_bytes};
use crate::bench::matrix::Matrix;

const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const E2M1: [f64; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

pub struct Blocks<'a> {
    format: Format,
    m: usize,
    k: usize,
    bytes: Cow<'a, [u8]>,
    codec: Codec,
}

impl<'a> Blocks<'a> {
    pub fn load(&Matrix { format, m, k, bytes, .. }: &Matrix<'a>, rng: &mut Rng) -> Result<Self> {
        let codec = Codec::of(format)?;
        let bytes = match bytes {
            Some(bytes) => Cow::Borrowed(bytes),
            None => {
                let mut bytes = random_bytes(m, format.row_bytes(k)?, rng)?;
                bytes.chunks_exact_mut(codec.bytes).for_each(|block| codec.make_valid(format, block, rng));
                Cow::Owned(bytes)
            }
        };
        Ok(Self { format, m, k, bytes, codec })
    }
}

impl Weights for Blocks<'_> {
    fn pack(&self, packer: Packer<'_>) -> millstone::Result<PackedWeights> {
        packer.from_bytes(self.format, &self.bytes, self.m, self.k)
    }

    fn decode(&self, feature: usize, row: &mut [f64]) {
        let row_bytes = self.bytes.len() / self.m;
        (self.codec.decode)(&self.bytes[feature * row_bytes..][..row_bytes], row);
    }
}

struct Codec {
    /// In a block.
    bytes: usize,
    /// Where its f16 scale and min lie.
    halves: &'static [usize],
    decode: fn(&[u8], &mut [f64]),
}

/// A codec from a block's weights and bytes, its f16 fields, and the value of weight `i` in block `b`; or from a format
/// that the reference decodes.
macro_rules! codec {
    ($format:ident in $bytes:literal, $halves:expr) => {
        Codec {
            bytes: $bytes,
            halves: &$halves,
            decode: |bytes, row| {
                let values = dequantized_blocks($format, bytes).expect("it is one of GGUF's block formats");
                row.iter_mut().zip(values).for_each(|(weight, value)| *weight = value.into());
            },
        }
    };
    ($depth:literal in $bytes:literal, [$($half:ident at $at:literal),*], |$b:ident, $i:pat_param| $value:expr) => {
        Codec {
            bytes: $bytes,
            halves: &[$($at),*],
            decode: |bytes, row| {
                for ($b, weights) in bytes.as_chunks::<$bytes>().0.iter().zip(row.as_chunks_mut::<$depth>().0) {
                    $(let $half = f16::from_le_bytes([$b[$at], $b[$at + 1]]).to_f64();)*
                    weights.iter_mut().enumerate().for_each(|($i, weight)| *weight = $value);
                }
            },
        }
    };
}

impl Codec {
    #[rustfmt::skip]
    fn of(format: Format) -> Result<Self> {
        use Format::*;
        Ok(match format {
            F32 => codec!(1 in 4, [], |b, _| f32::from_le_bytes(*b).into()),
            F64 => codec!(1 in 8, [], |b, _| f64::from_le_bytes(*b)),
            F16 => codec!(1 in 2, [], |b, _| f16::from_le_bytes(*b).to_f64()),
            Bf16 => codec!(1 in 2, [], |b, _| bf16::from_le_bytes(*b).to_f32().into()),
            I8 => codec!(1 in 1, [], |b, _| signed(b[0])),
            Q4_0 => codec!(32 in 18, [d at 0], |b, i| d * (q(&b[2..], 4, 16, i) - 8.0)),
            Q4_1 => codec!(32 in 20, [d at 0, min at 2], |b, i| d * q(&b[4..], 4, 16, i) + min),
            Q5_0 => codec!(32 in 22, [d at 0], |b, i| d * (five_bits(&b[2..], i) - 16.0)),
            Q5_1 => codec!(32 in 24, [d at 0, min at 2], |b, i| d * five_bits(&b[4..], i) + min),
            Q8_0 => codec!(32 in 34, [d at 0], |b, i| d * signed(b[2 + i])),
            Q2_K => codec!(256 in 84, [d at 80, min at 82], |b, i| {
                d * f64::from(b[i / 16] & 15) * q(&b[16..], 2, 32, i) - min * f64::from(b[i / 16] >> 4)
            }),
            Q3_K => codec!(256 in 110, [d at 108], |b, i| {
                let scale = q(&b[96..], 4, 8, i / 16) + 16.0 * q(&b[104..], 2, 4, i / 16) - 32.0;
                d * scale * (q(&b[32..], 2, 32, i) + 4.0 * q(b, 1, 32, i) - 4.0)
            }),
            Q4_K => codec!(256 in 144, [d at 0, min at 2], |b, i| {
                d * six_bits(b, 0, i / 32) * q(&b[16..], 4, 32, i) - min * six_bits(b, 4, i / 32)
            }),
            Q5_K => codec!(256 in 176, [d at 0, min at 2], |b, i| {
                let quant = q(&b[48..], 4, 32, i) + 16.0 * q(&b[16..], 1, 32, i);
                d * six_bits(b, 0, i / 32) * quant - min * six_bits(b, 4, i / 32)
            }),
            Q6_K => codec!(256 in 210, [d at 208], |b, i| {
                d * signed(b[192 + i / 16]) * (q(b, 4, 64, i) + 16.0 * q(&b[128..], 2, 32, i) - 32.0)
            }),
            Iq4Nl => codec!(32 in 18, [d at 0], |b, i| d * f64::from(IQ4[code(&b[2..], i)])),
            Iq4Xs => codec!(256 in 136, [d at 0], |b, i| {
                let scale = q(&b[4..], 4, 1, i / 32) + 16.0 * q(&b[2..], 2, 1, i / 32) - 32.0;
                d * scale * f64::from(IQ4[code(&b[8..], i)])
            }),
            Mxfp4 => codec!(32 in 17, [], |b, i| 2f64.powi(i32::from(b[0]) - 127) * E2M1[code(&b[1..], i)]),
            Tq1_0 => codec!(256 in 54, [d at 52], |b, i| d * (trit(b, i) - 1.0)),
            Tq2_0 => codec!(256 in 66, [d at 64], |b, i| d * (q(b, 2, 32, i) - 1.0)),
            Iq1S => codec!(Iq1S in 50, [0]),
            Iq1M => codec!(Iq1M in 56, []),
            Iq2Xxs => codec!(Iq2Xxs in 66, [0]),
            Iq2Xs => codec!(Iq2Xs in 74, [0]),
            Iq2S => codec!(Iq2S in 82, [0]),
            Iq3Xxs => codec!(Iq3Xxs in 98, [0]),
            Iq3S => codec!(Iq3S in 110, [0]),
            Nvfp4 => codec!(64 in 36, [], |b, i| ue4m3(b[i / 16]) * E2M1[usize::from(field(&b[4..], 4, 8, i))]),
            Q1_0 => codec!(128 in 18, [d at 0], |b, i| d * (2.0 * q(&b[2..], 1, 1, i) - 1.0)),
            Q2_0 => codec!(64 in 18, [d at 0], |b, i| d * (q(&b[2..], 2, 1, i) - 1.0)),
            _ => bail!("bench cannot read {format} weights"),
        })
    }

    /// Turns random bytes into a block that a model could hold: finite, of modest size, and with no unused code.
    fn make_valid(&self, format: Format, block: &mut [u8], rng: &mut Rng) {
        let mut value = || 2.0 * rng.f64() - 1.0;
        match format {
            Format::F32 => block.copy_from_slice(&(value() as f32).to_le_bytes()),
            Format::F64 => block.copy_from_slice(&value().to_le_bytes()),
            Format::F16 => block.copy_from_slice(&f16::from_f32(value() as f32).to_le_bytes()),
            Format::Bf16 => block.copy_from_slice(&bf16::from_f32(value() as f32).to_le_bytes()),
            Format::Mxfp4 => block[0] = 120 + block[0] % 4,
            Format::Nvfp4 => block[..4].iter_mut().for_each(|scale| *scale %= 32),
            // The top nibble of its scale.
            Format::Iq1M => block[55] = block[55] % 16 + 0x10,
            Format::Tq2_0 => block.iter_mut().for_each(|byte| *byte &= !(*byte >> 1 & 0x55)),
            _ => {}
        }
        for &at in self.halves {
            block[at..at + 2].copy_from_slice(&f16::from_f32(value() as f32 / 64.0).to_le_bytes());
        }
    }
}

#[inline(always)]
fn q(bytes: &[u8], bits: usize, run: usize, index: usize) -> f64 {
    field(bytes, bits, run, index).into()
}

fn code(bytes: &[u8], index: usize) -> usize {
    field(bytes, 4, 16, index).into()
}

fn signed(byte: u8) -> f64 {
    byte.cast_signed().into()
}

/// An E4M3 float with no sign, whose NaN counts as 0.
fn ue4m3(code: u8) -> f64 {
    match (code >> 3 & 15, f64::from(code & 7)) {
        _ if code == 0x7f => 0.0,
        (0, mantissa) => mantissa / 512.0,
        (exponent, mantissa) => (8.0 + mantissa) * 2f64.powi(i32::from(exponent) - 10),
    }
}

/// Four bytes of top bits, and then the nibbles.
fn five_bits(bytes: &[u8], index: usize) -> f64 {
    q(&bytes[4..], 4, 16, index) + 16.0 * q(bytes, 1, 1, index)
}

/// A group's scale (`shift` 0) or min (`shift` 4) in Q4_K or Q5_K.
fn six_bits(block: &[u8], shift: usize, group: usize) -> f64 {
    let whole = block[4 + shift + group % 4];
    f64::from(if group < 4 { whole & 63 } else { block[8 + group] >> shift & 15 | whole >> 6 << 4 })
}

/// Runs of 32, 16 and 4 bytes each give their first digits, then their second. A byte is a fraction in base 3.
fn trit(block: &[u8], index: usize) -> f64 {
    let (first, run, index) = match index {
        ..160 => (0, 32, index),
        160..240 => (32, 16, index - 160),
        _ => (48, 4, index - 240),
    };
    let fraction = block[first + index % run].wrapping_mul(3u8.pow((index / run) as u32));
    f64::from((u16::from(fraction) * 3) >> 8)
}
