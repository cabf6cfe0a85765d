//! What packed weights cost, and who can use them.

use std::sync::{Arc, Mutex};

use millstone::backend::{Backend, ProductSpec, WholeProduct};
use millstone::inventory::{Kernel, Order};
use millstone::{
    Error, Float, Format, Fp8, MatMut, MatRef, NBits, PackedWeights, Packer, Product, Quantization, Result, Scales,
    Shape, Weight, ZeroPoints, bf16, f16,
};

use crate::support::{Spawner, engine, engines, hash};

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

/// Enough weights for three threads, with a last panel that is partly padding.
const FEATURES: usize = 403;
const DEPTH: usize = 512;
/// A depth that ends within a block.
const ODD_DEPTH: usize = 501;

/// A back end that computes nothing, and keeps the packed bytes that it is shown.
#[derive(Debug, Default)]
struct Reader(Mutex<Vec<u8>>);

impl Backend for Reader {
    fn name(&self) -> &'static str {
        "reader"
    }

    fn applies(&self, _: &ProductSpec) -> std::result::Result<&'static Kernel, &'static str> {
        static KERNEL: Kernel = Kernel::stand_in("reader", Format::F32);
        Ok(&KERNEL)
    }

    fn run(&self, product: &mut WholeProduct<'_>) -> Result<()> {
        *self.0.lock().unwrap() = product.packed_weights().unwrap().bytes.to_vec();
        Ok(())
    }
}

/// The packed bytes. For integers, a product follows that depends on the sums which are kept beside them.
fn contents(packed: &PackedWeights) -> (Vec<u8>, Vec<i32>) {
    let (reader, m, k) = (Arc::new(Reader::default()), packed.features(), packed.depth());
    let engine = engine().with_backend(reader.clone()).unwrap();
    macro_rules! show {
        ($float:ty) => {{
            let (x, mut y) = (vec![0.0 as $float; k], vec![0.0 as $float; m]);
            let (x, y) = (MatRef::row_major(&x, 1, k).unwrap(), MatMut::row_major(&mut y, 1, m).unwrap());
            Product::new().engine(&engine).linear(x, packed, y).unwrap()
        }};
    }
    if packed.layout().format == Format::F64 {
        show!(f64)
    } else {
        show!(f32)
    }
    let mut sums = vec![0; m];
    if packed.layout().format == Format::I8 {
        let product = Product::new().input_quantization(Quantization { zero_points: &[3], ..Quantization::NONE });
        let (x, y) = (vec![7u8; k], MatMut::row_major(&mut sums, 1, m).unwrap());
        product.linear(MatRef::row_major(&x, 1, k).unwrap(), packed, y).unwrap();
    }
    let bytes = reader.0.lock().unwrap().clone();
    assert!(!bytes.is_empty(), "the back end was not shown {packed:?}");
    (bytes, sums)
}

/// Formats that are not in the build pass.
fn assert_same_on_any_threads(pack: impl Fn(Packer<'_>) -> Result<PackedWeights>) {
    let alone = match pack(Packer::new()) {
        Err(Error::NotInBuild { .. }) => return,
        packed => packed.unwrap(),
    };
    let expected = contents(&alone);
    for threads in [2, 3, 64] {
        let spawner = Spawner::new(threads);
        let shared = pack(Packer::new().executor(&spawner)).unwrap();
        assert!(spawner.most_used() > 1, "{shared:?} was packed on one thread");
        assert!(contents(&shared) == expected, "{shared:?} differs on {threads} threads");
    }
}

fn noise<T>(len: usize, of: impl Fn(u8) -> T) -> Vec<T> {
    (0..len).map(|index| of(hash(1, index, 0) as u8)).collect()
}

/// By rows, by columns, and with gaps along both.
fn views<T: Weight>(values: &[T], m: usize, k: usize) -> [MatRef<'_, T>; 3] {
    let shapes = [Shape::row_major(m, k), Shape::col_major(m, k), Shape::strided(m, k, 2 * k as isize, 2)];
    shapes.map(|shape| MatRef::new(&values[..shape.span().unwrap()], shape).unwrap())
}

#[test]
fn views_pack_to_the_same_bytes_on_any_threads() {
    fn check<T: Weight>(m: usize, k: usize, of: impl Fn(u8) -> T) {
        for view in views(&noise(2 * m * k, of), m, k) {
            assert_same_on_any_threads(|packer| packer.pack(view));
        }
    }
    check(FEATURES, ODD_DEPTH, f32::from);
    check(FEATURES, ODD_DEPTH, f64::from);
    check(FEATURES, ODD_DEPTH, f16::from);
    check(FEATURES, ODD_DEPTH, bf16::from);
    check(FEATURES, ODD_DEPTH, |byte| byte as i8);
    // So few features are packed as rows.
    check(3, 70_001, f32::from);
}

#[test]
fn file_bytes_pack_to_the_same_bytes_on_any_threads() {
    let bytes = noise(FEATURES * DEPTH * size_of::<f64>() + 1, |byte| byte);
    for (&format, skipped) in itertools::iproduct!(Format::ALL, [0, 1]) {
        let Ok(row_bytes) = format.row_bytes(DEPTH) else { continue };
        let bytes = &bytes[skipped..][..FEATURES * row_bytes];
        assert_same_on_any_threads(|packer| packer.from_bytes(format, bytes, FEATURES, DEPTH));
    }
}

#[test]
fn scaled_weights_pack_to_the_same_bytes_on_any_threads() {
    let (features, depth) = (FEATURES, ODD_DEPTH);
    let (bytes, scales) =
        (noise(2 * features * DEPTH, |byte| byte), noise(features * DEPTH, |byte| f32::from(byte) + 1.0));
    let zero_points = noise(features, i32::from);
    for codes in views(&bytes, features, depth) {
        let quantization = Quantization { scales: &scales[..features], zero_points: &zero_points };
        assert_same_on_any_threads(|packer| packer.from_integers(codes, quantization));
        let scales = Scales::F32(&scales[..features.div_ceil(24) * depth.div_ceil(128)]);
        assert_same_on_any_threads(|packer| packer.from_fp8(Fp8 { codes, scales, tile_features: 24, tile_depth: 128 }));
    }
    for (bits, block_size) in itertools::iproduct!([2, 4, 8], [16, 64]) {
        let blocks = depth.div_ceil(block_size);
        let (quants, scales) =
            (&bytes[..features * blocks * block_size * bits / 8], Scales::F32(&scales[..features * blocks]));
        let packed = ZeroPoints::Packed(&bytes[..features * (blocks * bits).div_ceil(8)]);
        for zero_points in [ZeroPoints::Absent, packed, ZeroPoints::Floats(scales)] {
            let node = NBits { features, depth, bits, block_size, quants, scales, zero_points };
            assert_same_on_any_threads(|packer| packer.from_nbits(node));
        }
    }
}

#[test]
fn quantising_gives_the_same_bytes_on_any_threads_and_as_through_a_file() {
    let floats = noise(2 * FEATURES * DEPTH, |byte| f32::from(byte as i8) / 7.0);
    for (format, view) in
        itertools::iproduct!([Format::Q4_0, Format::Q8_0, Format::I8], views(&floats, FEATURES, DEPTH))
    {
        assert_same_on_any_threads(|packer| packer.quantize(format, view));
        if let (Ok(bytes), Ok(direct)) = (format.quantize(view), PackedWeights::quantize(format, view)) {
            assert!(
                contents(&direct) == contents(&PackedWeights::from_bytes(format, &bytes, FEATURES, DEPTH).unwrap())
            );
        }
    }
}

#[test]
fn threads_report_the_error_that_one_thread_does() {
    let mut floats = vec![1.0; FEATURES * DEPTH];
    (floats[200 * DEPTH], floats[400 * DEPTH]) = (f32::MAX, f32::NAN);
    let (view, spawner) = (MatRef::row_major(&floats, FEATURES, DEPTH).unwrap(), Spawner::new(3));
    for format in [Format::Q4_0, Format::I8] {
        let errors =
            [Packer::new(), Packer::new().executor(&spawner)].map(|own| own.quantize(format, view).unwrap_err());
        assert_eq!(errors[0], errors[1]);
    }
}

#[test]
fn small_matrices_are_packed_on_the_calling_thread() {
    let (floats, spawner) = (vec![1.0f32; 256 * 256], Spawner::new(8));
    Packer::new().executor(&spawner).pack(MatRef::row_major(&floats, 256, 256).unwrap()).unwrap();
    assert_eq!(spawner.most_used(), 1);
}
