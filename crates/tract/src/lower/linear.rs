//! Products with constant weights.

use std::sync::Arc;

use millstone::{PackedWeights, Precision, Quantization};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::cast::Cast;
use tract_onnx::tract_core::ops::einsum::EinSum;

use super::builder::Builder;
use super::labels::{Label, Labels, as_output, axes, sort_as_stored};
use super::value::Value;
use crate::operators::{Arithmetic, Fused, Linear, MatMulNBits, elements};

/// No sum of this many 8-bit products can overflow, whatever the zero points.
const MAX_INTEGER_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// An `EinSum` as `x * weightsᵀ`.
struct Layer {
    /// Tokens by depth.
    x: Value,
    /// Features by depth.
    weights: Value,
    /// Those of the tokens, then those of the features.
    labels: Vec<Label>,
}

impl Layer {
    /// Orders the tokens and the depth as `x` stores them, and the weights to match.
    fn new(builder: &mut Builder, op: &EinSum, inputs: &[Value], constant: usize) -> TractResult<Option<Self>> {
        rule_if_some!(Labels { batch, mut depth, mut own } = Labels::of(op, inputs));
        let (side, x, weights) = (1 - constant, &inputs[1 - constant], &inputs[constant]);
        rule_if!(batch.is_empty() && weights.tensor().is_some());
        sort_as_stored(&mut depth, side, x);
        sort_as_stored(&mut own[side], side, x);
        own[constant].sort_by_key(|label| label.output);
        let mut matrix =
            |value: &Value, side: usize| builder.strided(&value.grouped(&[axes(&own[side], side), axes(&depth, side)]));
        let (x, weights) = (matrix(x, side)?, matrix(weights, constant)?);
        Ok(Some(Self { x, weights, labels: [&own[side][..], &own[constant]].concat() }))
    }

    fn tensor(&self) -> TractResult<&Arc<Tensor>> {
        self.weights.tensor().context("weights are constant")
    }

    /// Weights that were widened from `f16` go back to it, which halves their size and changes no result.
    fn pack(&self) -> TractResult<PackedWeights> {
        let (layout, tensor) = (&self.weights.layout, self.tensor()?);
        Ok(if self.weights.was_f16 {
            PackedWeights::new(layout.matrix::<f16>(&*tensor.cast_to::<f16>()?)?)?
        } else {
            PackedWeights::new(layout.matrix::<f32>(tensor)?)?
        })
    }
}

/// The output has the factors of `x`'s tokens, then the features.
fn wire(
    builder: &mut Builder,
    inputs: &[&Value],
    weights: Arc<PackedWeights>,
    arithmetic: Arithmetic,
) -> TractResult<Value> {
    let input = inputs[0].layout.clone();
    let shape: TVec<_> =
        input.0[0].iter().map(|factor| factor.len.clone()).chain([weights.features().into()]).collect();
    let output = if let Arithmetic::Integers { output, .. } = arithmetic { output } else { DatumType::F32 };
    builder.replace(Linear { input, weights, arithmetic }, inputs, output.fact(shape))
}

pub fn floats(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<EinSum>());
    rule_if!(inputs.len() == 2 && inputs.iter().all(Value::is_f32) && op.out_dt == DatumType::F32);
    rule_if_some!(constant = inputs.iter().rposition(|input| input.tensor().is_some()));
    rule_if_some!(layer = Layer::new(builder, op, inputs, constant)?);

    // A copy's layout no longer says how it was made from the original.
    let is_original =
        inputs[constant].tensor().is_some_and(|tensor| layer.tensor().is_ok_and(|own| Arc::ptr_eq(tensor, own)));
    let key = is_original.then(|| (node.inputs[constant], layer.weights.layout.clone()));
    let weights = match key.as_ref().and_then(|key| builder.packed.get(key)) {
        Some(weights) => weights.clone(),
        None => Arc::new(layer.pack()?),
    };
    builder.packed.extend(key.map(|key| (key, weights.clone())));
    let y = wire(builder, &[&layer.x], weights, Arithmetic::Floats(Precision::Exact))?;
    as_output(builder, &y, &layer.labels, node).map(Some)
}

/// `MatMulInteger` and `QLinearMatMul`.
pub fn integers(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    let is_byte = |datum_type| matches!(datum_type, DatumType::U8 | DatumType::I8);
    let is_single = |value: &Value| value.layout.factors().next().is_none();
    rule_if_some!(op = node.op_as::<EinSum>().filter(|op| op.quantized));
    rule_if_let!([x, weights, bias, x_zero, x_scale, zeros, scales, y_zero, y_scale] = inputs);
    rule_if!(is_byte(x.datum_type) && is_byte(weights.datum_type) && bias.scalar() == Some(0));
    rule_if!(is_single(x_zero) && is_single(x_scale) && x_scale.is_f32());
    rule_if_let!((Some(y_scale), Some(y_zero)) = (y_scale.scalar::<f32>(), y_zero.scalar::<i32>()));
    rule_if_some!(layer = Layer::new(builder, op, inputs, 1)?);
    rule_if!(layer.weights.layout.len(1, layer.tensor()?) <= MAX_INTEGER_DEPTH);

    // Each has one value, or one for each index of the features' only axis.
    let is_per_feature = |slot: usize| {
        let mut features = layer.labels.iter().filter_map(|label| label.sides[1]);
        let axis = op.axes.track_axis((InOut::In(slot), 0), InOut::In(1)).ok().flatten();
        inputs[slot].rank() == 1 && axis == features.next() && features.next().is_none()
    };
    rule_if!([5, 6].into_iter().all(|slot| is_single(&inputs[slot]) || is_per_feature(slot)));
    let (zeros, scales) = (builder.in_order(zeros)?, builder.in_order(scales)?);
    rule_if_let!((Some(zeros), Some(scales)) = (zeros.tensor(), scales.tensor()));
    let (zeros, scales) = (zeros.cast_to::<i32>()?, scales.cast_to::<f32>()?);
    let quantization = Quantization { scales: elements(&scales)?, zero_points: elements(&zeros)? };

    let is_unscaled = x_scale.scalar() == Some(1f32) && quantization.scales == [1.0] && (y_scale, y_zero) == (1.0, 0);
    let is_quantized = is_byte(op.out_dt) && y_scale > 0.0 && y_scale.is_finite();
    rule_if!(is_quantized || op.out_dt == DatumType::I32 && is_unscaled);
    let (layout, tensor) = (&layer.weights.layout, layer.tensor()?);
    let packed = match weights.datum_type {
        DatumType::I8 => PackedWeights::from_integers(layout.matrix::<i8>(tensor)?, quantization),
        _ => PackedWeights::from_integers(layout.matrix::<u8>(tensor)?, quantization),
    };
    rule_if_let!(Ok(weights) = packed);
    let arithmetic =
        Arithmetic::Integers { output: op.out_dt, quantization: is_quantized.then_some((y_scale, y_zero)) };
    let y = wire(builder, &[&layer.x, x_zero, x_scale], Arc::new(weights), arithmetic)?;
    as_output(builder, &y, &layer.labels, node).map(Some)
}

/// Has an integer product give its sums as floats, so that the scales and the bias that follow join its steps.
pub fn cast_sums(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if!(node.op_as::<Cast>().is_some_and(|cast| cast.to == DatumType::F32));
    rule_if!(inputs[0].datum_type == DatumType::I32);
    rule_if_some!((producer, fused) = builder.sole_producer(&inputs[0]));
    rule_if_some!(linear = fused.operator_as::<Linear>());
    let arithmetic = Arithmetic::Integers { output: DatumType::F32, quantization: None };
    let (id, fact) = (producer.id, f32::fact(&inputs[0].stored));
    let fused = builder.fuse(Linear { arithmetic, ..linear.clone() }, tvec!(fact.clone()));
    builder.model.node_mut(id).op = Box::new(fused);
    builder.model.set_outlet_fact(id.into(), fact)?;
    Ok(Some(Value { datum_type: DatumType::F32, ..inputs[0].clone() }))
}

pub fn nbits(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<Fused>().and_then(Fused::operator_as::<MatMulNBits>));
    let ordered = inputs[1..].iter().map(|input| builder.in_order(input)).collect::<TractResult<Vec<_>>>()?;
    rule_if_some!(tensors = ordered.iter().map(|input| Some(&**input.tensor()?)).collect::<Option<Vec<_>>>());
    let weights = Arc::new(op.pack(&tensors)?);
    let last = inputs[0].rank() - 1;
    let x = builder.strided(&inputs[0].grouped(&[(0..last).collect(), vec![last]]))?;
    let y = wire(builder, &[&x], weights, Arithmetic::Floats(op.precision))?;
    builder.reshape(&y, &node.outputs[0].fact.shape).map(Some)
}
