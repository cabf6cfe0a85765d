//! Turns a graph into a program. Each pass rewrites nodes where they stand, so their order stays valid.

mod attention;
mod epilogues;
mod grouping;
mod packing;
mod schedule;

use anyhow::Result;

use crate::graph::{Graph, Node, Value};
use crate::operators::{Op, Runtime};
use crate::program::Program;

struct Compiler {
    graph: Graph,
    /// How often each value is read, by nodes or as an output.
    readers: Vec<usize>,
    outputs: Vec<Value>,
}

impl Graph {
    /// Fuses its nodes and packs its weights, each of which it lets go of once that is packed.
    pub fn compile(self, outputs: &[Value], runtime: &Runtime) -> Result<Program> {
        let mut compiler = Compiler { readers: vec![0; self.facts.len()], graph: self, outputs: outputs.into() };
        for value in compiler.graph.nodes.iter().flat_map(Node::reads).chain(outputs.iter().copied()) {
            compiler.readers[value.0] += 1;
        }
        (0..compiler.graph.nodes.len()).rev().for_each(|index| compiler.remove_if_unread(index));
        for pass in [Compiler::fuse_attention, Compiler::fuse_epilogue, Compiler::fuse_byte_weights] {
            compiler.varying().into_iter().for_each(|index| pass(&mut compiler, index));
        }
        compiler.pack_weights()?;
        compiler.group_projections();
        compiler.schedule(runtime)
    }
}

impl Compiler {
    /// The nodes that a run computes.
    fn varying(&self) -> Vec<usize> {
        let is_computed =
            |node: &Node| !matches!(node.op, Op::Input | Op::Removed) && !self.graph.is_constant(node.outputs[0]);
        (0..self.graph.nodes.len()).filter(|&index| is_computed(&self.graph.nodes[index])).collect()
    }

    /// The node that makes a value, if that varies and only one reader would notice a change.
    fn sole_source(&self, value: Value) -> Option<&Node> {
        (!self.graph.is_constant(value) && self.readers[value.0] == 1).then(|| self.graph.node(value))
    }

    /// Puts a node in another's place, and removes whatever only the old one read.
    fn replace(&mut self, index: usize, node: Node) {
        node.reads().for_each(|value| self.readers[value.0] += 1);
        let mut released = vec![std::mem::replace(&mut self.graph.nodes[index], node)];
        while let Some(old) = released.pop() {
            for value in old.reads() {
                self.readers[value.0] -= 1;
                released.extend(self.take_if_unread(self.graph.facts[value.0].node));
            }
        }
    }

    fn take_if_unread(&mut self, index: usize) -> Option<Node> {
        let node = &mut self.graph.nodes[index];
        let is_unread = node.outputs.iter().all(|output| self.readers[output.0] == 0);
        is_unread.then(|| std::mem::replace(node, removed(node)))
    }

    fn remove_if_unread(&mut self, index: usize) {
        for value in self.take_if_unread(index).iter().flat_map(Node::reads) {
            self.readers[value.0] -= 1;
        }
    }
}

fn removed(node: &Node) -> Node {
    Node {
        name: node.name.clone(),
        op: Op::Removed,
        inputs: Default::default(),
        stages: Vec::new(),
        outputs: Default::default(),
    }
}

/// A node as a stage that follows its input on this side.
fn fused(node: &Node, side: usize) -> crate::graph::Fused {
    let mut inputs = node.inputs.clone();
    inputs[side] = Value::ABSENT;
    crate::graph::Fused { op: node.op.clone(), inputs, side }
}
