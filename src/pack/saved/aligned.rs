//! An owner for records that are not in a map.

use core::fmt;

use crate::buffer::Buffer;
use crate::types::Result;

/// A copy of some bytes that starts on a 64-byte boundary, as a `Vec<u8>` need not.
///
/// It is an owner for [`from_saved`](crate::PackedWeights::from_saved) where a record cannot be mapped.
pub struct AlignedBytes {
    buffer: Buffer,
    len: usize,
}

impl AlignedBytes {
    /// Copies them. On Linux, the copy requests huge pages.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Ok(Self { buffer: Buffer::copy_of(bytes)?, len: bytes.len() })
    }
}

impl AsRef<[u8]> for AlignedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: just this many were copied into it.
        unsafe { core::slice::from_raw_parts(self.buffer.as_ptr(), self.len) }
    }
}

impl fmt::Debug for AlignedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AlignedBytes({} bytes)", self.len)
    }
}
