//! Weights that are quantised from 16 bits, packed from transposed bytes or into lent memory, and read back.

use millstone::{Error, Format, Fp8, MatMut, MatRef, PackedWeights, Packer, Result, Scales, Weight, bf16, f16};

use crate::support::hash;

fn all_rows(packed: &PackedWeights) -> Result<Vec<f32>> {
    let (m, k) = (packed.features(), packed.depth());
    let mut rows = vec![f32::NAN; m * k];
    packed.read_rows(&Vec::from_iter(0..m), MatMut::row_major(&mut rows, m, k)?).map(|()| rows)
}

/// Whole numbers that every format holds.
fn values(len: usize) -> Vec<f32> {
    (0..len).map(|index| f32::from(hash(1, index, 0) as i8)).collect()
}

fn quantises_as_f32_does<T: Weight>(narrow: fn(f32) -> T) -> Result<()> {
    let (m, k) = (19, 1056);
    let singles = values(m * k);
    let halves: Vec<_> = singles.iter().copied().map(narrow).collect();
    for (singles, halves) in [
        (MatRef::row_major(&singles, m, k)?, MatRef::row_major(&halves, m, k)?),
        (MatRef::col_major(&singles, m, k)?, MatRef::col_major(&halves, m, k)?),
    ] {
        assert_eq!(Format::Q4_0.quantize_from(halves)?, Format::Q4_0.quantize(singles)?);
        for format in [Format::Q4_0, Format::Q8_0, Format::I8] {
            let expected = all_rows(&PackedWeights::quantize(format, singles)?)?;
            assert!(all_rows(&PackedWeights::quantize_from(format, halves)?)? == expected, "{format}");
        }
    }
    let infinite = PackedWeights::quantize_from(Format::Q8_0, MatRef::row_major(&[narrow(f32::INFINITY); 32], 1, 32)?);
    assert!(infinite.unwrap_err().to_string().contains("infinite or NaN"));
    Ok(())
}

#[test]
fn halves_quantise_as_their_values_in_f32_do() -> Result<()> {
    quantises_as_f32_does(f16::from_f32)?;
    quantises_as_f32_does(bf16::from_f32)?;
    let bytes = PackedWeights::quantize_from(Format::Q8_0, MatRef::row_major(&[0i8; 32], 1, 32)?);
    assert!(bytes.unwrap_err().to_string().contains("f32, f16 or bf16"));
    Ok(())
}

#[test]
fn transposed_bytes_at_any_alignment() -> Result<()> {
    for format in [Format::F32, Format::F16, Format::Bf16, Format::I8] {
        let encode = |value: f32| match format {
            Format::F32 => value.to_le_bytes().to_vec(),
            Format::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Format::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => vec![value as i8 as u8],
        };
        for (m, k, skipped) in [(37, 45, 0), (37, 45, 1), (1, 70, 0), (20, 1, 3), (3, 0, 0)] {
            let rows = values(m * k);
            let mut file = vec![0; skipped];
            file.extend((0..m * k).flat_map(|index| encode(rows[index % m * k + index / m])));
            assert_eq!(all_rows(&PackedWeights::from_transposed_bytes(format, &file[skipped..], m, k)?)?, rows);
        }
    }
    let short = PackedWeights::from_transposed_bytes(Format::F32, &[0; 20], 2, 3);
    assert!(matches!(short, Err(Error::SizeMismatch { expected: 24, found: 20, .. })));
    let blocks = PackedWeights::from_transposed_bytes(Format::Q8_0, &[0; 34 * 32], 32, 32);
    assert!(blocks.unwrap_err().to_string().contains("only floats and i8"));
    Ok(())
}

fn formats_of_bytes() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| format.row_bytes(256).is_ok())
}

/// Random bytes, less those that do not come back as they were.
fn random_rows(format: Format, m: usize, k: usize) -> Result<Vec<u8>> {
    let byte = |index: usize| match (format, hash(2, index, 0) as u8) {
        (Format::F32 | Format::F16 | Format::Bf16, byte) if index % 2 == 1 => byte & 0xbf,
        (Format::Fp8, 0xff) => 0x7f,
        (Format::Nvfp4, byte) if index % 36 < 4 => byte % 0x7f,
        (_, byte) => byte,
    };
    Ok((0..m * format.row_bytes(k)?).map(byte).collect())
}

#[test]
fn packed_weights_give_their_source_bytes_back() -> Result<()> {
    for format in formats_of_bytes().filter(|format| !matches!(format, Format::F64 | Format::I8)) {
        for (m, k, features) in [(37, 768, 14..37), (3, 256, 0..3), (20, 33, 1..19)] {
            let Ok(row_bytes) = format.row_bytes(k) else { continue };
            let (source, mut read) = (random_rows(format, m, k)?, vec![0xaa; features.len() * row_bytes]);
            PackedWeights::from_bytes(format, &source, m, k)?.read_bytes(features.clone(), &mut read)?;
            assert!(read == source[features.start * row_bytes..features.end * row_bytes], "{format}, {m} x {k}");
        }
    }
    Ok(())
}

#[test]
fn source_bytes_that_cannot_be_read() -> Result<()> {
    let blocks = PackedWeights::from_bytes(Format::Q8_0, &[0; 68], 2, 32)?;
    assert_eq!(blocks.read_bytes(1..3, &mut [0; 68]), Err(Error::IndexOutOfRange { index: 2, len: 2 }));
    assert!(matches!(blocks.read_bytes(0..2, &mut [0; 34]), Err(Error::SizeMismatch { expected: 68, .. })));
    let (codes, scales) = (MatRef::row_major(&[0x39], 1, 1)?, Scales::F32(&[0.3]));
    let scaled = PackedWeights::from_fp8(Fp8 { codes, scales, tile_features: 1, tile_depth: 1 })?;
    assert!(scaled.read_bytes(0..1, &mut [0]).unwrap_err().to_string().contains("with scales"));
    Ok(())
}

/// Bytes that start so far after a cache line does.
struct Memory(Vec<u8>, std::ops::Range<usize>);

impl Memory {
    fn new(len: usize, skipped: usize) -> Self {
        let bytes = vec![0xaa; len + 128];
        let start = bytes.as_ptr().align_offset(64) + skipped;
        Self(bytes, start..start + len)
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0[self.1.clone()]
    }
}

#[test]
fn weights_pack_into_just_the_memory_that_they_ask_for() -> Result<()> {
    for (format, (m, k)) in formats_of_bytes().flat_map(|format| [(format, (37, 512)), (format, (2, 256))]) {
        let (source, len) = (random_rows(format, m, k)?, Packer::new().packed_len(format, m, k)?);
        let pack = |memory| Packer::new().from_bytes_into(format, &source, m, k, memory);
        let own = PackedWeights::from_bytes(format, &source, m, k)?;
        assert!(pack(Memory::new(len, 0))?.to_saved()? == own.to_saved()?, "{format}");
        assert_eq!(pack(Memory::new(len - 1, 0)).unwrap_err(), Error::SliceTooShort { needed: len, len: len - 1 });
        assert!(pack(Memory::new(len, 32)).unwrap_err().to_string().contains("64-byte boundary"));
    }
    Ok(())
}
