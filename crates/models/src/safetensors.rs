//! Safetensors files. Their crate checks that the tensors tile the file exactly.

use anyhow::{Result, anyhow};
use itertools::Itertools;
use millstone::Format;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::Tensor;

/// The header follows its own length.
const HEADER_START: usize = size_of::<u64>();

pub fn has_magic(file: &[u8]) -> bool {
    file.get(HEADER_START) == Some(&b'{')
}

pub fn read(file: &[u8]) -> Result<Vec<Tensor<'_>>> {
    let (header_len, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength => anyhow!("it is cut off within its header"),
        SafeTensorError::MetadataIncompleteBuffer => {
            anyhow!("it is cut off or padded: its {} bytes are not what its header promises", file.len())
        }
        SafeTensorError::HeaderTooLarge => anyhow!("it is not a safetensors file, or its header is over 100 MB"),
        error => anyhow!("it is not a valid safetensors file: {error}"),
    })?;
    let data = &file[HEADER_START + header_len..];
    let tensors = header.tensors().into_iter().sorted_by_key(|(_, info)| info.data_offsets).map(|(name, info)| {
        let format = match info.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F64 => Ok(Format::F64),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::Bf16),
            // What 8-bit tensors stand for depends on others, by conventions that differ from tool to tool.
            other => Err(other.to_string().to_lowercase()),
        };
        let (start, end) = info.data_offsets;
        let data = format.map(|format| (format, &data[start..end]));
        Tensor { may_be_stack: name.contains("experts"), name, shape: info.shape.clone(), data }
    });
    Ok(tensors.collect())
}
