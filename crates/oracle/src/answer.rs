//! The comparison of an answer with the oracle's.

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::tensors::{Stored, Tensors};

#[derive(Deserialize)]
pub struct Answer {
    pub expected: String,
    /// How far each value may be off. Without it the bits must be equal, or both be NaN.
    bound: Option<String>,
}

impl Answer {
    /// Compares with the first `rows` rows of the oracle's answer.
    pub fn compare<T: Stored>(&self, tensors: &Tensors<'_>, found: &[T], rows: usize) -> Result<()> {
        let (expected, [_, cols]) = (tensors.get::<T>(&self.expected)?, tensors.sizes(&self.expected)?);
        let bounds = self.bound.as_ref().map(|name| tensors.get::<f32>(name)).transpose()?;
        if found.len() != rows * cols {
            bail!("{} values, not {rows} x {cols}", found.len());
        }
        let pair = |index: usize| -> (f64, f64) { (found[index].into(), expected[index].into()) };
        let mut wrong = (0..found.len()).filter(|&index| {
            let (found, expected) = pair(index);
            let close = bounds.as_ref().is_some_and(|bounds| (found - expected).abs() <= bounds[index].into());
            !(close || found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan())
        });
        let Some(first) = wrong.next() else { return Ok(()) };
        let ((found, expected), more) = (pair(first), wrong.count());
        bail!(
            "[{}, {}] of {rows} x {cols} is {found:e}, not {expected:e}; {more} more differ",
            first / cols,
            first % cols
        )
    }
}
