//! Each task is a block of the queries of one KV head, from all query heads of its GQA group, against all their keys.

use super::{Plan, Routine, Row, work};
use crate::attention::call::Call;
use crate::attention::layout::Layout;
use crate::attention::problem::Problem;
use crate::attention::rows::Queries;
use crate::attention::walk::Worker;
use crate::dispatch::Planner;
use crate::executor::{Scheduler, Tasks};
use crate::tuning::{Cycles, count};
use crate::types::Result;

/// Enough tasks that the last one holds nobody up for long.
const TASKS_PER_THREAD: usize = 4;

pub(super) const fn row<'a, R: Routine>() -> Row<'a> {
    Row { name: R::NAMES[0], applies: |_, problem| R::applies(problem), cost: cost::<R>, plan: plan::<R> }
}

/// Threads may each idle for as long as the longest task takes.
fn cost<R: Routine>(planner: &Planner<'_>, problem: &Problem<'_>) -> Cycles {
    /// Of reading one head's rows out of interleaved ones.
    const SLOWDOWN: f64 = 1.5;
    let (work, part) = (work::<R>(planner.model, problem), &problem.part);
    let work = if R::reads_slowly_by_head(problem) { work * SLOWDOWN } else { work };
    match planner.threads_for(work) {
        1 => work,
        threads => {
            let rows = R::steps(planner, problem, blocks_for(problem, threads)).queries.min(part.rows);
            let share = count(rows) * count(part.keys) / (count(problem.kv_heads()) * part.all_scores).max(1.0);
            work * (1.0 + count(threads) * share)
        }
    }
}

/// The blocks that each head's queries should make.
fn blocks_for(problem: &Problem<'_>, threads: usize) -> usize {
    if threads > 1 { threads.saturating_mul(TASKS_PER_THREAD).div_ceil(problem.heads()) } else { 1 }
}

fn plan<R: Routine>(planner: &Planner<'_>, problem: &Problem<'_>) -> Plan {
    let (threads, part) = (planner.threads_for(work::<R>(planner.model, problem)), &problem.part);
    let steps = R::steps(planner, problem, blocks_for(problem, threads));
    // Queries that see no key still have zeros to write.
    let (layout, keys) = (Layout::new(steps, part.segments, problem.has_mask), part.keys.max(1));
    let tasks = Tasks {
        totals: [part.rows, keys, problem.heads()],
        block: [steps.queries, keys, 1],
        threads,
        scratch: layout.bytes,
    };
    Plan { algorithm: R::NAMES[0], tasks, layout, run }
}

fn run(call: &Call<'_>, Plan { tasks, layout, .. }: &Plan, scheduler: &mut Scheduler<'_>) -> Result<()> {
    let (problem, block) = (call.problem, tasks.block[0]);
    let blocks = Blocks::new(problem, block, tasks.along(0));
    scheduler.run_numbered(tasks.threads, blocks.count * problem.kv_heads(), tasks.scratch, &|scratch, claims| {
        let worker = Worker::new(call, layout, scratch);
        claims.for_each(&mut |task| {
            // Later queries see more keys if attention is causal. They go first, which leaves short tasks to share out.
            let (head, back) = if blocks.count == 1 { (task, 0) } else { (task / blocks.count, task % blocks.count) };
            let (index, start) = blocks.find(blocks.count - 1 - back);
            if let Some((sequence, rows)) = problem.sequence(index).filter(|&(_, rows)| start < rows) {
                worker.walk(&Queries::new(&sequence, head, problem.group, start..rows.min(start + block))).run();
            }
        });
    })
}

/// Numbers the blocks of one KV head's queries over all sequences, with no table. Some numbers stand for no block.
struct Blocks<'a> {
    count: usize,
    rows: usize,
    /// The numbers that each sequence has, unless they go by its start.
    each: usize,
    starts: Option<(&'a [u32], usize)>,
}

impl<'a> Blocks<'a> {
    #[inline(always)]
    fn new(problem: &Problem<'a>, rows: usize, each: usize) -> Self {
        let starts = problem.batch.query_starts().filter(|_| each > 1).map(|starts| (starts, problem.group));
        let blocks = Self { count: 0, rows, each, starts };
        Self { count: blocks.first_of(problem.batch.count), ..blocks }
    }

    /// A sequence has at most one block more than its rows would fill.
    #[inline(always)]
    fn first_of(&self, sequence: usize) -> usize {
        self.starts
            .map_or(sequence * self.each, |(starts, group)| starts[sequence] as usize * group / self.rows + sequence)
    }

    /// The sequence of a block, and its first row.
    #[inline(always)]
    fn find(&self, block: usize) -> (usize, usize) {
        let sequence = match self.starts {
            None if self.each == 1 => block,
            None => block / self.each,
            Some((starts, _)) => {
                let (mut low, mut high) = (0, starts.len() - 1);
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    (low, high) = if self.first_of(middle) <= block { (middle, high) } else { (low, middle) };
                }
                low
            }
        };
        (sequence, (block - self.first_of(sequence)) * self.rows)
    }
}
