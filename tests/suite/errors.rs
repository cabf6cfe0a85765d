//! Each refusal names its cause, and writes nothing. Misspelt and missing features are in `isa`.

use millstone::dispatch::Query;
use millstone::inventory::{ExtractorSpec, Form, Inventory, KernelSpec, Layout, Order, Row, Rows, Tile};
use millstone::isa::{Cpu, Host};
use millstone::{
    DataType, DataTypes, Engine, Error, Format, MatMut, MatRef, Operand, PackedWeights, Plan, Product, Result, Shape,
    Step, TensorMut, TensorRef,
};

use crate::support::engine;

static ONES: [f32; 64] = [1.0; 64];

fn ones(rows: usize, cols: usize) -> MatRef<'static, f32> {
    MatRef::row_major(&ONES, rows, cols).unwrap()
}

fn batch(dims: &[usize]) -> TensorRef<'static, f32> {
    TensorRef::new(&ONES, dims).unwrap()
}

/// The error of a call, which must leave its output as it was.
#[track_caller]
fn refusal(call: impl FnOnce(&mut [f32]) -> Result<()>) -> Error {
    let mut output = [7.0; 64];
    let error = call(&mut output).unwrap_err();
    assert_eq!(output, [7.0; 64]);
    error
}

#[track_caller]
pub fn assert_mismatch(error: Error, subject: &str, sizes: (usize, usize)) {
    let Error::SizeMismatch { what, expected, found } = error else { panic!("{error}") };
    assert!(what.contains(subject) && (expected, found) == sizes, "{error}");
    assert_eq!(error.to_string(), format!("{what}: expected {expected}, found {found}"));
}

#[track_caller]
pub fn assert_invalid(error: Error, subject: &str) {
    assert!(matches!(error, Error::InvalidArgument(_)) && error.to_string().contains(subject), "{error}");
}

#[test]
fn a_slice_too_short_for_its_view() {
    let short = |needed, len| Error::SliceTooShort { needed, len };
    assert_eq!(MatRef::row_major(&ONES[..5], 2, 3).unwrap_err(), short(6, 5));
    assert_eq!(MatRef::new(&ONES[..12], Shape::strided(2, 3, -10, 1)).unwrap_err(), short(13, 12));
    assert_eq!(MatMut::col_major(&mut [0.0f32; 5], 2, 3).unwrap_err(), short(6, 5));
    assert_eq!(TensorRef::new(&ONES, &[5, 13, 1]).unwrap_err(), short(65, 64));
    assert_eq!(short(6, 5).to_string(), "the view spans 6 elements, but its slice has 5");

    let plan = Plan::new(Shape::row_major(2, 3), Shape::row_major(3, 4), Shape::row_major(2, 4)).unwrap();
    assert_eq!(refusal(|c| plan.run(&ONES[..5], &ONES, c)), short(6, 5));
    assert_eq!(refusal(|c| plan.run(&ONES, &ONES[..11], c)), short(12, 11));
    assert_eq!(refusal(|c| plan.run(&ONES, &ONES, &mut c[..7])), short(8, 7));
    assert_eq!(refusal(|c| Product::new().beta(2.0).planned(&plan, &ONES, &ONES, &mut c[..7])), short(8, 7));
}

#[test]
fn sizes_that_overflow() {
    const HALF: usize = 1 << (usize::BITS / 2);
    let shapes = [
        Shape::row_major(HALF, HALF),
        Shape::col_major(usize::MAX, usize::MAX),
        Shape::strided(3, 1, isize::MAX, 1),
        Shape::strided(2, 2, isize::MIN, isize::MIN),
        Shape::strided(HALF, HALF, 0, 0),
    ];
    for shape in shapes {
        assert_eq!(MatRef::new(&ONES, shape).unwrap_err(), Error::SizeOverflow, "{shape:?}");
        assert_eq!(MatMut::new(&mut [0.0f32], shape).unwrap_err(), Error::SizeOverflow, "{shape:?}");
    }
    assert_eq!(TensorRef::new(&ONES, &[HALF, HALF, 2, 2]).unwrap_err(), Error::SizeOverflow);
    // The elements can be counted, but not their bytes.
    let (long, one) = (Shape::row_major(usize::MAX / 4, 1), Shape::row_major(1, 1));
    assert_eq!(Plan::<f32>::new(long, one, long).unwrap_err(), Error::SizeOverflow);
    let repeated = MatRef::new(&ONES, Shape::strided(HALF / 2, HALF / 2, 0, 0)).unwrap();
    assert_eq!(PackedWeights::new(repeated).unwrap_err(), Error::SizeOverflow);
}

#[test]
fn absurd_sizes_and_strides_are_harmless_where_nothing_follows_them() {
    for stride in [isize::MIN, isize::MAX, isize::MAX / 4] {
        let (row, column) = (Shape::strided(1, 3, stride, 1), Shape::strided(3, 1, 1, stride));
        for (a, b, sum) in [(row, column, 3.0), (column, row, 1.0)] {
            let mut c = vec![0.0; a.rows * b.cols];
            let output = if a.rows == 1 { Shape::strided(1, 1, stride, stride) } else { Shape::row_major(3, 3) };
            let (a, b) = (MatRef::new(&ONES, a).unwrap(), MatRef::new(&ONES, b).unwrap());
            Product::new().beta(1.0).matmul(a, b, MatMut::new(&mut c, output).unwrap()).unwrap();
            assert!(c.iter().all(|&value| value == sum));
        }
    }
    for (m, k, n) in [(usize::MAX, 0, 0), (0, usize::MAX, 0), (0, 0, usize::MAX)] {
        assert_eq!(millstone::matmul(ones(n, k), ones(k, m), MatMut::row_major(&mut [], n, m).unwrap()), Ok(()));
        let weights = PackedWeights::new(ones(m.min(usize::MAX / 2), k)).unwrap();
        let y = MatMut::<f32>::row_major(&mut [], n, weights.features()).unwrap();
        assert_eq!(Product::<f32>::new().linear(ones(n, k), &weights, y), Ok(()));
    }
}

#[cfg(target_pointer_width = "64")]
#[test]
fn more_memory_than_there_is() {
    let repeated = MatRef::new(&ONES, Shape::strided(1 << 30, 1 << 30, 0, 0)).unwrap();
    let error = PackedWeights::new(repeated).unwrap_err();
    assert_eq!(error, Error::OutOfMemory { bytes: 1 << 62 });
    assert_eq!(error.to_string(), "cannot allocate 4611686018427387904 bytes");
}

#[test]
fn an_output_that_overlaps_itself() {
    for (row_stride, col_stride) in [(0, 1), (3, 0), (2, 1), (-2, 1), (1, 1), (4, -2)] {
        let shape = Shape::strided(2, 3, row_stride, col_stride);
        assert_eq!(MatMut::new(&mut [0.0f32; 64], shape).unwrap_err(), Error::OverlappingOutput, "{shape:?}");
        let plan = Plan::<f32>::new(Shape::row_major(2, 1), Shape::row_major(1, 3), shape);
        assert_eq!(plan.unwrap_err(), Error::OverlappingOutput);
    }
    assert_eq!(TensorMut::strided(&mut [0.0f32; 64], &[2, 2, 3], &[5, 3, 1]).unwrap_err(), Error::OverlappingOutput);
}

#[test]
fn matrices_that_make_no_product() {
    let matmul = |b, rows, cols| refusal(|c| millstone::matmul(ones(2, 3), b, MatMut::row_major(c, rows, cols)?));
    assert_mismatch(matmul(ones(4, 5), 2, 5), "rows of b", (3, 4));
    assert_mismatch(matmul(ones(3, 5), 1, 5), "rows of c", (2, 1));
    assert_mismatch(matmul(ones(3, 5), 2, 6), "columns of c", (5, 6));

    let weights = PackedWeights::new(ones(5, 3)).unwrap();
    let linear =
        |x, rows, cols| refusal(|y| Product::<f32>::new().linear(x, &weights, MatMut::row_major(y, rows, cols)?));
    assert_mismatch(linear(ones(2, 4), 2, 5), "columns of x", (3, 4));
    assert_mismatch(linear(ones(2, 3), 1, 5), "rows of y", (2, 1));
    assert_mismatch(linear(ones(2, 3), 2, 6), "columns of y", (5, 6));
}

#[test]
fn batches_that_do_not_broadcast() {
    let product = |a, c: &[usize]| {
        refusal(|data| Product::new().matmul_batch(batch(a), batch(&[2, 2]), TensorMut::new(data, c)?))
    };
    assert_mismatch(product(&[3, 2, 2], &[4, 2, 2]), "batch dimension", (4, 3));
    assert_mismatch(product(&[3, 2, 2], &[2, 2]), "batch dimension", (1, 3));
    assert_mismatch(TensorRef::strided(&ONES, &[2, 2, 2], &[2, 1]).unwrap_err(), "strides", (3, 2));
    assert_invalid(TensorRef::new(&ONES, &[4]).unwrap_err(), "from 2 to 8 dimensions");
    assert_invalid(TensorRef::new(&ONES, &[1; 9]).unwrap_err(), "from 2 to 8 dimensions");
}

#[test]
fn an_epilogue_that_does_not_fit() {
    let three = batch(&[3, 2, 5]);
    // Either order of the output, since one of them is computed transposed.
    for shape in [Shape::row_major(2, 5), Shape::col_major(2, 5)] {
        let with = |step| {
            refusal(|c| {
                Product::new().epilogue(&[Step::Relu, step]).matmul(ones(2, 3), ones(3, 5), MatMut::new(c, shape)?)
            })
        };
        assert_mismatch(with(Step::Add(Operand::PerColumn(&ONES[..2]))), "per-column", (5, 2));
        assert_mismatch(with(Step::Mul(Operand::PerRow(&ONES[..5]))), "per-row", (2, 5));
        assert_mismatch(with(Step::Add(Operand::Matrix(ones(5, 2)))), "rows", (2, 5));
        assert_mismatch(with(Step::Mul(Operand::Matrix(ones(2, 4)))), "columns", (5, 4));
        assert_mismatch(with(Step::Add(Operand::Batch(&three))), "batch dimension", (1, 3));
        assert_invalid(with(Step::Clamp { min: 1.0, max: 0.0 }), "clamp");
        assert_invalid(with(Step::Clamp { min: f32::NAN, max: 0.0 }), "clamp");
    }
}

#[test]
fn types_that_no_kernel_has() {
    let mut query = Query::new(Format::F32).m(5).n(1);
    query.accumulators = DataTypes::of(&[]);
    let error = engine().dispatcher().choose(&query).unwrap_err();
    assert_eq!(error, Error::NoKernel(query));
    assert_eq!(
        error.to_string(),
        "no runnable kernel suits f32 weights by f32 activations into f32, m = 5, any k, n = 1"
    );

    let (weights, doubles) = (PackedWeights::new(ones(5, 3)).unwrap(), MatRef::row_major(&[1.0f64; 6], 2, 3).unwrap());
    let error = refusal(|y| Product::<f32>::new().linear(doubles, &weights, MatMut::row_major(y, 2, 5)?));
    assert!(matches!(error, Error::NoKernel(_)) && error.to_string().contains("f64 activations"), "{error}");
}

#[test]
fn misspelt_names() {
    let nearest =
        |error| if let Error::UnknownName { kind, nearest, .. } = error { (kind, nearest) } else { panic!("{error}") };
    assert_eq!(nearest(Cpu::named("haswel").unwrap_err()), ("CPU", Some("haswell")));
    let kernel = engine().dispatcher().runnable().next().unwrap().name;
    assert_eq!(nearest(engine().forcing(&format!("q{kernel}")).unwrap_err()), ("kernel", Some(kernel)));
}

#[test]
fn rows_that_break_the_rules() {
    let builtin = Inventory::builtin();
    let kernel = **builtin.kernels().find(|kernel| kernel.packing == Layout::panels(Format::F32)).unwrap();
    let extractor = **builtin.extractors().next().unwrap();
    let refused = |rows| builtin.clone().with(rows).unwrap_err();
    let with_kernel = |spec| refused(Rows { kernels: vec![Row::declared(spec)].leak(), ..Rows::NONE });
    let with_extractor = |spec| refused(Rows { extractors: vec![Row::declared(spec)].leak(), ..Rows::NONE });
    let tiled = |features, tokens| KernelSpec { name: "new", tile: Tile { features, tokens }, ..kernel };
    let ordered = |order| Layout { format: Format::F32, order };
    let between = |format, to| {
        let from = Layout { format, order: Order::Rows };
        ExtractorSpec { name: "new", from, to: Layout::panels(to), ..extractor }
    };
    let summing_integers = KernelSpec { activations: Form::U8Quads, accumulator: DataType::I32, ..tiled(16, 1) };

    let refusals = [
        (with_kernel(tiled(16, 0)), "tile side"),
        (with_kernel(tiled(KernelSpec::MAX_TILE_SIDE + 16, 1)), "tile side"),
        (with_kernel(tiled(24, 1)), "whole vectors and panels"),
        (with_kernel(KernelSpec { lanes: 0, ..tiled(16, 1) }), "whole vectors and panels"),
        (with_kernel(KernelSpec { packing: ordered(Order::Panels(0)), ..tiled(16, 1) }), "whole vectors and panels"),
        (with_kernel(KernelSpec { packing: ordered(Order::Scattered), ..tiled(16, 1) }), "scattered"),
        (with_extractor(ExtractorSpec { name: "new", to: ordered(Order::Rows), ..extractor }), "not write panels"),
        (with_extractor(ExtractorSpec { name: "new", from: ordered(Order::Panels(5)), ..extractor }), "width"),
        (with_extractor(between(Format::F32, Format::F64)), "mixes f64"),
        (with_extractor(between(Format::F32, Format::Q8_0)), "blocks of another format"),
        (with_kernel(KernelSpec { takes_bias: true, ..summing_integers }), "takes a bias"),
    ];
    for (error, cause) in refusals {
        assert!(matches!(error, Error::InvalidRow { name: "new", why } if why.contains(cause)), "{error}");
    }
    assert_eq!(with_kernel(kernel).to_string(), format!("inventory row `{}` is declared twice", kernel.name));
    let no_routines = Engine::with_inventory(Inventory::default(), Host::detect()).unwrap_err();
    assert!(matches!(no_routines, Error::InvalidRow { why, .. } if why.contains("missing")), "{no_routines}");
}
