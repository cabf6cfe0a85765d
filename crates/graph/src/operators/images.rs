//! Convolution and pooling. Inputs may lie in any order, and outputs are stored with their channels last.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use millstone::inventory::Operation;
use millstone::{FilterSpec, Filters, Pooling, Quantization, Window};

use super::context::{Call, Context, Stage};
use super::epilogue::Epilogue;
use super::expansion::Bands;
use super::linear::zero_points;
use super::{Arithmetic, Op};
use crate::tensor::{Dims, Layout, Tensor, Type, with_type};

/// The options of a convolution.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// For channels that come last.
    pub window: Window,
    /// The channels on both sides are in so many groups.
    pub groups: usize,
    /// Present if it is transposed.
    pub output_padding: Option<Vec<usize>>,
}

impl Convolution {
    /// The sizes of its filters for weights of this shape, if millstone takes them.
    pub fn spec(&self, weights: &[usize]) -> Result<FilterSpec> {
        Ok(match &self.output_padding {
            Some(padding) => FilterSpec::transposed(weights, self.groups, self.window, padding)?,
            None => FilterSpec::new(weights, self.groups, self.window)?,
        })
    }

    /// For the inputs after the first. 8-bit sums get these scales.
    pub(crate) fn pack(
        &self,
        inputs: &[Option<&Tensor>],
        scales: Option<&[f32]>,
        allows_winograd: bool,
    ) -> Result<Convolve> {
        let (cx, window, groups) = (Context::detached(), self.window, self.groups);
        let inputs = Call::new(&cx, inputs);
        let weights = cx.strided(inputs.input(0)?)?;
        let filters = match &self.output_padding {
            Some(padding) => Filters::transposed(weights.view()?, groups, window, padding)?,
            None if weights.kind().is_byte() => {
                let quantization =
                    Quantization { scales: scales.unwrap_or(&[1.0]), zero_points: &inputs.input(2)?.numbers()? };
                let filters = with_type!(weights.kind(), W in [u8, i8], {
                    Filters::from_integers(weights.view::<W>()?, quantization, groups, window)?
                });
                let bias = inputs.optional(3).map(Tensor::numbers).transpose()?;
                bias.iter().try_fold(filters, |filters, bias| filters.with_integer_bias(bias))?
            }
            None if allows_winograd => Filters::winograd(weights.view()?, groups, window)?,
            None => Filters::new(weights.view()?, groups, window)?,
        };
        let is_depthwise = groups > 1 && weights.dims()[1] == 1;
        let is_dense = window.strides_and_dilations()[0] == [1; 2] && window.fixed_padding() == Some([[0; 2]; 2]);
        let is_pointwise = weights.dims()[2..] == [1, 1] && is_dense && self.output_padding.is_none();
        Ok(Convolve { filters: filters.into(), is_depthwise, is_pointwise })
    }

    /// These weights for an [expansion](super::Expansion), if each filter has a channel of its own.
    pub(crate) fn in_bands(&self, weights: &Tensor) -> Result<Option<Bands>> {
        let (&[filters, 1, taps, _], Some([[top, left], [_, right]]), None) =
            (weights.dims(), self.window.fixed_padding(), &self.output_padding)
        else {
            return Ok(None);
        };
        let [[stride, _], [dilation, _]] = self.window.strides_and_dilations();
        let pack = || {
            let unpadded = Self { window: self.window.padding(&[0, left], &[0, right]), ..self.clone() };
            let filters = unpadded.pack(&[Some(weights)], None, false)?.filters;
            Ok(Bands { filters, stride, extent: (taps - 1) * dilation + 1, top })
        };
        (filters == self.groups).then(pack).transpose()
    }
}

/// NCHW images as NHWC ones.
pub fn channels_last(cx: &Context<'_>, x: &Tensor) -> Result<Tensor> {
    ensure!(x.rank() > 2, "images have at least 3 axes, not {}", x.rank());
    cx.strided(&cx.permuted(x, &[0].into_iter().chain(2..x.rank()).chain([1]).collect::<Dims>())?)
}

/// The NCHW view of dense NHWC images of these dimensions.
pub fn channels_first(dims: &[usize]) -> Result<Layout> {
    let last = dims.len() - 1;
    Layout::dense(dims).permuted(&[0, last].into_iter().chain(1..last).collect::<Dims>()).context("it is dense")
}

/// For 8 bits, the third input is the images' zero point.
#[derive(Clone, Debug)]
pub struct Convolve {
    pub filters: Arc<Filters>,
    is_depthwise: bool,
    /// Whether it makes each pixel from that of the input alone, in an image of two dimensions.
    pub is_pointwise: bool,
}

impl Convolve {
    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        let x = channels_last(call.cx, call.input(0)?)?;
        let dims = self.filters.output_dims(x.dims())?;
        let frame = [dims[0], dims[1..dims.len() - 1].iter().product(), dims[dims.len() - 1]];
        let zero_points = x.kind().is_byte().then(|| zero_points(call.input(2)?)).transpose()?;
        let kind = if zero_points.is_some() { Type::I32 } else { Type::F32 };
        let epilogue = Epilogue::new(call.stages, kind, channels_first(&dims)?, &frame);
        call.cx.note_routines(self.is_depthwise.then_some(Operation::Depthwise));
        epilogue.run_product(call, "Conv", |product, y| {
            let scales = &[epilogue.sum_scale];
            let input = zero_points.as_deref().map(|zero_points| Quantization { scales, zero_points });
            let product = input.into_iter().fold(product, |product, input| product.input_quantization(input));
            with_type!(x.kind(), X in [f32, u8, i8], with_type!(y.kind(), Y in [f32, i32, u8, i8], {
                Ok(product.convolve(x.view::<X>()?, &self.filters, y.part_mut::<Y>(&Layout::dense(&dims))?)?)
            }))
        })
    }
}

/// What is taken of each window. Its channels come last, and with `ceil` its last place may overhang.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "they are millstone's own")]
pub enum Pooled {
    Max {
        size: Vec<usize>,
        window: Window,
        ceil: bool,
    },
    /// With `counts_overhang`, a window that is larger than the padded image is still divided by its whole size.
    Mean {
        size: Vec<usize>,
        window: Window,
        ceil: bool,
        counts_padding: bool,
        counts_overhang: bool,
    },
}

impl Pooled {
    /// A length that any window fits.
    pub(crate) const LONG: usize = 1 << 16;

    /// millstone's options.
    pub fn pooling<'a>(&self) -> Pooling<'a> {
        match self {
            Self::Max { size, window, ceil } => Pooling::max(size, *window).ceil_mode(*ceil),
            Self::Mean { size, window, ceil, counts_padding, .. } => {
                Pooling::average(size, *window).ceil_mode(*ceil).count_padding(*counts_padding)
            }
        }
    }

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        let (cx, x) = (call.cx, channels_last(call.cx, call.input(0)?)?);
        if self.pooling().output_dims(x.dims()).is_ok() {
            return self.pool(cx, &x, self.pooling());
        }
        // ONNX Runtime lets a first window overhang even with no `ceil_mode`, and gives nothing where there is no room.
        let (mut dims, overhanging) = (x.dims().to_vec(), || self.pooling().ceil_mode(true));
        let alone = |axis, len| Vec::from_iter((0..x.rank()).map(|own| if own == axis { len } else { Self::LONG }));
        for axis in 1..x.rank() - 1 {
            let alone = alone(axis, x.dims()[axis]);
            let windows = self.pooling().output_dims(&alone).or_else(|_| overhanging().output_dims(&alone));
            dims[axis] = windows.map_or(0, |windows| windows[axis]);
        }
        if dims.contains(&0) {
            return cx.allocate(x.kind(), channels_first(&dims)?);
        }
        let y = self.pool(cx, &x, overhanging())?;
        let y = (2..x.rank()).try_fold(y, |y, axis| cx.sliced(&y, axis, 0, dims[axis - 1]))?;
        let Self::Mean { size, counts_overhang: true, .. } = self else { return Ok(y) };
        let share = |(axis, &taps): (usize, &usize)| {
            let fits = |more: &usize| self.pooling().output_dims(&alone(axis, x.dims()[axis] + more)).is_ok();
            (taps - (0..taps).find(fits).unwrap_or(0)) as f32 / taps as f32
        };
        let within = Tensor::new(&[], &[(1..).zip(size).map(share).product::<f32>()])?;
        cx.apply(y, &[Stage::with(&Op::Arithmetic(Arithmetic::Mul), Some(&within))], None)
    }

    fn pool<'a>(&self, cx: &Context<'a>, x: &Tensor, pooling: Pooling<'a>) -> Result<Tensor> {
        let dims = pooling.output_dims(x.dims())?;
        let mut y = cx.allocate(x.kind(), channels_first(&dims)?)?;
        cx.note(
            "Pool",
            Some(if matches!(self, Self::Max { .. }) { Operation::MaxPool } else { Operation::AveragePool }),
        );
        with_type!(x.kind(), T in [f32, u8, i8], {
            pooling.executor(cx.executor).run(x.view::<T>()?, y.part_mut(&Layout::dense(&dims))?)?;
        });
        Ok(y)
    }
}
