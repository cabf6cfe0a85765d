//! Split-KV, for too few heads and queries to keep the threads busy. Each task is one segment of a head's keys.
//!
//! Their states wait in shared scratch until they are merged. If that cannot hold them all, they come in waves.

use super::{Plan, Routine, Row, work};
use crate::attention::call::Call;
use crate::attention::layout::{Layout, Steps};
use crate::attention::problem::Problem;
use crate::attention::rows::Queries;
use crate::attention::walk::{Walk, Worker};
use crate::context::Scratch;
use crate::dispatch::{Applies, Planner, needs};
use crate::executor::{Scheduler, Tasks};
use crate::numerics::attention::SEGMENT_KEYS;
use crate::tuning::{Cycles, count};
use crate::types::Result;
use crate::view::Room;

/// The share of the work that is added by passing states between cores and merging them. Whole heads cost no more from
/// eight for each thread on.
const OVERHEAD: f64 = 1.0 / 8.0;

/// Few enough for an L2 cache, and for the rest of scratch to hold any worker.
const MAX_SHARED_BYTES: usize = Scratch::MAX_BYTES_PER_THREAD / 3;

/// With fewer segments in a wave, merging would take too much of the time.
const LEAST_WAVE: usize = 4;

pub(super) const fn row<'a, R: Routine>() -> Row<'a> {
    Row { name: R::NAMES[1], applies: applies::<R>, cost: cost::<R>, plan: plan::<R> }
}

/// The segments of each head in a wave. Its totals take the room of two more.
fn wave(problem: &Problem<'_>, steps: &Steps) -> usize {
    let heads = problem.batch.count.saturating_mul(problem.kv_heads());
    (MAX_SHARED_BYTES / steps.state_bytes() / heads).saturating_sub(2).min(problem.part.segments)
}

fn applies<R: Routine>(planner: &Planner<'_>, problem: &Problem<'_>) -> Applies {
    R::applies(problem)?;
    needs(problem.part.segments > 1, "the keys make only one segment")?;
    let steps = R::steps(planner, problem, 1);
    needs(steps.queries >= problem.part.rows, "the queries of a KV head make several tasks already")?;
    needs(
        wave(problem, &steps) >= LEAST_WAVE.min(problem.part.segments),
        "the states of the segments do not fit scratch",
    )
}

fn cost<R: Routine>(planner: &Planner<'_>, problem: &Problem<'_>) -> Cycles {
    work::<R>(planner.model, problem) * (1.0 + OVERHEAD)
}

fn plan<R: Routine>(planner: &Planner<'_>, problem: &Problem<'_>) -> Plan {
    let (steps, part) = (R::steps(planner, problem, 1), &problem.part);
    let layout = Layout::new(steps, part.segments, problem.has_mask);
    let (totals, threads) =
        ([part.rows, part.keys, problem.heads()], planner.threads_for(work::<R>(planner.model, problem)));
    let tasks = Tasks { totals, block: [part.rows, SEGMENT_KEYS, 1], threads, scratch: layout.bytes };
    Plan { algorithm: R::NAMES[1], tasks, layout, run }
}

fn run(call: &Call<'_>, Plan { tasks, layout, .. }: &Plan, scheduler: &mut Scheduler<'_>) -> Result<()> {
    /// Merging a segment takes about as long as this share of computing it.
    const MERGING: f64 = 1.0 / 32.0;
    let (problem, steps) = (call.problem, &layout.steps);
    let (heads, wave) = (problem.batch.count * problem.kv_heads(), wave(problem, steps));
    let head_bytes = steps.totals_bytes() + wave * steps.state_bytes();
    let (mut scheduler, shared) = scheduler.with_shared(tasks.scratch, heads * head_bytes)?;
    let state =
        |head: usize, place: usize| shared.at(head * head_bytes + steps.totals_bytes() + place * steps.state_bytes());
    let mut each_task = |threads: usize, per_head: usize, work: &(dyn Fn(&mut Walk<'_>, usize, usize) + Sync)| {
        scheduler.run_numbered(threads, heads * per_head, tasks.scratch, &|scratch: Room<'_>, claims| {
            let worker = Worker::new(call, layout, scratch);
            claims.for_each(&mut |task| {
                let head = task / per_head;
                if let Some((sequence, rows)) = problem.sequence(head / problem.kv_heads()) {
                    let queries = Queries::new(&sequence, head % problem.kv_heads(), problem.group, 0..rows);
                    work(&mut worker.walk(&queries), head, task % per_head);
                }
            });
        })
    };
    for done in (0..problem.part.segments).step_by(wave) {
        let width = wave.min(problem.part.segments - done);
        each_task(tasks.threads, width, &|walk, head, place| {
            if let Some(segment) = walk.segments().nth(done + place) {
                walk.start(state(head, place));
                walk.take_segment(segment, state(head, place));
            }
        })?;
        each_task(1 + (count(tasks.threads) * MERGING) as usize, 1, &|walk, head, _| {
            let segments = walk.segments();
            for (place, segment) in segments.clone().skip(done).take(width).enumerate() {
                walk.merge(segment, state(head, place), shared.at(head * head_bytes));
                if segment + 1 == segments.end && !walk.finish(state(head, place)) {
                    walk.run();
                }
            }
        })?;
    }
    Ok(())
}
