//! The weight matrices of a model file.

mod gguf;
mod safetensors;
mod usage;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use memmap2::Mmap;
use millstone::Format;

use self::usage::Architecture;
use super::matrix::{Matrix, Usage};

// The largest mixtures of experts have about 70,000 matrices.
const MAX_MATRICES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 512;

/// A tensor whose bytes are known to lie within its file.
struct Tensor<'a> {
    name: String,
    /// The outermost first.
    shape: Vec<usize>,
    /// Whether a third dimension counts matrices. In a convolution it does not.
    may_be_stack: bool,
    /// Its format and bytes, or the name of a type that cannot be run.
    data: Result<(Format, &'a [u8]), String>,
}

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

pub struct Model(Mmap);

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a file; name the .gguf or .safetensors file itself");
        // SAFETY: the map is only read. As with any model loader, the file must not change while it is in use.
        Ok(Self(unsafe { Mmap::map(&File::open(path)?) }?))
    }

    /// The matrices in the file's order, of which there is at least one. Only the header is read here.
    pub fn matrices(&self) -> Result<(Vec<Matrix<'_>>, Skipped)> {
        let (tensors, architecture) = match &self.0[..] {
            file if gguf::has_magic(file) => gguf::read(file)?,
            file if safetensors::has_magic(file) => (safetensors::read(file)?, Architecture::default()),
            _ => bail!("it is neither a GGUF nor a safetensors file, or is cut off before its header"),
        };
        let output = architecture.output_layer(tensors.iter().map(|tensor| tensor.name.as_str()));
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
                _ => architecture.usage(name, index, count),
            };
            match *data {
                _ if shape.contains(&0) => skipped.add("empty"),
                Err(ref kind) => {
                    skipped.add(&format!("of type {kind}"));
                    // A lone row is a buffer, such as a list of positions.
                    skipped.matrices += usize::from(m > 1 && usage(0) != Usage::Lookup);
                }
                Ok((format, bytes)) => {
                    ensure!(name.len() <= MAX_NAME_BYTES, "a name is past the limit of {MAX_NAME_BYTES} bytes");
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
}
