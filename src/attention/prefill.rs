//! Prefill: many queries. Each task is a block of the queries of one KV head, from all query heads of its GQA group.

use super::Parts;
use super::problem::Problem;
use super::rows::{Matrix, Queries};
use super::totals::{Sums, Totals};
use super::walk::Walk;
use crate::driver::WorkerStates;
use crate::inventory::{Attend, Operation};
use crate::{DataType, Executor, Result};

/// The queries of a full tile, on every instruction set a multiple of them.
const STRIP: usize = 48;

/// This many keys and values stay in the L2 cache from one task to the next.
const SHORT: usize = 256;

/// Enough tasks that the last one holds nobody up for long.
const TASKS_PER_THREAD: usize = 4;

/// One thread's scratch, in floats.
struct Layout {
    positions: usize,
    queries: usize,
    state: usize,
    /// Queries, bias or results on their way to or from being transposed.
    rows: usize,
    bias: usize,
    staged: [Option<usize>; 2],
    totals: [(Sums, usize); 2],
    bytes: usize,
}

impl Layout {
    fn new(problem: &Problem<'_>, block: usize, in_place: bool) -> Self {
        let ([key_size, value_size], mut parts) = (problem.sizes(), Parts::default());
        let state = (Attend::HEADER_ROWS + value_size) * Attend::QUERIES;
        Self {
            positions: parts.add(Attend::QUERIES),
            queries: parts.add(key_size * Attend::QUERIES),
            state: parts.add(state),
            rows: parts.add(block * key_size.max(value_size).max(Attend::KEYS)),
            bias: parts.add(if problem.mask.is_some() { Attend::KEYS * Attend::QUERIES } else { 0 }),
            staged: [&problem.keys, &problem.values]
                .map(|kv| (!in_place).then(|| parts.add(Attend::KEYS * kv.dims[3]))),
            totals: [(Sums::PrefillWeights, Attend::HEADER_ROWS * Attend::QUERIES), (Sums::PrefillValues, state)]
                .map(|(sums, end)| (sums, parts.add(sums.total_floats(end, problem.keys.dims[2])))),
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
    let threads = problem.useful_threads(executor);
    let wanted = if threads > 1 { (threads * TASKS_PER_THREAD).div_ceil(problem.heads) } else { 1 };
    let (kv_cache, short) = ([&problem.keys, &problem.values], problem.keys.dims[2] <= SHORT);
    // Rows that lie far apart share few cache sets, so a copy pays if there are many and several strips will read it.
    let in_place = kv_cache.iter().all(|kv| {
        let rows = kv.head(0, 0);
        let close = rows.strides.row.unsigned_abs() <= kv.dims[3] * size_of::<f32>();
        rows.data == DataType::F32 && rows.has_contiguous_rows() && (close || short || problem.rows <= STRIP)
    });
    // Several strips share the cost of fetching a block of keys, but one keeps its gathered queries in the L1 cache.
    let most = if in_place && short && problem.group > 1 { STRIP } else { Attend::QUERIES };
    let even = problem.rows.div_ceil(wanted.max(problem.rows.div_ceil(most)));
    let block = if even <= 2 * Attend::LANES { 2 * Attend::LANES } else { even.next_multiple_of(STRIP) };
    let (blocks, layout) = (problem.rows.div_ceil(block), Layout::new(problem, block, in_place));
    let tasks = problem.heads * blocks;

    workers.run(executor, threads.min(tasks), tasks, layout.bytes, &|scratch, claimed| {
        let at = |offset: usize| scratch.cast::<f32>().wrapping_add(offset);
        let walk = Walk {
            problem,
            entry: problem.engine.routine(Operation::Prefill, DataType::F32),
            block: Attend::KEYS,

            prefetches: !short,
            staged: [0, 1].map(|side| Some(Matrix::floats(at(layout.staged[side]?), problem.sizes()[side]))),
            bias_rows: at(layout.rows),
            bias_columns: Some(Matrix::floats(at(layout.bias), Attend::QUERIES)),
            totals: layout.totals.map(|(sums, offset)| Some(Totals { sums, memory: at(offset).cast() })),
        };
        for task in claimed {
            // Later queries see more keys if attention is causal. They go first, which leaves short tasks to share out.
            let start = (blocks - 1 - task % blocks) * block;
            let queries = problem.select(task / blocks, start..problem.rows.min(start + block));
            // SAFETY: the scratch is this thread's alone, and each task is claimed once.
            unsafe { attend(&walk, &queries, &layout, scratch.cast()) };
        }
    })
}

unsafe fn attend(walk: &Walk<'_>, queries: &Queries, layout: &Layout, scratch: *mut f32) {
    let (problem, count) = (walk.problem, queries.rows.len());
    let (engine, [key_size, value_size]) = (problem.engine, problem.sizes());
    // SAFETY: scratch has this layout, and the tensors have these queries.
    unsafe {
        let (rows, state) = (scratch.add(layout.rows), scratch.add(layout.state));
        let mut job = problem.job(queries, problem.sizes(), scratch.add(layout.queries), scratch.add(layout.positions));
        loop {
            let source = match problem.queries.as_floats(queries) {
                Some(rows) if count >= Attend::LANES => rows,
                _ => {
                    // Fewer rows than a vector has lanes would be transposed one element at a time.
                    rows.add(count * key_size).write_bytes(0, Attend::LANES.saturating_sub(count) * key_size);
                    problem.queries.gather(engine, queries, &(0..key_size), Matrix::floats(rows, key_size));
                    Matrix::floats(rows, key_size)
                }
            };
            let columns = Matrix::floats(job.query_data, Attend::QUERIES);
            source.transposed().copy_to(engine, columns, key_size, count.max(Attend::LANES));
            // Sections start at the first key of all, since a task's own first key depends on the threads.
            walk.run(&mut job, queries, problem.seen_by(&queries.tokens), 0, state);
            if walk.finish(&mut job, state) || job.skips_zeros {
                break;
            }
            // A hidden value may be the cause, so the work is done again with more care.
            job.skips_zeros = true;
        }

        let results = Matrix::floats(state.add(Attend::HEADER_ROWS * Attend::QUERIES), Attend::QUERIES).transposed();
        if let Some(output) = problem.output.as_floats(queries) {
            results.copy_to(engine, output, count, value_size);
        } else {
            results.copy_to(engine, Matrix::floats(rows, value_size), count, value_size);
            problem.output.scatter(engine, queries, Matrix::floats(rows, value_size));
        }
    }
}
