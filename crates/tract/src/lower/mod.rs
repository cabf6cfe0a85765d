//! Turns a simplified model into one that calls millstone, in one pass.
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
mod reduce;
mod rows;
mod value;

use std::sync::Arc;

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::cast::Cast;
use tract_onnx::tract_core::ops::konst::Const;

use self::builder::Builder;
use self::value::{Store, Value};
use crate::graph::{SMALL_BYTES, evaluate};
use crate::operators::Runtime;

/// Lowers a node to one value, or declines. Nodes that it has added by then are dropped at the end.
type Rule = fn(&mut Builder, &TypedNode, &[Value]) -> TractResult<Option<Value>>;

const RULES: &[Rule] = &[
    linear::floats,
    linear::integers,
    linear::cast_sums,
    linear::nbits,
    matmul::batched,
    attention::multi_head,
    elementwise::fill,
    elementwise::unary,
    elementwise::binary,
    elementwise::slice_or_concat,
    rows::softmax,
    rows::norm,
    images::convolution,
    images::transposed_convolution,
    images::pooling,
    images::downsample,
];

pub fn lower(mut source: TypedModel, runtime: Arc<Runtime>, allows_winograd: bool) -> TractResult<TypedModel> {
    let mut order: Vec<usize> = source.inputs.iter().map(|input| input.node).collect();
    order.extend(source.eval_order()?.into_iter().filter(|&node| source.inputs.iter().all(|input| input.node != node)));
    let mut nodes: Vec<_> = std::mem::take(&mut source.nodes).into_iter().map(Some).collect();
    let (inputs, outputs) = (std::mem::take(&mut source.inputs), source.outputs.clone());
    let mut builder = Builder::new(source, runtime, allows_winograd);

    // Each with the number of readers still to come. Weights are freed as soon as they are packed.
    let mut values: HashMap<OutletId, (Value, usize)> = HashMap::new();
    for id in order {
        let node = nodes[id].take().context("a node is ordered twice")?;
        builder.name.clone_from(&node.name);
        let mut arguments: Vec<Value> = node.inputs.iter().map(|input| values[input].0.clone()).collect();
        let results =
            lower_node(&mut builder, &node, &mut arguments).with_context(|| format!("node `{}`", node.name))?;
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
                builder.model.inputs.extend(inputs.contains(&outlet).then_some(plain));
                for (old, new) in outputs.iter().zip(&mut builder.model.outputs) {
                    *new = if *old == outlet { plain } else { *new };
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
    let is_ordinary = inputs.iter().all(|input| is_ordinary(builder, input))
        && node.outputs.iter().all(|output| has_elements(&output.fact.shape));
    if is_ordinary && let Some(mut view) = inputs.first().and_then(|input| input.changed(node)) {
        // Between tract's own nodes, it stays as it was.
        if let Some(plain) =
            inputs[0].plain.filter(|_| builder.producer(&inputs[0]).is_none() && view.tensor().is_none())
        {
            view.plain = builder.copy(node, &[plain])?[0].plain;
        }
        return Ok(tvec!(view));
    }
    if let Some(constants) = fold(builder, node, inputs)? {
        return Ok(constants);
    }
    if let Some(value) = reduce::reduce(builder, node, inputs)? {
        return Ok(tvec!(value));
    }
    if is_ordinary {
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

/// Computes a node on large constants, such as one that dequantises weights.
fn fold(builder: &mut Builder, node: &TypedNode, inputs: &[Value]) -> TractResult<Option<TVec<Value>>> {
    /// From 4-bit weights to `f32`.
    const MAX_GROWTH: usize = 8;
    rule_if!(!inputs.is_empty() && inputs.iter().all(|input| input.tensor().is_some()));
    let dense = |input: &Value| builder.densely(input)?.tensor().cloned().context("a constant stays one");
    let tensors = inputs.iter().map(dense).collect::<TractResult<TVec<_>>>()?;
    let limit = SMALL_BYTES + MAX_GROWTH * tensors.iter().map(|tensor| tensor.as_bytes().len()).sum::<usize>();
    let facts: TVec<_> = node.outputs.iter().map(|output| output.fact.clone()).collect();
    rule_if!(facts.iter().all(|fact| fact.datum_type.is_copy()));
    let was_f16 = node.op_is::<Cast>() && inputs[0].datum_type == DatumType::F16;
    let value = |tensor| Value { was_f16, ..Value::constant(tensor) };
    Ok(evaluate(&*node.op, tensors, &facts, limit)?.map(|tensors| tensors.into_iter().map(value).collect()))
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
