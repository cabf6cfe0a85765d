//! The 256 bytes that start a record. All numbers are little-endian.

use alloc::string::String;
use core::array::from_fn;

use crate::types::{Error, RecordError, Result};

/// A record, each of its sections and each matrix start at a multiple of this.
pub(super) const ALIGNMENT: usize = 64;
pub(super) const HEADER_BYTES: usize = 256;
/// The matrices, and then the scales, zero points, sums and bias of integers.
pub(super) const SECTIONS: usize = 5;

const MAGIC: [u8; 8] = *b"\x89MILLST\n";
const VERSION: u32 = 1;
const NAME_BYTES: usize = 32;
const FIELDS: usize = 20;

/// Where each part of the header starts.
mod at {
    pub const VERSION: usize = 8;
    /// It covers all that follows it in the header.
    pub const HEADER_CHECKSUM: usize = 12;
    pub const PAYLOAD_CHECKSUM: usize = 16;
    pub const KIND: usize = 20;
    pub const REACH: usize = 22;
    pub const SECTIONS: usize = 24;
    pub const NAME: usize = 64;
    pub const FIELDS: usize = 96;
}

pub(crate) fn damaged(why: &'static str) -> Error {
    RecordError::DamagedHeader(why).into()
}

/// What a record holds. The numbers are stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Weights = 1,
    Filters = 2,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Filters => "filters",
        }
    }
}

/// What a kind says of itself: a name, and numbers from which the shapes of its matrices follow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Description {
    kind: Kind,
    name: [u8; NAME_BYTES],
    fields: [u64; FIELDS],
}

impl Description {
    pub fn new(kind: Kind, name: &str, fields: &[usize]) -> Self {
        let name = from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
        Self { kind, name, fields: from_fn(|index| fields.get(index).map_or(0, |&field| field as u64)) }
    }

    /// The item of `known` that has its name.
    pub fn find<T: Copy>(&self, known: &[T], name_of: impl Fn(T) -> &'static str) -> Result<T> {
        let name = self.name.split(|&byte| byte == 0).next().unwrap_or_default();
        let found = known.iter().copied().find(|&item| name_of(item).as_bytes() == name);
        found.ok_or_else(|| RecordError::UnknownFormat { name: String::from_utf8_lossy(name).into() }.into())
    }

    /// Its first numbers, unless one is too large for this machine.
    pub fn fields<const N: usize>(&self) -> Result<[usize; N]> {
        let mut fields = [0; N];
        for (field, stored) in fields.iter_mut().zip(self.fields) {
            *field = stored.try_into().map_err(|_| Error::SizeOverflow)?;
        }
        Ok(fields)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Header {
    pub payload_checksum: u32,
    /// That of the integer terms, or 0.
    pub reach: u16,
    /// Their bytes, less the padding after them.
    pub sections: [u64; SECTIONS],
    pub description: Description,
}

impl Header {
    /// The bytes of the whole record. It saturates.
    pub fn record_len(&self) -> u64 {
        let padded = self.sections.map(|len| len.checked_next_multiple_of(ALIGNMENT as u64).unwrap_or(u64::MAX));
        padded.into_iter().fold(HEADER_BYTES as u64, u64::saturating_add)
    }

    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
        put(0, &MAGIC);
        put(at::VERSION, &VERSION.to_le_bytes());
        put(at::PAYLOAD_CHECKSUM, &self.payload_checksum.to_le_bytes());
        put(at::KIND, &(self.description.kind as u16).to_le_bytes());
        put(at::REACH, &self.reach.to_le_bytes());
        put(at::SECTIONS, self.sections.map(u64::to_le_bytes).as_flattened());
        put(at::NAME, &self.description.name);
        put(at::FIELDS, self.description.fields.map(u64::to_le_bytes).as_flattened());
        let checksum = checksum(&bytes);
        bytes[at::HEADER_CHECKSUM..at::PAYLOAD_CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// The header of `record`, which must be exactly one record of this kind. Its description is not checked.
    pub fn read(record: &[u8], kind: Kind) -> Result<Self> {
        let len = record.len();
        if !MAGIC.starts_with(&record[..len.min(MAGIC.len())]) {
            return Err(RecordError::NotARecord.into());
        }
        let bytes = record.first_chunk().ok_or(RecordError::CutOff { needed: HEADER_BYTES as u64, len })?;
        // A later version may keep its checksum otherwise.
        match u32::from_le_bytes(field(bytes, at::VERSION)) {
            0 => return Err(damaged("its version is 0")),
            VERSION => {}
            version => return Err(RecordError::Newer { version }.into()),
        }
        if u32::from_le_bytes(field(bytes, at::HEADER_CHECKSUM)) != checksum(bytes) {
            return Err(damaged("its checksum is wrong"));
        }
        let stored = u16::from_le_bytes(field(bytes, at::KIND));
        let found = [Kind::Weights, Kind::Filters].into_iter().find(|&kind| kind as u16 == stored);
        let found = found.ok_or(damaged("it holds neither weights nor filters"))?;
        if found != kind {
            return Err(RecordError::WrongKind { expected: kind.name(), found: found.name() }.into());
        }
        let header = Self {
            payload_checksum: u32::from_le_bytes(field(bytes, at::PAYLOAD_CHECKSUM)),
            reach: u16::from_le_bytes(field(bytes, at::REACH)),
            sections: words(bytes, at::SECTIONS),
            description: Description { kind, name: field(bytes, at::NAME), fields: words(bytes, at::FIELDS) },
        };
        match header.record_len() {
            needed if needed > len as u64 => Err(RecordError::CutOff { needed, len }.into()),
            needed if needed < len as u64 => Err(RecordError::TrailingBytes { needed, len }.into()),
            _ => Ok(header),
        }
    }
}

fn checksum(header: &[u8; HEADER_BYTES]) -> u32 {
    crc32fast::hash(&header[at::PAYLOAD_CHECKSUM..])
}

fn field<const N: usize>(header: &[u8; HEADER_BYTES], at: usize) -> [u8; N] {
    from_fn(|index| header[at + index])
}

fn words<const N: usize>(header: &[u8; HEADER_BYTES], at: usize) -> [u64; N] {
    from_fn(|index| u64::from_le_bytes(field(header, at + index * size_of::<u64>())))
}
