//! The plans of convolution and pooling.

use millstone::inventory::Operation;
use millstone::{Channels, DataType, Element, Filters, Product, Quantization, Step};
use proptest::prelude::*;

use super::call::{Call, Outcome, at, hold_to_plans};
use crate::conv::case::{Case, Frame, Way, whole};
use crate::conv::depthwise::any_squares;
use crate::conv::pooling;
use crate::conv::tensor::{Index, Storage, Tensor, any_layout};
use crate::support::engine;
use crate::support::matrix::Number;

fn fraction(seed: usize) -> impl Fn(Index) -> f64 {
    move |index| whole(seed, index, 1 << 30) / f64::from(1 << 29) - 1.0
}

/// With a bias and a ReLU, or with no epilogue.
pub fn convolution(case: Case, has_epilogue: bool) -> Call {
    convolution_of::<f32, f32>(case, case.filters(fraction(2)), has_epilogue)
}

fn integer_convolution(case: Case, zero_point: i32, has_epilogue: bool) -> Call {
    let weights = case.weights::<i8>(|index| 128.0 * fraction(2)(index));
    let quantization = Quantization { scales: &[0.3], zero_points: &[zero_point] };
    let weights = weights.view(Channels::First, case.frame.rank);
    let filters = Filters::from_integers(weights, quantization, case.groups, case.frame.window()).unwrap();
    convolution_of::<u8, f32>(case, filters, has_epilogue)
}

fn convolution_of<X: Number, Y: Number + Element<Epilogue = f32>>(
    case: Case,
    filters: Filters,
    has_epilogue: bool,
) -> Call {
    let Frame { layout, rank, .. } = case.frame;
    let x = Tensor::<X>::new(case.x_sizes(), case.x, |index| 200.0 * fraction(1)(index));
    let bias = Vec::from_iter((0..case.y_sizes()[1]).map(|channel| fraction(3)([channel; 4]) as f32));
    Call::new((X::TYPE, has_epilogue, case), move |mut site| {
        let mut output = Tensor::<Y>::new(case.y_sizes(), case.y, |_| 0.0);
        let (x, y) = (x.view(layout, rank), output.view_mut(layout, rank));
        let steps = [Step::Add(layout.per_channel(&bias)), Step::Relu];
        let product = at!(site, Product::new().epilogue(if has_epilogue { &steps } else { &[] }));
        let named = site.engine.dispatcher().plan_convolution(&product, (&x).into(), filters.spec(), (&y).into());
        product.convolve(x, &filters, y).unwrap();
        Outcome { named: Some(named.unwrap()), output: output.into_elements() }
    })
}

pub fn pool<T: Number>(case: pooling::Case) -> Call {
    let Frame { layout, rank, ways: [down, across] } = case.frame;
    let sizes = [case.images, case.channels, down.input, across.input];
    let x = Tensor::<T>::new(sizes, case.storage[0], |index| 200.0 * fraction(1)(index));
    Call::new((T::TYPE, case), move |mut site| {
        let mut output = Tensor::<T>::new(case.y_sizes(), case.storage[1], |_| 0.0);
        let (x, y, pooling) = (x.view(layout, rank), output.view_mut(layout, rank), at!(site, case.pooling()));
        let named = site.engine.dispatcher().plan_pooling(&pooling, (&x).into(), (&y).into());
        pooling.run(x, y).unwrap();
        Outcome { named: Some(named.unwrap()), output: output.into_elements() }
    })
}

/// Layers as models have them: dense in memory, and large enough for threads.
fn any_layer() -> impl Strategy<Value = Case> {
    let way = (6..30usize, prop::sample::select(&[1, 3, 3, 5][..]), 1..3usize, any::<bool>()).prop_map(
        |(input, taps, stride, is_padded)| Way::new(input, taps, stride, usize::from(is_padded) * (taps / 2)),
    );
    let channels = prop_oneof![
        (Just(1), 1..5usize, 8..70usize),
        (Just(1), 16..140usize, 1..70usize),
        (2..9usize, 2..9usize, 2..17usize),
        (8..70usize, Just(1), 1..3usize),
    ];
    (any_layout(), way, channels).prop_map(|(layout, way, (groups, inputs, outputs))| {
        Case::new(Frame::square(layout, way), groups, inputs, outputs)
    })
}

/// Some algorithms need a routine that has no portable row, or vectors of a cache line.
fn cpu_has_all_algorithms() -> bool {
    let dispatcher = engine().dispatcher();
    dispatcher.routine(Operation::Convolve, DataType::F32).is_some() && dispatcher.tuning().vector_bytes >= 64
}

#[test]
fn a_convolution_runs_its_plans() {
    // Unless they are boxed, nested unions overflow the stack of an unoptimised build.
    let [any_case, layer, planes, shallow] =
        [Case::any().boxed(), any_layer().boxed(), Case::any_planes().boxed(), Case::any_shallow_planes().boxed()];
    let plain = prop_oneof![3 => any_case, 3 => layer, 1 => planes, 1 => shallow].boxed();
    let floats =
        prop_oneof![6 => plain.clone(), 1 => Case::any_winograd().boxed(), 2 => Case::any_transposed().boxed()];
    let floats = (floats, any::<bool>()).prop_map(|(case, has_epilogue)| convolution(case, has_epilogue));
    let integers = (plain, 0..2, any::<bool>())
        .prop_map(|(case, zero_point, has_epilogue)| integer_convolution(case, zero_point, has_epilogue));
    let coverage = match cfg!(feature = "i8") {
        true => hold_to_plans(400, prop_oneof![3 => floats, 1 => integers]),
        false => hold_to_plans(400, floats),
    };
    coverage.assert_complete("convolution", cpu_has_all_algorithms() && cfg!(feature = "i8"));
}

#[test]
fn a_pooling_runs_its_plans() {
    let wide = (any_layout(), 6..50usize).prop_map(|(layout, side)| Frame::square(layout, Way::new(side, side, 1, 0)));
    let layers = any_layer().prop_map(|case| case.frame);
    let frames = prop_oneof![Frame::any_planes(), any_squares().prop_map(|(frame, _)| frame), layers, wide];
    let cases = (pooling::any_case(), prop::option::weighted(0.7, frames)).prop_map(|(case, frame)| match frame {
        Some(frame) => pooling::Case { frame, storage: [Storage::dense(frame.layout); 2], ..case },
        None => case,
    });
    let calls = (cases, 0..4).prop_map(|(case, data)| match (data, case.kind) {
        (0, pooling::Kind::Max) => pool::<u8>(case),
        _ => pool::<f32>(case),
    });
    hold_to_plans(200, calls).assert_complete("pooling", cpu_has_all_algorithms());
}
