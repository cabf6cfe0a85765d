//! Weights that are quantised from 16 bits, or packed from transposed bytes.

use millstone::{Error, Format, MatMut, MatRef, PackedWeights, Result, Weight, bf16, f16};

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
