//! The scales and zero points of 8-bit values.

use super::{Array, DataType, Error, Result};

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
    pub scales: Array<f32>,
    /// Of the stored weights: none if all are 0, or one, or one for each feature.
    pub zero_points: Array<i32>,
    /// Each feature's sum of its weights less their zero point.
    pub sums: Array<i32>,
    /// How far a weight can be from its zero point.
    pub reach: usize,
}

impl IntegerTerms {
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.scales) + size_of_val(&*self.zero_points) + size_of_val(&*self.sums)
    }
}
