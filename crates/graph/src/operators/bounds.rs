//! How large a tensor's floats are, for operators whose fast path holds only within bounds.

use std::cmp::Reverse;

use anyhow::Result;
use millstone::{bf16, f16};

use super::Reduction;
use super::context::Context;
use super::copies::MAX_RANK;
use crate::tensor::{Dims, Layout, Tensor, with_type};

/// The distinct elements of `x` as a batch of rows, in stored order.
fn stored_rows(x: &Tensor) -> Tensor {
    let mut runs = Vec::from_iter(x.layout.runs().iter().copied().filter(|run| run.stride > 0));
    runs.sort_by_key(|run| Reverse(run.stride));
    let layout = Layout::from_runs(&[x.layout.distinct()], runs, x.layout.offset);
    let dims: Dims = [1, 1].into_iter().chain(layout.runs().iter().map(|run| run.len)).collect();
    x.viewed(layout.reshaped(&dims[dims.len() - layout.runs().len().max(2)..]))
}

impl Context<'_> {
    /// Whether it is sure to hold no infinity and no NaN. It reads each element once.
    pub fn is_finite(&self, x: &Tensor) -> Result<bool> {
        Ok(f32::from_bits(self.largest_of_rows(x, Reduction::Sum)?).is_finite())
    }

    /// The largest magnitude, or NaN if it has one.
    pub fn largest(&self, x: &Tensor) -> Result<f64> {
        Ok(f32::from_bits(self.largest_of_rows(x, Reduction::Max)?.max(self.largest_of_rows(x, Reduction::Min)?))
            .into())
    }

    /// The bits of the largest magnitude that any row reduces to. Magnitudes are ordered as their bits are, with NaN last.
    fn largest_of_rows(&self, x: &Tensor, reduction: Reduction) -> Result<u32> {
        if x.len() == 0 {
            return Ok(0);
        }
        let x = stored_rows(x);
        let x = if x.rank() > MAX_RANK { stored_rows(&self.dense(&x)?) } else { x };
        let mut results = vec![0.0; x.len() / x.dims()[x.rank() - 1]];
        with_type!(x.kind(), T in [f32, f16, bf16], reduction.of_rows(self, x.view::<T>()?, &mut results)?);
        Ok(results.iter().map(|result| result.abs().to_bits()).max().unwrap_or(0))
    }
}
