//! Nodes that work in any layout: steps, which join the operator before them, and a few that keep its layout.

use millstone::{Operand, Step};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{MultiBroadcastTo, Slice, TypedConcat};
use tract_onnx::tract_core::ops::binary::TypedBinOp;
use tract_onnx::tract_core::ops::element_wise::ElementWiseOp;
use tract_onnx::tract_core::ops::logic::Iff;
use tract_onnx::tract_core::ops::{math, nn};

use super::builder::Builder;
use super::value::Value;
use crate::layout::is_unit;
use crate::operators::{Binary, Fill, Fused, Map, Operator, QuantizeDynamic, Spans, Stage, Steps};

const NEGATE: Step<'static> = Step::Mul(Operand::Scalar(-1.0));

/// A binary step's second operand.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub binary: Binary,
    pub value: &'a Value,
}

impl Right<'_> {
    fn stage(&self, x: &Value) -> Option<Stage> {
        match self.value.scalar() {
            Some(scalar) => Some(Stage::Fixed(self.binary.with(Operand::Scalar(scalar)))),
            None => Some(Stage::Tensor { binary: self.binary, spans: spans(self.value, x)? }),
        }
    }
}

/// Nothing if the operand does not broadcast to `x`, or varies along only a part of a stored axis.
fn spans(operand: &Value, x: &Value) -> Option<Spans> {
    let mut spans = vec![None; x.stored.len()];
    for ((factors, len), own) in x.layout.0.iter().zip(&x.shape).zip(&operand.shape) {
        let has_axis = !is_unit(own);
        let is_even = factors.iter().all(|factor| *spans[factor.axis].get_or_insert(has_axis) == has_axis);
        if !is_even || has_axis && own != len {
            return None;
        }
    }
    (x.rank() == operand.rank()).then_some(spans)
}

/// A tensor that has an operand's elements in the order in which `x` is stored.
fn arranged(builder: &mut Builder, operand: &Value, x: &Value) -> TractResult<OutletId> {
    let mut shape = TVec::new();
    for (factors, own) in x.layout.0.iter().zip(&operand.shape) {
        shape.extend(factors.iter().map(|factor| if is_unit(own) { own.clone() } else { factor.len.clone() }));
    }
    let by_factor = builder.reshape(operand, &shape)?;
    let arranged = builder.in_order(&by_factor.permuted(&x.layout.split().stored_order()))?;
    builder.outlet(&arranged)
}

/// Applies some steps to `x`, and then one with an operand: in `x`'s producer if it can, or else in a new map.
pub fn join(
    builder: &mut Builder,
    x: &Value,
    first: &[Step<'static>],
    right: Option<Right<'_>>,
) -> TractResult<Option<Value>> {
    let mut stages: Vec<_> = first.iter().copied().map(Stage::Fixed).collect();
    if let Some(right) = right {
        rule_if_some!(stage = right.stage(x));
        stages.push(stage);
    }
    let (stages, rank) = (Steps(stages), x.stored.len());
    let accepts = |fused: &Fused| fused.operator.accepts(&Steps([&fused.steps.0[..], &stages.0].concat()), rank);
    let y = match builder.sole_producer(x) {
        Some((_, fused)) if accepts(fused) => x.clone(),
        _ if Map.accepts(&stages, rank) => x.moved_to(&builder.replace(Map, &[x], f32::fact(&x.stored))?),
        _ => return Ok(None),
    };
    let node = builder.outlet(&y)?.node;
    if let Some(right) = right.filter(|_| stages.operands() > 0) {
        let operand = arranged(builder, right.value, x)?;
        builder.model.add_edge(operand, InletId::new(node, builder.model.node(node).inputs.len()))?;
    }
    builder.model.node_mut(node).op_as_mut::<Fused>().context("steps join our nodes")?.steps.0.extend(stages.0);
    Ok(Some(y))
}

pub fn unary(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(ElementWiseOp(op, _) = node.op_as());
    rule_if!(inputs[0].is_f32() && node.outputs[0].fact.datum_type == DatumType::F32);
    if op.is::<math::Square>() {
        let x = Value { is_exclusive: false, ..inputs[0].clone() };
        return join(builder, &x, &[], Some(Right { binary: Binary::Mul, value: &x }));
    }
    let step = match () {
        () if op.is::<math::Neg>() => NEGATE,
        () if op.is::<math::Exp>() => Step::Exp,
        () if op.is::<math::Tanh>() => Step::Tanh,
        () if op.is::<math::Erf>() => Step::Erf,
        () if op.is::<nn::Sigmoid>() => Step::Sigmoid,
        () if op.is::<nn::Silu>() => Step::Silu,
        () if op.is::<nn::HardSwish>() => Step::HardSwish,
        () if op.is::<nn::GeluExact>() => Step::Gelu,
        () if op.downcast_ref::<nn::GeluApproximate>().is_some_and(|gelu| !gelu.fast_impl) => Step::GeluTanh,
        () => {
            rule_if_some!(leaky = op.downcast_ref::<nn::LeakyRelu>());
            Step::LeakyRelu(leaky.alpha)
        }
    };
    join(builder, &inputs[0], &[step], None)
}

pub fn binary(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(TypedBinOp(op, _) = node.op_as());
    let output = &node.outputs[0].fact;
    rule_if!(inputs.iter().all(Value::is_f32) && output.datum_type == DatumType::F32);
    let binaries = [
        (op.is::<math::Add>(), Binary::Add),
        (op.is::<math::Sub>() || op.is::<math::SubF>(), Binary::Sub),
        (op.is::<math::Mul>(), Binary::Mul),
        (op.is::<math::Div>(), Binary::Div),
        (op.is::<math::Min>(), Binary::Min),
        (op.is::<math::Max>(), Binary::Max),
    ];
    rule_if_some!((_, binary) = binaries.into_iter().find(|&(matches, _)| matches));

    // Best is the latest operator that can still take steps, then any layout that an operator chose.
    let mut sides = [0, 1];
    sides.sort_by_key(|&side| {
        let x = &inputs[side];
        let id = builder.sole_producer(x).map(|(node, _)| node.id);
        std::cmp::Reverse((id, builder.producer(x).is_some(), x.tensor().is_none()))
    });
    let tries = [false, true].into_iter().flat_map(|is_copied| sides.map(|side| (side, is_copied)));
    for (side, is_copied) in tries.filter(|&(side, _)| *output.shape == *inputs[side].shape) {
        let is_swapped = (side == 1) != op.is::<math::SubF>();
        let (first, binary): (&[_], _) = match binary {
            Binary::Sub if is_swapped => (&[NEGATE], Binary::Add),
            Binary::Div if is_swapped => continue,
            _ => (&[], binary),
        };
        let right = Some(Right { binary, value: &inputs[1 - side] });
        // A copy has a stored axis for each of its own, so any operand can broadcast along it.
        let x = if is_copied { builder.densely(&inputs[side])? } else { inputs[side].clone() };
        if let Some(y) = join(builder, &x, first, right)? {
            return Ok(Some(y));
        }
    }
    // tract's own would drop NaN.
    rule_if!(
        matches!(binary, Binary::Min | Binary::Max)
            && !output.shape.iter().any(|len| matches!(len, TDim::Broadcast(_)))
    );
    let [a, b] = [&inputs[0], &inputs[1]].map(|input| {
        let input = builder.plain(input)?;
        builder.helper(MultiBroadcastTo::new(output.shape.clone()), &[input], output.clone())
    });
    join(builder, &a?, &[], Some(Right { binary, value: &b? }))
}

/// `Where` with a constant on one side, such as the fill of a mask.
pub fn fill(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if!(node.op_is::<Iff>() && inputs[1].is_f32());
    let constant = |slot: usize| Some((inputs[slot].scalar()?, slot == 1, &inputs[3 - slot]));
    rule_if_some!((value, when, x) = constant(2).or(constant(1)));
    rule_if_some!(spans = spans(&inputs[0], x));
    let operands = [builder.outlet(x)?, arranged(builder, &inputs[0], x)?];
    let y = builder.replace_with_many(Fill { value, when, spans }, &operands, tvec!(f32::fact(&x.stored)))?.remove(0);
    builder.note_reader(x, &y);
    Ok(Some(x.moved_to(&y)))
}

pub fn quantize(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<TVec<Value>>> {
    // tract does not export the type.
    rule_if!(node.op.name() == "DynamicQuantizeLinearU8" && inputs[0].is_f32());
    let outputs = tvec!(u8::fact(&inputs[0].stored), f32::scalar_fact(), u8::scalar_fact());
    let x = builder.outlet(&inputs[0])?;
    let mut values = builder.replace_with_many(QuantizeDynamic { original: node.op.clone() }, &[x], outputs)?;
    values[0] = inputs[0].moved_to(&values[0]);
    Ok(Some(values))
}

/// Has tract slice or concatenate in the layout that an operator of ours chose, which the next one will want too.
pub fn slice_or_concat(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(axis = node.op_as::<Slice>().map(|op| op.axis).or(node.op_as::<TypedConcat>().map(|op| op.axis)));
    // A KV cache that comes from outside is larger than its new rows, and keeps its order.
    rule_if!(inputs.iter().all(|x| x.is_f32() && x.plain.is_none_or(|plain| !builder.model.inputs.contains(&plain))));
    rule_if_some!(
        permuted = inputs.iter().find(|x| x.plain.is_none() && x.tensor().is_none() && !x.layout.is_in_order())
    );
    let order = permuted.layout.stored_order();
    let axis = order.iter().take_while(|&&other| other != axis).count();
    let fact = f32::fact(order.iter().map(|&axis| node.outputs[0].fact.shape[axis].clone()).collect::<TVec<_>>());
    let inputs = inputs.iter().map(|x| builder.plain(&x.permuted(&order))).collect::<TractResult<TVec<_>>>()?;
    let y = match node.op_as::<Slice>() {
        Some(slice) => builder.helper(Slice { axis, ..slice.clone() }, &inputs, fact)?,
        None => builder.helper(TypedConcat { axis }, &inputs, fact)?,
    };
    Ok(Some(y.unpermuted(&order)))
}
