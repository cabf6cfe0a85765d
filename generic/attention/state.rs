//! What happens to the state of an online softmax between its blocks: it is cleared, merged and finished.
//!
//! Either routine's state is some *columns* of cache lines. Each has a line of greatest scores, a line of totals, and
//! lines of sums. In prefill a column's lanes are 16 queries. In decoding they are all one query's.

use core::f32::consts::{LN_2, LOG2_E};
use core::marker::PhantomData;

use super::NO_SCORE;
use crate::generic::math::{Math, exp2_nonpositive, ln};
use crate::generic::target::Body;
use crate::inventory::{Attend, Phase};
use crate::numerics::attention::LEAST_RISE;

const LANES: usize = Attend::LANES;

/// A job, and where its state's lines lie. Strides count elements.
pub(super) struct Columns<'a> {
    job: &'a Attend,
    count: usize,
    stride: usize,
    lines: usize,
    line_stride: usize,
    is_one_query: bool,
}

impl<'a> Columns<'a> {
    #[inline(always)]
    pub fn of_prefill(job: &'a Attend) -> Self {
        let (count, lines) = (job.queries.div_ceil(LANES), Attend::HEADER_ROWS + job.value_size);
        Self { job, count, stride: LANES, lines, line_stride: job.stride, is_one_query: false }
    }

    #[inline(always)]
    pub fn of_decoding(job: &'a Attend) -> Self {
        let stride = job.record();
        Self { job, count: job.queries, stride, lines: stride / LANES, line_stride: LANES, is_one_query: true }
    }
}

/// The phases that read no keys. All of a target's routines call this one copy.
pub(super) struct State<'a, V>(PhantomData<(&'a (), V)>);

impl<'a, V: Math> Body for State<'a, V> {
    type Job = Columns<'a>;

    #[inline(always)]
    unsafe fn run(columns: &Columns<'a>, _: *const u8, _: *const u8, state: *mut u8) {
        let (job, mut is_finite) = (columns.job, true);
        for column in 0..columns.count {
            // SAFETY: the state has this column, as have the totals of a job that merges.
            unsafe {
                let state = state.cast::<f32>().add(column * columns.stride);
                let totals = job.totals.wrapping_add(column * columns.stride);
                match job.phase {
                    Phase::MergeFirst => Self::merge::<true, false>(columns, state, totals),
                    Phase::Merge => Self::merge::<false, false>(columns, state, totals),
                    Phase::MergeLast => Self::merge::<false, true>(columns, state, totals),
                    Phase::Finish => is_finite &= Self::finish(columns, column, state),
                    _ => Self::clear(columns, state),
                }
            }
        }
        job.finite.set(is_finite);
    }
}

impl<V: Math> State<'_, V> {
    #[inline(always)]
    unsafe fn clear(columns: &Columns<'_>, state: *mut f32) {
        // SAFETY: these are the column's lines.
        unsafe {
            state.cast::<[f32; LANES]>().write([NO_SCORE; LANES]);
            for line in 1..columns.lines {
                state.add(line * columns.line_stride).cast::<[f32; LANES]>().write([0.0; LANES]);
            }
        }
    }

    /// A segment in which a query sees no key changes none of its bits, and neither does merging its only segment. So
    /// it does not matter which queries share a task.
    #[inline(always)]
    unsafe fn merge<const FIRST: bool, const LAST: bool>(columns: &Columns<'_>, state: *mut f32, totals: *mut f64) {
        // SAFETY: these are the column's lines, of which the totals' are read only after the first merge.
        unsafe {
            let mut references = if FIRST {
                state.cast::<[f32; LANES]>().read()
            } else {
                narrowed(totals.cast::<[f64; LANES]>().read())
            };
            let (mut old, mut new) = ([0.0; LANES], [1.0; LANES]);
            for part in 0..if FIRST { 0 } else { LANES / V::LANES } {
                let first = part * V::LANES;
                let (before, greatest) = (V::load(references.as_ptr().add(first)), V::load(state.add(first)));
                let after = V::select(V::splat(LEAST_RISE).less(greatest.sub(before)), greatest, before);
                exp2_nonpositive(before.sub(after)).store(old.as_mut_ptr().add(first));
                // The exponential holds a little above 0 too.
                exp2_nonpositive(greatest.sub(after)).store(new.as_mut_ptr().add(first));
                after.store(references.as_mut_ptr().add(first));
            }
            let (old, new) = (widened(old), widened(new));
            Self::keep::<LAST>(widened(references), NO_SCORE, state, totals);
            for line in 1..columns.lines {
                let (state, totals) = (state.add(line * columns.line_stride), totals.add(line * columns.line_stride));
                let mut sums = widened(state.cast::<[f32; LANES]>().read());
                for lane in 0..if FIRST { 0 } else { LANES } {
                    sums[lane] = *totals.add(lane) * old[lane] + sums[lane] * new[lane];
                }
                Self::keep::<LAST>(sums, 0.0, state, totals);
            }
        }
    }

    /// Writes a merged line to the totals, and clears the state's. After the last segment it goes to the state.
    #[inline(always)]
    unsafe fn keep<const LAST: bool>(line: [f64; LANES], cleared: f32, state: *mut f32, totals: *mut f64) {
        // SAFETY: the caller has a line of each.
        unsafe {
            if !LAST {
                totals.cast::<[f64; LANES]>().write(line);
            }
            state.cast::<[f32; LANES]>().write(if LAST { narrowed(line) } else { [cleared; LANES] });
        }
    }

    /// Says whether all results are finite.
    #[inline(always)]
    unsafe fn finish(columns: &Columns<'_>, column: usize, state: *mut f32) -> bool {
        let sinks = columns.job.sinks;
        // SAFETY: these are the column's lines, and sinks are padded as those are.
        unsafe {
            let mut spoilt = V::zero();
            for part in 0..LANES / V::LANES {
                let state = state.add(part * V::LANES);
                let (mut greatest, mut total) = (V::load(state), V::load(state.add(columns.line_stride)));
                let mut decay = V::splat(1.0);
                if !sinks.is_null() {
                    let sink = match columns.is_one_query {
                        true => V::splat(*sinks.add(column)),
                        false => V::load(sinks.add(column * LANES + part * V::LANES)),
                    };
                    let (sink, before) = (sink.mul(V::splat(LOG2_E)), greatest);
                    greatest = before.max(sink);
                    decay = exp2_nonpositive(before.sub(greatest));
                    total = total.mul_add(decay, exp2_nonpositive(sink.sub(greatest)));
                }
                if columns.job.wants_log_sum_exp {
                    greatest.mul_add(V::splat(LN_2), ln(total)).store(state);
                }
                // A total is 0 if all keys were hidden, and otherwise at least 1.
                let factor = decay.div(total.at_least(V::splat(1.0)));
                for line in Attend::HEADER_ROWS..columns.lines {
                    let sums = state.add(line * columns.line_stride);
                    // Adding 0 takes the sign off a zero, which may have come from a hidden value.
                    let results = V::load(sums).mul_add(factor, V::zero());
                    results.store(sums);
                    // Only infinities and NaNs leave any bit set when taken from themselves.
                    spoilt = spoilt.or(results.sub(results));
                }
            }
            spoilt.sum() == 0.0
        }
    }
}

#[inline(always)]
fn widened(line: [f32; LANES]) -> [f64; LANES] {
    let mut wide = [0.0; LANES];
    for lane in 0..LANES {
        wide[lane] = line[lane].into();
    }
    wide
}

#[inline(always)]
fn narrowed(line: [f64; LANES]) -> [f32; LANES] {
    let mut narrow = [0.0; LANES];
    for lane in 0..LANES {
        narrow[lane] = line[lane] as f32;
    }
    narrow
}
