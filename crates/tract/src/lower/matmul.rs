//! Products of two tensors that vary, or of a batch of constants.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;

use super::attention;
use super::builder::Builder;
use super::labels::{Labels, as_output, axes, sort_as_stored};
use super::value::Value;
use crate::layout::{Layout, is_unit};
use crate::operators::MatMul;

pub fn batched(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_some!(op = node.op_as::<EinSum>());
    rule_if!(inputs.len() == 2 && inputs.iter().all(Value::is_f32) && op.out_dt == DatumType::F32);
    rule_if_some!(Labels { mut batch, mut depth, mut own } = Labels::of(op, inputs));
    // A side's last axis of its own makes the rows or the columns. The other side broadcasts along the rest.
    let [rows, cols] = [0, 1].map(|side| {
        own[side].sort_by_key(|label| label.sides[side]);
        let last = Vec::from_iter(own[side].pop());
        batch.append(&mut own[side]);
        last
    });
    rule_if!(!depth.is_empty() && rows.len() + cols.len() > 0);
    sort_as_stored(&mut batch, 0, &inputs[0]);
    sort_as_stored(&mut depth, 0, &inputs[0]);

    // Exporters merge the batch and the heads. Their factors have a stride each, while the merged axis has none.
    let mut shapes: [TVec<TDim>; 2] = Default::default();
    for label in &batch {
        let factors = |side: usize| label.sides[side].map_or(&[][..], |axis| &inputs[side].layout.0[axis]);
        let factors = std::cmp::max_by_key(factors(1), factors(0), |factors| factors.len());
        let is_strided = |side: usize| label.sides[side].is_none_or(|axis| inputs[side].layout.has_one_stride(axis));
        let lengths = match is_strided(0) && is_strided(1) {
            true => vec![&label.len],
            false => factors.iter().map(|factor| &factor.len).collect(),
        };
        for len in lengths {
            for (shape, axis) in shapes.iter_mut().zip(label.sides) {
                shape.push(if axis.is_some() { len.clone() } else { 1.into() });
            }
        }
    }
    rule_if!(shapes[0].len() <= MatMul::MAX_BATCH_AXES);
    let mut side = |side: usize, matrix: [&[_]; 2]| {
        let view = inputs[side].grouped(&[axes(&batch, side), axes(matrix[0], side), axes(matrix[1], side)]);
        let view = builder.reshape(&view, &[&shapes[side][..], &view.shape[1..]].concat())?;
        builder.strided(&view)
    };
    let (a, b) = (side(0, [&rows, &depth])?, side(1, [&depth, &cols])?);

    let product = match attention::attend(builder, &a, &b)? {
        Some(output) => output,
        None => {
            let last = a.rank() - 1;
            let is_right = |axis: usize| axis == last || axis < last - 1 && is_unit(&a.shape[axis]);
            let shape: TVec<_> =
                (0..=last).map(|axis| if is_right(axis) { &b } else { &a }.shape[axis].clone()).collect();
            let sides: [Layout; 2] = [a.layout.clone(), b.layout.clone()];
            builder.replace(MatMul { sides }, &[&a, &b], f32::fact(shape))?
        }
    };
    as_output(builder, &product, &[batch, rows, cols].concat(), node).map(Some)
}
