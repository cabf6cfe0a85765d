//! The one error type.

use alloc::string::{String, ToString};
use core::fmt;

use super::{Arch, Feature, Format, Query};

/// The result of every call that can fail.
pub type Result<T> = core::result::Result<T, Error>;

/// Why a call was refused. A refused call has written nothing.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Error {
    /// A name that is not one of its `kind`, such as a misspelt feature.
    UnknownName { kind: &'static str, name: String, nearest: Option<&'static str> },
    /// A feature list adds what the CPU, or its operating system, does not offer.
    FeatureUnavailable { feature: Feature, arch: Arch },
    /// A view reaches past the end of its slice.
    SliceTooShort { needed: usize, len: usize },
    /// Sizes or strides whose product does not fit an address.
    SizeOverflow,
    /// An output in which two elements may share an address.
    OverlappingOutput,
    /// Two sizes that must agree do not.
    SizeMismatch { what: &'static str, expected: usize, found: usize },
    /// An index past the last of `len` rows.
    IndexOutOfRange { index: usize, len: usize },
    /// A range that runs backwards, or past the end of a dimension of length `len`.
    RangeOutOfBounds { start: usize, end: usize, len: usize },
    /// A sequence with more keys than its KV cache, or its row of the block table, has room for.
    SequenceTooLong { length: usize, capacity: usize },
    /// An entry of a block table past the last of `len` pages.
    PageOutOfRange { index: usize, len: usize },
    /// A slot past the last of a pool of `len` recurrent states.
    SlotOutOfRange { index: usize, len: usize },
    /// An argument outside its range.
    InvalidArgument(&'static str),
    /// A depth that is no multiple of its format's block.
    PartialBlock { format: Format, depth: usize, block: usize },
    /// A GGUF type number that has no weight format here.
    UnknownGgufType(u32),
    /// A depth at which `i32` sums could overflow, with these zero points.
    DepthOverflow { depth: usize, limit: usize },
    /// A window that spans more pixels than its padded image has, along some axis.
    WindowTooLarge { window: usize, padded: usize },
    /// Channels that cannot be shared out evenly among this many groups.
    UnevenGroups { channels: usize, groups: usize },
    /// A row of 16-bit or strided elements that does not fit a thread's scratch as `f32`.
    RowTooLong { len: usize, limit: usize },
    /// A format or an operation that this build leaves out, with the cargo feature that brings it in.
    NotInBuild { feature: &'static str },
    /// No runnable kernel suits the query.
    NoKernel(Query),
    /// An inventory row that breaks the rules for rows.
    InvalidRow { name: &'static str, why: &'static str },
    /// A system BLAS that cannot be loaded, with the loader's reason.
    LibraryNotLoaded { library: String, why: String },
    /// A system BLAS that lacks a function.
    MissingSymbol { library: String, symbol: &'static str },
    /// A [back end](crate::backend::Backend) that failed, with its own reason. It may have written part of the output.
    Backend { name: &'static str, why: String },
    /// Bytes that cannot be opened as saved weights or filters.
    #[cfg(feature = "saved")]
    Record(super::RecordError),
    /// The allocator refused this many bytes.
    OutOfMemory { bytes: usize },
}

impl Error {
    /// An [`Error::UnknownName`] that suggests the nearest of the `known` names.
    pub fn unknown_name(kind: &'static str, name: &str, known: impl IntoIterator<Item = &'static str>) -> Self {
        Self::UnknownName { kind, name: name.to_string(), nearest: nearest(name, known) }
    }

    #[inline]
    pub(crate) fn check_size(what: &'static str, expected: usize, found: usize) -> Result<()> {
        if expected == found { Ok(()) } else { Err(Self::SizeMismatch { what, expected, found }) }
    }

    #[inline]
    pub(crate) fn check_len(needed: usize, len: usize) -> Result<()> {
        if needed <= len { Ok(()) } else { Err(Self::SliceTooShort { needed, len }) }
    }
}

#[cfg(feature = "std")]
fn nearest(name: &str, known: impl IntoIterator<Item = &'static str>) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    known.into_iter().min_by_key(|known| strsim::osa_distance(&name, known))
}

#[cfg(not(feature = "std"))]
fn nearest(_: &str, _: impl IntoIterator<Item = &'static str>) -> Option<&'static str> {
    None
}

/// Whether two names are the same but for letter case and punctuation.
fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.trim().bytes().filter(|byte| !b"-_. ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// The item that has this name, as people type it.
pub(crate) fn find_named<T>(
    kind: &'static str,
    name: &str,
    known: impl Iterator<Item = (&'static str, T)> + Clone,
) -> Result<T> {
    let found = known.clone().find(|(known, _)| same_name(known, name));
    found.map(|(_, item)| item).ok_or_else(|| Error::unknown_name(kind, name, known.map(|(name, _)| name)))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownName { kind, name, nearest } => {
                write!(f, "unknown {kind} `{}`", name.escape_debug())?;
                nearest.map_or(Ok(()), |nearest| write!(f, "; did you mean `{nearest}`?"))
            }
            Self::FeatureUnavailable { feature, arch } if arch.features().contains(*feature) => {
                write!(f, "cannot add `{feature}`: this CPU or its operating system does not offer it")
            }
            Self::FeatureUnavailable { feature, arch } => {
                write!(f, "cannot add `{feature}`: {arch} has no such feature")
            }
            Self::SliceTooShort { needed, len } => {
                write!(f, "the view spans {needed} elements, but its slice has {len}")
            }
            Self::SizeOverflow => f.write_str("the sizes and strides overflow the address space"),
            Self::OverlappingOutput => f.write_str("the output's strides make its elements overlap"),
            Self::SizeMismatch { what, expected, found } => write!(f, "{what}: expected {expected}, found {found}"),
            Self::IndexOutOfRange { index, len } => write!(f, "there is no row {index} among {len}"),
            Self::RangeOutOfBounds { start, end, len } => write!(f, "the range {start}..{end} is not within 0..{len}"),
            Self::SequenceTooLong { length, capacity } => {
                write!(f, "a sequence has {length} keys, but the KV cache has room for {capacity}")
            }
            Self::SlotOutOfRange { index, len } => write!(f, "there is no slot {index} in a pool of {len} states"),
            Self::PageOutOfRange { index, len } => write!(f, "the block table names page {index}, but there are {len}"),
            Self::InvalidArgument(why) => f.write_str(why),
            Self::PartialBlock { format, depth, block } => {
                write!(f, "the depth {depth} is no multiple of {block}, the length of a {format} block")
            }
            Self::UnknownGgufType(number) => write!(f, "GGUF type {number} is not a supported weight format"),
            Self::DepthOverflow { depth, limit } => {
                write!(f, "i32 sums could overflow at depth {depth}; with these zero points the limit is {limit}")
            }
            Self::WindowTooLarge { window, padded } => {
                write!(f, "the window spans {window} pixels, but the image has {padded} with its padding")
            }
            Self::UnevenGroups { channels, groups } => write!(f, "{groups} groups do not divide {channels} channels"),
            Self::RowTooLong { len, limit } => {
                write!(f, "a row of {len} elements must be contiguous f32; for others the limit is {limit}")
            }
            Self::NotInBuild { feature } => write!(f, "this needs millstone's cargo feature `{feature}`, which is off"),
            Self::NoKernel(query) => write!(f, "no runnable kernel suits {query}"),
            Self::InvalidRow { name, why } => write!(f, "inventory row `{name}` {why}"),
            Self::LibraryNotLoaded { library, why } => write!(f, "cannot load the system BLAS `{library}`: {why}"),
            Self::MissingSymbol { library, symbol } => write!(f, "`{library}` is not a CBLAS: it has no `{symbol}`"),
            Self::Backend { name, why } => write!(f, "the back end `{name}` failed: {why}"),
            #[cfg(feature = "saved")]
            Self::Record(error) => error.fmt(f),
            Self::OutOfMemory { bytes } => write!(f, "cannot allocate {bytes} bytes"),
        }
    }
}

impl core::error::Error for Error {}
