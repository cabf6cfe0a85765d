//! Random weights in the formats whose scales come in an array of their own.

use std::iter::repeat_with;

use anyhow::Result;
use fastrand::Rng;
use millstone::{Format, Fp8, MatRef, PackedWeights, Packer, Quantization, Scales, ZeroPoints};

use super::{Weights, field, random_bytes};
use crate::bench::matrix::{Matrix, collect};

/// Scales that keep quants of up to `largest` within 1.
fn random_scales(rows: usize, cols: usize, largest: f32, rng: &mut Rng) -> Result<Vec<f32>> {
    collect(rows, cols, repeat_with(|| (1.0 + rng.f32()) / (2.0 * largest)))
}

/// `i8` or FP8 weights, with a scale for each feature.
pub struct Bytes {
    format: Format,
    k: usize,
    codes: Vec<u8>,
    scales: Vec<f32>,
    /// Of each code.
    values: [f64; 256],
}

impl Bytes {
    pub fn random(&Matrix { format, m, k, .. }: &Matrix, rng: &mut Rng) -> Result<Self> {
        let value = |code: u8| if format == Format::Fp8 { e4m3(code) } else { code.cast_signed().into() };
        let values: [f64; 256] = std::array::from_fn(|code| value(code as u8));
        let mut codes = random_bytes(m, k, rng)?;
        codes.iter_mut().filter(|code| values[usize::from(**code)].is_nan()).for_each(|code| *code = 0);
        let largest = values.into_iter().fold(0.0, f64::max);
        Ok(Self { format, k, codes, scales: random_scales(m, 1, largest as f32, rng)?, values })
    }
}

fn e4m3(code: u8) -> f64 {
    let magnitude = match (i32::from(code >> 3 & 15), f64::from(code & 7)) {
        (15, 7.0) => f64::NAN,
        (0, fraction) => fraction / 512.0,
        (exponent, fraction) => (8.0 + fraction) * 2f64.powi(exponent - 10),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

impl Weights for Bytes {
    fn pack(&self, packer: Packer<'_>) -> millstone::Result<PackedWeights> {
        let (m, k, scales) = (self.scales.len(), self.k, &self.scales[..]);
        if self.format == Format::Fp8 {
            let codes = MatRef::row_major(&self.codes, m, k)?;
            packer.from_fp8(Fp8 { codes, scales: Scales::F32(scales), tile_features: 1, tile_depth: k })
        } else {
            let quants = MatRef::<i8>::row_major(bytemuck::cast_slice(&self.codes), m, k)?;
            packer.from_integers(quants, Quantization { scales, ..Quantization::NONE })
        }
    }

    fn decode(&self, feature: usize, row: &mut [f64]) {
        for (weight, &code) in row.iter_mut().zip(&self.codes[feature * self.k..]) {
            *weight = f64::from(self.scales[feature]) * self.values[usize::from(code)];
        }
    }
}

/// The bits and the block size of a `MatMulNBits` format, and whether it is given zero points.
pub type NBitsKind = (usize, usize, bool);

pub fn nbits_of(format: Format) -> Option<NBitsKind> {
    Some(match format {
        Format::NBits4 => (4, 32, false),
        Format::NBits8 => (8, 32, false),
        Format::NBits2Z => (2, 32, true),
        Format::NBits4Z => (4, 32, true),
        Format::NBits8Z => (8, 32, true),
        Format::NBits2B16 => (2, 16, true),
        Format::NBits4B16 => (4, 16, true),
        Format::NBits8B16 => (8, 16, true),
        _ => return None,
    })
}

pub struct NBits {
    m: usize,
    k: usize,
    bits: usize,
    block_size: usize,
    quants: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Option<Vec<u8>>,
}

impl NBits {
    pub fn random(&Matrix { m, k, .. }: &Matrix, kind: NBitsKind, rng: &mut Rng) -> Result<Self> {
        let (bits, block_size, has_zero_points) = kind;
        let blocks = k.div_ceil(block_size);
        let quants = random_bytes(m, blocks * block_size * bits / 8, rng)?;
        let scales = random_scales(m, blocks, (1 << bits) as f32, rng)?;
        let zero_points = has_zero_points.then(|| random_bytes(m, (blocks * bits).div_ceil(8), rng)).transpose()?;
        Ok(Self { m, k, bits, block_size, quants, scales, zero_points })
    }

    fn row_of<'a, T>(&self, matrix: &'a [T], feature: usize) -> &'a [T] {
        let len = matrix.len() / self.m;
        &matrix[feature * len..][..len]
    }
}

impl Weights for NBits {
    fn pack(&self, packer: Packer<'_>) -> millstone::Result<PackedWeights> {
        packer.from_nbits(millstone::NBits {
            features: self.m,
            depth: self.k,
            bits: self.bits,
            block_size: self.block_size,
            quants: &self.quants,
            scales: Scales::F32(&self.scales),
            zero_points: self.zero_points.as_deref().map_or(ZeroPoints::Absent, ZeroPoints::Packed),
        })
    }

    fn decode(&self, feature: usize, row: &mut [f64]) {
        let (quants, scales) = (self.row_of(&self.quants, feature), self.row_of(&self.scales, feature));
        let zero_points = self.zero_points.as_ref().map(|all| self.row_of(all, feature));
        for (block, (weights, &scale)) in row.chunks_mut(self.block_size).zip(scales).enumerate() {
            let zero = zero_points.map_or(1 << (self.bits - 1), |bytes| field(bytes, self.bits, 1, block));
            for (weight, index) in weights.iter_mut().zip(block * self.block_size..) {
                *weight = f64::from(scale) * (f64::from(field(quants, self.bits, 1, index)) - f64::from(zero));
            }
        }
    }

    fn largest_offset(&self) -> f64 {
        1.0
    }
}
