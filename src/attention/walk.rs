//! Flash attention's loop over blocks of keys, which prefill and decoding share. It alone calls their routines.

use core::cell::Cell;
use core::ops::Range;
use core::{iter, ptr};

use super::call::Call;
use super::layout::{Layout, Steps};
use super::mask::{self, Effect};
use super::rows::{Queries, to_floats};
use super::totals::{Section, Sums, Totals};
use crate::inventory::{Attend, Entry, NextRows, Phase};
use crate::numerics::attention::SECTION_KEYS;
use crate::types::DataType::{F32, F64};
use crate::view::{Raw, RawMatrix, Room, require};

/// One thread's routine, and the views of its scratch, which are checked once for all its tasks.
pub(super) struct Worker<'a> {
    pub call: &'a Call<'a>,
    pub steps: &'a Steps,
    entry: Entry<Attend>,
    positions: &'a [Cell<f32>],
    /// The algorithm fills it before a walk.
    pub query_data: RawMatrix<'a>,
    /// A row of [`Attend::KEYS`] for each query.
    bias_rows: RawMatrix<'a>,
    bias_columns: Option<RawMatrix<'a>>,
    staged: Option<[RawMatrix<'a>; 2]>,
    layout: &'a Layout,
    scratch: Room<'a>,
}

impl<'a> Worker<'a> {
    #[inline(always)]
    pub fn new(call: &'a Call<'a>, layout: &'a Layout, scratch: Room<'a>) -> Self {
        let (steps, floats) = (&layout.steps, |offset: usize, dims| scratch.at(offset).matrix(F32, dims));
        let has_whole_vectors = steps.sizes.iter().all(|size| size.is_multiple_of(Attend::LANES));
        require(match steps.is_prefill() {
            true => steps.queries <= Attend::QUERIES && steps.pieces == 1,
            false => steps.queries <= Attend::FEW_QUERIES && steps.pieces <= Attend::LANES && has_whole_vectors,
        });
        let block = |offset: usize, side: usize| floats(offset, [Attend::KEYS, steps.sizes[side]]);
        let staged = layout.staged.map(|[keys, values]| [block(keys, 0), block(values, 1)]);
        for side in 0..2 {
            let kv = &call.kv_cache[side];
            let is_readable = kv.data == steps.data && kv.dims[3] == steps.sizes[side] && kv.is_contiguous(3);
            require(if staged.is_some() { steps.data == F32 } else { is_readable });
        }
        let query_data = floats(layout.queries, steps.query_dims());
        if steps.sizes != call.problem.sizes() {
            // The padding is never written again.
            query_data.fill(0);
            staged.iter().flatten().for_each(|rows| rows.fill(0));
        }
        Self {
            call,
            steps,
            entry: call.engine.routine(steps.operation, steps.data),
            positions: floats(layout.positions, [1, steps.queries.next_multiple_of(Attend::LANES)]).cells(0),
            query_data,
            bias_rows: floats(layout.rows, [steps.queries, Attend::KEYS]),
            bias_columns: layout.bias_columns.map(|offset| floats(offset, [Attend::KEYS, Attend::QUERIES])),
            staged,
            layout,
            scratch,
        }
    }

    /// Ends a section of the sums whose totals lie at this offset.
    #[inline(never)]
    fn end_section(&self, (sums, offset): (Sums, usize), section: Section, state: Room<'_>, queries: usize) {
        let dims @ [rows, cols] = self.steps.state_dims();
        let totals = Totals { sums, matrix: self.scratch.at(offset).matrix(F64, [sums.total_rows(rows), cols]) };
        totals.end(section, state.matrix(F32, dims), queries);
    }

    /// Begins a task, and writes the positions of its queries.
    #[inline(always)]
    pub fn walk(&'a self, queries: &'a Queries) -> Walk<'a> {
        let (problem, count) = (self.call.problem, queries.rows.len());
        require((1..=self.steps.queries).contains(&count));
        queries.write_positions(&self.positions[..count.next_multiple_of(Attend::LANES)]);
        let job = Attend {
            phase: Phase::Start,
            queries: count,
            keys: 0,
            pieces: self.steps.pieces,
            key_size: self.steps.sizes[0],
            value_size: self.steps.sizes[1],
            key_stride: 0,
            value_stride: 0,
            prefetch: Default::default(),
            query_data: self.query_data.origin_mut().cast(),
            positions: self.positions.as_ptr().cast(),
            reach: [0.0; 2],
            scale: problem.scale,
            cap: problem.cap,
            bias: ptr::null(),
            shared_bias: false,
            skips_zeros: false,
            finite: Cell::new(true),
        };
        Walk { worker: self, queries, job }
    }
}

/// One task's way through keys.
pub(super) struct Walk<'a> {
    worker: &'a Worker<'a>,
    queries: &'a Queries,
    /// Its pointers are to the worker's views, which have room for its sizes.
    job: Attend,
}

impl Walk<'_> {
    /// Starts a state, and takes in these keys. Blocks end at multiples of their size, whoever the queries are.
    /// Sections are counted from the key `origin`, which must start a block.
    pub fn run(&mut self, keys: Range<usize>, origin: usize, state: Room<'_>) {
        let (Worker { call, steps, layout: Layout { totals, .. }, .. }, queries) = (self.worker, self.queries);
        let kv = [queries.kv_head(&call.kv_cache[0]), queries.kv_head(&call.kv_cache[1])];
        let worker = self.worker;
        let end = |totals, section| worker.end_section(totals, section, state, queries.rows.len());
        let mask = call.mask.as_ref().map(|mask| {
            self.job.shared_bias = queries.share_a_row_of(mask);
            (mask, if self.job.shared_bias { queries.first().as_matrix(mask) } else { queries.as_matrix(mask) })
        });
        self.job.phase = Phase::Start;
        let memory = state.origin_of(steps.state_bytes());
        // SAFETY: the job is valid, and the state has its size.
        unsafe { (self.worker.entry)(&self.job, ptr::null(), ptr::null(), memory) };
        self.job.phase = Phase::Block;
        let (mut start, mut sections) = (keys.start, [Section::First; 2]);
        while start < keys.end {
            if start > keys.start && (start - origin).is_multiple_of(SECTION_KEYS) {
                for (&totals, section) in totals.iter().flatten().zip(&mut sections) {
                    if (start - origin).is_multiple_of(totals.0.section_keys()) {
                        end(totals, core::mem::replace(section, Section::Middle));
                    }
                }
            }
            let mut block = start..keys.end.min((start | (steps.keys - 1)) + 1);
            start = block.end;
            if steps.prefetches {
                self.job.prefetch = self.rows_to_prefetch(&kv, &block);
            }
            if let Some((mask, rows)) = &mask {
                block = self.apply(mask, rows.as_ref(), block);
            }
            if !block.is_empty() {
                let [keys, values] = self.load(&kv, block);
                // SAFETY: the job describes the block, whose rows the worker found readable, and the state was started.
                unsafe { (self.worker.entry)(&self.job, keys, values, memory) };
            }
        }
        for (&totals, section) in totals.iter().flatten().zip(sections) {
            if section != Section::First {
                end(totals, Section::Last);
            }
        }
    }

    /// Merges the states of all pieces into the first, and turns its sums into results. Says whether they are final.
    ///
    /// If some are not finite, a hidden value may be the cause. The task must then be run once more, with more care.
    pub fn finish(&mut self, states: Room<'_>) -> bool {
        self.job.phase = Phase::Finish;
        let memory = states.origin_of(self.job.pieces * self.worker.steps.state_bytes());
        // SAFETY: the job is valid, and there is a state for each piece.
        unsafe { (self.worker.entry)(&self.job, ptr::null(), ptr::null(), memory) };
        core::mem::replace(&mut self.job.skips_zeros, true) || self.job.finite.get()
    }

    /// What to prefetch, which is what is read soonest after a block's keys: its values, and then the next block's
    /// keys.
    #[inline(always)]
    fn rows_to_prefetch(&self, [keys, values]: &[RawMatrix<'_>; 2], block: &Range<usize>) -> [NextRows; 2] {
        let steps = self.worker.steps;
        let rows = |all: &RawMatrix<'_>, first: usize| {
            let rest = all.slice(0, first..all.rows());
            let (stride, row_bytes) =
                if all.is_contiguous(1) { (all.strides[0], all.cols() * all.data.size()) } else { (0, 0) };
            NextRows { origin: rest.origin(), stride, rows: steps.keys.min(rest.rows()), row_bytes }
        };
        // Staged values have been read before the job starts.
        [rows(values, if steps.is_staged { block.end } else { block.start }), rows(keys, block.end)]
    }

    /// Describes a block in the job, and gives the addresses of its keys and values, which it stages if need be.
    #[inline(always)]
    fn load(&mut self, kv: &[RawMatrix<'_>; 2], block: Range<usize>) -> [*const u8; 2] {
        /// Further than any key of a block is from any query of a job.
        const FAR: i128 = (Attend::QUERIES + Attend::KEYS) as i128;
        let (Worker { call, staged, .. }, job) = (self.worker, &mut self.job);
        require(block.len() <= Attend::KEYS);
        let (mut keys, mut values) = (kv[0].slice(0, block.clone()), kv[1].slice(0, block.clone()));
        if let Some([staged_keys, staged_values]) = staged {
            call.engine.copy(keys, staged_keys.block(0..keys.rows(), 0..keys.cols()));
            call.engine.copy(values, staged_values.block(0..values.rows(), 0..values.cols()));
            (keys, values) = (*staged_keys, *staged_values);
        }
        let shift = self.queries.tokens.start as i128 - block.start as i128;
        job.reach = call.problem.reach.map(|reach| (reach + shift).clamp(-FAR, FAR) as i32 as f32);
        (job.keys, job.key_stride, job.value_stride) = (block.len(), keys.strides[0], values.strides[0]);
        [keys.origin(), values.origin()]
    }

    /// Gives the job the bias of a block, and returns the keys that are left of it. The queries' `rows` of the mask
    /// are given if they are one matrix, as a shared row always is.
    fn apply(&mut self, mask: &Raw<'_, 4>, rows: Option<&RawMatrix<'_>>, block: Range<usize>) -> Range<usize> {
        let (Worker { call: Call { engine, .. }, steps, bias_rows, bias_columns, .. }, job) =
            (self.worker, &mut self.job);
        let (queries, rows) = (self.queries, rows.map(|rows| rows.slice(1, block.clone())));
        let effect = match rows {
            Some(rows) => mask::effect(mask, iter::once(rows)),
            None => mask::effect(mask, queries.runs(mask).map(|run| run.matrix.slice(1, block.clone()))),
        };
        match effect {
            Effect::HidesAll => return 0..0,
            Effect::Nothing => {
                job.bias = ptr::null();
                return block;
            }
            Effect::Mixed => job.bias = bias_rows.origin().cast(),
        }
        require(bias_columns.is_some() == steps.is_prefill());
        let (count, columns) = if job.shared_bias { (1, None) } else { (queries.rows.len(), bias_columns.as_ref()) };
        if let Some(columns) = columns {
            job.bias = columns.origin().cast();
            if let Some(rows) = rows.filter(|rows| rows.data == F32 && count.is_multiple_of(Attend::LANES)) {
                engine.copy(rows.transposed(), columns.block(0..block.len(), 0..count));
                return block;
            }
        }
        let padded = if columns.is_some() { count.next_multiple_of(Attend::LANES) } else { count };
        let unwritten = if block.len() < Attend::KEYS { 0..padded } else { count..padded };
        if !unwritten.is_empty() {
            bias_rows.slice(0, unwritten).fill(0);
        }
        match rows {
            Some(rows) => to_floats(engine, rows, bias_rows.block(0..count, 0..block.len())),
            None => queries.gather(engine, mask, block.clone(), bias_rows),
        }
        if let Some(columns) = columns {
            engine.copy(bias_rows.slice(0, 0..padded).transposed(), columns.slice(1, 0..padded));
        }
        if !job.shared_bias {
            return block;
        }
        let hidden = |bias: &[f32]| bias.iter().rev().take_while(|&&bias| bias == f32::NEG_INFINITY).count();
        block.start..block.end - bias_rows.slice(1, 0..block.len()).with_row(0, hidden)
    }
}
