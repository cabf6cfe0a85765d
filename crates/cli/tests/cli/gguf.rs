//! `bench` on GGUF files.

use millstone::{Format, MatRef};
use serde_json::{Value, json};

use crate::{file, items, millstone};

const BENCH: &str = "bench --seconds 0 --tokens 1,20";

// GGUF's numbers for tensor types, and for the types of metadata.
pub const F32: u32 = 0;
pub const Q4_0: u32 = 2;
const Q8_0: u32 = 8;
const Q8_K: u32 = 15;
pub const U16: u32 = 2;
pub const U32: u32 = 4;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

struct Tensor {
    name: String,
    /// The innermost first.
    shape: Vec<u64>,
    kind: u32,
    offset: u64,
}

/// A file that is being written, each of whose fields can be spoilt.
pub struct Gguf {
    version: u32,
    alignment: usize,
    counts: [Option<u64>; 2],
    metadata: Vec<Vec<u8>>,
    tensors: Vec<Tensor>,
    data: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn array(kind: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

impl Gguf {
    pub fn new() -> Self {
        let empty = Self {
            version: 3,
            alignment: 32,
            counts: [None; 2],
            metadata: Vec::new(),
            tensors: Vec::new(),
            data: Vec::new(),
        };
        empty.with("tokenizer.ggml.tokens", ARRAY, &array(STRING, 2, &[string("a"), string("bc")].concat()))
    }

    pub fn with(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.metadata.push([&string(key)[..], &kind.to_le_bytes(), value].concat());
        self
    }

    /// Lays it out so, without saying that in its header.
    pub fn aligned(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    pub fn raw(mut self, name: &str, kind: u32, shape: &[u64], bytes: &[u8]) -> Self {
        self.data.resize(self.data.len().next_multiple_of(self.alignment), 0);
        self.tensors.push(Tensor { name: name.into(), shape: shape.into(), kind, offset: self.data.len() as u64 });
        self.data.extend(bytes);
        self
    }

    pub fn tensor(self, name: &str, kind: u32, shape: &[u64]) -> Self {
        let values: Vec<_> = (0..shape.iter().product()).map(|index: u64| (index as f32).sin()).collect();
        let bytes = match Format::from_gguf(kind).unwrap() {
            Format::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            format => format.quantize(MatRef::row_major(&values, 1, values.len()).unwrap()).unwrap(),
        };
        self.raw(name, kind, shape, &bytes)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut file = [*b"GGUF", self.version.to_le_bytes()].concat();
        for (claimed, count) in self.counts.iter().zip([self.tensors.len(), self.metadata.len()]) {
            file.extend(claimed.unwrap_or(count as u64).to_le_bytes());
        }
        file.extend(self.metadata.concat());
        for Tensor { name, shape, kind, offset } in &self.tensors {
            file.extend(string(name));
            file.extend((shape.len() as u32).to_le_bytes());
            file.extend(shape.iter().flat_map(|extent| extent.to_le_bytes()));
            file.extend([&kind.to_le_bytes()[..], &offset.to_le_bytes()].concat());
        }
        file.resize(file.len().next_multiple_of(self.alignment), 0);
        [&file[..], &self.data].concat()
    }

    #[track_caller]
    fn report(&self) -> Value {
        millstone(BENCH).file(&file(self.bytes())).json()
    }
}

pub fn decoder() -> Gguf {
    Gguf::new().tensor("token_embd.weight", Q8_0, &[64, 50]).tensor("blk.0.attn_output.weight", Q4_0, &[64, 24])
}

#[test]
fn matrices_run_and_the_rest_are_counted() {
    let model = (decoder().tensor("blk.0.norm.weight", F32, &[64]).tensor("conv1.weight", F32, &[3, 4, 5]))
        .raw("blk.0.ffn_up.weight", Q8_K, &[256, 2], &[0; 584])
        .raw("blk.0.ffn_down.weight", 999, &[256, 2], &[0; 8])
        .tensor("blk.0.gate.weight", F32, &[64, 3, 1, 1]);
    let report = model.report();
    assert_eq!(report["skipped_by_reason"], json!({"not 2-D": 2, "of type q8_k": 1, "of type number 999": 1}));
    let rows = items(&report["results"]).iter().step_by(2);
    let rows: Vec<_> = rows.map(|row| json!([row["weights"], row["m"], row["k"], row["precision"]])).collect();
    assert_eq!(json!(rows), json!([["q8_0", 50, 64, "fast"], ["q4_0", 24, 64, "fast"], ["f32", 3, 64, "exact"]]));

    let text = millstone(BENCH).file(&file(model.bytes())).text();
    for part in ["fast (activations are rounded) for q8_0 q4_0", "tokens/s", "all correct", "lack 2 skipped matrices"] {
        assert!(text.contains(part), "{text}");
    }
    let text = millstone(&format!("{BENCH} --precision exact")).file(&file(model.bytes())).text();
    assert!(text.contains("exact for q8_0 q4_0 f32") && !text.contains("rounded"), "{text}");
}

#[test]
fn an_embedding_table_counts_only_as_the_output_layer() {
    let roles = |model: Gguf| {
        let report = model.report();
        json!([report["totals"][1]["matrices"], report["output_layer"], report["tied"], report["only_looked_up"]])
    };
    assert_eq!(roles(decoder()), json!([2, "token_embd.weight", true, []]));
    let untied = decoder().tensor("output.weight", Q4_0, &[64, 50]);
    assert_eq!(roles(untied), json!([2, "output.weight", false, ["token_embd.weight"]]));
    let encoder = decoder().with("bert.attention.causal", BOOL, &[0]);
    assert_eq!(roles(encoder), json!([1, null, false, ["token_embd.weight"]]));

    // The output layer takes one token of the twenty.
    let prefill = &decoder().report()["totals"][1];
    let operations = prefill["gops"].as_f64().unwrap() * prefill["seconds"].as_f64().unwrap() * 1e9;
    assert_eq!(operations.round(), f64::from(2 * 64 * (50 + 24 * 20)));
}

#[test]
fn experts_are_all_checked_and_a_token_meets_only_its_own() {
    let experts = Gguf::new().tensor("blk.0.ffn_up_exps.weight", Q4_0, &[32, 16, 8]);
    let report = experts.with("llama.expert_used_count", U32, &2u32.to_le_bytes()).report();
    let counts = json!([report["matrices"], report["totals"][0]["matrices"], report["totals"][1]["matrices"]]);
    assert_eq!(counts, json!([8, 2, 8]));
    assert_eq!(report["results"][0]["names"][7], "blk.0.ffn_up_exps.weight[7]");
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    let whole = Gguf::new().tensor("w", Q4_0, &[32, 2]).bytes();
    for len in (0..whole.len()).step_by(5).chain([whole.len() - 1]) {
        millstone(BENCH).file(&file(&whole[..len])).refuses("cut off");
    }
    let unsupported_last = decoder().raw("w", Q8_K, &[256, 2], &[0; 583]);
    millstone(BENCH).file(&file(unsupported_last.bytes())).refuses("cut off: the tensor w ends past the file");
}

#[test]
fn broken_headers_are_refused() {
    let spoilt = |spoil: fn(&mut Gguf)| {
        let mut model = decoder();
        spoil(&mut model);
        model
    };
    let aligned = |alignment: u32| decoder().with("general.alignment", U32, &alignment.to_le_bytes());
    let nested = (0..20).fold(array(U32, 0, &[]), |inner, _| array(ARRAY, 1, &inner));
    for (model, cause) in [
        (spoilt(|model| model.version = 1), "GGUF version 1"),
        (spoilt(|model| model.version = 3 << 24), "big-endian"),
        (spoilt(|model| model.counts[0] = Some(1 << 31)), "promises 2147483648 tensors"),
        (spoilt(|model| model.counts[1] = Some(1 << 31)), "promises 2147483648 metadata entries"),
        (decoder().with("text", STRING, &(1u64 << 31).to_le_bytes()), "bytes of text"),
        (decoder().with("list", ARRAY, &array(U32, 1 << 31, &[])), "array items"),
        (decoder().with("deep", ARRAY, &nested), "nests arrays past the limit"),
        (decoder().with("odd", 77, &[]), "unknown type 77"),
        (decoder().with("general.alignment", STRING, &string("32")), "alignment is not a whole number"),
        (aligned(0), "alignment of 0"),
        (aligned(48), "alignment of 48"),
        (aligned(1 << 31), "alignment of 2147483648"),
        (spoilt(|model| model.tensors[0].name = "x".repeat(600)), "limit of 512 bytes"),
        (spoilt(|model| model.tensors[0].shape = vec![32; 5]), "5 dimensions"),
        (spoilt(|model| model.tensors[0].shape = vec![1 << 31; 4]), "overflows"),
        (spoilt(|model| model.tensors[0].shape[0] = 48), "bad tensor token_embd.weight"),
        (spoilt(|model| model.tensors[1].shape[1] = 1 << 20), "ends past the file"),
        (spoilt(|model| model.tensors[1].offset += 1), "does not start at a multiple of 32"),
        (spoilt(|model| model.tensors[1].offset = 1 << 31), "ends past the file"),
        (spoilt(|model| model.tensors[1].offset = u64::MAX - 31), "overflows"),
        (spoilt(|model| model.tensors[1].offset = 32), "overlap"),
        (Gguf::new().tensor("stack", F32, &[1, 1, 300_000]), "limit of 262144 matrices"),
        (Gguf::new().raw("nothing", Q4_0, &[0, 1 << 31, 1 << 31], &[]), "no matrix to run; skipped 1 tensor (1 empty)"),
    ] {
        millstone(BENCH).file(&file(model.bytes())).refuses(cause);
    }
}
