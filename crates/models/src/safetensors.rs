//! Safetensors files. Their own crate refuses a whole file for one type that it does not know, and types keep coming.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use millstone::Format;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::metadata::Pairs;
use super::{Contents, Entry, MAX_HEADER_BYTES, MAX_MATRICES, Metadata, Tensor, check_count, check_name};

/// The header follows its own length.
pub const HEADER_START: usize = size_of::<u64>();
/// All of a header's values are in memory at once, at up to 200 bytes each. A matrix has eight.
const MAX_VALUES: usize = 8 * MAX_MATRICES;
const MAX_TYPE_NAME_BYTES: usize = 64;

#[derive(Deserialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", borrow)]
    metadata: Option<&'a RawValue>,
    #[serde(flatten)]
    listings: BTreeMap<String, Listing>,
}

#[derive(Deserialize)]
struct Listing {
    dtype: String,
    shape: Vec<usize>,
    /// Within the data that follow the header.
    data_offsets: [usize; 2],
}

pub fn has_magic(file: &[u8]) -> bool {
    file.get(HEADER_START) == Some(&b'{')
}

/// Each value follows one of these marks, so JSON is measured without being parsed.
pub fn check_values(json: &[u8]) -> Result<()> {
    let mut marks = json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{'));
    ensure!(marks.nth(MAX_VALUES).is_none(), "its JSON is past the limit of {MAX_VALUES} values");
    Ok(())
}

/// The header's JSON, and the data.
pub fn split(file: &[u8]) -> Result<(&[u8], &[u8])> {
    let length = file.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
    ensure!(length <= MAX_HEADER_BYTES as u64, "it is not a safetensors file, or its header is over 100 MB");
    file[HEADER_START..].split_at_checked(length as usize).context("it is cut off within its header")
}

/// The tensors must tile the data exactly.
pub fn read(file: &[u8]) -> Result<Contents<'_>> {
    let (json, data) = split(file)?;
    check_values(json)?;
    let Header { listings, metadata } = serde_json::from_slice(json)
        .map_err(|error| anyhow!("it is not a valid safetensors file: invalid JSON in its header: {error}"))?;
    check_count(listings.len())?;
    listings.keys().try_for_each(check_name)?;

    let cut_off = || format!("it is cut off or padded: its {} bytes are not what its header promises", file.len());
    let (mut entries, mut position) = (Vec::new(), 0);
    for (name, listing) in listings.into_iter().sorted_by_key(|(_, listing)| listing.data_offsets) {
        let format = listing.checked_format(position);
        let format = format.with_context(|| format!("it is not a valid safetensors file: bad tensor {name}"))?;
        let bytes = data.get(position..listing.data_offsets[1]).with_context(cut_off)?;
        position += bytes.len();
        let data = format.map(|format| (format, bytes)).ok_or_else(|| listing.dtype.to_lowercase());
        let tensor = Tensor { may_be_stack: name.contains("experts"), name, shape: listing.shape, data };
        entries.push(Entry::new(tensor, Some(bytes)));
    }
    ensure!(position == data.len(), cut_off());
    // Metadata that is not all strings breaks the format's rule, but is no reason to refuse the tensors.
    let pairs = metadata.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
    Ok(Contents { entries, metadata: Metadata(Pairs::Safetensors(pairs)) })
}

impl Listing {
    /// Its format, if the library has that. Its data must start at `position`.
    fn checked_format(&self, position: usize) -> Result<Option<Format>> {
        let [start, end] = self.data_offsets;
        ensure!(start == position && start <= end, "its bytes do not follow those of the tensor before");
        ensure!(self.dtype.len() <= MAX_TYPE_NAME_BYTES, "its type has a name of over {MAX_TYPE_NAME_BYTES} bytes");
        let format = match self.dtype.as_str() {
            "F32" => Format::F32,
            "F64" => Format::F64,
            "F16" => Format::F16,
            "BF16" => Format::Bf16,
            // What narrower tensors stand for depends on others, by conventions that differ from tool to tool.
            _ => return Ok(None),
        };
        let bytes = self.shape.iter().try_fold(format.row_bytes(1)?, |bytes, &extent| bytes.checked_mul(extent));
        ensure!(bytes == Some(end - start), "its shape does not take its {} bytes", end - start);
        Ok(Some(format))
    }
}
