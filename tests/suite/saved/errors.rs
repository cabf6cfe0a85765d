//! Records that are refused, and the reasons given.

use millstone::{AlignedBytes, Error, PackedWeights, RecordError};

use super::weights::floats;
use super::{HEADER_BYTES, aligned};

// The offsets of `docs/saved-weights.md`.
const KIND: usize = 20;
const REACH: usize = 22;
const SECTIONS: usize = 24;
const NAME: usize = 64;

const fn field(index: usize) -> usize {
    96 + 8 * index
}

/// The record with these bytes at an offset, and a right checksum for its header.
fn forged(record: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut record = record.to_vec();
    record[at..][..bytes.len()].copy_from_slice(bytes);
    let checksum = crc32fast::hash(&record[16..HEADER_BYTES]);
    record[12..16].copy_from_slice(&checksum.to_le_bytes());
    record
}

#[track_caller]
fn refusal(record: &[u8]) -> RecordError {
    match PackedWeights::from_saved(aligned(record)) {
        Err(Error::Record(error)) => error,
        other => panic!("{other:?}"),
    }
}

/// Each is an offset, a wrong number for it, and a word of the reason.
#[track_caller]
fn assert_damaged(record: &[u8], open: fn(AlignedBytes) -> Option<Error>, edits: &[(usize, u64, &str)]) {
    for &(at, value, word) in edits {
        let bytes = &value.to_le_bytes()[..if at < SECTIONS { 2 } else { 8 }];
        match open(aligned(&forged(record, at, bytes))) {
            Some(Error::Record(RecordError::DamagedHeader(why))) if why.contains(word) => {}
            other => panic!("{value} at {at} gives {other:?}"),
        }
    }
}

fn as_weights(record: AlignedBytes) -> Option<Error> {
    PackedWeights::from_saved(record).err()
}

#[test]
fn a_record_of_another_length_is_refused() {
    let record = floats(20, 9).to_saved().unwrap();
    let needed = record.len() as u64;
    for len in 0..record.len() {
        let needed = if len < HEADER_BYTES { HEADER_BYTES as u64 } else { needed };
        assert_eq!(refusal(&record[..len]), RecordError::CutOff { needed, len });
    }
    assert_eq!(refusal(&record.repeat(2)), RecordError::TrailingBytes { needed, len: 2 * record.len() });
    let endless = forged(&record, SECTIONS, &[0xff; 16]);
    assert_eq!(refusal(&endless), RecordError::CutOff { needed: u64::MAX, len: record.len() });
}

#[test]
fn a_misaligned_record_is_verified_but_not_borrowed() {
    struct Tail(AlignedBytes, usize);
    impl AsRef<[u8]> for Tail {
        fn as_ref(&self) -> &[u8] {
            &self.0.as_ref()[self.1..]
        }
    }
    for offset in [1, 8, 32] {
        let owner = Tail(aligned(&[vec![0; offset], floats(20, 9).to_saved().unwrap()].concat()), offset);
        assert_eq!(PackedWeights::verify_saved(owner.as_ref()), Ok(()));
        assert_eq!(PackedWeights::from_saved(owner).err(), Some(RecordError::Misaligned { offset }.into()));
    }
}

#[test]
fn every_flipped_bit_is_found_and_named() {
    let record = floats(3, 5).to_saved().unwrap();
    for (at, bit) in itertools::iproduct!(0..record.len(), 0..8) {
        let mut damaged = record.clone();
        damaged[at] ^= 1 << bit;
        let expected = match at {
            ..8 => RecordError::NotARecord,
            8 if bit == 0 => RecordError::DamagedHeader("its version is 0"),
            8..12 => RecordError::Newer { version: 1 | 1 << (8 * (at - 8) + bit) },
            12..HEADER_BYTES => RecordError::DamagedHeader("its checksum is wrong"),
            _ => RecordError::DamagedPayload,
        };
        let expected = Some(Error::Record(expected));
        assert_eq!(PackedWeights::verify_saved(&damaged).err(), expected);
        assert_eq!(as_weights(aligned(&damaged)), expected.filter(|_| at < HEADER_BYTES));
    }
}

#[test]
fn other_kinds_and_formats_are_named() {
    let record = floats(20, 9).to_saved().unwrap();
    let message = |at, bytes| as_weights(aligned(&forged(&record, at, bytes))).unwrap().to_string();
    assert_eq!(message(KIND, &[2]), "the saved record holds filters, not weights");
    assert_eq!(message(NAME, b"q9_z"), "the saved record has the format `q9_z`, and needs a newer millstone");
    // Records have only a format's own name, and none of its aliases.
    assert_eq!(refusal(&forged(&record, NAME, b"fp32")), RecordError::UnknownFormat { name: "fp32".into() });

    let halves = as_weights(aligned(&forged(&forged(&record, NAME, b"f16"), field(1), &[18])));
    assert_eq!(halves, (!cfg!(feature = "f16")).then_some(Error::NotInBuild { feature: "f16" }));
}

#[test]
fn a_right_checksum_does_not_make_a_header_trusted() {
    let edits = [
        (KIND, 3, "neither"),
        (REACH, 128, "field"),
        (field(0), 33, "lengths"),
        (field(0), 16, "lengths"),
        (field(0), u32::MAX.into(), "lengths"),
        (field(0), 1, "order"),
        (field(1), 10, "lengths"),
        (field(2), 0, "order"),
        (field(2), 0x1_0010, "order"),
        (field(3), 0, "block"),
        (field(4), 4, "block"),
        (field(19), 1, "field"),
        (NAME + 8, 1, "field"),
    ];
    assert_damaged(&floats(20, 9).to_saved().unwrap(), as_weights, &edits);
}

#[test]
#[cfg(feature = "full")]
fn blocks_and_terms_are_those_that_a_packer_makes() {
    use millstone::Format;

    let check = |format, seed, edits: &[_]| {
        let record = crate::support::layer::weights(format, 20, 256, seed).1.to_saved().unwrap();
        assert_damaged(&record, as_weights, edits);
    };
    check(Format::Q4_0, 0, &[(field(1), 255, "block"), (field(2), 8, "order"), (field(3), 64, "block")]);
    check(Format::Q4_K, 0, &[(field(1), 224, "block"), (field(4), 4, "block"), (field(5), 0, "block")]);
    check(Format::NBits4, 0, &[0, 16, 48, 2048].map(|length| (field(3), length, "block")));
    check(Format::NBits4, 0, &[(field(4), 1, "block"), (field(4), 260, "block"), (field(5), 1, "block")]);
    check(Format::NBits4Z, 0, &[(field(5), 0, "block"), (field(5), 3, "block")]);
    check(Format::NBits8B16, 0, &[(field(3), 32, "block")]);
    check(Format::Fp8, 0, &[(field(3), 256, "block"), (field(5), 2, "block")]);
    check(Format::I8, 1, &[0, 1, 127, 256].map(|reach| (REACH, reach, "zero point")));
    // These lengths are padded to the same as the right ones.
    check(Format::I8, 1, &[1, 2, 3].map(|section| (SECTIONS + 8 * section, 76, "lengths")));
    check(Format::I8, 1, &[(SECTIONS + 8, 81, "lengths"), (field(0), 21, "lengths"), (field(3), 32, "block")]);
}

#[test]
#[cfg(feature = "full")]
fn banks_are_those_that_the_spec_of_their_filters_needs() {
    let examples = super::filters::examples();
    let check = |name: &str, edits: &[_]| {
        let record = examples.iter().find(|example| example.name == name).unwrap().filters.to_saved().unwrap();
        assert_eq!(refusal(&record), RecordError::WrongKind { expected: "weights", found: "filters" });
        assert_damaged(&record, |record| millstone::Filters::from_saved(record).err(), edits);
    };
    check("f32-nchw", &[1, 2, 3, 4, 5, 6, 9].map(|index| (field(index), 0, "no filters")));
    check("f32-nchw", &[(field(1), 2, "no filters"), (field(2), 33, "lengths"), (field(5), 2, "lengths")]);
    check("f32-nchw", &[0, 14, 16, 17, 18, 19].map(|index| (field(index), 3, "field")));
    check("f32-line-nchw", &[(field(4), 2, "field"), (field(6), 2, "field")]);
    check("winograd-nhwc", &[(field(6), 2, "lengths")]);
    check("transposed-phases-nchw", &[(field(4), 1 << 15, "lengths")]);
    check("i8-in-words-nhwc", &[(field(18), 1, "lengths"), (SECTIONS + 32, 4, "lengths"), (REACH, 1, "zero point")]);
    check("i8-zero-points-nhwc", &[(field(18), 0, "lengths"), (SECTIONS + 16, 4, "lengths")]);
}
