//! `bench` on models of several files, and on folders.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::model;
use crate::gguf::{F32, Gguf, U16, U32};
use crate::{Millstone, items, millstone};

const INDEX: &str = "model.safetensors.index.json";
const TENSORS: [&str; 3] = ["a", "b", "c"];

type Files = Vec<(String, Vec<u8>)>;

fn folder(files: &Files) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

fn bench(folder: impl AsRef<Path>, name: &str) -> Millstone {
    millstone("bench --seconds 0 --tokens 1").file(&folder.as_ref().join(name))
}

/// The matrices that ran, which all have one shape.
#[track_caller]
fn names(run: Millstone) -> Value {
    let report = run.json();
    let [row] = items(&report["results"]) else { panic!("{report}") };
    row["names"].clone()
}

fn safetensors(tensor: &str) -> Vec<u8> {
    model(&[(tensor, Dtype::F32, &[4, 8])])
}

fn safetensors_shards(name: fn(usize) -> String) -> Files {
    (0..3).map(|index| (name(index), safetensors(TENSORS[index]))).collect()
}

fn usual_name(index: usize) -> String {
    format!("model-{:05}-of-00003.safetensors", index + 1)
}

fn with_index(mut files: Files) -> Files {
    let weight_map: Value = TENSORS.iter().zip(&files).map(|(&tensor, (name, _))| (tensor, name.as_str())).collect();
    files.push((INDEX.into(), json!({"metadata": {"total_size": 384}, "weight_map": weight_map}).to_string().into()));
    files
}

fn gguf_shard(shard: Gguf, [index, count]: [u16; 2], tensors: u32) -> (String, Vec<u8>) {
    let shard = shard.with("split.no", U16, &index.to_le_bytes()).with("split.count", U16, &count.to_le_bytes());
    let name = format!("mill-{:05}-of-{count:05}.gguf", index + 1);
    (name, shard.with("split.tensors.count", U32, &tensors.to_le_bytes()).bytes())
}

fn gguf(tensor: &str) -> Gguf {
    Gguf::new().tensor(tensor, F32, &[8, 4])
}

fn gguf_shards() -> Files {
    (0..3).map(|index| gguf_shard(gguf(TENSORS[usize::from(index)]), [index, 3], 3)).collect()
}

fn each_kind() -> [Files; 3] {
    [gguf_shards(), safetensors_shards(usual_name), with_index(safetensors_shards(usual_name))]
}

#[test]
fn any_shard_or_the_index_or_the_folder_runs_the_whole_model() {
    let other_namings = [
        safetensors_shards(|index| format!("model-{index:05}-of-00002.safetensors")),
        safetensors_shards(|index| format!("model-{index:05}-of-00003.safetensors")),
        safetensors_shards(|index| format!("unet-{}-of-000003.fp16.safetensors", index + 1)),
        with_index(safetensors_shards(|index| format!("layers-{index}.safetensors"))),
    ];
    for files in each_kind().iter().chain(&other_namings) {
        let folder = folder(files);
        for name in files.iter().map(|(name, _)| name.as_str()).chain([""]) {
            assert_eq!(names(bench(&folder, name)), json!(TENSORS), "{name}");
        }
        let mut from_within = bench("", &files[1].0);
        from_within.0.current_dir(&folder);
        assert_eq!(names(from_within), json!(TENSORS));
    }
}

#[test]
fn a_missing_or_damaged_shard_is_named() {
    for files in each_kind() {
        let (folder, (last, bytes)) = (folder(&files), &files[2]);
        fs::write(folder.path().join(last), &bytes[..bytes.len() - 1]).unwrap();
        bench(&folder, &files[0].0).refuses(&format!("bad shard {last}: it is cut off"));
        fs::remove_file(folder.path().join(last)).unwrap();
        for given in ["", &files[1].0] {
            bench(&folder, given).refuses(&format!("its shard {last} is missing"));
        }
    }
}

/// Hugging Face's cache keeps files under their hashes, and links to them by name.
#[cfg(unix)]
#[test]
fn shards_may_be_links() {
    use std::os::unix::fs::symlink;

    for files in each_kind() {
        let blobs = folder(&files.iter().enumerate().map(|(hash, file)| (hash.to_string(), file.1.clone())).collect());
        let snapshot = blobs.path().join("snapshot");
        fs::create_dir(&snapshot).unwrap();
        for (hash, (name, _)) in files.iter().enumerate() {
            symlink(format!("../{hash}"), snapshot.join(name)).unwrap();
        }
        // A user's own links, to one shard alone.
        for link in ["latest", &files[1].0] {
            symlink(snapshot.join(&files[1].0), blobs.path().join(link)).unwrap();
            assert_eq!(names(bench(&blobs, link)), json!(TENSORS));
        }
        for name in files.iter().map(|(name, _)| name.as_str()).chain([""]) {
            assert_eq!(names(bench(&snapshot, name)), json!(TENSORS), "{name}");
        }
        fs::remove_file(blobs.path().join("0")).unwrap();
        bench(&snapshot, "").refuses(&format!("its shard {} is missing", files[0].0));
    }
}

#[test]
fn the_first_gguf_shard_describes_the_model_and_may_hold_no_tensor() {
    let first = Gguf::new().with("llama.expert_used_count", U32, &2u32.to_le_bytes());
    let experts = Gguf::new().tensor("blk.0.ffn_up_exps.weight", F32, &[8, 4, 8]);
    let files = vec![gguf_shard(first, [0, 2], 1), gguf_shard(experts, [1, 2], 1)];
    let folder = folder(&files);
    let report = bench(&folder, &files[1].0).json();
    assert_eq!([&report["matrices"], &report["totals"][0]["matrices"]], [8, 2]);
}

#[test]
fn later_gguf_shards_have_the_alignment_of_the_first_or_the_default() {
    for (stated, used) in [(1024, 1024), (1024, 32), (8, 8), (8, 32)] {
        let first = Gguf::new().with("general.alignment", U32, &u32::to_le_bytes(stated));
        let second = Gguf::new().aligned(used).tensor("a", F32, &[3, 1]).tensor("b", F32, &[3, 1]);
        let folder = folder(&vec![gguf_shard(first, [0, 2], 2), gguf_shard(second, [1, 2], 2)]);
        let file = millstone_models::ModelFile::open(folder.path()).unwrap();
        let found: Vec<_> = file.tensors().unwrap().0.into_iter().map(|tensor| tensor.data.unwrap().1).collect();
        assert_eq!(found, [[0f32, 1.0, 2.0].map(|index| index.sin().to_le_bytes()).as_flattened(); 2]);
    }
}

#[test]
fn shards_that_do_not_fit_together_are_refused() {
    let replaced = |mut files: Files, index: usize, bytes: Vec<u8>| {
        files[index].1 = bytes;
        files
    };
    let [ggufs, unindexed, indexed] = each_kind();
    let index = |weight_map: Value| vec![(INDEX.into(), json!({"weight_map": weight_map}).to_string().into())];
    for (files, cause) in [
        (replaced(ggufs.clone(), 1, ggufs[2].1.clone()), "its header says that it is shard 3 of 3"),
        (replaced(ggufs.clone(), 1, gguf("b").bytes()), "its header says that it is a whole model"),
        (replaced(ggufs.clone(), 1, gguf_shard(gguf("b"), [1, 3], 9).1), "another model"),
        (
            replaced(ggufs.clone(), 1, gguf_shard(Gguf::new(), [1, 3], 3).1),
            "hold 2 tensors, and their headers promise 3",
        ),
        (vec![("renamed.gguf".into(), ggufs[1].1.clone())], "does not end in -00002-of-00003.gguf"),
        (replaced(unindexed, 1, safetensors("a")), "the tensor a is in more than one shard"),
        (replaced(indexed, 1, safetensors("z")), "model-00002-of-00003.safetensors lacks the tensor b"),
        (index(json!({"a": "../a.safetensors"})), "outside its folder"),
        (index(json!({})), "lists no shards"),
        (index(json!(3)), "not an index of safetensors shards"),
    ] {
        let folder = folder(&files);
        bench(&folder, "").refuses(cause);
    }
}

#[test]
fn a_folder_runs_its_one_model_and_never_guesses_among_several() {
    let file = |name: &str, tensor| {
        (name.to_owned(), if name.ends_with("gguf") { gguf(tensor).bytes() } else { safetensors(tensor) })
    };
    let (clutter, stale_index) = (("config.json".into(), b"{}".into()), each_kind()[2][3].clone());
    let merged = gguf_shard(gguf("a"), [0, 0], 1).1;
    for files in [
        vec![file("mill.gguf", "a"), file("mmproj-f16.gguf", "b"), ("._mill.gguf".into(), vec![0; 9])],
        vec![("mill-00001-of-00003.gguf".into(), merged)],
        vec![file("mill.safetensors", "a"), clutter],
        vec![file("model.safetensors", "a"), file("adapter_model.safetensors", "b"), stale_index],
    ] {
        let folder = folder(&files);
        assert_eq!([names(bench(&folder, "")), names(bench(&folder, &files[0].0))], [json!(["a"]), json!(["a"])]);
    }
    let folder = folder(&[gguf_shards(), vec![file("q8.gguf", "a")]].concat());
    bench(&folder, "").refuses("the folder holds 2 models; name one of them: mill-00001-of-00003.gguf, q8.gguf");
}
