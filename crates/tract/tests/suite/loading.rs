//! `Millstone::load`: which plans a model needs, and what it refuses.

use std::fs;
use std::sync::Arc;

use millstone_tract::{Dim, Millstone, Model, Plan};
use prost::Message;
use tract_onnx::pb::tensor_proto::DataLocation;
use tract_onnx::pb::{StringStringEntryProto, type_proto};
use tract_onnx::prelude::*;

use crate::graph::Attribute::{Body, Int, Ints};
use crate::graph::Graph;
use crate::support::{loaded, new_folder, operators, saved};

/// 0, 1, 2...
fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_shape(shape, &Vec::from_iter((0..shape.iter().product()).map(|index: usize| index as f32))).unwrap()
}

/// The plan for these inputs, and the first output.
fn run<const N: usize>(model: &Model, inputs: [Tensor; N]) -> (Arc<Plan>, Tensor) {
    let inputs: TVec<_> = inputs.map(TValue::from).into_iter().collect();
    (model.plan(&inputs).unwrap(), model.run(inputs).unwrap().remove(0).into_tensor())
}

#[track_caller]
fn assert_refused<T>(result: TractResult<T>, cause: &str) {
    let error = format!("{:#}", result.err().expect("it is refused"));
    assert!(error.contains(cause), "{error}");
}

#[test]
fn names_that_exporters_make_up_stay_symbolic() {
    // Channels are named, and the mask's length is named as a sum that it is not.
    let g = Graph::default();
    let x = g.op("Conv", &[g.input("batch channels length"), g.constant(counting(&[1, 2, 1]))]);
    let x = g.with("Concat", &[g.input("batch 1 past"), x], &[("axis", Int(2))]);
    let model = loaded(&g.model(&[g.op("Add", &[x, g.input("past+1")])]));
    assert_eq!(model.implied_length("channels"), Some(2));
    assert_eq!(
        model.inputs()[1].shape,
        Some(vec![Dim::Named("batch".into()), Dim::Fixed(1), Dim::Named("past".into())])
    );
    let (prefill, y) = run(&model, [counting(&[1, 2, 3]), counting(&[1, 1, 0]), counting(&[3])]);
    assert_eq!(y, tensor3(&[[[3f32, 5.0, 7.0]]]));
    let (decoding, y) = run(&model, [counting(&[1, 2, 1]), counting(&[1, 1, 2]), counting(&[3])]);
    assert_eq!(y, tensor3(&[[[0f32, 2.0, 3.0]]]));
    assert!(Arc::ptr_eq(&prefill, &decoding) && prefill.fixed().is_empty());
}

#[test]
fn inputs_that_break_an_assumption_get_a_plan_of_their_own() {
    let g = Graph::default();
    let x = g.op("Slice", &[g.input("S"), g.ints(&[-4]), g.ints(&[i64::MAX])]);
    let model = loaded(&g.model(&[g.op("Add", &[x, g.input("T")])]));
    let lengths = [[6, 4], [2, 2], [3, 1], [9, 4], [3, 3]];
    let [long, short, broadcast, longer, also_short] =
        lengths.map(|lengths| run(&model, lengths.map(|len| counting(&[len]))));
    assert_eq!([long.1, short.1], [tensor1(&[2f32, 4.0, 6.0, 8.0]), tensor1(&[0f32, 2.0])]);
    assert_eq!([broadcast.1, also_short.1], [tensor1(&[0f32, 1.0, 2.0]), tensor1(&[0f32, 2.0, 4.0])]);
    assert!(Arc::ptr_eq(&long.0, &longer.0) && Arc::ptr_eq(&short.0, &also_short.0) && short.0.fixed().is_empty());
    let uneven = tvec!(counting(&[3]).into(), counting(&[2]).into());
    assert_refused(model.run(uneven), "node `Add6` (Add): lengths 3 and 2 do not broadcast");
}

#[test]
fn only_what_must_be_is_fixed() {
    let g = Graph::default();
    let y = g.with("ConvTranspose", &[g.input("B 1 S"), g.weights(&[1, 1, 3])], &[("output_shape", Ints(&[4]))]);
    let model = loaded(&g.model(&[g.op("Reshape", &[y, g.input_of(DatumType::I64, "2")])]));
    let [one, three, other] = [(1, 2, 2), (3, 2, 2), (1, 3, 4)]
        .map(|(batch, len, cols)| run(&model, [counting(&[batch, 1, len]), tensor1(&[-1i64, cols])]));
    assert_eq!(one.0.fixed(), ["v4", "S"]);
    assert!(Arc::ptr_eq(&one.0, &three.0));
    assert_eq!([one.1.shape(), three.1.shape(), other.1.shape()], [[2, 2], [6, 2], [1, 4]]);
}

#[test]
fn lengths_that_subtract_a_quotient_are_exact() {
    let g = Graph::default();
    let [_, rest] = g.node("Split", &[g.input("S")], &[]);
    let tail = g.op("Slice", &[rest, g.ints(&[-3]), g.ints(&[i64::MAX])]);
    let model = loaded(&g.model(&[g.op("Shape", &[tail])]));
    for len in 2..12 {
        assert_eq!(run(&model, [counting(&[len])]).1, tensor1(&[(len as i64 / 2).min(3)]), "{len}");
    }
}

#[test]
fn a_node_runs_if_only_a_run_can_tell_its_shape() {
    let g = Graph::default();
    let model = loaded(&g.model(&[g.op("Shape", &[g.op("NonZero", &[g.input("S")])])]));
    assert_eq!(run(&model, [counting(&[5])]).1, tensor1(&[1i64, 4]));
}

#[test]
fn a_shape_may_depend_on_the_data() {
    let g = Graph::default();
    let x = g.input("S");
    let rows = g.with("Cast", &[g.op("ReduceMin", &[x])], &[("to", Int(7))]);
    let model =
        loaded(&g.model(&[g.op("Reshape", &[x, g.with("Concat", &[rows, g.ints(&[-1])], &[("axis", Int(0))])])]));
    let [two, three] = [2f32, 3.0].map(|rows| run(&model, [tensor1(&[rows; 18])]));
    assert_eq!([two.1.shape(), three.1.shape()], [[2, 9], [3, 6]]);
    assert!(Arc::ptr_eq(&two.0, &three.0));
}

#[test]
fn an_attribute_that_tract_would_ignore_is_refused() {
    let g = Graph::default();
    let y = g.with("MeanVarianceNormalization", &[g.input("2 2 3 3")], &[("across_channels", Int(1))]);
    assert_refused(Millstone::new().load(saved(&g.model(&[y]))), "its attribute `across_channels` is not supported");
}

#[test]
fn an_input_may_declare_no_shape() {
    let g = Graph::default();
    let mut proto = g.model(&[g.op("MatMul", &[g.input(""), g.constant(counting(&[2]))])]);
    let declared = &mut proto.graph.as_mut().unwrap().input[0].r#type.as_mut().unwrap().value;
    let type_proto::Value::TensorType(tensor) = declared.as_mut().unwrap();
    tensor.shape = None;
    let model = loaded(&proto);
    assert_eq!(run(&model, [counting(&[3, 2])]).1, tensor1(&[1f32, 3.0, 5.0]));
    assert_eq!(run(&model, [counting(&[2])]).1, tensor0(1f32));
}

#[test]
fn a_switch_picks_a_branch_that_runs_on_millstone() {
    let g = Graph::default();
    let (x, switch) = (g.input("2"), g.input_of(DatumType::Bool, ""));
    let [double, negate] = [g.body(|| g.op("Add", &[x, x])), g.body(|| g.op("Neg", &[x]))];
    let model =
        loaded(&g.model(&[g.with("If", &[switch], &[("then_branch", Body(double)), ("else_branch", Body(negate))])]));
    for (switch, expected) in [(true, 2f32), (false, -1.0)] {
        let (plan, y) = run(&model, [counting(&[2]), tensor0(switch)]);
        assert_eq!((operators(plan.runnable().model()), y), ("Map".into(), tensor1(&[0.0, expected])));
    }
}

#[test]
fn halves_are_summed_in_f32() {
    let g = Graph::default();
    let ones = tensor0(f16::ONE).broadcast_scalar_to_shape(&[4096]).unwrap();
    let model = loaded(&g.model(&[g.op("MatMul", &[g.input_of(DatumType::F16, "4096"), g.constant(ones.clone())])]));
    assert_eq!(run(&model, [ones]).1, tensor0(f16::from_f32(4096.0)));
}

#[test]
fn an_unknown_operator_is_refused_by_its_nodes_name() {
    // ONNX Runtime's `Pad` is not ONNX's.
    for (domain, operator, named) in [("", "Frobnicate", "Frobnicate"), ("com.microsoft", "Pad", "com.microsoft.Pad")] {
        let g = Graph::default();
        let mut proto = g.model(&[g.op(operator, &[g.input("S")])]);
        proto.graph.as_mut().unwrap().node[0].domain = domain.into();
        let cause = format!("node `{operator}2`: neither tract nor millstone has the operator {named}");
        assert_refused(Millstone::new().load(saved(&proto)), &cause);
    }
}

#[test]
fn a_file_that_has_changed_is_not_read_again() {
    let g = Graph::default();
    let path = saved(&g.model(&[g.op("Relu", &[g.input("S")])]));
    let model = Millstone::new().with_fixed_shapes().load(&path).unwrap();
    assert_eq!(run(&model, [counting(&[2])]).0.fixed(), ["S"]);
    fs::write(&path, g.model(&[g.op("Neg", &[g.input("S")])]).encode_to_vec()).unwrap();
    assert_eq!(run(&model, [counting(&[2])]).1, counting(&[2]));
    assert_refused(model.run(tvec!(counting(&[3]).into())), "the file has changed");
}

#[cfg(unix)]
#[test]
fn external_data_is_found_in_hugging_faces_cache_and_nowhere_outside() {
    use std::os::unix::fs::symlink;
    let (g, root) = (Graph::default(), new_folder());
    let mut proto = g.model(&[g.op("Add", &[g.input("2"), g.constant(counting(&[2]))])]);
    let weights = &mut proto.graph.as_mut().unwrap().initializer[0];
    weights.data_location = Some(DataLocation::External as i32);
    weights.external_data = vec![StringStringEntryProto { key: "location".into(), value: "model.onnx_data".into() }];
    let (bytes, snapshot) = (std::mem::take(&mut weights.raw_data), root.join("snapshots/main/onnx"));
    [&snapshot, &root.join("blobs")].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    for (name, contents) in [("blobs/a1", &proto.encode_to_vec()), ("blobs/b2", &bytes), ("private", &bytes)] {
        fs::write(root.join(name), contents).unwrap();
    }
    let (path, data) = (snapshot.join("model.onnx"), snapshot.join("model.onnx_data"));
    symlink("../../../blobs/a1", &path).unwrap();
    symlink("../../../blobs/b2", &data).unwrap();
    assert_eq!(run(&Millstone::new().load(&path).unwrap(), [counting(&[2])]).1, tensor1(&[0f32, 2.0]));
    assert!(millstone_tract::onnx().model_for_path(&path).is_ok());

    fs::remove_file(&data).unwrap();
    assert_refused(Millstone::new().load(&path), "cannot find external data `model.onnx_data`");
    symlink("../../../private", &data).unwrap();
    assert_refused(Millstone::new().load(&path), "links out of the model's folder");
}
