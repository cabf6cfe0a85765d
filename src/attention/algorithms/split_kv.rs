//! Split-KV decoding, for too few heads to keep the threads busy. Each task is one piece of a head's keys, and the
//! calling thread merges their states.

use super::decode::{self, Head};
use super::{Plan, Row, work};
use crate::attention::call::Call;
use crate::attention::problem::Problem;
use crate::attention::walk::Worker;
use crate::context::Scratch;
use crate::dispatch::{Applies, Planner, needs};
use crate::executor::Scheduler;
use crate::inventory::Attend;
use crate::numerics::attention::Pieces;
use crate::types::Result;

pub(super) const ROW: Row = Row {
    name: "split-kv-decode",
    applies,
    cost: |planner, problem| work(planner.model, problem) * (1.0 + OVERHEAD),
    plan,
};

/// The share of the work that is added by passing states between cores and merging them on one. Whole heads cost no
/// more from eight for each thread on.
const OVERHEAD: f64 = 1.0 / 8.0;

const MAX_SHARED_BYTES: usize = Scratch::MAX_BYTES_PER_THREAD / 2;

fn applies(planner: &Planner<'_>, problem: &Problem) -> Applies {
    decode::applies(planner, problem)?;
    let pieces = Pieces::of(&problem.seen).count;
    needs(pieces > 1, "the keys make only one piece")?;
    let state = problem.rows * (Attend::HEADER + decode::padded_sizes(problem)[1]) * size_of::<f32>();
    needs(
        problem.heads.saturating_mul(pieces * state) <= MAX_SHARED_BYTES,
        "the states of all pieces do not fit scratch",
    )
}

fn plan(planner: &Planner<'_>, problem: &Problem) -> Plan {
    let mut plan = decode::plan(planner, problem);
    plan.tasks.block[1] = Pieces::of(&problem.seen).len;
    Plan { algorithm: ROW.name, run, ..plan }
}

fn run(call: &Call<'_>, plan @ Plan { tasks, layout, .. }: &Plan, scheduler: &mut Scheduler<'_>) -> Result<()> {
    let (problem, pieces, state) = (call.problem, layout.steps.pieces, layout.steps.state_bytes());
    let (mut scheduler, states) = scheduler.with_shared(tasks.scratch, problem.heads * pieces * state)?;
    scheduler.run_numbered(tasks.threads, problem.heads * pieces, tasks.scratch, &|scratch, claims| {
        let worker = Worker::new(call, layout, scratch);
        claims.for_each(&mut |task| {
            let queries = problem.select(task / pieces, 0..problem.rows);
            Head::new(&worker, plan, &queries).one_piece(task % pieces, states.at(task * state));
        });
    })?;
    let worker = Worker::new(call, layout, scheduler.own(tasks.scratch)?);
    for head in 0..problem.heads {
        let queries = problem.select(head, 0..problem.rows);
        Head::new(&worker, plan, &queries).finish(states.at(head * pieces * state));
    }
    Ok(())
}
