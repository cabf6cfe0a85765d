//! A delta rule or a scan with its memory, and the walk through a task of its plan.

use core::ops::Range;
use core::ptr;

use super::algorithms::Plan;
use super::batch::{Sequence, check_dims, check_types, dims_of};
use super::problem::Problem;
use super::staging::Staging;
use crate::engine::Engine;
use crate::executor::{Scheduler, pieces};
use crate::generic::math::inverse_sqrt;
use crate::inventory::{Operation, PerToken, Recur};
use crate::types::{DataType, Error, Result};
use crate::view::{Raw, RawMatrix};

/// Which recurrence it is, with what only that one has.
#[derive(Clone, Copy)]
pub(super) enum Rule<'a> {
    Delta { scale: Option<f32> },
    Scan { rates: &'a [f32], skips: Option<&'a [f32]> },
}

impl Rule<'_> {
    pub fn operation(self) -> Operation {
        match self {
            Self::Delta { .. } => Operation::DeltaRule,
            Self::Scan { .. } => Operation::SelectiveScan,
        }
    }

    /// The rate and the factor of a head's [jobs](Recur).
    fn scalars(self, head: usize, key_size: usize) -> [f32; 2] {
        match self {
            Self::Delta { scale } => [1.0, scale.unwrap_or_else(|| inverse_sqrt(key_size as f64) as f32)],
            Self::Scan { rates, skips } => [rates[head], skips.map_or(0.0, |skips| skips[head])],
        }
    }
}

/// Tensors are `[batch, tokens, heads, size]`, and have the names of a [job](Recur)'s.
pub(super) struct Call<'a> {
    pub rule: Rule<'a>,
    pub queries: Raw<'a, 4>,
    pub keys: Raw<'a, 4>,
    pub values: Raw<'a, 4>,
    pub gates: Raw<'a, 3>,
    pub strengths: Raw<'a, 3>,
    /// Each task writes only its own heads and columns of this and of the output.
    pub state: Raw<'a, 4>,
    pub output: Raw<'a, 4>,
}

impl Call<'_> {
    /// Checks all else against the values and the state.
    pub fn check(&self) -> Result<()> {
        let ([items, tokens, heads, _], key_heads) = (self.values.dims, self.keys.dims[2]);
        let (keys, gates) = ([items, tokens, key_heads, self.state.dims[2]], [items, tokens, heads]);
        check_types(&[self.output.data], self.state.data)?;
        check_dims(dims_of!("the keys": "batch", "tokens", "heads", "size"), keys, self.keys.dims)?;
        check_dims(dims_of!("the queries": "batch", "tokens", "heads", "size"), keys, self.queries.dims)?;
        check_dims(dims_of!("the output": "batch", "tokens", "heads", "size"), self.values.dims, self.output.dims)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(Error::InvalidArgument("the values' heads are a multiple of the keys'"));
        }
        match self.rule {
            Rule::Delta { .. } => {
                check_dims(dims_of!("the log decays": "batch", "tokens", "heads"), gates, self.gates.dims)?;
                check_dims(dims_of!("the betas": "batch", "tokens", "heads"), gates, self.strengths.dims)
            }
            Rule::Scan { rates, skips } => {
                check_dims(dims_of!("dt": "batch", "tokens", "heads"), gates, self.gates.dims)?;
                Error::check_size("values of a, one for each head", heads, rates.len())?;
                Error::check_size("values of d, one for each head", heads, skips.map_or(heads, <[f32]>::len))
            }
        }
    }

    /// It must have been checked.
    pub fn run(
        &self,
        engine: &Engine,
        problem: &Problem<'_>,
        plan: &Plan,
        scheduler: &mut Scheduler<'_>,
    ) -> Result<()> {
        scheduler.run(&plan.tasks, |[cols, heads, sequences], room, (): &mut ()| {
            for own in sequences.map(|index| problem.batch.sequence(index)).filter(|own| !own.tokens.is_empty()) {
                for head in heads.clone() {
                    Task { call: self, problem, plan, staging: Staging { engine, room }, head, cols: cols.clone() }
                        .run(&own, head + 1 < heads.end);
                }
            }
        })
    }
}

/// Some columns of one head.
struct Task<'a> {
    call: &'a Call<'a>,
    problem: &'a Problem<'a>,
    plan: &'a Plan,
    staging: Staging<'a>,
    head: usize,
    cols: Range<usize>,
}

impl<'a> Task<'a> {
    /// It prefetches the next head's state, if this thread `has_next` to do.
    fn run(&self, own: &Sequence, has_next: bool) {
        let states = self.call.state.slice(0, own.slot..own.slot + 1);
        let home = states.slice(1, self.head..self.head + 1).slice(3, self.cols.clone()).axes([2, 3]);
        let state = self.plan.state.map_or(home, |offset| self.staging.matrix(home.dims, offset));
        self.staging.deliver(home, state);
        for tokens in pieces(own.tokens.clone(), self.plan.tokens) {
            let is_followed = has_next && self.plan.state.is_none() && tokens.end == own.tokens.end;
            self.advance(state, if is_followed { states.strides[1] } else { 0 }, own.item, tokens);
        }
        self.staging.deliver(state, home);
    }

    /// Takes a state with contiguous rows through a block of tokens.
    fn advance(&self, state: RawMatrix<'_>, next_state: isize, item: usize, tokens: Range<usize>) {
        let Self { call, problem, plan, staging, head, .. } = *self;
        let key_heads = call.keys.dims[2];
        let key_head = if problem.tiles_heads { head % key_heads } else { head / (problem.heads / key_heads) };
        let rows = |all: Raw<'a, 4>, head: usize| {
            all.slice(0, item..item + 1).slice(1, tokens.clone()).slice(2, head..head + 1).axes([1, 3])
        };
        let column = |all: Raw<'a, 3>| {
            all.slice(0, item..item + 1).slice(1, tokens.clone()).slice(2, head..head + 1).axes([1, 2])
        };
        let per_token = |rows: RawMatrix<'_>| PerToken { first: rows.origin().cast(), stride: rows.strides[0] };

        let (queries, keys) = (
            staging.fetch(rows(call.queries, key_head), plan.queries),
            staging.fetch(rows(call.keys, key_head), plan.keys),
        );
        let values = staging.fetch(rows(call.values, head).slice(1, self.cols.clone()), plan.values);
        let output = rows(call.output, head).slice(1, self.cols.clone());
        let ([rate, factor], results) = (call.rule.scalars(head, state.rows()), staging.workplace(output, plan.output));
        let job = Recur {
            tokens: tokens.len(),
            key_size: state.rows(),
            value_size: state.cols(),
            state: state.origin_mut().cast(),
            state_stride: state.strides[0],
            next_state,
            queries: per_token(queries),
            keys: per_token(keys),
            gates: per_token(column(call.gates)),
            strengths: per_token(column(call.strengths)),
            value_stride: values.strides[0],
            output_stride: results.strides[0],
            rate,
            factor,
        };
        let routine = staging.engine.routine(problem.operation, DataType::F32);
        // SAFETY: all rows are contiguous `f32`s, and the call's sizes were checked against the state's.
        unsafe { routine(&job, values.origin(), ptr::null(), results.origin_mut()) };
        staging.deliver(results, output);
    }
}
