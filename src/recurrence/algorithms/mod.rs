//! The algorithms of the delta rule and the scan, and the plan that the cheapest makes.
//!
//! Both take a token at a time, whatever their number. A chunked form would be made of products, but its bits would
//! depend on where the chunks start.

mod in_place;
mod staged;

use super::problem::Problem;
use crate::dispatch::{Algorithm, Blocking, Dispatcher, ExplainedPlan, PlanSummary, Planner};
use crate::executor::Tasks;
use crate::inventory::Operation;
use crate::tuning::{CostModel, Cycles, count};
use crate::types::DataType;
use crate::view::Regions;

type Row<'a> = Algorithm<Problem<'a>, fn(&Planner<'_>, &Problem<'_>) -> Plan>;

const fn rows<'a>() -> [Row<'a>; 2] {
    [in_place::row(), staged::row()]
}

/// The tokens of one call of a routine. Each call of the delta rule starts with one more pass, which this many repay.
const TOKENS: usize = 64;

/// All that a call does.
pub(super) struct Plan {
    algorithm: &'static str,
    /// Its sides are the columns of the state, the heads and the sequences.
    pub tasks: Tasks<3>,
    /// Of a block.
    pub tokens: usize,
    /// Where in scratch a task's state is staged, if it is.
    pub state: Option<usize>,
    /// Where a block of each of these is staged, if it is not contiguous `f32`.
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub output: usize,
}

impl Plan {
    /// For tasks of up to this many columns.
    fn new(algorithm: &'static str, planner: &Planner<'_>, problem: &Problem<'_>, width: usize, stages: bool) -> Self {
        let (threads, width) = (planner.threads_for(work(planner.model, problem)), width.min(problem.value_size));
        // A task prefetches only its own heads, since another's may be in use on another core. That matters for few
        // tokens. For many, small tasks balance the load better.
        let heads = if problem.batch.most_tokens() < TOKENS { problem.heads } else { 1 };
        let mut tasks = problem.batch.tasks([problem.value_size, problem.heads, 0], [width, heads, 0], threads);
        tasks.split_for_threads(1, |_| true);
        if tasks.wants_more() {
            tasks.block[0] = width.min(tile_width(planner.model));
        }
        let (mut regions, tokens) = (Regions::default(), TOKENS.min(problem.batch.most_tokens()));
        let mut floats = |rows: usize, cols: usize| regions.add(rows * cols * size_of::<f32>());
        let state = stages.then(|| floats(problem.key_size, width));
        let [queries, keys, values, output] =
            [problem.key_size, problem.key_size, width, width].map(|cols| floats(tokens, cols));
        Self {
            algorithm,
            tasks: Tasks { scratch: regions.bytes, ..tasks },
            tokens,
            state,
            queries,
            keys,
            values,
            output,
        }
    }

    #[cold]
    pub fn summary(&self, dispatcher: &Dispatcher, problem: &Problem<'_>) -> PlanSummary {
        let blocking = Blocking::of(["values", "heads", "sequences"], &self.tasks);
        let blocking = blocking.with("tokens", problem.batch.most_tokens(), self.tokens);
        PlanSummary::on_routine(self.algorithm, dispatcher.routine(problem.operation, DataType::F32), blocking)
    }
}

pub(super) fn plan(planner: &Planner<'_>, problem: &Problem<'_>) -> Plan {
    (planner.choose(&const { rows() }, problem).0.plan)(planner, problem)
}

/// The same with its reasons.
pub(super) fn explain(planner: &Planner<'_>, problem: &Problem<'_>) -> ExplainedPlan {
    let (rows, dispatcher) = (&rows(), planner.dispatcher);
    let ((_, cycles), plan) = (planner.choose(rows, problem), plan(planner, problem));
    let losses = planner.losses(rows, problem, plan.algorithm);
    dispatcher.explained((plan.summary(dispatcher, problem), Some(cycles)), losses, None)
}

/// The columns of the routines' widest tiles.
fn tile_width(model: &CostModel) -> usize {
    4 * model.lanes
}

/// The cache lines of one sequence's state.
fn state_lines(model: &CostModel, problem: &Problem<'_>) -> f64 {
    count(problem.heads) * count(problem.key_size) * model.vectors_of(problem.value_size)
}

/// What both algorithms have in common: the arithmetic, and bringing each state into the cache and back.
fn work(model: &CostModel, problem: &Problem<'_>) -> Cycles {
    let multiplies = if problem.operation == Operation::DeltaRule { 4.0 } else { 3.0 };
    let arithmetic = count(problem.batch.tokens()) * multiplies * model.multiply_add;
    state_lines(model, problem) * (arithmetic + count(problem.batch.count) * model.copy)
}
