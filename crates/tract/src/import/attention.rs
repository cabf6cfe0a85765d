//! The shapes of the attention operators' outputs: the attention, and then all the keys and all the values.

use tract_onnx::tract_core::internal::*;

use super::MICROSOFT;
use super::node::{Node, Outputs};

/// The batch, the heads, the tokens and the head size.
type ByHead = [TDim; 4];

fn by_head(shape: &[TDim], heads: i64) -> TractResult<ByHead> {
    Ok(match shape.to_vec()[..] {
        [ref batch, ref tokens, ref width] => {
            let width = width.to_i64()?;
            ensure!(heads > 0 && width % heads == 0, "{heads} heads do not divide {width}");
            [batch.clone(), heads.into(), tokens.clone(), (width / heads).into()]
        }
        [ref batch, ref tokens, ref heads, _, ref size] => [batch, heads, tokens, size].map(TDim::clone),
        ref four => four.to_vec().try_into().ok().context("queries, keys and values have 3 to 5 axes")?,
    })
}

/// The queries, the keys and the values, which may come as one tensor or two.
fn unpacked(node: &Node<'_>, heads: i64, kv_heads: i64) -> TractResult<[ByHead; 3]> {
    let shape = node.shape(0)?;
    if node.optional(1).is_some() {
        let values = node.shape(if node.optional(2).is_some() { 2 } else { 1 })?;
        return Ok([by_head(&shape, heads)?, by_head(&node.shape(1)?, kv_heads)?, by_head(&values, kv_heads)?]);
    }
    let [batch, _, tokens, size] = by_head(&shape, heads + 2 * kv_heads)?;
    Ok([heads, kv_heads, kv_heads].map(|heads| [batch.clone(), heads.into(), tokens.clone(), size.clone()]))
}

/// For a node whose past keys are in this slot. `length` makes that of the whole cache from the past's and the new keys'.
fn attend(
    node: &mut Node<'_>,
    heads: [&str; 2],
    past: usize,
    length: impl FnOnce(&mut Node<'_>, TDim, TDim) -> TDim,
) -> Outputs {
    node.add_whole(|node| {
        let [[batch, heads, tokens, _], mut keys, mut values] =
            unpacked(node, node.int(heads[0], 0)?, node.int(heads[1], 0)?)?;
        let earlier = if node.optional(past).is_some() { node.axes::<4>(past)?[2].clone() } else { 0.into() };
        keys[2] = length(node, earlier, keys[2].clone());
        values[2] = keys[2].clone();
        let size = values[3].clone();
        let y = if node.shape(0)?.len() == 4 {
            tvec!(batch, heads, tokens, size)
        } else {
            tvec!(batch, tokens, heads * size)
        };
        Ok(vec![y, keys.into_iter().collect(), values.into_iter().collect()])
    })
}

pub fn standard(node: &mut Node<'_>) -> Outputs {
    if node.proto.domain != MICROSOFT {
        return attend(node, ["q_num_heads", "kv_num_heads"], 4, |_, past, new| past + new);
    }
    // ONNX Runtime's own has the weights of its queries, keys and values.
    node.add_whole(|node| {
        let ([batch, tokens, _], [_, all]) = (node.axes(0)?, node.axes(1)?);
        let widths = node.proto.get_attr_opt_slice::<i64>("qkv_hidden_sizes")?;
        Ok(vec![tvec!(batch, tokens, widths.and_then(<[_]>::last).map_or(all / 3, |&width| width.into()))])
    })
}

pub fn multi_head(node: &mut Node<'_>) -> Outputs {
    attend(node, ["num_heads"; 2], 6, |_, past, new| past + new)
}

/// Its cache grows to the total length, unless it was made longer ahead of time.
pub fn grouped_query(node: &mut Node<'_>) -> Outputs {
    attend(node, ["num_heads", "kv_num_heads"], 3, |node, past, _| {
        let total = node.optional(6).and_then(|total| node.graph.lengths(total)?.into_iter().next());
        total.map_or_else(|| node.graph.model.symbols.new_with_prefix("capacity").into(), |total| total.maxi(past))
    })
}
