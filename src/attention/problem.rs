//! A call's checks, and its description with no addresses.

use core::ops::Range;

use super::batch::{Batch, Sequence};
use super::kv_cache::KvShape;
use super::{Attention, Options};
use crate::generic::math::inverse_sqrt;
use crate::inventory::Attend;
use crate::numerics::attention::SEGMENT_KEYS;
use crate::tuning::count;
use crate::types::{Error, Result};
use crate::view::{Axes, MAX_RANK, RawShape};

/// `f32` holds every whole number up to this, so a distance is the same from whichever block it is counted.
const FURTHEST_ALIBI: i128 = 1 << 24;

/// All that a plan may depend on.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    /// The keys and the values.
    pub kv_cache: [KvShape; 2],
    pub batch: Batch<'a>,
    pub has_mask: bool,
    /// The size of a GQA group: the query heads for each KV head.
    pub group: usize,
    pub scale: f32,
    /// 0 if there is none.
    pub cap: f32,
    /// Sequences with few queries and those with many are planned apart. These are the ones that it is about.
    pub part: Part,
    other_part: Part,
}

/// The sizes of some sequences. A *row* is a query of one KV head: a token of one of its query heads.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    pub sequences: usize,
    /// The most that one has.
    pub rows: usize,
    /// The most that one sees.
    pub keys: usize,
    /// The most segments that those lie in.
    pub segments: usize,
    /// Over all of them: their rows, the keys that they see, and those times these.
    pub all_rows: f64,
    pub all_keys: f64,
    pub all_scores: f64,
}

impl Part {
    #[inline(always)]
    fn add(&mut self, sequence: &Sequence<'_>, rows: usize, copies: usize) {
        let (seen, times) = (sequence.seen(), count(copies));
        self.sequences += copies;
        (self.rows, self.keys) = (self.rows.max(rows), self.keys.max(seen.len()));
        self.segments = self.segments.max(segments_of(&seen).len());
        self.all_rows += times * count(rows);
        self.all_keys += times * count(seen.len());
        self.all_scores += times * count(rows) * count(seen.len());
    }
}

/// The numbers of the segments that these keys lie in. Queries that see no key still have one, to give their zeros.
#[inline(always)]
pub(super) fn segments_of(keys: &Range<usize>) -> Range<usize> {
    let first = keys.start / SEGMENT_KEYS;
    first..keys.end.div_ceil(SEGMENT_KEYS).max(first + 1)
}

fn has_many(rows: usize) -> bool {
    rows > Attend::FEW_QUERIES
}

impl<'a> Problem<'a> {
    #[inline(always)]
    pub fn new(
        options: &'a Options<'_>,
        queries: &RawShape<4>,
        kv_cache: [KvShape; 2],
        output: &RawShape<4>,
    ) -> Result<Self> {
        let batch = Batch::new(&options.sequences, queries, &kv_cache[0].raw)?;
        check_sizes(options, &batch, [queries, output], &kv_cache)?;
        let ([_, query_heads, _, key_size], [pages, heads, ..]) = (queries.dims, kv_cache[0].raw.dims);
        let refusals = [
            (!queries.data.widens_to_f32() || !output.data.widens_to_f32(), "attention takes f32, f16 and bf16"),
            (!query_heads.is_multiple_of(heads), "the query heads are no multiple of the keys' heads"),
            (!(1..=Attention::MAX_HEAD_SIZE).contains(&key_size), "the keys' head size is from 1 to 1024"),
            (kv_cache[1].size > Attention::MAX_HEAD_SIZE, "the values' head size is at most 1024"),
            (options.scale.is_some_and(|scale| !scale.is_finite()), "attention's scale is finite"),
            (options.cap.is_some_and(|cap| !(cap > 0.0 && cap.is_normal())), "a soft cap is positive and finite"),
            (options.sequences.window == Some(0), "a window holds at least one key"),
            (
                options.slopes.is_some_and(|slopes| slopes.iter().any(|slope| !slope.is_finite())),
                "ALiBi's slopes are finite",
            ),
            (
                options.sinks.is_some_and(|sinks| sinks.iter().any(|&sink| sink.is_nan() || sink == f32::INFINITY)),
                "a sink is finite, or minus infinity",
            ),
        ];
        if let Some((_, why)) = refusals.into_iter().find(|&(refused, _)| refused) {
            return Err(Error::InvalidArgument(why));
        }

        let (group, mut parts) = (query_heads / heads.max(1), [Part::default(); 2]);
        let has_work = !queries.is_empty() && (kv_cache[1].size > 0 || options.log_sum_exp.is_some());
        let (distinct, copies) = if batch.is_uniform() { (1, batch.count) } else { (batch.count, 1) };
        for index in 0..if has_work { distinct } else { 0 } {
            let sequence = &batch.sequence(index);
            batch.check_pages(sequence, sequence.seen(), pages)?;
            let span = sequence.position.abs() + sequence.tokens.len().max(sequence.length) as i128;
            if options.slopes.is_some() && span > FURTHEST_ALIBI {
                return Err(Error::InvalidArgument("with ALiBi, lengths and positions are at most 2^23"));
            }
            let rows = group.saturating_mul(sequence.tokens.len());
            if rows > 0 {
                parts[usize::from(has_many(rows))].add(sequence, rows, copies);
            }
        }
        let [few, many] = parts;
        Ok(Self {
            kv_cache,
            batch,
            has_mask: options.mask.is_some(),
            group,
            scale: options.scale.unwrap_or_else(|| inverse_sqrt(key_size as f64) as f32),
            cap: options.cap.unwrap_or(0.0),
            part: if many.sequences > 0 { many } else { few },
            other_part: if many.sequences > 0 { few } else { many },
        })
    }

    /// Visits the problem of each part that has any sequences.
    #[inline(always)]
    pub fn for_each_part(&self, mut visit: impl FnMut(&Self) -> Result<()>) -> Result<()> {
        if self.part.sequences > 0 {
            visit(self)?;
        }
        if self.other_part.sequences > 0 { visit(&Self { part: self.other_part, ..*self }) } else { Ok(()) }
    }

    /// A sequence with its rows, if it is one of the part's.
    #[inline(always)]
    pub fn sequence(&self, index: usize) -> Option<(Sequence<'a>, usize)> {
        let sequence = self.batch.sequence(index);
        let rows = self.group.saturating_mul(sequence.tokens.len());
        (rows > 0 && has_many(rows) == has_many(self.part.rows)).then_some((sequence, rows))
    }

    /// The heads of the KV cache.
    pub fn kv_heads(&self) -> usize {
        self.kv_cache[0].raw.dims[1]
    }

    /// The same over all the part's sequences.
    pub fn heads(&self) -> usize {
        self.part.sequences.saturating_mul(self.kv_heads())
    }

    /// The sizes of a key and of a value.
    pub fn sizes(&self) -> [usize; 2] {
        [self.kv_cache[0].size, self.kv_cache[1].size]
    }
}

#[inline]
pub(super) fn check_rank(tensors: &[&Axes]) -> Result<()> {
    if tensors.iter().any(|axes| axes.padded[..MAX_RANK - 4].iter().any(|axis| axis.len != 1)) {
        return Err(Error::InvalidArgument("attention's tensors have at most 4 dimensions"));
    }
    Ok(())
}

fn check_sizes(
    options: &Options<'_>,
    batch: &Batch<'_>,
    [queries, output]: [&RawShape<4>; 2],
    [keys, values]: &[KvShape; 2],
) -> Result<()> {
    let ([items, query_heads, tokens, key_size], [pages, heads, length, _]) = (queries.dims, keys.raw.dims);
    Error::check_size("the keys' head size, as the queries'", key_size, keys.size)?;
    Error::check_size("the values' batch, as the keys'", pages, values.raw.dims[0])?;
    Error::check_size("the values' heads, as the keys'", heads, values.raw.dims[1])?;
    Error::check_size("the values' length, as the keys'", length, values.raw.dims[2])?;
    Error::check_size("the output's batch, as the queries'", items, output.dims[0])?;
    Error::check_size("the output's heads, as the queries'", query_heads, output.dims[1])?;
    Error::check_size("the output's length, as the queries'", tokens, output.dims[2])?;
    Error::check_size("the output's head size, as the values'", values.size, output.dims[3])?;
    Error::check_size(
        "ALiBi's slopes, one for each query head",
        query_heads,
        options.slopes.map_or(query_heads, <[f32]>::len),
    )?;
    Error::check_size("sinks, one for each query head", query_heads, options.sinks.map_or(query_heads, <[f32]>::len))?;
    if let Some((column, has_too_many)) = &options.log_sum_exp {
        if *has_too_many {
            return Err(Error::InvalidArgument("the log-sum-exp has at most 3 dimensions"));
        }
        (0..3).try_for_each(|axis| {
            Error::check_size("a dimension of the log-sum-exp, as the queries'", queries.dims[axis], column.dims[axis])
        })?;
    }
    let Some(mask) = options.mask.as_ref().map(|mask| mask.tensor.dims) else { return Ok(()) };
    // Where sequences have their own lengths, it may be as long as their room.
    let keys = if options.sequences.key_lengths.is_some() { batch.longest().max(mask[3]) } else { length };
    let dims = mask.into_iter().zip([items, query_heads, tokens, keys]);
    dims.filter(|&(found, _)| found != 1).try_for_each(|(found, expected)| {
        Error::check_size("a dimension of the mask, which is 1 or that of the scores", expected, found)
    })
}
