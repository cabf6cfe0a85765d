//! Copies a tile of the state to scratch, where it has no gaps, and back after the last token. It takes any strides.

use super::{Plan, Row, state_lines, tile_width, work};
use crate::dispatch::Planner;
use crate::recurrence::problem::Problem;
use crate::tuning::{Cycles, count};

const NAME: &str = "staged-state";

pub(super) const fn row<'a>() -> Row<'a> {
    Row {
        name: NAME,
        applies: |_, _| Ok(()),
        cost,
        plan: |planner, problem| Plan::new(NAME, planner, problem, tile_width(planner.model), true),
    }
}

fn cost(planner: &Planner<'_>, problem: &Problem<'_>) -> Cycles {
    let model = planner.model;
    let copy = if problem.has_state_rows { model.copy } else { model.transpose };
    work(model, problem) + state_lines(model, problem) * count(problem.batch.count) * 2.0 * copy
}
