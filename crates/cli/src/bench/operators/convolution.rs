//! Layers of ResNet and MobileNet with a bias and ReLU, in both layouts.

use std::rc::Rc;

use anyhow::Result;
use fastrand::Rng;
use itertools::iproduct;
use millstone::{Channels, Filters, Product, Step, TensorMut, TensorRef, Window};

use super::{Case, random};

/// On square images, padded by half of the kernel.
#[derive(Clone, Copy)]
struct Layer {
    side: usize,
    inputs: usize,
    outputs: usize,
    kernel: usize,
    stride: usize,
    groups: usize,
}

const LAYERS: &[Layer] = &[
    Layer { side: 224, inputs: 3, outputs: 64, kernel: 7, stride: 2, groups: 1 },
    Layer { side: 28, inputs: 128, outputs: 128, kernel: 3, stride: 1, groups: 1 },
    Layer { side: 14, inputs: 96, outputs: 576, kernel: 1, stride: 1, groups: 1 },
    Layer { side: 28, inputs: 192, outputs: 192, kernel: 3, stride: 1, groups: 192 },
];

pub fn cases(rng: &mut Rng) -> Result<Vec<Case>> {
    iproduct!(LAYERS, [Channels::First, Channels::Last]).map(|(&layer, layout)| case(layer, layout, rng)).collect()
}

fn case(
    layer @ Layer { side, inputs, outputs, kernel, stride, groups }: Layer,
    layout: Channels,
    rng: &mut Rng,
) -> Result<Case> {
    let (depth, pad) = (inputs / groups * kernel * kernel, [kernel / 2; 2]);
    let (x, bias) = (random(inputs * side * side, 1.0, rng), random(outputs, 1.0, rng));
    let weights = random(outputs * depth, 3.0 / (depth as f32).sqrt(), rng);
    let window = Window::new(layout).strides(&[stride; 2]).padding(&pad, &pad);
    let filters = Filters::new(TensorRef::new(&weights, &[outputs, inputs / groups, kernel, kernel])?, groups, window)?;
    let (dims, layout_name) = match layout {
        Channels::First => ([1, inputs, side, side], "NCHW"),
        Channels::Last => ([1, side, side, inputs], "NHWC"),
    };
    let (output_dims, own) = (filters.output_dims(&dims)?, [x.clone(), weights, bias.clone()]);
    let count = output_dims.iter().product();
    Ok(Case {
        operator: format!("{} {kernel}x{kernel}, {layout_name}", if groups > 1 { "depthwise" } else { "convolution" }),
        shape: format!("{inputs}x{side}x{side} to {outputs}x{0}x{0}", side / stride),
        operations: Some(2 * count * depth),
        outputs: count,
        reference: Box::new(move |place| layer.output(layout, &own, place)),
        run: Box::new(move |bench, y| {
            let steps = [Step::Add(layout.per_channel(&bias)), Step::Relu];
            let product = Product::new().engine(bench.engine).executor(bench.pool).epilogue(&steps);
            product.convolve(TensorRef::new(&x, &dims)?, &filters, TensorMut::new(y, &output_dims)?)
        }),
    })
}

impl Layer {
    fn output(self, layout: Channels, [x, weights, bias]: &[Rc<[f32]>; 3], place: usize) -> f64 {
        let Self { side, inputs, outputs, kernel, stride, groups } = self;
        let (across, per_group) = (side / stride, inputs / groups);
        let (channel, pixel, [channel_step, pixel_step]) = match layout {
            Channels::First => (place / across.pow(2), place % across.pow(2), [side * side, 1]),
            Channels::Last => (place % outputs, place / outputs, [1, inputs]),
        };
        let under = |at: usize, tap: usize| (at * stride + tap).checked_sub(kernel / 2).filter(|&at| at < side);
        let taps = iproduct!(0..per_group, 0..kernel, 0..kernel).zip(&weights[channel * per_group * kernel * kernel..]);
        let terms = taps.filter_map(|((input, down, right), &weight)| {
            let source = under(pixel / across, down)? * side + under(pixel % across, right)?;
            let input = channel / (outputs / groups) * per_group + input;
            Some(f64::from(weight) * f64::from(x[input * channel_step + source * pixel_step]))
        });
        (terms.sum::<f64>() + f64::from(bias[channel])).max(0.0)
    }
}
