//! Packed files: safetensors files whose matrices are the library's saved records. `docs/saved-weights.md` has the layout.
//!
//! Every later release must read version 1, so nothing that it writes may change.

mod read;
mod write;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::read::{has_magic, read, refuse_rewritten};
pub use self::write::Packing;

const VERSION: u32 = 1;
/// That of records, and so of the data.
const ALIGNMENT: usize = 64;

// The keys of `__metadata__`. The first two open the header in every version, and are read before its JSON is parsed.
const VERSION_KEY: &str = "millstone.version";
const CHECKSUM_KEY: &str = "millstone.checksum";
const SOURCE_KEY: &str = "millstone.source";
const METADATA_KEY: &str = "millstone.metadata";
const TENSORS_KEY: &str = "millstone.tensors";

// The kinds of source.
const GGUF: &str = "gguf";
const SAFETENSORS: &str = "safetensors";

/// What safetensors cannot say of a tensor whose bytes it holds as `U8`.
#[derive(Serialize, Deserialize)]
struct Description {
    /// The name of its format, or of a type that the writer's library lacked.
    #[serde(rename = "type")]
    kind: String,
    shape: Vec<usize>,
    /// Whether a third dimension counts matrices.
    stack: bool,
    #[serde(flatten)]
    held: Held,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "as", rename_all = "lowercase")]
enum Held {
    /// Packed, with checksums of their own.
    Records,
    /// As the source had it, in a format of the library.
    Rows { checksum: u32 },
    /// As the source had it, in any other type.
    Bytes { checksum: u32 },
}

type Descriptions = BTreeMap<String, Description>;

/// The header's text before its version.
fn opening() -> String {
    format!(r#"{{"__metadata__":{{"{VERSION_KEY}":""#)
}

/// The header's text up to the end of its checksum, given all that follows, less the padding. Its length is fixed.
fn preamble(rest: &[u8]) -> String {
    format!(r#"{}{VERSION}","{CHECKSUM_KEY}":"{:08x}""#, opening(), crc32fast::hash(rest))
}
