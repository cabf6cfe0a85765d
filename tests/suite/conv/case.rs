//! A convolution's shape, its definition, and a way to run it.

use itertools::iproduct;
use millstone::{Channels, Element, Filters, Product, Window};
use proptest::prelude::*;

use super::tensor::{Index, Storage, Tensor, any_layout, arranged};
use crate::support::hash;
use crate::support::matrix::Number;

/// A window's way along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub input: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: [usize; 2],
}

impl Way {
    pub const NONE: Self = Self::new(1, 1, 1, 0);

    pub const fn new(input: usize, taps: usize, stride: usize, padding: usize) -> Self {
        Self { input, taps, stride, dilation: 1, padding: [padding; 2] }
    }

    /// The image is grown until the window fits.
    pub fn any() -> impl Strategy<Value = Self> {
        let step = || prop_oneof![2 => Just(1), 1 => 2..4usize];
        let padding = prop::array::uniform2(prop_oneof![1 => Just(0), 2 => 0..4usize]);
        (1..13usize, 1..6usize, step(), step(), padding).prop_map(|(input, taps, stride, dilation, padding)| {
            let way = Self { input, taps, stride, dilation, padding };
            Self { input: input.max(way.extent().saturating_sub(padding[0] + padding[1])), ..way }
        })
    }

    pub fn extent(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    pub fn padded(&self) -> usize {
        self.padding[0] + self.input + self.padding[1]
    }

    /// The input under a tap of an output's window, unless that is padding.
    pub fn input_of(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.padding[0]).filter(|&input| input < self.input)
    }

    /// The input that a tap of a transposed convolution brings to an output.
    fn transposed_input_of(&self, output: usize, tap: usize) -> Option<usize> {
        let strides = (output + self.padding[0]).checked_sub(tap * self.dilation)?;
        (strides % self.stride == 0 && strides / self.stride < self.input).then_some(strides / self.stride)
    }
}

/// The layout and the ways of images of one or two dimensions.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub layout: Channels,
    pub rank: usize,
    pub ways: [Way; 2],
}

impl Frame {
    pub fn square(layout: Channels, way: Way) -> Self {
        Self { layout, rank: 2, ways: [way; 2] }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        (any_layout(), 0..8, Way::any(), Way::any()).prop_map(|(layout, kind, down, across)| match kind {
            0 => Self { layout, rank: 1, ways: [Way::NONE, Way { input: 4 * across.input, ..across }] },
            1 | 2 => Self { layout, rank: 2, ways: [down, across].map(|way| Way::new(way.input, 1, 1, 0)) },
            _ => Self { layout, rank: 2, ways: [down, across] },
        })
    }

    pub fn any_planes() -> impl Strategy<Value = Self> {
        (Way::any(), Way::any(), 0..80usize, any::<bool>()).prop_map(|(down, across, wider, is_small)| {
            let ways = [down, Way { input: across.input + wider, stride: across.stride.min(2), ..across }];
            let ways =
                ways.map(|way| if is_small { Way { taps: 3, dilation: 1, input: way.input + 2, ..way } } else { way });
            Self { layout: Channels::First, rank: 2, ways }
        })
    }

    pub fn list(&self, entry: impl Fn(&Way) -> usize) -> Vec<usize> {
        self.ways[2 - self.rank..].iter().map(entry).collect()
    }

    pub fn window(&self) -> Window {
        Window::new(self.layout)
            .strides(&self.list(|way| way.stride))
            .dilations(&self.list(|way| way.dilation))
            .padding(&self.list(|way| way.padding[0]), &self.list(|way| way.padding[1]))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub frame: Frame,
    pub images: usize,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    /// Present if it is transposed.
    pub output_padding: Option<[usize; 2]>,
    pub winograd: bool,
    pub x: Storage,
    pub y: Storage,
}

/// A seeded whole number under `range`.
pub fn whole(seed: usize, [a, b, c, d]: Index, range: u64) -> f64 {
    (hash(seed, a << 16 | b, c << 16 | d) % range) as f64
}

impl Case {
    pub fn new(frame: Frame, groups: usize, inputs: usize, outputs: usize) -> Self {
        let storage = Storage::dense(frame.layout);
        Self {
            frame,
            images: 1,
            groups,
            inputs,
            outputs,
            output_padding: None,
            winograd: false,
            x: storage,
            y: storage,
        }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let channels = prop_oneof![
            3 => (1..3usize, 1..20usize, 1..36usize),
            2 => (1..3usize, 40..70usize, 1..80usize),
            2 => (2..13usize, 1..8usize, 1..12usize),
            2 => (1..40usize, Just(1), Just(1)),
            1 => (1..20usize, Just(1), 2..10usize),
        ];
        (Frame::any(), 1..3usize, channels, Storage::any(), Storage::any()).prop_map(
            |(frame, images, channels, x, y)| Self {
                images,
                x,
                y,
                ..Self::new(frame, channels.0, channels.1, channels.2)
            },
        )
    }

    pub fn any_winograd() -> impl Strategy<Value = Self> {
        (Self::any(), 1..3usize, 16..36usize, 16..80usize).prop_map(|(case, groups, inputs, outputs)| {
            let ways = case.frame.ways.map(|way| Way {
                taps: 3,
                stride: 1,
                dilation: 1,
                input: way.input.clamp(3, 20),
                ..way
            });
            Self { frame: Frame { rank: 2, ways, ..case.frame }, groups, inputs, outputs, winograd: true, ..case }
        })
    }

    /// Depthwise, with rows that are contiguous and of a few vectors.
    pub fn any_planes() -> impl Strategy<Value = Self> {
        (Frame::any_planes(), 1..3usize, 1..5usize)
            .prop_map(|(frame, images, groups)| Self { images, ..Self::new(frame, groups, 1, 1) })
    }

    /// Dense, with such rows, no stride and few channels.
    pub fn any_shallow_planes() -> impl Strategy<Value = Self> {
        (Self::any_planes(), 1..4usize, 1..20usize).prop_map(|(mut case, inputs, outputs)| {
            case.frame.ways = case.frame.ways.map(|way| Way { stride: 1, ..way });
            Self { inputs, outputs, groups: case.groups.div_ceil(2), ..case }
        })
    }

    /// The padding is cut until some output is left.
    pub fn any_transposed() -> impl Strategy<Value = Self> {
        (Self::any(), 0..3usize, 0..3usize).prop_map(|(mut case, below, right)| {
            for way in &mut case.frame.ways {
                way.input = way.input.div_ceil(2);
                way.padding = way.padding.map(|side| side.min(((way.input - 1) * way.stride + way.extent() - 1) / 2));
            }
            Self { output_padding: Some([below * (case.frame.rank - 1), right]), ..case }
        })
    }

    pub fn x_sizes(&self) -> Index {
        [self.images, self.groups * self.inputs, self.frame.ways[0].input, self.frame.ways[1].input]
    }

    pub fn y_sizes(&self) -> Index {
        let [rows, cols] = [0, 1].map(|axis| match (self.frame.ways[axis], self.output_padding) {
            (way, None) => (way.padded() - way.extent()) / way.stride + 1,
            (way, Some(extra)) => {
                (way.input - 1) * way.stride + way.extent() + extra[axis] - way.padding[0] - way.padding[1]
            }
        });
        [self.images, self.groups * self.outputs, rows, cols]
    }

    pub fn weights<T: Number>(&self, value: impl Fn(Index) -> f64) -> Tensor<T> {
        let (all, own) =
            if self.output_padding.is_some() { (self.inputs, self.outputs) } else { (self.outputs, self.inputs) };
        Tensor::new([self.groups * all, own, self.frame.ways[0].taps, self.frame.ways[1].taps], self.y, value)
    }

    pub fn filters(&self, value: impl Fn(Index) -> f64) -> Filters {
        let (weights, window) = (self.weights(value), self.frame.window());
        let weights = weights.view(Channels::First, self.frame.rank);
        match self.output_padding {
            None if self.winograd => Filters::winograd(weights, self.groups, window).unwrap(),
            None => Filters::new(weights, self.groups, window).unwrap(),
            Some(extra) => Filters::transposed(weights, self.groups, window, &extra[2 - self.frame.rank..]).unwrap(),
        }
    }

    /// An output's sum, by the definition.
    pub fn sum(
        &self,
        [image, channel, row, col]: Index,
        x: impl Fn(Index) -> f64,
        weight: impl Fn(Index) -> f64,
    ) -> f64 {
        let ([down, across], transposed) = (self.frame.ways, self.output_padding.is_some());
        let input_of = if transposed { Way::transposed_input_of } else { Way::input_of };
        let mut sum = 0.0;
        for (tap_row, tap_col) in iproduct!(0..down.taps, 0..across.taps) {
            let Some((row, col)) = input_of(&down, row, tap_row).zip(input_of(&across, col, tap_col)) else { continue };
            for own in 0..self.inputs {
                let input = channel / self.outputs * self.inputs + own;
                let (first, second) = if transposed { (input, channel % self.outputs) } else { (channel, own) };
                sum += x([image, input, row, col]) * weight([first, second, tap_row, tap_col]);
            }
        }
        sum
    }

    /// The output, which held `old` before.
    pub fn run<X: Number, Y: Number + Element<Epilogue = f32>>(
        &self,
        product: Product<'_>,
        filters: &Filters,
        x: impl Fn(Index) -> f64,
        old: impl Fn(Index) -> f64,
    ) -> Vec<f64> {
        let Frame { layout, rank, .. } = self.frame;
        let dims = filters.output_dims(&arranged(layout, rank, self.x_sizes())).unwrap();
        assert_eq!(dims, arranged(layout, rank, self.y_sizes()));
        let (x, mut y) = (Tensor::<X>::new(self.x_sizes(), self.x, x), Tensor::<Y>::new(self.y_sizes(), self.y, old));
        product.convolve(x.view(layout, rank), filters, y.view_mut(layout, rank)).unwrap();
        y.into_elements()
    }
}
