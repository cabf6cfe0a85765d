//! Why saved weights or filters were refused.

use alloc::string::String;
use core::fmt;

use super::Error;

/// What is wrong with the bytes that were given as a [saved record](crate::PackedWeights::from_saved).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum RecordError {
    /// They do not start as a record does.
    NotARecord,
    /// They end before the record, or its header, does.
    CutOff { needed: u64, len: usize },
    /// They go on after the record's end.
    TrailingBytes { needed: u64, len: usize },
    /// They start this far past a 64-byte boundary.
    Misaligned { offset: usize },
    /// A later release wrote them, in this version of the record.
    Newer { version: u32 },
    /// A later release wrote them, in a weight format or a kind of filters that this one lacks.
    UnknownFormat { name: String },
    /// They hold filters where weights were asked for, or the reverse.
    WrongKind { expected: &'static str, found: &'static str },
    /// The header fails its checksum, or describes what no packer makes.
    DamagedHeader(&'static str),
    /// The payload fails its checksum.
    DamagedPayload,
}

impl From<RecordError> for Error {
    fn from(error: RecordError) -> Self {
        Self::Record(error)
    }
}

impl fmt::Display for RecordError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotARecord => f.write_str("these bytes are not weights or filters that millstone saved"),
            Self::CutOff { needed, len } => {
                write!(f, "the saved record is cut off: it needs {needed} bytes, but has {len}")
            }
            Self::TrailingBytes { needed, len } => {
                write!(f, "the saved record ends after {needed} bytes, but {len} were given")
            }
            Self::Misaligned { offset } => {
                write!(f, "the saved record is misaligned: it starts {offset} bytes past a 64-byte boundary")
            }
            Self::Newer { version } => write!(f, "the saved record has version {version}, and needs a newer millstone"),
            Self::UnknownFormat { name } => {
                write!(f, "the saved record has the format `{}`, and needs a newer millstone", name.escape_debug())
            }
            Self::WrongKind { expected, found } => write!(f, "the saved record holds {found}, not {expected}"),
            Self::DamagedHeader(why) => write!(f, "the saved record has a damaged header: {why}"),
            Self::DamagedPayload => f.write_str("the saved record has a damaged payload: its checksum is wrong"),
        }
    }
}
