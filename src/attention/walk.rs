//! Flash attention's loop over blocks of keys, which prefill and decoding share.

use core::ops::Range;
use core::ptr;

use super::mask::{self, Effect};
use super::problem::Problem;
use super::rows::{Heads, Matrix, Queries};
use super::totals::{Section, Sums, Totals};
use crate::inventory::{Attend, Entry, NextRows, Phase};

/// One thread's way through the keys of some queries.
pub(super) struct Walk<'a> {
    pub problem: &'a Problem<'a>,
    pub entry: Entry<Attend>,
    /// The keys of a block: a power of two, up to [`Attend::KEYS`].
    pub block: usize,
    pub prefetches: bool,
    /// Where blocks of keys and of values are brought into the routine's form, unless it reads them where they lie.
    pub staged: [Option<Matrix>; 2],
    /// Room for a row of [`Attend::KEYS`] for each query, with their padding.
    pub bias_rows: *mut f32,
    /// Where the bias is transposed to, if the routine wants a row for each key.
    pub bias_columns: Option<Matrix>,
    /// Together they cover all of a state's sums.
    pub totals: [Option<Totals>; 2],
}

impl Walk<'_> {
    /// Starts a state, and takes in these keys. Blocks end at multiples of their size, whoever the queries are.
    /// Sections are counted from the key `origin`, which must start a block.
    ///
    /// # Safety
    /// The job must be that of these queries, the keys must exist, and all scratch must be as large as the job needs.
    pub unsafe fn run(&self, job: &mut Attend, queries: &Queries, keys: Range<usize>, origin: usize, state: *mut f32) {
        let problem = self.problem;
        let kv = [&problem.keys, &problem.values].map(|kv| kv.head(queries.item, queries.head));
        job.phase = Phase::Start;
        // SAFETY: each block lies within the keys.
        unsafe {
            (self.entry)(job, ptr::null(), ptr::null(), state.cast());
            job.phase = Phase::Block;
            let (mut start, mut sections) = (keys.start, [Section::First; 2]);
            while start < keys.end {
                if start > keys.start && (start - origin).is_multiple_of(Sums::SHORTEST_SECTION) {
                    for (totals, section) in self.totals.iter().flatten().zip(&mut sections) {
                        if (start - origin).is_multiple_of(totals.sums.section_keys()) {
                            totals.end(core::mem::replace(section, Section::Middle), job, state);
                        }
                    }
                }
                let mut block = start..keys.end.min((start | (self.block - 1)) + 1);
                start = block.end;
                if self.prefetches {
                    job.prefetch = self.rows_to_prefetch(kv, &block);
                }
                if let Some(mask) = &problem.mask {
                    block = self.apply(mask, job, queries, block);
                }
                if !block.is_empty() {
                    self.take_in(job, kv, queries.tokens.start, block, state);
                }
            }
            for (totals, section) in self.totals.iter().flatten().zip(sections) {
                if section != Section::First {
                    totals.end(Section::Last, job, state);
                }
            }
        }
    }

    /// Turns a state's sums into results, and says whether they are all finite.
    ///
    /// # Safety
    /// The state must be the job's.
    pub unsafe fn finish(&self, job: &mut Attend, state: *mut f32) -> bool {
        job.phase = Phase::Finish;
        // SAFETY: the caller's promise is the same.
        unsafe { (self.entry)(job, ptr::null(), ptr::null(), state.cast()) };
        job.finite.get()
    }

    /// What to prefetch, which is what is read soonest after a block's keys: its values, and then the next block's
    /// keys.
    fn rows_to_prefetch(&self, kv: [Matrix; 2], block: &Range<usize>) -> [NextRows; 2] {
        let rows = |side: usize, first: usize| {
            let rows = self.block.min(self.problem.keys.dims[2] - first);
            kv[side].from(first, 0).rows_to_prefetch(rows, self.problem.sizes()[side])
        };
        // Staged values have been read before the job starts.
        [rows(1, if self.staged[1].is_some() { block.end } else { block.start }), rows(0, block.end)]
    }

    unsafe fn take_in(&self, job: &mut Attend, kv: [Matrix; 2], token: usize, block: Range<usize>, state: *mut f32) {
        /// Further than any key of a block is from any query of a job.
        const FAR: i128 = (Attend::QUERIES + Attend::KEYS) as i128;
        let [keys, values] = [0, 1].map(|side| {
            let rows = kv[side].from(block.start, 0);
            let Some(staged) = self.staged[side] else { return rows };
            // SAFETY: scratch has room for a block.
            unsafe { rows.copy_to(self.problem.engine, staged, block.len(), self.problem.sizes()[side]) };
            staged
        });
        let shift = token as i128 - block.start as i128;
        job.reach = self.problem.reach.map(|reach| (reach + shift).clamp(-FAR, FAR) as i32 as f32);
        (job.keys, job.key_stride, job.value_stride) = (block.len(), keys.strides.row, values.strides.row);
        // SAFETY: the job describes the block.
        unsafe { (self.entry)(job, keys.origin, values.origin, state.cast()) };
    }

    /// Gives the job the bias of a block, and returns the keys that are left of it.
    unsafe fn apply(&self, mask: &Heads, job: &mut Attend, queries: &Queries, block: Range<usize>) -> Range<usize> {
        let (engine, rows) = (self.problem.engine, Matrix::floats(self.bias_rows, Attend::KEYS));
        job.shared_bias = mask.is_shared_by(queries);
        let first =
            Queries { rows: queries.rows.start..queries.rows.start + 1, tokens: queries.tokens.clone(), ..*queries };
        let queries = if job.shared_bias { &first } else { queries };
        // SAFETY: the mask broadcasts to the scores, and scratch has room for the queries and their padding.
        unsafe {
            match mask::effect(mask, queries, &block) {
                Effect::HidesAll => return 0..0,
                Effect::Nothing => {
                    job.bias = ptr::null();
                    return block;
                }
                Effect::Mixed => job.bias = self.bias_rows,
            }
            let columns = self.bias_columns.filter(|_| !job.shared_bias);
            let direct = mask.as_floats(queries).filter(|_| queries.rows.len().is_multiple_of(Attend::LANES));
            if let (Some(columns), Some(rows)) = (columns, direct) {
                rows.from(0, block.start).transposed().copy_to(engine, columns, block.len(), queries.rows.len());
                job.bias = columns.origin.cast();
                return block;
            }
            let padded = queries.rows.len().next_multiple_of(if columns.is_some() { Attend::LANES } else { 1 });
            let unwritten = if block.len() < Attend::KEYS { 0 } else { queries.rows.len() };
            self.bias_rows.add(unwritten * Attend::KEYS).write_bytes(0, (padded - unwritten) * Attend::KEYS);
            mask.gather(engine, queries, &block, rows);
            if let Some(columns) = columns {
                rows.transposed().copy_to(engine, columns, Attend::KEYS, padded);
                job.bias = columns.origin.cast();
            }
            if !job.shared_bias {
                return block;
            }
            let bias = core::slice::from_raw_parts(self.bias_rows, block.len());
            block.start..block.end - bias.iter().rev().take_while(|&&bias| bias == f32::NEG_INFINITY).count()
        }
    }
}
