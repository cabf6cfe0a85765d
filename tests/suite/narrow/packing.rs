//! Into packed weights and back out, and what they cost.

use millstone::selftest::Sample;
use millstone::{Format, Fp8, MatMut, MatRef, NBits, PackedWeights, Scales, Weight, ZeroPoints, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::products::size;
use crate::support::case::{fraction, small};
use crate::support::layer::{narrow_formats, weights};
use crate::support::matrix::{Lay, Matrix, Number, Place, Value, places};
use crate::support::{cases, sample};

fn all_rows(packed: &PackedWeights) -> Vec<f32> {
    let (m, k) = (packed.features(), packed.depth());
    let mut rows = vec![f32::NAN; m * k];
    packed.read_rows(&Vec::from_iter(0..m), MatMut::row_major(&mut rows, m, k).unwrap()).unwrap();
    rows
}

fn assert_round_trip<T: Number + Weight>(m: usize, k: usize, lay: Lay, place: Place) {
    let value: Value = &|feature, depth| small(1, feature, depth) + 4.0;
    let packed = PackedWeights::new(Matrix::<T>::new(m, k, lay, place, value).view()).unwrap();
    let expected: Vec<_> = places(m, k).map(|(feature, depth)| lay.read(value, feature, depth) as f32).collect();
    assert_eq!(all_rows(&packed), expected, "{packed:?}");
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn any_rows_read_back_dequantised(
        format in select(narrow_formats().collect::<Vec<_>>()),
        (m, k, seed) in (1..40usize, prop_oneof![size(300), 1000..2200usize], 0..420usize),
        picks in prop::collection::vec(0..1000usize, 0..6),
        lay in Lay::any_output(),
    ) {
        let (sample, packed) = weights(format, m, k, seed);
        let (k, picks) = (packed.depth(), picks.iter().map(|pick| pick % m).collect::<Vec<_>>());
        let mut rows = Matrix::<f32>::new(picks.len(), k, lay, Place::BeforeGuard, &|_, _| f64::NAN);
        packed.read_rows(&picks, rows.view_mut()).unwrap();
        let expected = picks.iter().flat_map(|feature| &sample.dequantized()[feature * k..][..k]);
        prop_assert_eq!(rows.into_elements(), Some(expected.map(|&weight| weight.into()).collect()));
    }

    #[test]
    fn views_of_any_strides_are_packed_as_they_read(
        (m, k) in (size(35), prop_oneof![4 => size(70), 1 => 1020..1060usize]),
        lay in Lay::any_input(),
        place in select(&[Place::Offset, Place::AfterGuard, Place::BeforeGuard]),
    ) {
        assert_round_trip::<f32>(m, k, lay, place);
        assert_round_trip::<f16>(m, k, lay, place);
        assert_round_trip::<bf16>(m, k, lay, place);
        assert_round_trip::<i8>(m, k, lay, place);
        assert_round_trip::<u8>(m, k, lay, place);
    }

    #[test]
    fn quantised_weights_are_within_half_a_step(
        (m, blocks, seed) in (size(20), size(5), 0..100usize),
        magnitude in select(&[1.0, 0.01, 3e4, 0.0]),
        lay in Lay::any_input(),
    ) {
        let (k, value) = (32 * blocks, |feature, depth| magnitude * fraction(seed, feature, depth));
        let source = Matrix::<f32>::new(m, k, lay, Place::BeforeGuard, &value);
        let original: Vec<_> = places(m, k).map(|(feature, depth)| lay.read(&value, feature, depth) as f32).collect();
        // Q4_0 has no code for the far end of its range, so a weight there is off by a whole step.
        for (format, group, share) in [(Format::Q4_0, 32, 1.0 / 8.0), (Format::Q8_0, 32, 0.5 / 127.0), (Format::I8, k, 0.5 / 127.0)] {
            let read = all_rows(&PackedWeights::quantize(format, source.view()).unwrap());
            for (original, read) in original.chunks(group.max(1)).zip(read.chunks(group.max(1))) {
                let largest = original.iter().fold(0.0f32, |largest, weight| largest.max(weight.abs()));
                // The rest is the rounding of an f16 scale, which may be subnormal.
                let bound = largest * (share + 1.0 / 2048.0) + 4e-6;
                prop_assert!(original.iter().zip(read).all(|(a, b)| (a - b).abs() <= bound), "{format}: {original:?} {read:?}");
            }
        }
    }
}

#[test]
fn q4_0_gives_its_largest_weight_the_code_for_minus_eight() {
    let row: Vec<_> = (0..32).map(|depth| 0.5 * (8 - depth % 16) as f32).collect();
    let block = Format::Q4_0.quantize(MatRef::row_major(&row, 1, 32).unwrap()).unwrap();
    assert_eq!(
        block,
        [&f16::from_f32(-0.5).to_le_bytes()[..], &Vec::from_iter((0..16).map(|code| code * 0x11))].concat()
    );
}

#[test]
fn bytes_need_no_alignment() {
    let values: Vec<_> = (0..6 * 7).map(|index| index as f32).collect();
    let wide: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let narrow: Vec<_> = values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
    for ((format, bytes), offset) in [(Format::F32, &wide), (Format::F16, &narrow)]
        .into_iter()
        .flat_map(|source| (0..4).map(move |offset| (source, offset)))
    {
        let shifted = [&[0; 3][..offset], bytes].concat();
        assert_eq!(all_rows(&PackedWeights::from_bytes(format, &shifted[offset..], 6, 7).unwrap()), values);
    }
}

const M: usize = 16;
const K: usize = 4096;

#[track_caller]
fn assert_compact(packed: &PackedWeights, source_bytes: usize, allowance: usize) {
    let most = source_bytes + source_bytes / 20 + allowance;
    assert!(packed.bytes() <= most, "{packed:?} takes {} bytes for {source_bytes}", packed.bytes());
}

#[test]
fn packing_adds_at_most_a_twentieth_but_for_the_smallest_formats() {
    for format in sample(narrow_formats().filter(|format| format.row_bytes(K).is_ok())) {
        let sample = Sample::new(format, M, K, 1).unwrap();
        // The bytes that each 256 weights gain: by trits in place of indices, or by an eighth sign.
        let gain = match format {
            Format::Iq1S | Format::Iq1M => 8,
            Format::Iq2Xxs | Format::Iq2Xs => 4,
            _ => 0,
        };
        assert_compact(&sample.packed(M).unwrap(), sample.source_bytes(), gain * M * K / 256);
    }
    let codes = MatRef::row_major(&[0; M * K], M, K).unwrap();
    for (tile_features, tile_depth) in [(128, 128), (1, 32), (1, K), (M, K)] {
        let scales = vec![1.0; M.div_ceil(tile_features) * K / tile_depth];
        let packed = PackedWeights::from_fp8(Fp8 { codes, scales: Scales::F32(&scales), tile_features, tile_depth });
        assert_compact(&packed.unwrap(), M * K + size_of_val(&scales[..]), 0);
    }
}

/// Two things cost more in short blocks: `bf16` fields are widened, and a 2-bit zero point takes a whole byte.
#[test]
fn packing_nbits_adds_at_most_a_twentieth_but_for_widened_fields() {
    for (bits, block_size) in sample([2, 4, 8].into_iter().flat_map(|bits| [16, 32, 128, K].map(|size| (bits, size)))) {
        let (blocks, quants) = (M * K / block_size, &vec![0; M * K * bits / 8]);
        let (singles, halves, brains) = (vec![1.0; blocks], vec![f16::ONE; blocks], vec![bf16::ONE; blocks]);
        let packed_zeros = vec![0; M * (K / block_size * bits).div_ceil(8)];
        // Each with its bytes in the source, and those that it may gain.
        let floats = [(Scales::F32(&singles), 4, 0), (Scales::F16(&halves), 2, 0), (Scales::Bf16(&brains), 2, 2)];
        for (scales, size, gain) in floats {
            for (zero_points, bytes, gain) in [
                (ZeroPoints::Absent, 0, gain),
                (ZeroPoints::Packed(&packed_zeros), packed_zeros.len(), gain + usize::from(bits == 2)),
                (ZeroPoints::Floats(scales), size * blocks, 2 * gain),
            ] {
                let weights = NBits { features: M, depth: K, bits, block_size, quants, scales, zero_points };
                let source_bytes = quants.len() + size * blocks + bytes;
                assert_compact(&PackedWeights::from_nbits(weights).unwrap(), source_bytes, gain * blocks);
            }
        }
    }
}
