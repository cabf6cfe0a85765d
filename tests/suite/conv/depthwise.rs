//! Depthwise convolution under the square windows that have routines of their own.

use millstone::{Channels, Filters, Product, Quantization};
use proptest::prelude::*;

use super::case::{Case, Frame, Way, whole};
use super::tensor::{Index, any_layout, assert_elements};
use crate::support::{Spawner, cases, engines};

/// Frames and their channels, which are few enough to keep the planes, or else fill a few vectors.
pub fn any_squares() -> impl Strategy<Value = (Frame, usize)> {
    let step = || prop_oneof![2 => Just(1), 1 => 2..4usize];
    let way = (prop::sample::select(&[2usize, 3, 3, 5, 7][..]), step(), step());
    let sides = (0..20usize, prop_oneof![0..10usize, 0..50usize]);
    let padding = prop_oneof![Just([0; 4]), prop::array::uniform4(0..5usize)];
    (any_layout(), way, sides, padding, prop_oneof![1..6usize, 1..40usize]).prop_map(
        |(layout, (taps, stride, dilation), (rows, cols), [top, bottom, left, right], channels)| {
            let ways = [(rows, [top, bottom]), (cols, [left, right])].map(|(more, padding)| {
                let way = Way { input: 1, taps, stride, dilation, padding };
                Way { input: way.extent().saturating_sub(padding[0] + padding[1]).max(1) + more, ..way }
            });
            (Frame { layout, rank: 2, ways }, channels)
        },
    )
}

/// Whole numbers that any order sums exactly.
fn number(seed: usize) -> impl Fn(Index) -> f64 + Copy {
    move |index| whole(seed, index, 255) - 127.0
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn floats_match_the_definition((frame, channels) in any_squares(), engine in 0..engines().len()) {
        let (case, threads) = (Case::new(frame, channels, 1, 1), Spawner::new(3));
        let product = Product::new().engine(&engines()[engine]).executor(&threads);
        let found = case.run::<f32, f32>(product, &case.filters(number(2)), number(1), |_| f64::NAN);
        assert_elements(case.y_sizes(), &found, |index| case.sum(index, number(1), number(2)), &case);
    }

    #[test]
    #[cfg(feature = "i8")]
    fn bytes_match_the_definition((frame, channels) in any_squares(), zero_point in -128..128, engine in 0..engines().len()) {
        let case = Case::new(frame, 15 + channels, 1, 1);
        let weights = case.weights::<i8>(number(2));
        let filters = Filters::from_integers(weights.view(Channels::First, 2), Quantization::NONE, case.groups, frame.window());
        let zero_points = [zero_point];
        let product = Product::new().engine(&engines()[engine]).input_quantization(Quantization { scales: &[1.0], zero_points: &zero_points });
        let found = case.run::<i8, f32>(product, &filters.unwrap(), number(1), |_| f64::NAN);
        let centred = |index| number(1)(index) - f64::from(zero_point);
        assert_elements(case.y_sizes(), &found, |index| case.sum(index, centred, number(2)), &case);
    }
}
