//! Averages and depthwise filters whose windows are summed in pieces.

use itertools::iproduct;
use millstone::{Channels, Pooling, Product, Step, TensorMut, TensorRef, Window};
use proptest::prelude::*;

use super::case::{Case, Frame, Way, whole};
use super::pooling::{self, Kind};
use super::tensor::{Index, Storage, any_layout, assert_elements, indices};
use crate::support::{Spawner, cases, engine, engines, sample};

/// Windows of over 1,024 taps that are square, long or tall. Some leave a last piece of one tap, or of 3 x 3.
fn any_frame() -> impl Strategy<Value = Frame> {
    let taps = prop::sample::select(&[[33, 33], [40, 70], [1, 1025], [2, 2100], [344, 3], [1030, 1]][..]);
    let step = || prop_oneof![3 => Just(1), 1 => 2..4usize];
    let side = || prop_oneof![Just(0), 0..4usize, 0..1500usize];
    let way = |more| (step(), step(), [side(), side()], 0..more);
    (any_layout(), taps, [way(3usize), way(40)]).prop_map(|(layout, taps, ways)| {
        let ways = [0, 1].map(|axis| {
            let (stride, dilation, padding, more) = ways[axis];
            let way = Way { input: 0, taps: taps[axis], stride, dilation, padding };
            let way = Way { padding: padding.map(|side| side % (way.extent() / 2 + 3)), ..way };
            Way { input: (way.extent() + more).saturating_sub(way.padded()).max(1), ..way }
        });
        Frame { layout, rank: 2, ways }
    })
}

fn any_channels() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 1..4usize, 1 => Just(17)]
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn averages_are_right_and_have_the_same_bits_in_any_layout(
        (frame, channels, ceil) in (any_frame(), any_channels(), any::<bool>()),
        kind in prop::sample::select(&[Kind::Average, Kind::PaddedAverage][..]),
        storage in [Storage::any(), Storage::any()],
        other in 0..engines().len(),
    ) {
        let case = pooling::Case { frame, kind, ceil, images: 1, channels, storage };
        let expected = case.check_roughly(case.pooling());
        for order in [Channels::First, Channels::Last] {
            let case = pooling::Case { storage: [Storage::dense(order); 2], ..case };
            let found = case.check_roughly(case.pooling().engine(&engines()[other]));
            assert!(found.iter().zip(&expected).all(|(a, b)| a == b || a.is_nan() && b.is_nan()), "{case:?}");
        }
    }

    #[test]
    fn depthwise_filters_match_the_definition(
        (frame, channels, outputs) in (any_frame(), any_channels(), prop_oneof![3 => Just(1), 1 => Just(2)]),
        storage in prop::option::of([Storage::any(), Storage::any()]),
        engine in 0..engines().len(),
    ) {
        let [x, y] = storage.unwrap_or([Storage::dense(frame.layout); 2]);
        let (case, threads) = (Case { x, y, ..Case::new(frame, channels, 1, outputs) }, Spawner::new(3));
        let number = |seed| move |index: Index| whole(seed, index, 15) - 7.0;
        let bias: Vec<_> = (0..channels * outputs).map(|channel| channel as f32 + 1.0).collect();
        let steps = [Step::Add(frame.layout.per_channel(&bias)), Step::Relu];
        let product = Product::new().engine(&engines()[engine]).executor(&threads).epilogue(&steps);
        let found = case.run::<f32, f32>(product, &case.filters(number(2)), number(1), |_| f64::NAN);
        let expected = |index: Index| (case.sum(index, number(1), number(2)) + f64::from(bias[index[1]])).max(0.0);
        assert_elements(case.y_sizes(), &found, expected, &case);
    }
}

#[test]
fn a_large_average_with_no_padding_has_the_same_bits_in_any_layout() {
    // The last piece has whole rows, a few taps of a row, and a few rows of one tap.
    let shapes = [([130, 131], 0), ([129, 128], 18), ([2, 16_390], 0), ([16_387, 1], 0)];
    for ([rows, cols], more) in sample(shapes) {
        let ways = [Way::new(rows, rows, 1, 0), Way::new(cols + more, cols, 1, 0)];
        let run = |layout, gap, engine| {
            let storage = [Storage { gaps: [0, 0, gap, 0], ..Storage::dense(layout) }, Storage::dense(layout)];
            let frame = Frame { layout, rank: 2, ways };
            let case = pooling::Case { frame, kind: Kind::Average, ceil: false, images: 2, channels: 3, storage };
            case.check_roughly(case.pooling().engine(engine))
        };
        let expected = run(Channels::First, 0, engine());
        for (layout, gap, engine) in sample(iproduct!([Channels::Last, Channels::First], 0..2, engines())) {
            assert_eq!(run(layout, gap, engine), expected, "{ways:?}, {layout:?}, gap {gap}");
        }
    }
}

#[test]
fn averages_of_huge_values_do_not_overflow() {
    // Sums of these are exact. The second channel is huge, and the third has an infinity.
    let value = |index: Index| match (index, whole(1, index, 400) - 144.0) {
        ([_, 1, ..], value) => value * 2f64.powi(120),
        ([_, 2, 1, 1], _) => f64::INFINITY,
        (_, value) => value,
    };
    let ways = [Way::new(3, 3, 1, 0), Way::new(7, 7, 1, 0), Way::new(140, 140, 1, 0), Way::new(34, 33, 2, 1)];
    for (way, layout, engine) in sample(iproduct!(ways, [Channels::First, Channels::Last], engines())) {
        let (frame, storage) = (Frame::square(layout, way), [Storage::dense(layout); 2]);
        let channels = if way.taps == 7 { 40 } else { 3 };
        let case = pooling::Case { frame, kind: Kind::PaddedAverage, ceil: false, images: 2, channels, storage };
        let pooling = if way.input == way.taps { Pooling::global_average(layout) } else { case.pooling() };
        for (index, found) in indices(case.y_sizes()).zip(case.run::<f32>(pooling.engine(engine), value)) {
            let expected = case.expected(index, value);
            assert!(
                found == expected || (found / expected - 1.0).abs() < 1e-6,
                "{found} is not {expected}, in {case:?}"
            );
        }
    }
}

#[test]
fn vast_padding_takes_no_time() {
    let vast = isize::MAX as usize / 32;
    let window = Window::new(Channels::Last).strides(&[vast]).padding(&[2 * vast], &[2 * vast]);
    let mut y = [0.0f32; 3];
    let views = (TensorRef::new(&[1.0, 3.0], &[1, 2, 1]).unwrap(), TensorMut::new(&mut y, &[1, 3, 1]).unwrap());
    Pooling::average(&[2 * vast + 1], window).run(views.0, views.1).unwrap();
    assert_eq!(y, [1.0, 2.0, 2.0]);
}
