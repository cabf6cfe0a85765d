//! `pack`, and `bench` on what it writes.

use std::fs;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::bench::model;
use crate::gguf::{F32, Gguf, Q4_0, U32, decoder};
use crate::{Millstone, file, items, millstone};

fn pack(source: &impl AsRef<Path>, options: &str, output: &Path) -> Millstone {
    let mut run = millstone(&format!("pack {options}")).file(source);
    run.0.arg("-o").arg(output);
    run
}

fn mixture() -> Gguf {
    (decoder().tensor("blk.0.ffn_up_exps.weight", Q4_0, &[32, 20, 4]).tensor("blk.0.norm.weight", F32, &[64]))
        .tensor("conv.weight", Q4_0, &[32, 1, 3])
        .with("llama.expert_used_count", U32, &2u32.to_le_bytes())
}

#[test]
fn bench_runs_a_packed_file_as_it_does_the_source() {
    let (folder, source) = (tempdir().unwrap(), file(mixture().bytes()));
    let packed = folder.path().join("packed.safetensors");
    let report = pack(&source, "--verify", &packed).json();
    assert_eq!(json!([report["matrices"], report["other_tensors"], report["damaged"]]), json!([6, 2, []]));
    assert_eq!(report["bytes"], fs::metadata(&packed).unwrap().len());

    let bench = |options: &str, path: &Path| {
        let report = millstone(&format!("bench --seconds 0 --tokens 1,5 {options}")).file(&path).json();
        let rows = items(&report["results"]).iter();
        let rows: Value =
            rows.map(|row| json!([row["names"], row["weights"], row["m"], row["k"], row["kernel"]])).collect();
        json!([rows, report["correct"], report["tied"], report["skipped_by_reason"], report["totals"][0]["matrices"]])
    };
    let expected = bench("", source.path());
    assert_eq!([bench("", &packed), bench("--huge-pages", folder.path())], [expected.clone(), expected]);
}

#[test]
fn safetensors_own_reader_opens_it() {
    let tensors: [(_, _, &[usize]); 4] = [
        ("mask", Dtype::BOOL, &[3]),
        ("bias", Dtype::F16, &[3]),
        ("ids", Dtype::I64, &[1, 2]),
        ("up", Dtype::BF16, &[20, 9]),
    ];
    let (source, packed) = (model(&tensors), file("an older file"));
    let text = pack(&file(&source), "", packed.path()).text();
    assert!(text.contains("1 packed matrix and 3 other tensors"), "{text}");
    let bytes = fs::read(&packed).unwrap();
    let [before, after] = [&source, &bytes].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    for (name, view) in after.iter() {
        let start = view.data().as_ptr().addr() - bytes.as_ptr().addr();
        if name == "up" {
            assert_eq!((view.dtype(), start % 64), (Dtype::U8, 0));
        } else {
            assert!(view == before.tensor(name).unwrap() && start % (view.dtype().bitsize() / 8) == 0, "{name}");
        }
    }

    pack(&file(mixture().bytes()), "", packed.path()).text();
    let bytes = fs::read(&packed).unwrap();
    let (tensors, (_, header)) =
        (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap());
    assert_eq!(tensors.tensor("blk.0.norm.weight").unwrap().dtype(), Dtype::F32);
    let rewritten = safetensors::serialize(tensors.tensors(), header.metadata().clone()).unwrap();
    millstone("bench").file(&file(rewritten)).refuses("rewritten by another tool");
}

#[test]
fn verifying_names_a_damaged_tensor() {
    let packed = file("");
    pack(&file(mixture().bytes()), "", packed.path()).text();
    assert!(millstone("pack --verify").file(&packed).text().ends_with("All checksums are right.\n"));
    let mut bytes = fs::read(&packed).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    let [report, _] = millstone("pack --verify").file(&file(&bytes)).exits(1);
    assert!(report.contains("conv.weight") && !report.contains("norm"), "{report}");
    millstone("pack --verify").file(&file(&bytes[..bytes.len() - 1])).refuses("cut off");
    millstone("pack --verify").file(&file(mixture().bytes())).refuses("it is not packed");
    pack(&packed, "", file("").path()).refuses("packed already");
}

#[test]
fn a_failure_leaves_the_folder_as_it_was() {
    let (folder, source) = (tempdir().unwrap(), file(mixture().bytes()));
    let output = folder.path().join("old");
    fs::write(&output, "kept").unwrap();
    // This one fails after other tensors have been written.
    pack(&source, "--transpose up_exps", &output).refuses("only floats and i8 can be transposed");
    pack(&source, "--transpose c_fc", &output).refuses("no matrix to transpose has `c_fc`");
    for (model, cause) in [
        (decoder().raw("new", 999, &[8], &[0; 8]), "the tensor new has a type of unknown size"),
        (decoder().tensor("token_embd.weight", F32, &[8]), "token_embd.weight is taken twice"),
        (Gguf::new().tensor("bias", F32, &[8]), "no matrix to pack"),
    ] {
        pack(&file(model.bytes()), "", &output).refuses(cause);
    }
    assert_eq!((fs::read(&output).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"kept".into(), 1));

    pack(&source, "", source.path()).refuses("the model's own file");
    pack(&source, "", folder.path()).refuses("is not a file");
    pack(&source, "", &folder.path().join("absent/file")).refuses("cannot pack");
    millstone("pack").file(&source).refuses("--output");
}
