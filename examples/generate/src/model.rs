//! A model's sizes and weights, packed once.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use millstone::{MatMut, PackedWeights, Packer, Pairing};
use millstone_models::{ModelFile, Tensor};
use serde::Deserialize;

/// What `config.json` says.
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

pub struct Layer {
    pub attention_norm: Vec<f32>,
    pub query: PackedWeights,
    pub key: PackedWeights,
    pub value: PackedWeights,
    pub output: PackedWeights,
    pub mlp_norm: Vec<f32>,
    pub gate: PackedWeights,
    pub up: PackedWeights,
    pub down: PackedWeights,
}

pub struct Model {
    pub config: Config,
    /// A row for each token, which is both looked up and multiplied.
    pub embeddings: PackedWeights,
    pub layers: Vec<Layer>,
    pub final_norm: Vec<f32>,
    pub pairing: Pairing,
}

impl Model {
    pub fn load(config: &Path, weights: &Path, packer: Packer<'_>) -> Result<Self> {
        let config: Config = serde_json::from_slice(&fs::read(config).with_context(|| config.display().to_string())?)?;
        ensure!(config.num_attention_heads > 0 && config.num_hidden_layers > 0, "the model has no heads or no layers");
        let file = ModelFile::open(weights).with_context(|| weights.display().to_string())?;
        let tensors = Tensors { all: file.tensors()?.0, packer };
        ensure!(
            tensors.find("output").or(tensors.find("lm_head")).is_err(),
            "only a model whose output layer is its embedding table is supported"
        );
        let either = |gguf: &str, safetensors: &str| if file.is_gguf() { gguf } else { safetensors }.to_owned();

        let layers = (0..config.num_hidden_layers).map(|index| {
            let name = |gguf, other| format!("{}.{index}.{}", either("blk", "model.layers"), either(gguf, other));
            Ok(Layer {
                attention_norm: tensors.vector(&name("attn_norm", "input_layernorm"))?,
                query: tensors.matrix(&name("attn_q", "self_attn.q_proj"))?,
                key: tensors.matrix(&name("attn_k", "self_attn.k_proj"))?,
                value: tensors.matrix(&name("attn_v", "self_attn.v_proj"))?,
                output: tensors.matrix(&name("attn_output", "self_attn.o_proj"))?,
                mlp_norm: tensors.vector(&name("ffn_norm", "post_attention_layernorm"))?,
                gate: tensors.matrix(&name("ffn_gate", "mlp.gate_proj"))?,
                up: tensors.matrix(&name("ffn_up", "mlp.up_proj"))?,
                down: tensors.matrix(&name("ffn_down", "mlp.down_proj"))?,
            })
        });
        let model = Self {
            embeddings: tensors.matrix(&either("token_embd", "model.embed_tokens"))?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: tensors.vector(&either("output_norm", "model.norm"))?,
            // Conversion to GGUF reorders the rows of queries and keys.
            pairing: if file.is_gguf() { Pairing::Adjacent } else { Pairing::Halves },
            config,
        };
        let (Config { num_attention_heads, num_key_value_heads, .. }, first) = (&model.config, &model.layers[0]);
        ensure!(
            first.query.features().checked_mul(*num_key_value_heads)
                == first.key.features().checked_mul(*num_attention_heads),
            "the numbers of heads in config.json do not fit the weights"
        );
        Ok(model)
    }
}

struct Tensors<'a> {
    all: Vec<Tensor<'a>>,
    packer: Packer<'a>,
}

impl Tensors<'_> {
    fn find(&self, name: &str) -> Result<&Tensor<'_>> {
        let found = self.all.iter().find(|tensor| tensor.name.strip_suffix(".weight") == Some(name));
        found.with_context(|| format!("the model has no tensor named {name}.weight"))
    }

    /// The weights keep their format, whichever it is.
    fn matrix(&self, name: &str) -> Result<PackedWeights> {
        let tensor = self.find(name)?;
        match (&tensor.data, &tensor.shape[..]) {
            (&Ok((format, bytes)), &[features, depth]) => Ok(self.packer.from_bytes(format, bytes, features, depth)?),
            (&Ok((format, bytes)), &[depth]) => Ok(self.packer.from_bytes(format, bytes, 1, depth)?),
            (Ok(_), shape) => bail!("{name} has the shape {shape:?}"),
            (Err(kind), _) => bail!("{name} has the unsupported type {kind}"),
        }
    }

    fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let row = self.matrix(name)?;
        let mut values = vec![0.0; row.depth()];
        row.read_rows(&[0], MatMut::row_major(&mut values, 1, row.depth())?)?;
        Ok(values)
    }
}
