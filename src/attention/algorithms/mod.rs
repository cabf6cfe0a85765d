//! The algorithms of attention, and the plan that the cheapest makes.
//!
//! Each is one of two routines, [`prefill`] or [`decode`], with one of two ways to share out the work: [`whole_heads`]
//! or [`split_kv`].

mod decode;
mod prefill;
mod split_kv;
mod whole_heads;

use super::call::Call;
use super::layout::{Layout, Steps};
use super::problem::Problem;
use crate::dispatch::{Algorithm, Applies, Blocking, Dispatcher, ExplainedPlan, PlanSummary, Planner};
use crate::executor::{Scheduler, Tasks};
use crate::inventory::Attend;
use crate::tuning::{CostModel, Cycles, count};
use crate::types::Result;

type Row<'a> = Algorithm<Problem<'a>, fn(&Planner<'_>, &Problem<'_>) -> Plan>;

const fn rows<'a>() -> [Row<'a>; 4] {
    [
        whole_heads::row::<prefill::Prefill>(),
        whole_heads::row::<decode::Decode>(),
        split_kv::row::<prefill::Prefill>(),
        split_kv::row::<decode::Decode>(),
    ]
}

/// What an algorithm needs to know of its routine.
trait Routine {
    /// Of its algorithms: on whole heads, and split-KV.
    const NAMES: [&'static str; 2];

    fn applies(problem: &Problem<'_>) -> Applies;

    /// Whether it would wait on memory for taking a KV head at a time.
    fn reads_slowly_by_head(_: &Problem<'_>) -> bool {
        false
    }

    /// The rows that it computes, for this many.
    fn lanes(rows: usize) -> usize;

    /// For tasks that cut each head's rows into at least this many blocks, if the routine gains by that.
    fn steps(planner: &Planner<'_>, problem: &Problem<'_>, blocks: usize) -> Steps;
}

/// All that a call does.
pub(super) struct Plan {
    algorithm: &'static str,
    /// Its sides are the queries of a KV head, the keys that they see, and the KV heads of all sequences. Where those
    /// have their own lengths, it has the longest.
    tasks: Tasks<3>,
    layout: Layout,
    pub run: fn(&Call<'_>, &Plan, &mut Scheduler<'_>) -> Result<()>,
}

impl Plan {
    #[cold]
    pub fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let (operation, data) = self.layout.steps.routine(0);
        let blocking = Blocking::of(["queries", "keys", "heads"], &self.tasks);
        PlanSummary::on_routine(self.algorithm, dispatcher.routine(operation, data), blocking)
    }
}

#[inline(always)]
pub(super) fn plan(planner: &Planner<'_>, problem: &Problem<'_>) -> Plan {
    (planner.choose(&const { rows() }, problem).0.plan)(planner, problem)
}

/// The same with its reasons.
pub(super) fn explain(planner: &Planner<'_>, problem: &Problem<'_>) -> ExplainedPlan {
    let (rows, dispatcher) = (&rows(), planner.dispatcher);
    let ((_, cycles), plan) = (planner.choose(rows, problem), plan(planner, problem));
    dispatcher.explained((plan.summary(dispatcher), Some(cycles)), planner.losses(rows, problem, plan.algorithm), None)
}

/// What all algorithms have in common: reading the KV cache, two products and a softmax, and moving the queries.
#[inline]
fn work<R: Routine>(model: &CostModel, problem: &Problem<'_>) -> Cycles {
    /// The operations on each score: scaling, masking, its maximum, its exponential, their sum, and rescaling by it.
    const SOFTMAX_STEPS: f64 = 64.0;
    /// The KV cache comes from beyond the L1 cache, and so takes longer than a copy.
    const READ_COPIES: f64 = 1.5;
    let ([key_size, value_size], part) = (problem.sizes(), &problem.part);
    let lines = CostModel::lines(key_size + value_size, size_of::<f32>());
    let score = (lines + SOFTMAX_STEPS / count(Attend::LANES)) * model.multiply_add;
    let queries = (part.all_scores * score + part.all_rows * lines * model.transpose) * count(R::lanes(part.rows))
        / count(part.rows);
    count(problem.kv_heads()) * (part.all_keys * lines * READ_COPIES * model.copy + queries)
}
