//! Replaces the nodes that millstone runs with islands, each of which is one program of `millstone-graph`.

mod constants;
mod images;
mod nodes;
mod products;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use millstone_graph::{Graph, Program, Runtime, Value, islands};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::binary::TypedBinOp;
use tract_onnx::tract_core::ops::cast::cast;
use tract_onnx::tract_core::ops::element_wise::ElementWiseOp;
use tract_onnx::tract_core::ops::konst::Const;

use self::nodes::{Source, Translation};
use crate::Millstone;
use crate::graph::{append, constant_fact, is_simple};
use crate::operators::{Island, Own, type_of};

/// Larger intermediate tensors are too much to hold between runs.
const MAX_SPARE_BYTES: usize = 64 << 20;

/// An island that is in the model, and has yet to be compiled.
struct Pending {
    node: usize,
    members: HashSet<usize>,
    /// The model's values that its outputs stand for, and their own in the graph.
    outputs: Vec<(OutletId, Value)>,
    graph: Graph,
    program: Arc<OnceLock<Program>>,
}

pub fn lower(mut model: TypedModel, options: &Millstone) -> TractResult<TypedModel> {
    constants::fold_for_tract(&mut model)?;
    let (source, order) = (Source::new(&model)?, model.eval_order()?);
    let place: HashMap<_, _> = order.iter().copied().zip(0..).collect();
    let sources = Vec::from_iter(
        order.iter().map(|&id| Vec::from_iter(model.node(id).inputs.iter().map(|input| place[&input.node]))),
    );
    let is_taken = Vec::from_iter(order.iter().map(|&id| source.takes(&model, id)));
    let computes = |op: &dyn TypedOp| !is_simple(op) || op.is::<TypedBinOp>() || op.is::<ElementWiseOp>();

    let mut pending = Vec::new();
    for island in islands(&sources, &is_taken) {
        // tract moves its own tensors with fewer copies.
        let members = Vec::from_iter(island.into_iter().map(|index| order[index]));
        if members.iter().any(|&id| computes(&*model.node(id).op)) {
            pending.push(add_island(&mut model, &source, &members, options)?);
        }
    }
    for Pending { node, members, outputs, .. } in &pending {
        for (slot, &(old, _)) in outputs.iter().enumerate() {
            let (new, readers) = (OutletId::new(*node, slot), model.outlet_successors(old).to_vec());
            readers
                .into_iter()
                .filter(|reader| !members.contains(&reader.node))
                .try_for_each(|reader| model.add_edge(new, reader))?;
            model.outputs.iter_mut().filter(|output| **output == old).for_each(|output| *output = new);
        }
    }
    model.compact()?;
    let runtime = Runtime::new(MAX_SPARE_BYTES);
    for Pending { outputs, graph, program, .. } in pending {
        _ = program.set(graph.compile(&Vec::from_iter(outputs.into_iter().map(|(_, value)| value)), &runtime)?);
    }
    Ok(model)
}

fn add_island(model: &mut TypedModel, source: &Source, order: &[usize], options: &Millstone) -> TractResult<Pending> {
    let members = HashSet::from_iter(order.iter().copied());
    let mut translation = Translation::new(Graph::new().allow_winograd(options.allows_winograd), model, source);
    let mut outputs = Vec::new();
    for node in order.iter().map(|&id| model.node(id)) {
        for (slot, value) in
            translation.add(node).with_context(|| format!("node `{}`", node.name))?.into_iter().enumerate()
        {
            let (outlet, output) = (OutletId::new(node.id, slot), &node.outputs[slot]);
            if model.outputs.contains(&outlet) || output.successors.iter().any(|reader| !members.contains(&reader.node))
            {
                outputs.push((outlet, translation.graph.cast(value, type_of(output.fact.datum_type)?)?));
            }
        }
    }
    let (Translation { graph, inputs, lengths, .. }, name) =
        (translation, format!("{}.island", model.node(order[0]).name));

    // tract works out the symbolic lengths that the island's shapes have.
    let mut input = |outlet: Option<OutletId>| {
        outlet.map_or_else(
            || {
                let tensor = rctensor1(&lengths);
                let symbolic = append(
                    model,
                    format!("{name}.symbols"),
                    Box::new(Const::new(tensor.clone())?),
                    &[],
                    tvec!(constant_fact(&tensor)),
                )?;
                Ok(append(
                    model,
                    format!("{name}.lengths"),
                    Box::new(cast(DatumType::I64)),
                    &symbolic,
                    tvec!(i64::fact([lengths.len()])),
                )?[0])
            },
            TractResult::Ok,
        )
    };
    let inputs = inputs.into_iter().map(&mut input).collect::<TractResult<Vec<_>>>()?;
    let facts = outputs
        .iter()
        .map(|&(outlet, _)| Ok(model.outlet_fact(outlet)?.without_value()))
        .collect::<TractResult<TVec<_>>>()?;
    let defines_lengths = order.iter().any(|&id| model.node(id).op.mints_runtime_symbols());
    let island = Island { program: Arc::default(), executor: options.executor.clone(), defines_lengths };
    let (node, program) = (model.nodes.len(), island.program.clone());
    append(model, name, Box::new(Own::new(island, facts.clone())), &inputs, facts)?;
    Ok(Pending { node, members, outputs, graph, program })
}
