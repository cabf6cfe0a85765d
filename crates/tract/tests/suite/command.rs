//! `millstone-onnx`, as a user runs it.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output};

use ndarray_npy::{NpzReader, NpzWriter, WritableElement, WriteDataError};
use serde_json::{Value, json};
use tract_onnx::pb::ModelProto;
use tract_onnx::prelude::tract_ndarray::{Array1, Array2, ArrayD};
use tract_onnx::prelude::*;

use crate::graph::Attribute::Text;
use crate::graph::Graph;
use crate::support::saved;

/// A folder with `model.onnx`, whose input `v1` indexes a table of 5 rows, and whose input `v2` is added to them.
struct Folder(PathBuf);

impl Folder {
    fn new() -> Self {
        let g = Graph::default();
        let (ids, x) = (g.input_of(DatumType::I64, "B S"), g.input("B S 8"));
        let y = g.dense(g.op("Add", &[g.op("Gather", &[g.weights(&[5, 8]), ids]), x]), 8, 3);
        Self::of(&g.model(&[y]))
    }

    fn of(model: &ModelProto) -> Self {
        Self(saved(model).with_file_name(""))
    }

    fn run(&self, arguments: &str, isa: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millstone-onnx"));
        command.current_dir(&self.0).env("TRACT_CPU_ISA", isa).args(["--seconds", "0"]);
        command.args(arguments.split_whitespace()).output().unwrap()
    }

    fn json(&self, arguments: &str, isa: &str) -> Value {
        let output = self.run(&format!("model.onnx --json {arguments}"), isa);
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, arguments: &str, isa: &str, cause: &str) {
        let output = self.run(arguments, isa);
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }

    fn read<T: ndarray_npy::ReadableElement>(&self, file: &str) -> ArrayD<T> {
        NpzReader::new(File::open(self.0.join(file)).unwrap()).unwrap().by_index(0).unwrap()
    }
}

#[test]
fn a_model_alone_is_run_compared_and_timed() {
    let folder = Folder::new();
    let text = String::from_utf8(folder.run("model.onnx", "").stdout).unwrap();
    assert!(text.contains("[1, 128, 3]") && text.contains("times tract's speed"), "{text}");
    let report = folder.json("--dim S=7 --dim B=2 --threads 2 --fixed --tolerance 1e-5", "");
    assert_eq!(report["outputs"][0]["shape"], json!([2, 7, 3]));
    assert!(report["outputs"][0]["difference"].as_f64().unwrap() < 1e-5);
    assert_eq!([&report["times"][0]["backend"], &report["times"][1]["backend"]], ["millstone", "tract"]);
    assert_eq!(folder.run("model.onnx --tolerance=-1", "").status.code(), Some(1));
}

#[test]
fn saved_inputs_give_the_same_outputs() {
    let folder = Folder::new();
    folder.json("--dim S=50 --save-inputs in.npz --outputs first.npz", "");
    folder.json("--inputs in.npz --outputs second.npz --only millstone", "");
    assert_eq!(folder.read::<i64>("in.npz").iter().max(), Some(&4));
    assert_eq!(folder.read::<f32>("first.npz").shape(), [1, 50, 3]);
    assert_eq!(folder.read::<f32>("first.npz"), folder.read::<f32>("second.npz"));
}

#[test]
fn halves_are_read_from_a_file() {
    /// NumPy's `float16`, by its bits.
    struct Half(u16);
    impl WritableElement for Half {
        fn type_descriptor() -> py_literal::Value {
            py_literal::Value::String("<f2".into())
        }
        fn write<W: Write>(&self, mut writer: W) -> Result<(), WriteDataError> {
            Ok(writer.write_all(&self.0.to_le_bytes())?)
        }
        fn write_slice<W: Write>(slice: &[Self], mut writer: W) -> Result<(), WriteDataError> {
            slice.iter().try_for_each(|half| half.write(&mut writer))
        }
    }
    for datum_type in [DatumType::F16, DatumType::F32] {
        let g = Graph::default();
        let folder = Folder::of(&g.model(&[g.op("Neg", &[g.input_of(datum_type, "2")])]));
        let mut npz = NpzWriter::new(File::create(folder.0.join("in.npz")).unwrap());
        npz.add_array("v1", &Array1::from(vec![Half(0x3c00), Half(0xc100)])).unwrap();
        npz.finish().unwrap();
        folder.json("--inputs in.npz --outputs out.npz", "");
        assert_eq!(folder.read::<f32>("out.npz").as_slice().unwrap(), [-1.0, 2.5]);
    }
}

#[test]
fn a_model_that_only_plain_tract_refuses_still_runs() {
    let g = Graph::default();
    let folder = Folder::of(&g.model(&[g.with("Pad", &[g.input("3"), g.ints(&[1, 1])], &[("mode", Text("wrap"))])]));
    let report = folder.json("", "");
    assert_eq!(report["outputs"][0]["shape"], json!([5]));
    assert!(report["tract_error"].as_str().unwrap().contains("wrap"), "{report}");
    folder.assert_refuses("model.onnx --tolerance 1", "", "plain tract failed");
}

#[test]
fn one_setting_narrows_both_and_the_profile_shows_it() {
    let report = Folder::new().json("--profile", "=generic; -sve");
    let nodes = report["profile"].as_array().unwrap();
    let linear = nodes.iter().find(|node| node["operator"] == "MillstoneLinear").unwrap();
    let kernels = linear["kernels"].as_array().unwrap();
    assert!(kernels.len() == 2 && kernels.iter().all(|name| name.as_str().unwrap().starts_with("generic")), "{linear}");
    assert!(!report["tract_features"].as_str().unwrap().contains("avx"), "{report}");
}

#[test]
fn mistakes_exit_2_with_their_cause() {
    let folder = Folder::new();
    let model = fs::read(folder.0.join("model.onnx")).unwrap();
    fs::write(folder.0.join("cut.onnx"), &model[..model.len() / 2]).unwrap();
    for (file, name, shape) in [
        ("wide.npz", "v2", &[1, 4, 9][..]),
        ("stray.npz", "y", &[1]),
        ("codes.npz", "\x1b[2J", &[1]),
        ("floats.npz", "v1", &[1, 4]),
        ("uneven.npz", "v2", &[1, 4, 8]),
    ] {
        let mut npz = NpzWriter::new(File::create(folder.0.join(file)).unwrap());
        npz.add_array(name, &ArrayD::<f32>::zeros(shape)).unwrap();
        if file == "uneven.npz" {
            npz.add_array("v1", &Array2::<i64>::zeros((1, 3))).unwrap();
        }
        npz.finish().unwrap();
    }
    folder.assert_refuses("missing.onnx", "", "missing.onnx");
    folder.assert_refuses("cut.onnx", "", "cannot load cut.onnx");
    folder.assert_refuses("model.onnx", "-avx9", "avx9");
    for (arguments, cause) in [
        ("--dim T=3", "no dimension `T`"),
        ("--inputs missing.npz", "cannot read missing.npz"),
        ("--inputs cut.onnx", "cannot read cut.onnx"),
        ("--inputs wide.npz", "its shape is [1, 4, 9]"),
        ("--inputs uneven.npz", "lengths 3 and 4 do not broadcast"),
        ("--inputs wide.npz --dim S=5", "its shape is [1, 4, 9], but `S` is set to 5"),
        ("--inputs stray.npz", "no input `y`"),
        ("--inputs codes.npz", r"no input `\u{1b}[2J`"),
        ("--dim S=9999999999", "past the limit of 1073741824 elements"),
        ("--inputs floats.npz", "its type is F32"),
        ("--outputs nowhere/out.npz", "cannot write nowhere/out.npz"),
    ] {
        folder.assert_refuses(&format!("model.onnx {arguments}"), "", cause);
    }
}
