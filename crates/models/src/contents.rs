//! All that a model holds, and its matrices as packed weights.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use millstone::{AlignedBytes, Format, PackedWeights, Packer};

use crate::{Architecture, Metadata, Tensor, gguf, packed, safetensors};

/// What the headers of a model say.
pub struct Contents<'a> {
    /// In the order of their data.
    pub entries: Vec<Entry<'a>>,
    /// That of the first shard, if there are several.
    pub metadata: Metadata<'a>,
}

impl<'a> Contents<'a> {
    /// Reads the header of a GGUF, safetensors or packed file.
    pub fn read(file: &'a [u8]) -> Result<Self> {
        match file {
            _ if gguf::has_magic(file) => gguf::read(file),
            _ if packed::has_magic(file) => packed::read(file),
            _ if safetensors::has_magic(file) => safetensors::read(file).and_then(packed::refuse_rewritten),
            _ => bail!("it is neither a GGUF nor a safetensors file, or is cut off before its header"),
        }
    }

    /// Whether they are those of a file that [`Packing`](crate::Packing) wrote.
    pub fn is_packed(&self) -> bool {
        self.entries.iter().any(|entry| !matches!(entry.storage, Storage::Source))
    }

    pub(crate) fn into_tensors(self) -> (Vec<Tensor<'a>>, Architecture) {
        (self.entries.into_iter().map(|entry| entry.tensor).collect(), self.metadata.architecture())
    }
}

/// How a file holds a tensor.
#[derive(Clone, Copy)]
pub(crate) enum Storage {
    /// In a GGUF or safetensors file.
    Source,
    /// In a packed file, as its source had it, with this CRC-32.
    Copied(u32),
    /// In a packed file, as a record for each matrix. They are equally long, and the library may lack their format.
    Records(Option<Format>),
}

/// A tensor, with the means to load and check it.
pub struct Entry<'a> {
    /// If it is packed, it has no rows, and its type is named as in `packed q4_k`.
    pub tensor: Tensor<'a>,
    /// Its bytes, unless its type is so new that their number is unknown.
    pub bytes: Option<&'a [u8]>,
    pub(crate) storage: Storage,
    /// The map that the bytes lie in, if any.
    pub(crate) map: Option<&'a Arc<Mmap>>,
}

impl<'a> Entry<'a> {
    pub(crate) fn new(tensor: Tensor<'a>, bytes: Option<&'a [u8]>) -> Self {
        Self { tensor, bytes, storage: Storage::Source, map: None }
    }

    /// The number of its matrices, their features and their depth, if it is a matrix or a stack of them.
    pub fn matrices(&self) -> Option<[usize; 3]> {
        match self.tensor.shape[..] {
            [features, depth] => Some([1, features, depth]),
            [count, features, depth] if self.tensor.may_be_stack => Some([count, features, depth]),
            _ => None,
        }
    }

    /// The format of its matrices, if the file holds them packed.
    pub fn packed_format(&self) -> Option<Format> {
        if let Storage::Records(format) = self.storage { format } else { None }
    }

    /// One of its [matrices](Self::matrices).
    ///
    /// From a packed [`ModelFile`](crate::ModelFile), the weights borrow the map and keep it open, and only their own
    /// header is read. From any other, `packer` packs them.
    pub fn weights(&self, index: usize, packer: Packer<'_>) -> Result<PackedWeights> {
        let load = || {
            let (bytes, [features, depth]) = self.matrix(index)?;
            match self.storage {
                Storage::Records(Some(format)) => self.borrow(bytes, (format, features, depth)),
                _ => Ok(packer.from_bytes(self.format()?, bytes, features, depth)?),
            }
        };
        load().with_context(|| format!("cannot load the tensor {}", self.tensor.name))
    }

    /// The same for a tensor that has a row for each depth, as GPT-2's `Conv1D` layers do. It must not be packed.
    pub fn transposed_weights(&self, index: usize, packer: Packer<'_>) -> Result<PackedWeights> {
        let load = || {
            let (bytes, [depth, features]) = self.matrix(index)?;
            anyhow::Ok(packer.from_transposed_bytes(self.format()?, bytes, features, depth)?)
        };
        load().with_context(|| format!("cannot transpose the tensor {}", self.tensor.name))
    }

    /// Reads all of a packed file's tensor, and holds it to its checksums.
    pub fn verify(&self) -> Result<()> {
        match self.storage {
            Storage::Source => bail!("only a packed file has checksums"),
            Storage::Copied(checksum) => {
                ensure!(self.bytes.map(crc32fast::hash) == Some(checksum), "its bytes do not match their checksum");
                Ok(())
            }
            Storage::Records(format) => (0..self.matrices().map_or(1, |[count, ..]| count)).try_for_each(|index| {
                let (record, [features, depth]) = self.matrix(index)?;
                PackedWeights::verify_saved(record)?;
                format.map_or(Ok(()), |format| self.borrow(record, (format, features, depth)).map(drop))
            }),
        }
    }

    fn format(&self) -> Result<Format> {
        match &self.tensor.data {
            Ok((format, _)) => Ok(*format),
            Err(kind) => bail!("it has the unsupported type {kind}"),
        }
    }

    /// The bytes of one matrix, and its two dimensions.
    fn matrix(&self, index: usize) -> Result<(&'a [u8], [usize; 2])> {
        let [count, rows, cols] =
            self.matrices().with_context(|| format!("it has the shape {:?}", self.tensor.shape))?;
        ensure!(index < count, "it has {count} matrices, and none of number {index}");
        let bytes = self.bytes.unwrap_or_default();
        let len = bytes.len() / count;
        Ok((&bytes[index * len..][..len], [rows, cols]))
    }

    fn borrow(&self, record: &[u8], described: (Format, usize, usize)) -> Result<PackedWeights> {
        let weights = match self.map {
            Some(map) => {
                let start = record.as_ptr().addr() - map.as_ptr().addr();
                PackedWeights::from_saved(MapRange(map.clone(), start..start + record.len()))
            }
            None => PackedWeights::from_saved(AlignedBytes::new(record)?),
        }?;
        let found = (weights.layout().format, weights.features(), weights.depth());
        ensure!(found == described, "it is damaged: its record is not the matrix that the file's header describes");
        Ok(weights)
    }
}

struct MapRange(Arc<Mmap>, Range<usize>);

impl AsRef<[u8]> for MapRange {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}
