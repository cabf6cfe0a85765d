//! The algorithms of attention, and the plan that the cheapest makes.

mod decode;
mod prefill;
mod split_kv;

use super::call::Call;
use super::layout::Layout;
use super::problem::Problem;
use crate::dispatch::{Algorithm, Blocking, Dispatcher, ExplainedPlan, PlanSummary, Planner};
use crate::executor::{Scheduler, Tasks};
use crate::inventory::Attend;
use crate::numerics::attention::Pieces;
use crate::tuning::{CostModel, Cycles, count};
use crate::types::Result;

type Row = Algorithm<Problem, fn(&Planner<'_>, &Problem) -> Plan>;

const ROWS: [Row; 3] = [prefill::ROW, decode::ROW, split_kv::ROW];

/// All that a call does.
pub(super) struct Plan {
    algorithm: &'static str,
    /// Its sides are the queries of a KV head, the keys that they see, and the KV heads of the whole batch.
    tasks: Tasks<3>,
    layout: Layout,
    /// Where decoding cuts the keys. Prefill does not.
    pieces: Option<Pieces>,
    pub run: fn(&Call<'_>, &Plan, &mut Scheduler<'_>) -> Result<()>,
}

impl Plan {
    #[cold]
    pub fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let routine = dispatcher.routine(self.layout.steps.operation, self.layout.steps.data);
        PlanSummary::on_routine(self.algorithm, routine, Blocking::of(["queries", "keys", "heads"], &self.tasks))
    }
}

#[inline(always)]
pub(super) fn plan(planner: &Planner<'_>, problem: &Problem) -> Plan {
    (planner.choose(&ROWS, problem).0.plan)(planner, problem)
}

/// The same with its reasons.
pub(super) fn explain(planner: &Planner<'_>, problem: &Problem) -> ExplainedPlan {
    let ((_, cycles), plan) = (planner.choose(&ROWS, problem), plan(planner, problem));
    let dispatcher = planner.dispatcher;
    dispatcher.explained((plan.summary(dispatcher), Some(cycles)), planner.losses(&ROWS, problem, plan.algorithm), None)
}

/// What all algorithms have in common: reading the KV cache, two products and a softmax, and moving the queries.
#[inline]
fn work(model: &CostModel, problem: &Problem) -> Cycles {
    /// The operations on each score: scaling, masking, its maximum, its exponential, their sum, and rescaling by it.
    const SOFTMAX_STEPS: f64 = 64.0;
    /// The KV cache comes from beyond the L1 cache, and so takes longer than a copy.
    const READ_COPIES: f64 = 1.5;
    let [key_size, value_size] = problem.sizes();
    let (lines, keys) = (CostModel::lines(key_size + value_size, size_of::<f32>()), count(problem.seen.len()));
    let score = (lines + SOFTMAX_STEPS / count(Attend::LANES)) * model.multiply_add;
    let query = keys * score + lines * model.transpose;
    count(problem.heads) * (keys * lines * READ_COPIES * model.copy + count(problem.rows) * query)
}
