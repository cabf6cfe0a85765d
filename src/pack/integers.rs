//! 8-bit weights, with their scales and zero points.

use alloc::vec::Vec;

use super::{PackedWeights, Source};
use crate::numerics::PACKED_SEGMENT;
use crate::types::{Block, DataType, Error, Format, IntegerTerms, Layout, Quantization, Result, Weight};
use crate::view::MatRef;

impl PackedWeights {
    /// Packs `i8` or `u8` weights that have one row for each output feature.
    ///
    /// With 8-bit activations their sums are exact. With float activations they are a block format like any other.
    pub fn from_integers<T: Weight>(weights: MatRef<'_, T>, quantization: Quantization<'_>) -> Result<Self> {
        if !T::TYPE.is_byte() {
            return Err(Error::InvalidArgument("integer weights are i8 or u8"));
        }
        pack(Source::of(weights), T::TYPE == DataType::I8, quantization)
    }
}

/// A block is one segment, so a kernel call finds just one header, at its start. `source` must hold bytes.
pub(super) fn pack(source: Source, signed: bool, quantization: Quantization<'_>) -> Result<PackedWeights> {
    let (features, depth, layout) = (source.shape.rows, source.shape.cols, Layout::panels(Format::I8));
    let reach = quantization.check(if signed { DataType::I8 } else { DataType::U8 }, features)?;
    let (flip, shift) = if signed { (0, 0) } else { (0x80, -128) };
    let block = const { Format::I8.encoding().unwrap().block_with(PACKED_SEGMENT, 4, 4) };

    let packed = PackedWeights::uninitialised(layout, block, features, depth)?;
    let mut sums = crate::buffer::zeros::<i32>(if depth > 0 { features } else { 0 })?;
    let packed = packed.filled(PACKED_SEGMENT, |feature, start, lane| {
        let zero_point = quantization.zero_point(feature) + shift;
        lane.push(quantization.scale(feature).to_bits());
        lane.push(((zero_point + 128) as f32).to_bits());
        let mut piece = [flip; PACKED_SEGMENT];
        // SAFETY: the source holds bytes.
        let count = unsafe { source.read(feature, start, &mut piece) };
        let piece = &mut piece[..count.next_multiple_of(Block::STEP)];
        piece.iter_mut().for_each(|weight| *weight ^= flip);
        let sum: i32 = piece.iter().map(|&weight| i32::from(weight as i8)).sum();
        sums[feature] = sums[feature].wrapping_add(sum - zero_point * count as i32);
        lane.push_bytes(piece);
    })?;

    let zero_points = quantization.zero_points.iter().map(|zero_point| zero_point + shift);
    let zero_points =
        if zero_points.clone().all(|zero_point| zero_point == 0) { Vec::new() } else { zero_points.collect() };
    let integer = Some(IntegerTerms { scales: quantization.scales.to_vec(), zero_points, sums, reach });
    Ok(PackedWeights { integer, ..packed })
}
