//! Broadcasting between symbolic lengths. Two that look different are either equal, or one of them is 1.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::MultiBroadcastTo;
use tract_onnx::tract_core::ops::math;

use super::node::{Node, Outputs};
use super::stock;
use crate::graph::Assumptions;

/// Rewrites these shapes so that, counting from their ends, the lengths of an axis are one expression or 1.
fn reconcile(assumptions: &mut Assumptions, shapes: &mut [&mut [TDim]]) -> TractResult<()> {
    // The shape with the most axes that count keeps its expressions, so that it is the smaller operand that is renamed.
    shapes.sort_by_key(|shape| std::cmp::Reverse(shape.iter().filter(|len| !len.is_one()).count()));
    let (one, rank) = (TDim::Val(1), shapes.iter().map(|shape| shape.len()).max().unwrap_or(0));
    for from_end in 0..rank {
        let lengths = shapes.iter_mut().filter_map(|shape| shape.iter_mut().nth_back(from_end));
        let mut lengths: Vec<_> = lengths.filter(|len| !len.is_one()).collect();
        lengths.sort_by_key(|len| len.as_i64().is_none());
        let Some(common) = lengths.first().map(|len| TDim::clone(len)) else { continue };
        // Lengths that depend on the data are left to tract, which broadcasts them as it runs.
        if !lengths.iter().all(|len| assumptions.is_decidable(len)) {
            continue;
        }
        if !lengths.iter().all(|len| assumptions.equal(len, &common, true)) {
            lengths.retain_mut(|len| {
                let is_one = assumptions.equal(len, &one, false);
                if is_one {
                    **len = one.clone();
                }
                !is_one
            });
        }
        let common = lengths.first().map_or(common, |len| TDim::clone(len));
        for len in lengths {
            let (a, b) = (assumptions.describe(&common), assumptions.describe(len));
            ensure!(assumptions.equal(len, &common, true), "lengths {a} and {b} do not broadcast");
            *len = common.clone();
        }
    }
    Ok(())
}

/// Reconciles the shapes of these inputs, but for so many axes at their ends.
pub fn align(node: &mut Node<'_>, slots: &[usize], kept_axes: usize) -> TractResult<()> {
    let mut shapes = slots.iter().map(|&slot| node.shape(slot)).collect::<TractResult<Vec<_>>>()?;
    let leading = shapes.iter_mut().map(|shape| {
        let axes = shape.len().saturating_sub(kept_axes);
        &mut shape[..axes]
    });
    reconcile(&mut node.graph.assumptions, &mut leading.collect::<Vec<_>>())?;
    for (&slot, shape) in slots.iter().zip(shapes) {
        node.inputs[slot] = Some(node.graph.reshape(node.input(slot)?, &shape)?);
    }
    Ok(())
}

pub fn elementwise(node: &mut Node<'_>) -> Outputs {
    // Before version 7, an attribute says how the axes line up.
    if node.int("broadcast", 0)? == 0 {
        align(node, &Vec::from_iter(0..node.inputs.len()), 0)?;
        let rank = node.inputs.iter().flatten().map(|&input| node.graph.fact(input).rank()).max().unwrap_or(0);
        for input in node.inputs.iter_mut().flatten() {
            *input = node.graph.with_rank(*input, rank)?;
        }
    }
    stock::translate(node)
}

/// A negative count, or one of the type's width or more, shifts every bit out. tract would wrap it around.
pub fn shift(node: &mut Node<'_>) -> Outputs {
    let (count, graph) = (node.input(1)?, &mut *node.graph);
    let (datum_type, count) = (graph.fact(count).datum_type, graph.cast(count, DatumType::U64)?);
    let [most, one] = [8 * datum_type.size_of() as u64 - 1, 1].map(|bits| graph.constant(tensor0(bits)));
    let first = graph.binary(math::Min, count, most?)?;
    let excess = graph.binary(math::Sub, count, first)?;
    for count in [first, graph.binary(math::Min, excess, one?)?] {
        node.inputs[1] = Some(node.graph.cast(count, datum_type)?);
        node.inputs[0] = Some(elementwise(node)?[0]);
    }
    Ok(tvec!(node.input(0)?))
}

/// As steps of an epilogue, where tract's own would be a selection.
pub fn prelu(node: &mut Node<'_>) -> Outputs {
    align(node, &[0, 1], 0)?;
    let (x, slope, graph) = (node.input(0)?, node.input(1)?, &mut *node.graph);
    let zero = graph.constant(Tensor::zero_scalar_dt(graph.fact(x).datum_type)?)?;
    let (above, below) = (graph.binary(math::Max, x, zero)?, graph.binary(math::Min, x, zero)?);
    let below = graph.binary(math::Mul, below, slope)?;
    Ok(tvec!(graph.binary(math::Add, above, below)?))
}

pub fn constant_of_shape(node: &mut Node<'_>) -> Outputs {
    let value = node.proto.get_attr_opt("value")?.map_or(Ok(tensor0(0f32)), |value| node.context.load_tensor(value))?;
    let value = node.graph.constant(value.into_shape(&[])?)?;
    let (value, shape) = node.output_shape((value, 0), &[], |assumptions, _, shape| {
        ensure!(shape.iter().all(|len| assumptions.at_least(len, &TDim::Val(0))), "its shape has a negative length");
        Ok(shape)
    })?;
    broadcast_to(node, value, shape)
}

pub fn expand(node: &mut Node<'_>) -> Outputs {
    let (x, shape) = node.output_shape((node.input(0)?, 1), &[1], |assumptions, own, mut wanted| {
        reconcile(assumptions, &mut [own, &mut wanted])?;
        Ok(tract_onnx::tract_core::broadcast::multi_broadcast(&[&*own, &wanted])?.into_vec())
    })?;
    broadcast_to(node, x, shape)
}

fn broadcast_to(node: &mut Node<'_>, x: OutletId, shape: Vec<TDim>) -> Outputs {
    let x = node.graph.with_rank(x, shape.len())?;
    Ok(tvec!(node.graph.add(MultiBroadcastTo::new(shape.into()), &[x])?))
}
