//! Prefill: many queries. Each task is a block of the queries of one KV head, from all query heads of its GQA group.

use super::{Plan, Row, work};
use crate::attention::call::Call;
use crate::attention::layout::{Layout, Steps};
use crate::attention::problem::Problem;
use crate::attention::rows::Queries;
use crate::attention::walk::Worker;
use crate::dispatch::{Planner, needs};
use crate::executor::{Scheduler, Tasks};
use crate::inventory::{Attend, Operation};
use crate::numerics::attention::BLOCK_KEYS;
use crate::types::DataType::F32;
use crate::types::Result;
use crate::view::Room;

pub(super) const ROW: Row = Row {
    name: "flash-prefill",
    applies: |_, problem| needs(!problem.is_decoding(), "so few queries for each KV head are decoded"),
    cost: |planner, problem| work(planner.model, problem),
    plan,
};

/// The queries of a full tile, on every instruction set a multiple of them.
const STRIP: usize = 48;

/// A key and its value at a head size of 128.
const USUAL_KV_BYTES: usize = 2 * 128 * size_of::<f32>();

/// Enough tasks that the last one holds nobody up for long.
const TASKS_PER_THREAD: usize = 4;

fn plan(planner: &Planner<'_>, problem: &Problem) -> Plan {
    let threads = planner.threads_for(work(planner.model, problem));
    let wanted = if threads > 1 { threads.saturating_mul(TASKS_PER_THREAD).div_ceil(problem.heads) } else { 1 };
    // A short head stays in the L2 cache from one task to the next.
    let is_short = problem.length() <= planner.budgets.band / USUAL_KV_BYTES;
    // Rows that lie far apart share few cache sets, so a copy pays if there are many and several strips will read it.
    let is_in_place = problem.kv_cache.iter().all(|kv| {
        let is_close = kv.strides[2].unsigned_abs() <= kv.dims[3] * size_of::<f32>();
        kv.data == F32 && kv.is_contiguous(3) && (is_close || is_short || problem.rows <= STRIP)
    });
    // Several strips share the cost of fetching a block of keys, but one keeps its gathered queries in the L1 cache.
    let most = if is_in_place && is_short && problem.group > 1 { STRIP } else { Attend::QUERIES };
    let even = problem.rows.div_ceil(wanted.max(problem.rows.div_ceil(most)));
    let queries = if even <= 2 * Attend::LANES { 2 * Attend::LANES } else { even.next_multiple_of(STRIP) };
    let steps = Steps {
        operation: Operation::Prefill,
        data: F32,
        sizes: problem.sizes(),
        is_staged: !is_in_place,
        prefetches: !is_short,
        queries,
        keys: BLOCK_KEYS,
        pieces: 1,
    };
    // Queries that see no key still have zeros to write.
    let (layout, keys) = (Layout::new(steps, problem.length(), problem.has_mask), problem.seen.len().max(1));
    let tasks = Tasks {
        totals: [problem.rows, keys, problem.heads],
        block: [queries, keys, 1],
        threads,
        scratch: layout.bytes,
    };
    Plan { algorithm: ROW.name, tasks, layout, pieces: None, run }
}

fn run(call: &Call<'_>, Plan { tasks, layout, .. }: &Plan, scheduler: &mut Scheduler<'_>) -> Result<()> {
    let (problem, blocks, block) = (call.problem, tasks.along(0), tasks.block[0]);
    scheduler.run_numbered(tasks.threads, blocks * problem.heads, tasks.scratch, &|scratch, claims| {
        let worker = Worker::new(call, layout, scratch);
        claims.for_each(&mut |task| {
            // Later queries see more keys if attention is causal. They go first, which leaves short tasks to share out.
            let start = (blocks - 1 - task % blocks) * block;
            let queries = problem.select(task / blocks, start..problem.rows.min(start + block));
            attend(&worker, &queries, scratch.at(layout.rows), scratch.at(layout.states));
        });
    })
}

/// One task. Queries and results that cannot be transposed where they lie go through `rows`.
fn attend(worker: &Worker<'_>, queries: &Queries, rows: Room<'_>, state: Room<'_>) {
    let (call @ Call { engine, problem, .. }, count) = (worker.call, queries.rows.len());
    let ([key_size, value_size], mut walk) = (problem.sizes(), worker.walk(queries));
    loop {
        // Fewer rows than a vector has lanes would be transposed one element at a time.
        let source = queries.as_floats(call.queries).filter(|_| count >= Attend::LANES).unwrap_or_else(|| {
            let gathered = rows.matrix(F32, [count.max(Attend::LANES), key_size]);
            gathered.slice(0, count..gathered.rows()).fill(0);
            queries.gather(engine, call.queries, 0..key_size, &gathered);
            gathered
        });
        engine.copy(source.transposed(), worker.query_data.slice(1, 0..source.rows()));
        // Sections start at the first key of all, since a task's own first key depends on the threads.
        walk.run(problem.seen_by(&queries.tokens), 0, state);
        if walk.finish(state) {
            break;
        }
    }

    let state = state.matrix(F32, worker.steps.state_dims());
    let results = state.block(Attend::HEADER_ROWS..state.rows(), 0..count).transposed();
    if let Some(output) = queries.as_floats(call.output) {
        engine.copy(results, output);
    } else {
        let rows = rows.matrix(F32, [count, value_size]);
        engine.copy(results, rows);
        queries.scatter(engine, &rows, call.output);
    }
}
