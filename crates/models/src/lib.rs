//! The tensors and metadata of a GGUF, safetensors or packed model, in one file or in shards. Every size in a header is
//! checked against the file before it is used.
//!
//! ```no_run
//! use millstone::Packer;
//! use millstone_models::{ModelFile, Value};
//!
//! let file = ModelFile::open("model.gguf".as_ref())?;
//! let contents = file.contents()?;
//! let layers = contents.metadata.get("llama.block_count").and_then(Value::as_usize);
//! let weights = contents.entries[0].weights(0, Packer::new())?;
//! # anyhow::Ok(())
//! ```

mod contents;
mod gguf;
mod metadata;
mod model_file;
mod packed;
mod safetensors;
mod shards;
mod terminal;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use millstone::Format;

pub use self::contents::{Contents, Entry};
pub use self::gguf::Array;
pub use self::metadata::{Metadata, Value};
pub use self::model_file::ModelFile;
pub use self::packed::Packing;
pub use self::terminal::{printable, printable_json};

/// The most that a model may have. The largest mixtures of experts have about 70,000.
pub const MAX_MATRICES: usize = 1 << 18;
/// The longest name that a tensor may have.
const MAX_NAME_BYTES: usize = 512;
/// That of safetensors' own tools. The largest real headers are vocabularies of about 10 MB.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// A tensor whose bytes are known to lie within its file.
pub struct Tensor<'a> {
    /// As the file spells it. Errors quote it too, so pass both through [`printable`].
    pub name: String,
    /// The outermost first.
    pub shape: Vec<usize>,
    /// Whether a third dimension counts matrices. In a convolution it does not.
    pub may_be_stack: bool,
    /// Its format and bytes, or the name of a type that the library lacks.
    pub data: Result<(Format, &'a [u8]), String>,
}

/// What a header says of its model.
#[derive(Default)]
pub struct Architecture {
    /// An encoder predicts no tokens, so it has no output layer.
    pub is_encoder: bool,
    /// The experts that each token is routed to.
    pub experts_used: Option<usize>,
}

fn map_file(path: &Path) -> Result<Mmap> {
    ensure!(fs::metadata(path)?.is_file(), "it is neither a file nor a folder");
    // SAFETY: the map is only read. As with any model loader, the file must not change while it is in use.
    Ok(unsafe { Mmap::map(&File::open(path)?) }?)
}

/// Reads the header of a file. The tensors are in the order of their data.
pub fn tensors(file: &[u8]) -> Result<(Vec<Tensor<'_>>, Architecture)> {
    Contents::read(file).map(Contents::into_tensors)
}

/// Refuses a tensor's name that is too long, before any message quotes it.
pub fn check_name(name: impl AsRef<[u8]>) -> Result<()> {
    ensure!(name.as_ref().len() <= MAX_NAME_BYTES, "a name is past the limit of {MAX_NAME_BYTES} bytes");
    Ok(())
}

fn check_count(tensors: usize) -> Result<()> {
    ensure!(tensors <= MAX_MATRICES, "it is past the limit of {MAX_MATRICES} tensors");
    Ok(())
}
