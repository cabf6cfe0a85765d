//! Convolutions against their definition. The values are small whole numbers, so every order of summation is exact.

use millstone::{
    Channels, Element, Engine, Filters, Operand, Product, Quantization, Same, Scratch, Step, TensorMut, TensorRef,
    Weight, Window, f16,
};
use proptest::prelude::*;

use super::case::{Case, Frame, Way, whole};
use super::tensor::{Index, Storage, Tensor, assert_elements};
use crate::support::matrix::Number;
use crate::support::{Spawner, cases, engine, engines, sample};

const LAYOUTS: [Channels; 2] = [Channels::First, Channels::Last];

fn small(seed: usize) -> impl Fn(Index) -> f64 + Copy {
    move |index| whole(seed, index, 7) - 3.0
}

fn any_engine() -> impl Strategy<Value = &'static Engine> {
    (0..engines().len()).prop_map(|index| &engines()[index])
}

/// With the first `steps` of a bias, a clamp and a residual.
fn check_floats<Y: Number + Element<Epilogue = f32>>(case: &Case, engine: &Engine, steps: usize, beta: f32) {
    let (Frame { layout, rank, .. }, sizes) = (case.frame, case.y_sizes());
    let bias: Vec<f32> = (0..sizes[1]).map(|channel| channel as f32 % 5.0).collect();
    let residual = Tensor::<f32>::new(sizes, Storage::dense(case.y.order), small(3));
    let residual = layout.matrices(residual.view(layout, rank)).unwrap();
    let all = [
        Step::Add(layout.per_channel(&bias)),
        Step::Clamp { min: -20.0, max: 50.0 },
        Step::Add(Operand::Batch(&residual)),
    ];
    let (threads, mut scratch) = (Spawner::new(3), Scratch::new());
    let product =
        Product::new().engine(engine).executor(&threads).scratch(&mut scratch).beta(beta).epilogue(&all[..steps]);
    let old = |index| if beta == 0.0 { f64::NAN } else { small(4)(index) };
    let found = case.run::<f32, Y>(product, &case.filters(small(2)), small(1), old);
    let expected = |index: Index| {
        let sum = case.sum(index, small(1), small(2)) + f64::from(beta) * small(4)(index);
        let biased = sum + f64::from(bias[index[1]]);
        Y::nearest([sum, biased, biased.clamp(-20.0, 50.0), biased.clamp(-20.0, 50.0) + small(3)(index)][steps]).value()
    };
    assert_elements(sizes, &found, expected, case);
    assert!(scratch.bytes() <= threads.most_used() * Scratch::MAX_BYTES_PER_THREAD);
}

/// As `ConvInteger`, with a float epilogue, and as `QLinearConv`. The padding of a `rectified` input is its least value.
fn check_integers<X: Number + Element<Epilogue = f32>, W: Number + Weight>(
    case: &Case,
    engine: &Engine,
    [centred, rectified]: [bool; 2],
) {
    let (x_low, w_low, sizes) = (X::nearest(-128.0).value(), W::nearest(-128.0).value(), case.y_sizes());
    let (x, weight) = (|index| x_low + whole(1, index, 256), |index| w_low + whole(2, index, 256));
    let zero_point = |channel| (w_low + if centred { 128.0 } else { whole(3, [channel; 4], 256) }) as i32;
    let zero_points: Vec<i32> = (0..if centred { 1 } else { sizes[1] }).map(zero_point).collect();
    let scales: Vec<f32> = (0..sizes[1]).map(|channel| 0.5f32.powi(channel as i32 % 3)).collect();
    let bias: Vec<i32> = (0..sizes[1] as i32).map(|channel| 999 * (channel - 5)).collect();
    let (weights, quantization) =
        (case.weights::<W>(weight), Quantization { scales: &scales, zero_points: &zero_points });
    let weights = weights.view(Channels::First, case.frame.rank);
    let filters = Filters::from_integers(weights, quantization, case.groups, case.frame.window()).unwrap();

    let x_zero = [x_low as i32 + if rectified { 0 } else { 37 }];
    let threads = Spawner::new(3);
    let input = Quantization { scales: &[0.25], zero_points: &x_zero };
    let product = || Product::new().engine(engine).executor(&threads).input_quantization(input);
    let sum =
        |index| case.sum(index, |at| x(at) - f64::from(x_zero[0]), |at| weight(at) - f64::from(zero_point(at[0])));
    assert_elements(sizes, &case.run::<X, i32>(product(), &filters, x, |_| 0.0), sum, case);

    let float_bias: Vec<f32> = (0..sizes[1]).map(|channel| 0.3 * channel as f32).collect();
    let steps = [Step::Add(case.frame.layout.per_channel(&float_bias)), Step::Relu];
    let ended =
        |index: Index| f64::from((sum(index) as f32 * (0.25 * scales[index[1]]) + float_bias[index[1]]).max(0.0));
    assert_elements(sizes, &case.run::<X, f32>(product().epilogue(&steps), &filters, x, |_| 0.0), ended, case);

    let filters = filters.with_integer_bias(&bias).unwrap();
    let found = case.run::<X, X>(product().output_quantization(128.0, 100), &filters, x, |_| 0.0);
    let requantised = |index: Index| {
        let value = (sum(index) + f64::from(bias[index[1]])) as f32 * scales[index[1]] / 512.0;
        X::nearest(f64::from(value.round_ties_even()) + 100.0).value()
    };
    assert_elements(sizes, &found, requantised, case);
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn floats_match_the_definition(case in Case::any(), engine in any_engine(), steps in 0..=3usize, kind in 0..5) {
        match kind {
            0 => check_floats::<f16>(&case, engine, steps, 0.0),
            _ => check_floats::<f32>(&case, engine, steps, if kind == 1 { 2.0 } else { 0.0 }),
        }
    }

    #[test]
    fn transposed_filters_match_the_definition(case in Case::any_transposed(), engine in any_engine(), steps in 0..=3usize, beta in -1..=1i8) {
        check_floats::<f32>(&case, engine, steps, beta.into());
    }

    #[test]
    fn planes_match_the_definition(case in Case::any_planes(), engine in any_engine(), steps in 0..=3usize) {
        check_floats::<f32>(&case, engine, steps, 0.0);
    }

    #[test]
    fn shallow_planes_match_the_definition(case in Case::any_shallow_planes(), engine in any_engine(), steps in 0..=3usize) {
        check_floats::<f32>(&case, engine, steps, 0.0);
    }

    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn integers_match_the_definition(case in Case::any(), engine in any_engine(), kind in 0..3, zero_points: [bool; 2]) {
        [check_integers::<u8, i8>, check_integers::<i8, i8>, check_integers::<u8, u8>][kind as usize](&case, engine, zero_points);
    }
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn winograd_matches_the_definition(case in Case::any_winograd(), engine in any_engine(), steps in 0..=3usize, beta in 0..=1u8) {
        check_floats::<f32>(&case, engine, steps, beta.into());
    }
}

#[test]
fn winograd_layers_of_many_blocks_match_the_definition() {
    for (layout, (height, width, inputs)) in
        sample(itertools::iproduct!(LAYOUTS, [(31, 30, 16), (3, 131, 17), (3, 4, 1100)]))
    {
        let frame = Frame { layout, rank: 2, ways: [height, width].map(|input| Way::new(input, 3, 1, 1)) };
        check_floats::<f32>(&Case { winograd: true, ..Case::new(frame, 1, inputs, 70) }, engine(), 3, 0.0);
    }
}

#[test]
fn transposed_layers_of_many_blocks_match_the_definition() {
    for layout in LAYOUTS {
        let long = |way| Frame { layout, rank: 1, ways: [Way::NONE, way] };
        let layers = [
            // Blocks along each side, and a stride of taps that is cut short.
            Case::new(Frame::square(layout, Way::new(70, 5, 2, 1)), 1, 3, 4),
            Case::new(long(Way::new(2500, 16, 8, 4)), 2, 5, 1),
            // Several blocks of weights, and several segments.
            Case::new(long(Way::new(3, 200, 50, 0)), 1, 1100, 1),
            // Outputs that no input reaches.
            Case::new(Frame::square(layout, Way::new(3, 2, 40, 0)), 1, 2, 3),
        ];
        for case in sample(layers) {
            let output_padding = Some([case.frame.rank - 1, 1]);
            check_floats::<f32>(&Case { output_padding, ..case }, engine(), 3, 0.0);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn layers_of_many_blocks_match_the_definition() {
    for layout in LAYOUTS {
        let square = |input, taps, stride, padding| Frame::square(layout, Way::new(input, taps, stride, padding));
        let long = |way| Frame { layout, rank: 1, ways: [Way::NONE, way] };
        let layers = [
            // Several bands, and several segments with one that starts within a tap.
            Case::new(square(70, 3, 1, 1), 1, 20, 5),
            Case::new(square(7, 3, 1, 1), 1, 250, 150),
            Case::new(long(Way::new(9000, 3, 2, 1)), 1, 17, 6),
            // Deep rows of taps, in blocks along each side.
            Case::new(square(23, 3, 1, 1), 1, 115, 70),
            Case::new(long(Way::new(1000, 3, 2, 1)), 1, 345, 32),
            // Classes of pixels: a segment that starts within a tap, and windows that lie wholly in the padding.
            Case::new(Frame::square(layout, Way { dilation: 3, ..Way::new(8, 3, 1, 3) }), 1, 132, 40),
            Case::new(square(12, 2, 1, 4), 1, 24, 40),
            // Groups in several blocks, and more taps than there is room for runs.
            Case::new(square(6, 3, 1, 1), 90, 3, 14),
            Case::new(square(13, 12, 1, 1), 1, 2, 17),
            // Narrow groups in bands of their own.
            Case::new(square(20, 5, 1, 2), 3, 2, 6),
            // Planes that share the cache's sets, on both sides.
            Case::new(square(32, 3, 1, 1), 1, 70, 17),
            // Groups whose bands do not fit together, and one pixel on weights that are streamed.
            Case::new(Frame::square(layout, Way { dilation: 12, ..Way::new(2, 3, 1, 12) }), 4, 200, 5),
            Case::new(square(2, 2, 1, 0), 1, 300, 450),
            // Planes in blocks along each side.
            Case::new(square(50, 3, 1, 1), 2, 3, 50),
            Case::new(long(Way::new(5000, 5, 1, 2)), 1, 2, 3),
            // A band that scratch has no room for.
            Case::new(long(Way { dilation: 40_000, ..Way::new(40_030, 2, 1, 0) }), 1, 16, 8),
            // Pixels as features, in one segment and in two.
            Case::new(square(48, 1, 1, 0), 2, 20, 50),
            Case::new(square(8, 1, 1, 0), 1, 1100, 21),
            // Rows that the stride skips.
            Case::new(square(34, 1, 3, 0), 1, 20, 9),
            // Depthwise: blocks along each side, a last one of one channel, and more taps than `f32` sums exactly.
            Case::new(square(90, 3, 1, 1), 19, 1, 1),
            Case::new(square(9, 5, 2, 2), 1100, 1, 1),
            Case::new(square(5, 3, 2, 1), 1025, 1, 1),
            Case::new(long(Way::new(700, 7, 1, 3)), 9, 1, 3),
            Case::new(square(18, 17, 1, 2), 3, 1, 1),
        ];
        for case in sample(layers) {
            check_floats::<f32>(&case, engine(), 3, 0.0);
            check_integers::<i8, u8>(&case, engine(), [false; 2]);
            check_integers::<u8, i8>(&case, engine(), [true; 2]);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn empty_batches_and_images_of_only_padding_are_served() {
    for (layout, inputs) in itertools::iproduct!(LAYOUTS, [1, 9]) {
        let case = Case::new(Frame::square(layout, Way::new(0, 3, 1, 2)), 2, inputs, inputs);
        check_floats::<f32>(&case, engine(), 3, 0.0);
        check_floats::<f32>(&Case { images: 0, ..case }, engine(), 3, 0.0);
        check_integers::<u8, u8>(&case, engine(), [false; 2]);
        check_integers::<u8, i8>(&case, engine(), [true; 2]);
    }
}

#[test]
fn an_infinite_input_spoils_only_its_own_group() {
    for layout in LAYOUTS {
        let case = Case::new(Frame::square(layout, Way::new(9, 3, 1, 0)), 4, 2, 3);
        let x = |index: Index| if index[1] == 0 { f64::INFINITY } else { small(1)(index) };
        let found = case.run::<f32, f32>(Product::new(), &case.filters(|_| 1.0), x, |_| 0.0);
        assert_elements(case.y_sizes(), &found, |index| case.sum(index, x, |_| 1.0), &case);
    }
}

#[test]
fn an_alpha_of_zero_reads_no_input() {
    for (layout, inputs) in itertools::iproduct!(LAYOUTS, [1, 9]) {
        let case = Case::new(Frame::square(layout, Way::new(5, 3, 1, 1)), 2, inputs, 3);
        let found =
            case.run::<f32, f32>(Product::new().alpha(0.0).beta(2.0), &case.filters(small(2)), |_| f64::NAN, |_| 1.0);
        assert_elements(case.y_sizes(), &found, |_| 2.0, &case);
    }
}

#[test]
fn same_padding_puts_an_odd_pixel_on_the_side_that_it_names() {
    let run = |filters: Filters, x: &[f32]| {
        let (x_dims, y_dims) = ([1, 1, x.len()], filters.output_dims(&[1, 1, x.len()]).unwrap());
        let mut y = vec![0.0f32; y_dims[2]];
        Product::new()
            .convolve(TensorRef::new(x, &x_dims).unwrap(), &filters, TensorMut::new(&mut y, &y_dims).unwrap())
            .unwrap();
        y
    };
    let weights = TensorRef::new(&[1.0, 10.0, 100.0], &[1, 1, 3]).unwrap();
    let window = |same| Window::new(Channels::First).strides(&[2]).same_padding(same);
    let plain = |same| run(Filters::new(weights, 1, window(same)).unwrap(), &[1.0, 2.0, 3.0, 4.0]);
    assert_eq!([Same::Upper, Same::Lower].map(plain), [[321.0, 43.0], [210.0, 432.0]]);
    let transposed = |same| run(Filters::transposed(weights, 1, window(same), &[0]).unwrap(), &[1.0, 2.0]);
    assert_eq!([Same::Upper, Same::Lower].map(transposed), [[1.0, 10.0, 102.0, 20.0], [10.0, 102.0, 20.0, 200.0]]);
}
