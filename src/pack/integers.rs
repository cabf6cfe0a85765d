//! 8-bit weights, with their scales and zero points.

use alloc::vec::Vec;

use super::{PackedWeights, Source};
use crate::inventory::{Block, Layout, PACKED_SEGMENT};
use crate::{DataType, Error, Format, MatRef, Result, Weight};

/// What 8-bit values stand for: `scale * (value - zero_point)`.
///
/// Each slice has one entry for all rows, or one for each: a feature of the weights, a token of the activations.
#[derive(Clone, Copy, Debug)]
pub struct Quantization<'a> {
    /// What a step of 1 is worth.
    pub scales: &'a [f32],
    /// The values that stand for 0, within the range of the type.
    pub zero_points: &'a [i32],
}

impl Quantization<'_> {
    /// Values that stand for themselves.
    pub const NONE: Self = Self { scales: &[1.0], zero_points: &[0] };

    /// Checks it against the values' type and rows. Returns how far a value can be from its zero point.
    pub(crate) fn check(&self, data: DataType, rows: usize) -> Result<usize> {
        if self.scales.len() != 1 {
            Error::check_size("scales, one for all rows or one for each", rows, self.scales.len())?;
        }
        if self.zero_points.len() != 1 {
            Error::check_size("zero points, one for all rows or one for each", rows, self.zero_points.len())?;
        }
        let (low, high) = if data == DataType::I8 { (-128, 127) } else { (0, 255) };
        self.zero_points.iter().try_fold(1, |reach, &zero| match (low..=high).contains(&zero) {
            true => Ok(reach.max((zero - low).max(high - zero) as usize)),
            false => Err(Error::InvalidArgument("a zero point lies outside the range of its 8-bit type")),
        })
    }

    pub(crate) fn scale(&self, row: usize) -> f32 {
        self.scales[row.min(self.scales.len() - 1)]
    }

    pub(crate) fn zero_point(&self, row: usize) -> i32 {
        self.zero_points[row.min(self.zero_points.len() - 1)]
    }
}

/// What turns sums over the stored `i8` weights into the caller's.
pub(crate) struct IntegerTerms {
    /// One, or one for each feature.
    pub scales: Vec<f32>,
    /// Of the stored weights: none if all are 0, or one, or one for each feature.
    pub zero_points: Vec<i32>,
    /// Each feature's sum of its weights less their zero point.
    pub sums: Vec<i32>,
    /// How far a weight can be from its zero point.
    pub reach: usize,
}

impl IntegerTerms {
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.scales) + size_of_val(&*self.zero_points) + size_of_val(&*self.sums)
    }
}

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
