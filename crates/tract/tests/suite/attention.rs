//! Attention as exporters spell it, and what only looks like it.

use tract_onnx::prelude::*;

use crate::graph::Attribute::Int;
use crate::graph::{Graph, Id};
use crate::support::check;

const FUSED: &str = "Attention Linear Projections";
const MASKED: &str = "Attention Linear Mask Projections";
const SPELLED_OUT: &str = "Linear MatMul MatMul Projections Rearrange Softmax";

fn heads(g: &Graph, x: Id, order: &[i64]) -> Id {
    g.transpose(g.reshape(g.dense(x, 24, 24), &[0, 0, 3, 8]), order)
}

/// Three heads on `x`, with `weigh` from the scores to the weights.
fn block(g: &Graph, x: Id, weigh: impl FnOnce(Id) -> Id) -> Id {
    let scores = g.op("MatMul", &[heads(g, x, &[0, 2, 1, 3]), heads(g, x, &[0, 2, 3, 1])]);
    let mixed = g.op("MatMul", &[weigh(g.op("Div", &[scores, g.scalar(3.0)])), heads(g, x, &[0, 2, 1, 3])]);
    g.dense(g.reshape(g.transpose(mixed, &[0, 2, 1, 3]), &[0, 0, 24]), 24, 24)
}

#[test]
fn any_batch_and_length_need_no_copy() {
    for shape in ["B S 24", "1 S 24", "2 9 24", "B 2 24"] {
        let g = Graph::default();
        check(&g.model(&[block(&g, g.input(shape), |scores| g.op("Softmax", &[scores]))]), FUSED);
    }
}

#[test]
fn masks_broadcast_in_any_way() {
    for shape in ["B 1 1 S", "S S", "3 S S", "B 3 S S", "B 1 S 1"] {
        let g = Graph::default();
        let y = block(&g, g.input("B S 24"), |scores| g.op("Softmax", &[g.op("Add", &[g.input(shape), scores])]));
        check(&g.model(&[y]), MASKED);
    }
}

#[test]
fn a_selection_is_a_mask_only_if_its_fill_hides() {
    for (fill, expected) in [(f32::MIN, MASKED), (-1.0, SPELLED_OUT)] {
        let g = Graph::default();
        let seen = g.input_of(DatumType::Bool, "B 1 S S");
        let weigh = |scores| g.op("Softmax", &[g.op("Where", &[seen, scores, g.scalar(fill)])]);
        check(&g.model(&[block(&g, g.input("B S 24"), weigh)]), expected);
    }
}

#[test]
fn a_soft_cap_is_fused() {
    let g = Graph::default();
    let weigh = |scores| g.op("Softmax", &[g.op("Mul", &[g.op("Tanh", &[scores]), g.scalar(5.0)])]);
    check(&g.model(&[block(&g, g.input("B S 24"), weigh)]), FUSED);
}

#[test]
fn shared_scores_or_weights_are_kept() {
    for shared in 0..2 {
        let (g, mut values) = (Graph::default(), Vec::new());
        let y = block(&g, g.input("B S 24"), |scores| {
            values = vec![scores, g.op("Softmax", &[scores])];
            values[1]
        });
        check(&g.model(&[y, values[shared]]), SPELLED_OUT);
    }
}

#[test]
fn other_weights_are_not_attention() {
    let g = Graph::default();
    let (x, softmax) = (g.input("B S 24"), |scores| g.op("Softmax", &[scores]));
    let mask = g.input("B 1 1 S");
    let weighings: [&dyn Fn(Id) -> Id; 4] = [
        &|scores| g.op("LogSoftmax", &[scores]),
        &|scores| softmax(g.op("Sigmoid", &[scores])),
        &|scores| softmax(g.op("Mul", &[scores, mask])),
        &|scores| softmax(g.op("Mul", &[g.op("Add", &[scores, mask]), g.scalar(2.0)])),
    ];
    for weigh in weighings {
        check(&g.model(&[block(&g, x, weigh)]), SPELLED_OUT);
    }
    let transposed = block(&g, x, |scores| g.transpose(softmax(scores), &[0, 1, 3, 2]));
    check(&g.model(&[transposed]), SPELLED_OUT);
    let over_queries = block(&g, x, |scores| g.with("Softmax", &[scores], &[("axis", Int(2))]));
    check(&g.model(&[over_queries]), "Linear MatMul MatMul Projections Rearrange Rearrange Softmax");
}

#[test]
fn keys_may_be_fewer_and_shared_by_heads() {
    for [queries, keys, values] in
        [["B 4 S 8", "B 1 8 T", "B 1 T 5"], ["S 8", "8 T", "T 5"], ["B 1 8", "B 8 T", "B T 8"]]
    {
        let g = Graph::default();
        let weights = g.op("Softmax", &[g.op("MatMul", &[g.input(queries), g.input(keys)])]);
        let expected = if queries == "B 4 S 8" { "Attention Rearrange" } else { "Attention" };
        check(&g.model(&[g.op("MatMul", &[weights, g.input(values)])]), expected);
    }
}

#[test]
fn heads_may_be_merged_with_the_batch() {
    let g = Graph::default();
    let x = g.input("B 10 24");
    let [q, k, v] = [(); 3].map(|()| g.reshape(heads(&g, x, &[0, 2, 1, 3]), &[-1, 10, 8]));
    let mixed = g.op("MatMul", &[g.op("Softmax", &[g.op("MatMul", &[q, g.transpose(k, &[0, 2, 1])])]), v]);
    let merged = g.reshape(g.transpose(g.reshape(mixed, &[-1, 3, 10, 8]), &[0, 2, 1, 3]), &[0, 0, 24]);
    check(&g.model(&[g.dense(merged, 24, 24)]), FUSED);
}
