//! The algorithms of a product, and the plan that the cheapest makes. Back ends are asked before them all.

mod backends;
mod blocked;
mod direct;
#[cfg(feature = "conversions")]
mod shared_staging;
mod small;

use alloc::vec::Vec;

use self::backends::Offer;
pub(super) use self::small::Small;
use super::problem::Problem;
use crate::dispatch::{Algorithm, Blocking, Dispatcher, ExplainedPlan, Loss, PlanSummary, Planner};
use crate::driver::{Blocks, Geometry, Prepared, Schedule, Schedules};
use crate::engine::Engine;
use crate::executor::Tasks;
use crate::inventory::Kernel;
use crate::tuning::{Cycles, count};
use crate::types::Result;

/// What the algorithms look at: a problem, with the schedule of its geometry.
#[derive(Clone, Copy)]
struct Scheduled<'a> {
    problem: &'a Problem,
    prepared: &'a Prepared,
}

impl Scheduled<'_> {
    /// What all algorithms have in common. They differ in what they add to it.
    #[inline]
    fn work(&self) -> Cycles {
        self.prepared.schedule.work * count(self.problem.items)
    }
}

type Row<'a> = Algorithm<Scheduled<'a>, fn(&Planner<'_>, Scheduled<'a>, &'a mut Storage<'a>) -> ProductPlan<'a>>;

const ALGORITHMS: usize = 3 + cfg!(feature = "conversions") as usize;

#[inline(always)]
const fn rows<'a>() -> [Row<'a>; ALGORITHMS] {
    [
        small::row(),
        direct::row(),
        blocked::row(),
        #[cfg(feature = "conversions")]
        shared_staging::row(),
    ]
}

/// All that a product's call does.
#[derive(Clone, Copy)]
pub(super) enum ProductPlan<'a> {
    Backend(&'a Offer<'a>),
    Small(&'a Small),
    Direct(&'a Prepared),
    Blocked(&'a Schedule, &'a Blocks),
    #[cfg(feature = "conversions")]
    SharedStaging(&'a crate::driver::Member, &'a crate::driver::GroupPlan),
}

/// Room for the parts of a plan that are not remembered. Moving them about would take much of a short call's time.
#[derive(Default)]
pub(super) struct Storage<'a> {
    offer: Option<Offer<'a>>,
    small: Option<Small>,
    blocks: Option<Blocks>,
    #[cfg(feature = "conversions")]
    group: Option<(crate::driver::Member, crate::driver::GroupPlan)>,
}

/// Where the schedule of a problem comes from.
pub(super) enum Source<'a> {
    Cache(&'a mut Schedules),
    Held(&'a Prepared),
}

/// A product's plan, with its cost unless a back end takes it.
#[inline]
pub(super) fn plan<'a>(
    planner: &Planner<'a>,
    problem: &'a Problem,
    source: Source<'a>,
    storage: &'a mut Storage<'a>,
) -> Result<(ProductPlan<'a>, Option<Cycles>)> {
    if !planner.dispatcher.backends().is_empty()
        && let Some(offer) = backends::first_offer(planner, problem)
    {
        return Ok((ProductPlan::Backend(storage.offer.insert(offer)), None));
    }
    let prepared = match source {
        Source::Cache(schedules) => schedules.get(planner, &problem.shape.geometry)?,
        Source::Held(prepared) => prepared,
    };
    let (scheduled, rows) = (Scheduled { problem, prepared }, const { rows() });
    let (row, cycles) = planner.choose(&rows, &scheduled);
    Ok(((row.plan)(planner, scheduled, storage), Some(cycles)))
}

/// The same with its reasons.
pub(super) fn explain(planner: &Planner<'_>, problem: &Problem) -> Result<ExplainedPlan> {
    let (dispatcher, geometry, mut schedules) = (planner.dispatcher, problem.shape.geometry, Schedules::new());
    let storage = &mut Storage::default();
    let (plan, cycles) = plan(planner, problem, Source::Cache(&mut schedules), storage)?;
    let summary = plan.summary(dispatcher, problem);
    let query = if let ProductPlan::Small(small) = &plan { small.query() } else { geometry.query() };
    let mut losses: Vec<_> = match cycles {
        None => rows().iter().map(|row| (row.name, Loss::Overruled)).collect(),
        Some(_) => {
            let prepared = &Prepared::new(planner, geometry)?;
            planner.losses(&rows(), &Scheduled { problem, prepared }, summary.algorithm)
        }
    };
    losses.extend(backends::losses(planner, problem, summary.algorithm));
    Ok(dispatcher.explained((summary, cycles), losses, Some(query)))
}

impl ProductPlan<'_> {
    /// Its kernel. That of a small product is found in the engine's table, as the call finds it.
    #[inline]
    pub fn kernel(&self, engine: &Engine) -> Option<&'static Kernel> {
        match self {
            Self::Backend(offer) => Some(offer.choice.kernel),
            Self::Small(small) => small.kernel(engine).ok(),
            Self::Direct(Prepared { schedule, .. }) | &Self::Blocked(schedule, _) => Some(schedule.choice.kernel),
            #[cfg(feature = "conversions")]
            Self::SharedStaging(member, _) => Some(member.schedule.choice.kernel),
        }
    }

    #[cold]
    pub fn summary(&self, dispatcher: &Dispatcher, problem: &Problem) -> PlanSummary {
        let Geometry { m, k, n, .. } = problem.shape.geometry;
        let (algorithm, choice, scratch, segment) = match self {
            Self::Backend(offer) => (offer.backend.name(), Some(offer.choice), 0, k),
            Self::Small(small) => {
                (small::NAME, dispatcher.choose_kernel(&small.query()).ok(), small.scratch_bytes(), small.segment)
            }
            Self::Direct(prepared) => (direct::NAME, Some(prepared.schedule.choice), prepared.staged_bytes(), k),
            Self::Blocked(schedule, blocks) => return problem.oriented(blocks.summary(blocked::NAME, schedule)),
            #[cfg(feature = "conversions")]
            Self::SharedStaging(member, group) => return problem.oriented(group.summary(shared_staging::NAME, member)),
        };
        let whole = Tasks { scratch, ..Tasks::new([m, n, problem.items], [m, n, problem.items], 1) };
        let blocking = Blocking::of(["features", "tokens", "items"], &whole).with("depths", k, segment);
        problem.oriented(PlanSummary { algorithm, is_transposed: false, choice, routine: None, blocking })
    }
}

impl Problem {
    fn oriented(&self, summary: PlanSummary) -> PlanSummary {
        PlanSummary { is_transposed: self.shape.is_transposed, ..summary }
    }
}
