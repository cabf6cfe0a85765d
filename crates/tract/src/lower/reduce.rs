//! Operators along some axes of a value, in whatever order those are stored.

use tract_onnx::tract_core::internal::*;

use super::builder::Builder;
use super::value::Value;
use crate::graph::{Composite, Reduction};
use crate::layout::Layout;
use crate::operators::{Operator, Pool, Pooled, Reduce};

/// A value as three axes: all that are stored before some axes, those, and all after them.
pub struct Along {
    view: Value,
    /// The value's own axes in that order.
    order: Vec<usize>,
    chosen: std::ops::Range<usize>,
}

impl Along {
    /// Nothing unless these axes are stored together.
    pub fn stored(x: &Value, axes: &[usize]) -> Option<Self> {
        let (order, is_chosen) = (x.layout.stored_order(), |axis: &usize| axes.contains(axis));
        let start = order.iter().position(|axis| is_chosen(axis) && x.layout.position(*axis).is_some())?;
        let end = start + order[start..].iter().take_while(|axis| is_chosen(axis)).count();
        let view = x.grouped(&[&order[..start], &order[start..end], &order[end..]]);
        (view.layout.is_in_order() && !order[end..].iter().any(is_chosen)).then_some(Self {
            view,
            order,
            chosen: start..end,
        })
    }

    /// On a copy that has these axes last.
    fn copied(builder: &mut Builder, x: &Value, axes: &[usize]) -> TractResult<Self> {
        let others: Vec<_> = (0..x.rank()).filter(|axis| !axes.contains(axis)).collect();
        let view = builder.in_order(&x.grouped(&[&others, axes, &[]]))?;
        Ok(Self { view, order: [&others, axes].concat(), chosen: others.len()..x.rank() })
    }

    /// Whether it can be pooled, as images of one dimension whose channels are the last axis.
    pub fn is_image(&self) -> bool {
        self.view.is_f32() && self.chosen.end < self.order.len()
    }

    /// Adds an operator that changes only the length of the middle axis, in place of this node.
    pub fn wire<O: Operator>(
        self,
        builder: &mut Builder,
        node: &TypedNode,
        operator: impl FnOnce(Layout) -> O,
    ) -> TractResult<Value> {
        let (output, view) = (&node.outputs[0].fact, &self.view);
        let shape: TVec<_> = self.order.iter().map(|&axis| output.shape[axis].clone()).collect();
        let fact =
            output.datum_type.fact([view.shape[0].clone(), shape[self.chosen].iter().product(), view.shape[2].clone()]);
        let y = builder.replace(operator(view.layout.clone()), &[view], fact)?;
        Ok(builder.reshape(&y, &shape)?.unpermuted(&self.order))
    }
}

pub fn reduce(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<Value>> {
    rule_if_let!(Some(&Composite::Reduce { ref axes, reduction }) = node.op_as());
    let along = Along::stored(&inputs[0], axes).map_or_else(|| Along::copied(builder, &inputs[0], axes), Ok)?;
    if reduction == Reduction::Mean && along.is_image() {
        return along.wire(builder, node, |input| Pool { input, pooled: Pooled::GlobalMean }).map(Some);
    }
    along.wire(builder, node, |input| Reduce { input, reduction }).map(Some)
}
