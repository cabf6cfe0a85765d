//! Weights that are borrowed from their records.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use itertools::iproduct;
use millstone::selftest::Sample;
use millstone::{AlignedBytes, DataType, Format, MatMut, MatRef, PackedWeights, Precision};

use super::{HEADER_BYTES, aligned, canonical, with_other_payloads};
use crate::support::case::Values;
use crate::support::layer::{Layer, narrow_formats, weights};
use crate::support::{engine, engines, hash, sample};

pub fn floats(m: usize, k: usize) -> PackedWeights {
    let values = Vec::from_iter((0..m * k).map(|index| hash(2, index, 0) as i8 as f32 / 7.0));
    PackedWeights::new(MatRef::row_major(&values, m, k).unwrap()).unwrap()
}

/// Each kind of product that these weights have.
fn layers(weights: &PackedWeights, n: usize) -> Vec<Layer> {
    let mut layers = Vec::from_iter(Precision::ALL.iter().map(|&precision| Layer::new(weights, n, precision)));
    if weights.layout().format == Format::I8 {
        let bytes = Layer { zero_points: vec![3], output: (0.7, 9), ..layers[0].clone() };
        layers.extend([DataType::I32, DataType::F32, DataType::I8].map(|y| bytes.clone().types(DataType::U8, y)));
    }
    layers
}

fn results(weights: &PackedWeights) -> Vec<u64> {
    canonical(layers(weights, 3).iter().flat_map(|layer| layer.run(engine(), weights, Values::INEXACT)))
}

#[test]
fn borrowed_and_copied_weights_give_the_bits_and_the_record_of_packed_ones() {
    let sizes = [(19, 1100), (3, 300), (0, 256), (17, 0)];
    let narrow = sample(iproduct!(narrow_formats(), sizes, 0..Sample::VARIANTS));
    let narrow = narrow.map(|(format, (m, k), seed)| weights(format, m, k, seed).1);
    for packed in narrow.chain(sizes.map(|(m, k)| floats(m, k))) {
        let record = packed.to_saved().unwrap();
        assert!(record.len() == packed.saved_len() && record.len().is_multiple_of(64), "{packed:?}");
        PackedWeights::verify_saved(&record).unwrap();
        let borrowed =
            PackedWeights::from_saved(aligned(&record)).unwrap_or_else(|error| panic!("{packed:?}: {error}"));
        let copy = borrowed.to_huge_pages().unwrap();
        assert_eq!([&packed, &borrowed, &copy].map(PackedWeights::is_borrowed), [false, true, false]);
        for other in [borrowed, copy] {
            assert!(results(&other) == results(&packed) && other.to_saved().unwrap() == record, "{packed:?}");
            assert_eq!(other.bytes(), packed.bytes(), "{packed:?}");
        }
    }
}

#[test]
fn every_engine_saves_the_same_record() {
    let values = Vec::from_iter((0..21 * 45).map(|index| index as f32));
    for (engine, m) in iproduct!(engines(), [21, 2]) {
        let view = MatRef::row_major(&values[..m * 45], m, 45).unwrap();
        let [own, native] = [PackedWeights::for_engine(engine, view), PackedWeights::new(view)];
        assert!(own.unwrap().to_saved() == native.unwrap().to_saved(), "{}", engine.host().cpu().isa);
    }
}

#[test]
fn no_payload_upsets_a_kernel() {
    for (format, (m, n)) in sample(iproduct!(narrow_formats(), [(19, 1), (19, 5), (2, 2)])) {
        let record = weights(format, m, 250, n).1.to_saved().unwrap();
        for payload in with_other_payloads(&record) {
            let borrowed = PackedWeights::from_saved(payload).unwrap();
            let copy = borrowed.to_huge_pages().unwrap();
            for layer in layers(&borrowed, n) {
                for (kernel, engine) in layer.on_every_kernel(&borrowed) {
                    // A run checks the output's gaps. The copy has other neighbours, which must not show.
                    let [found, again] =
                        [&borrowed, &copy].map(|all| canonical(layer.run(&engine, all, Values::EXACT)));
                    assert!(found == again, "{} on {borrowed:?}", kernel.name);
                }
            }
            let mut row = vec![0.0f32; borrowed.depth()];
            borrowed.read_rows(&[m - 1], MatMut::row_major(&mut row, 1, borrowed.depth()).unwrap()).unwrap();
        }
    }
}

/// Lends its bytes once, and none after that.
struct Fickle(AlignedBytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Fickle {
    fn as_ref(&self) -> &[u8] {
        if self.1.fetch_add(1, Relaxed) == 0 { self.0.as_ref() } else { &[] }
    }
}

#[test]
fn the_owner_is_asked_once_and_lives_as_long_as_the_weights() {
    let (packed, calls) = (floats(20, 9), Arc::new(AtomicUsize::new(0)));
    let borrowed = PackedWeights::from_saved(Fickle(aligned(&packed.to_saved().unwrap()), calls.clone())).unwrap();
    let copy = borrowed.to_huge_pages().unwrap();
    assert_eq!(results(&borrowed), results(&packed));
    assert_eq!((calls.load(Relaxed), Arc::strong_count(&calls)), (1, 2));
    drop(borrowed);
    assert_eq!((Arc::strong_count(&calls), results(&copy)), (1, results(&packed)));
}

#[test]
fn an_owner_may_hold_its_bytes_inline() {
    #[repr(align(64))]
    struct Inline([u8; HEADER_BYTES + 16 * 4 * 4]);
    impl AsRef<[u8]> for Inline {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let packed = floats(16, 4);
    let borrowed = PackedWeights::from_saved(Inline(packed.to_saved().unwrap().try_into().unwrap())).unwrap();
    assert_eq!(results(&Box::new(borrowed)), results(&packed));
}

#[test]
fn neither_opening_nor_saving_copies_any_part() {
    for format in narrow_formats() {
        // So few features have a copy in rows, and this seed gives integers all their terms.
        let owner = aligned(&weights(format, 2, 256, 1).1.to_saved().unwrap());
        let (start, mut offset) = (owner.as_ref().as_ptr(), 0);
        let borrowed = PackedWeights::from_saved(owner).unwrap();
        let lies_in_place = |piece: &[u8]| {
            let (is_header_or_padding, place) = (offset == 0 || offset % 64 != 0, start.wrapping_add(offset));
            offset += piece.len();
            if is_header_or_padding || piece.as_ptr() == place { Ok(()) } else { Err(offset) }
        };
        assert_eq!(borrowed.save(lies_in_place), Ok(()), "{format}");
    }
}

#[test]
fn saving_stops_at_the_first_failure() {
    let mut calls = 0;
    let failure = floats(3, 5).save(|_| {
        calls += 1;
        if calls == 2 { Err("the disk is full") } else { Ok(()) }
    });
    assert_eq!((failure, calls), (Err("the disk is full"), 2));
}

#[test]
fn weights_keep_their_auto_traits() {
    fn has_them<T: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    has_them::<PackedWeights>();
    #[cfg(feature = "convolution")]
    has_them::<millstone::Filters>();
}
