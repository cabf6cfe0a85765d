//! How large a tensor's floats are, for operators whose fast path holds only within bounds.

use std::cmp::Reverse;

use anyhow::Result;
use millstone::{bf16, f16};

use super::context::Context;
use super::copies::MAX_RANK;
use crate::tensor::{Dims, Layout, Tensor, Type, with_type};

/// The distinct elements of `x` as a batch of rows, in stored order.
fn stored_rows(x: &Tensor) -> Tensor {
    let mut runs = Vec::from_iter(x.layout.runs().iter().copied().filter(|run| run.stride > 0));
    runs.sort_by_key(|run| Reverse(run.stride));
    let layout = Layout::from_runs(&[x.layout.distinct()], runs, x.layout.offset);
    let dims: Dims = [1, 1].into_iter().chain(layout.runs().iter().map(|run| run.len)).collect();
    x.viewed(layout.reshaped(&dims[dims.len() - layout.runs().len().max(2)..]))
}

impl Context<'_> {
    /// The largest magnitude, or NaN unless all elements are finite. It reads each once.
    pub fn largest(&self, x: &Tensor) -> Result<f64> {
        let [least, greatest] = match x.kind() {
            Type::F32 if x.layout.is_compact() => self.routines().range(x.stored::<f32>())?,
            kind => {
                let x = stored_rows(x);
                let x = if x.rank() > MAX_RANK { stored_rows(&self.dense(&x)?) } else { x };
                with_type!(kind, T in [f32, f16, bf16], self.routines().range(x.view::<T>()?)?)
            }
        };
        Ok(greatest.max(-least).into())
    }

    pub fn is_finite(&self, x: &Tensor) -> Result<bool> {
        Ok(self.largest(x)?.is_finite())
    }
}
