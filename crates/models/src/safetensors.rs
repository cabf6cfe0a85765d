//! Safetensors files. Their crate checks that the tensors tile the file exactly.

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use millstone::Format;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{MAX_HEADER_BYTES, MAX_MATRICES, Tensor, check_count, check_name};

/// The header follows its own length.
const HEADER_START: usize = size_of::<u64>();
/// The crate holds all of a header's values in memory at once, at up to 200 bytes each. A matrix has eight.
const MAX_VALUES: usize = 8 * MAX_MATRICES;

pub fn has_magic(file: &[u8]) -> bool {
    file.get(HEADER_START) == Some(&b'{')
}

/// Each value follows one of these marks, so a header is measured without being parsed.
fn check_values(file: &[u8]) -> Result<()> {
    let length = file.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
    ensure!(length <= MAX_HEADER_BYTES as u64, "it is not a safetensors file, or its header is over 100 MB");
    let header = file.get(HEADER_START..HEADER_START + length as usize).unwrap_or_default();
    let mut marks = header.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{'));
    ensure!(marks.nth(MAX_VALUES).is_none(), "its header is past the limit of {MAX_VALUES} values");
    Ok(())
}

pub fn read(file: &[u8]) -> Result<Vec<Tensor<'_>>> {
    check_values(file)?;
    let (header_len, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength => anyhow!("it is cut off within its header"),
        SafeTensorError::MetadataIncompleteBuffer => {
            anyhow!("it is cut off or padded: its {} bytes are not what its header promises", file.len())
        }
        error => anyhow!("it is not a valid safetensors file: {error}"),
    })?;
    let data = &file[HEADER_START + header_len..];
    let tensors = header.tensors();
    check_count(tensors.len())?;
    tensors.keys().try_for_each(check_name)?;
    let tensors = tensors.into_iter().sorted_by_key(|(_, info)| info.data_offsets).map(|(name, info)| {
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
