//! Split-KV: each task is one segment of the keys. That serves too few heads and queries to keep the threads busy.
//!
//! It also serves a KV cache whose heads are interleaved, as in `[keys, heads, size]`. One head would use a small part of
//! each page of that, which memory delivers at half its speed. So a task takes several heads in lockstep.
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
use crate::inventory::Attend;
use crate::numerics::attention::SEGMENT_KEYS;
use crate::tuning::{Cycles, count};
use crate::types::Result;

/// The share of the work that is added by passing states between cores and merging them. Whole heads cost no more from
/// eight for each thread on.
const OVERHEAD: f64 = 1.0 / 8.0;

/// Few enough for an L2 cache, and for the rest of scratch to hold any worker.
const MAX_SHARED_BYTES: usize = Scratch::MAX_BYTES_PER_THREAD / 3;

/// With fewer segments in a wave, merging would take too much of the time.
const LEAST_WAVE: usize = 4;

/// The most heads of a task. At the usual sizes, their rows together fill half a page or a quarter.
const MAX_LOCKSTEP: usize = 8;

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
    let heads = match R::reads_slowly_by_head(problem) {
        true => {
            (problem.heads().saturating_mul(part.segments) / threads).clamp(1, MAX_LOCKSTEP.min(problem.kv_heads()))
        }
        false => 1,
    };
    let tasks = Tasks { totals, block: [part.rows, SEGMENT_KEYS, heads], threads, scratch: heads * layout.bytes };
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
    let (kv_heads, lockstep) = (problem.kv_heads(), tasks.block[2]);
    let groups = kv_heads.div_ceil(lockstep);
    // Gives `work` the walks of some heads, with the number of the first among those of all sequences.
    type Work<'a> = dyn Fn(&mut [Option<Walk<'_>>], usize, usize) + Sync + 'a;
    let mut each_task = |threads: usize, per_group: usize, work: &Work<'_>| {
        scheduler.run_numbered(threads, problem.batch.count * groups * per_group, tasks.scratch, &|scratch, claims| {
            let mut workers = [const { None }; MAX_LOCKSTEP];
            for (index, worker) in workers[..lockstep].iter_mut().enumerate() {
                *worker = Some(Worker::new(call, layout, scratch.at(index * layout.bytes)));
            }
            claims.for_each(&mut |task| {
                let (index, first) = (task / per_group / groups, task / per_group % groups * lockstep);
                let Some((sequence, rows)) = problem.sequence(index) else { return };
                let (own, mut queries) = (first..kv_heads.min(first + lockstep), [const { None }; MAX_LOCKSTEP]);
                let mut walks = [const { None }; MAX_LOCKSTEP];
                for (((head, worker), queries), walk) in
                    own.clone().zip(workers.iter().flatten()).zip(&mut queries).zip(&mut walks)
                {
                    let queries = queries.insert(Queries::new(&sequence, head, problem.group, 0..rows));
                    walk.insert(worker.walk(queries)).keep_in_step_with(own.clone());
                }
                work(&mut walks[..own.len()], index * kv_heads + first, task % per_group);
            });
        })
    };
    for done in (0..problem.part.segments).step_by(wave) {
        let width = wave.min(problem.part.segments - done);
        each_task(tasks.threads, width, &|walks, first, place| {
            let Some(segment) = walks[0].as_ref().and_then(|walk| walk.segments().nth(done + place)) else { return };
            let step = if walks.len() > 1 { Attend::KEYS } else { SEGMENT_KEYS };
            for start in (0..SEGMENT_KEYS).step_by(step) {
                for (head, walk) in (first..).zip(walks.iter_mut().flatten()) {
                    if start == 0 {
                        walk.start(state(head, place));
                    }
                    walk.take_keys(segment * SEGMENT_KEYS + start, step, state(head, place));
                }
            }
        })?;
        each_task(1 + (count(tasks.threads) * MERGING) as usize, 1, &|walks, first, _| {
            for (head, walk) in (first..).zip(walks.iter_mut().flatten()) {
                let segments = walk.segments();
                for (place, segment) in segments.clone().skip(done).take(width).enumerate() {
                    walk.merge(segment, state(head, place), shared.at(head * head_bytes));
                    if segment + 1 == segments.end && !walk.finish(state(head, place)) {
                        walk.run();
                    }
                }
            }
        })?;
    }
    Ok(())
}
