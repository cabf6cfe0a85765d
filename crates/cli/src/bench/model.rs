//! The weight matrices of a model file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use memmap2::Mmap;
use millstone::Format;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::matrix::Matrix;

/// How many tensors were skipped, by reason.
pub type Skipped = BTreeMap<String, usize>;

/// A matrix to run, or the reason to skip a tensor.
type Tensor<'a> = Result<Matrix<'a>, String>;

pub struct Model(Mmap);

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a file; name the .safetensors file itself");
        // SAFETY: the map is only read. As with any model loader, the file must not change while it is in use.
        Ok(Self(unsafe { Mmap::map(&File::open(path)?) }?))
    }

    /// The matrices in the file's order, of which there is at least one. Only the header is read here.
    pub fn matrices(&self) -> Result<(Vec<Matrix<'_>>, Skipped)> {
        let (matrices, reasons): (Vec<_>, Vec<_>) = safetensors(&self.0)?.partition_result();
        let skipped = reasons.into_iter().counts().into_iter().collect();
        ensure!(!matrices.is_empty(), "it has no matrix to run; skipped {}", describe(&skipped));
        Ok((matrices, skipped))
    }
}

pub fn describe(skipped: &Skipped) -> String {
    let tensors = crate::output::count(skipped.values().sum(), "tensor", "tensors");
    let reasons = skipped.iter().map(|(reason, count)| format!("{count} {reason}")).join(", ");
    if reasons.is_empty() { tensors } else { format!("{tensors} ({reasons})") }
}

fn safetensors(file: &[u8]) -> Result<impl Iterator<Item = Tensor<'_>>> {
    // The header follows its own length.
    const HEADER_START: usize = size_of::<u64>();
    ensure!(file.get(HEADER_START) == Some(&b'{'), "it is not a safetensors file, or is cut off before its header");
    let (header_len, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength => anyhow!("it is cut off within its header"),
        SafeTensorError::MetadataIncompleteBuffer => {
            anyhow!("it is cut off or padded: its {} bytes are not what its header promises", file.len())
        }
        SafeTensorError::HeaderTooLarge => anyhow!("it is not a safetensors file, or its header is over 100 MB"),
        error => anyhow!("it is not a valid safetensors file: {error}"),
    })?;
    let data = &file[HEADER_START + header_len..];
    let tensors = header.tensors().into_iter().map(|(name, info)| (name, info.clone()));
    Ok(tensors.sorted_by_key(|(_, info)| info.data_offsets).map(move |(name, info)| {
        let (m, k) = match info.shape[..] {
            [0, _] | [_, 0] => return Err("empty".into()),
            [m, k] => (m, k),
            _ => return Err("not 2-D".into()),
        };
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F64 => Format::F64,
            other => return Err(format!("of type {}", other.to_string().to_lowercase())),
        };
        let (start, end) = info.data_offsets;
        Ok(Matrix { name, format, m, k, bytes: Some(&data[start..end]), tokens: None })
    }))
}
