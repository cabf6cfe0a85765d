//! Large constants that tract's own nodes make or read. Those that only ours touch wait, to be packed as they are stored.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::konst::Const;

use super::nodes::Source;
use crate::graph::{SMALL_BYTES, constant_fact, evaluate};

/// From 4-bit weights to `f32`.
const MAX_GROWTH: usize = 8;

pub fn fold_for_tract(model: &mut TypedModel) -> TractResult<()> {
    let (source, order) = (Source::new(model)?, model.eval_order()?);
    let mut is_needed = vec![false; model.nodes.len()];
    for node in order.iter().rev().map(|&id| model.node(id)) {
        if node.inputs.iter().any(|input| source.is_constant[input.node])
            && (is_needed[node.id] || !source.takes(model, node.id))
        {
            is_needed[node.id] = source.is_constant[node.id];
            node.inputs.iter().for_each(|input| is_needed[input.node] = source.is_constant[input.node]);
        }
    }
    for id in order.into_iter().filter(|&id| is_needed[id]) {
        let node = model.node(id);
        let tensors: Option<TVec<_>> =
            node.inputs.iter().map(|&input| model.outlet_fact(input).ok()?.konst.clone()).collect();
        let (Some(tensors), [output], [_, ..]) = (tensors, &node.outputs[..], &node.inputs[..]) else { continue };
        let limit = SMALL_BYTES + MAX_GROWTH * tensors.iter().map(|tensor| tensor.as_bytes().len()).sum::<usize>();
        if let Some(mut values) = evaluate(&*node.op, tensors, std::slice::from_ref(&output.fact), limit)? {
            let (tensor, node) = (values.remove(0), model.node_mut(id));
            (node.outputs[0].fact, node.op) = (constant_fact(&tensor), Box::new(Const::new(tensor)?));
            for input in std::mem::take(&mut node.inputs) {
                model.node_mut(input.node).outputs[input.slot].successors.retain(|reader| reader.node != id);
            }
        }
    }
    model.compact()
}
