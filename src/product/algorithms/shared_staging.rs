//! The blocked GEMM after a step in which all threads stage the activations together, so that none does it again.

use super::{ProductPlan, Row, Scheduled, Storage, blocked};
use crate::dispatch::{Applies, Planner, needs};
use crate::driver::{Geometry, GroupPlan, Member};
use crate::tuning::{Cycles, count};
use crate::view::{RawShape, staged_stride};

pub(super) const NAME: &str = "shared-staging";

pub(super) const fn row<'a>() -> Row<'a> {
    Row { name: NAME, applies, cost, plan }
}

#[inline]
fn applies(planner: &Planner<'_>, scheduled @ Scheduled { problem, prepared }: &Scheduled<'_>) -> Applies {
    let schedule = &prepared.schedule;
    needs(planner.threads_for(scheduled.work()) > 1, "the product runs on one thread")?;
    needs(!schedule.reads_in_place && !schedule.lacks_only_padding(), "the activations are read in place")?;
    needs(problem.items == 1 && schedule.geometry.packed && schedule.geometry.k > 0, "takes only packed weights")?;
    needs(slab(scheduled).is_some(), "too few of these rows fit in scratch")
}

fn slab(scheduled: &Scheduled<'_>) -> Option<usize> {
    let (Geometry { k, n, .. }, kernel) = (scheduled.problem.shape.geometry, scheduled.prepared.schedule.choice.kernel);
    GroupPlan::most_tokens(n, staged_stride(kernel.activations.bytes(k)))
}

fn cost(planner: &Planner<'_>, scheduled: &Scheduled<'_>) -> Cycles {
    let (model, slabs) = (planner.model, scheduled.problem.shape.geometry.n.div_ceil(slab(scheduled).unwrap_or(1)));
    let (schedule, threads) = (&scheduled.prepared.schedule, planner.threads_for(scheduled.work()));
    // All threads read a single tile of tokens, which spares a short call the blocking that would tell.
    let is_one_tile = schedule.geometry.n <= schedule.choice.kernel.tile.tokens;
    let sharers = if is_one_tile { threads } else { blocked::sharers(planner, scheduled) };
    // Each thread waits for all others after each step, and fetches the staged tokens of its own blocks only.
    let waits = count(threads) * count(2 * slabs) * model.thread;
    let fetching = count(sharers) * schedule.staging(model) / 2.0;
    scheduled.work() + blocked::START * model.call + waits + fetching
}

fn plan<'a>(
    planner: &Planner<'_>,
    Scheduled { problem, prepared }: Scheduled<'a>,
    storage: &'a mut Storage<'a>,
) -> ProductPlan<'a> {
    let (schedule, Geometry { k, n, activation_type: data, activations, .. }) =
        (prepared.schedule, problem.shape.geometry);
    let mut members = [Member::new(schedule, problem.needs(&schedule).0)];
    let group = GroupPlan::new(
        planner,
        RawShape { data, dims: [n, k], strides: [activations.row, activations.col] },
        &mut members,
    );
    let (member, group) = storage.group.insert((members[0], group));
    ProductPlan::SharedStaging(member, group)
}
