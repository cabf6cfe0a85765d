//! tract's own translation of a node, made apart from the graph and then spliced into it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tract_onnx::pb::{AttributeProto, NodeProto};
use tract_onnx::tract_core::ops::konst::Const;
use tract_onnx::tract_core::ops::scan::Scan;
use tract_onnx::tract_core::ops::source::TypedSource;
use tract_onnx::tract_hir::internal::*;

use super::mean;
use super::node::{Node, Outputs, value_of};
use crate::graph::{append, falls_as_lengths_grow, is_simple};
use crate::seal;

/// The inputs that tract can take as symbolic lengths. It sees all others as ordinary integers.
fn takes_lengths(operator: &str, slot: usize) -> bool {
    matches!((operator, slot), ("Pad" | "Tile" | "TopK", 1) | ("Range", _) | ("Resize", 3))
}

/// Others may divide by zero or go out of bounds, so they are built for an empty input as a case of its own.
fn handles_empty_inputs(op: &dyn TypedOp) -> bool {
    is_simple(op) || op.is::<TypedSource>() || op.is::<Const>()
}

/// The attributes that tract does not read, and so would silently compute something else.
fn ignored_attributes(operator: &str) -> &'static [&'static str] {
    match operator {
        "And" | "Equal" | "Greater" | "Less" | "Or" | "Pow" | "Xor" => &["axis"],
        "BatchNormalization" => &["training_mode"],
        "GRU" | "LSTM" | "RNN" => &["activations", "clip", "input_forget"],
        "HammingWindow" => &["alpha", "beta"],
        "MeanVarianceNormalization" => &["across_channels", "epsilon", "normalize_variance"],
        "QLinearConv" => &["channels_last"],
        "Scan" => &["directions"],
        "SpaceToDepth" => &["mode"],
        _ => &[],
    }
}

/// The first of those that the node has at a value that matters.
pub fn ignored_attribute(proto: &NodeProto) -> Option<&str> {
    let is_default = |attribute: &AttributeProto| match &*attribute.name {
        "across_channels" | "channels_last" | "input_forget" | "training_mode" => attribute.i == 0,
        "directions" => attribute.ints.iter().all(|&direction| direction == 0),
        "mode" => attribute.s == b"DCR",
        "normalize_variance" => attribute.i == 1,
        _ => false,
    };
    let ignored = ignored_attributes(&proto.op_type);
    Some(&proto.attribute.iter().find(|attribute| ignored.contains(&&*attribute.name) && !is_default(attribute))?.name)
}

pub fn translate(node: &mut Node<'_>) -> Outputs {
    let version = node.context.onnx_operator_set_version;
    // These take single numbers in just one of the two shapes that exporters give them.
    let (first, shape): (_, &[_]) = match &*node.proto.op_type {
        "HammingWindow" if version >= 29 => {
            bail!("tract lacks this form of it, from version {version} of ONNX's operators")
        }
        "NonMaxSuppression" => (2, &[TDim::Val(1)]),
        "Range" => (0, &[]),
        _ => (node.inputs.len(), &[]),
    };
    for number in node.inputs.iter_mut().skip(first).flatten() {
        *number = node.graph.reshape(*number, shape)?;
    }
    translate_as(node, node.proto)
}

/// For a node with other attributes than the file's.
pub fn translate_as(node: &mut Node<'_>, proto: &NodeProto) -> Outputs {
    if let Some(name) = ignored_attribute(proto) {
        bail!("its attribute `{name}` is not supported");
    }
    // tract counts an omitted input or output at the end of its list as present.
    let mut proto = Cow::Borrowed(proto);
    while proto.input.last().is_some_and(String::is_empty) {
        proto.to_mut().input.pop();
    }
    while proto.output.last().is_some_and(String::is_empty) {
        proto.to_mut().output.pop();
    }
    let (op, captured) = match &*proto.op_type {
        "ReduceMean" => mean::build(node.context, &proto)?,
        operator => node.context.framework.op_register.0[operator](node.context, &proto)?,
    };

    let mut inputs = Vec::new();
    for (slot, input) in node.inputs.iter().enumerate().filter_map(|(slot, &input)| Some((slot, input?))) {
        let is_symbolic = takes_lengths(&proto.op_type, slot) && node.graph.fact(input).konst.is_none();
        inputs.push(match is_symbolic.then(|| node.graph.lengths(input)).flatten() {
            Some(lengths) => node.graph.constant(lengths)?,
            None => input,
        });
    }
    for name in captured {
        inputs.push(value_of(node.scope, &name)?);
    }

    let facts: Vec<_> = inputs.iter().map(|&input| node.graph.fact(input).clone()).collect();
    let outputs = proto.output.iter().filter(|name| !name.is_empty()).count();
    let symbols = node.graph.model.symbols.clone();
    let is_decidable =
        facts.iter().flat_map(|fact| fact.shape.iter()).all(|len| node.graph.assumptions.is_decidable(len));
    let expansion = catch_unwind(AssertUnwindSafe(|| expand_alone(op, &facts, outputs, symbols, is_decidable)));
    let mut expansion = expansion.unwrap_or_else(|_| bail!("tract cannot translate it"))?;
    if proto.op_type == "Scan" {
        for scan in expansion.nodes.iter_mut().filter_map(|node| node.op_as_mut::<Scan>()) {
            seal::hide_from_rewrites(&mut scan.body);
        }
    }
    if !expansion.nodes.iter().all(|node| handles_empty_inputs(&*node.op)) {
        let assumptions = &mut node.graph.assumptions;
        let mut symbolic = facts.iter().flat_map(|fact| fact.shape.iter()).filter(|len| len.as_i64().is_none());
        let is_usable = |len| assumptions.at_least(len, &TDim::Val(1)) && !falls_as_lengths_grow(len);
        ensure!(symbolic.all(is_usable), "the lengths of its inputs must be known");
    }
    inputs.retain(|&input| node.graph.fact(input).konst.is_none());
    let outputs = node.graph.splice(&expansion, &inputs, false)?;
    outputs.into_iter().map(|output| checked(node, output)).collect()
}

/// A model of this one operator, whose inputs are those of these facts that are not constants.
fn expand_alone(
    mut op: Box<dyn InferenceOp>,
    inputs: &[TypedFact],
    outputs: usize,
    symbols: SymbolScope,
    checks_shapes: bool,
) -> TractResult<TypedModel> {
    ensure!(op.nboutputs()? == outputs, "it has {outputs} outputs, and tract supports {}", op.nboutputs()?);
    let mut source = InferenceModel { symbols: symbols.clone(), ..InferenceModel::default() };
    let (mut model, mut mapping) = (TypedModel { symbols, ..TypedModel::default() }, HashMap::new());
    for (slot, fact) in inputs.iter().enumerate() {
        let name = format!("input {slot}");
        let outlet = match &fact.konst {
            Some(tensor) => {
                append(&mut model, name.clone(), Box::new(Const::new(tensor.clone())?), &[], tvec!(tensor.try_into()?))?
                    [0]
            }
            None => model.add_source(&name, fact.clone())?,
        };
        mapping.insert(source.add_source(name, fact.into())?, outlet);
    }
    let unknown = vec![InferenceFact::default(); outputs];
    let known = source.nodes.iter().map(|node| &node.outputs[0].fact).collect();
    let (_, mut inferred, _) = op.infer_facts(known, unknown.iter().collect(), tvec!())?;
    // tract cannot prove that two expressions in lengths that depend on the data are the same.
    inferred.iter_mut().filter(|_| !checks_shapes).for_each(|fact| fact.shape = ShapeFactoid::default());
    let id = source.add_node("node", op, inferred)?;
    for slot in 0..inputs.len() {
        source.add_edge(slot.into(), InletId::new(id, slot))?;
    }
    model.outputs = source.node(id).op.to_typed(&source, source.node(id), &mut model, &mapping)?.into_vec();
    Ok(model)
}

/// An output in an ordinary type, whose lengths mean what they say.
fn checked(node: &mut Node<'_>, output: OutletId) -> TractResult<OutletId> {
    let shape = node.graph.shape(output);
    for len in &shape {
        let assumptions = &mut node.graph.assumptions;
        ensure!(
            assumptions.at_least(len, &TDim::Val(0)),
            "its output would have a length of {}",
            assumptions.describe(len)
        );
        ensure!(
            !matches!(len, TDim::Broadcast(_)) || !assumptions.is_decidable(len),
            "its inputs' lengths differ: {len}"
        );
    }
    let wanted = match node.graph.fact(output).datum_type {
        _ if node.proto.op_type == "Range" => node.graph.fact(node.input(0)?).datum_type,
        DatumType::TDim => DatumType::I64,
        own => own,
    };
    node.graph.cast(output, wanted)
}
