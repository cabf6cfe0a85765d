//! The parts of ONNX's attention operators: attention over sequences of several lengths, the KV cache, and RoPE.

use std::ops::Range;

use millstone::{Attention, Mask, MatMut, MatRef, Pairing, Rotary, Routines, TensorMut, TensorRef};
use tract_ndarray::{ArrayViewMut4, Ix4, s};
use tract_onnx::tract_core::internal::*;

use super::{Call, Operator, elements, on};
use crate::layout::Layout;

/// A value for each sequence of a batch, from a tensor that may have one for all.
pub fn per_sequence(tensor: &Tensor, batch: usize) -> TractResult<Vec<i64>> {
    let values = elements::<i64>(tensor)?;
    ensure!([1, batch].contains(&values.len()), "there are {} lengths for {batch} sequences", values.len());
    Ok(values.iter().copied().cycle().take(batch).collect())
}

/// `[batch, heads, tokens, head size]`, or a mask by batch, head, query and key.
struct View<'a> {
    elements: &'a [f32],
    dims: TVec<usize>,
    strides: TVec<isize>,
}

impl<'a> View<'a> {
    fn new(tensor: &'a Tensor, layout: Option<&Layout>) -> TractResult<Self> {
        let dense = Layout::dense(&Vec::from_iter(tensor.shape().iter().map(TDim::from)));
        let layout = layout.unwrap_or(&dense);
        Ok(Self { elements: elements(tensor)?, dims: layout.dims(tensor), strides: layout.strides(tensor) })
    }

    /// These sequences, up to a length along one axis. Both broadcast from a length of 1.
    fn part(&self, sequences: &Range<usize>, axis: usize, len: usize) -> TractResult<TensorRef<'a, f32>> {
        let mut dims = self.dims.clone();
        (dims[0], dims[axis]) = (sequences.len(), len);
        let start = (sequences.start * self.strides[0] as usize).min(self.elements.len());
        Ok(TensorRef::strided(&self.elements[start..], &dims, &self.strides)?)
    }
}

/// The inputs are each sequence's first query's position and its number of filled keys, then the queries, the keys, the
/// values, and perhaps a mask to add. The output is `[batch, queries, heads, head size]`.
#[derive(Debug, Default)]
pub struct MultiHead {
    pub scale: Option<f32>,
    pub soft_cap: Option<f32>,
    /// How many keys a query sees before its own position, and after it.
    pub behind: Option<usize>,
    pub ahead: Option<usize>,
    /// Those of the queries, the keys and the values. There are none if they are dense.
    pub views: Vec<Layout>,
}

impl MultiHead {
    pub const VIEWED: Range<usize> = 2..5;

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
}

impl Operator for MultiHead {
    fn name(&self) -> &'static str {
        "MultiHeadAttention"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let view = |index: usize| View::new(&call.inputs[Self::VIEWED.start + index], self.views.get(index));
        let (queries, keys, values) = (view(0)?, view(1)?, view(2)?);
        let mask = call.inputs.get(Self::VIEWED.end).map(|mask| View::new(mask, None)).transpose()?;
        let (batch, heads, tokens, size) = (queries.dims[0], queries.dims[1], queries.dims[2], values.dims[3]);
        ensure!(keys.dims[..3] == values.dims[..3] && keys.dims[0] == batch, "its keys and values differ in shape");
        ensure!(mask.as_ref().is_none_or(|mask| [1, batch].contains(&mask.dims[0])), "its mask has another batch");
        let (offsets, counts) = (per_sequence(&call.inputs[0], batch)?, per_sequence(&call.inputs[1], batch)?);
        let lengths: Vec<_> = offsets.into_iter().zip(counts).collect();

        let output = call.runtime.output::<f32>(&[batch, tokens, heads, size], |mut output| {
            let mut sequences = 0..0;
            for alike in lengths.chunk_by(|a, b| a == b) {
                sequences = sequences.end..sequences.end + alike.len();
                let (offset, count) = alike[0];
                let capacity = keys.dims[2];
                ensure!(
                    (0..=capacity as i64).contains(&count),
                    "a sequence has {count} keys, in a cache of {capacity}"
                );
                // A mask hides the keys that it is too short for.
                let masked = mask.as_ref().map(|mask| mask.dims[3]).filter(|&keys| keys != 1);
                let count = masked.unwrap_or(capacity).min(count as usize);
                let mut attention = self.attention(offset, count);
                if let Some(mask) = &mask {
                    attention = attention.mask(Mask::additive(mask.part(&sequences, 3, count)?)?);
                }
                let own = output.split_off_mut(..alike.len() * tokens * heads * size).context("the output is whole")?;
                on!(call, attention).run(
                    queries.part(&sequences, 2, tokens)?,
                    keys.part(&sequences, 2, count)?,
                    values.part(&sequences, 2, count)?,
                    TensorMut::new(own, &[alike.len(), tokens, heads, size])?.permuted(&[0, 2, 1, 3])?,
                )?;
            }
            Ok(())
        })?;
        Ok(tvec!(output))
    }
}

/// The inputs are each sequence's past length, the total length, the new rows, and perhaps the past. Slots that neither
/// fills are zeros.
#[derive(Debug)]
pub struct AppendToCache;

impl Operator for AppendToCache {
    fn name(&self) -> &'static str {
        "AppendToCache"
    }

    fn defines_lengths(&self) -> bool {
        true
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let array = |slot: usize| {
            TractResult::Ok(call.inputs[slot].to_plain_array_view::<f32>()?.into_dimensionality::<Ix4>()?)
        };
        let (new, past) = (array(2)?, (call.inputs.len() > 3).then(|| array(3)).transpose()?);
        let (batch, heads, tokens, size) = new.dim();
        let slots = past.map_or(0, |past| past.dim().2);
        ensure!(past.is_none_or(|past| past.dim() == (batch, heads, slots, size)), "its past has another shape");
        let capacity = slots.max(usize::try_from(call.inputs[1].cast_to_scalar::<i64>()?)?);
        let offsets = per_sequence(&call.inputs[0], batch)?;
        let output = call.runtime.output::<f32>(&[batch, heads, capacity, size], |cache| {
            let mut cache = ArrayViewMut4::from_shape((batch, heads, capacity, size), cache)?;
            for (sequence, start) in offsets.into_iter().map(|offset| offset as usize).enumerate() {
                let end = start + tokens;
                ensure!(
                    start <= slots && end <= capacity,
                    "a sequence has {end} keys, in a cache of {slots} and {tokens} new ones"
                );
                for head in 0..heads {
                    let mut rows = cache.slice_mut(s![sequence, head, .., ..]);
                    if let Some(past) = past {
                        rows.slice_mut(s![..start, ..]).assign(&past.slice(s![sequence, head, ..start, ..]));
                    }
                    rows.slice_mut(s![start..end, ..]).assign(&new.slice(s![sequence, head, .., ..]));
                    rows.slice_mut(s![end.., ..]).fill(0.0);
                }
            }
            Ok(())
        })?;
        Ok(tvec!(output))
    }
}

/// RoPE on `[batch, tokens, heads * head size]`. The other inputs are the cosines, the sines and each sequence's first
/// position.
#[derive(Debug)]
pub struct Rotate {
    pub pairing: Pairing,
    pub heads: usize,
}

impl Operator for Rotate {
    fn name(&self) -> &'static str {
        "Rotary"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let (&[batch, tokens, width], &[rows, pairs]) = (x.shape(), call.inputs[1].shape()) else {
            bail!("RoPE takes an input of 3 axes, and tables of 2");
        };
        let (starts, run) = match &call.inputs[3] {
            each if each.shape() == [batch, tokens] => (elements::<i64>(each)?.to_vec(), 1),
            first => (per_sequence(first, batch)?, tokens),
        };
        ensure!(starts.iter().all(|&start| start >= 0), "a position is negative");
        let positions: Vec<_> = starts.into_iter().flat_map(|start| start as usize..start as usize + run).collect();
        let [cos, sin] =
            [1, 2].map(|slot| TractResult::Ok(MatRef::row_major(elements(&call.inputs[slot])?, rows, pairs)?));
        let rotary = Rotary::new(self.pairing, cos?, sin?).heads(self.heads).positions(&positions);
        let output = call.runtime.output::<f32>(x.shape(), |y| {
            let io = (elements::<f32>(x)?, MatMut::row_major(y, positions.len(), width)?);
            Ok(on!(call, Routines::new()).rotary(rotary, io)?)
        })?;
        Ok(tvec!(output))
    }
}
