//! ONNX's attention operators and those of ONNX Runtime, and rotary embedding.

use anyhow::{Context, Result, ensure};
use millstone::Pairing;

use super::reader::Reader;
use super::{Outputs, quantized};
use crate::graph::Value;
use crate::operators::Arithmetic::Add;
use crate::operators::{MultiHead, Op, Rotate, Slot, View};

const DEFAULT_PADDING_SCORE: f32 = -10000.0;

/// Adds the operator on these inputs and on some of the node's own, which are given by their slots.
fn attend(node: &mut Reader<'_>, mut op: MultiHead, given: &[(Slot, Value)], own: &[(Slot, usize)]) -> Outputs {
    op.scale = node.optional_float("scale")?.filter(|&scale| scale != 0.0);
    op.soft_cap = node.optional_float("softcap")?.filter(|&cap| cap > 0.0);
    op.padding_score = node.float("mask_filter_value", DEFAULT_PADDING_SCORE)?;
    let mut inputs = [Value::ABSENT; Slot::Sinks as usize + 1];
    for &(place, slot) in own {
        // A KV cache is read in its own type.
        let is_cache = matches!(place, Slot::PastKeys | Slot::PastValues);
        inputs[place as usize] =
            if is_cache { node.any(slot) } else { node.optional_wide(slot)?.unwrap_or(Value::ABSENT) };
    }
    given.iter().for_each(|&(place, value)| inputs[place as usize] = value);
    let y = node.graph.add(Op::MultiHead(op), &inputs)?;
    Ok((0..3).map(|slot| y.output(slot)).collect())
}

const FIRST_THREE: [(Slot, usize); 3] = [(Slot::Queries, 0), (Slot::Keys, 1), (Slot::Values, 2)];

pub fn standard(node: &mut Reader<'_>) -> Outputs {
    node.ignore(&["qk_matmul_output_mode", "softmax_precision"]);
    let ahead = node.int("right_window_size", -1)?;
    let op = MultiHead {
        heads: node.int("q_num_heads", 0)?.try_into()?,
        kv_heads: node.int("kv_num_heads", 0)?.try_into()?,
        behind: node.int("left_window_size", -1)?.try_into().ok(),
        ahead: if node.flag("is_causal")? { Some(0) } else { ahead.try_into().ok() },
        ..MultiHead::default()
    };
    let others = [(Slot::Mask, 3), (Slot::PastKeys, 4), (Slot::PastValues, 5), (Slot::Filled, 6)];
    attend(node, op, &[], &[&FIRST_THREE[..], &others].concat())
}

/// The options of `MultiHeadAttention`, and of ONNX Runtime's own `Attention`.
fn equal_heads(node: &mut Reader<'_>) -> Result<MultiHead> {
    let heads = node.count("num_heads")?;
    Ok(MultiHead { heads, kv_heads: heads, ahead: node.flag("unidirectional")?.then_some(0), ..MultiHead::default() })
}

pub fn multi_head(node: &mut Reader<'_>) -> Outputs {
    node.refuse_inputs(8, &["past_sequence_length", "cache_indirection"])?;
    let mut biased = Vec::new();
    if let Some(biases) = node.optional_wide(3)? {
        let mut start = node.graph.list(&[0])?;
        for (place, slot) in FIRST_THREE {
            let x = node.wide(slot).context("packed inputs take no bias")?;
            // Keys and values that come by head have had theirs.
            if slot > 0 && node.rank(x)? == 4 {
                break;
            }
            let declared = node.graph.facts[x.0].dims.as_ref().and_then(|dims| *dims.get(2)?);
            let width = match declared {
                Some(width) => node.graph.list(&[width as i64])?,
                None => node.graph.add(Op::Shape { start: 2, end: 3 }, &[x])?,
            };
            let end = node.graph.arithmetic(Add, start, width)?;
            let bias = node.graph.add(Op::Slice, &[biases, std::mem::replace(&mut start, end), end])?;
            biased.push((place, node.graph.arithmetic(Add, x, bias)?));
        }
    }
    let (op, others) =
        (equal_heads(node)?, [(Slot::Padding, 4), (Slot::Mask, 5), (Slot::PastKeys, 6), (Slot::PastValues, 7)]);
    attend(node, op, &biased, &[&FIRST_THREE[..], &others].concat())
}

/// ONNX Runtime's `Attention` and `QAttention`, which have the weights of their queries, keys and values.
pub fn with_projections(node: &mut Reader<'_>) -> Outputs {
    node.ignore(&["rotary_embedding_dim"]);
    node.require(&[("do_rotary", 0), ("past_present_share_buffer", 0)])?;
    let (sides, is_quantized) = ([node.wide(0)?, node.wide(1)?], node.node.operator == "QAttention");
    let y = if is_quantized {
        quantized::scaled_product(node, sides, [3, 4], [6, 7])?
    } else {
        node.graph.add(Op::MatMul, &sides)?
    };
    let (inputs, mut parts) =
        ([node.with_optional(Add, y, 2)?, node.list("qkv_hidden_sizes", usize::MAX)?], Vec::new());
    for (place, index) in FIRST_THREE {
        parts.push((place, node.graph.add(Op::View(View::Part { axis: -1, index, count: 3 }), &inputs)?));
    }
    let own: &[_] = if is_quantized { &[(Slot::Padding, 5)] } else { &[(Slot::Padding, 3), (Slot::Mask, 5)] };
    let padding = node.optional(own[0].1);
    ensure!(padding.is_none_or(|padding| node.graph.rank(padding) != Some(4)), "a mask of 4 axes is not supported");
    let op = equal_heads(node)?;
    Ok(attend(node, op, &parts, own)?[..1].to_vec())
}

pub fn grouped_query(node: &mut Reader<'_>) -> Outputs {
    node.refuse_inputs(9, &["position_ids"])?;
    node.refuse_inputs(12, &["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"])?;
    node.require(&[("qk_output", 0), ("sliding_window_cache", 0)])?;
    // These say how the inputs that were refused are to be used.
    node.ignore(&["k_quant_type", "v_quant_type", "kv_cache_bit_width", "qk_norm_epsilon"]);
    let pairing = pairing(node, "rotary_interleaved")?;
    let op = MultiHead {
        heads: node.count("num_heads")?,
        kv_heads: node.count("kv_num_heads")?,
        behind: (node.int("local_window_size", -1)? - 1).try_into().ok(),
        ahead: (node.int("causal", 1)? != 0).then_some(0),
        rotary: node.flag("do_rotary")?.then_some(pairing),
        ..MultiHead::default()
    };
    let is_smooth = node.int("smooth_softmax", 0)? == 1 && node.optional(11).is_none();
    let sinks = is_smooth.then(|| node.graph.scalar(0f32)).transpose()?.map(|zero| (Slot::Sinks, zero));
    let cache = [(Slot::PastKeys, 3), (Slot::PastValues, 4), (Slot::LastKeys, 5), (Slot::Capacity, 6)];
    let others = [(Slot::Cosines, 7), (Slot::Sines, 8), (Slot::Mask, 10), (Slot::Sinks, 11)];
    attend(node, op, sinks.as_slice(), &[&FIRST_THREE[..], &cache, &others].concat())
}

pub fn rotary(node: &mut Reader<'_>) -> Result<Value> {
    node.require(&[("is_packed_batching", 0)])?;
    ensure!(node.float("scale", 1.0)? == 1.0, "its attribute `scale` is not supported");
    let (heads, rotated) = (node.int("num_heads", 0)?.try_into()?, node.int("rotary_embedding_dim", 0)?.try_into()?);
    let rotate = Rotate { pairing: pairing(node, "interleaved")?, heads, rotated };
    let [cosines, sines, positions] = if node.is_microsofts() { [2, 3, 1] } else { [1, 2, 3] };
    let inputs = [node.wide(0)?, node.wide(cosines)?, node.wide(sines)?, node.any(positions)];
    node.graph.add(Op::Rotate(rotate), &inputs)
}

fn pairing(node: &mut Reader<'_>, attribute: &str) -> Result<Pairing> {
    Ok(if node.flag(attribute)? { Pairing::Adjacent } else { Pairing::Halves })
}
