//! Quantises float weights.

use alloc::vec::Vec;

use half::f16;
use num_traits::float::FloatCore;

use super::{PackedWeights, Quantization, Source};
use crate::buffer::zeros;
use crate::{Error, Format, MatRef, Result};

const BLOCK: usize = 32;

impl Format {
    /// Quantises weights to rows of `q4_0` or `q8_0` blocks: the same bytes as GGUF's own tools write.
    pub fn quantize(self, weights: MatRef<'_, f32>) -> Result<Vec<u8>> {
        let quantize: fn(&[f32; BLOCK], &mut [u8]) = match self {
            Self::Q4_0 => q4_0,
            Self::Q8_0 => q8_0,
            _ => return Err(Error::InvalidArgument("weights can be quantised to q4_0, q8_0 and i8")),
        };
        let (source, shape) = (Source::of(weights), weights.shape());
        let mut bytes = zeros(self.row_bytes(shape.cols)?.checked_mul(shape.rows).ok_or(Error::SizeOverflow)?)?;
        for (index, block) in bytes.chunks_exact_mut(self.row_bytes(BLOCK)?).enumerate() {
            let mut values = [0.0; BLOCK];
            // SAFETY: the view holds f32.
            unsafe { source.read(index * BLOCK / shape.cols, index * BLOCK % shape.cols, &mut values) };
            check_finite(&values)?;
            quantize(&values, block);
            if f16::from_le_bytes([block[0], block[1]]).is_infinite() {
                return Err(Error::InvalidArgument("a weight is too large for its block's f16 scale"));
            }
        }
        Ok(bytes)
    }
}

impl PackedWeights {
    /// Quantises weights to `q4_0`, `q8_0` or `i8`, and packs them. For `i8`, each feature's largest becomes ±127.
    pub fn quantize(format: Format, weights: MatRef<'_, f32>) -> Result<Self> {
        let (source, features, depth) = (Source::of(weights), weights.shape().rows, weights.shape().cols);
        if format != Format::I8 {
            return Self::from_bytes(format, &format.quantize(weights)?, features, depth);
        }
        if features == 0 || depth == 0 {
            return Self::from_integers(MatRef::<i8>::row_major(&[], features, depth)?, Quantization::NONE);
        }
        let (mut quants, mut scales, mut row) = (zeros::<i8>(features * depth)?, zeros(features)?, zeros(depth)?);
        for (feature, quants) in quants.chunks_exact_mut(depth).enumerate() {
            // SAFETY: the view holds f32.
            unsafe { source.read(feature, 0, &mut row) };
            check_finite(&row)?;
            let scale = largest(&row).abs() / 127.0;
            quants
                .iter_mut()
                .zip(&row)
                .for_each(|(quant, value)| *quant = crate::generic::round_to_even(value / scale) as i8);
            scales[feature] = scale;
        }
        Self::from_integers(
            MatRef::row_major(&quants, features, depth)?,
            Quantization { scales: &scales, zero_points: &[0] },
        )
    }
}

fn check_finite(values: &[f32]) -> Result<()> {
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::InvalidArgument("a weight to quantise is infinite or NaN")) }
}

/// The first value of the largest magnitude.
fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

/// Writes a block's scale, and returns what values are multiplied by.
fn write_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

fn q4_0(values: &[f32; BLOCK], block: &mut [u8]) {
    let inverse = write_scale(largest(values) / -8.0, block);
    let quants = values.map(|value| ((value * inverse + 8.5) as u8).min(15));
    for (index, byte) in block[2..].iter_mut().enumerate() {
        *byte = quants[index] | quants[index + BLOCK / 2] << 4;
    }
}

/// Unlike ONNX, GGUF rounds ties away from zero.
fn q8_0(values: &[f32; BLOCK], block: &mut [u8]) {
    let inverse = write_scale(largest(values).abs() / 127.0, block);
    block[2..].copy_from_slice(&values.map(|value| FloatCore::round(value * inverse) as i8 as u8));
}
