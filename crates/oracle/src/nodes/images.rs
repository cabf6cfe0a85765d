//! Convolution and pooling.

use anyhow::{Result, ensure};
use millstone::{Channels, Filters, Pooling, Product, Same, Step, TensorMut, Weight, Window};
use safetensors::Dtype;
use serde::Deserialize;

use crate::tensors::{Output, Stored, Tensors, with_type};
use crate::weights::Affine;

#[derive(Deserialize)]
struct Frame {
    /// Whether channels come last.
    last: bool,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    padding: [Vec<usize>; 2],
    same: Option<String>,
}

impl Frame {
    fn layout(&self) -> Channels {
        if self.last { Channels::Last } else { Channels::First }
    }

    fn window(&self) -> Window {
        let window = Window::new(self.layout()).strides(&self.strides).dilations(&self.dilations);
        match self.same.as_deref() {
            Some("Upper") => window.same_padding(Same::Upper),
            Some(_) => window.same_padding(Same::Lower),
            None => window.padding(&self.padding[0], &self.padding[1]),
        }
    }
}

fn output<'a, Y: Output>(y: &'a mut [Y], found: Vec<usize>, expected: &[usize]) -> Result<TensorMut<'a, Y>> {
    ensure!(found == expected, "the output's dimensions are {found:?}, not {expected:?}");
    Ok(TensorMut::new(y, expected)?)
}

#[derive(Deserialize)]
pub struct Convolution {
    x: String,
    weights: String,
    bias: Option<String>,
    window: Frame,
    groups: usize,
    /// Present if it is transposed.
    output_padding: Option<Vec<usize>>,
    /// Of the weights, if they are integers.
    quantization: Option<Affine>,
    input: Option<Affine>,
    output: Option<(f32, i32)>,
}

impl Convolution {
    pub fn run<Y: Output>(&self, tensors: &Tensors<'_>, y: &mut [Y], dims: &[usize]) -> Result<()> {
        let filters = self.filters(tensors)?;
        let bias = self.bias.as_ref().filter(|_| self.quantization.is_none());
        let bias = bias.map(|name| tensors.get::<f32>(name)).transpose()?;
        let steps = bias.as_deref().map(|bias| Step::Add(self.window.layout().per_channel(bias)));
        let mut product = Product::new().epilogue(steps.as_slice());
        if let Some(input) = &self.input {
            product = product.input_quantization(input.view());
        }
        if let Some((scale, zero_point)) = self.output {
            product = product.output_quantization(scale, zero_point);
        }
        with_type!(tensors.dtype(&self.x)?, X => {
            let x = tensors.load::<X>(&self.x)?;
            Ok(product.convolve(x.tensor()?, &filters, output(y, filters.output_dims(&x.dims)?, dims)?)?)
        })
    }

    fn filters(&self, tensors: &Tensors<'_>) -> Result<Filters> {
        match (&self.quantization, tensors.dtype(&self.weights)?) {
            (Some(quantization), Dtype::I8) => self.integer_filters::<i8>(tensors, quantization),
            (Some(quantization), _) => self.integer_filters::<u8>(tensors, quantization),
            (None, _) => {
                let (weights, window) = (tensors.load(&self.weights)?, self.window.window());
                Ok(match &self.output_padding {
                    Some(padding) => Filters::transposed(weights.tensor()?, self.groups, window, padding),
                    None => Filters::new(weights.tensor()?, self.groups, window),
                }?)
            }
        }
    }

    fn integer_filters<T: Stored + Weight>(&self, tensors: &Tensors<'_>, quantization: &Affine) -> Result<Filters> {
        let weights = tensors.load::<T>(&self.weights)?;
        let filters =
            Filters::from_integers(weights.tensor()?, quantization.view(), self.groups, self.window.window())?;
        let Some(bias) = &self.bias else { return Ok(filters) };
        Ok(filters.with_integer_bias(&tensors.get(bias)?)?)
    }
}

#[derive(Deserialize)]
pub struct Pool {
    x: String,
    max: bool,
    /// Absent if it is global.
    size: Option<Vec<usize>>,
    window: Frame,
    ceil_mode: bool,
    count_padding: bool,
}

impl Pool {
    pub fn run<T: Output>(&self, tensors: &Tensors<'_>, y: &mut [T], dims: &[usize]) -> Result<()> {
        let pooling = match (&self.size, self.max) {
            (Some(size), true) => Pooling::max(size, self.window.window()),
            (Some(size), false) => Pooling::average(size, self.window.window()),
            (None, true) => Pooling::global_max(self.window.layout()),
            (None, false) => Pooling::global_average(self.window.layout()),
        };
        let (pooling, x) =
            (pooling.ceil_mode(self.ceil_mode).count_padding(self.count_padding), tensors.load(&self.x)?);
        let y = output(y, pooling.output_dims(&x.dims)?, dims)?;
        Ok(pooling.run(x.tensor()?, y)?)
    }
}
