//! One call, checked.

use core::cell::Cell;
use core::ops::Range;
use core::ptr;

use super::rows::{Heads, Queries};
use super::{Attention, Options};
use crate::generic::math::inverse_sqrt;
use crate::inventory::{Attend, Operation, Phase};
use crate::{Engine, Error, Executor, Result};

/// The multiply-adds that take a few microseconds.
const WORK_PER_THREAD: usize = 1 << 17;

pub(super) struct Problem<'a> {
    pub engine: &'a Engine,
    pub queries: Heads,
    pub keys: Heads,
    pub values: Heads,
    pub output: Heads,
    pub mask: Option<Heads>,
    /// The heads of the KV cache, over the whole batch.
    pub heads: usize,
    /// The queries of each, over all its query heads.
    pub rows: usize,
    /// The size of a GQA group: the query heads for each KV head.
    pub group: usize,
    scale: f32,
    cap: f32,
    /// The first token sees the keys from the first of these up to the second. Wide, so that nothing overflows.
    pub reach: [i128; 2],
}

impl<'a> Problem<'a> {
    /// Nothing, if the output is empty.
    pub fn new(engine: &'a Engine, options: Options<'_>, tensors: [Heads; 4]) -> Result<Option<Self>> {
        let [queries, keys, values, output] = tensors;
        let mask = options.mask.map(|mask| mask.heads);
        check_sizes(&tensors, mask.as_ref())?;
        let ([batch, query_heads, tokens, key_size], [_, heads, length, value_size]) = (queries.dims, values.dims);
        let refusals = [
            (tensors.iter().any(|tensor| !tensor.data.widens_to_f32()), "attention takes f32, f16 and bf16"),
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
        if output.dims.contains(&0) {
            return Ok(None);
        }

        let position = options.offset.map_or(length as i128 - tokens as i128, |offset| offset as i128);
        let window = options.window.map_or(i128::MAX / 2, |window| window as i128);
        let group = query_heads / heads;
        Ok(Some(Self {
            engine,
            queries,
            keys,
            values,
            output,
            mask,
            heads: batch * heads,
            rows: group * tokens,
            group,
            scale: options.scale.unwrap_or_else(|| inverse_sqrt(key_size as f64) as f32),
            cap: options.cap.unwrap_or(0.0),
            reach: [position + 1 - window, position + if options.causal { 1 } else { window }],
        }))
    }

    /// Whether vectors run along the head.
    pub fn is_decoding(&self) -> bool {
        Operation::attention(self.rows, self.keys.dims[2], self.sizes()) == Operation::Decode
    }

    /// The sizes of a key and of a value.
    pub fn sizes(&self) -> [usize; 2] {
        [self.keys.dims[3], self.values.dims[3]]
    }

    /// How many of the executor's threads would each get enough work to repay waking them.
    pub fn useful_threads(&self, executor: Option<&dyn Executor>) -> usize {
        /// With fewer queries than this, reading the KV cache takes longer than the arithmetic.
        const READ_BOUND_ROWS: usize = 4;
        let keys = self.seen_by(&(0..self.queries.dims[2])).len();
        let factors = [self.heads, self.rows.max(READ_BOUND_ROWS), keys, self.sizes().iter().sum()];
        let shares = factors.into_iter().fold(1, usize::saturating_mul) / WORK_PER_THREAD;
        executor.filter(|_| shares > 1).map_or(1, |executor| executor.threads().clamp(1, shares))
    }

    /// Some rows of one of [`Problem::heads`].
    pub fn select(&self, head: usize, rows: Range<usize>) -> Queries {
        let (heads, group) = (self.keys.dims[1], self.group);
        Queries {
            item: head / heads,
            head: head % heads,
            group,
            tokens: rows.start / group..rows.end.div_ceil(group),
            rows,
        }
    }

    /// The keys that causality and the window leave to any of these tokens.
    pub fn seen_by(&self, tokens: &Range<usize>) -> Range<usize> {
        let key = |side: usize, token: usize| (self.reach[side] + token as i128).clamp(0, self.keys.dims[2] as i128);
        key(0, tokens.start) as usize..key(1, tokens.end - 1) as usize
    }

    /// The job that starts these queries, whose positions it writes.
    ///
    /// # Safety
    /// `positions` must have room for them, with their padding.
    pub unsafe fn job(
        &self,
        queries: &Queries,
        sizes: [usize; 2],
        query_data: *mut f32,
        positions: *mut f32,
    ) -> Attend {
        // SAFETY: the caller vouches for the room.
        unsafe { queries.write_positions(positions) };
        Attend {
            phase: Phase::Start,
            queries: queries.rows.len(),
            keys: 0,
            pieces: 1,
            key_size: sizes[0],
            value_size: sizes[1],
            key_stride: 0,
            value_stride: 0,
            prefetch: Default::default(),
            query_data,
            positions,
            reach: [0.0; 2],
            scale: self.scale,
            cap: self.cap,
            bias: ptr::null(),
            shared_bias: false,
            skips_zeros: false,
            finite: Cell::new(true),
        }
    }
}

fn check_sizes([queries, keys, values, output]: &[Heads; 4], mask: Option<&Heads>) -> Result<()> {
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
    let dims = mask.into_iter().flat_map(|mask| mask.dims).zip([batch, query_heads, tokens, length]);
    dims.filter(|&(found, _)| found != 1).try_for_each(|(found, expected)| {
        Error::check_size("a dimension of the mask, which is 1 or that of the scores", expected, found)
    })
}
