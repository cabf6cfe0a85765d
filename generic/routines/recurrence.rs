//! The gated delta rule and Mamba-2's selective scan, which is the same recurrence without the correction.
//!
//! Vectors run along the values, so the columns of the state never meet, and no sum crosses lanes. A tile of columns
//! goes through all the tokens while it is in the L1 cache, in one pass for each. That pass decays and updates the
//! state, multiplies it by the query, and multiplies it by the *next* key, which that token's correction needs.

use core::marker::PhantomData;

use super::walk::Span;
use crate::generic::math::{Bundle, Math, exp};
use crate::generic::target::Body;
use crate::generic::vector::Vector;
use crate::inventory::{PerToken, Recur};
use crate::types::CACHE_LINE;

/// How many tokens ahead their rows are prefetched. Those often lie pages apart, where hardware does not follow.
const AHEAD: usize = 4;

/// Tiles of `N` vectors. The delta rule keeps three registers for each, and the scan two.
pub(crate) struct Recurrence<V, const N: usize, const IS_DELTA_RULE: bool>(PhantomData<V>);

impl<V: Math, const N: usize, const IS_DELTA_RULE: bool> Body for Recurrence<V, N, IS_DELTA_RULE> {
    type Job = Recur;

    #[inline(always)]
    unsafe fn run(job: &Recur, values: *const u8, _: *const u8, output: *mut u8) {
        let values = PerToken { first: values.cast(), stride: job.value_stride };
        let output = PerToken { first: output.cast(), stride: job.output_stride };
        let tile = |span| Tile::<IS_DELTA_RULE> { job, values, output, span };
        let mut col = 0;
        // SAFETY: each span lies within the job's columns.
        unsafe {
            while col + N * V::LANES <= job.value_size {
                tile(Span::whole(col)).run::<V, Bundle<V, N>>();
                col += N * V::LANES;
            }
            while col < job.value_size {
                tile(Span::partial(col, V::LANES.min(job.value_size - col))).run::<V, V>();
                col += V::LANES;
            }
        }
    }
}

/// Some columns of a job. Its methods need the CPU to have their vectors' instructions, and the job to have the span.
#[derive(Clone, Copy)]
struct Tile<'a, const IS_DELTA_RULE: bool> {
    job: &'a Recur,
    values: PerToken,
    output: PerToken,
    span: Span,
}

impl<const IS_DELTA_RULE: bool> Tile<'_, IS_DELTA_RULE> {
    /// `W` has the span's columns, and `V` is one register.
    #[inline(always)]
    unsafe fn run<V: Math, W: Math>(self) {
        let Self { job, values, output, span } = self;
        // SAFETY: the job has these tokens.
        unsafe {
            let mut recalled = if IS_DELTA_RULE { self.recall::<W>(job.keys.at(0)) } else { W::zero() };
            for token in 0..job.tokens {
                self.prefetch::<W>(token + AHEAD);
                let decay = W::splat(exp(V::splat(job.rate * job.gates.at(token).read())).first_lane());
                let value: W = span.load(values.at(token));
                let error = if IS_DELTA_RULE { value.sub(decay.mul(recalled)) } else { value };
                let delta = error.mul(W::splat(job.strengths.at(token).read()));
                let answer;
                [answer, recalled] = match token + 1 == job.tokens {
                    true => self.update::<W, true>(token, decay, delta),
                    false => self.update::<W, false>(token, decay, delta),
                };
                let factor = W::splat(job.factor);
                let result = if IS_DELTA_RULE { factor.mul(answer) } else { factor.mul_add(value, answer) };
                span.store(result, output.at(token).cast_mut());
            }
        }
    }

    /// `keyᵀ S`.
    #[inline(always)]
    unsafe fn recall<W: Math>(self, key: *const f32) -> W {
        // SAFETY: a key has an element for each row.
        unsafe {
            let (mut sum, mut row) = (W::zero(), self.job.state);
            for index in 0..W::count(self.job.key_size) {
                sum = W::splat(key.add(index).read()).mul_add(self.span.load(row), sum);
                row = row.wrapping_byte_offset(self.job.state_stride);
            }
            sum
        }
    }

    /// Updates the state. Gives its products with this token's query and, if that is needed, with the next one's key.
    /// The last token prefetches the next tile instead: in decoding, states come from memory.
    #[inline(always)]
    unsafe fn update<W: Math, const IS_LAST: bool>(self, token: usize, decay: W, delta: W) -> [W; 2] {
        let (Self { job, span, .. }, Recur { key_size, state_stride, .. }) = (self, *self.job);
        let (query, key, next_key) = (job.queries.at(token), job.keys.at(token), job.keys.at(token + 1));
        let next_tile = match span.col + span.lanes::<W>() < job.value_size {
            true => size_of::<W>() as isize,
            false => job.next_state.wrapping_sub((span.col * size_of::<f32>()) as isize),
        };
        // SAFETY: queries and keys have an element for each row, and the next key is read only if there is one.
        unsafe {
            let (mut answer, mut recalled, mut row) = (W::zero(), W::zero(), job.state);
            for index in 0..W::count(key_size) {
                let state = W::splat(key.add(index).read()).mul_add(delta, decay.mul(span.load(row)));
                answer = W::splat(query.add(index).read()).mul_add(state, answer);
                if IS_LAST {
                    span.prefetch::<W>(row.wrapping_byte_offset(next_tile));
                } else if IS_DELTA_RULE {
                    recalled = W::splat(next_key.add(index).read()).mul_add(state, recalled);
                }
                span.store(state, row);
                row = row.wrapping_byte_offset(state_stride);
            }
            [answer, recalled]
        }
    }

    /// A long job prefetches past its last token too, since the next call usually goes on from there.
    #[inline(always)]
    fn prefetch<W: Vector<Scalar = f32>>(self, token: usize) {
        let Self { job, values, output, span } = self;
        if job.tokens > AHEAD {
            W::prefetch(job.gates.at(token).cast());
            W::prefetch(job.strengths.at(token).cast());
            for index in (0..job.key_size).step_by(CACHE_LINE / size_of::<f32>()) {
                W::prefetch(job.queries.at(token).wrapping_add(index).cast());
                W::prefetch(job.keys.at(token).wrapping_add(index).cast());
            }
            span.prefetch::<W>(values.at(token));
            span.prefetch::<W>(output.at(token));
        }
    }
}
