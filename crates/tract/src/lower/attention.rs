//! Attention, found in what has been lowered so far: a product, a scale, a mask, a softmax and a second product.

use millstone::{Attention, Operand, Step};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::logic::Iff;

use super::builder::Builder;
use super::elementwise::{Right, join};
use super::value::Value;
use crate::layout::{Layout, is_unit};
use crate::operators::{Attend, Binary, Fused, MatMul, Softmax, Stage};

/// Adding a value under this to any reasonable score gives that value again.
const ABSORBS_SCORES: f32 = -1e30;

/// Lowers the product of `weights` and `values` as attention, if the weights are a softmax of scores.
pub fn attend(builder: &mut Builder, weights: &Value, values: &Value) -> TractResult<Option<Value>> {
    let last = weights.rank() - 1;
    rule_if_some!((softmax_node, softmax) = builder.sole_producer(weights));
    rule_if_some!(softmax = softmax.operator_as::<Softmax>().filter(|softmax| !softmax.log));
    rule_if!(builder.sole_inputs.contains(&softmax_node.id));
    let scores_node = builder.model.node(softmax_node.inputs[0].node);
    rule_if_some!(fused = scores_node.op_as::<Fused>());
    rule_if_some!(scores = fused.operator_as::<MatMul>());

    // Both products must see the scores as they are stored, with the softmax along the keys.
    rule_if!(weights.layout == Layout::dense(&weights.stored) && softmax.input.0[1] == weights.layout.0[last]);
    rule_if!(last - 1 <= Attend::MAX_BATCH_AXES);
    rule_if!((0..last - 1).all(|axis| is_unit(&values.shape[axis]) || values.shape[axis] == weights.shape[axis]));
    let is_head_size = |len: TDim| len.as_i64().is_some_and(|len| len as usize <= Attention::MAX_HEAD_SIZE);
    rule_if!(is_head_size(scores.sides[0].0[last].iter().map(|factor| &factor.len).product()));
    rule_if!(is_head_size(values.shape[last].clone()));

    let (mut scale, mut mask) = (1.0, None);
    for stage in &fused.steps.0 {
        match stage {
            Stage::Fixed(Step::Mul(Operand::Scalar(factor))) if mask.is_none() => scale *= factor,
            Stage::Tensor { binary: Binary::Add, spans } if mask.is_none() => mask = Some(spans.clone()),
            _ => return Ok(None),
        }
    }
    rule_if!(scale.is_finite());

    let merges_heads = last >= 2 && weights.shape[last - 2].as_i64().is_some();
    let attend = Attend { scores: scores.clone(), values: values.layout.clone(), scale, mask, merges_heads };
    let (mut shape, mut order) = (weights.shape.clone(), Vec::from_iter(0..=last));
    shape[last] = values.shape[last].clone();
    attend.swap_heads(&mut shape);
    attend.swap_heads(&mut order);
    let mut inputs = scores_node.inputs.clone();
    inputs.insert(2, builder.outlet(values)?);
    Ok(Some(builder.replace_with_many(attend, &inputs, tvec!(f32::fact(shape)))?[0].permuted(&order)))
}

/// `Where(condition, scores, very negative)`, or the other way round, as a mask that is added to the scores.
pub fn select(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if!(node.op_is::<Iff>() && inputs[1].is_f32());
    let is_fill = |value: &Value| value.scalar::<f32>().is_some_and(|fill| fill <= ABSORBS_SCORES);
    rule_if_some!(kept = [1, 2].into_iter().find(|&slot| is_fill(&inputs[3 - slot])));
    let scores = &inputs[kept];
    rule_if!(builder.sole_producer(scores).is_some_and(|(_, fused)| fused.operator_as::<MatMul>().is_some()));
    rule_if!(*node.outputs[0].fact.shape == *scores.shape);

    let mut arguments = inputs.to_vec();
    arguments[kept] = Value::constant(Tensor::zero::<f32>(&vec![1; scores.rank()])?.into_arc_tensor());
    let arguments = arguments.iter().map(|value| builder.plain(value)).collect::<TractResult<TVec<_>>>()?;
    let mask = builder.helper(Iff, &arguments, f32::fact(&inputs[0].shape))?;
    join(builder, scores, &[], Some(Right { binary: Binary::Add, value: &mask }))
}
