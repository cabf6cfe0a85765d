//! A model's sizes and its tokenizer: from the JSON files beside it, or from its own GGUF metadata.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use millstone_models::{Metadata, Value};
use serde::Deserialize;
use serde_json::json;
use tokenizers::Tokenizer;

/// With the names that `config.json` has.
#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub rope_theta: f64,
    pub eos_token_id: usize,
}

impl Config {
    pub fn from_json(path: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path).with_context(|| path.display().to_string())?)?)
    }

    pub fn from_gguf(metadata: &Metadata<'_>) -> Result<Self> {
        let architecture = field(metadata, "general.architecture", Value::as_str)?;
        ensure!(architecture == "llama", "the model's architecture is {architecture}, and only llama is supported");
        let size = |key| field(metadata, key, Value::as_usize);
        let heads = size("llama.attention.head_count")?;
        Ok(Self {
            num_hidden_layers: size("llama.block_count")?,
            num_attention_heads: heads,
            num_key_value_heads: size("llama.attention.head_count_kv").unwrap_or(heads),
            max_position_embeddings: size("llama.context_length")?,
            rms_norm_eps: field(metadata, "llama.attention.layer_norm_rms_epsilon", Value::as_f64)? as f32,
            rope_theta: field(metadata, "llama.rope.freq_base", Value::as_f64).unwrap_or(10_000.0),
            eos_token_id: size("tokenizer.ggml.eos_token_id")?,
        })
    }
}

pub fn tokenizer_from_json(path: &Path) -> Result<Tokenizer> {
    tokenizers::from_file(path).map_err(|error| anyhow!(error)).with_context(|| path.display().to_string())
}

/// Byte-level BPE, from the file's vocabulary and merges.
pub fn tokenizer_from_gguf(metadata: &Metadata<'_>) -> Result<Tokenizer> {
    /// The types of the tokens that are matched whole: control tokens, and those that a user defined.
    const SPECIAL: [Option<usize>; 2] = [Some(3), Some(4)];
    let texts =
        |key| field(metadata, key, |list| list.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let kind = ["tokenizer.ggml.model", "tokenizer.ggml.pre"].map(|key| metadata.get(key).and_then(Value::as_str));
    let pre_tokenizer = match kind {
        [Some("gpt2"), Some("smollm")] => json!({"type": "Sequence", "pretokenizers": [digits, bytes]}),
        [Some("gpt2"), Some("gpt-2")] => bytes.clone(),
        _ => bail!("the file's tokenizer is neither SmolLM's nor GPT-2's; give a folder with its tokenizer.json"),
    };

    let (tokens, types) =
        (texts("tokenizer.ggml.tokens")?, field(metadata, "tokenizer.ggml.token_type", Value::as_array)?);
    let special =
        tokens.iter().zip(types.iter()).enumerate().filter(|(_, (_, kind))| SPECIAL.contains(&kind.as_usize()));
    let special = special.map(|(id, (token, _))| {
        json!({"id": id, "content": token, "special": true,
               "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    let vocabulary: serde_json::Value = tokens.iter().copied().zip(0..).collect();
    let description = json!({
        "version": "1.0",
        "added_tokens": special.collect::<Vec<_>>(),
        "pre_tokenizer": pre_tokenizer,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": texts("tokenizer.ggml.merges")?},
    });
    tokenizers::from_str(&description.to_string()).map_err(|error| anyhow!(error))
}

fn field<'a, T>(metadata: &'a Metadata<'_>, key: &str, read: impl Fn(Value<'a>) -> Option<T>) -> Result<T> {
    metadata.get(key).and_then(read).with_context(|| format!("the model's metadata has no usable {key}"))
}
