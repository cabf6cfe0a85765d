//! One block of any type on one thread, whose kernel calls are worked out beforehand. Its activations may be staged
//! first, and its epilogue follows on the whole output.

use super::{ProductPlan, Row, Scheduled};
use crate::dispatch::{Applies, Planner, needs};
use crate::driver::Geometry;
use crate::product::problem::Blend;
use crate::tuning::{CostModel, Cycles, count};

pub(super) const NAME: &str = "direct";

pub(super) const fn row<'a>() -> Row<'a> {
    Row { name: NAME, applies, cost, plan: |_, scheduled, _| ProductPlan::Direct(scheduled.prepared) }
}

#[inline]
fn applies(planner: &Planner<'_>, scheduled @ Scheduled { problem, prepared }: &Scheduled<'_>) -> Applies {
    prepared.is_direct?;
    let Geometry { m, n, output_type, .. } = problem.shape.geometry;
    needs(matches!(problem.blend, Blend::Nothing | Blend::Scale), "takes no beta")?;
    let is_hot = (m * n).saturating_mul(output_type.size()) <= planner.budgets.hot_block;
    needs(is_hot || problem.is_plain(&prepared.schedule), "the sums would leave the cache before their epilogue")?;
    needs(planner.threads_for(scheduled.work()) == 1, "the work repays more threads")
}

#[inline]
fn cost(planner: &Planner<'_>, scheduled @ Scheduled { problem, prepared }: &Scheduled<'_>) -> Cycles {
    let (model, mut cost) = (planner.model, scheduled.work() + 2.0 * planner.model.call);
    // The steps that the loop nest would leave to the kernel are passes here.
    if problem.fusable_steps > 0 && prepared.schedule.takes_bias() {
        let Geometry { m, n, .. } = problem.shape.geometry;
        let pass = model.call + count(n) * CostModel::lines(m, size_of::<f32>()) * model.copy;
        cost += count(problem.items) * count(problem.fusable_steps) * pass;
    }
    cost
}
