//! GGUF files, versions 2 and 3.
//!
//! Nothing is allocated from a number in the header, and each is checked against the file before it is used.

mod cursor;

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millstone::Format;

pub use self::cursor::{Array, Cursor};
use super::metadata::Pairs;
use super::{Contents, Entry, Metadata, Tensor, check_count, check_name};

const MAGIC: &[u8] = b"GGUF";
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 20;

/// The types that the library lacks: number, name, and the weights and bytes in a block.
const OTHER_TYPES: &[(u32, &str, usize, usize)] =
    &[(9, "q8_1", 32, 36), (15, "q8_k", 256, 292), (25, "i16", 1, 2), (26, "i32", 1, 4), (27, "i64", 1, 8)];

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

/// `None` if the file is a whole model.
pub fn split(file: &[u8]) -> Result<Option<Split>> {
    Ok(Header::open(file)?.split)
}

pub fn read(file: &[u8]) -> Result<Contents<'_>> {
    read_aligned(file, DEFAULT_ALIGNMENT)
}

/// The same for a file that must be the shard of this number, in the model that starts with `first`.
pub fn read_shard(file: &[u8], first: Split, place: usize) -> Result<Contents<'_>> {
    let Split { number, count, tensors, .. } = split(file)?.context("its header says that it is a whole model")?;
    ensure!((number, count) == (place, first.count), "its header says that it is shard {number} of {count}");
    ensure!(tensors == first.tensors, "its header is that of another model than the first shard's");
    // Later shards name no alignment. Python's writer gives them the first one's, and llama.cpp's the default. A file
    // that was written with the smaller is too short for the larger, unless both put its data in the same place.
    read_aligned(file, first.alignment.max(DEFAULT_ALIGNMENT))
        .or_else(|_| read_aligned(file, first.alignment.min(DEFAULT_ALIGNMENT)))
}

fn read_aligned(file: &[u8], default_alignment: usize) -> Result<Contents<'_>> {
    let Header { mut cursor, tensors, metadata, alignment, .. } = Header::open(file)?;
    let alignment = alignment.unwrap_or(default_alignment);
    let mut listings = Vec::new();
    for _ in 0..tensors {
        listings.push(Listing::read(&mut cursor, alignment)?);
    }

    let data = file.get(cursor.position.next_multiple_of(alignment)..).unwrap_or_default();
    listings.sort_by_key(|listing| (listing.span.start, listing.span.end));
    for (first, next) in listings.iter().filter(|listing| !listing.span.is_empty()).tuple_windows() {
        ensure!(first.span.end <= next.span.start, "the tensors {} and {} overlap", first.name, next.name);
    }
    let entries = listings.into_iter().map(|Listing { name, shape, format, span, has_size }| {
        let bytes = data.get(span).with_context(|| format!("it is cut off: the tensor {name} ends past the file"))?;
        let data = format.map(|format| (format, bytes));
        Ok(Entry::new(Tensor { may_be_stack: !name.contains("conv"), name, shape, data }, has_size.then_some(bytes)))
    });
    Ok(Contents { entries: entries.collect::<Result<_>>()?, metadata })
}

/// What a header holds before its tensors.
struct Header<'a> {
    /// At the first tensor.
    cursor: Cursor<'a>,
    tensors: usize,
    metadata: Metadata<'a>,
    alignment: Option<usize>,
    split: Option<Split>,
}

impl<'a> Header<'a> {
    fn open(file: &'a [u8]) -> Result<Self> {
        ensure!(has_magic(file), "it is not a GGUF file, or is cut off before its header");
        let mut cursor = Cursor::new(file);
        cursor.take(MAGIC.len())?;
        match cursor.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => {
                bail!("it is big-endian GGUF; only little-endian is read")
            }
            version => bail!("it is GGUF version {version}; only 2 and 3 are read"),
        }
        let (tensors, pairs) = (cursor.count("tensors")?, cursor.count("metadata entries")?);
        check_count(tensors)?;

        let (start, [mut stated, mut shard, mut shards, mut all_tensors]) = (cursor.position, [None; 4]);
        for _ in 0..pairs {
            let (key, value) = cursor.pair()?;
            match (&*key, value.as_usize()) {
                ("general.alignment", number) => stated = Some(number.context("its alignment is not a whole number")?),
                ("split.no", number) => shard = number,
                ("split.count", number) => shards = number,
                ("split.tensors.count", number) => all_tensors = number,
                _ => {}
            }
        }
        let alignment = stated.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(
            alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
            "its alignment of {alignment} is not a power of two up to {MAX_ALIGNMENT}"
        );
        // Merging shards leaves the keys, with a count of 0.
        let split = shards.filter(|&count| count > 1).map(|count| {
            let index = shard.filter(|&index| index < count).context("its split.no is not under its split.count")?;
            anyhow::Ok(Split { number: index + 1, count, tensors: all_tensors, alignment })
        });
        let metadata = Metadata(Pairs::Gguf(file[start..cursor.position].into()));
        Ok(Self { cursor, tensors, metadata, alignment: stated, split: split.transpose()? })
    }
}

/// A tensor as the header describes it.
struct Listing {
    name: String,
    shape: Vec<usize>,
    format: Result<Format, String>,
    /// Within the data that follow the header.
    span: Range<usize>,
    has_size: bool,
}

impl Listing {
    fn read(cursor: &mut Cursor<'_>, alignment: usize) -> Result<Self> {
        let name = cursor.string()?;
        check_name(name)?;
        let (name, dimensions) = (String::from_utf8_lossy(name).into_owned(), cursor.u32()?);
        ensure!(
            dimensions <= MAX_DIMENSIONS,
            "the tensor {name} has {dimensions} dimensions; the most is {MAX_DIMENSIONS}"
        );
        let mut shape: Vec<_> = (0..dimensions).map(|_| cursor.size()).try_collect()?;
        shape.reverse();
        let (kind, start) = (cursor.u32()?, cursor.size()?);
        ensure!(start.is_multiple_of(alignment), "the tensor {name} does not start at a multiple of {alignment} bytes");

        let (&depth, outer) = shape.split_last().unwrap_or((&1, &[]));
        let (format, row_bytes) = row(kind, depth).with_context(|| format!("bad tensor {name}"))?;
        let bytes = outer.iter().try_fold(row_bytes.unwrap_or(0), |bytes, &extent| bytes.checked_mul(extent));
        let end = bytes.and_then(|bytes| start.checked_add(bytes));
        let end = end.with_context(|| format!("the size of the tensor {name} overflows"))?;
        // Some writers pad a shape with outer extents of 1.
        while shape.len() > 2 && shape[0] == 1 {
            shape.remove(0);
        }
        Ok(Self { name, shape, format, span: start..end, has_size: row_bytes.is_some() })
    }
}

/// A type's format or else its name, and the bytes in a row of it.
fn row(kind: u32, depth: usize) -> Result<(Result<Format, String>, Option<usize>)> {
    Ok(match (Format::from_gguf(kind), OTHER_TYPES.iter().find(|other| other.0 == kind)) {
        (Ok(format), _) => (Ok(format), Some(format.row_bytes(depth)?)),
        (_, Some(&(_, name, block, bytes))) => (Err(name.into()), Some(depth.div_ceil(block).saturating_mul(bytes))),
        // A type newer than this program has no known size, so only its start is checked.
        _ => (Err(format!("number {kind}")), None),
    })
}
