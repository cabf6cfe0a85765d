//! The nodes that stay with tract, made ready to run and safe from its optimiser.
//!
//! Rewrites that span several nodes are where tract changes results: it folds `1 - Conv(x)` into a bias, or moves a stride
//! ahead of a softmax. So each node that needs code generated is optimised alone, and the simple nodes between those are
//! hidden behind an operator that offers no rewrites.

use std::collections::HashSet;

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::cast::cast;
use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_core::ops::konst::Const;

use crate::graph::{append, is_simple, replay};
use crate::operators::Own;

/// Also gives each output a value of its own, which goes by its name.
pub fn seal(source: TypedModel, output_names: &[String]) -> TractResult<TypedModel> {
    let (symbols, properties) = (source.symbols.clone(), source.properties.clone());
    let mut model = TypedModel { symbols, properties, ..TypedModel::default() };
    let input = |&input: &OutletId| model.add_source(&source.node(input.node).name, source.outlet_fact(input)?.clone());
    let inputs = source.inputs.iter().map(input).collect::<TractResult<TVec<_>>>()?;
    let outputs = replay(&source, &inputs, |node, inputs| {
        let (op, model) = (&*node.op, &mut model);
        if is_simple(op) || op.is::<Const>() || op.is::<Own>() || op.is::<Sealed>() {
            return copy(model, node, inputs);
        }
        if inputs.iter().any(|&input| model.outlet_fact(input).is_ok_and(holds_lengths)) {
            return copy(model, &TypedNode { op: Box::new(Sealed(node.op.clone())), ..node.clone() }, inputs);
        }
        let (optimised, inputs) =
            optimise_alone(model, node, inputs).with_context(|| format!("node `{}`", node.name))?;
        replay(&optimised, &inputs, |node, inputs| copy(model, node, inputs))
    })?;
    for (mut output, name) in outputs.into_iter().zip(output_names) {
        let is_input = model.inputs.contains(&output) && model.node(output.node).name != *name;
        if is_input || model.outputs.contains(&output) {
            let fact = model.outlet_fact(output)?.without_value();
            output = append(&mut model, format!("{name}.output"), Box::new(Identity), &[output], tvec!(fact))?[0];
        }
        model.set_outlet_label(output, name.clone())?;
        model.outputs.push(output);
    }
    // Nodes that were optimised apart may have come by the same name.
    let mut names = HashSet::new();
    for node in &mut model.nodes {
        while !names.insert(node.name.clone()) {
            node.name = format!("{}.{}", node.name, node.id);
        }
    }
    hide_from_rewrites(&mut model);
    model.into_compact()
}

fn holds_lengths(fact: &TypedFact) -> bool {
    fact.datum_type == DatumType::TDim && fact.konst.is_some()
}

pub fn hide_from_rewrites(model: &mut TypedModel) {
    for node in model.nodes.iter_mut().filter(|node| is_simple(&*node.op)) {
        node.op = Box::new(Sealed(node.op.clone()));
    }
}

fn copy(model: &mut TypedModel, node: &TypedNode, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
    let facts = node.outputs.iter().map(|output| output.fact.clone()).collect();
    append(model, node.name.clone(), node.op.clone(), inputs, facts)
}

/// An optimised model of this one node, and the values of `model` that are its inputs.
fn optimise_alone(
    model: &TypedModel,
    node: &TypedNode,
    inputs: &[OutletId],
) -> TractResult<(TypedModel, TVec<OutletId>)> {
    let mut alone = TypedModel { symbols: model.symbols.clone(), ..TypedModel::default() };
    let (mut own, mut varying) = (TVec::new(), TVec::new());
    for (slot, &input) in inputs.iter().enumerate() {
        let (producer, name) = (model.node(input.node), format!("{}.input.{slot}", node.name));
        let (is_constant, fact) = (producer.op_is::<Const>(), model.outlet_fact(input)?);
        own.push(if is_constant {
            append(&mut alone, name, producer.op.clone(), &[], producer.op.output_facts(&[])?)?[0]
        } else {
            varying.push(input);
            alone.add_source(name, fact.without_value())?
        });
    }
    alone.outputs = copy(&mut alone, node, &own)?.into_vec();
    Ok((alone.into_optimized()?, varying))
}

/// One of tract's stateless operators, which its optimiser cannot see.
#[derive(Clone, Debug)]
struct Sealed(Box<dyn TypedOp>);

/// tract would merge equal nodes, and two outputs with them.
impl PartialEq for Sealed {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl Eq for Sealed {}

impl Op for Sealed {
    fn name(&self) -> StaticName {
        self.0.name()
    }

    fn info(&self) -> TractResult<Vec<String>> {
        self.0.info()
    }

    fn required_bound_symbols(&self, inputs: &[&TypedFact]) -> TVec<Symbol> {
        self.0.required_bound_symbols(inputs)
    }

    op_as_typed_op!();
}

impl EvalOp for Sealed {
    op_out_of_plan!();

    fn eval(&self, context: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        // An operator such as `Resize` takes symbolic lengths for its output's shape, but needs numbers to run.
        if !is_simple(&*self.0) {
            for lengths in inputs.iter_mut().filter(|input| input.datum_type() == DatumType::TDim) {
                *lengths = cast(DatumType::I64).eval(context, tvec!(lengths.clone()))?.remove(0);
            }
        }
        self.0.eval(context, inputs)
    }
}

impl TypedOp for Sealed {
    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.0.output_facts(inputs)?.iter().map(TypedFact::without_value).collect())
    }

    fn set_symbols(
        &self,
        source: &TypedModel,
        node: &TypedNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
        values: &HashMap<Symbol, TDim>,
    ) -> TractResult<TVec<OutletId>> {
        let outputs = self.0.set_symbols(source, node, target, mapping, values)?;
        let node = target.node_mut(outputs[0].node);
        if is_simple(&*node.op) {
            node.op = Box::new(Self(node.op.clone()));
        }
        Ok(outputs)
    }

    as_op!();
}
