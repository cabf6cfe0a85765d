//! Decoding: a few queries for each head of the KV cache. Each task is a whole head, whose pieces it does in order.

use super::{Plan, Row, work};
use crate::attention::call::Call;
use crate::attention::layout::{Layout, Steps};
use crate::attention::problem::Problem;
use crate::attention::rows::Queries;
use crate::attention::walk::{Walk, Worker};
use crate::dispatch::{Applies, Planner, needs};
use crate::executor::{Scheduler, Tasks};
use crate::inventory::{Attend, Operation};
use crate::numerics::attention::{Pieces, decoded_block};
use crate::tuning::{Cycles, count};
use crate::types::DataType::F32;
use crate::types::Result;
use crate::view::Room;

pub(super) const ROW: Row = Row { name: "flash-decode", applies, cost, plan };

pub(super) fn applies(_: &Planner<'_>, problem: &Problem) -> Applies {
    needs(problem.is_decoding(), "so many queries for each KV head are prefilled")
}

/// Threads may each idle for as long as the last head takes.
fn cost(planner: &Planner<'_>, problem: &Problem) -> Cycles {
    let work = work(planner.model, problem);
    match planner.threads_for(work) {
        1 => work,
        threads => work * (1.0 + count(threads) / count(problem.heads)),
    }
}

pub(super) fn plan(planner: &Planner<'_>, problem: &Problem) -> Plan {
    let (pieces, sizes) = (Pieces::of(&problem.seen), padded_sizes(problem));
    let is_staged = sizes != problem.sizes() || problem.kv_cache.iter().any(|kv| !kv.is_contiguous(3));
    let data = if is_staged { F32 } else { problem.kv_cache[0].data };
    let steps = Steps {
        operation: Operation::Decode,
        data,
        sizes,
        is_staged,
        prefetches: true,
        queries: problem.rows,
        keys: decoded_block(sizes[0] * data.size()),
        pieces: pieces.count,
    };
    // Queries that see no key still have zeros to write.
    let (layout, keys) = (Layout::new(steps, pieces.len, problem.has_mask), pieces.span.max(1));
    let tasks = Tasks {
        totals: [problem.rows, keys, problem.heads],
        block: [problem.rows, keys, 1],
        threads: planner.threads_for(work(planner.model, problem)),
        scratch: layout.bytes,
    };
    Plan { algorithm: ROW.name, tasks, layout, pieces: Some(pieces), run }
}

/// The sizes of a key and a value in whole vectors.
pub(super) fn padded_sizes(problem: &Problem) -> [usize; 2] {
    let [key_size, value_size] = problem.sizes();
    [key_size.next_multiple_of(Attend::LANES), value_size.next_multiple_of(Attend::LANES)]
}

fn run(call: &Call<'_>, plan @ Plan { tasks, layout, .. }: &Plan, scheduler: &mut Scheduler<'_>) -> Result<()> {
    scheduler.run_numbered(tasks.threads, call.problem.heads, tasks.scratch, &|scratch, claims| {
        let (worker, states) = (Worker::new(call, layout, scratch), scratch.at(layout.states));
        claims.for_each(&mut |head| {
            let queries = call.problem.select(head, 0..call.problem.rows);
            let mut head = Head::new(&worker, plan, &queries);
            head.all_pieces(states);
            head.finish(states);
        });
    })
}

/// One KV head, whose queries are in a worker's scratch.
pub(super) struct Head<'a> {
    worker: &'a Worker<'a>,
    pieces: &'a Pieces,
    queries: &'a Queries,
    walk: Walk<'a>,
}

impl<'a> Head<'a> {
    #[inline(always)]
    pub fn new(worker: &'a Worker<'a>, plan: &'a Plan, queries: &'a Queries) -> Self {
        let (call, pieces) = (worker.call, plan.pieces.as_ref().expect("a decoding plan has pieces"));
        queries.gather(call.engine, call.queries, 0..call.queries.dims[3], &worker.query_data);
        Self { worker, pieces, queries, walk: worker.walk(queries) }
    }

    pub fn one_piece(&mut self, piece: usize, state: Room<'_>) {
        let (seen, start) = (&self.worker.call.problem.seen, self.pieces.start(piece));
        self.walk.run(start.max(seen.start)..seen.end.min(start + self.pieces.len), start, state);
    }

    fn all_pieces(&mut self, states: Room<'_>) {
        for piece in 0..self.pieces.count {
            self.one_piece(piece, states.at(piece * self.worker.steps.state_bytes()));
        }
    }

    /// Merges the states of its pieces, and writes its results.
    pub fn finish(&mut self, states: Room<'_>) {
        while !self.walk.finish(states) {
            self.all_pieces(states);
        }
        let (call, state) = (self.worker.call, states.matrix(F32, self.worker.steps.state_dims()));
        self.queries.scatter(call.engine, &state.slice(1, Attend::HEADER..state.cols()), call.output);
    }
}
