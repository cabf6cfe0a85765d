//! Softmax and norms.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::nn::{self, SoftmaxKind};

use super::builder::Builder;
use super::value::Value;
use crate::graph::Composite;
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
    builder.note_reader(&x, &y);
    Ok(x.moved_to(&y).unpermuted(&order))
}

pub fn softmax(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    let (axes, log, is_safe) = match (node.op_as::<nn::Softmax>(), node.op_as()) {
        (Some(op), _) if op.quant_output_dt.is_none() => (&op.axes, op.kind == SoftmaxKind::LogSoftmax, false),
        (_, Some(Composite::SafeSoftmax { axes })) => (axes, false, true),
        _ => return Ok(None),
    };
    rule_if!(inputs[0].is_f32());
    on_rows(builder, &inputs[0], axes, |input| Softmax { input, log, is_safe }).map(Some)
}

pub fn norm(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_let!(Some(&Composite::Norm { ref axes, epsilon, subtracts_mean }) = node.op_as());
    on_rows(builder, &inputs[0], axes, |input| Normalize { input, epsilon, subtracts_mean }).map(Some)
}
