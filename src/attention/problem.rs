//! A call's checks, and its description with no addresses.

use core::ops::Range;

use super::rows::Queries;
use super::{Attention, Options};
use crate::generic::math::inverse_sqrt;
use crate::numerics::attention_decodes;
use crate::types::{Error, Result};
use crate::view::{Axes, MAX_RANK, RawShape};

/// All that a plan may depend on.
pub(super) struct Problem {
    /// The keys and the values, with a stride of 0 along each dimension of 1.
    pub kv_cache: [RawShape<4>; 2],
    /// The queries of each query head.
    pub tokens: usize,
    pub has_mask: bool,
    /// The heads of the KV cache, over the whole batch.
    pub heads: usize,
    /// The queries of each, over all its query heads.
    pub rows: usize,
    /// The size of a GQA group: the query heads for each KV head.
    pub group: usize,
    pub scale: f32,
    /// 0 if there is none.
    pub cap: f32,
    /// The first token sees the keys from the first of these up to the second. Wide, so that nothing overflows.
    pub reach: [i128; 2],
    /// The keys that causality and the window leave to any token.
    pub seen: Range<usize>,
}

impl Problem {
    /// Nothing, if the output is empty.
    #[inline(always)]
    pub fn new(options: &Options<'_>, shapes: [&RawShape<4>; 4]) -> Result<Option<Self>> {
        check_sizes(shapes, options.mask.as_ref().map(|mask| &mask.tensor.dims))?;
        let ([batch, query_heads, tokens, key_size], [_, heads, length, value_size]) = (shapes[0].dims, shapes[2].dims);
        let refusals = [
            (shapes.iter().any(|shape| !shape.data.widens_to_f32()), "attention takes f32, f16 and bf16"),
            (!query_heads.is_multiple_of(heads), "the query heads are no multiple of the keys' heads"),
            (!(1..=Attention::MAX_HEAD_SIZE).contains(&key_size), "the keys' head size is from 1 to 1024"),
            (value_size > Attention::MAX_HEAD_SIZE, "the values' head size is at most 1024"),
            (options.scale.is_some_and(|scale| !scale.is_finite()), "attention's scale is finite"),
            (options.cap.is_some_and(|cap| !(cap > 0.0 && cap.is_normal())), "a soft cap is positive and finite"),
            (options.window == Some(0), "a window holds at least one key"),
        ];
        if let Some((_, why)) = refusals.into_iter().find(|&(refused, _)| refused) {
            return Err(Error::InvalidArgument(why));
        }
        if shapes[3].is_empty() {
            return Ok(None);
        }
        // A stride that is never followed may be anything, and must neither sway the plan nor reach a routine.
        let tidied = |shape: &RawShape<4>| {
            let stride = |axis: usize| if shape.dims[axis] > 1 { shape.strides[axis] } else { 0 };
            RawShape { strides: [stride(0), stride(1), stride(2), stride(3)], ..*shape }
        };

        let position = options.offset.map_or(length as i128 - tokens as i128, |offset| offset as i128);
        let window = options.window.map_or(i128::MAX / 2, |window| window as i128);
        let group = query_heads / heads;
        let reach = [position + 1 - window, position + if options.causal { 1 } else { window }];
        Ok(Some(Self {
            kv_cache: [tidied(shapes[1]), tidied(shapes[2])],
            tokens,
            has_mask: options.mask.is_some(),
            heads: batch.saturating_mul(heads),
            rows: group.saturating_mul(tokens),
            group,
            scale: options.scale.unwrap_or_else(|| inverse_sqrt(key_size as f64) as f32),
            cap: options.cap.unwrap_or(0.0),
            reach,
            seen: seen_by(reach, &(0..tokens), length),
        }))
    }

    /// Whether vectors run along the head.
    pub fn is_decoding(&self) -> bool {
        attention_decodes(self.rows, self.length(), self.sizes())
    }

    /// The keys of each head.
    pub fn length(&self) -> usize {
        self.kv_cache[0].dims[2]
    }

    /// The sizes of a key and of a value.
    pub fn sizes(&self) -> [usize; 2] {
        [self.kv_cache[0].dims[3], self.kv_cache[1].dims[3]]
    }

    /// Some rows of one of [`Problem::heads`].
    #[inline(always)]
    pub fn select(&self, head: usize, rows: Range<usize>) -> Queries {
        let (heads, group) = (self.kv_cache[0].dims[1], self.group);
        // Dividing takes much of a small task's time, and the usual ones need none.
        let (item, head) = if head < heads { (0, head) } else { (head / heads, head % heads) };
        let tokens =
            if rows.len() == self.rows { 0..self.tokens } else { rows.start / group..rows.end.div_ceil(group) };
        Queries { item, head, group, tokens, rows }
    }

    /// The keys that causality and the window leave to any of these tokens.
    pub fn seen_by(&self, tokens: &Range<usize>) -> Range<usize> {
        seen_by(self.reach, tokens, self.length())
    }
}

#[inline(always)]
fn seen_by(reach: [i128; 2], tokens: &Range<usize>, length: usize) -> Range<usize> {
    let key = |side: usize, token: usize| (reach[side] + token as i128).clamp(0, length as i128) as usize;
    key(0, tokens.start)..key(1, tokens.end - 1)
}

#[inline]
pub(super) fn check_rank(tensors: &[&Axes]) -> Result<()> {
    if tensors.iter().any(|axes| axes.padded[..MAX_RANK - 4].iter().any(|axis| axis.len != 1)) {
        return Err(Error::InvalidArgument("attention's tensors have at most 4 dimensions"));
    }
    Ok(())
}

fn check_sizes([queries, keys, values, output]: [&RawShape<4>; 4], mask: Option<&[usize; 4]>) -> Result<()> {
    let ([batch, query_heads, tokens, key_size], [_, heads, length, _]) = (queries.dims, keys.dims);
    Error::check_size("the keys' batch, as the queries'", batch, keys.dims[0])?;
    Error::check_size("the keys' head size, as the queries'", key_size, keys.dims[3])?;
    Error::check_size("the values' batch, as the queries'", batch, values.dims[0])?;
    Error::check_size("the values' heads, as the keys'", heads, values.dims[1])?;
    Error::check_size("the values' length, as the keys'", length, values.dims[2])?;
    Error::check_size("the output's batch, as the queries'", batch, output.dims[0])?;
    Error::check_size("the output's heads, as the queries'", query_heads, output.dims[1])?;
    Error::check_size("the output's length, as the queries'", tokens, output.dims[2])?;
    Error::check_size("the output's head size, as the values'", values.dims[3], output.dims[3])?;
    let Some(mask) = mask else { return Ok(()) };
    let dims = mask.iter().copied().zip([batch, query_heads, tokens, length]);
    dims.filter(|&(found, _)| found != 1).try_for_each(|(found, expected)| {
        Error::check_size("a dimension of the mask, which is 1 or that of the scores", expected, found)
    })
}
