//! ONNX's `Attention`, and ONNX Runtime's `MultiHeadAttention`, `GroupQueryAttention` and `RotaryEmbedding`.
//!
//! Queries, keys and values are `[batch, tokens, heads * head size]`, or `[batch, heads, tokens, head size]`.

use millstone::Pairing;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Slice, TypedConcat};
use tract_onnx::tract_core::ops::logic::Iff;
use tract_onnx::tract_core::ops::math;

use super::node::{Node, Outputs};
use super::{MICROSOFT, stock};
use crate::graph::Graph;
use crate::operators::{AppendToCache, MultiHead, Rotate};

/// The inputs of a [`MultiHead`].
struct Operands {
    queries: OutletId,
    keys: OutletId,
    values: OutletId,
    /// Each sequence's first query's position, and how many of its keys are filled.
    offsets: OutletId,
    key_counts: OutletId,
    mask: Option<OutletId>,
}

/// As `[batch, heads, tokens, head size]`.
fn by_head(graph: &mut Graph, x: OutletId, heads: Option<usize>) -> TractResult<OutletId> {
    let shape = graph.shape(x);
    let [batch, tokens, width] = &shape[..] else {
        ensure!(shape.len() == 4, "queries, keys and values have 3 or 4 axes, not {}", shape.len());
        return Ok(x);
    };
    let (heads, width) = (heads.context("it lacks its number of heads")?, width.to_usize()?);
    ensure!(heads > 0 && width % heads == 0, "{heads} heads do not divide {width}");
    let x = graph.reshape(x, &[batch.clone(), tokens.clone(), heads.into(), (width / heads).into()])?;
    graph.add(AxisOp::Move(1, 2), &[x])
}

/// The cache in this slot, if there is one, whose shape must be that of its new rows but for their number.
fn past_of(node: &mut Node<'_>, slot: usize, new: OutletId) -> TractResult<Option<OutletId>> {
    rule_if!(node.optional(slot).is_some());
    for (axis, what) in [(0, "batches"), (1, "heads"), (3, "head sizes")] {
        node.require_length(
            &format!("the {what} of its past and its inputs"),
            slot,
            axis,
            &node.graph.shape(new)[axis],
        )?;
    }
    Ok(node.optional(slot))
}

fn length(graph: &mut Graph, len: TDim) -> TractResult<OutletId> {
    graph.with_lengths(tensor1(&[len]), DatumType::I64)
}

/// One `i64` for each sequence.
fn per_sequence(graph: &mut Graph, x: OutletId) -> TractResult<OutletId> {
    let x = graph.reshape(x, &[graph.fact(x).shape.volume()])?;
    graph.cast(x, DatumType::I64)
}

/// 0 where `seen` is not zero, and `hidden` elsewhere.
fn additive(graph: &mut Graph, seen: OutletId, hidden: f32) -> TractResult<OutletId> {
    let (seen, rank) = (graph.cast(seen, DatumType::Bool)?, graph.fact(seen).rank());
    let [zero, hidden] = [0.0, hidden].map(|value| graph.constant(tensor0(value).broadcast_into_rank(rank)?));
    graph.add(Iff, &[seen, zero?, hidden?])
}

impl Operands {
    /// For the node's first three inputs, after the past keys and values in these slots if it has them.
    fn after_past(node: &mut Node<'_>, kv_heads: Option<usize>, past: [usize; 2]) -> TractResult<Self> {
        node.require_same_length("the batches of its inputs", &[(0, 0), (1, 0), (2, 0)])?;
        let mut joined = |slot: usize| {
            let new = node.input(slot)?;
            let new = by_head(node.graph, new, kv_heads)?;
            let past = past_of(node, past[slot - 1], new)?;
            past.map_or(Ok(new), |past| node.graph.add(TypedConcat { axis: 2 }, &[past, new]))
        };
        let (keys, values) = (joined(1)?, joined(2)?);
        let past_length = node.optional(past[0]).map_or(TDim::Val(0), |past| node.graph.shape(past)[2].clone());
        let (offsets, key_counts) = (length(node.graph, past_length)?, node.graph.shape(keys)[2].clone());
        Ok(Self {
            queries: node.input(0)?,
            keys,
            values,
            offsets,
            key_counts: length(node.graph, key_counts)?,
            mask: None,
        })
    }

    /// The node's outputs: the attention, in the rank of its queries, and the keys and values.
    fn attend(self, node: &mut Node<'_>, heads: Option<usize>, mut operator: MultiHead) -> Outputs {
        operator.scale = node.proto.get_attr_opt("scale")?.filter(|&scale| scale != 0.0);
        operator.soft_cap = node.proto.get_attr_opt("softcap")?.filter(|&cap| cap > 0.0);
        let graph = &mut *node.graph;
        let (datum_type, rank) = (graph.fact(self.queries).datum_type, graph.fact(self.queries).rank());
        let queries = by_head(graph, self.queries, heads)?;
        let mask = self.mask.map(|mask| graph.with_rank(mask, 4)).transpose()?;
        let mut inputs = vec![self.offsets, self.key_counts];
        for float in [queries, self.keys, self.values].into_iter().chain(mask) {
            inputs.push(graph.cast(float, DatumType::F32)?);
        }
        let (shape, size) = (graph.shape(queries), graph.shape(self.values)[3].clone());
        let (batch, heads, tokens) = (shape[0].clone(), shape[1].clone(), shape[2].clone());
        let fact = f32::fact([batch.clone(), tokens.clone(), heads.clone(), size.clone()]);
        let y = graph.operator(operator, &inputs, tvec!(fact))?[0];
        let y = if rank == 3 {
            graph.reshape(y, &[batch, tokens, heads * size])
        } else {
            graph.add(AxisOp::Move(1, 2), &[y])
        }?;
        let y = graph.cast(y, datum_type)?;
        node.named(&[y, self.keys, self.values])
    }
}

pub fn standard(node: &mut Node<'_>) -> Outputs {
    let mut operands = Operands::after_past(node, node.proto.get_attr_opt("kv_num_heads")?, [4, 5])?;
    operands.mask = match node.optional(3) {
        Some(seen) if node.graph.fact(seen).datum_type == DatumType::Bool => {
            Some(additive(node.graph, seen, f32::NEG_INFINITY)?)
        }
        other => other,
    };
    if let Some(filled) = node.optional(6) {
        let tokens = node.shape(0)?.into_iter().nth_back(1).context("its queries have too few axes")?;
        let tokens = length(node.graph, tokens)?;
        operands.key_counts = per_sequence(node.graph, filled)?;
        operands.offsets = node.graph.binary(math::Sub, operands.key_counts, tokens)?;
    }
    let [behind, ahead] = [node.int("left_window_size", -1)?, node.int("right_window_size", -1)?];
    let ahead = if node.int("is_causal", 0)? != 0 { 0 } else { ahead };
    let operator = MultiHead { behind: behind.try_into().ok(), ahead: ahead.try_into().ok(), ..MultiHead::default() };
    operands.attend(node, node.proto.get_attr_opt("q_num_heads")?, operator)
}

pub fn multi_head(node: &mut Node<'_>) -> Outputs {
    node.refuse_inputs(8, &["past_sequence_length", "cache_indirection"])?;
    ensure!(node.optional(2).is_some(), "packed queries, keys and values are not supported");
    if let Some(biases) = node.optional(3) {
        // Keys and values that come by head have had their biases.
        let mut start = TDim::Val(0);
        for slot in 0..3 {
            let shape = node.shape(slot)?;
            let [_, _, width] = &shape[..] else { break };
            let bias =
                node.graph.add(Slice { axis: 0, start: start.clone(), end: start.clone() + width }, &[biases])?;
            node.inputs[slot] = Some(node.graph.binary(math::Add, node.input(slot)?, bias)?);
            start += width;
        }
    }
    let heads = node.proto.get_attr_opt("num_heads")?;
    let mut operands = Operands::after_past(node, heads, [6, 7])?;
    operands.mask = node.optional(5);
    if let Some(padding) = node.optional(4) {
        let (shape, one) = (node.graph.shape(padding), TDim::Val(1));
        let by_query = match &shape[..] {
            [batch, keys] => [batch.clone(), one.clone(), one, keys.clone()],
            [batch, queries, keys] => [batch.clone(), one, queries.clone(), keys.clone()],
            _ => bail!("`key_padding_mask` is supported with 2 or 3 axes"),
        };
        let (seen, hidden) = (node.graph.reshape(padding, &by_query)?, node.proto.get_attr_opt("mask_filter_value")?);
        let mask = additive(node.graph, seen, hidden.unwrap_or(-10000.0))?;
        operands.mask = Some(operands.mask.map_or(Ok(mask), |bias| node.graph.binary(math::Add, bias, mask))?);
    }
    let ahead = (node.int("unidirectional", 0)? != 0).then_some(0);
    operands.attend(node, heads, MultiHead { ahead, ..MultiHead::default() })
}

/// The node's queries, keys and values, which may come as one tensor.
fn unpacked(node: &mut Node<'_>, heads: [usize; 3]) -> TractResult<[OutletId; 3]> {
    if node.optional(1).is_some() {
        return Ok([node.input(0)?, node.input(1)?, node.input(2)?]);
    }
    let width = node.shape(0)?.get(2).context("its queries have too few axes")?.to_usize()?;
    let (packed, size, mut end) = (node.input(0)?, width / heads.iter().sum::<usize>().max(1), 0);
    let [queries, keys, values] = heads.map(|heads| {
        end += heads * size;
        node.graph.add(Slice::new(2, end - heads * size, end), &[packed])
    });
    Ok([queries?, keys?, values?])
}

pub fn grouped_query(node: &mut Node<'_>) -> Outputs {
    node.refuse_inputs(9, &["position_ids"])?;
    node.refuse_inputs(11, &["head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"])?;
    for name in ["smooth_softmax", "sliding_window_cache"] {
        ensure!(node.int(name, 0)? <= 0, "`{name}` is not supported");
    }
    let (heads, kv_heads) = (node.proto.get_attr("num_heads")?, node.proto.get_attr("kv_num_heads")?);
    let [mut queries, mut keys, values] = unpacked(node, [heads, kv_heads, kv_heads])?;
    let tokens = node.shape(0)?.get(1).context("its queries have too few axes")?.clone();
    let (last_keys, total) = (node.input(5)?, node.input(6)?);

    // The new tokens are the last of their sequences, but for a first prompt, which is padded at its end.
    let graph = &mut *node.graph;
    let [zero, one, new] = [0.into(), 1.into(), tokens].map(|len| length(graph, len));
    let last_keys = per_sequence(graph, last_keys)?;
    let key_counts = graph.binary(math::Add, last_keys, one?)?;
    let offsets = graph.binary(math::Sub, key_counts, new?)?;
    let offsets = graph.binary(math::Max, offsets, zero?)?;

    if node.int("do_rotary", 0)? != 0 {
        let pairing = pairing(node, "rotary_interleaved")?;
        for (x, heads) in [(&mut queries, heads), (&mut keys, kv_heads)] {
            let (inputs, fact) = ([*x, node.input(7)?, node.input(8)?, offsets], f32::fact(node.graph.shape(*x)));
            *x = node.graph.operator(Rotate { pairing, heads }, &inputs, tvec!(fact))?[0];
        }
    }

    // The cache grows to the total length, unless it was made longer ahead of time.
    let known_total = node.graph.lengths(total).and_then(|total| total.into_iter().next());
    let capacity = match (known_total, node.optional(3)) {
        (Some(total), Some(past)) => {
            total.maxi(node.graph.shape(past).get(2).context("its past has too few axes")?.clone())
        }
        (Some(total), None) => total,
        (None, _) => node.graph.model.symbols.new_with_prefix("capacity").into(),
    };
    let [keys, values] = [(keys, 3), (values, 4)].map(|(new, past)| {
        let new = by_head(node.graph, new, Some(kv_heads))?;
        let mut shape = node.graph.shape(new);
        shape[2] = capacity.clone();
        let inputs: Vec<_> = [offsets, total, new].into_iter().chain(past_of(node, past, new)?).collect();
        TractResult::Ok(node.graph.operator(AppendToCache, &inputs, tvec!(f32::fact(shape)))?[0])
    });
    let operands = Operands { queries, keys: keys?, values: values?, offsets, key_counts, mask: node.optional(10) };
    let behind = usize::try_from(node.int("local_window_size", -1)? - 1).ok();
    let ahead = (node.int("causal", 1)? != 0).then_some(0);
    operands.attend(node, Some(heads), MultiHead { behind, ahead, ..MultiHead::default() })
}

/// tract misreads ONNX Runtime's form, which may give only the first position, and leave the heads to be inferred.
pub fn rotary(node: &mut Node<'_>) -> Outputs {
    let is_scaled = node.proto.get_attr_opt::<f32>("scale")?.is_some_and(|scale| scale != 1.0);
    if node.proto.domain != MICROSOFT || is_scaled || node.int("is_packed_batching", 0)? != 0 {
        return stock::translate(node);
    }
    let rotated = 2 * node.shape(2)?.get(1).context("its tables have too few axes")?.to_usize()?;
    let stated = node.int("rotary_embedding_dim", 0)?;
    ensure!(rotated > 0 && [0, rotated as i64].contains(&stated), "its tables are not for {stated} values of a head");
    let (mut x, shape) = (node.input(0)?, node.shape(0)?);
    let (heads, tokens, width) = match (&shape[..], node.int("num_heads", 0)?) {
        ([_, heads, tokens, size], _) => (heads.to_usize()?, tokens, heads.clone() * size),
        ([_, tokens, width], 0) => (width.to_usize()? / rotated, tokens, width.clone()),
        ([_, tokens, width], heads) => (heads.try_into()?, tokens, width.clone()),
        _ => bail!("its input has 3 or 4 axes, not {}", shape.len()),
    };
    let (pairing, tables) = (pairing(node, "interleaved")?, [node.input(2)?, node.input(3)?]);
    let (positions, graph) = (node.input(1)?, &mut *node.graph);
    let (positions, rows) = (graph.cast(positions, DatumType::I64)?, [shape[0].clone(), tokens.clone(), width]);
    if shape.len() == 4 {
        x = graph.add(AxisOp::Move(1, 2), &[x])?;
    }
    let (by_token, x) = (graph.shape(x), graph.reshape(x, &rows)?);
    let y = graph.operator(Rotate { pairing, heads }, &[x, tables[0], tables[1], positions], tvec!(f32::fact(rows)))?;
    let y = graph.reshape(y[0], &by_token)?;
    Ok(tvec!(if shape.len() == 4 { graph.add(AxisOp::Move(1, 2), &[y])? } else { y }))
}

fn pairing(node: &Node<'_>, attribute: &str) -> TractResult<Pairing> {
    Ok(if node.int(attribute, 0)? != 0 { Pairing::Adjacent } else { Pairing::Halves })
}
