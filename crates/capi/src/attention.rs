//! Attention.

use std::ffi::c_char;

use millstone::{Attention, Format, Mask, bf16, f16};

use crate::context::{Place, millstone_context};
use crate::pointers::{self, optional, optional_text, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::tensor::millstone_tensor;
use crate::types::MILLSTONE_U8;
use crate::view::{Input, Span};

/// How a server's KV cache is stored, and what each sequence of a batch has of it. All zeros is a plain cache. The three
/// lists are I32 with no gaps, and may be absent.
#[repr(C)]
pub struct millstone_kv_layout {
    /// Unless both are null, keys and values are U8, and each row is the bytes that a GGUF file would hold for it in
    /// this format: "q8_0", "q4_0", "f16", "bf16" or "f32".
    key_format: *const c_char,
    /// If null, that of the keys.
    value_format: *const c_char,
    /// The keys of each sequence, counting those of its queries.
    key_lengths: millstone_tensor,
    /// With it, the queries have a batch of 1, and sequence `s` has their rows from `query_starts[s]` up to the next.
    query_starts: millstone_tensor,
    /// Sequences x page numbers. With it, keys and values are pages x heads x page size x head size.
    block_table: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_kv_layout);

impl millstone_kv_layout {
    fn describe<'a>(&'a self, mut attention: Attention<'a>, outputs: &[Span]) -> Result<Attention<'a>> {
        let format = |text, name| -> Result<Option<Format>> {
            // SAFETY: the header's contract.
            Ok(unsafe { optional_text(text, name) }?.map(str::parse).transpose()?)
        };
        match (format(self.key_format, "key_format")?, format(self.value_format, "value_format")?) {
            (Some(keys), values) => attention = attention.cache_formats(keys, values.unwrap_or(keys)),
            (None, Some(_)) => {
                return refuse!(MILLSTONE_NULL_POINTER, "`key_format` is null, and `value_format` is not");
            }
            (None, None) => {}
        }
        let list = |tensor: &'a millstone_tensor, name| tensor.optional(name, outputs)?.map(Input::indices).transpose();
        attention = list(&self.key_lengths, "key_lengths")?.into_iter().fold(attention, Attention::key_lengths);
        attention = list(&self.query_starts, "query_starts")?.into_iter().fold(attention, Attention::query_starts);
        Ok(list(&self.block_table, "block_table")?.into_iter().fold(attention, Attention::block_table))
    }
}

/// The options of `millstone_attention`.
#[repr(C)]
pub struct millstone_attention_options {
    /// Multiplies the scores; 0 for `1 / sqrt(head size)`.
    scale: f32,
    /// Unless 0, turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`.
    soft_cap: f32,
    /// Unless 0, hides the keys after each query's position.
    causal: u32,
    /// Unless 0, hides the keys that are this far or further from each query's position.
    window: usize,
    /// The first query's position among the keys. If null, the last query is at the last key.
    offset: *const isize,
    /// Floats that are added to the scores, or U8 in which 0 hides a key. It broadcasts to batch x query heads x
    /// queries x keys, and may be absent.
    mask: millstone_tensor,
    /// Unless null: formats, lengths and pages.
    kv_layout: *const millstone_kv_layout,
    /// Unless null, an F32 slope for each query head: its scores fall by that times each key's distance (ALiBi).
    alibi_slopes: *const millstone_tensor,
    /// Unless null, an F32 sink for each query head: one more score in each softmax, whose value is zeros.
    sinks: *const millstone_tensor,
    /// Unless null, an F32 output of batch x query heads x queries: the logarithm of each one's sum of exponentials.
    log_sum_exp: *const millstone_tensor,
    /// Zeros.
    reserved: [usize; 4],
}
reserves_room!(millstone_attention_options);

impl millstone_attention_options {
    fn attention<'a>(&'a self, place: Place<'a>, outputs: &[Span]) -> Result<Attention<'a>> {
        let mut attention = placed!(Attention::new(), place);
        if self.scale != 0.0 {
            attention = attention.scale(self.scale);
        }
        if self.soft_cap != 0.0 {
            attention = attention.soft_cap(self.soft_cap);
        }
        if self.causal != 0 {
            attention = attention.causal();
        }
        if self.window != 0 {
            attention = attention.window(self.window);
        }
        // SAFETY: the header's contract.
        if let Some(&offset) = unsafe { optional(self.offset, "offset") }? {
            attention = attention.offset(offset);
        }
        // SAFETY: the header's contract.
        let (layout, slopes, sinks) = unsafe {
            (
                pointers::options(self.kv_layout, "kv_layout")?,
                optional(self.alibi_slopes, "alibi_slopes")?,
                optional(self.sinks, "sinks")?,
            )
        };
        attention = layout.describe(attention, outputs)?;
        if let Some(slopes) = slopes {
            attention = attention.alibi(slopes.input("alibi_slopes", outputs)?.slice()?);
        }
        if let Some(sinks) = sinks {
            attention = attention.sinks(sinks.input("sinks", outputs)?.slice()?);
        }
        Ok(match self.mask.optional("mask", outputs)? {
            None => attention,
            Some(mask) if mask.tag() == MILLSTONE_U8 => attention.mask(Mask::nonzero(mask.tensor()?)?),
            Some(mask) => attention.mask(with_type!(T: floats = mask => Mask::additive(mask.tensor::<T>()?))?),
        })
    }
}

/// `output = softmax(scale * queries * transpose(keys) + mask) * values`.
///
/// Tensors are batch x heads x length x head size, and leading dimensions of 1 may be left out. Each is F32, F16 or
/// BF16, and the keys have the values' type, unless `kv_layout` gives their formats.
/// Several query heads may share one head of the KV cache (GQA).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_attention(
    context: *const millstone_context,
    queries: millstone_tensor,
    keys: millstone_tensor,
    values: millstone_tensor,
    output: millstone_tensor,
    options: *const millstone_attention_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let output = output.output("output", &[])?;
        // SAFETY: the header's contract.
        let sums = unsafe { optional(options.log_sum_exp, "log_sum_exp") }?;
        let sums = sums.map(|sums| sums.output("log_sum_exp", &[output.span()])).transpose()?;
        let spans = [output.span(), sums.as_ref().map_or(Span::default(), |sums| sums.span())];
        let (queries, mut attention) = (queries.input("queries", &spans)?, options.attention(place, &spans)?);
        if let Some(sums) = sums {
            attention = attention.log_sum_exp(sums.tensor()?);
        }
        let (keys, values) = (keys.input("keys", &spans)?, values.input("values", &spans)?);
        with_type!(C: [f32, f16, bf16, u8] = keys => {
            let (keys, values) = (keys.tensor::<C>()?, values.tensor()?);
            with_type!(Q: floats = queries => {
                let queries = queries.tensor::<Q>()?;
                with_type!(O: floats = output => attention.run(queries, keys, values, output.tensor::<O>()?))
            })
        })
    })
}

/// Writes the keys of the queries' own tokens into a KV cache, for all heads and sequences, converted or quantised.
///
/// `rows` is laid out as the queries are, but with the KV heads. Give it the cache and the options that
/// `millstone_attention` will get, and the rows land at the queries' positions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_append_keys(
    context: *const millstone_context,
    rows: millstone_tensor,
    cache: millstone_tensor,
    options: *const millstone_attention_options,
) -> millstone_status {
    // SAFETY: the caller's promises are the same.
    unsafe { append(context, [rows, cache], options, true) }
}

/// The same for values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_append_values(
    context: *const millstone_context,
    rows: millstone_tensor,
    cache: millstone_tensor,
    options: *const millstone_attention_options,
) -> millstone_status {
    // SAFETY: the caller's promises are the same.
    unsafe { append(context, [rows, cache], options, false) }
}

unsafe fn append(
    context: *const millstone_context,
    [rows, cache]: [millstone_tensor; 2],
    options: *const millstone_attention_options,
    are_keys: bool,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let cache = cache.output("cache", &[])?;
        let (rows, attention) = (rows.input("rows", &[cache.span()])?, options.attention(place, &[cache.span()])?);
        with_type!(T: floats = rows => with_type!(C: [f32, f16, bf16, u8] = cache => {
            let (rows, cache) = (rows.tensor::<T>()?, cache.tensor::<C>()?);
            if are_keys { attention.append_keys(rows, cache) } else { attention.append_values(rows, cache) }
        }))
    })
}
