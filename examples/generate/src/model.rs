//! A model's weights: packed once, or borrowed from a packed file.

use anyhow::{Context, Result, bail, ensure};
use millstone::{MatMut, PackedWeights, Packer, Pairing};
use millstone_models::{Contents, Entry};

use crate::config::Config;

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
    /// With `huge_pages`, the matrices of a packed file are copied out of it.
    pub fn load(config: Config, contents: &Contents<'_>, packer: Packer<'_>, huge_pages: bool) -> Result<Self> {
        ensure!(
            config.num_attention_heads.min(config.num_key_value_heads) > 0 && config.num_hidden_layers > 0,
            "the model has no heads or no layers"
        );
        let (tensors, is_gguf) = (Tensors { all: &contents.entries, packer, huge_pages }, contents.metadata.is_gguf());
        ensure!(
            tensors.find("output").or(tensors.find("lm_head")).is_err(),
            "only a model whose output layer is its embedding table is supported"
        );
        let either = |gguf: &str, safetensors: &str| if is_gguf { gguf } else { safetensors }.to_owned();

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
            pairing: if is_gguf { Pairing::Adjacent } else { Pairing::Halves },
            config,
        };
        let (Config { num_attention_heads, num_key_value_heads, .. }, first) = (&model.config, &model.layers[0]);
        ensure!(
            first.query.features().checked_mul(*num_key_value_heads)
                == first.key.features().checked_mul(*num_attention_heads),
            "the model's numbers of heads do not fit its weights"
        );
        Ok(model)
    }
}

struct Tensors<'a> {
    all: &'a [Entry<'a>],
    packer: Packer<'a>,
    huge_pages: bool,
}

impl Tensors<'_> {
    fn find(&self, name: &str) -> Result<&Entry<'_>> {
        let found = self.all.iter().find(|entry| entry.tensor.name.strip_suffix(".weight") == Some(name));
        found.with_context(|| format!("the model has no tensor named {name}.weight"))
    }

    /// The weights keep their format, whichever it is.
    fn matrix(&self, name: &str) -> Result<PackedWeights> {
        let entry = self.find(name)?;
        let weights = match (&entry.tensor.data, &entry.tensor.shape[..]) {
            (_, [_, _]) => entry.weights(0, self.packer)?,
            (&Ok((format, bytes)), &[depth]) => self.packer.from_bytes(format, bytes, 1, depth)?,
            (Err(kind), [_]) => bail!("{name} has the unsupported type {kind}"),
            (_, shape) => bail!("{name} has the shape {shape:?}"),
        };
        Ok(if self.huge_pages && weights.is_borrowed() { weights.to_huge_pages()? } else { weights })
    }

    fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let row = self.matrix(name)?;
        let mut values = vec![0.0; row.depth()];
        row.read_rows(&[0], MatMut::row_major(&mut values, 1, row.depth())?)?;
        Ok(values)
    }
}
