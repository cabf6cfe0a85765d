//! The order in which a graph's nodes are imported. Files need not list them in one that works.

use std::collections::HashSet;

use tract_onnx::pb::{GraphProto, NodeProto};
use tract_onnx::tract_core::internal::*;

/// The names that a node reads, with those that its bodies take from outside.
fn reads(node: &NodeProto) -> Vec<&str> {
    let mut names: Vec<_> = node.input.iter().map(String::as_str).collect();
    for body in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
        let own: HashSet<&str> = body.node.iter().flat_map(|node| &node.output).map(String::as_str).collect();
        let mentioned = body.node.iter().flat_map(reads).chain(body.output.iter().map(|output| &*output.name));
        names.extend(mentioned.filter(|name| !own.contains(name)));
    }
    names
}

/// The nodes that the outputs depend on, each after those that it reads.
pub fn needed_nodes(graph: &GraphProto) -> TractResult<Vec<&NodeProto>> {
    #[derive(Clone, Copy)]
    enum Visit {
        Unseen,
        Started,
        Done,
    }
    let outputs =
        graph.node.iter().enumerate().flat_map(|(index, node)| node.output.iter().map(move |name| (&**name, index)));
    let producers: HashMap<&str, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let to_visit = |name: &str| producers.get(name).map(|&index| (index, false));
    let mut stack: Vec<_> = graph.output.iter().rev().filter_map(|output| to_visit(&output.name)).collect();
    let (mut visits, mut order) = (vec![Visit::Unseen; graph.node.len()], Vec::new());
    while let Some((index, has_inputs)) = stack.pop() {
        let node = &graph.node[index];
        match visits[index] {
            Visit::Unseen => {
                visits[index] = Visit::Started;
                stack.push((index, true));
                stack.extend(reads(node).into_iter().rev().filter_map(to_visit));
            }
            Visit::Started => {
                ensure!(has_inputs, "node `{}` depends on its own output", super::name_of(node));
                visits[index] = Visit::Done;
                order.push(node);
            }
            Visit::Done => {}
        }
    }
    Ok(order)
}
