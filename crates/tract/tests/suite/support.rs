//! Runs a model both ways.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use millstone_tract::{Millstone, Model};
use prost::Message;
use tract_onnx::pb::ModelProto;
use tract_onnx::prelude::*;
use tract_onnx::tract_core::internal::SymbolValues;

pub const CLOSE: f64 = 1e-4;

/// Lengths for the symbols `B`, `S` and `T`, on one and the same model.
const LENGTHS: [[i64; 3]; 3] = [[2, 19, 7], [1, 1, 1], [3, 6, 33]];

pub fn random(datum_type: DatumType, shape: &[usize], rng: &mut fastrand::Rng) -> Tensor {
    let draw = |_| match datum_type {
        DatumType::U8 => rng.u8(..).into(),
        DatumType::I8 => rng.i8(..).into(),
        DatumType::Bool => f64::from(rng.u8(..4) > 0),
        _ => rng.f64() - 0.5,
    };
    let values: Vec<f64> = (0..shape.iter().product()).map(draw).collect();
    Tensor::from_shape(shape, &values).unwrap().cast_to_dt(datum_type).unwrap().into_owned()
}

pub fn inputs(model: &TypedModel, lengths: [i64; 3]) -> TVec<TValue> {
    let symbols = ["B", "S", "T"].into_iter().zip(lengths);
    let values = symbols.fold(SymbolValues::default(), |values, (name, len)| values.with(&model.sym(name), len));
    let mut rng = fastrand::Rng::with_seed(1);
    let facts = model.inputs.iter().map(|&input| model.outlet_fact(input).unwrap());
    facts.map(|fact| random(fact.datum_type, &fact.shape.eval_to_usize(&values).unwrap(), &mut rng).into()).collect()
}

pub fn load(model: &ModelProto) -> TypedModel {
    millstone_tract::onnx().model_for_proto_model(model).unwrap().into_typed().unwrap()
}

/// An empty one, named after the test.
pub fn new_folder() -> PathBuf {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let (test, count) = (thread::current().name().unwrap().replace(':', "-"), COUNT.fetch_add(1, Ordering::Relaxed));
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{count}"));
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn saved(model: &ModelProto) -> PathBuf {
    let path = new_folder().join("model.onnx");
    fs::write(&path, model.encode_to_vec()).unwrap();
    path
}

pub fn loaded(model: &ModelProto) -> Model {
    Millstone::new().threads(2).load(saved(model)).unwrap()
}

pub fn load_plain(model: &ModelProto) -> TypedModel {
    tract_onnx::onnx().model_for_proto_model(model).unwrap().into_typed().unwrap()
}

pub fn transformed(mut model: TypedModel) -> TypedModel {
    model.transform(&Millstone::new().threads(2)).unwrap();
    model.into_optimized().unwrap()
}

/// The passes of a run, in alphabetical order. tract's own nodes are marked. Work on shapes, masks and types is left out.
pub fn operators(model: &TypedModel) -> String {
    let (mut names, plan) = (Vec::new(), model.clone().into_runnable().unwrap());
    let run = plan.spawn().unwrap().run_plan_with_eval(inputs(model, LENGTHS[0]), |context, state, node, inputs| {
        let is_on_shapes = ["Const", "Source", "Reshape", "IntoShape", "AddAxis", "RmAxis"].contains(&&*node.op.name())
            || node.name.ends_with(".lengths");
        match millstone_tract::profile(node, &inputs, true)? {
            Some(parts) => names.extend(
                parts
                    .into_iter()
                    .flat_map(|part| part.trace.passes)
                    .filter(|pass| !["Gather", "Elementwise"].contains(pass)),
            ),
            None => names.extend((!is_on_shapes).then_some("tract")),
        }
        tract_onnx::tract_core::plan::eval(context, state, node, inputs)
    });
    run.unwrap();
    names.sort_unstable();
    names.dedup_by(|name, before| name == before && *name == "tract");
    names.join(" ")
}

/// Each element is within `tolerance` times the largest, or is the same infinity, fill or NaN.
#[track_caller]
pub fn assert_close(actual: &[TValue], expected: &[TValue], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!((actual.shape(), actual.datum_type()), (expected.shape(), expected.datum_type()));
        let [actual, expected] = [actual, expected]
            .map(|tensor| tensor.cast_to::<f64>().unwrap().into_owned().into_plain_array::<f64>().unwrap());
        let sizes = expected.iter().map(|value| value.abs()).filter(|&size| size < f32::MAX.into());
        let limit = tolerance * sizes.fold(0.0, f64::max);
        for ((index, actual), expected) in actual.indexed_iter().zip(&expected) {
            let is_same = actual == expected || actual.is_nan() && expected.is_nan();
            assert!(is_same || (actual - expected).abs() <= limit, "at {index:?}: {actual} for {expected}");
        }
    }
}

#[track_caller]
pub fn assert_agree(ours: TypedModel, reference: TypedModel, tolerance: f64) {
    let (ours, reference) = (ours.into_runnable().unwrap(), reference.into_runnable().unwrap());
    for lengths in LENGTHS {
        let inputs = inputs(reference.model(), lengths);
        assert_close(&ours.run(inputs.clone()).unwrap(), &reference.run(inputs).unwrap(), tolerance);
    }
}

/// The model becomes these [`operators`], and gives plain tract's outputs.
#[track_caller]
pub fn check_within(model: &ModelProto, expected: &str, tolerance: f64) {
    let ours = transformed(load(model));
    assert_eq!(operators(&ours), expected, "{ours}");
    assert_agree(ours, load_plain(model).into_decluttered().unwrap(), tolerance);
}

#[track_caller]
pub fn check(model: &ModelProto, expected: &str) {
    check_within(model, expected, CLOSE);
}
