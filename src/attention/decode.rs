//! Decoding: a few queries for each head of the KV cache. The keys are cut into pieces (split-KV) at places that depend
//! on the sizes alone, so threads can share a head without changing a bit.

use core::ops::Range;

use super::Parts;
use super::problem::Problem;
use super::rows::{Matrix, Queries};
use super::totals::{Sums, Totals};
use super::walk::Walk;
use crate::driver::WorkerStates;
use crate::inventory::{Attend, Operation};
use crate::{DataType, Executor, Result, Scratch};

/// Shorter pieces would not repay starting and merging them.
const SHORTEST_PIECE: usize = 256;

/// A block of keys, its values and what is prefetched should all fit the L1 cache.
const BLOCK_BYTES: usize = 8 << 10;

/// With this many heads for each thread, no head needs to be shared.
const HEADS_PER_THREAD: usize = 8;

const MAX_SHARED_BYTES: usize = Scratch::MAX_BYTES_PER_THREAD / 2;

/// How a call is cut up, and one thread's scratch in floats.
struct Layout {
    keys: Range<usize>,
    /// A whole number of blocks.
    piece: usize,
    pieces: usize,
    /// Those of a key and a value, padded to whole vectors.
    sizes: [usize; 2],
    /// The floats of one piece's state.
    state: usize,
    positions: usize,
    queries: usize,
    states: usize,
    totals: usize,
    bias: usize,
    /// Present if the routine cannot read the KV cache in place.
    staged: Option<[usize; 2]>,
    bytes: usize,
}

impl Layout {
    fn new(problem: &Problem<'_>) -> Self {
        let keys = problem.seen_by(&(0..problem.queries.dims[2]));
        let span = keys.len() + keys.start % Attend::KEYS;
        let piece = span.div_ceil(Attend::LANES).max(SHORTEST_PIECE).next_multiple_of(Attend::KEYS);
        let (pieces, sizes) =
            (span.div_ceil(piece).max(1), problem.sizes().map(|size| size.next_multiple_of(Attend::LANES)));
        let contiguous = [&problem.keys, &problem.values].iter().all(|kv| kv.head(0, 0).has_contiguous_rows());
        let (state, mut parts) = (problem.rows * (Attend::HEADER + sizes[1]), Parts::default());
        Self {
            keys,
            piece,
            pieces,
            sizes,
            state,
            positions: parts.add(problem.rows),
            queries: parts.add(problem.rows * sizes[0]),
            states: parts.add(pieces * state),
            totals: parts.add(Sums::Decoded.total_floats(state, piece)),
            bias: parts.add(problem.rows * Attend::KEYS),
            staged: (!contiguous || sizes != problem.sizes()).then(|| sizes.map(|size| parts.add(Attend::KEYS * size))),
            bytes: parts.bytes(),
        }
    }
}

/// # Safety
/// The problem's tensors must be valid, and its output writable.
pub(super) unsafe fn run(
    problem: &Problem<'_>,
    executor: Option<&dyn Executor>,
    workers: &mut WorkerStates,
) -> Result<()> {
    let (layout, threads, heads) = (Layout::new(problem), problem.useful_threads(executor), problem.heads);
    let (pieces, head_bytes) = (layout.pieces, layout.pieces * layout.state * size_of::<f32>());
    if threads == 1 || pieces == 1 || heads >= threads * HEADS_PER_THREAD || heads > MAX_SHARED_BYTES / head_bytes {
        // SAFETY: the scratch is this thread's alone, and each head is claimed once.
        return workers.run(executor, threads.min(heads), heads, layout.bytes, &|scratch, claimed| unsafe {
            let (worker, states) = (Worker::new(problem, &layout, scratch), scratch.cast::<f32>().add(layout.states));
            for head in claimed {
                let (queries, mut job) = worker.job(head);
                worker.all_pieces(&queries, &mut job, states);
                worker.finish(&queries, &mut job, states);
            }
        });
    }

    let threads = threads.min(heads * pieces);
    let shared = workers.shared(threads, layout.bytes, heads * head_bytes)?;
    // SAFETY: the scratch is this thread's alone, and each piece of each head is claimed once.
    workers.run(executor, threads, heads * pieces, layout.bytes, &|scratch, claimed| unsafe {
        let worker = Worker::new(problem, &layout, scratch);
        for task in claimed {
            let (queries, mut job) = worker.job(task / pieces);
            worker.one_piece(&queries, &mut job, task % pieces, shared.at::<f32>(0).add(task * layout.state));
        }
    })?;
    // SAFETY: the other threads are done, and have left a state for each piece.
    unsafe {
        let worker = Worker::new(problem, &layout, workers.own(layout.bytes)?);
        for head in 0..heads {
            let (queries, mut job) = worker.job(head);
            worker.finish(&queries, &mut job, shared.at(head * head_bytes));
        }
    }
    Ok(())
}

struct Worker<'a> {
    walk: Walk<'a>,
    layout: &'a Layout,
    scratch: *mut f32,
}

impl<'a> Worker<'a> {
    /// # Safety
    /// The scratch must have this layout, and be this worker's alone.
    unsafe fn new(problem: &'a Problem<'a>, layout: &'a Layout, scratch: *mut u8) -> Self {
        let scratch = scratch.cast::<f32>();
        let at = |offset: usize| scratch.wrapping_add(offset);
        if let Some(staged) = layout.staged {
            // SAFETY: these are the parts' own sizes. Their padding is never written again.
            unsafe {
                at(layout.queries).write_bytes(0, problem.rows * layout.sizes[0]);
                at(staged[0]).write_bytes(0, Attend::KEYS * (layout.sizes[0] + layout.sizes[1]));
            }
        }
        let data = if layout.staged.is_some() { DataType::F32 } else { problem.keys.data };
        let walk = Walk {
            problem,
            entry: problem.engine.routine(Operation::Decode, data),
            block: 1 << (BLOCK_BYTES / (layout.sizes[0] * data.size())).clamp(Attend::LANES, Attend::KEYS).ilog2(),
            prefetches: true,
            staged: [0, 1].map(|side| Some(Matrix::floats(at(layout.staged?[side]), layout.sizes[side]))),
            bias_rows: at(layout.bias),
            bias_columns: None,
            totals: [Some(Totals { sums: Sums::Decoded, memory: at(layout.totals).cast() }), None],
        };
        Self { walk, layout, scratch }
    }

    /// Brings a head's queries into scratch.
    unsafe fn job(&self, head: usize) -> (Queries, Attend) {
        let (problem, layout) = (self.walk.problem, self.layout);
        let queries = problem.select(head, 0..problem.rows);
        // SAFETY: scratch has room for them.
        unsafe {
            let (data, positions) = (self.scratch.add(layout.queries), self.scratch.add(layout.positions));
            let rows = Matrix::floats(data, layout.sizes[0]);
            problem.queries.gather(problem.engine, &queries, &(0..problem.sizes()[0]), rows);
            let job = Attend { pieces: layout.pieces, ..problem.job(&queries, layout.sizes, data, positions) };
            (queries, job)
        }
    }

    unsafe fn one_piece(&self, queries: &Queries, job: &mut Attend, index: usize, state: *mut f32) {
        let Layout { keys, piece, .. } = self.layout;
        let start = keys.start - keys.start % Attend::KEYS + index * piece;
        // SAFETY: the piece lies within the keys, and the caller has room for its state.
        unsafe { self.walk.run(job, queries, start.max(keys.start)..keys.end.min(start + piece), start, state) }
    }

    unsafe fn all_pieces(&self, queries: &Queries, job: &mut Attend, states: *mut f32) {
        for piece in 0..self.layout.pieces {
            // SAFETY: the caller has room for a state for each piece.
            unsafe { self.one_piece(queries, job, piece, states.add(piece * self.layout.state)) };
        }
    }

    /// Merges a head's pieces, and writes its results.
    unsafe fn finish(&self, queries: &Queries, job: &mut Attend, states: *mut f32) {
        let problem = self.walk.problem;
        // SAFETY: the caller has a state for each piece, and no other thread has this head.
        unsafe {
            if !self.walk.finish(job, states) {
                // A hidden value may be the cause, so the work is done again with more care.
                job.skips_zeros = true;
                self.all_pieces(queries, job, states);
                self.walk.finish(job, states);
            }
            problem.output.scatter(problem.engine, queries, Matrix::floats(states.add(Attend::HEADER), job.record()));
        }
    }
}
