//! Packing into memory that the caller lends.

use super::scaled::own_block;
use super::{PackedWeights, Packer};
use crate::buffer::Storage;
use crate::types::{Borrowed, CACHE_LINE, Error, Format, Layout, Result};
use crate::view::WeightShape;

impl Packer<'_> {
    /// The memory that [`from_bytes_into`](Self::from_bytes_into) needs for such weights, a multiple of 64 bytes.
    pub fn packed_len(&self, format: Format, features: usize, depth: usize) -> Result<usize> {
        format.row_bytes(depth)?;
        let layout = match format {
            Format::F32 | Format::F64 => self.wide_layout(format, features, depth)?,
            _ => Layout::panels(format),
        };
        let block = match format {
            Format::I8 => PackedWeights::I8_BLOCK,
            Format::Fp8 => own_block(format, usize::MAX, [size_of::<f32>() as u8, 0]),
            _ => layout.block(),
        };
        let bytes = WeightShape::packed(layout, block, features, depth).checked_bytes();
        bytes.and_then(|bytes| bytes.checked_next_multiple_of(CACHE_LINE)).ok_or(Error::SizeOverflow)
    }

    /// As [`from_bytes`](Self::from_bytes), but into the start of `memory`, whose owner is dropped with the weights. It
    /// must start on a 64-byte boundary, and have at least [`packed_len`](Self::packed_len) bytes.
    ///
    /// A host that keeps a whole model in one allocation gets huge pages for its small matrices too.
    pub fn from_bytes_into(
        &self,
        format: Format,
        bytes: &[u8],
        features: usize,
        depth: usize,
        memory: impl AsMut<[u8]> + Send + Sync + 'static,
    ) -> Result<PackedWeights> {
        let (mut packer, memory) = (*self, Borrowed::writable(memory));
        packer.memory = Some(&memory);
        packer.from_bytes(format, bytes, features, depth)
    }
}

/// The cache lines that hold the first `bytes` of some writable memory.
pub(super) fn storage(memory: &Borrowed<u8>, bytes: usize) -> Result<Storage> {
    if !memory.as_ptr().addr().is_multiple_of(CACHE_LINE) {
        return Err(Error::InvalidArgument("memory for packed weights starts on a 64-byte boundary"));
    }
    let needed = bytes.checked_next_multiple_of(CACHE_LINE).ok_or(Error::SizeOverflow)?;
    let lines = memory.clone().split_off(needed);
    lines.map(Storage::Lent).ok_or(Error::SliceTooShort { needed, len: memory.len() })
}
