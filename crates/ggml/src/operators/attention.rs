//! Flash attention on llama.cpp's KV cache.

use std::ops::Range;

use millstone::{Attention, Mask, Operand, Result, Step, f16};

use super::copies::{converts_rows, copy_row};
use super::masks::{Pattern, Sequence};
use crate::context::{Calls, Context};
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::{Temporary, View, with_float};

/// A node, or the part of it that belongs to some queries and heads. Dimensions are `[size, length, heads, items]`.
#[derive(Clone, Copy)]
struct Call<'a> {
    queries: View<'a>,
    kv_cache: [View<'a>; 2],
    /// The rows of the KV cache that are its keys, unless all are.
    rows: Option<&'a [u32]>,
    visibility: Visibility<'a>,
    sinks: Option<&'a [f32]>,
    output: View<'a>,
    scale: f32,
    soft_cap: f32,
    /// ALiBi's, or 0.
    max_bias: f32,
}

#[derive(Clone, Copy)]
enum Visibility<'a> {
    All,
    Mask(View<'a>),
    Causal { key_lengths: &'a [u32], window: usize },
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

pub fn run<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let Context { calls, temporaries, masks, indices: rows, .. } = context;
    let [queries, keys, values] = [0, 1, 2].map(|index| node.source(index).view());
    let ([_, tokens, _, items], max_bias, mask) = (queries.dims(), node.float(1), node.optional_source(3));
    let pattern = mask.filter(|_| max_bias <= 0.0).map_or(&Pattern::Other, |mask| masks.pattern(mask, tokens, items));
    let whole = Call {
        queries,
        kv_cache: [keys, values],
        rows: None,
        visibility: match (pattern, mask) {
            (Pattern::Causal { key_lengths, window }, _) => Visibility::Causal { key_lengths, window: *window },
            (_, Some(mask)) => Visibility::Mask(mask.view().slice(1, 0..tokens)),
            (_, None) => Visibility::All,
        },
        sinks: node.optional_source(4).map(|sinks| sinks.view().values()).transpose()?,
        output: node.view().with_middle_swapped(),
        scale: node.float(0),
        soft_cap: node.float(2),
        max_bias,
    };

    // Items that share a KV cache each list the row that a column of the mask stands for. Negative ones are hidden padding.
    let lists = node.optional_source(5).map(Tensor::view);
    let list = |item: usize| lists.map(|lists| lists.at(1, item).values::<i32>()).transpose();
    if let Pattern::Sequences(sequences) = pattern {
        return sequences.iter().try_for_each(|Sequence { item, queries, keys }| {
            let (list, call) = (list(*item)?, whole.of_item(*item));
            rows.clear();
            rows.extend(keys.iter().map(|&key| list.map_or(key, |list| list[key as usize].max(0) as u32)));
            let visibility = Visibility::Causal { key_lengths: &[keys.len() as u32], window: keys.len() };
            let [queries, output] = [call.queries, call.output].map(|view| view.slice(1, queries.clone()));
            Call { queries, output, visibility, ..call }.on_rows(rows).run(calls, temporaries)
        });
    }
    if lists.is_none() && whole.is_one_call() && mask.is_none_or(|mask| [1, items].contains(&mask.dims()[3])) {
        return whole.attend(calls);
    }
    (0..items).try_for_each(|item| {
        let Some(list) = list(item)? else { return whole.of_item(item).run(calls, temporaries) };
        let used = match pattern {
            Pattern::Causal { key_lengths, .. } => key_lengths[item] as usize,
            _ => list.iter().rposition(|&row| row >= 0).map_or(0, |last| last + 1),
        };
        rows.clear();
        rows.extend(list[..used].iter().map(|&row| row.max(0) as u32));
        whole.of_item(item).on_rows(rows).run(calls, temporaries)
    })
}

/// The heads up to a power of two have falling powers of one base. The others lie between those.
fn alibi_slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let whole = 1 << heads.ilog2();
    let steps = if head < whole { (head + 1) as f32 } else { (head - whole) as f32 + 0.5 };
    libm::exp2f(-max_bias * steps / whole as f32)
}

impl<'a> Call<'a> {
    fn is_one_call(&self) -> bool {
        self.kv_cache.iter().all(|cache| is_read_in_place(cache.kind())) && self.max_bias <= 0.0
    }

    fn with_mask(mut self, change: impl FnOnce(View<'a>) -> View<'a>) -> Self {
        if let Visibility::Mask(mask) = &mut self.visibility {
            *mask = change(*mask);
        }
        self
    }

    fn of_item(mut self, item: usize) -> Self {
        let own = |view: View<'a>| view.at(3, item % view.dims()[3]);
        if let Visibility::Causal { key_lengths, .. } = &mut self.visibility {
            *key_lengths = &key_lengths[item..=item];
        }
        Self { queries: own(self.queries), kv_cache: self.kv_cache.map(own), output: own(self.output), ..self }
            .with_mask(own)
    }

    /// The KV cache stays as it is.
    fn of_heads(self, heads: Range<usize>) -> Self {
        let own = |view: View<'a>| if view.dims()[2] == 1 { view } else { view.slice(2, heads.clone()) };
        let sinks = self.sinks.map(|sinks| &sinks[heads.clone()]);
        Self { queries: own(self.queries), sinks, output: own(self.output), ..self }.with_mask(own)
    }

    /// Makes these rows of the KV cache one item's keys.
    fn on_rows(self, rows: &'a [u32]) -> Self {
        let (call, first) =
            (self.with_mask(|mask| mask.slice(0, 0..rows.len())), rows.first().map_or(0, |&row| row as usize));
        if rows.iter().map(|&row| row as usize).eq(first..first + rows.len()) {
            return Self { kv_cache: call.kv_cache.map(|cache| cache.slice(1, first..first + rows.len())), ..call };
        }
        Self { rows: Some(rows), ..call }
    }

    /// Runs one item.
    fn run(self, calls: &mut Calls<'_>, [keys, values, biases]: &mut [Temporary; 3]) -> Result<()> {
        if self.is_one_call() {
            return self.attend(calls);
        }
        // A KV head at a time, so that its copy is small enough to stay in cache.
        let (heads, kv_heads) = (self.queries.dims()[2], self.kv_cache[0].dims()[2]);
        let group = heads / kv_heads;
        for kv_head in 0..kv_heads {
            let kv_cache = [self.readable(0, kv_head, keys, calls)?, self.readable(1, kv_head, values, calls)?];
            let call = Call { kv_cache, rows: None, ..self.of_heads(kv_head * group..(kv_head + 1) * group) };
            if self.max_bias <= 0.0 {
                call.attend(calls)?;
                continue;
            }
            for head in 0..group {
                let slope = alibi_slope(self.max_bias, kv_head * group + head, heads);
                call.of_heads(head..head + 1).attend_with_slope(slope, biases, calls)?;
            }
        }
        Ok(())
    }

    /// The keys or the values of one KV head, in order and in a type that attention reads.
    fn readable<'r>(&self, side: usize, kv_head: usize, room: &'r mut Temporary, calls: &Calls<'_>) -> Result<View<'r>>
    where
        'a: 'r,
    {
        let (head, rows) = (self.kv_cache[side].at(2, kv_head), self.rows);
        if is_read_in_place(head.kind()) && rows.is_none() {
            return Ok(head);
        }
        let keys = match self.visibility {
            Visibility::Causal { key_lengths, .. } => key_lengths[0] as usize,
            _ => rows.map_or(head.dims()[1], <[u32]>::len),
        };
        let floats = room.view(Type::F32, [head.dims()[0], keys, 1, 1])?;
        calls.share(keys, head.dims()[0], |mut keys| {
            keys.try_for_each(|key| {
                copy_row(head.at(1, rows.map_or(key, |rows| rows[key] as usize)), floats.at(1, key))
            })
        })?;
        Ok(floats)
    }

    /// With ALiBi, ggml's mask holds minus each distance, and a head's slope multiplies it.
    fn attend_with_slope(self, slope: f32, room: &mut Temporary, calls: &mut Calls<'_>) -> Result<()> {
        let Visibility::Mask(mask) = self.visibility else { unreachable!("ggml requires a mask with ALiBi") };
        let (biases, scaling) = (room.view(Type::F32, mask.dims())?, [Step::Mul(Operand::Scalar(slope))]);
        calls.routines().map(&scaling, (mask.matrix::<f16>()?, biases.matrix_mut::<f32>()?))?;
        Call { visibility: Visibility::Mask(biases), ..self }.attend(calls)
    }

    fn attend(&self, calls: &mut Calls<'_>) -> Result<()> {
        let [key_format, value_format] = self.kv_cache.map(|cache| cache.kind().format().expect("it is read in place"));
        let (mut keys, mut values) = (self.kv_cache[0].byte_tensor()?, self.kv_cache[1].byte_tensor()?);
        let listed = [self.rows.map_or(0, <[u32]>::len) as u32];
        let mut attention = calls.attention().scale(self.scale).cache_formats(key_format, value_format);
        if let Some(rows) = self.rows {
            // Each row is a page.
            (keys, values) = (keys.permuted(&[2, 1, 0, 3])?, values.permuted(&[2, 1, 0, 3])?);
            attention = attention.block_table(rows).key_lengths(&listed);
        }
        attention = match self.visibility {
            Visibility::All => attention,
            Visibility::Mask(mask) => {
                attention.mask(with_float!(mask.kind(), T => Mask::additive(mask.tensor::<T>()?))?)
            }
            Visibility::Causal { key_lengths, window } => attention.causal().key_lengths(key_lengths).window(window),
        };
        if self.soft_cap != 0.0 {
            attention = attention.soft_cap(self.soft_cap);
        }
        if let Some(sinks) = self.sinks {
            attention = attention.sinks(sinks);
        }
        let output = self.output.tensor_mut::<f32>()?;
        with_float!(self.queries.kind(), T => attention.run(self.queries.tensor::<T>()?, keys, values, output))
    }
}
