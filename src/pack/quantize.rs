//! Quantises float weights.

use alloc::vec::Vec;

use half::f16;

use super::panels::Lane;
use super::{PackedWeights, Packer, gguf, read_piece};
use crate::buffer::zeros;
use crate::engine::Engine;
use crate::generic::{ROUNDER, round_to_even};
use crate::numerics::PACKED_SEGMENT;
use crate::types::{DataType, Error, Format, Layout, Quantization, Result, Weight};
use crate::view::{MatRef, RawMatrix};

pub(crate) const BLOCK: usize = 32;
const UNSUPPORTED: Error = Error::InvalidArgument("weights can be quantised to q4_0, q8_0 and i8");

/// Writes the GGUF block of some weights.
pub(crate) type Quantizer = fn(&[f32; BLOCK], &mut [u8]);

pub(crate) fn quantizer(format: Format) -> Option<Quantizer> {
    match format {
        Format::Q4_0 => Some(q4_0),
        Format::Q8_0 => Some(q8_0),
        _ => None,
    }
}

/// Weights that are read as `f32`, a piece at a time.
#[derive(Clone, Copy)]
struct Source<'a> {
    matrix: RawMatrix<'a>,
    /// Present if they have 16 bits.
    widener: Option<&'a Engine>,
}

impl<'a> Source<'a> {
    fn new(matrix: RawMatrix<'a>, packer: &Packer<'a>) -> Result<Self> {
        let widener = match matrix.data {
            DataType::F32 => None,
            DataType::F16 | DataType::Bf16 if cfg!(feature = "conversions") => Some(packer.chosen_engine()?),
            DataType::F16 | DataType::Bf16 => return Err(Error::NotInBuild { feature: "conversions" }),
            _ => return Err(Error::InvalidArgument("weights to quantise are f32, f16 or bf16")),
        };
        Ok(Self { matrix, widener })
    }

    /// As [`read_piece`].
    #[inline(always)]
    fn read(&self, feature: usize, start: usize, target: &mut [f32]) -> usize {
        let Some(engine) = self.widener else { return read_piece(self.matrix, feature, start, target) };
        let count = target.len().min(self.matrix.cols() - start);
        let piece = self.matrix.block(feature..feature + 1, start..start + count);
        engine.copy(piece, RawMatrix::of_mut_slice(&mut target[..count]));
        count
    }
}

impl Format {
    /// Quantises weights to rows of `q4_0` or `q8_0` blocks: the same bytes as GGUF's own tools write.
    pub fn quantize(self, weights: MatRef<'_, f32>) -> Result<Vec<u8>> {
        self.quantize_from(weights)
    }

    /// The same from `f32`, `f16` or `bf16`.
    pub fn quantize_from<T: Weight>(self, weights: MatRef<'_, T>) -> Result<Vec<u8>> {
        self.quantize_rows(Source::new(weights.raw(), &Packer::new())?)
    }

    fn quantize_rows(self, source: Source<'_>) -> Result<Vec<u8>> {
        let (quantize, [features, depth]) = (quantizer(self).ok_or(UNSUPPORTED)?, source.matrix.dims);
        let mut bytes = zeros(self.row_bytes(depth)?.checked_mul(features).ok_or(Error::SizeOverflow)?)?;
        for (index, block) in bytes.chunks_exact_mut(self.row_bytes(BLOCK)?).enumerate() {
            quantize_block(quantize, source, index * BLOCK / depth, index * BLOCK % depth, block)?;
        }
        Ok(bytes)
    }
}

impl PackedWeights {
    /// Quantises weights to `q4_0`, `q8_0` or `i8`, and packs them. For `i8`, each feature's largest becomes ±127.
    pub fn quantize(format: Format, weights: MatRef<'_, f32>) -> Result<Self> {
        Packer::new().quantize(format, weights)
    }

    /// The same from `f32`, `f16` or `bf16`. The result is that of the weights as `f32`, but no such copy is made.
    pub fn quantize_from<T: Weight>(format: Format, weights: MatRef<'_, T>) -> Result<Self> {
        Packer::new().quantize_from(format, weights)
    }
}

impl Packer<'_> {
    /// As [`PackedWeights::quantize`].
    pub fn quantize(&self, format: Format, weights: MatRef<'_, f32>) -> Result<PackedWeights> {
        self.quantize_from(format, weights)
    }

    /// As [`PackedWeights::quantize_from`].
    pub fn quantize_from<T: Weight>(&self, format: Format, weights: MatRef<'_, T>) -> Result<PackedWeights> {
        self.quantized(format, Source::new(weights.raw(), self)?)
    }

    fn quantized(&self, format: Format, source: Source<'_>) -> Result<PackedWeights> {
        match format {
            Format::Q4_0 => self.quantize_blocks(format, source, q4_0, gguf::q4_0),
            Format::Q8_0 => self.quantize_blocks(format, source, q8_0, gguf::q8_0),
            Format::I8 => self.quantize_features(source),
            _ => Err(UNSUPPORTED),
        }
    }

    /// Each block goes straight into its panel, so no quantised copy of the matrix is made.
    fn quantize_blocks<const N: usize>(
        &self,
        format: Format,
        source: Source<'_>,
        quantize: Quantizer,
        unpack: impl Fn(&[u8; N], &mut Lane<'_>) + Sync + Copy,
    ) -> Result<PackedWeights> {
        let ([features, depth], layout) = (source.matrix.dims, Layout::panels(format));
        // This refuses a partial block.
        format.row_bytes(depth)?;
        let packed = self.uninitialised(layout, layout.block(), features, depth)?;
        self.fill(packed, BLOCK, move |feature, start, lane| {
            let mut block = [0; N];
            quantize_block(quantize, source, feature, start, &mut block).map(|()| unpack(&block, lane))
        })
    }

    /// One pass finds each feature's scale, and a second rounds its weights into their panel.
    fn quantize_features(&self, source: Source<'_>) -> Result<PackedWeights> {
        let dims @ [features, depth] = source.matrix.dims;
        if source.matrix.is_empty() {
            return self.integers_from(DataType::I8, dims, Quantization::NONE, |_, _, _| 0);
        }
        let mut scales = zeros(features)?;
        self.for_each_range(dims, 1, (&mut scales, 1), &|features, scales: &mut [f32]| {
            let mut values = [0.0f32; PACKED_SEGMENT];
            for (feature, scale) in features.zip(scales) {
                let mut most = 0;
                for start in (0..depth).step_by(PACKED_SEGMENT) {
                    let count = source.read(feature, start, &mut values);
                    most = most.max(largest_bits(&values[..count]));
                }
                *scale = f32::from_bits(most) / 127.0;
            }
            Ok(())
        })?;
        check_finite(&scales)?;
        let scales = &scales[..];
        let quantization = Quantization { scales, zero_points: &[0] };
        self.integers_from(DataType::I8, dims, quantization, move |feature, start, quants| {
            let (mut values, scale) = ([0.0f32; PACKED_SEGMENT], scales[feature]);
            let count = source.read(feature, start, &mut values);
            for (quant, value) in quants.iter_mut().zip(&values[..count]) {
                *quant = round_to_even(value / scale) as i8 as u8;
            }
            count
        })
    }
}

/// Writes the block of a feature that starts at this depth.
#[inline(always)]
fn quantize_block(
    quantize: Quantizer,
    source: Source<'_>,
    feature: usize,
    start: usize,
    block: &mut [u8],
) -> Result<()> {
    let mut values = [0.0; BLOCK];
    source.read(feature, start, &mut values);
    check_finite(&values)?;
    quantize(&values, block);
    if f16::from_le_bytes([block[0], block[1]]).is_infinite() {
        return Err(Error::InvalidArgument("a weight is too large for its block's f16 scale"));
    }
    Ok(())
}

fn check_finite(values: &[f32]) -> Result<()> {
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::InvalidArgument("a weight to quantise is infinite or NaN")) }
}

/// The bits of the largest magnitude. Magnitudes are in the order of their bits, with NaNs last, and a maximum of
/// integers vectorises.
#[inline(always)]
fn largest_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |most, value| most.max(value.abs().to_bits() as i32)) as u32
}

/// Writes a block's scale, and returns what values are multiplied by.
fn write_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The low byte of a value that is held within bounds, and made whole by `adjust`, which is also given the nearest
/// integer. Unlike a cast, it vectorises.
#[inline(always)]
fn rounded_byte(value: f32, [least, most]: [f32; 2], adjust: impl Fn(f32, f32) -> f32) -> u8 {
    let value = if value.is_nan() { 0.0 } else { value.clamp(least, most) };
    (adjust(value, round_to_even(value)) + ROUNDER).to_bits() as u8
}

fn q4_0(values: &[f32; BLOCK], block: &mut [u8]) {
    let most = largest_bits(values);
    let first_largest = values.iter().find(|value| most > 0 && value.abs().to_bits() == most);
    let inverse = write_scale(first_largest.unwrap_or(&0.0) / -8.0, block);
    let down = |value: f32, nearest: f32| if nearest > value { nearest - 1.0 } else { nearest };
    let quants = values.map(|value| rounded_byte(value * inverse + 8.5, [0.0, 15.0], down));
    for (index, byte) in block[2..][..BLOCK / 2].iter_mut().enumerate() {
        *byte = quants[index] | quants[index + BLOCK / 2] << 4;
    }
}

/// Unlike ONNX, GGUF rounds ties away from zero.
fn q8_0(values: &[f32; BLOCK], block: &mut [u8]) {
    let inverse = write_scale(f32::from_bits(largest_bits(values)) / 127.0, block);
    let away = |value: f32, nearest: f32| {
        if (value - nearest).abs() == 0.5 { value + 0.5f32.copysign(value) } else { nearest }
    };
    block[2..].copy_from_slice(&values.map(|value| rounded_byte(value * inverse, [-128.0, 127.0], away)));
}
