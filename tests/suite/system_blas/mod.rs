//! A system CBLAS as a tier, on a small one that marks its results.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use itertools::iproduct;
use millstone::dispatch::{Choice, Query, Reason};
use millstone::inventory::{Layout, Order};
use millstone::{
    DataType, Engine, Error, Float, Format, MatMut, MatRef, PackedWeights, Plan, Product, Result, Scratch, Shape, Step,
    SystemBlas, TensorMut, TensorRef,
};

use crate::support::{hash, report_skipped};

/// What `marked.c` adds to each output.
const MARK: f64 = 0.5;

/// The path of `marked.c` built with this macro, if this machine can build it for the running program.
fn compile(definition: &str) -> Option<String> {
    let path = format!("{}/libmarked-{definition}.so", env!("CARGO_TARGET_TMPDIR"));
    let target = Command::new("cc").arg("-dumpmachine").output().ok()?.stdout;
    target.starts_with(std::env::consts::ARCH.as_bytes()).then_some(())?;
    let arguments = ["-shared", "-fPIC", "-D", definition, "-o", &path, "-xc", "-"];
    let mut compiler = Command::new("cc").args(arguments).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(include_bytes!("marked.c")).unwrap();
    assert!(compiler.wait().unwrap().success());
    Some(path)
}

fn load(library: &str, least_size: usize) -> Result<SystemBlas> {
    // SAFETY: it is `marked.c`, or nothing.
    unsafe { SystemBlas::load(library, least_size) }
}

fn marking_engine(least_size: usize) -> Option<Engine> {
    static LIBRARY: LazyLock<Option<String>> = LazyLock::new(|| {
        let library = compile("BOTH_TYPES");
        if library.is_none() {
            report_skipped("the system BLAS tier: there is no `cc` for this target");
        }
        library
    });
    let blas = load(LIBRARY.as_ref()?, least_size).unwrap();
    Some(Engine::native().unwrap().with_system_blas(blas).unwrap())
}

fn integers<T: Float>(seed: usize, len: usize) -> Vec<T> {
    (0..len).map(|index| T::from_f64((hash(seed, index, 0) % 7) as f64 - 3.0)).collect()
}

/// Whether the system BLAS computed a result, given the native one. Either way it must be right.
#[track_caller]
fn is_marked<T: Float>(found: &[T], native: &[T], outputs: usize) -> bool {
    let excess: Vec<f64> = found.iter().zip(native).map(|(&found, &native)| (found - native).as_()).collect();
    let marks = excess.iter().filter(|&&excess| excess == MARK).count();
    assert!(excess.iter().all(|excess| [0.0, MARK].contains(excess)) && [0, outputs].contains(&marks), "{excess:?}");
    marks > 0
}

/// Whether the system BLAS takes a product of these shapes: alike through `matmul` and a plan, as the plan says.
#[track_caller]
fn takes<T: Float>(engine: &Engine, shapes: [Shape; 3], alpha: f64, steps: &[Step<'_, T>]) -> bool {
    let [a, b, c] = [0, 1, 2].map(|index| integers::<T>(index, shapes[index].span().unwrap()));
    let product = || Product::new().alpha(T::from_f64(alpha)).beta(T::from_f64(3.0)).epilogue(steps);
    let multiply = |product: Product<'_, T>| {
        let (a, b, mut c) = (MatRef::new(&a, shapes[0]).unwrap(), MatRef::new(&b, shapes[1]).unwrap(), c.clone());
        product.matmul(a, b, MatMut::new(&mut c, shapes[2]).unwrap()).unwrap();
        c
    };
    let (found, outputs) = (multiply(product().engine(engine)), shapes[2].rows * shapes[2].cols);
    let taken = is_marked(&found, &multiply(product()), outputs);

    let (plan, mut planned) = (Plan::for_engine(engine, shapes[0], shapes[1], shapes[2]).unwrap(), c.clone());
    product().planned(&plan, &a, &b, &mut planned).unwrap();
    assert_eq!(planned, found);
    plan.run(&a, &b, &mut planned).unwrap();
    let is_named = plan.choice().tier == Some(SystemBlas::TIER);
    assert_eq!(is_marked(&planned, &multiply(Product::new()), outputs), is_named);
    taken
}

fn dense(rows: usize, depth: usize, cols: usize) -> [Shape; 3] {
    [Shape::row_major(rows, depth), Shape::row_major(depth, cols), Shape::row_major(rows, cols)]
}

#[test]
fn it_takes_every_order_and_leading_dimension() {
    let Some(engine) = marking_engine(0) else { return };
    let sizes = [(1, 1, 1), (1, 5, 7), (6, 5, 1), (4, 1, 3), (3, 4, 5), (40, 30, 2)];
    for ((rows, depth, cols), transposes, gap) in iproduct!(sizes, 0..8, [0, 3]) {
        let mut shapes = dense(rows, depth, cols);
        for (index, shape) in shapes.iter_mut().enumerate() {
            (shape.row_stride, shape.col_stride) = match transposes >> index & 1 {
                0 => (shape.cols as isize + gap, 1),
                _ => (1, shape.rows as isize + gap),
            };
        }
        assert!(takes::<f32>(&engine, shapes, 2.0, &[]) && takes::<f64>(&engine, shapes, 1.0, &[]), "{shapes:?}");
    }
}

#[test]
fn it_starts_at_its_least_size() {
    // On both sides of the size up to which small products skip dispatch.
    for (rows, depth, cols) in [(3, 4, 5), (63, 64, 64), (64, 64, 64)] {
        for (least_size, taken) in [(rows * depth * cols, true), (rows * depth * cols + 1, false)] {
            let Some(engine) = marking_engine(least_size) else { return };
            assert_eq!(takes::<f32>(&engine, dense(rows, depth, cols), 1.0, &[]), taken);
        }
    }
}

#[test]
fn all_else_stays_native() {
    let Some(engine) = marking_engine(0) else { return };
    assert!(!takes::<f32>(&engine, dense(3, 4, 5), 1.0, &[Step::Relu]));
    assert!(!takes::<f32>(&engine, dense(3, 4, 5), 0.0, &[]));
    for shapes in [dense(0, 4, 5), dense(3, 0, 5), dense(3, 4, 0)] {
        assert!(!takes::<f32>(&engine, shapes, 1.0, &[]));
    }
    // Scattered and reversed; and for inputs, broadcast and overlapping.
    for (index, strides) in iproduct!(0..3, [(16, 2), (-8, 1), (8, -1)]).chain(iproduct!(0..2, [(0, 1), (2, 1)])) {
        let mut shapes = dense(3, 4, 5);
        (shapes[index].row_stride, shapes[index].col_stride) = strides;
        assert!(!takes::<f64>(&engine, shapes, 1.0, &[]), "{shapes:?}");
    }
    // Weights of few features are packed as rows, which a BLAS could read.
    for features in [2, 20] {
        let (ones, mut y) = ([1.0f32; 80], vec![0.0f32; 3 * features]);
        let weights = PackedWeights::new(MatRef::row_major(&ones, features, 4).unwrap()).unwrap();
        let (x, output) = (MatRef::row_major(&ones, 3, 4).unwrap(), MatMut::row_major(&mut y, 3, features).unwrap());
        Product::new().engine(&engine).linear(x, &weights, output).unwrap();
        assert_eq!(y, vec![4.0; 3 * features]);
        assert_ne!(
            engine
                .dispatcher()
                .choose(&weights.query(3, millstone::DataType::F32, millstone::Precision::Exact))
                .unwrap()
                .tier,
            Some(SystemBlas::TIER)
        );
    }
}

#[test]
fn it_takes_each_item_of_a_batch() {
    let Some(engine) = marking_engine(0) else { return };
    let (a, b) = (integers::<f32>(0, 2 * 3 * 4), integers(1, 3 * 4 * 5));
    let [found, native] = [&engine, Engine::native().unwrap()].map(|engine| {
        let (a, b) = (TensorRef::new(&a, &[2, 1, 3, 4]).unwrap(), TensorRef::new(&b, &[3, 4, 5]).unwrap());
        let mut c = [f32::NAN; 2 * 3 * 3 * 5];
        Product::new().engine(engine).matmul_batch(a, b, TensorMut::new(&mut c, &[2, 3, 3, 5]).unwrap()).unwrap();
        c
    });
    assert!(is_marked(&found, &native, found.len()));
}

#[test]
fn a_profiler_is_told_of_it() {
    let Some(engine) = marking_engine(0) else { return };
    let (one, mut c, mut scratch) = (MatRef::row_major(&[1.0f64], 1, 1).unwrap(), [0.0], Scratch::new());
    let product = Product::new().engine(&engine).scratch(&mut scratch);
    product.matmul(one, one, MatMut::row_major(&mut c, 1, 1).unwrap()).unwrap();
    assert_eq!((c, scratch.last_kernel().map(|kernel| kernel.name)), ([1.0 + MARK], Some("cblas_dgemm")));
}

#[test]
fn dispatch_names_it_for_just_the_queries_that_it_takes() {
    let Some(engine) = marking_engine(1000) else { return };
    let stored = |format, order| Query::stored(Layout { format, order }).m(10).k(10).n(10);
    let (query, dispatcher) = (stored(Format::F32, Order::Columns), engine.dispatcher());
    for (query, kernel) in [(query, "cblas_sgemm"), (stored(Format::F64, Order::Rows), "cblas_dgemm")] {
        let explanation = dispatcher.explain(&query);
        assert_eq!(explanation.choice.map(|way| (way.kernel.name, way.tier)), Some((kernel, Some("system-blas"))));
        assert_eq!(explanation.losers[0].1, Reason::Overruled("system-blas"));
    }
    let others = [
        query.n(9),
        query.n(None),
        query.k(1 << 31),
        query.types(DataType::F32, DataType::F16),
        stored(Format::F32, Order::Scattered),
        Query::new(Format::F32).m(10).k(10).n(10),
    ];
    for query in others {
        assert_eq!(dispatcher.choose(&query), Engine::native().unwrap().dispatcher().choose(&query));
    }

    let kernel = Engine::native().unwrap().dispatcher().choose(&query).unwrap().kernel;
    let forced = engine.forcing(kernel.name).unwrap();
    assert_eq!(forced.dispatcher().choose(&query).unwrap().tier, Some(Choice::FORCED));
    assert!(!takes::<f32>(&forced, dense(10, 10, 10), 1.0, &[]) && takes::<f64>(&forced, dense(10, 10, 10), 1.0, &[]));
}

/// A BLAS may have threads that would go on running in its code.
#[test]
#[cfg(target_os = "linux")]
fn a_library_is_never_unloaded() {
    // No other test loads these copies.
    for (definition, is_whole) in [("KEPT", true), ("DOUBLE_ONLY", false)] {
        let Some(library) = compile(definition) else { return report_skipped("unloading: there is no `cc`") };
        assert_eq!(load(&library, 0).is_ok(), is_whole);
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains(&format!("libmarked-{definition}.so")));
    }
}

#[test]
fn a_missing_library_or_symbol_is_named() {
    for name in ["libmillstone-has-no-such.so", ""] {
        let error = load(name, 0).unwrap_err();
        assert!(matches!(&error, Error::LibraryNotLoaded { library, .. } if library == name), "{error}");
    }
    let Some(library) = compile("SINGLE_ONLY") else { return report_skipped("a missing symbol: there is no `cc`") };
    assert_eq!(load(&library, 0).unwrap_err(), Error::MissingSymbol { library, symbol: "cblas_dgemm" });
}
