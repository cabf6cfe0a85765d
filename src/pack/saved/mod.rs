//! Records: packed weights or filters as bytes that any CPU can borrow back. `docs/saved-weights.md` has their format.
//!
//! Version 1 must open in every later release. That freezes all that decides a record's matrices: the layouts and
//! encodings, which weights have few features, and the packing of filters.

mod aligned;
mod header;
mod reader;
mod weights;
mod writer;

pub use self::aligned::AlignedBytes;
pub(crate) use self::header::{Description, Kind, damaged};
pub(crate) use self::reader::{Reader, verify};
pub(crate) use self::writer::Record;
