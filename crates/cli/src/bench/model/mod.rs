//! The weight matrices of a model file.

mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use itertools::Itertools;
use millstone::Packer;
use millstone_models::{Contents, MAX_MATRICES, ModelFile, Tensor};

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

/// The matrices in the file's order, of which there is at least one. Only headers are read here.
pub fn matrices(file: &ModelFile) -> Result<(Vec<Matrix<'_>>, Skipped)> {
    let Contents { entries, metadata } = file.contents()?;
    let architecture = metadata.architecture();
    let output = usage::output_layer(&architecture, entries.iter().map(|entry| entry.tensor.name.as_str()));
    let (mut matrices, mut skipped) = (Vec::new(), Skipped::default());
    for entry in &entries {
        let Tensor { name, shape, data, .. } = &entry.tensor;
        let Some([count, m, k]) = entry.matrices() else {
            skipped.add("not 2-D");
            continue;
        };
        let usage = |index| match output {
            Some((output, usage)) if output == name => usage,
            _ => usage::of(&architecture, name, index, count),
        };
        let (format, rows) = match (data, entry.packed_format()) {
            _ if shape.contains(&0) => {
                skipped.add("empty");
                continue;
            }
            (_, Some(format)) => (format, None),
            (&Ok((format, rows)), _) => (format, Some(rows)),
            (Err(kind), _) => {
                skipped.add(&format!("of type {kind}"));
                // A lone row is a buffer, such as a list of positions.
                skipped.matrices += usize::from(m > 1 && usage(0) != Usage::Lookup);
                continue;
            }
        };
        ensure!(count <= MAX_MATRICES - matrices.len(), "it is past the limit of {MAX_MATRICES} matrices");
        for index in 0..count {
            matrices.push(Matrix {
                bytes: rows.and_then(|rows| rows.chunks_exact(rows.len() / count).nth(index)),
                mapped: rows.is_none().then(|| entry.weights(index, Packer::new()).map(Arc::new)).transpose()?,
                usage: usage(index),
                ..Matrix::new(if shape.len() == 2 { name.clone() } else { format!("{name}[{index}]") }, format, m, k)
            });
        }
    }
    ensure!(!matrices.is_empty(), "it has no matrix to run; skipped {}", skipped.describe());
    Ok((matrices, skipped))
}
