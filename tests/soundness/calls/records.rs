//! Weights and filters that go through a saved record, which may be forged on its way.

use millstone::{AlignedBytes, Format, PackedWeights, Result};

use super::{Dice, noise};

const HEADER_BYTES: usize = 256;
const SECTIONS: std::ops::Range<usize> = 24..64;
/// Forged lengths are made good up to this.
const MOST_BYTES: u64 = 1 << 20;

/// Weights and filters, which are saved alike.
pub trait Saved: Sized {
    fn save(&self) -> Result<Vec<u8>>;
    fn open(record: AlignedBytes) -> Result<Self>;
}

macro_rules! saved {
    ($type:ty) => {
        impl Saved for $type {
            fn save(&self) -> Result<Vec<u8>> {
                self.to_saved()
            }

            fn open(record: AlignedBytes) -> Result<Self> {
                let _ = Self::verify_saved(record.as_ref());
                Self::from_saved(record)
            }
        }
    };
}
saved!(PackedWeights);
#[cfg(feature = "convolution")]
saved!(millstone::Filters);

/// What a record of `packed` opens to. Whatever a packer made must open, with any payload.
pub fn reopened<T: Saved>(dice: &mut Dice, packed: &T) -> Result<T> {
    let mut record = packed.save()?;
    if dice.one_in(2) {
        record[HEADER_BYTES..].iter_mut().zip(noise(dice.byte().into())).for_each(|(byte, bits)| *byte = bits as u8);
    }
    let edits = dice.pick(&[0, 0, 0, 1, 2, 3]);
    if edits == 0 {
        return Ok(T::open(AlignedBytes::new(&record)?).expect("a packer made it"));
    }
    (0..edits).for_each(|_| edit(dice, &mut record[..HEADER_BYTES]));
    let lengths = record[SECTIONS].as_chunks().0.iter().map(|&word| u64::from_le_bytes(word).min(MOST_BYTES));
    let len = HEADER_BYTES + lengths.map(|len| len.next_multiple_of(64) as usize).sum::<usize>();
    let checksum = crc32fast::hash(&record[16..HEADER_BYTES]);
    record[12..16].copy_from_slice(&checksum.to_le_bytes());
    record.resize(dice.about(len).min(len + 1), 0xa5);
    T::open(AlignedBytes::new(&record)?)
}

/// Changes a byte, the name, a section's length or a field.
fn edit(dice: &mut Dice, header: &mut [u8]) {
    let at = match dice.below(8) {
        0 => return header[dice.below(HEADER_BYTES)] = dice.byte(),
        1 => {
            let format = dice.pick(Format::ALL).name();
            let name = dice.pick(&[format, format, "f32", "i8", "winograd", "transposed"]);
            header[64..96].fill(0);
            return header[64..][..name.len()].copy_from_slice(name.as_bytes());
        }
        2 => SECTIONS.start + 8 * dice.below(5),
        3..6 => 96 + 8 * dice.below(6),
        _ => 96 + 8 * dice.below(20),
    };
    let word = header[at..].first_chunk_mut().unwrap();
    let (old, size) = (u64::from_le_bytes(*word), dice.size() as u64);
    *word = dice.pick(&[size, size, old.wrapping_add(1), old.wrapping_sub(1), old << 1, old >> 1]).to_le_bytes();
}
