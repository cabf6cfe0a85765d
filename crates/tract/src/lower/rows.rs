//! Softmax and norms. tract's decluttering has already gathered a spelled-out norm into one node.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::nn::{self, LayerNorm, RmsNorm, SoftmaxKind};

use super::builder::Builder;
use super::value::Value;
use crate::layout::Layout;
use crate::operators::{Normalize, Operator, Softmax};

/// Adds an operator on rows made of these axes, after a copy unless they are stored last.
fn on_rows<O: Operator>(
    builder: &mut Builder,
    x: &Value,
    axes: &[usize],
    operator: impl FnOnce(Layout) -> O,
) -> TractResult<Value> {
    let (along, mut order): (Vec<_>, Vec<_>) =
        x.layout.stored_order().into_iter().partition(|axis| axes.contains(axis));
    let outer = order.len();
    order.extend(along);
    let x = builder.in_order(&x.permuted(&order))?;
    let rows = x.layout.grouped(&[Vec::from_iter(0..outer), Vec::from_iter(outer..x.rank())]);
    let y = builder.replace(operator(rows), &[&x], f32::fact(&x.stored))?;
    if let Some((node, _)) = builder.producer(&y).filter(|_| x.is_exclusive) {
        builder.sole_inputs.insert(node.id);
    }
    Ok(x.moved_to(&y).unpermuted(&order))
}

pub fn softmax(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<nn::Softmax>());
    rule_if!(inputs[0].is_f32() && op.quant_output_dt.is_none());
    let log = op.kind == SoftmaxKind::LogSoftmax;
    on_rows(builder, &inputs[0], &op.axes, |input| Softmax { input, log }).map(Some)
}

pub fn norm(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    let layer = node.op_as::<LayerNorm>().map(|op| (op.axis, &op.eps, true));
    rule_if_some!(
        (axis, epsilon, subtracts_mean) = layer.or(node.op_as::<RmsNorm>().map(|op| (op.axis, &op.eps, false)))
    );
    let epsilon = epsilon.cast_to_scalar::<f32>()?;
    rule_if!(inputs.len() == 1 && inputs[0].is_f32() && epsilon >= 0.0);
    on_rows(builder, &inputs[0], &[axis], |input| Normalize { input, epsilon, subtracts_mean }).map(Some)
}
