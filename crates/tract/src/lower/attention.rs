//! Attention, found in what has been lowered so far: a product, a scale, a mask, a softmax and a second product.

use millstone::{Attention, Operand, Step};
use tract_onnx::tract_core::internal::*;

use super::builder::Builder;
use super::value::Value;
use crate::layout::{Layout, is_unit};
use crate::operators::{Attend, Binary, Fill, Fused, Masking, MatMul, MultiHead, Softmax, Stage};

/// Adding a value under this to any reasonable score gives that value again.
const ABSORBS_SCORES: f32 = -1e30;

/// Lowers the product of `weights` and `values` as attention, if the weights are a softmax of scores.
pub fn attend(builder: &mut Builder, weights: &Value, values: &Value) -> TractResult<Option<Value>> {
    let last = weights.rank() - 1;
    rule_if_some!((softmax_node, softmax) = builder.sole_producer(weights));
    rule_if_some!(softmax = softmax.operator_as::<Softmax>().filter(|softmax| !softmax.log));
    rule_if_some!((source, fused) = builder.sole_source(softmax_node));
    let fill = fused.operator_as::<Fill>().filter(|fill| fill.value <= ABSORBS_SCORES);
    rule_if_some!((scores_node, fused) = fill.map_or(Some((source, fused)), |_| builder.sole_source(source)));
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
            Stage::Fixed(Step::Div(Operand::Scalar(divisor))) if mask.is_none() => scale /= divisor,
            Stage::Tensor { binary: Binary::Add, spans } if mask.is_none() && fill.is_none() => {
                mask = Some(Masking::Added(spans.clone()));
            }
            _ => return Ok(None),
        }
    }
    rule_if!(scale.is_finite());

    let attend = Attend {
        scores: scores.clone(),
        values: values.layout.clone(),
        scale,
        mask: mask.or(fill.cloned().map(Masking::Filled)),
        is_safe: softmax.is_safe,
        merges_heads: last >= 2 && weights.shape[last - 2].as_i64().is_some(),
    };
    let (mut shape, mut order) = (weights.shape.clone(), Vec::from_iter(0..=last));
    shape[last] = values.shape[last].clone();
    attend.swap_heads(&mut shape);
    attend.swap_heads(&mut order);
    let mut inputs = scores_node.inputs.clone();
    inputs.extend(fill.map(|_| source.inputs[1]));
    inputs.insert(2, builder.outlet(values)?);
    Ok(Some(builder.replace_with_many(attend, &inputs, tvec!(f32::fact(shape)))?[0].permuted(&order)))
}

/// Has one of ONNX's attention operators read its queries, keys and values where they lie.
pub fn multi_head(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    let op = node.op_as::<Fused>().and_then(Fused::operator_as::<MultiHead>);
    rule_if_some!(op = op.filter(|op| op.views.is_empty()));
    let (mut views, mut outlets) = (Vec::new(), Vec::new());
    for (slot, input) in inputs.iter().enumerate() {
        let is_viewed = MultiHead::VIEWED.contains(&slot);
        let input = if is_viewed { builder.strided(input)? } else { builder.densely(input)? };
        outlets.push(builder.outlet(&input)?);
        views.extend(is_viewed.then_some(input.layout));
    }
    let output = tvec!(node.outputs[0].fact.clone());
    Ok(builder.replace_with_many(MultiHead { views, ..*op }, &outlets, output)?.pop())
}
