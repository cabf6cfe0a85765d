//! The weight matrices of a model file.

mod usage;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use itertools::Itertools;
use millstone_models::{MAX_MATRICES, ModelFile, Tensor};

use super::matrix::{Matrix, Usage};

/// The tensors that are not run.
#[derive(Default)]
pub struct Skipped {
    pub by_reason: BTreeMap<String, usize>,
    /// Those that the model's sums would have counted.
    pub matrices: usize,
}

impl Skipped {
    pub fn count(&self) -> usize {
        self.by_reason.values().sum()
    }

    pub fn describe(&self) -> String {
        let tensors = crate::output::count(self.count(), "tensor", "tensors");
        let reasons = self.by_reason.iter().map(|(reason, count)| format!("{count} {reason}")).join(", ");
        if reasons.is_empty() { tensors } else { format!("{tensors} ({reasons})") }
    }

    fn add(&mut self, reason: &str) {
        *self.by_reason.entry(reason.into()).or_default() += 1;
    }
}

/// The matrices in the file's order, of which there is at least one. Only the header is read here.
pub fn matrices(file: &ModelFile) -> Result<(Vec<Matrix<'_>>, Skipped)> {
    let (tensors, architecture) = file.tensors()?;
    let output = usage::output_layer(&architecture, tensors.iter().map(|tensor| tensor.name.as_str()));
    let (mut matrices, mut skipped) = (Vec::new(), Skipped::default());
    for Tensor { name, shape, may_be_stack, data } in &tensors {
        let (count, m, k) = match shape[..] {
            [m, k] => (1, m, k),
            [count, m, k] if *may_be_stack => (count, m, k),
            _ => {
                skipped.add("not 2-D");
                continue;
            }
        };
        let usage = |index| match output {
            Some((output, usage)) if output == name => usage,
            _ => usage::of(&architecture, name, index, count),
        };
        match *data {
            _ if shape.contains(&0) => skipped.add("empty"),
            Err(ref kind) => {
                skipped.add(&format!("of type {kind}"));
                // A lone row is a buffer, such as a list of positions.
                skipped.matrices += usize::from(m > 1 && usage(0) != Usage::Lookup);
            }
            Ok((format, bytes)) => {
                ensure!(count <= MAX_MATRICES - matrices.len(), "it is past the limit of {MAX_MATRICES} matrices");
                matrices.extend(bytes.chunks_exact(bytes.len() / count).enumerate().map(|(index, bytes)| Matrix {
                    bytes: Some(bytes),
                    usage: usage(index),
                    ..Matrix::new(
                        if shape.len() == 2 { name.clone() } else { format!("{name}[{index}]") },
                        format,
                        m,
                        k,
                    )
                }));
            }
        }
    }
    ensure!(!matrices.is_empty(), "it has no matrix to run; skipped {}", skipped.describe());
    Ok((matrices, skipped))
}
