//! Products that read one input, such as queries, keys and values, as one call.

use std::collections::HashMap;

use super::{Compiler, removed};
use crate::graph::{Node, Value};
use crate::operators::{Op, Projections};
use crate::tensor::Type;

impl Compiler {
    pub(super) fn group_projections(&mut self) {
        let (mut groups, mut open): (Vec<Vec<usize>>, HashMap<_, usize>) = Default::default();
        for index in self.varying() {
            let node = &self.graph.nodes[index];
            let Op::Linear(linear) = &node.op else { continue };
            if self.graph.kind(node.inputs[0]) != Type::F32
                || node.stages.iter().any(|stage| matches!(stage.op, Op::Quantize))
            {
                continue;
            }
            // A group runs where its first member stood.
            let is_ready =
                |value: Value, first: usize| self.graph.is_constant(value) || self.graph.facts[value.0].node < first;
            let has_room = |group: &[usize]| {
                group.len() < Projections::MAX_MEMBERS && node.reads().all(|value| is_ready(value, group[0]))
            };
            let key = (node.inputs[0], linear.precision);
            match open.get(&key).filter(|&&group| has_room(&groups[group])) {
                Some(&group) => groups[group].push(index),
                None => {
                    open.insert(key, groups.len());
                    groups.push(vec![index]);
                }
            }
        }
        for group in groups.into_iter().filter(|group| group.len() > 1) {
            let (mut members, first) = (Vec::new(), &self.graph.nodes[group[0]]);
            let mut all = Node { inputs: first.inputs.clone(), ..removed(first) };
            for &index in &group {
                let node = &mut self.graph.nodes[index];
                if let Node { op: Op::Linear(linear), stages, outputs, .. } = std::mem::replace(node, removed(node)) {
                    members.push((linear, stages.len()));
                    all.stages.extend(stages);
                    all.outputs.extend(outputs);
                }
            }
            self.graph.nodes[group[0]] = Node { op: Op::Projections(Projections(members)), ..all };
        }
    }
}
