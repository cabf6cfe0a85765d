//! Long sums of equal terms, whose roundings all go one way. Their error must not grow with their length.

use itertools::iproduct;
use millstone::{MatMut, MatRef, Precision, Product, Scratch, Shape};

use crate::support::case::{Api, Case, Kind, Op, Values};
use crate::support::layer::{Layer, modes, weights};
use crate::support::matrix::Lay;
use crate::support::{FLOATS, Spawner, effort, engine, engines, report_skipped, sample};

const TERM: f32 = 0.7;
/// The depth that a product sums before it first uses its totals.
const SECTION: usize = 1 << 16;

/// This length at full effort, and otherwise a share that still has a few sections.
fn long(length: usize) -> usize {
    (length / 100 * effort().min(100)).max(length.min(2 * SECTION + 77))
}

#[track_caller]
fn assert_near(found: impl IntoIterator<Item = impl Into<f64>>, expected: f64, case: impl std::fmt::Debug) {
    for found in found.into_iter().map(Into::into) {
        assert!((found / expected - 1.0).abs() <= 2e-5, "{found} is not {expected}, in {case:?}");
    }
}

#[test]
fn a_dot_product_of_any_depth_is_accurate() {
    let k = long(50_000_000);
    let [a, b] =
        [(&[TERM], 1, k), (&[1.0], k, 1)].map(|(x, rows, cols)| MatRef::new(x, Shape::strided(rows, cols, 0, 0)));
    let mut c = [f32::NAN];
    millstone::matmul(a.unwrap(), b.unwrap(), MatMut::row_major(&mut c, 1, 1).unwrap()).unwrap();
    assert_near(c, f64::from(TERM) * k as f64, k);
}

#[test]
fn unpacked_products_of_great_depth_are_accurate() {
    // Columns that are a page apart have the shortest segments of all. Here they overlap, to save memory.
    let shapes = [(3, 2_000_000, 2, (0, 1)), (70, 500_000, 5, (1, 0)), (1100, 20_000, 1, (1, 1024))];
    for ((m, k, n, (row, col)), engine) in sample(iproduct!(shapes, engines())) {
        let k = long(k);
        let (w, x, mut y) = (vec![TERM; m * row + k * col], vec![1.0; k], vec![f32::NAN; m * n]);
        let w = MatRef::new(&w, Shape::strided(m, k, row as isize, col as isize)).unwrap();
        let x = MatRef::new(&x, Shape::strided(n, k, 0, 1)).unwrap();
        Product::new().engine(engine).matmul(x, w.t(), MatMut::row_major(&mut y, n, m).unwrap()).unwrap();
        assert_near(y, f64::from(TERM) * k as f64, (m, k, n));
    }
}

#[test]
fn an_infinity_in_any_section_stays_infinite() {
    let k = 3 * SECTION + 1;
    for place in [0, SECTION, 2 * SECTION + 5, k - 1] {
        let (mut a, mut c) = (vec![TERM; k], [0.0]);
        a[place] = f32::INFINITY;
        let a = MatRef::row_major(&a, 1, k).unwrap();
        millstone::matmul(a, a.t(), MatMut::row_major(&mut c, 1, 1).unwrap()).unwrap();
        assert_eq!(c, [f32::INFINITY]);
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn sections_keep_their_sums_apart_and_have_one_epilogue() {
    let apis = [(Api::Packed, Lay::ROWS), (Api::Matmul, Lay::COLUMNS)];
    for (data, (api, weights), beta) in sample(iproduct!(FLOATS, apis, [-1.0, 0.0])) {
        let steps = vec![Op::Add(Kind::PerColumn), Op::Relu];
        let case = Case { data, api, weights, beta, steps, ..Case::new(19, 2 * SECTION + 1500, 9) };
        case.check(engine(), Some(&Spawner::new(3)));
    }
}

#[test]
fn threads_do_not_change_a_deep_product() {
    let case = Case::new(35, 2 * SECTION + 9, 13);
    let alone = case.run(engine(), None, Values::INEXACT);
    case.assert_same(&case.run(engine(), Some(&Spawner::new(5)), Values::INEXACT), &alone, "with threads");
}

#[test]
fn narrow_weights_of_great_depth_have_the_documented_order() {
    let is_tried = |name| ["f16", "bf16", "i8", "q4_0", "q6_k"].contains(&name);
    for (format, precision) in sample(modes().filter(|(format, _)| is_tried(format.name()))) {
        let weights = weights(format, 16, 2 * SECTION + 1300, 0);
        let n = if precision == Precision::Fast { 1 } else { 2 };
        Layer::new(&weights.1, n, precision).check(engine(), None, &weights, Values::INEXACT);
    }
}

#[test]
fn the_totals_of_many_tokens_fit_in_scratch() {
    if effort() < 50 {
        return report_skipped("at this effort: more totals than scratch holds");
    }
    let (m, k, n) = (16, SECTION + 1, 9000);
    let (ones, mut y, mut scratch) = (vec![1.0f32; k], vec![1.0; m * n], Scratch::new());
    let view = |rows| MatRef::new(&ones, Shape::strided(rows, k, 0, 1)).unwrap();
    let (w, output) = (millstone::PackedWeights::new(view(m)).unwrap(), MatMut::row_major(&mut y, n, m).unwrap());
    Product::new().beta(2.0).scratch(&mut scratch).linear(view(n), &w, output).unwrap();
    assert!(y.iter().all(|&y| y == k as f32 + 2.0) && scratch.bytes() <= 1 << 20);
}

#[cfg(feature = "convolution")]
mod windows {
    use millstone::{Channels, Filters, Pooling, TensorMut, TensorRef, Window};

    use super::*;

    fn dims(layout: Channels, channels: usize, [rows, cols]: [usize; 2]) -> [usize; 4] {
        if layout == Channels::First { [1, channels, rows, cols] } else { [1, rows, cols, channels] }
    }

    #[test]
    fn the_average_of_a_large_flat_image_is_its_value() {
        let shapes = [[long(3_000_000) / 1500, 1500], [1, long(3_000_000)], [long(200_000), 1], [3, long(600_000)]];
        for (pixels, layout) in sample(iproduct!(shapes, [Channels::First, Channels::Last])) {
            let (x, x_dims, window) =
                (vec![TERM; 2 * pixels[0] * pixels[1]], dims(layout, 2, pixels), Window::new(layout));
            let padded = Pooling::average(&[pixels[0], pixels[1] + 1], window.padding(&[0, 1], &[0, 1]));
            for pooling in [Pooling::global_average(layout), Pooling::average(&pixels, window).ceil_mode(true), padded]
            {
                let y_dims = pooling.output_dims(&x_dims).unwrap();
                let mut y = vec![f32::NAN; y_dims.iter().product()];
                pooling.run(TensorRef::new(&x, &x_dims).unwrap(), TensorMut::new(&mut y, &y_dims).unwrap()).unwrap();
                assert_near(y, TERM.into(), (pixels, layout));
            }
        }
    }

    #[test]
    fn filters_of_very_many_weights_are_accurate() {
        // Depthwise, with few taps of many channels, and with many taps of few.
        let shapes = [
            (1, 1, [1, long(500_000)]),
            (1, 2, [long(300_000) / 500, 500]),
            (long(8_000_000) / 9, 2, [3, 3]),
            (2, 3, [1, long(200_000)]),
        ];
        for ((inputs, outputs, taps), layout) in sample(iproduct!(shapes, [Channels::First, Channels::Last])) {
            let weights = TensorRef::strided(&[TERM], &[outputs, inputs, taps[0], taps[1]], &[0; 4]).unwrap();
            let filters = Filters::new(weights, 1, Window::new(layout)).unwrap();
            let (x_dims, y_dims) = (dims(layout, inputs, [taps[0], taps[1] + 2]), dims(layout, outputs, [1, 3]));
            let (x, mut y) = (vec![1.0f32; x_dims.iter().product()], vec![f32::NAN; 3 * outputs]);
            let views = (TensorRef::new(&x, &x_dims).unwrap(), TensorMut::new(&mut y, &y_dims).unwrap());
            Product::new().convolve(views.0, &filters, views.1).unwrap();
            assert_near(y, f64::from(TERM) * (inputs * taps[0] * taps[1]) as f64, (inputs, taps, layout));
        }
    }
}

#[test]
#[cfg(feature = "attention")]
fn attention_over_very_many_keys_is_accurate() {
    use millstone::{Attention, TensorMut, TensorRef};
    const SIZE: usize = 16;
    let length = long(1_000_000);
    // A key is a window on one row of numbers, of which a query sees just the first. Those are the scores.
    let scores: [&dyn Fn(usize) -> f32; 3] =
        [&|_| 0.0, &|key| if key == 0 { 0.3 } else { 0.0 }, &|key| 3.0 * key as f32 / length as f32];
    for (score, tokens) in sample(iproduct!(scores, [17, 1])) {
        let keys: Vec<_> = (0..length + SIZE).map(score).collect();
        let values: Vec<_> = (0..length + SIZE).map(|key| if key < length / 2 { TERM } else { 2.0 * TERM }).collect();
        let (query, mut output) =
            (std::array::from_fn::<_, SIZE, _>(|at| f32::from(at == 0)), vec![0.0f32; tokens * SIZE]);
        let cache = |rows| TensorRef::strided(rows, &[length, SIZE], &[1, 1]).unwrap();
        let queries = TensorRef::strided(&query, &[tokens, SIZE], &[0, 1]).unwrap();
        let results = TensorMut::new(&mut output, &[tokens, SIZE]).unwrap();
        Attention::new().scale(1.0).run(queries, cache(&keys), cache(&values), results).unwrap();

        let weights = keys[..length].iter().map(|&score| f64::from(score).exp());
        let sum: f64 = weights.clone().zip(&values).map(|(weight, &value)| weight * f64::from(value)).sum();
        assert_near(output.into_iter().step_by(SIZE), sum / weights.sum::<f64>(), (tokens, keys[0], keys[1]));
    }
}

#[test]
#[cfg(feature = "routines")]
fn row_operators_on_very_long_rows_are_accurate() {
    use millstone::{Norm, Routines};
    let len = long(3_000_000);
    let (mut row, mut sum) = (vec![TERM; len], [0.0]);
    Routines::new().sum(&row, &mut sum).unwrap();
    assert_near(sum, f64::from(TERM) * len as f64, "sum");
    Routines::new().rms_norm(Norm::new(0.0), &mut row).unwrap();
    assert_near(row.iter().copied(), 1.0, "RMS norm");

    row.fill(0.0);
    row[0] = TERM;
    let mut y = vec![0.0f32; len];
    Routines::new().softmax((&row, &mut y)).unwrap();
    assert_near(y[1..].iter().copied(), 1.0 / (f64::from(TERM).exp() + (len - 1) as f64), "softmax");
    // The mean is taken about the first value, which is far from all others.
    Routines::new().layer_norm(Norm::new(0.0), (&row, &mut y)).unwrap();
    assert_near([y[0]], ((len - 1) as f64).sqrt(), "layer norm");
    assert_near(y[1..].iter().copied(), -1.0 / ((len - 1) as f64).sqrt(), "layer norm");
}
