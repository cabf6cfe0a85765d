//! Finds attention where a model spells it out: a product, a softmax with a few nodes round it, and a second product.

use std::ops::RangeInclusive;

use millstone::Step;
use smallvec::smallvec;

use super::{Compiler, fused};
use crate::graph::{Fused, Node, Value};
use crate::operators::Arithmetic::{Add, Div, Mul};
use crate::operators::{Op, View};

/// No exporter puts more nodes between the products.
const MAX_STAGES: usize = 10;
/// A factor beyond these might be what keeps the sums in range.
const MODEST: RangeInclusive<f32> = 1.0 / 64.0..=1.0;

impl Compiler {
    pub(super) fn fuse_attention(&mut self, index: usize) {
        let node = &self.graph.nodes[index];
        let (Op::MatMul, &[weights, values]) = (&node.op, &node.inputs[..]) else { return };
        let Some((scores, mut stages)) = self.scores_of(weights, false, MAX_STAGES) else { return };
        let [queries, keys] = [0, 1].map(|side| self.unscaled(scores.inputs[side], &mut stages));
        let [keys, values] = match [keys, values].map(|own| self.graph.widened(own)) {
            [Some(keys), Some(values)] if self.graph.kind(keys) == self.graph.kind(values) => [keys, values],
            _ => [keys, values],
        };
        self.replace(index, Node { op: Op::Attend, inputs: smallvec![queries, keys, values], stages, ..node.clone() });
    }

    /// In 8-bit attention, the weights are rounded with one scale for all heads, so they must all be stored.
    pub(super) fn fuse_byte_weights(&mut self, index: usize) {
        let node = &self.graph.nodes[index];
        if let Op::QuantizeDynamic = node.op
            && let Some(softmax) = self.sole_source(node.inputs[0]).filter(|own| own.stages.is_empty())
            && let Op::Softmax { axes, is_log: false, is_safe: false } = &softmax.op
            && let Some(scores @ Node { op: Op::MatMulInteger, .. }) = self.sole_source(softmax.inputs[0])
            && !self.graph.is_constant(scores.inputs[1])
        {
            let (op, outputs) = (Op::ByteWeights(axes.clone()), node.outputs.clone());
            self.replace(index, Node { op, outputs, ..scores.clone() });
        }
    }

    /// The product that leads to a value through nodes with no other reader, and those nodes.
    fn scores_of(&self, value: Value, is_before_softmax: bool, room: usize) -> Option<(&Node, Vec<Fused>)> {
        let node = self.sole_source(value)?;
        let sides: &[usize] = match (&node.op, is_before_softmax) {
            (Op::MatMul, true) => return (!self.graph.is_constant(node.inputs[1])).then(|| (node, Vec::new())),
            (Op::View(View::Reshape { .. }), _) | (Op::Softmax { .. }, false) | (Op::Step(Step::Tanh), true) => &[0],
            (Op::Arithmetic(Add | Mul | Div), true) => &[0, 1],
            (Op::Where, true) => &[1, 2],
            _ => return None,
        };
        sides.iter().find_map(|&side| {
            let is_before_softmax = is_before_softmax || matches!(node.op, Op::Softmax { .. });
            let (scores, mut stages) = self.scores_of(node.inputs[side], is_before_softmax, room.checked_sub(1)?)?;
            stages.push(fused(node, side));
            Some((scores, stages))
        })
    }

    /// Exporters scale the queries and the keys in passes of their own. After the product, that is free.
    fn unscaled(&self, value: Value, stages: &mut Vec<Fused>) -> Value {
        let graph = &self.graph;
        let is_factor = |own: Value| match graph.tensor(own) {
            Some(_) => graph.number(own).is_some_and(|factor| MODEST.contains(&factor)),
            // PyTorch computes it from the head size, and takes its root so that each side has half.
            None => {
                matches!(graph.producer(graph.widened(own).unwrap_or(own)).0, Op::Step(Step::Sqrt))
                    && graph.dims(own).is_some_and(|dims| matches!(dims[..], [] | [1]))
            }
        };
        let Some(sides) = graph.sides_of(value, Mul).filter(|_| self.readers[value.0] == 1) else { return value };
        let Some(side) = (0..2).find(|&side| is_factor(sides[1 - side])) else { return value };
        stages.insert(0, fused(graph.node(value), side));
        sides[side]
    }
}
