//! The whole engine, on a small model that is made up here.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use fastrand::Rng;
use millstone::{Format, MatRef, Packer, Pool, Precision};
use millstone_models::{ModelFile, Packing};
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::config::{Config, tokenizer_from_gguf};
use crate::model::Model;
use crate::session::{Options, Session};

const VOCABULARY: usize = 260;
const WIDTH: usize = 128;
const PROMPT: usize = 600;
const ANSWER: usize = 3;

// GGUF's numbers for tensor types.
const F32: u32 = 0;
const Q4_0: u32 = 2;
const Q8_0: u32 = 8;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Each key with the number of its type, and its value.
fn metadata() -> Vec<(&'static str, u32, Vec<u8>)> {
    let array = |kind: u32, items: Vec<Vec<u8>>| {
        [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat()
    };
    // Byte-level BPE spells the bytes that are not printable as the letters from U+0100 on.
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let tokens = ["<end>", "ab", "12", "Ġab"].map(String::from).into_iter().chain(bytes);
    let types = (0..VOCABULARY).map(|id| if id == 0 { 3i32 } else { 1 }.to_le_bytes().into());
    let size = |key, size: u32| (key, 4, size.to_le_bytes().into());
    vec![
        ("general.architecture", 8, string("llama")),
        size("llama.block_count", 2),
        size("llama.context_length", 1024),
        size("llama.attention.head_count", 4),
        size("llama.attention.head_count_kv", 2),
        ("llama.attention.layer_norm_rms_epsilon", 6, 1e-5f32.to_le_bytes().into()),
        size("tokenizer.ggml.eos_token_id", 0),
        ("tokenizer.ggml.model", 8, string("gpt2")),
        ("tokenizer.ggml.pre", 8, string("smollm")),
        ("tokenizer.ggml.tokens", 9, array(8, tokens.map(|token| string(&token)).collect())),
        ("tokenizer.ggml.token_type", 9, array(5, types.collect())),
        ("tokenizer.ggml.merges", 9, array(8, ["a b", "1 2", "Ġ ab"].map(string).into())),
    ]
}

/// A GGUF file of two layers with GQA, whose weights are random.
fn write_model(path: &Path) -> Result<()> {
    let layer: [(_, _, &[usize]); 9] = [
        ("attn_norm", F32, &[WIDTH]),
        ("attn_q", Q4_0, &[WIDTH, WIDTH]),
        ("attn_k", Q8_0, &[WIDTH / 2, WIDTH]),
        ("attn_v", F32, &[WIDTH / 2, WIDTH]),
        ("attn_output", Q4_0, &[WIDTH, WIDTH]),
        ("ffn_norm", F32, &[WIDTH]),
        ("ffn_gate", Q4_0, &[2 * WIDTH, WIDTH]),
        ("ffn_up", Q8_0, &[2 * WIDTH, WIDTH]),
        ("ffn_down", Q4_0, &[WIDTH, 2 * WIDTH]),
    ];
    let mut tensors =
        vec![("token_embd".into(), Q8_0, &[VOCABULARY, WIDTH][..]), ("output_norm".into(), F32, &[WIDTH])];
    tensors
        .extend((0..2).flat_map(|index| layer.map(|(name, kind, shape)| (format!("blk.{index}.{name}"), kind, shape))));

    let (mut header, mut data, mut random) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new(), Rng::with_seed(1));
    header.extend([tensors.len(), metadata().len()].map(|count| (count as u64).to_le_bytes()).concat());
    for (key, kind, value) in metadata() {
        header.extend([string(key), kind.to_le_bytes().into(), value].concat());
    }
    for (name, kind, shape) in tensors {
        header.extend(string(&format!("{name}.weight")));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
        header.extend([&kind.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
        let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
        let values: Vec<_> = (0..shape.iter().product()).map(|_| centre + (random.f32() - 0.5) / 2.0).collect();
        match Format::from_gguf(kind)? {
            Format::F32 => data.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            format => data.extend(format.quantize(MatRef::row_major(&values, 1, values.len())?)?),
        }
        data.resize(data.len().next_multiple_of(32), 0);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    Ok(fs::write(path, [header, data].concat())?)
}

fn load(path: &Path, huge_pages: bool) -> Result<Model> {
    let file = ModelFile::open(path)?;
    let contents = file.contents()?;
    Model::load(Config::from_gguf(&contents.metadata)?, &contents, Packer::new(), huge_pages)
}

/// The bits of the logits after the prompt, and after each token of the answer.
fn logits(model: &Model, pool: &Pool, options: Options) -> Result<Vec<u32>> {
    let mut random = Rng::with_seed(2);
    let prompt: Vec<_> = (0..PROMPT).map(|_| random.usize(..VOCABULARY)).collect();
    let (mut session, mut bits) = (Session::new(model, pool, options)?, Vec::new());
    let mut choice = session.read(&prompt)?;
    for _ in 0..ANSWER {
        assert!(session.logits().iter().all(|logit| logit.is_finite()));
        bits.extend(session.logits().iter().map(|logit| logit.to_bits()));
        choice = session.read(&[choice])?;
    }
    Ok(bits)
}

#[test]
fn logits_have_the_same_bits_for_any_chunks_threads_and_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (source, packed) = (folder.path().join("model.gguf"), folder.path().join("packed.safetensors"));
    write_model(&source)?;
    Packing::default().write(&ModelFile::open(&source)?.contents()?, File::create(&packed)?, |_| {})?;
    let models = [load(&source, false)?, load(&packed, false)?, load(&packed, true)?];
    assert_eq!(models.each_ref().map(|model| model.embeddings.is_borrowed()), [false, true, false]);

    let (pools, mut seen) = ([1, 4].map(Pool::with_threads), Vec::new());
    for precision in [Precision::Exact, Precision::Fast] {
        for cache in [Format::F16, Format::Q8_0, Format::Q4_0] {
            let options = |chunk| Options { precision, cache, capacity: PROMPT + ANSWER, chunk };
            let whole = logits(&models[0], &pools[0], options(PROMPT))?;
            for (chunk, model) in [1, 2, 7, 64, 257, 513, PROMPT].into_iter().zip(models.iter().cycle()) {
                for (shared, pool) in pools.iter().enumerate() {
                    let found = logits(model, pool, options(chunk))?;
                    assert!(found == whole, "{precision}, {cache} cache, chunks of {chunk}, pool {shared}");
                }
            }
            assert!(!seen.contains(&whole), "{precision} or a {cache} cache changes nothing");
            seen.push(whole);
        }
    }
    Ok(())
}

#[test]
fn the_tokenizer_comes_from_the_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    write_model(file.path())?;
    let tokenizer = tokenizer_from_gguf(&ModelFile::open(file.path())?.contents()?.metadata)?;
    let encoded = tokenizer.encode("ab ab12<end>", &EncodeOptions::default()).wait().unwrap();
    // SmolLM keeps digits apart, whatever the merges say.
    let id = |byte: u8| 4 + u32::from(byte - b'!');
    assert_eq!(encoded[0].ids(), [1, 3, id(b'1'), id(b'2'), 0]);
    assert_eq!(tokenizer.decode(&encoded[0].ids()[..4], &DecodeOptions::default()).unwrap(), "ab ab12");
    Ok(())
}
