//! Borrows the parts of a record. It reads only the header, and trusts none of that.

use super::header::{ALIGNMENT, Description, HEADER_BYTES, Header, Kind, damaged};
use super::writer::Record;
use crate::buffer::Storage;
use crate::generic;
use crate::pack::PackedWeights;
use crate::types::{Array, Borrowed, Element, Error, IntegerTerms, RecordError, Result};
use crate::view::WeightShape;

const WRONG_LENGTH: &str = "its sections do not have the lengths that its sizes need";

/// Checks that `record` is one record of this kind, and that its payload is what was saved.
pub(crate) fn verify(record: &[u8], kind: Kind) -> Result<()> {
    let is_intact = Header::read(record, kind)?.payload_checksum == crc32fast::hash(&record[HEADER_BYTES..]);
    if is_intact { Ok(()) } else { Err(RecordError::DamagedPayload.into()) }
}

/// Hands out a record's parts in their order: the matrices, the terms of integers, and their bias.
pub(crate) struct Reader {
    header: Header,
    rest: Borrowed<u8>,
}

impl Reader {
    pub fn new(record: Borrowed<u8>, kind: Kind) -> Result<Self> {
        if cfg!(target_endian = "big") {
            return Err(Error::InvalidArgument("saved records are for little-endian CPUs"));
        }
        let (header, offset) = (Header::read(&record, kind)?, record.as_ptr().addr() % ALIGNMENT);
        if offset != 0 {
            return Err(RecordError::Misaligned { offset }.into());
        }
        let mut reader = Self { header, rest: record };
        reader.take::<u8>(HEADER_BYTES)?;
        Ok(reader)
    }

    pub fn description(&self) -> &Description {
        &self.header.description
    }

    /// The next matrix, with neither terms nor a copy in rows. A packer must be able to make its shape.
    pub fn matrix(&mut self, shape: WeightShape) -> Result<PackedWeights> {
        generic::check_in_build(shape.layout.format)?;
        let bytes = self.take(shape.checked_bytes().ok_or(damaged(WRONG_LENGTH))?)?;
        Ok(PackedWeights::stored(shape, Storage::Borrowed(bytes)))
    }

    /// The terms of this many features. There are as many zero points as one of `zero_points`, and `sums` sums.
    pub fn terms(&mut self, features: usize, zero_points: &[usize], sums: usize) -> Result<IntegerTerms> {
        let reach = usize::from(self.header.reach);
        // With no features there may have been no zero point to measure from.
        if !((128..=255).contains(&reach) || (features, reach) == (0, 1)) {
            return Err(damaged("no 8-bit weight is so far from its zero point"));
        }
        let (scales, zero_points) = (self.array(1, &[1, features])?, self.array(2, zero_points)?);
        Ok(IntegerTerms { scales, zero_points, sums: self.array(3, &[sums])?, reach })
    }

    /// The integer bias of this many channels, or an empty one.
    #[cfg_attr(not(feature = "convolution"), allow(dead_code, reason = "only filters have one"))]
    pub fn bias(&mut self, channels: usize) -> Result<Array<i32>> {
        self.array(4, &[0, channels])
    }

    /// Checks that what was made of the record would be saved under the same header. So no field is out of range or
    /// left over, and the parts were taken from just their sections.
    pub fn finish(self, made: &Record<'_>) -> Result<()> {
        match made.header(self.header.payload_checksum) {
            header if header == self.header => Ok(()),
            header if header.sections != self.header.sections => Err(damaged(WRONG_LENGTH)),
            _ => Err(damaged("a field has a value that no packer gives it")),
        }
    }

    /// The next section, which must have one of these counts of values.
    fn array<T: Element>(&mut self, section: usize, counts: &[usize]) -> Result<Array<T>> {
        // Sections lie within the record, so their lengths fit.
        let values = self.take::<T>(self.header.sections[section] as usize)?;
        if counts.contains(&values.len()) { Ok(Array::Borrowed(values)) } else { Err(damaged(WRONG_LENGTH)) }
    }

    /// The next `len` bytes. The padding after them is skipped.
    fn take<T: Element>(&mut self, len: usize) -> Result<Borrowed<T>> {
        let values = self.rest.split_off(len);
        let padding = self.rest.split_off::<u8>(len.wrapping_neg() % ALIGNMENT);
        padding.and(values).ok_or(damaged(WRONG_LENGTH))
    }
}
