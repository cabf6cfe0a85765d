//! Products that read one input, such as queries, keys and values, as one call.

use millstone::Precision;
use tract_onnx::tract_core::internal::*;

use super::builder::Builder;
use crate::layout::Layout;
use crate::operators::{Arithmetic, Fused, Linear, Projections, Steps};

/// What the members of a group have in common.
type Key = (OutletId, Layout, Precision);

struct Member {
    node: usize,
    linear: Linear,
    steps: Steps,
}

/// Only constant operands are sure not to depend on another member.
fn member(model: &TypedModel, node: &TypedNode) -> Option<(Key, Member)> {
    let fused = node.op_as::<Fused>()?;
    let linear = fused.operator_as::<Linear>()?;
    let Arithmetic::Floats(precision) = linear.arithmetic else { return None };
    let is_constant = |&input| model.outlet_fact(input).is_ok_and(|fact| fact.konst.is_some());
    let member = Member { node: node.id, linear: linear.clone(), steps: fused.steps.clone() };
    let is_inner = !model.outputs.contains(&node.id.into());
    (is_inner && node.inputs[1..].iter().all(is_constant))
        .then(|| ((node.inputs[0], linear.input.clone(), precision), member))
}

pub fn projections(builder: &mut Builder) -> TractResult<()> {
    let mut groups: Vec<(Key, Vec<Member>)> = Vec::new();
    for (key, member) in builder.model.nodes.iter().filter_map(|node| member(&builder.model, node)) {
        match groups.iter_mut().find(|(other, members)| *other == key && members.len() < Projections::MAX_MEMBERS) {
            Some((_, members)) => members.push(member),
            None => groups.push((key, vec![member])),
        }
    }
    for ((_, _, precision), members) in groups.into_iter().filter(|(_, members)| members.len() > 1) {
        let nodes: Vec<TypedNode> = members.iter().map(|member| builder.model.node(member.node).clone()).collect();
        let operands = nodes.iter().flat_map(|node| &node.inputs[1..]);
        let inputs: Vec<OutletId> = nodes[0].inputs[..1].iter().chain(operands).copied().collect();
        let outputs = nodes.iter().map(|node| node.outputs[0].fact.clone()).collect();
        let members = members.into_iter().map(|member| (member.linear, member.steps)).collect();
        builder.name = format!("{}.grouped", nodes[0].name);
        let values = builder.replace_with_many(Projections { members, precision }, &inputs, outputs)?;
        for (node, value) in nodes.iter().zip(values) {
            let outlet = builder.outlet(&value)?;
            node.outputs[0].successors.iter().try_for_each(|&reader| builder.model.add_edge(outlet, reader))?;
        }
    }
    Ok(())
}
