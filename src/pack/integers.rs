//! 8-bit weights, with their scales and zero points.

use alloc::vec::Vec;
use core::mem::MaybeUninit;

use super::{PackedWeights, Packer, read_piece};
use crate::buffer::zeros;
use crate::generic::sum_bytes;
use crate::numerics::PACKED_SEGMENT;
use crate::types::{Block, DataType, Error, Format, IntegerTerms, Layout, Quantization, Result, Weight};
use crate::view::{MatRef, RawMatrix};

impl PackedWeights {
    /// The block of 8-bit weights. It is one segment, so a kernel call finds just one header, at its start.
    pub(crate) const I8_BLOCK: Block = Format::I8.encoding().unwrap().block_with(PACKED_SEGMENT, 4, 4);

    /// Packs `i8` or `u8` weights that have one row for each output feature.
    ///
    /// With 8-bit activations their sums are exact. With float activations they are a block format like any other.
    pub fn from_integers<T: Weight>(weights: MatRef<'_, T>, quantization: Quantization<'_>) -> Result<Self> {
        Packer::new().from_integers(weights, quantization)
    }
}

impl Packer<'_> {
    /// As [`PackedWeights::from_integers`].
    pub fn from_integers<T: Weight>(
        &self,
        weights: MatRef<'_, T>,
        quantization: Quantization<'_>,
    ) -> Result<PackedWeights> {
        if !T::TYPE.is_byte() {
            return Err(Error::InvalidArgument("integer weights are i8 or u8"));
        }
        self.integers(weights.raw(), quantization)
    }

    /// `source` must hold bytes.
    pub(super) fn integers(&self, source: RawMatrix<'_>, quantization: Quantization<'_>) -> Result<PackedWeights> {
        let bytes = source.cast(DataType::U8);
        self.integers_from(source.data, source.dims, quantization, move |feature, start, piece| {
            read_piece(bytes, feature, start, piece)
        })
    }

    /// `read` does as [`read_piece`] does.
    pub(super) fn integers_from(
        &self,
        data: DataType,
        [features, depth]: [usize; 2],
        quantization: Quantization<'_>,
        read: impl Fn(usize, usize, &mut [u8]) -> usize + Sync + Copy,
    ) -> Result<PackedWeights> {
        let reach = quantization.check(data, features)?;
        let (flip, shift) = if data == DataType::I8 { (0, 0) } else { (0x80, -128) };

        let packed = self.uninitialised(Layout::panels(Format::I8), PackedWeights::I8_BLOCK, features, depth)?;
        let mut sums = zeros::<i32>(if depth > 0 { features } else { 0 })?;
        let totals = RawMatrix::of_mut_slice(&mut sums);
        let packed = self.fill(packed, PACKED_SEGMENT, move |feature, start, lane| {
            let zero_point = quantization.zero_point(feature) + shift;
            lane.push(quantization.scale(feature).to_bits());
            lane.push(((zero_point + 128) as f32).to_bits());
            // Attention packs rows that are far shorter than a segment, on every run.
            let mut memory = [MaybeUninit::uninit(); PACKED_SEGMENT];
            let piece = &mut memory[..PACKED_SEGMENT.min(depth - start).next_multiple_of(Block::STEP)];
            piece.fill(MaybeUninit::new(flip));
            // SAFETY: it was filled just now.
            let piece = unsafe { piece.assume_init_mut() };
            let count = read(feature, start, piece);
            piece.iter_mut().for_each(|weight| *weight ^= flip);
            let sum = sum_bytes(piece, 0x80) - 128 * piece.len() as i32;
            totals.set([0, feature], totals.get::<i32>([0, feature]).wrapping_add(sum - zero_point * count as i32));
            lane.push_bytes(piece);
            Ok(())
        })?;

        let zero_points = quantization.zero_points.iter().map(|zero_point| zero_point + shift);
        let zero_points =
            if zero_points.clone().all(|zero_point| zero_point == 0) { Vec::new() } else { zero_points.collect() };
        let (scales, zero_points, sums) = (quantization.scales.to_vec().into(), zero_points.into(), sums.into());
        let integer = Some(IntegerTerms { scales, zero_points, sums, reach });
        Ok(PackedWeights { integer, ..packed })
    }
}
