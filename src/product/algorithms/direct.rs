//! The kernel's calls on the operands where they lie, worked out beforehand. It serves one block of any type.

use super::{ProductPlan, Row, Scheduled};
use crate::dispatch::{Applies, Planner, needs};
use crate::product::problem::Blend;

pub(super) const NAME: &str = "direct";

pub(super) const fn row<'a>() -> Row<'a> {
    Row {
        name: NAME,
        applies,
        cost: |planner, scheduled| scheduled.work() + 2.0 * planner.model.call,
        plan: |_, scheduled| ProductPlan::Direct(scheduled.prepared),
    }
}

#[inline]
fn applies(planner: &Planner<'_>, scheduled @ Scheduled { problem, prepared }: &Scheduled<'_>) -> Applies {
    prepared.is_direct?;
    let is_plain = problem.blend == Blend::Nothing && problem.steps == 0 && !problem.rescales(&prepared.schedule);
    needs(is_plain, "takes no epilogue")?;
    needs(planner.threads_for(scheduled.work()) == 1, "the work repays more threads")
}
