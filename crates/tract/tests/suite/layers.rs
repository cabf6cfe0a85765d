//! Products with weights, their epilogues, norms and elementwise chains.

use millstone_tract::Millstone;
use tract_onnx::prelude::*;

use crate::graph::Attribute::{Float, Int, Ints, Text};
use crate::graph::{Graph, Id};
use crate::support::{CLOSE, assert_agree, assert_close, check, inputs, load, load_plain, transformed};

fn gelu(g: &Graph, x: Id, root: f32) -> Id {
    let erf = g.op("Erf", &[g.op("Div", &[x, g.scalar(root)])]);
    g.op("Mul", &[g.op("Mul", &[x, g.op("Add", &[erf, g.scalar(1.0)])]), g.scalar(0.5)])
}

/// Also gives the centred values.
fn layer_norm(g: &Graph, x: Id, axes: [i64; 2], affine: &[usize]) -> [Id; 2] {
    let mean = |x, axis| g.with("ReduceMean", &[x], &[("axes", Ints(&[axis]))]);
    let centred = g.op("Sub", &[x, mean(x, axes[0])]);
    let variance = mean(g.op("Pow", &[centred, g.scalar(2.0)]), axes[1]);
    let y = g.op("Div", &[centred, g.op("Sqrt", &[g.op("Add", &[variance, g.scalar(1e-3)])])]);
    [g.op("Add", &[g.op("Mul", &[y, g.weights(affine)]), g.weights(affine)]), centred]
}

fn feed_forward() -> tract_onnx::pb::ModelProto {
    let g = Graph::default();
    let x = g.input("B S 24");
    let hidden = gelu(&g, g.dense(x, 24, 40), 2f32.sqrt());
    g.model(&[layer_norm(&g, g.op("Add", &[g.dense(hidden, 40, 24), x]), [-1, -1], &[24])[0]])
}

#[test]
fn a_feed_forward_block_is_three_nodes() {
    check(&feed_forward(), "LayerNorm Linear Linear");
}

#[test]
fn weights_are_not_kept_beside_their_packing() {
    let model = load(&feed_forward()).into_decluttered().unwrap();
    let matrices = model.nodes.iter().filter_map(|node| node.outputs[0].fact.konst.as_ref());
    let matrices: Vec<_> = matrices.filter(|tensor| tensor.len() == 24 * 40).map(Arc::downgrade).collect();
    let _model = transformed(model);
    assert_eq!(Vec::from_iter(matrices.iter().map(|matrix| matrix.strong_count())), [0, 0]);
}

#[test]
fn symbols_can_be_set_after_the_transform() {
    let (plain, mut model) = (load_plain(&feed_forward()), load(&feed_forward()));
    model.transform(&Millstone::new()).unwrap();
    let model = model.set_symbols(&[(model.sym("B"), 1.into()), (model.sym("S"), 5.into())].into()).unwrap();
    assert_eq!(model.output_fact(0).unwrap().shape.as_concrete(), Some(&[1, 5, 24][..]));
    let x = inputs(&plain, [1, 5, 0]);
    let y = model.into_optimized().unwrap().into_runnable().unwrap().run(x.clone()).unwrap();
    assert_close(&y, &plain.into_runnable().unwrap().run(x).unwrap(), CLOSE);
}

#[test]
fn a_second_transform_changes_nothing() {
    let mut model = load(&feed_forward());
    model.transform(&Millstone::new()).unwrap();
    assert_agree(transformed(model), load_plain(&feed_forward()), CLOSE);
}

#[test]
fn no_tokens_give_an_empty_output() {
    let model = transformed(load(&feed_forward()));
    let x = inputs(&model, [2, 0, 0]);
    assert_eq!(model.into_runnable().unwrap().run(x).unwrap()[0].shape(), [2, 0, 24]);
}

#[test]
fn reused_memory_never_changes_an_earlier_output() {
    let model = transformed(load(&feed_forward())).into_runnable().unwrap();
    let x = inputs(model.model(), [2, 400, 0]);
    let first = model.run(x.clone()).unwrap();
    let copy = Tensor::clone(&first[0]);
    model.run(tvec!(Tensor::zero::<f32>(&[2, 400, 24]).unwrap().into())).unwrap();
    assert_eq!((&*first[0], &*model.run(x).unwrap()[0]), (&copy, &copy));
}

#[test]
fn outputs_keep_their_names() {
    let g = Graph::default();
    let y = g.dense(g.input("S 8"), 8, 8);
    let outputs = [g.transpose(g.op("Relu", &[y]), &[1, 0]), y];
    let model = transformed(load(&g.model(&outputs)));
    assert_eq!(outputs.map(|id| model.find_outlet_label(&id.name()).unwrap()), model.outputs[..]);
}

#[test]
fn a_value_with_a_second_reader_ends_the_epilogue() {
    let g = Graph::default();
    let y = g.dense(g.input("B S 8"), 8, 6);
    let relu = g.op("Relu", &[y]);
    check(&g.model(&[relu]), "Linear");
    check(&g.model(&[relu, y]), "Linear Map");
    check(&g.model(&[g.op("Mul", &[relu, y])]), "Linear Map");
    check(&g.model(&[relu, g.op("Atan", &[y])]), "Linear Map tract");
}

#[test]
fn operands_broadcast_in_any_way() {
    for (shape, expected) in [
        ("1", "Linear"),
        ("6", "Linear"),
        ("B S 1", "Linear"),
        ("B S 6", "Linear"),
        ("S 6", "Linear Map"),
        ("B 1 6", "Linear Map"),
        ("S 1", "Linear Map"),
        ("T 1 1 6", "Linear Map"),
    ] {
        for operator in ["Add", "Sub", "Mul", "Min", "Max"] {
            let g = Graph::default();
            let (y, operand) = (g.dense(g.input("B S 8"), 8, 6), g.input(shape));
            check(&g.model(&[g.op(operator, &[y, operand])]), expected);
            check(&g.model(&[g.op(operator, &[operand, y])]), expected);
        }
    }
}

#[test]
fn activations_make_one_map() {
    for operator in ["Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Neg", "HardSwish", "LeakyRelu", "HardSigmoid"] {
        let g = Graph::default();
        let y = g.op(operator, &[g.op("Mul", &[g.input("S 5"), g.scalar(9.0)])]);
        check(&g.model(&[g.op("Sub", &[g.weights(&[5]), y])]), "Map");
    }
}

#[test]
fn what_is_almost_gelu_is_not_gelu() {
    let g = Graph::default();
    check(&g.model(&[gelu(&g, g.dense(g.input("S 8"), 8, 8), 1.3)]), "Linear Map");
}

#[test]
fn norms_take_any_axis_and_only_their_own_scales() {
    let g = Graph::default();
    let x = g.input("B 5 12");
    check(&g.model(&[layer_norm(&g, x, [1, 1], &[5, 1])[0]]), "LayerNorm Rearrange Rearrange");
    check(&g.model(&[layer_norm(&g, x, [2, 2], &[5, 1])[0]]), "LayerNorm Map");
    check(&g.model(&[layer_norm(&g, x, [1, 2], &[12])[0]]), "Map Pool RmsNorm");
    check(&g.model(&[g.with("LayerNormalization", &[x, g.weights(&[12]), g.weights(&[12])], &[])]), "LayerNorm");
    let shared = g.model(&layer_norm(&g, x, [2, 2], &[12]));
    assert_agree(transformed(load(&shared)), load_plain(&shared), CLOSE);
}

#[test]
fn softmax_takes_any_axis() {
    for operator in ["Softmax", "LogSoftmax"] {
        let g = Graph::default();
        let x = g.input("B S 5");
        check(&g.model(&[g.with(operator, &[x], &[("axis", Int(2))])]), "Softmax");
        check(&g.model(&[g.with(operator, &[x], &[("axis", Int(1))])]), "Rearrange Rearrange Softmax");
    }
}

#[test]
fn weights_lie_on_either_side() {
    let g = Graph::default();
    let x = g.input("S 7");
    let attributes = [("transB", Int(1)), ("alpha", Float(0.5)), ("beta", Float(2.0))];
    check(&g.model(&[g.with("Gemm", &[x, g.weights(&[9, 7]), g.weights(&[9])], &attributes)]), "Linear");
    check(&g.model(&[g.op("MatMul", &[g.weights(&[9, 7]), g.transpose(x, &[1, 0])])]), "Linear Rearrange");
    check(&g.model(&[g.op("MatMul", &[x, g.weights(&[7])])]), "Linear");
    check(&g.model(&[g.op("MatMul", &[x, g.weights(&[3, 7, 4])])]), "Linear Rearrange");
    let g = Graph::default();
    check(&g.model(&[g.op("MatMul", &[g.input("3 S 7"), g.weights(&[3, 7, 4])])]), "MatMul");
}

#[test]
fn products_of_one_input_are_grouped_unless_one_needs_another() {
    let g = Graph::default();
    let x = g.input("B S 8");
    let [a, b, c, d] = [8, 8, 4, 20].map(|features| g.dense(x, 8, features));
    let joined = |values: &[Id]| g.model(&[g.with("Concat", values, &[("axis", Int(2))])]);
    check(&joined(&[a, c]), "Concat Projections");
    check(&joined(&[a, b, c, d]), "Concat Linear Projections");
    check(&g.model(&[g.op("Mul", &[g.op("Sigmoid", &[a]), b])]), "Linear Linear");
}

#[test]
fn other_products_become_sums_and_steps() {
    for (equation, shapes, expected) in
        [("ij,jk->k", ["S 4", "4 3"], "MatMul Reduce"), ("ij,ij->i", ["S 4", "S 4"], "Map Reduce")]
    {
        let g = Graph::default();
        let model = g.model(&[g.with("Einsum", &shapes.map(|shape| g.input(shape)), &[("equation", Text(equation))])]);
        check(&model, expected);
    }
}

#[test]
fn doubles_stay_with_tract() {
    let g = Graph::default();
    let y = g.op("MatMul", &[g.input_of(DatumType::F64, "S 4"), g.weights_of(DatumType::F64, &[4, 3])]);
    check(&g.model(&[g.op("Relu", &[y])]), "tract");
}
