//! Pooling against its definition.

use itertools::iproduct;
use millstone::{Channels, Error, Pooling, Same, Scratch, TensorMut, TensorRef, Window};
use proptest::prelude::*;

use super::case::{Frame, Way, whole};
use super::depthwise::any_squares;
use super::tensor::{Index, Storage, Tensor, arranged, assert_elements, indices};
use crate::support::matrix::Number;
use crate::support::{Spawner, cases, engines, sample};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Max,
    Average,
    PaddedAverage,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub frame: Frame,
    pub kind: Kind,
    pub ceil: bool,
    pub images: usize,
    pub channels: usize,
    pub storage: [Storage; 2],
}

impl Case {
    fn output(&self, way: Way) -> usize {
        let strides = (way.padded() as f64 - way.extent() as f64) / way.stride as f64;
        let last = if self.ceil { strides.ceil() } else { strides.floor() } as usize;
        if self.ceil && last * way.stride >= way.padding[0] + way.input { last } else { last + 1 }
    }

    pub fn expected(&self, [image, channel, row, col]: Index, x: impl Fn(Index) -> f64) -> f64 {
        let [down, across] = self.frame.ways;
        let taps = || iproduct!(0..down.taps, 0..across.taps);
        let value = |(i, j)| Some(x([image, channel, down.input_of(row, i)?, across.input_of(col, j)?]));
        let values = taps().filter_map(value);
        let is_within = |way: Way, output: usize, tap: usize| output * way.stride + tap * way.dilation < way.padded();
        let count = match self.kind {
            Kind::Max => return values.fold(f64::NEG_INFINITY, |max, x| if x > max || x.is_nan() { x } else { max }),
            Kind::Average => values.clone().count(),
            Kind::PaddedAverage => {
                taps().filter(|&(i, j)| is_within(down, row, i) && is_within(across, col, j)).count()
            }
        };
        values.sum::<f64>() / count as f64
    }

    pub fn pooling<'a>(&self) -> Pooling<'a> {
        let new = if self.kind == Kind::Max { Pooling::max } else { Pooling::average };
        let pooling = new(&self.frame.list(|way| way.taps), self.frame.window());
        pooling.ceil_mode(self.ceil).count_padding(self.kind == Kind::PaddedAverage)
    }

    fn check<T: Number>(&self, pooling: Pooling<'_>) {
        let value = |index: Index| match whole(1, index, 256) {
            0.0 if index[1] == 1 => T::nearest(f64::NAN).value(),
            value => T::nearest(value - 128.0).value(),
        };
        let found = self.run::<T>(pooling, value);
        assert_elements(self.y_sizes(), &found, |index| T::nearest(self.expected(index, value)).value(), self);
    }

    /// For an average whose pieces each round.
    pub fn check_roughly(&self, pooling: Pooling<'_>) -> Vec<f64> {
        let value = |index: Index| f64::from(whole(1, index, 1 << 24) as f32 / (1 << 24) as f32);
        let found = self.run::<f32>(pooling, value);
        for (index, found) in indices(self.y_sizes()).zip(&found) {
            let expected = self.expected(index, value);
            let is_near = (found - expected).abs() <= 2e-6 * expected || found.is_nan() && expected.is_nan();
            assert!(is_near, "{index:?} is {found}, not {expected}, in {self:?}");
        }
        found
    }

    pub fn y_sizes(&self) -> Index {
        [self.images, self.channels, self.output(self.frame.ways[0]), self.output(self.frame.ways[1])]
    }

    pub fn run<T: Number>(&self, pooling: Pooling<'_>, value: impl Fn(Index) -> f64) -> Vec<f64> {
        let Frame { layout, rank, ways: [down, across] } = self.frame;
        let (x_sizes, y_sizes) = ([self.images, self.channels, down.input, across.input], self.y_sizes());
        assert_eq!(pooling.output_dims(&arranged(layout, rank, x_sizes)).unwrap(), arranged(layout, rank, y_sizes));
        let (x, mut y) =
            (Tensor::<T>::new(x_sizes, self.storage[0], value), Tensor::<T>::new(y_sizes, self.storage[1], |_| 9.0));
        let (threads, mut scratch) = (Spawner::new(3), Scratch::new());
        pooling.executor(&threads).scratch(&mut scratch).run(x.view(layout, rank), y.view_mut(layout, rank)).unwrap();
        assert!(scratch.bytes() <= threads.most_used() * Scratch::MAX_BYTES_PER_THREAD);
        y.into_elements()
    }
}

pub fn any_case() -> impl Strategy<Value = Case> {
    let kind = prop::sample::select(&[Kind::Max, Kind::Average, Kind::PaddedAverage][..]);
    (Frame::any(), kind, any::<bool>(), 1..3usize, 1..80usize, [Storage::any(), Storage::any()]).prop_map(
        |(frame, kind, ceil, images, channels, storage)| Case { frame, kind, ceil, images, channels, storage },
    )
}

/// A window that is longer than its padded image by less than a stride.
fn any_overhanging_way() -> impl Strategy<Value = Way> {
    (2..8usize, 2..5usize, 1..4usize, [0..3usize, 0..3usize], 0..3usize).prop_map(
        |(taps, stride, dilation, padding, overhang)| {
            let way = Way { input: 0, taps, stride, dilation, padding };
            let padded = way.extent().saturating_sub(1 + overhang % (stride - 1));
            Way { input: padded.saturating_sub(way.padded()).max(1), ..way }
        },
    )
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn floats_match_the_definition(case in any_case(), engine in 0..engines().len()) {
        case.check::<f32>(case.pooling().engine(&engines()[engine]));
    }

    #[test]
    fn planes_match_the_definition(case in any_case(), frame in Frame::any_planes(), engine in 0..engines().len()) {
        let case = Case { frame, channels: 3, storage: [Storage::dense(frame.layout); 2], ..case };
        case.check::<f32>(case.pooling().engine(&engines()[engine]));
    }

    #[test]
    fn squares_match_the_definition(case in any_case(), (frame, channels) in any_squares(), engine in 0..engines().len()) {
        let case = Case { frame, channels, storage: [Storage::dense(frame.layout); 2], ..case };
        case.check::<f32>(case.pooling().engine(&engines()[engine]));
    }

    #[test]
    fn ceil_mode_takes_images_smaller_than_the_window(
        case in any_case(),
        small in [any_overhanging_way(), any_overhanging_way()],
        (axes, wider, is_square, is_dense) in (1..4usize, 0..60usize, any::<bool>(), any::<bool>()),
        engine in 0..engines().len(),
    ) {
        let mut case = Case { ceil: true, ..case };
        for axis in 2 - case.frame.rank..2 {
            let way = small[if is_square { 0 } else { axis }];
            case.frame.ways[axis] = if axes >> axis & 1 == 1 { way } else { Way { input: way.input + wider, ..way } };
        }
        if is_dense {
            case.storage = [Storage::dense(case.frame.layout); 2];
        }
        case.check::<f32>(case.pooling().engine(&engines()[engine]));
        let case = Case { kind: Kind::Max, ..case };
        case.check::<i8>(case.pooling().engine(&engines()[engine]));
    }

    #[test]
    fn bytes_match_the_definition(case in any_case(), signed: bool) {
        let case = Case { kind: Kind::Max, ..case };
        if signed { case.check::<i8>(case.pooling()) } else { case.check::<u8>(case.pooling()) }
    }
}

#[test]
fn ceil_mode_gives_the_sizes_of_onnx() {
    let window = Window::new(Channels::First);
    let dims = |taps: &[usize], window, x: &[usize]| Pooling::max(taps, window).ceil_mode(true).output_dims(x);
    assert_eq!(dims(&[3, 3], window.strides(&[2, 2]), &[1, 1, 2, 9]).unwrap(), [1, 1, 1, 4]);
    assert_eq!(dims(&[2], window.strides(&[2]).padding(&[1], &[1]), &[1, 1, 9]).unwrap(), [1, 1, 5]);
    assert_eq!(dims(&[2], window.strides(&[2]).padding(&[0], &[2]), &[1, 1, 4]).unwrap(), [1, 1, 2]);
    assert_eq!(dims(&[1], window.strides(&[3]).same_padding(Same::Upper), &[1, 1, 5]).unwrap(), [1, 1, 2]);
    assert_eq!(dims(&[3], window.strides(&[2]), &[1, 1, 1]), Err(Error::WindowTooLarge { window: 3, padded: 1 }));
}

#[test]
fn global_pooling_takes_whole_images_of_any_size() {
    let sizes = [(1, 5), (7, 530), (300, 17), (1030, 2)];
    for (layout, (side, channels)) in sample(iproduct!([Channels::First, Channels::Last], sizes)) {
        let (frame, storage) = (Frame::square(layout, Way::new(side, side, 1, 0)), [Storage::dense(layout); 2]);
        let case = Case { frame, kind: Kind::Max, ceil: false, images: 1, channels, storage };
        case.check::<f32>(Pooling::global_max(layout));
        Case { kind: Kind::Average, ..case }.check_roughly(Pooling::global_average(layout));
    }
}

#[test]
fn a_wide_average_is_sixteen_chains_in_every_layout_and_image() {
    let value = |index: Index| f64::from((whole(3, index, 1 << 30) / f64::from(1 << 29) - 1.0) as f32);
    let shapes = [(6, 6, 1, 140), (19, 19, 1, 5), (7, 40, 1, 2), (6, 21, 3, 50)];
    for (layout, (taps, side, stride, channels), gap) in
        sample(iproduct!([Channels::First, Channels::Last], shapes, 0..2))
    {
        let frame = Frame::square(layout, Way::new(side, taps, stride, 0));
        let storage = [Storage { gaps: [0, 0, gap, 0], ..Storage::dense(layout) }, Storage::dense(layout)];
        let case = Case { frame, kind: Kind::Average, ceil: false, images: 1, channels, storage };
        let y_sizes = [1, channels, case.output(frame.ways[0]), case.output(frame.ways[1])];
        let expected = |[_, channel, row, col]: Index| {
            let mut chains = [0.0f32; 16];
            for tap in 0..taps * taps {
                chains[tap % 16] += value([0, channel, row * stride + tap / taps, col * stride + tap % taps]) as f32;
            }
            for (half, chain) in [8, 4, 2, 1].into_iter().flat_map(|half| (0..half).map(move |chain| (half, chain))) {
                chains[chain] += chains[chain + half];
            }
            f64::from(chains[0] / (taps * taps) as f32)
        };
        let x = Tensor::<f32>::new([1, channels, side, side], storage[0], value);
        for engine in engines() {
            let mut y = Tensor::<f32>::new(y_sizes, storage[1], |_| 9.0);
            case.pooling().engine(engine).run(x.view(layout, 2), y.view_mut(layout, 2)).unwrap();
            assert_elements(y_sizes, &y.into_elements(), expected, &case);
        }
    }
}

#[test]
fn the_greatest_of_zeros_is_plus_zero() {
    for (layout, engine) in iproduct!([Channels::First, Channels::Last], engines()) {
        let (x, mut y) = ([-0.0f32; 2 * 5 * 5], [1.0f32; 2]);
        let [x_dims, y_dims] = [5, 1].map(|side| arranged(layout, 2, [1, 2, side, side]));
        let views = (TensorRef::new(&x, &x_dims).unwrap(), TensorMut::new(&mut y, &y_dims).unwrap());
        Pooling::global_max(layout).engine(engine).run(views.0, views.1).unwrap();
        assert_eq!(y.map(f32::to_bits), [0; 2]);
    }
}

#[test]
fn planes_may_end_in_a_vector_of_only_padding() {
    let ways = [Way::new(4, 1, 1, 0), Way { padding: [2, 3], ..Way::new(13, 2, 1, 0) }];
    let (frame, storage) = (Frame { layout: Channels::First, rank: 2, ways }, [Storage::dense(Channels::First); 2]);
    for (kind, engine) in iproduct!([Kind::Max, Kind::Average, Kind::PaddedAverage], engines()) {
        let case = Case { frame, kind, ceil: false, images: 1, channels: 2, storage };
        case.check::<f32>(case.pooling().engine(engine));
    }
}
