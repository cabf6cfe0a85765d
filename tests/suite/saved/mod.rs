//! Saved weights and filters.

mod errors;
#[cfg(feature = "convolution")]
mod filters;
#[cfg(feature = "full")]
mod version_1;
mod weights;

use millstone::AlignedBytes;

use crate::support::hash;

const HEADER_BYTES: usize = 256;

fn aligned(record: &[u8]) -> AlignedBytes {
    AlignedBytes::new(record).unwrap()
}

/// The record with other payloads: random bytes, and the largest, the least and the NaNs of every type of field.
fn with_other_payloads(record: &[u8]) -> impl Iterator<Item = AlignedBytes> {
    let words = [None, Some(u32::MAX), Some(0x8080_8080), Some(0x7f7f_7f7f), Some(0x7f80_0000), Some(0x8000_0000)];
    words.into_iter().map(|word| {
        let byte = |at: usize| word.map_or(hash(1, at, 0) as u8, |word| word.to_le_bytes()[at % 4]);
        aligned(&Vec::from_iter((0..record.len()).map(|at| if at < HEADER_BYTES { record[at] } else { byte(at) })))
    })
}

/// Results that compare equal if they are all the same numbers, or NaN in the same places.
fn canonical(results: impl IntoIterator<Item = f64>) -> Vec<u64> {
    results.into_iter().map(|value| if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() }).collect()
}
