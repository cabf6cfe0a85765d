//! ONNX's `Attention`, and ONNX Runtime's `MultiHeadAttention` and `GroupQueryAttention`, as one operator.

use anyhow::{Context as _, Result, bail, ensure};
use millstone::inventory::Operation;
use millstone::{Attention, Mask, Pairing, bf16, f16};
use smallvec::smallvec;

use super::Outputs;
use super::context::{Call, Context};
use super::rotary::{by_head, four, rotate, with_rank};
use crate::tensor::{Layout, Tensor, Type, with_type};

/// The places of a [`MultiHead`]'s inputs. All but the first may be left out.
#[derive(Clone, Copy)]
pub enum Slot {
    /// With no keys, these hold the keys and the values too.
    Queries,
    Keys,
    Values,
    PastKeys,
    PastValues,
    /// Booleans, or floats to add.
    Mask,
    /// ONNX Runtime's `key_padding_mask`.
    Padding,
    /// How many keys of each sequence are no padding.
    Filled,
    /// The place of each sequence's last key, in a cache of fixed slots.
    LastKeys,
    /// The least number of slots that such a cache must have.
    Capacity,
    Cosines,
    Sines,
    Sinks,
}

/// It gives the attention in the rank of its queries, and then all the keys and all the values.
#[derive(Clone, Debug, Default)]
pub struct MultiHead {
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: Option<f32>,
    pub soft_cap: Option<f32>,
    /// How many keys a query sees before its own position, and after it.
    pub behind: Option<usize>,
    pub ahead: Option<usize>,
    /// What is added to the scores of padding.
    pub padding_score: f32,
    pub rotary: Option<Pairing>,
}

/// A value for each sequence of a batch, from a tensor that may have one for all.
pub fn per_sequence(tensor: &Tensor, batch: usize) -> Result<Vec<i64>> {
    ensure!([1, batch].contains(&tensor.len()), "there are {} lengths for {batch} sequences", tensor.len());
    Ok(tensor.integers()?.iter().copied().cycle().take(batch).collect())
}

/// The position of a sequence's first query, and its number of keys.
type Lengths = (i64, i64);

impl MultiHead {
    /// The queries, the keys and the values by head.
    fn unpack(&self, call: Call<'_, '_>) -> Result<[Tensor; 3]> {
        let (cx, queries) = (call.cx, call.input(Slot::Queries as usize)?);
        let pick = |x: &Tensor, index| {
            let part = cx.sliced(x, 3, index, 1)?;
            cx.strided(
                &cx.permuted(&part.reshaped(&[x.dims()[0], x.dims()[1], x.dims()[2], x.dims()[4]]), &[0, 2, 1, 3])?,
            )
        };
        Ok(match (call.optional(Slot::Keys as usize), call.optional(Slot::Values as usize)) {
            (Some(k), Some(v)) => {
                [by_head(cx, queries, self.heads)?, by_head(cx, k, self.kv_heads)?, by_head(cx, v, self.kv_heads)?]
            }
            (Some(both), None) if both.rank() == 5 => {
                [by_head(cx, queries, self.heads)?, pick(both, 0)?, pick(both, 1)?]
            }
            (None, None) if queries.rank() == 5 => [pick(queries, 0)?, pick(queries, 1)?, pick(queries, 2)?],
            (None, None) => {
                let all = by_head(cx, queries, self.heads + 2 * self.kv_heads)?;
                let of_keys = |part| cx.sliced(&all, 1, self.heads + part * self.kv_heads, self.kv_heads);
                [cx.sliced(&all, 1, 0, self.heads)?, of_keys(0)?, of_keys(1)?]
            }
            _ => bail!("it lacks its keys or its values"),
        })
    }

    /// What is added to the scores, with four axes.
    fn mask(&self, call: Call<'_, '_>, batch: usize, keys: usize) -> Result<Option<Tensor>> {
        let cx = call.cx;
        let additive = |seen: &Tensor, hidden| {
            cx.zip([&cx.cast(seen, Type::Bool)?], |[seen]: [u8; 1]| if seen != 0 { 0.0 } else { hidden })
        };
        let mut mask = match call.optional(Slot::Mask as usize) {
            Some(seen) if seen.kind() == Type::Bool => Some(additive(seen, f32::NEG_INFINITY)?),
            bias => bias.map(|bias| cx.cast(bias, Type::F32)).transpose()?,
        };
        if let Some(padding) = call.optional(Slot::Padding as usize) {
            let seen = match *padding.dims() {
                // Where each sequence ends, and perhaps where each starts.
                [len] if len >= batch => {
                    let bounds = padding.integers()?;
                    let own = |sequence| if len == 2 * batch { bounds[batch + sequence] } else { 0 }..bounds[sequence];
                    let row = |own: std::ops::Range<i64>| (0..keys as i64).map(move |key| u8::from(own.contains(&key)));
                    Tensor::new(&[batch, 1, 1, keys], &Vec::from_iter((0..batch).map(own).flat_map(row)))?
                }
                [batch, keys] => padding.reshaped(&[batch, 1, 1, keys]),
                [batch, queries, keys] => padding.reshaped(&[batch, 1, queries, keys]),
                _ => bail!("{padding:?} is no mask of padding"),
            };
            if seen.integers()?.contains(&0) {
                let own = additive(&seen, self.padding_score)?;
                mask = Some(mask.map_or(Ok(own.clone()), |bias| cx.add_masks([&bias, &own]))?);
            }
        }
        let with_four_axes = |mask: Tensor| {
            let added = 4usize.checked_sub(mask.rank()).context("its mask has more than 4 axes")?;
            cx.strided(&mask.reshaped(&[&[1; 4][..added], mask.dims()].concat()))
        };
        mask.map(with_four_axes).transpose()
    }

    /// Any window is a causal one, from the position of the last key that it sees.
    fn attention<'a>(&self, offset: i64, keys: usize) -> Attention<'a> {
        let mut attention = self.scale.into_iter().fold(Attention::new(), Attention::scale);
        attention = self.soft_cap.into_iter().fold(attention, Attention::soft_cap);
        if self.behind.is_none() && self.ahead.is_none() {
            return attention;
        }
        let reach = keys + offset.unsigned_abs() as usize;
        let ahead = self.ahead.map_or(reach, |ahead| ahead.min(reach));
        attention = attention.causal().offset(offset as isize + ahead as isize);
        self.behind.into_iter().fold(attention, |attention, behind| attention.window(behind.saturating_add(ahead + 1)))
    }

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Outputs> {
        let (cx, input) = (call.cx, |slot: Slot| call.optional(slot as usize));
        let [mut queries, mut keys, values] = self.unpack(call)?;
        let ([batch, _, tokens, _], past) = (four(&queries)?, [input(Slot::PastKeys), input(Slot::PastValues)]);
        let earlier = past[0].map_or(Ok(0), |past| four(past).map(|dims| dims[2] as i64))?;
        let counted = |slot, more: i64| input(slot).map(|all| anyhow::Ok((per_sequence(all, batch)?, more)));
        // The new tokens are the last of their sequences, but for a first prompt, which is padded at its end.
        let lengths: Vec<Lengths> = match counted(Slot::LastKeys, 1).or(counted(Slot::Filled, 0)).transpose()? {
            Some((last, 1)) => last.into_iter().map(|last| ((last + 1 - tokens as i64).max(0), last + 1)).collect(),
            Some((counts, _)) => counts.into_iter().map(|count| (count - tokens as i64, count)).collect(),
            None => vec![(earlier, earlier + keys.dims()[2] as i64); batch],
        };
        if let Some(pairing) = self.rotary {
            let tables = [call.input(Slot::Cosines as usize)?, call.input(Slot::Sines as usize)?];
            let positions = Vec::from_iter(lengths.iter().flat_map(|&(first, _)| (first..).take(tokens)));
            (queries, keys) =
                (rotate(cx, &queries, pairing, tables, &positions)?, rotate(cx, &keys, pairing, tables, &positions)?);
        }
        let [keys, values] = [(0, keys), (1, values)].map(|(side, new)| match (input(Slot::Capacity), past[side]) {
            (Some(least), past) => {
                let least = least.integer().context("its total length is empty")?.try_into()?;
                append(cx, past, &new, (&lengths, least), call.target(1 + side))
            }
            (None, Some(past)) => cx.concat(&[past, &new], 2, call.target(1 + side)),
            (None, None) => Ok(new),
        });
        let (keys, values) = (keys?, values?);
        let y = self.attend(call, [&queries, &keys, &values], &lengths)?;
        let rank = if call.input(Slot::Queries as usize)?.rank() == 4 { 4 } else { 3 };
        Ok(smallvec![with_rank(cx, y, rank)?, keys, values])
    }

    fn attend(&self, call: Call<'_, '_>, [queries, keys, values]: [&Tensor; 3], lengths: &[Lengths]) -> Result<Tensor> {
        let (cx, [batch, heads, tokens, depth], [_, _, capacity, size]) = (call.cx, four(queries)?, four(values)?);
        ensure!(
            keys.dims()[..3] == values.dims()[..3] && keys.dims()[0] == batch,
            "its keys and values differ in shape"
        );
        ensure!(keys.kind() == values.kind(), "its keys and values differ in type");
        let (mask, layout) =
            (self.mask(call, batch, capacity)?, Layout::ordered(&[batch, heads, tokens, size], &[0, 2, 1, 3]));
        let sinks =
            call.optional(Slot::Sinks as usize).map(|all| cx.broadcast(all, &[heads])?.numbers::<f32>()).transpose()?;
        let (mut y, mut first) = (cx.allocate(Type::F32, layout.clone())?, 0);
        cx.note("MultiHeadAttention", Some(Operation::attention(tokens, capacity, [depth, size])));
        for alike in lengths.chunk_by(|a, b| a == b).filter(|_| layout.len() > 0) {
            let (offset, count) = alike[0];
            ensure!((0..=capacity as i64).contains(&count), "a sequence has {count} keys, in a cache of {capacity}");
            // A mask hides the keys that it is too short for.
            let masked = mask.as_ref().map(|mask| mask.dims()[3]).filter(|&keys| keys != 1);
            let count = masked.unwrap_or(capacity).min(count as usize);
            let own = |x: &Tensor, axis, len| cx.sliced(&cx.sliced(x, 0, first, alike.len())?, axis, 0, len);
            let whole = |mask: &Tensor| cx.broadcast(mask, &[batch, heads, tokens, masked.unwrap_or(count)]);
            let mask = mask.as_ref().map(|mask| own(&whole(mask)?, 3, count)).transpose()?;
            let mut attention = sinks.as_deref().into_iter().fold(self.attention(offset, count), Attention::sinks);
            if let Some(mask) = &mask {
                attention = attention.mask(Mask::additive(mask.view::<f32>()?)?);
            }
            let (q, k, v) = (own(queries, 2, tokens)?, own(keys, 2, count)?, own(values, 2, count)?);
            let y = y.part_mut::<f32>(&layout.sliced(0, first, alike.len(), 1).context("it is strided")?)?;
            with_type!(k.kind(), C in [f32, f16, bf16], {
                attention.executor(cx.executor).run(q.view::<f32>()?, k.view::<C>()?, v.view::<C>()?, y)?;
            });
            first += alike.len();
        }
        Ok(y)
    }
}

/// A cache of fixed slots, with each sequence's new rows after its past. If the host binds the past and the present to
/// one buffer, only the new rows are written. Otherwise, the slots that neither fills are zeros.
fn append(
    cx: &Context<'_>,
    past: Option<&Tensor>,
    new: &Tensor,
    (lengths, least): (&[Lengths], usize),
    target: Option<usize>,
) -> Result<Tensor> {
    let ([batch, heads, tokens, size], kind) = (four(new)?, past.map_or(Type::F32, Tensor::kind));
    let slots = past.map_or(Ok(0), |past| four(past).map(|dims| dims[2]))?;
    ensure!(past.is_none_or(|past| past.dims() == [batch, heads, slots, size]), "its past has another shape");
    ensure!(lengths.len() == batch, "its queries and keys differ in their batch");
    let capacity = slots.max(least);
    let layout = Layout::dense(&[batch, heads, capacity, size]);
    let mut cache = cx.output(target, kind, layout.clone())?;
    let is_in_place = past.is_some_and(|past| past.address() == cache.address());
    let zero = Tensor::new(&[], &[0f32])?;
    cx.note("AppendToCache", None);
    for (sequence, start) in lengths.iter().map(|&(first, _)| first as usize).enumerate() {
        let end = start + tokens;
        ensure!(
            start <= slots && end <= capacity,
            "a sequence has {end} keys, in a cache of {slots} and {tokens} new ones"
        );
        let mut write = |rows: Tensor, at: usize| {
            let part = layout.sliced(0, sequence, 1, 1).and_then(|own| own.sliced(2, at, rows.dims()[2], 1));
            cx.copy(&rows, &mut cache, &part.context("it is dense")?)
        };
        write(cx.sliced(new, 0, sequence, 1)?, start)?;
        if !is_in_place {
            past.map(|past| write(cx.sliced(&cx.sliced(past, 0, sequence, 1)?, 2, 0, start)?, 0)).transpose()?;
            write(cx.broadcast(&zero, &[1, heads, capacity - end, size])?, end)?;
        }
    }
    Ok(cache)
}
