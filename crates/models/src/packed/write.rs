//! Writes a packed file, with one matrix in memory at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use millstone::Packer;
use serde_json::{Value, json};

use super::{
    ALIGNMENT, Description, Descriptions, GGUF, Held, METADATA_KEY, SAFETENSORS, SOURCE_KEY, TENSORS_KEY, preamble,
};
use crate::metadata::Pairs;
use crate::safetensors::{self, HEADER_START};
use crate::{Contents, Entry, MAX_HEADER_BYTES, MAX_MATRICES, Metadata};

/// The types that GGUF and safetensors both have, under one name.
const SHARED_TYPES: [&str; 8] = ["f32", "f64", "f16", "bf16", "i8", "i16", "i32", "i64"];

/// Both its ends and its length have as many digits as any file could need.
const LONGEST_SPAN: [u64; 2] = [10u64.pow(15), 2 * 10u64.pow(15)];

/// The options of writing a packed file.
#[derive(Clone, Copy, Default)]
pub struct Packing<'a> {
    /// Packs each matrix.
    pub packer: Packer<'a>,
    /// Matrices whose names hold one of these have a row for each depth, as GPT-2's `Conv1D` layers do. They are
    /// transposed, and so is their shape.
    pub transposed: &'a [String],
}

impl Packing<'_> {
    /// Writes a model to an empty file. `progress` is told of each tensor before it is written.
    pub fn write(
        &self,
        model: &Contents<'_>,
        mut file: impl Write + Seek,
        mut progress: impl FnMut(&Entry<'_>),
    ) -> Result<()> {
        self.check(model)?;
        // Safetensors allows no gaps, so tensors are aligned by their order: records first, and then the widest types.
        let alignment = |entry: &Entry<'_>| match is_packable(entry) {
            true => ALIGNMENT,
            false => 1 << entry.bytes.unwrap_or_default().len().trailing_zeros().min(3),
        };
        let entries = model.entries.iter().sorted_by_key(|entry| Reverse(alignment(entry))).collect_vec();

        // Offsets and checksums are known only afterwards, so the header gets the room that the longest would take.
        let longest = entries.iter().map(|&entry| Written { entry, span: LONGEST_SPAN, checksum: u32::MAX });
        let longest = self.header(&model.metadata, &longest.collect_vec())?;
        let room = (HEADER_START + longest.len()).next_multiple_of(ALIGNMENT) - HEADER_START;
        ensure!(room <= MAX_HEADER_BYTES, "its header would be over 100 MB");
        safetensors::check_values(&longest)?;

        file.seek(SeekFrom::Start((HEADER_START + room) as u64))?;
        let (mut written, mut position) = (Vec::new(), 0);
        for entry in entries {
            progress(entry);
            let (len, checksum) = self.write_tensor(entry, &mut file)?;
            written.push(Written { entry, span: [position, position + len], checksum });
            position += len;
        }

        let mut header = self.header(&model.metadata, &written)?;
        header.resize(room, b' ');
        file.rewind()?;
        file.write_all(&(room as u64).to_le_bytes())?;
        file.write_all(&header)?;
        Ok(file.flush()?)
    }

    fn check(&self, model: &Contents<'_>) -> Result<()> {
        ensure!(!model.is_packed(), "it is packed already");
        let names = model.entries.iter().map(|entry| entry.tensor.name.as_str());
        let repeated = names.chain(["__metadata__"]).duplicates().next();
        ensure!(repeated.is_none(), "the name {} is taken twice", repeated.unwrap_or_default());
        for entry in &model.entries {
            ensure!(
                entry.bytes.is_some(),
                "the tensor {} has a type of unknown size: {}",
                entry.tensor.name,
                kind(entry)
            );
        }
        let matrices = || model.entries.iter().filter(|entry| is_packable(entry));
        let count = matrices().filter_map(Entry::matrices).fold(0, |sum: usize, [count, ..]| sum.saturating_add(count));
        ensure!(count > 0, "it has no matrix to pack");
        ensure!(count <= MAX_MATRICES, "it is past the limit of {MAX_MATRICES} matrices");
        for part in self.transposed {
            ensure!(
                matrices().any(|entry| entry.tensor.name.contains(part)),
                "no matrix to transpose has `{part}` in its name"
            );
        }
        Ok(())
    }

    fn is_transposed(&self, entry: &Entry<'_>) -> bool {
        is_packable(entry) && self.transposed.iter().any(|part| entry.tensor.name.contains(part))
    }

    /// Gives the number of bytes written, and their checksum unless they are records.
    fn write_tensor(&self, entry: &Entry<'_>, file: &mut impl Write) -> Result<(u64, u32)> {
        let Some([count, ..]) = entry.matrices().filter(|_| is_packable(entry)) else {
            let bytes = entry.bytes.unwrap_or_default();
            file.write_all(bytes)?;
            return Ok((bytes.len() as u64, crc32fast::hash(bytes)));
        };
        let pack = if self.is_transposed(entry) { Entry::transposed_weights } else { Entry::weights };
        let mut len = 0;
        for index in 0..count {
            let weights = pack(entry, index, self.packer)?;
            weights.save(|bytes| file.write_all(bytes))?;
            len += weights.saved_len() as u64;
        }
        Ok((len, 0))
    }

    /// The header's JSON, without padding.
    fn header(&self, metadata: &Metadata<'_>, tensors: &[Written<'_>]) -> Result<Vec<u8>> {
        let descriptions: Descriptions = tensors.iter().map(|own| (own.name().into(), self.describe(own))).collect();
        let (source, pairs) = match &metadata.0 {
            Pairs::Gguf(pairs) => (GGUF, BASE64_STANDARD.encode(pairs)),
            Pairs::Safetensors(pairs) => (SAFETENSORS, serde_json::to_string(pairs)?),
        };
        let fields =
            [(SOURCE_KEY, source), (METADATA_KEY, &pairs), (TENSORS_KEY, &serde_json::to_string(&descriptions)?)];
        let fields = serde_json::to_string(&BTreeMap::from(fields))?;
        let tensors: BTreeMap<_, _> = tensors.iter().map(|own| (own.name(), own.listing(metadata))).collect();
        let tensors = serde_json::to_string(&tensors)?;
        // The preamble has opened both objects.
        let rest = [fields, tensors].iter().map(|object| format!(",{}", &object[1..])).join("");
        Ok((preamble(rest.as_bytes()) + &rest).into_bytes())
    }

    fn describe(&self, &Written { entry, checksum, .. }: &Written<'_>) -> Description {
        let mut shape = entry.tensor.shape.clone();
        if let [.., rows, cols] = &mut shape[..]
            && self.is_transposed(entry)
        {
            std::mem::swap(rows, cols);
        }
        let held = match entry.tensor.data {
            _ if is_packable(entry) => Held::Records,
            Ok(_) => Held::Rows { checksum },
            Err(_) => Held::Bytes { checksum },
        };
        Description { kind: kind(entry).into(), shape, stack: entry.tensor.may_be_stack, held }
    }
}

/// A tensor, and where it lies among the data.
struct Written<'a> {
    entry: &'a Entry<'a>,
    span: [u64; 2],
    checksum: u32,
}

impl Written<'_> {
    fn name(&self) -> &str {
        &self.entry.tensor.name
    }

    /// What safetensors is told of it.
    fn listing(&self, metadata: &Metadata<'_>) -> Value {
        let (kind, [start, end]) = (kind(self.entry), self.span);
        if !is_packable(self.entry) && (!metadata.is_gguf() || SHARED_TYPES.contains(&kind)) {
            return json!({"data_offsets": self.span, "dtype": kind.to_uppercase(), "shape": self.entry.tensor.shape});
        }
        json!({"data_offsets": self.span, "dtype": "U8", "shape": [end - start]})
    }
}

fn is_packable(entry: &Entry<'_>) -> bool {
    entry.tensor.data.is_ok() && entry.matrices().is_some_and(|dims| !dims.contains(&0))
}

fn kind<'a>(entry: &'a Entry<'_>) -> &'a str {
    entry.tensor.data.as_ref().map_or_else(String::as_str, |(format, _)| format.name())
}
