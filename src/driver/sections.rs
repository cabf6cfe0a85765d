//! The second level of a deep product's sum, which keeps its error from growing with the depth.
//!
//! Kernels add each segment's sum to those before it, and every such addition rounds. So after each section of segments
//! the sums are moved to totals. What that addition loses stays behind as the start of the next section's sums, as in
//! Kahan's compensated summation.

use super::Sums;
use crate::{DataType, Float};

/// A product on packed weights has one section up to this depth.
pub(crate) const SECTION_DEPTH: usize = 1 << 16;

/// Unpacked products may have segments of only a few depths, and then this is the tighter limit.
const MOST_SEGMENTS: usize = 1024;

/// The depth of a section, in whole segments. It shapes the result's bits.
pub(crate) fn section_depth(segment: usize) -> usize {
    segment * SECTION_DEPTH.div_ceil(segment).min(MOST_SEGMENTS)
}

/// Which of a product's sections has ended.
#[derive(Clone, Copy)]
pub(super) enum Section {
    First,
    Middle,
    /// After it, the sums are those of the whole depth.
    Last,
}

impl Section {
    /// Moves a block's sums to their totals, whose rows are `stride` bytes apart; or after the last section, back.
    ///
    /// # Safety
    /// The block must hold sums of this float type. There must be room for a total for each, which the first section writes.
    pub unsafe fn end(self, data: DataType, block: &Sums, totals: *mut u8, stride: usize) {
        for row in 0..block.tokens.len() {
            // SAFETY: both have this row, of the block's features.
            unsafe {
                let (sums, totals) = (block.sums.offset(row as isize * block.sum_stride), totals.add(row * stride));
                if cfg!(feature = "f64") && data == DataType::F64 {
                    self.end_row::<f64>(sums.cast(), totals.cast(), block.features.len());
                } else {
                    self.end_row::<f32>(sums.cast(), totals.cast(), block.features.len());
                }
            }
        }
    }

    unsafe fn end_row<T: Float>(self, sums: *mut T, totals: *mut T, len: usize) {
        for index in 0..len {
            // SAFETY: both of the caller's rows have this length.
            unsafe {
                let (sum, total) = (sums.add(index), totals.add(index));
                let (new_total, new_sum) = match self {
                    Self::First => (*sum, T::zero()),
                    Self::Middle => two_sum(*total, *sum),
                    Self::Last => (T::zero(), *total + *sum),
                };
                total.write(new_total);
                sum.write(new_sum);
            }
        }
    }
}

/// A rounded sum, and exactly what the rounding lost. A sum that is not finite has lost nothing.
fn two_sum<T: Float>(a: T, b: T) -> (T, T) {
    let sum = a + b;
    let from_b = sum - a;
    let lost = (a - (sum - from_b)) + (b - from_b);
    (sum, if lost.is_finite() { lost } else { T::zero() })
}
