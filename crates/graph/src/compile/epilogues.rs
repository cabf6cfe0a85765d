//! An elementwise node joins the stages of the operator before it, if nothing else reads that operator's output.

use smallvec::smallvec;

use super::{Compiler, fused};
use crate::graph::{Fused, Node, Value};
use crate::operators::Op;
use crate::tensor::Type;

/// How much it saves to join this operator's stages, if it takes any.
fn gain(op: &Op) -> Option<usize> {
    match op {
        Op::MatMul | Op::MatMulInteger | Op::MatMulNBits(_) | Op::Conv(_) => Some(2),
        Op::Map | Op::Norm { .. } | Op::Combine(_) => Some(1),
        Op::Dequantize | Op::Softmax { .. } => Some(0),
        _ => None,
    }
}

fn takes_views(op: &Op) -> bool {
    gain(op) == Some(2) || matches!(op, Op::Softmax { .. })
}

impl Compiler {
    pub(super) fn fuse_epilogue(&mut self, index: usize) {
        let node = &self.graph.nodes[index];
        let kind = self.graph.kind(node.inputs[0]);
        let (sides, starts_map) = match node.op {
            Op::Step(_) | Op::Arithmetic(_) if kind == Type::F32 => (0..node.inputs.len(), true),
            Op::Cast(Type::F32) if kind == Type::I32 => (0..1, false),
            Op::Quantize => (0..1, false),
            // The operator before it can then write straight into the host's tensor.
            Op::View(ref view) if view.keeps_order() && self.outputs.contains(&node.outputs[0]) => (0..1, false),
            _ => return,
        };
        // Of two that gain as much, the later is the more likely to have its operand ready and in cache.
        let heads = sides.clone().filter_map(|side| Some((side, self.head_of(node.inputs[side])?)));
        let heads = heads.filter(|(_, (head, _))| match node.op {
            Op::View(_) => takes_views(&head.op),
            _ => !matches!(head.op, Op::Softmax { .. }),
        });
        let new = match heads.max_by_key(|(side, (head, _))| (gain(&head.op), node.inputs[*side].0)) {
            Some((side, (head, views))) => {
                let stages = head.stages.iter().cloned().chain(views).chain([fused(node, side)]).collect();
                Node { stages, outputs: node.outputs.clone(), ..head.clone() }
            }
            None if starts_map => {
                let side = sides.into_iter().find(|&side| !self.graph.is_constant(node.inputs[side])).unwrap_or(0);
                Node {
                    op: Op::Map,
                    inputs: smallvec![node.inputs[side]],
                    stages: vec![fused(node, side)],
                    ..node.clone()
                }
            }
            None => return,
        };
        self.replace(index, new);
    }

    /// The node that can take further stages on a value, and the views that lie between.
    fn head_of(&self, value: Value) -> Option<(&Node, Vec<Fused>)> {
        let node = self.sole_source(value)?;
        if let Op::View(view) = &node.op {
            let (head, mut views) =
                self.head_of(node.inputs[0]).filter(|(head, _)| view.keeps_elements() && takes_views(&head.op))?;
            views.push(fused(node, 0));
            return Some((head, views));
        }
        gain(&node.op).map(|_| (node, Vec::new()))
    }
}
