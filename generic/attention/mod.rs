//! Flash attention: keys are taken a block at a time, so the matrix of scores never exists. The softmax is an online
//! softmax, which keeps each query's greatest score so far and rescales its sums whenever that rises.
//!
//! A hidden key has a score of minus infinity and a weight of exactly 0, so it changes no bit whether it is skipped or
//! not. All sums follow [one order](crate::numerics::attention). So prefill, decoding and each instruction set are free
//! to choose their own tiles, and give the same bits.
//!
//! Scores are kept times log₂ e, since powers of two are the cheapest.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

#[macro_use]
mod declare;

pub(crate) mod decode;
pub(crate) mod kv_cache;
pub(crate) mod portable;
mod prefetch;
pub(crate) mod prefill;
mod state;

use core::f32::consts::LOG2_E;

use super::math::{Math, tanh};
use crate::inventory::Attend;

/// The greatest score of no keys. It is finite, so that hidden scores less it are not NaN.
const NO_SCORE: f32 = f32::MIN;

/// `cap * tanh(score / cap)`.
#[inline(always)]
fn capped<V: Math>(job: &Attend, score: V) -> V {
    let cap = (job.cap * LOG2_E).min(f32::MAX);
    tanh(score.mul(score.constant(1.0 / cap))).mul(score.constant(cap))
}

/// Takes off ALiBi's penalty, for a query that stands at key `own`.
#[inline(always)]
fn sloped<V: Math>(score: V, slope: V, key: V, own: V) -> V {
    key.sub(own).abs().mul_add(slope.mul(slope.constant(-LOG2_E)), score)
}

/// Adds a bias, whose minus infinity hides even a score that is NaN.
#[inline(always)]
fn biased<V: Math>(score: V, bias: V) -> V {
    // Masks often hold the least float, which must not overflow.
    let sum = bias.at_least(bias.constant(f32::MIN / 2.0)).mul_add(bias.constant(LOG2_E), score);
    V::select(bias.equal(bias.constant(f32::NEG_INFINITY)), bias, sum)
}

/// Hides the scores whose key is not from `first` up to `end`.
#[inline(always)]
fn within<V: Math>(score: V, key: V, first: V, end: V) -> V {
    let hidden = score.constant(f32::NEG_INFINITY);
    V::select(key.less(first), hidden, V::select(key.less(end), score, hidden))
}
