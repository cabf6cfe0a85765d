//! What a model does with each matrix. Files do not say, so it is told from the names in common use.

use millstone_models::Architecture;

use crate::bench::matrix::Usage;

const OUTPUT_LAYERS: &[&str] = &["output", "lm_head", "embed_out", "proj_out"];
/// Tables that serve as the output layer too, in a model that has no other.
const TOKEN_TABLES: &[&str] = &["token_embd", "embed_tokens", "tok_embeddings", "embed_in", "wte", "shared"];
const OTHER_TABLES: &[&str] = &[
    "attn_rel_b",
    "embed_positions",
    "embed_tokens_per_layer",
    "per_layer_token_embd",
    "position_embd",
    "position_embeddings",
    "relative_attention_bias",
    "token_type_embeddings",
    "token_types",
    "word_embeddings",
    "wpe",
];

/// The tensor that gives the logits.
pub fn output_layer<'a>(
    architecture: &Architecture,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Option<(&'a str, Usage)> {
    // Within a numbered block, the same words name ordinary layers.
    let outer = names.filter(|name| !name.contains(|c: char| c.is_ascii_digit()) && !name.ends_with(".bias"));
    let find = |words: &[&str], usage| Some((outer.clone().find(|name| words.contains(&layer(name)))?, usage));
    find(OUTPUT_LAYERS, Usage::Output).or(find(TOKEN_TABLES, Usage::TiedOutput)).filter(|_| !architecture.is_encoder)
}

/// The use of one of a tensor's `count` matrices, unless it is the output layer.
pub fn of(architecture: &Architecture, name: &str, index: usize, count: usize) -> Usage {
    match (layer(name), architecture.experts_used) {
        (layer, _) if TOKEN_TABLES.contains(&layer) || OTHER_TABLES.contains(&layer) => Usage::Lookup,
        (layer, Some(used)) if layer.ends_with("exps") && used < count => Usage::Expert { index, count, used },
        _ => Usage::Layer,
    }
}

/// The last part of a name, before `.weight`.
fn layer(name: &str) -> &str {
    let path = name.strip_suffix(".weight").unwrap_or(name);
    path.rsplit_once('.').map_or(path, |(_, last)| last)
}
