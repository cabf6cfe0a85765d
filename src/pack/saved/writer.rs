//! Writes a record from where its parts lie.

use alloc::vec::Vec;
use core::convert::Infallible;

use super::header::{ALIGNMENT, Description, Header, SECTIONS};
use crate::buffer::with_capacity;
use crate::pack::PackedWeights;
use crate::types::{Element, IntegerTerms, Result};

/// The parts of packed weights or filters that are saved.
pub(crate) struct Record<'a> {
    pub description: Description,
    /// Only the panels or rows of each are saved.
    pub matrices: Vec<&'a PackedWeights>,
    pub terms: Option<&'a IntegerTerms>,
    pub bias: &'a [i32],
}

impl Record<'_> {
    pub fn len(&self) -> usize {
        self.header(0).record_len() as usize
    }

    /// Reads the payload twice, since the header comes first and has its checksum.
    pub fn write<E>(&self, mut write: impl FnMut(&[u8]) -> core::result::Result<(), E>) -> core::result::Result<(), E> {
        let mut checksum = crc32fast::Hasher::new();
        self.payload().for_each(|piece| checksum.update(piece));
        write(&self.header(checksum.finalize()).to_bytes())?;
        self.payload().try_for_each(write)
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = with_capacity(self.len())?;
        let Ok(()) = self.write::<Infallible>(|piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        });
        Ok(bytes)
    }

    pub(super) fn header(&self, payload_checksum: u32) -> Header {
        let matrices = self.matrices().map(|bytes| bytes.len().next_multiple_of(ALIGNMENT)).sum();
        let [scales, zero_points, sums, bias] = self.arrays().map(<[u8]>::len);
        Header {
            payload_checksum,
            reach: self.terms.map_or(0, |terms| terms.reach as u16),
            sections: [matrices, scales, zero_points, sums, bias].map(|len| len as u64),
            description: self.description,
        }
    }

    fn matrices(&self) -> impl Iterator<Item = &[u8]> {
        self.matrices.iter().map(|matrix| matrix.packed_bytes().bytes)
    }

    /// The sections after the matrices.
    fn arrays(&self) -> [&[u8]; SECTIONS - 1] {
        let Some(IntegerTerms { scales, zero_points, sums, .. }) = self.terms else { return Default::default() };
        [bytes_of(scales), bytes_of(zero_points), bytes_of(sums), bytes_of(self.bias)]
    }

    /// All that follows the header, in pieces that are not empty.
    fn payload(&self) -> impl Iterator<Item = &[u8]> {
        let padded = |piece| [piece, &[0; ALIGNMENT][..<[u8]>::len(piece).wrapping_neg() % ALIGNMENT]];
        self.matrices().chain(self.arrays()).flat_map(padded).filter(|piece| !piece.is_empty())
    }
}

fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: an `Element` is a number, with no padding.
    unsafe { core::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
