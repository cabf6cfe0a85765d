//! Convolution and pooling, whose outputs have their channels last.

use millstone::{Channels, Filters, Same, TensorRef, Window};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::Downsample;
use tract_onnx::tract_core::ops::cnn::{Conv, Deconv, KernelFormat, MaxPool, PaddingSpec, PoolSpec, SumPool};

use super::builder::Builder;
use super::elementwise::{Right, join};
use super::reduce::Along;
use super::value::Value;
use crate::operators::{Binary, Convolve, Operator, Pool, Pooled, elements};

/// A smaller output uses each of Winograd's larger weights too seldom to repay reading it.
const MIN_WINOGRAD_PIXELS: i64 = 100;

/// A node's input and output as images, rows, columns and channels.
struct Images {
    x: Value,
    output: TVec<TDim>,
    /// The node's own axes in that order, which may lack the images'.
    order: Vec<usize>,
}

impl Images {
    fn new(builder: &mut Builder, node: &TypedNode, x: &Value, spec: &PoolSpec) -> TractResult<Self> {
        let shape = spec.data_format.shape(&x.shape)?;
        let order: Vec<usize> = shape.n_axis().into_iter().chain(shape.hw_axes()).chain([shape.c_axis()]).collect();
        let images = shape.n_axis().is_none().then(Vec::new);
        let groups: Vec<_> = images.into_iter().chain(order.iter().map(|&axis| vec![axis])).collect();
        let output =
            groups.iter().map(|axes| axes.first().map_or(1.into(), |&axis| node.outputs[0].fact.shape[axis].clone()));
        Ok(Self { output: output.collect(), x: builder.strided(&x.grouped(&groups))?, order })
    }

    /// Whether millstone takes the window, and agrees with tract on the output's size.
    fn agree(&self, output_dims: impl FnOnce(&[usize]) -> millstone::Result<Vec<usize>>) -> bool {
        const ANY_LENGTH: i64 = 1 << 12;
        let input: Vec<_> = self.x.shape.iter().map(|len| len.as_i64().unwrap_or(ANY_LENGTH) as usize).collect();
        let is_same = |(len, &ours): (&TDim, &usize)| len.as_i64().is_none_or(|len| len as usize == ours);
        output_dims(&input).is_ok_and(|dims| self.output.iter().zip(&dims).all(is_same))
    }

    fn wire(&self, builder: &mut Builder, operator: impl Operator) -> TractResult<Value> {
        builder.replace(operator, &[&self.x], f32::fact(&self.output))
    }

    fn as_output(&self, y: &Value) -> Value {
        y.permuted(&Vec::from_iter(y.rank() - self.order.len()..y.rank())).unpermuted(&self.order)
    }
}

/// The window, and whether its last place may overhang.
fn window(spec: &PoolSpec) -> (Window, bool) {
    let window = Window::new(Channels::Last).strides(&spec.strides()).dilations(&spec.dilations());
    match &spec.padding {
        PaddingSpec::Valid => (window, false),
        PaddingSpec::Explicit(before, after) => (window.padding(before, after), false),
        PaddingSpec::ExplicitOnnxPool(before, after, ceil) => (window.padding(before, after), *ceil),
        PaddingSpec::SameUpper => (window.same_padding(Same::Upper), false),
        PaddingSpec::SameLower => (window.same_padding(Same::Lower), false),
    }
}

/// Lowers either kind of convolution, whose filters `pack` makes from constant weights.
fn convolve(
    builder: &mut Builder,
    node: &TypedNode,
    inputs: &[Value],
    (spec, groups): (&PoolSpec, usize),
    pack: impl FnOnce(&Tensor, Window) -> TractResult<Filters>,
) -> TractResult<Option<Value>> {
    rule_if_let!([x, weights, bias] = inputs);
    rule_if!(inputs.iter().all(Value::is_f32) && node.outputs[0].fact.datum_type == DatumType::F32);
    rule_if_let!((window, false) = window(spec));
    let weights = builder.densely(weights)?;
    rule_if_let!(Some(Ok(filters)) = weights.tensor().map(|weights| pack(weights, window)));
    let images = Images::new(builder, node, x, spec)?;
    rule_if!(images.agree(|dims| filters.output_dims(dims)));

    let is_depthwise = groups > 1 && groups == spec.input_channels;
    let mut y = images.wire(builder, Convolve { input: images.x.layout.clone(), filters, is_depthwise })?;
    if !bias.tensor().is_some_and(|bias| bias.is_zero().unwrap_or(false)) {
        let mut groups = vec![Vec::new(); y.rank() - 1];
        groups.push(Vec::from_iter(0..bias.rank()));
        let bias = Right { binary: Binary::Add, value: &bias.grouped(&groups) };
        rule_if_some!(biased = join(builder, &y, &[], Some(bias))?);
        y = biased;
    }
    Ok(Some(images.as_output(&y)))
}

pub fn convolution(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<Conv>().filter(|op| op.kernel_fmt == KernelFormat::OIHW));
    let output = op.pool_spec.data_format.shape(node.outputs[0].fact.shape.to_tvec())?;
    let pixels = output.hw_dims().iter().product::<TDim>().as_i64();
    let gains = builder.allows_winograd && pixels.is_none_or(|pixels| pixels >= MIN_WINOGRAD_PIXELS);
    let pack = if gains { Filters::winograd } else { Filters::new };
    convolve(builder, node, inputs, (&op.pool_spec, op.group), |weights, window| {
        Ok(pack(TensorRef::new(elements(weights)?, weights.shape())?, op.group, window)?)
    })
}

pub fn transposed_convolution(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<Deconv>().filter(|op| op.kernel_format == KernelFormat::OIHW));
    rule_if!(matches!(op.pool_spec.padding, PaddingSpec::Valid | PaddingSpec::Explicit(..)));
    convolve(builder, node, inputs, (&op.pool_spec, op.group), |weights, window| {
        // tract has exchanged each group's inputs and outputs. This brings ONNX's order back.
        let (outputs, inputs, taps) = (weights.shape()[0] / op.group, weights.shape()[1], &weights.shape()[2..]);
        let exchanged =
            weights.clone().into_shape(&[op.group, outputs, inputs, taps.iter().product()])?.move_axis(1, 2)?;
        let weights = TensorRef::new(elements(&exchanged)?, &[&[op.group * inputs, outputs], taps].concat())?;
        Ok(Filters::transposed(weights, op.group, window, &op.adjustments)?)
    })
}

pub fn pooling(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    let max = node.op_as::<MaxPool>().filter(|op| op.with_index_outputs.is_none());
    let mean = node.op_as::<SumPool>().filter(|op| op.normalize);
    rule_if_some!(spec = max.map(|op| &op.pool_spec).or(mean.map(|op| &op.pool_spec)));
    let ((window, ceil), size) = (window(spec), spec.kernel_shape.clone());
    let counts_padding = mean.is_some_and(|op| op.count_include_pad);
    // Runtimes differ on whether an overhang counts as padding.
    rule_if!(inputs[0].is_f32() && !(ceil && counts_padding));
    let pooled = match max {
        Some(_) => Pooled::Max { size, window, ceil },
        None => Pooled::Mean { size, window, ceil, counts_padding },
    };
    let images = Images::new(builder, node, &inputs[0], spec)?;
    rule_if!(images.agree(|dims| pooled.pooling().output_dims(dims)));
    let y = images.wire(builder, Pool { input: images.x.layout.clone(), pooled })?;
    Ok(Some(images.as_output(&y)))
}

/// A strided slice across an image is a pooling whose windows have one pixel, which keeps its channels last.
pub fn downsample(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<Downsample>().filter(|op| op.stride > 0 && op.modulo == 0));
    rule_if_some!(along = Along::stored(&inputs[0], &[op.axis]).filter(Along::is_image));
    let window = Window::new(Channels::Last).strides(&[op.stride as usize]);
    along
        .wire(builder, node, |input| Pool { input, pooled: Pooled::Max { size: tvec!(1), window, ceil: false } })
        .map(Some)
}
