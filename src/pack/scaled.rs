//! Formats whose scales come in an array of their own: ONNX `MatMulNBits`, and FP8.

use half::{bf16, f16};

use super::panels::Lane;
use super::{PackedWeights, Packer, read_piece};
use crate::numerics::PACKED_SEGMENT;
use crate::types::{Block, Error, FP8_OVER_F16, Format, Layout, Result};
use crate::view::MatRef;

/// An array of scales. `f16` ones stay `f16` when packed.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the variants are named for their types")]
pub enum Scales<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

impl Scales<'_> {
    fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
            Self::Bf16(values) => values[index].to_f32(),
        }
    }

    fn packed_size(self) -> u8 {
        if matches!(self, Self::F16(_)) { 2 } else { 4 }
    }

    #[inline(always)]
    fn push(self, index: usize, lane: &mut Lane<'_>) {
        match self {
            Self::F32(values) => lane.push(values[index].to_bits()),
            Self::F16(values) => lane.push(values[index].to_bits()),
            Self::Bf16(values) => lane.push(values[index].to_f32().to_bits()),
        }
    }
}

/// The zero points of [`NBits`].
#[derive(Clone, Copy, Debug)]
pub enum ZeroPoints<'a> {
    /// Each is half the range: 8 for 4 bits.
    Absent,
    /// Packed like the weights, with each feature's padded to a byte.
    Packed(&'a [u8]),
    /// One for each scale.
    Floats(Scales<'a>),
}

/// The weights of an ONNX `MatMulNBits` node, each `(quant - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct NBits<'a> {
    /// The node's `N`.
    pub features: usize,
    /// The node's `K`. The last block of each feature is padded.
    pub depth: usize,
    /// 2, 4 or 8.
    pub bits: usize,
    /// A power of two, from 16.
    pub block_size: usize,
    /// Features by blocks by bytes. Adjacent quants share a byte, the first in its low bits.
    pub quants: &'a [u8],
    /// Features by blocks.
    pub scales: Scales<'a>,
    /// Features by blocks.
    pub zero_points: ZeroPoints<'a>,
}

/// FP8 weights in E4M3 (no infinities, one NaN code for each sign), each times the scale of its tile.
#[derive(Clone, Copy, Debug)]
pub struct Fp8<'a> {
    /// One row for each output feature.
    pub codes: MatRef<'a, u8>,
    /// One for each tile, in row-major order. A finite one is less than 2¹²⁰.
    pub scales: Scales<'a>,
    /// The features in a tile: 1 for a scale each, m for one scale in all.
    pub tile_features: usize,
    /// The depths in a tile: k, or a power of two from 32.
    pub tile_depth: usize,
}

impl NBits<'_> {
    fn format(&self) -> Result<Format> {
        if !self.block_size.is_power_of_two() || self.block_size < 16 {
            return Err(Error::InvalidArgument("the block size of MatMulNBits is a power of two, from 16"));
        }
        Ok(match (self.bits, self.block_size, self.zero_points) {
            (2, 16, _) => Format::NBits2B16,
            (4, 16, _) => Format::NBits4B16,
            (8, 16, _) => Format::NBits8B16,
            (4, _, ZeroPoints::Absent) => Format::NBits4,
            (8, _, ZeroPoints::Absent) => Format::NBits8,
            (2, ..) => Format::NBits2Z,
            (4, ..) => Format::NBits4Z,
            (8, ..) => Format::NBits8Z,
            _ => return Err(Error::InvalidArgument("MatMulNBits has 2, 4 or 8 bits")),
        })
    }

    #[inline(never)]
    fn pack<const BITS: usize>(&self, packer: &Packer<'_>, packed: PackedWeights) -> Result<PackedWeights> {
        let (blocks, step) = (self.depth.div_ceil(self.block_size), usize::from(packed.block.depth));
        let (row_bytes, shift) = (blocks * (self.block_size / 8 * BITS), self.block_size.ilog2());
        let field = |bytes: &[u8], index: usize| bytes[index * BITS / 8] >> (index * BITS % 8) & u8::MAX >> (8 - BITS);
        let Self { depth, quants, scales, zero_points, .. } = *self;
        packer.fill(packed, step, move |feature, start, lane| {
            let block = start >> shift;
            scales.push(feature * blocks + block, lane);
            match zero_points {
                ZeroPoints::Absent => {}
                ZeroPoints::Packed(bytes) => lane.push(field(&bytes[feature * (blocks * BITS).div_ceil(8)..], block)),
                ZeroPoints::Floats(values) => values.push(feature * blocks + block, lane),
            }
            let count = step.min((depth - start).next_multiple_of(Block::STEP));
            let bytes = &quants[feature * row_bytes + start * BITS / 8..][..count * BITS / 8];
            let (fours, rest) = bytes.as_chunks().0.as_chunks::<4>();
            fours.iter().for_each(|four| four.map(into_quads::<BITS>).into_iter().for_each(|word| lane.push(word)));
            rest.iter().for_each(|&word| lane.push(into_quads::<BITS>(word)));
            Ok(())
        })
    }
}

/// Writes E4M3 codes, a multiple of 32 of them, as [`Quants::Fp8`](crate::types::Quants::Fp8) has them.
#[inline(always)]
fn push_fp8(lane: &mut Lane<'_>, codes: &[u8]) {
    for piece in codes.as_chunks::<{ Block::STEP }>().0 {
        lane.push_pairs(&piece.map(|code| 126u8.wrapping_sub(code) & 0x7f | !code & 0x80));
    }
}

/// Transposes a word of quants, as a matrix of fields, from depth order into quads.
#[inline(always)]
fn into_quads<const BITS: usize>(word: [u8; 4]) -> u32 {
    let swap = |word: u32, mask: u32, distance: u32| {
        let differences = (word ^ word >> distance) & mask;
        word ^ differences ^ differences << distance
    };
    let word = u32::from_le_bytes(word);
    match BITS {
        2 => swap(swap(word, 0x0000_f0f0, 12), 0x00cc_00cc, 6),
        4 => swap(swap(word, 0x0000_ff00, 8), 0x00f0_00f0, 4),
        _ => word,
    }
}

impl PackedWeights {
    /// Packs the weights of an ONNX `MatMulNBits` node. Its `accuracy_level` 4 is [`Precision::Fast`](crate::Precision).
    pub fn from_nbits(weights: NBits<'_>) -> Result<Self> {
        Packer::new().from_nbits(weights)
    }

    /// Packs FP8 weights. Both precisions compute them exactly.
    pub fn from_fp8(weights: Fp8<'_>) -> Result<Self> {
        Packer::new().from_fp8(weights)
    }
}

impl Packer<'_> {
    /// As [`PackedWeights::from_nbits`].
    pub fn from_nbits(&self, weights: NBits<'_>) -> Result<PackedWeights> {
        let NBits { features, depth, bits, block_size, .. } = weights;
        let format = weights.format()?;
        let blocks = depth.div_ceil(block_size);
        let each_feature = |count: usize| count.checked_mul(features).ok_or(Error::SizeOverflow);
        let row_bytes = blocks.checked_mul(block_size / 8 * bits).ok_or(Error::SizeOverflow)?;
        Error::check_size("bytes of quants", each_feature(row_bytes)?, weights.quants.len())?;
        Error::check_size("scales, one for each block", each_feature(blocks)?, weights.scales.len())?;
        let zero_point_bytes = match weights.zero_points {
            ZeroPoints::Absent => 0,
            ZeroPoints::Packed(bytes) => {
                Error::check_size("bytes of zero points", each_feature((blocks * bits).div_ceil(8))?, bytes.len())?;
                1
            }
            ZeroPoints::Floats(values) => {
                Error::check_size("zero points, one for each block", weights.scales.len(), values.len())?;
                values.packed_size()
            }
        };

        let packed =
            self.with_own_block(format, block_size, [weights.scales.packed_size(), zero_point_bytes], features, depth)?;
        match bits {
            2 => weights.pack::<2>(self, packed),
            4 => weights.pack::<4>(self, packed),
            _ => weights.pack::<8>(self, packed),
        }
    }

    /// As [`PackedWeights::from_fp8`].
    pub fn from_fp8(&self, weights: Fp8<'_>) -> Result<PackedWeights> {
        let Fp8 { codes, scales, tile_features, tile_depth } = weights;
        let (source, features, depth) = (codes.raw(), codes.shape().rows, codes.shape().cols);
        let tile_depth = if tile_depth >= depth { usize::MAX } else { tile_depth };
        if tile_features == 0 || tile_depth < depth && !(tile_depth.is_power_of_two() && tile_depth >= Block::STEP) {
            return Err(Error::InvalidArgument(
                "an FP8 tile has at least one feature, and a depth of k or a power of two from 32",
            ));
        }
        let across = depth.div_ceil(tile_depth).max(1);
        Error::check_size("scales, one for each tile", features.div_ceil(tile_features) * across, scales.len())?;

        // Kernels fold a power of two into each scale.
        if (0..scales.len())
            .map(|index| scales.get(index))
            .any(|scale| scale.is_finite() && (scale * FP8_OVER_F16).is_infinite())
        {
            return Err(Error::InvalidArgument("an FP8 scale is less than 2^120"));
        }

        let packed = self.with_own_block(Format::Fp8, tile_depth, [scales.packed_size(), 0], features, depth)?;
        let step = usize::from(packed.block.depth);
        self.fill(packed, step, move |feature, start, lane| {
            scales.push(feature / tile_features * across + start / tile_depth, lane);
            let (end, mut done) = (depth.min(start + step), start);
            if source.is_contiguous(1) {
                done = end - (end - start) % Block::STEP;
                source.with_row(feature, |row| push_fp8(lane, &row[start..done]));
            }
            for start in (done..end).step_by(Block::STEP) {
                let mut piece = [0u8; Block::STEP];
                read_piece(source, feature, start, &mut piece);
                push_fp8(lane, &piece);
            }
            Ok(())
        })
    }

    /// GGUF keeps any scale of FP8 weights in a tensor of its own.
    pub(super) fn unscaled_fp8(&self, codes: MatRef<'_, u8>) -> Result<PackedWeights> {
        let scales = Scales::F32(&[1.0][..codes.shape().rows.min(1)]);
        self.from_fp8(Fp8 { codes, scales, tile_features: usize::MAX, tile_depth: usize::MAX })
    }

    fn with_own_block(
        &self,
        format: Format,
        length: usize,
        header: [u8; 2],
        features: usize,
        depth: usize,
    ) -> Result<PackedWeights> {
        self.uninitialised(Layout::panels(format), own_block(format, length, header), features, depth)
    }
}

/// A kernel call starts at a header, so a block longer than a segment has its header repeated.
pub(super) fn own_block(format: Format, length: usize, [scale, offset]: [u8; 2]) -> Block {
    let layout = Layout::panels(format);
    layout.encoding().map_or(layout.block(), |own| own.block_with(length.min(PACKED_SEGMENT), scale, offset))
}
