//! Updates each state where it lies, which is one trip through memory.

use super::{Plan, Row, state_lines, tile_width, work};
use crate::dispatch::{Planner, needs};
use crate::recurrence::problem::Problem;
use crate::tuning::{Cycles, count};

const NAME: &str = "state-in-place";
/// The most columns of a task, which bounds its scratch.
const WIDTH: usize = 1024;

pub(super) const fn row<'a>() -> Row<'a> {
    Row {
        name: NAME,
        applies: |_, problem| needs(problem.has_state_rows, "the rows of the state are not contiguous"),
        cost,
        plan: |planner, problem| Plan::new(NAME, planner, problem, WIDTH, false),
    }
}

/// A tile whose rows lie apart has only some of the L1 cache's sets. So it takes as much room as whole rows would, and
/// if that is too much, each token fetches it again.
fn cost(planner: &Planner<'_>, problem: &Problem<'_>) -> Cycles {
    /// Those fetches mostly hide behind the arithmetic. On Zen 5, staging pays from about 64 tokens.
    const EXPOSED: f64 = 1.0 / 32.0;
    let (model, stride) = (planner.model, problem.state_stride.unsigned_abs());
    let has_gaps = stride > tile_width(model) * size_of::<f32>();
    let is_evicted = has_gaps && stride.saturating_mul(problem.key_size) > planner.budgets.sum_slab;
    let fetches = if is_evicted { count(problem.batch.tokens()) } else { 0.0 };
    work(model, problem) + state_lines(model, problem) * fetches * model.copy * EXPOSED
}
