//! The blocked GEMM: the driver's loop nest, which serves every product. Each thread stages the activations that it reads.

use super::{ProductPlan, Row, Scheduled, Storage};
use crate::dispatch::Planner;
use crate::tuning::{Cycles, count};

pub(super) const NAME: &str = "blocked";

pub(super) const fn row<'a>() -> Row<'a> {
    Row { name: NAME, applies: |_, _| Ok(()), cost, plan }
}

/// What starting the loop nest costs, in calls.
pub(super) const START: f64 = 8.0;

#[inline]
fn cost(planner: &Planner<'_>, scheduled: &Scheduled<'_>) -> Cycles {
    let (schedule, mut cost) = (&scheduled.prepared.schedule, scheduled.work() + START * planner.model.call);
    if cfg!(feature = "conversions") && planner.threads > 1 && !schedule.reads_in_place {
        // Threads that share a block of tokens each stage it.
        cost += count(sharers(planner, scheduled).saturating_sub(1)) * schedule.staging(planner.model);
    }
    cost
}

/// How many threads read each block of tokens.
pub(super) fn sharers(planner: &Planner<'_>, Scheduled { problem, prepared }: &Scheduled<'_>) -> usize {
    let tasks = prepared.blocks(planner, problem.needs(&prepared.schedule).0, &mut None).tasks;
    tasks.threads.div_ceil(tasks.along(1).saturating_mul(problem.items).max(1)).min(tasks.along(0))
}

#[inline]
fn plan<'a>(
    planner: &Planner<'_>,
    Scheduled { problem, prepared }: Scheduled<'a>,
    storage: &'a mut Storage<'a>,
) -> ProductPlan<'a> {
    ProductPlan::Blocked(
        &prepared.schedule,
        prepared.blocks(planner, problem.needs(&prepared.schedule).0, &mut storage.blocks),
    )
}
