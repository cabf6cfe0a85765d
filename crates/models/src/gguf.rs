//! GGUF files, versions 2 and 3.
//!
//! Nothing is allocated from a number in the header, and each is checked against the file before it is used.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millstone::Format;

use super::{Architecture, MAX_HEADER_BYTES, Tensor, check_count, check_name};

const MAGIC: &[u8] = b"GGUF";
const MAX_DIMENSIONS: u32 = 4;
const MAX_NESTING: usize = 8;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 20;

// Types of metadata. The rest are whole numbers and booleans.
const F32: u32 = 6;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const F64: u32 = 12;

/// The types that the library lacks: number, name, and the weights and bytes in a block.
const OTHER_TYPES: &[(u32, &str, usize, usize)] = &[
    (9, "q8_1", 32, 36),
    (15, "q8_k", 256, 292),
    (16, "iq2_xxs", 256, 66),
    (17, "iq2_xs", 256, 74),
    (18, "iq3_xxs", 256, 98),
    (19, "iq1_s", 256, 50),
    (21, "iq3_s", 256, 110),
    (22, "iq2_s", 256, 82),
    (25, "i16", 1, 2),
    (26, "i32", 1, 4),
    (27, "i64", 1, 8),
    (29, "iq1_m", 256, 56),
    (40, "nvfp4", 64, 36),
    (41, "q1_0", 128, 18),
];

pub fn has_magic(file: &[u8]) -> bool {
    file.starts_with(MAGIC)
}

/// What a shard's header says of its place in its model.
#[derive(Clone, Copy)]
pub struct Split {
    /// From 1, as in its name.
    pub number: usize,
    pub count: usize,
    /// Those of all the shards.
    pub tensors: Option<usize>,
    alignment: usize,
}

/// What a header holds before its tensors.
#[derive(Default)]
struct Metadata {
    tensors: usize,
    alignment: Option<usize>,
    architecture: Architecture,
    split: Option<Split>,
}

/// `None` if the file is a whole model.
pub fn split(file: &[u8]) -> Result<Option<Split>> {
    Ok(Header::open(file)?.1.split)
}

/// The tensors, in the order of their data.
pub fn read(file: &[u8]) -> Result<(Vec<Tensor<'_>>, Architecture)> {
    read_aligned(file, DEFAULT_ALIGNMENT)
}

/// The same for a file that must be the shard of this number, in the model that starts with `first`.
pub fn read_shard(file: &[u8], first: Split, place: usize) -> Result<(Vec<Tensor<'_>>, Architecture)> {
    let Split { number, count, tensors, .. } = split(file)?.context("its header says that it is a whole model")?;
    ensure!((number, count) == (place, first.count), "its header says that it is shard {number} of {count}");
    ensure!(tensors == first.tensors, "its header is that of another model than the first shard's");
    // Later shards name no alignment. Python's writer gives them the first one's, and llama.cpp's the default. A file
    // that was written with the smaller is too short for the larger, unless both put its data in the same place.
    read_aligned(file, first.alignment.max(DEFAULT_ALIGNMENT))
        .or_else(|_| read_aligned(file, first.alignment.min(DEFAULT_ALIGNMENT)))
}

fn read_aligned(file: &[u8], default_alignment: usize) -> Result<(Vec<Tensor<'_>>, Architecture)> {
    let (mut header, Metadata { tensors, alignment, architecture, .. }) = Header::open(file)?;
    let alignment = alignment.unwrap_or(default_alignment);
    let mut entries = Vec::new();
    for _ in 0..tensors {
        entries.push(header.entry(alignment)?);
    }

    let data = file.get(header.position.next_multiple_of(alignment)..).unwrap_or_default();
    entries.sort_by_key(|entry| (entry.span.start, entry.span.end));
    for (first, next) in entries.iter().filter(|entry| !entry.span.is_empty()).tuple_windows() {
        ensure!(first.span.end <= next.span.start, "the tensors {} and {} overlap", first.name, next.name);
    }
    let tensors = entries.into_iter().map(|Entry { name, shape, format, span }| {
        let bytes = data.get(span).with_context(|| format!("it is cut off: the tensor {name} ends past the file"))?;
        Ok(Tensor { may_be_stack: !name.contains("conv"), name, shape, data: format.map(|format| (format, bytes)) })
    });
    Ok((tensors.collect::<Result<_>>()?, architecture))
}

/// A tensor as the header describes it.
struct Entry {
    name: String,
    shape: Vec<usize>,
    format: Result<Format, String>,
    /// Within the data that follow the header.
    span: Range<usize>,
}

struct Header<'a> {
    file: &'a [u8],
    position: usize,
}

impl<'a> Header<'a> {
    /// Reads up to the first tensor's entry.
    fn open(file: &'a [u8]) -> Result<(Self, Metadata)> {
        ensure!(has_magic(file), "it is not a GGUF file, or is cut off before its header");
        let mut header = Self { file, position: MAGIC.len() };
        match header.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => {
                bail!("it is big-endian GGUF; only little-endian is read")
            }
            version => bail!("it is GGUF version {version}; only 2 and 3 are read"),
        }
        let (tensors, pairs) = (header.count("tensors")?, header.count("metadata entries")?);
        check_count(tensors)?;
        let metadata = Metadata { tensors, ..header.metadata(pairs)? };
        Ok((header, metadata))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.file[self.position..].get(..len).context("it is cut off within its header")?;
        self.position += len;
        ensure!(self.position <= MAX_HEADER_BYTES, "its header is over 100 MB");
        Ok(bytes)
    }

    fn integer(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.integer(4)? as u32)
    }

    fn size(&mut self) -> Result<usize> {
        usize::try_from(self.integer(8)?).context("a size is too large for this machine")
    }

    /// A number of things that follow, each of at least a byte.
    fn count(&mut self, things: &str) -> Result<usize> {
        let (count, rest) = (self.size()?, self.file.len() - self.position);
        ensure!(count <= rest, "it is cut off or damaged: its header promises {count} {things} in {rest} bytes");
        ensure!(count <= MAX_HEADER_BYTES - self.position, "its header is over 100 MB");
        Ok(count)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.count("bytes of text")?;
        self.take(len)
    }

    /// Passes over a value of this type, and gives it if it is a whole number or a boolean.
    fn value(&mut self, kind: u32, nesting: usize) -> Result<Option<u64>> {
        match (kind, number_bytes(kind)) {
            (F32 | F64, Some(bytes)) => _ = self.take(bytes)?,
            (_, Some(bytes)) => return self.integer(bytes).map(Some),
            (STRING, _) => _ = self.string()?,
            (ARRAY, _) => {
                ensure!(nesting < MAX_NESTING, "its metadata nests arrays past the limit of {MAX_NESTING} deep");
                let (kind, count) = (self.u32()?, self.count("array items")?);
                match number_bytes(kind) {
                    Some(bytes) => _ = self.take(count * bytes)?,
                    None => (0..count).try_for_each(|_| self.value(kind, nesting + 1).map(drop))?,
                }
            }
            _ => bail!("its metadata has a value of the unknown type {kind}"),
        }
        Ok(None)
    }

    fn metadata(&mut self, pairs: usize) -> Result<Metadata> {
        let (mut metadata, mut shard, mut shards, mut all_tensors) = (Metadata::default(), None, None, None);
        for _ in 0..pairs {
            let (key, kind) = (self.string()?, self.u32()?);
            let number = self.value(kind, 0)?.map(|number| usize::try_from(number).unwrap_or(usize::MAX));
            match key {
                b"general.alignment" => {
                    metadata.alignment = Some(number.context("its alignment is not a whole number")?)
                }
                b"split.no" => shard = number,
                b"split.count" => shards = number,
                b"split.tensors.count" => all_tensors = number,
                _ if key.ends_with(b".attention.causal") => metadata.architecture.is_encoder = number == Some(0),
                _ if key.ends_with(b".expert_used_count") => {
                    metadata.architecture.experts_used = number.filter(|&used| used > 0);
                }
                _ => {}
            }
        }
        let alignment = metadata.alignment.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(
            alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
            "its alignment of {alignment} is not a power of two up to {MAX_ALIGNMENT}"
        );
        // Merging shards leaves the keys, with a count of 0.
        if let Some(count) = shards.filter(|&count| count > 1) {
            let index = shard.filter(|&index| index < count).context("its split.no is not under its split.count")?;
            metadata.split = Some(Split { number: index + 1, count, tensors: all_tensors, alignment });
        }
        Ok(metadata)
    }

    fn entry(&mut self, alignment: usize) -> Result<Entry> {
        let name = self.string()?;
        check_name(name)?;
        let (name, dimensions) = (String::from_utf8_lossy(name).into_owned(), self.u32()?);
        ensure!(
            dimensions <= MAX_DIMENSIONS,
            "the tensor {name} has {dimensions} dimensions; the most is {MAX_DIMENSIONS}"
        );
        let mut shape: Vec<_> = (0..dimensions).map(|_| self.size()).try_collect()?;
        shape.reverse();
        let (kind, start) = (self.u32()?, self.size()?);
        ensure!(start.is_multiple_of(alignment), "the tensor {name} does not start at a multiple of {alignment} bytes");

        let (&depth, outer) = shape.split_last().unwrap_or((&1, &[]));
        let (format, row_bytes) = row(kind, depth).with_context(|| format!("bad tensor {name}"))?;
        let bytes = outer.iter().try_fold(row_bytes, |bytes, &extent| bytes.checked_mul(extent));
        let end = bytes.and_then(|bytes| start.checked_add(bytes));
        let end = end.with_context(|| format!("the size of the tensor {name} overflows"))?;
        // Some writers pad a shape with outer extents of 1.
        while shape.len() > 2 && shape[0] == 1 {
            shape.remove(0);
        }
        Ok(Entry { name, shape, format, span: start..end })
    }
}

/// The size of a value of metadata, if it is a number or a boolean.
fn number_bytes(kind: u32) -> Option<usize> {
    match kind {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4 | 5 | F32 => Some(4),
        10 | 11 | F64 => Some(8),
        _ => None,
    }
}

/// A type's format or else its name, and the bytes in a row of it.
fn row(kind: u32, depth: usize) -> Result<(Result<Format, String>, usize)> {
    Ok(match (Format::from_gguf(kind), OTHER_TYPES.iter().find(|other| other.0 == kind)) {
        (Ok(format), _) => (Ok(format), format.row_bytes(depth)?),
        (_, Some(&(_, name, block, bytes))) => (Err(name.into()), depth.div_ceil(block).saturating_mul(bytes)),
        // A type newer than this program has no known size, so only its start is checked.
        _ => (Err(format!("number {kind}")), 0),
    })
}
