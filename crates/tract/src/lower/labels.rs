//! What each axis of an `EinSum` is to a matrix product.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;

use super::builder::Builder;
use super::value::Value;
use crate::layout::is_unit;

/// An axis longer than 1, and its place in each tensor that has it at that length.
#[derive(Clone, Debug)]
pub struct Label {
    pub sides: [Option<usize>; 2],
    pub output: Option<usize>,
    pub len: TDim,
}

#[derive(Default)]
pub struct Labels {
    /// On both sides and in the output.
    pub batch: Vec<Label>,
    /// On both sides only.
    pub depth: Vec<Label>,
    /// On one side and in the output.
    pub own: [Vec<Label>; 2],
}

impl Labels {
    /// Nothing if it takes a diagonal, or sums over an axis of one side.
    pub fn of(op: &EinSum, inputs: &[Value]) -> Option<Self> {
        let mut labels = Self::default();
        for axis in op.axes.iter_all_axes() {
            if !axis.inputs.iter().chain(&axis.outputs).all(|places| places.len() <= 1) {
                return None;
            }
            let place =
                |side: usize| axis.inputs[side].first().copied().filter(|&at| !is_unit(&inputs[side].shape[at]));
            let (sides, output) = ([place(0), place(1)], axis.outputs[0].first().copied());
            let lens = [0, 1].map(|side| sides[side].map(|at| &inputs[side].shape[at]));
            let (list, len) = match (lens, output) {
                ([None, None], _) => continue,
                ([Some(left), Some(right)], Some(_)) if left == right => (&mut labels.batch, left),
                ([Some(left), Some(right)], None) if left == right => (&mut labels.depth, left),
                ([Some(len), None], Some(_)) => (&mut labels.own[0], len),
                ([None, Some(len)], Some(_)) => (&mut labels.own[1], len),
                _ => return None,
            };
            list.push(Label { sides, output, len: len.clone() });
        }
        Some(labels)
    }
}

/// These labels' axes on one side.
pub fn axes(labels: &[Label], side: usize) -> Vec<usize> {
    labels.iter().filter_map(|label| label.sides[side]).collect()
}

/// Puts labels in the order in which one side stores them.
pub fn sort_as_stored(labels: &mut [Label], side: usize, value: &Value) {
    labels.sort_by_key(|label| label.sides[side].map(|axis| value.layout.position(axis)));
}

/// The node's output, from a product whose elements are in the order of these labels.
pub fn as_output(builder: &mut Builder, product: &Value, labels: &[Label], node: &TypedNode) -> TractResult<Value> {
    let by_label = builder.reshape(product, &labels.iter().map(|label| label.len.clone()).collect::<TVec<_>>())?;
    let shape = &node.outputs[0].fact.shape;
    let label_at = |axis| labels.iter().position(|label| label.output == Some(axis));
    let groups: Vec<Vec<usize>> = (0..shape.rank()).map(|axis| label_at(axis).into_iter().collect()).collect();
    Ok(Value { shape: shape.to_tvec(), ..by_label.grouped(&groups) })
}
