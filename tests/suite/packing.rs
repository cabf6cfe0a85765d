//! What packed weights cost, and who can use them.

use millstone::inventory::Order;
use millstone::{Float, MatMut, MatRef, PackedWeights, Product};

use crate::support::engines;

fn assert_compact<T: Float>(m: usize, k: usize) {
    const CACHE_LINE: usize = 64;
    let source = vec![T::one(); m * k];
    for engine in engines() {
        let packed = PackedWeights::for_engine(engine, MatRef::row_major(&source, m, k).unwrap()).unwrap();
        assert_eq!((packed.features(), packed.depth()), (m, k));
        let width = if let Order::Panels(width) = packed.layout().order { width.into() } else { 1 };
        assert!(width * size_of::<T>() <= CACHE_LINE, "{packed:?} pads more than a cache line for each depth");
        let most = (m.next_multiple_of(width) * k * size_of::<T>()).next_multiple_of(CACHE_LINE);
        assert!((size_of_val(&source[..])..=most).contains(&packed.bytes()), "{packed:?} takes {}", packed.bytes());
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn packed_weights_are_the_source_plus_edge_padding() {
    for (m, k) in [(0, 9), (9, 0), (1, 1000), (4, 33), (5, 33), (64, 64), (65, 1025)] {
        assert_compact::<f32>(m, k);
        assert_compact::<f64>(m, k);
    }
}

#[test]
fn one_packing_serves_every_n_engine_and_thread_at_once() {
    const M: usize = 21;
    let weights: Vec<_> = (0..M).flat_map(|feature| [feature as f32, 1.0]).collect();
    let packed = PackedWeights::for_engine(&engines()[0], MatRef::row_major(&weights, M, 2).unwrap()).unwrap();
    drop(weights);
    std::thread::scope(|scope| {
        for (engine, n) in engines().iter().flat_map(|engine| [1, 2, 5, 40].map(|n| (engine, n))) {
            let packed = &packed;
            scope.spawn(move || {
                let x: Vec<_> = (0..n).flat_map(|token| [1.0, (token * M) as f32]).collect();
                let mut y = vec![f32::NAN; n * M];
                let (x, output) = (MatRef::row_major(&x, n, 2).unwrap(), MatMut::row_major(&mut y, n, M).unwrap());
                Product::<f32>::new().engine(engine).linear(x, packed, output).unwrap();
                assert_eq!(y, (0..n * M).map(|index| index as f32).collect::<Vec<_>>());
            });
        }
    });
}
