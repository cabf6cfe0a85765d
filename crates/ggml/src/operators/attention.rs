//! Flash attention on llama.cpp's KV cache.

use std::ops::Range;

use millstone::{Attention, Mask, Operand, Result, Step, f16};

use super::copies::{converts_rows, copy_row};
use crate::context::{Calls, Context};
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::{Temporary, View, with_float};

/// A node, or the part of it that belongs to some sequences and heads. Dimensions are `[size, length, heads, sequences]`.
#[derive(Clone, Copy)]
struct Call<'a> {
    queries: View<'a>,
    kv_cache: [View<'a>; 2],
    mask: Option<View<'a>>,
    sinks: Option<&'a [f32]>,
    output: View<'a>,
    scale: f32,
    soft_cap: f32,
}

/// Whether millstone reads rows of this type where they lie.
fn is_read_in_place(kind: Type) -> bool {
    kind.is_float() || matches!(kind, Type::Q8_0 | Type::Q4_0)
}

pub fn accepts(node: Tensor<'_>) -> bool {
    let ([queries, keys, values], output) = ([0, 1, 2].map(|index| node.source(index).view()), node.view());
    let is_cache =
        |cache: &View<'_>| converts_rows(cache, &output) && (1..=Attention::MAX_HEAD_SIZE).contains(&cache.dims()[0]);
    let is_mask = |mask: Tensor<'_>| mask.kind() == Type::F16 && [1, queries.dims()[2]].contains(&mask.dims()[2]);
    queries.kind().is_float()
        && output.kind() == Type::F32
        && is_cache(&keys)
        && is_cache(&values)
        && keys.dims()[1..] == values.dims()[1..]
        && node.optional_source(3).is_none_or(is_mask)
        && node.optional_source(4).is_none_or(|sinks| sinks.view().is_contiguous())
}

pub fn run<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context) -> Result<()> {
    let [queries, keys, values] = [0, 1, 2].map(|index| node.source(index).view());
    let ([_, tokens, heads, sequences], kv_heads) = (queries.dims(), keys.dims()[2]);
    let whole = Call {
        queries,
        kv_cache: [keys, values],
        mask: node.optional_source(3).map(|mask| mask.view().slice(1, 0..tokens)),
        sinks: node.optional_source(4).map(|sinks| sinks.view().values()).transpose()?,
        output: node.view().with_middle_swapped(),
        scale: node.float(0),
        soft_cap: node.float(2),
    };
    let (max_bias, kv_rows) = (node.float(1), node.optional_source(5).map(Tensor::view));
    let (mut calls, [gathered_keys, gathered_values, biases]) = context.split();
    let is_in_place = whole.kv_cache.iter().all(|cache| is_read_in_place(cache.kind())) && max_bias <= 0.0;
    if is_in_place && kv_rows.is_none() && whole.mask.is_none_or(|mask| [1, sequences].contains(&mask.dims()[3])) {
        return whole.attend(&mut calls);
    }

    for sequence in 0..sequences {
        let mut call = whole.of_sequence(sequence);
        let scattered = match kv_rows {
            Some(rows) => call.narrow_to_rows(rows.at(1, sequence).values()?),
            None => None,
        };
        if is_in_place && scattered.is_none() {
            call.attend(&mut calls)?;
            continue;
        }
        // A KV head at a time, so that its copy is small enough to stay in cache.
        let group = heads / kv_heads;
        for kv_head in 0..kv_heads {
            let mut call = call.of_heads(kv_head * group..(kv_head + 1) * group);
            let [keys, values] = call.kv_cache.map(|cache| cache.at(2, kv_head));
            call.kv_cache =
                [gather(keys, scattered, gathered_keys, &calls)?, gather(values, scattered, gathered_values, &calls)?];
            if max_bias <= 0.0 {
                call.attend(&mut calls)?;
                continue;
            }
            for head in 0..group {
                let slope = alibi_slope(max_bias, kv_head * group + head, heads);
                call.of_heads(head..head + 1).attend_with_slope(slope, biases, &mut calls)?;
            }
        }
    }
    Ok(())
}

/// The rows of one KV head that a sequence has, in its own order and in a type that attention reads.
fn gather<'a>(head: View<'a>, rows: Option<&[i32]>, room: &'a mut Temporary, calls: &Calls<'_>) -> Result<View<'a>> {
    let [size, capacity, ..] = head.dims();
    if is_read_in_place(head.kind()) && rows.is_none() {
        return Ok(head);
    }
    let kind = if is_read_in_place(head.kind()) { head.kind() } else { Type::F32 };
    let gathered = room.view(kind, [size, rows.map_or(capacity, <[i32]>::len), 1, 1])?;
    calls.share(gathered.rows(), size, |mut keys| {
        // A negative row is padding, which the mask hides.
        keys.try_for_each(|key| {
            copy_row(head.at(1, rows.map_or(key, |rows| rows[key].max(0) as usize)), gathered.at(1, key))
        })
    })?;
    Ok(gathered)
}

/// The heads up to a power of two have falling powers of one base. The others lie between those.
fn alibi_slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let whole = 1 << heads.ilog2();
    let steps = if head < whole { (head + 1) as f32 } else { (head - whole) as f32 + 0.5 };
    libm::exp2f(-max_bias * steps / whole as f32)
}

impl<'a> Call<'a> {
    fn of_sequence(self, sequence: usize) -> Self {
        let own = |view: View<'a>| view.at(3, sequence % view.dims()[3]);
        Self {
            queries: own(self.queries),
            kv_cache: self.kv_cache.map(own),
            mask: self.mask.map(own),
            output: own(self.output),
            ..self
        }
    }

    /// The KV cache stays as it is.
    fn of_heads(self, heads: Range<usize>) -> Self {
        let own = |view: View<'a>| if view.dims()[2] == 1 { view } else { view.slice(2, heads.clone()) };
        let sinks = self.sinks.map(|sinks| &sinks[heads.clone()]);
        Self { queries: own(self.queries), mask: self.mask.map(own), sinks, output: own(self.output), ..self }
    }

    /// Sequences that share a KV cache each list their rows of it, with padding at the end. This leaves that out. It
    /// narrows the cache to the rows if they follow one another, and otherwise gives them back to be gathered.
    fn narrow_to_rows(&mut self, rows: &'a [i32]) -> Option<&'a [i32]> {
        let rows = &rows[..rows.iter().rposition(|&row| row >= 0).map_or(0, |last| last + 1)];
        self.mask = self.mask.map(|mask| mask.slice(0, 0..rows.len()));
        let first = rows.first().map_or(0, |&row| row.max(0));
        if !rows.iter().copied().eq(first..first + rows.len() as i32) {
            return Some(rows);
        }
        self.kv_cache = self.kv_cache.map(|cache| cache.slice(1, first as usize..first as usize + rows.len()));
        None
    }

    /// With ALiBi, ggml's mask holds minus each distance, and a head's slope multiplies it.
    fn attend_with_slope(self, slope: f32, room: &mut Temporary, calls: &mut Calls<'_>) -> Result<()> {
        let mask = self.mask.expect("ggml requires one with ALiBi");
        let (biases, scaling) = (room.view(Type::F32, mask.dims())?, [Step::Mul(Operand::Scalar(slope))]);
        calls.routines().map(&scaling, (mask.matrix::<f16>()?, biases.matrix_mut::<f32>()?))?;
        Call { mask: Some(biases), ..self }.attend(calls)
    }

    fn attend(&self, calls: &mut Calls<'_>) -> Result<()> {
        let [keys, values] = self.kv_cache;
        let format = |cache: View<'_>| cache.kind().format().expect("it is read in place");
        let mut attention = calls.attention().scale(self.scale).cache_formats(format(keys), format(values));
        if self.soft_cap != 0.0 {
            attention = attention.soft_cap(self.soft_cap);
        }
        if let Some(mask) = self.mask {
            attention = attention.mask(with_float!(mask.kind(), T => Mask::additive(mask.tensor::<T>()?))?);
        }
        if let Some(sinks) = self.sinks {
            attention = attention.sinks(sinks);
        }
        let (keys, values, output) = (keys.byte_tensor()?, values.byte_tensor()?, self.output.tensor_mut::<f32>()?);
        with_float!(self.queries.kind(), T => attention.run(self.queries.tensor::<T>()?, keys, values, output))
    }
}
