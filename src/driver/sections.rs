//! The second level of a deep product's sum, which keeps its error from growing with the depth.
//!
//! Kernels add each segment's sum to those before it, and every such addition rounds. So after each section of segments
//! the sums are moved to totals. What that addition loses stays behind as the start of the next section's sums, as in
//! Kahan's compensated summation.

use crate::types::{DataType, Float};
use crate::view::RawMatrix;

/// Which of a product's sections has ended.
#[derive(Clone, Copy)]
pub(super) enum Section {
    First,
    Middle,
    /// After it, the sums are those of the whole depth.
    Last,
}

impl Section {
    /// Moves a block's float sums to their totals, which the first section writes; or after the last section, back.
    pub fn end(self, sums: RawMatrix<'_>, totals: RawMatrix<'_>) {
        if cfg!(feature = "f64") && sums.data == DataType::F64 {
            self.end_in::<f64>(sums, totals);
        } else {
            self.end_in::<f32>(sums, totals);
        }
    }

    fn end_in<T: Float>(self, sums: RawMatrix<'_>, totals: RawMatrix<'_>) {
        for row in 0..sums.rows() {
            for (sum, total) in sums.cells::<T>(row).iter().zip(totals.cells::<T>(row)) {
                let (new_total, new_sum) = match self {
                    Self::First => (sum.get(), T::zero()),
                    Self::Middle => two_sum(total.get(), sum.get()),
                    Self::Last => (T::zero(), total.get() + sum.get()),
                };
                total.set(new_total);
                sum.set(new_sum);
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
