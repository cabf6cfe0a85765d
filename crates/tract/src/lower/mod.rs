//! Turns a decluttered model into one that calls millstone, in one pass.
//!
//! Each original value becomes a [view](Value) of a new tensor. Reshapes and transposes only change the view, and our
//! operators read through it, so a copy is made only where tract needs the original layout. An elementwise node joins
//! the steps of the operator before it if nothing else reads that operator's output.

mod attention;
mod builder;
mod elementwise;
mod group;
mod images;
mod labels;
mod linear;
mod matmul;
mod rows;
mod value;

use std::sync::Arc;

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::konst::Const;

use self::builder::Builder;
use self::value::{Store, Value};
use crate::operators::Runtime;

/// Lowers a node to one value, or declines. Nodes that it has added by then are dropped at the end.
type Rule = fn(&mut Builder, &TypedNode, &[Value]) -> TractResult<Option<Value>>;

const RULES: &[Rule] = &[
    linear::floats,
    linear::integers,
    linear::cast_sums,
    linear::nbits,
    matmul::batched,
    attention::select,
    elementwise::unary,
    elementwise::binary,
    elementwise::slice_or_concat,
    rows::softmax,
    rows::norm,
    images::convolution,
    images::transposed_convolution,
    images::pooling,
    images::mean,
    images::downsample,
];

pub fn lower(mut source: TypedModel, runtime: Arc<Runtime>, allows_winograd: bool) -> TractResult<TypedModel> {
    let mut order: Vec<usize> = source.inputs.iter().map(|input| input.node).collect();
    order.extend(source.eval_order()?.into_iter().filter(|&node| source.inputs.iter().all(|input| input.node != node)));
    let mut nodes: Vec<_> = std::mem::take(&mut source.nodes).into_iter().map(Some).collect();
    let (inputs, outputs, labels) =
        (source.inputs.clone(), source.outputs.clone(), std::mem::take(&mut source.outlet_labels));
    let mut builder = Builder::new(source, runtime, allows_winograd);

    // Each with the number of readers still to come. Weights are freed as soon as they are packed.
    let mut values: HashMap<OutletId, (Value, usize)> = HashMap::new();
    for id in order {
        let node = nodes[id].take().context("a node is ordered twice")?;
        builder.name.clone_from(&node.name);
        let mut arguments: Vec<Value> = node.inputs.iter().map(|input| values[input].0.clone()).collect();
        let results = lower_node(&mut builder, &node, &mut arguments).with_context(|| format!("Lowering {node}"))?;
        for (input, argument) in node.inputs.iter().zip(arguments) {
            if let Some((_, readers @ 2..)) = values.remove(input) {
                values.insert(*input, (argument, readers - 1));
            }
        }
        for (slot, mut value) in results.into_iter().enumerate() {
            let outlet = OutletId::new(id, slot);
            let readers = node.outputs[slot].successors.len() + usize::from(outputs.contains(&outlet));
            value.is_exclusive &= readers == 1;
            if inputs.contains(&outlet) || outputs.contains(&outlet) {
                value.plain = Some(builder.plain(&value)?);
            }
            if let Some(plain) = value.plain {
                let model = &mut builder.model;
                for (old, new) in inputs.iter().zip(&mut model.inputs).chain(outputs.iter().zip(&mut model.outputs)) {
                    *new = if *old == outlet { plain } else { *new };
                }
                // An output is known by its label, or else by its node's name.
                let is_renamed = outputs.contains(&outlet) && model.node(plain.node).name != node.name;
                if let Some(label) = labels.get(&outlet).or(is_renamed.then_some(&node.name)) {
                    model.set_outlet_label(plain, label.clone())?;
                }
            }
            values.insert(outlet, (value, readers));
        }
    }
    builder.model.compact()?;
    group::projections(&mut builder)?;
    builder.model.into_compact()
}

fn lower_node(builder: &mut Builder, node: &TypedNode, inputs: &mut [Value]) -> TractResult<TVec<Value>> {
    if let Some(tensor) = node.op_as::<Const>().map(Const::val)
        && tensor.is_plain_ram()
        && tensor.datum_type().is_copy()
    {
        return Ok(tvec!(Value::constant(tensor.clone())));
    }
    if inputs.iter().all(|input| is_ordinary(builder, input))
        && node.outputs.iter().all(|output| has_elements(&output.fact.shape))
    {
        if let Some(op) = node.op_as::<AxisOp>()
            && let Some(mut view) = inputs[0].changed(op, &node.outputs[0].fact.shape)
        {
            // Between tract's own nodes, it stays as it was.
            if let Some(plain) = inputs[0].plain.filter(|_| builder.producer(&inputs[0]).is_none()) {
                view.plain = builder.copy(node, &[plain])?[0].plain;
            }
            return Ok(tvec!(view));
        }
        if let Some(values) = elementwise::quantize(builder, node, inputs)? {
            return Ok(values);
        }
        for rule in RULES {
            if let Some(value) = rule(builder, node, inputs)? {
                return Ok(tvec!(value));
            }
        }
    }
    let outlets = inputs.iter().map(|input| builder.plain(input)).collect::<TractResult<TVec<_>>>()?;
    for (input, &outlet) in inputs.iter_mut().zip(&outlets) {
        input.plain = Some(outlet);
    }
    builder.copy(node, &outlets)
}

fn has_elements(shape: &[TDim]) -> bool {
    !shape.contains(&TDim::Val(0))
}

/// Whether it is a plain array in memory, unlike tract's own block-quantised weights.
fn is_ordinary(builder: &Builder, value: &Value) -> bool {
    has_elements(&value.shape)
        && match value.store {
            Store::Constant(_) => true,
            Store::Outlet(outlet) => builder
                .model
                .outlet_fact(outlet)
                .is_ok_and(|fact| fact.is_plain() && fact.konst.as_ref().is_none_or(|tensor| tensor.is_plain_ram())),
        }
}
