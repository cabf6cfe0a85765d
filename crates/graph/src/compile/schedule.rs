//! Gives each value a place: among the program's constants, or in a slot that is used again once it has been read.

use std::collections::HashMap;

use anyhow::{Context as _, Result};

use super::{Compiler, removed};
use crate::graph::Value;
use crate::operators::Runtime;
use crate::program::{Instruction, Program};

impl Compiler {
    pub(super) fn schedule(mut self, runtime: &Runtime) -> Result<Program> {
        let (order, outputs) = (self.varying(), &self.outputs);
        let (mut places, mut constants) = (HashMap::from([(Value::ABSENT, Value::ABSENT)]), Vec::new());
        let mut last_reader = HashMap::new();
        let reads = order.iter().flat_map(|&index| self.graph.nodes[index].reads().map(move |value| (value, index)));
        for (value, reader) in reads.chain(outputs.iter().map(|&output| (output, usize::MAX))) {
            if last_reader.insert(value, reader).is_none() && self.graph.is_constant(value) {
                let tensor =
                    self.graph.evaluate(value).with_context(|| format!("node `{}`", self.graph.node(value).name))?;
                places.insert(value, Value(constants.len()));
                constants.push(if tensor.can_be_kept() { tensor } else { tensor.to_own()? });
            }
        }

        let (first_slot, mut slots, mut free) = (constants.len(), self.graph.inputs.len(), Vec::new());
        places.extend(self.graph.inputs.iter().copied().zip((first_slot..).map(Value)));
        let mut instructions = Vec::new();
        for index in order {
            let node = &mut self.graph.nodes[index];
            let mut node = std::mem::replace(node, removed(node));
            for &output in &node.outputs {
                let slot = free.pop().unwrap_or(slots);
                slots = slots.max(slot + 1);
                places.insert(output, Value(first_slot + slot));
            }
            let ended = node
                .reads()
                .chain(node.outputs.clone())
                .filter(|value| last_reader.get(value).is_none_or(|&last| last == index));
            let mut frees: smallvec::SmallVec<_> =
                ended.filter_map(|value| places[&value].0.checked_sub(first_slot)).collect();
            frees.sort_unstable();
            frees.dedup();
            free.extend(&frees);
            let targets = node.outputs.iter().map(|own| outputs.iter().position(|output| output == own)).collect();
            let of_stages = node.stages.iter_mut().flat_map(|stage| &mut stage.inputs);
            node.inputs.iter_mut().chain(&mut node.outputs).chain(of_stages).for_each(|value| *value = places[value]);
            instructions.push(Instruction { node, targets, frees });
        }
        let inputs = self.graph.inputs.iter().map(|&input| self.graph.kind(input)).collect();
        let outputs = outputs.iter().map(|output| places[output]).collect();
        Ok(Program { constants, inputs, instructions, outputs, slots, runtime: runtime.clone() })
    }
}
