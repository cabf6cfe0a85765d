//! Flash attention's loop over blocks of keys, which all algorithms share. It alone calls their routines.

use core::cell::Cell;
use core::ops::Range;
use core::{iter, ptr};

use super::addresses::{RowAddresses, Spans};
use super::call::Call;
use super::kv_cache::{KvHead, decoder};
use super::layout::{Layout, Steps};
use super::mask::{self, Effect};
use super::problem::segments_of;
use super::rows::{Queries, to_floats};
use crate::inventory::{Attend, Entry, Phase};
use crate::numerics::attention::SEGMENT_KEYS;
use crate::types::DataType::F32;
use crate::types::Format;
use crate::view::{Raw, RawMatrix, Room, require};

/// One thread's routines, and the views of its scratch, which are checked once for all its tasks.
pub(super) struct Worker<'a> {
    pub call: &'a Call<'a>,
    steps: &'a Steps,
    /// Of the keys and of the values.
    entries: [Entry<Attend>; 2],
    /// The queries' positions, slopes and sinks.
    terms: RawMatrix<'a>,
    query_data: RawMatrix<'a>,
    /// A row of [`Attend::KEYS`] for each query.
    bias_rows: RawMatrix<'a>,
    bias_columns: Option<RawMatrix<'a>>,
    staged: [Option<RawMatrix<'a>>; 2],
    /// Whether staging the keys stages the values too.
    stages_once: bool,
    layout: &'a Layout,
    scratch: Room<'a>,
}

impl<'a> Worker<'a> {
    #[inline(always)]
    pub fn new(call: &'a Call<'a>, layout: &'a Layout, scratch: Room<'a>) -> Self {
        let (steps, floats) = (&layout.steps, |offset: usize, dims| scratch.at(offset).matrix(F32, dims));
        let has_whole_vectors = steps.sizes.iter().all(|size| size.is_multiple_of(Attend::LANES));
        require(match steps.is_prefill {
            true => steps.queries <= Attend::QUERIES && steps.formats == [Format::F32; 2],
            false => steps.queries <= Attend::FEW_QUERIES && has_whole_vectors,
        });
        let staged = |side: usize| {
            let (kv, format, size) = (&call.kv_cache[side], steps.formats[side], steps.sizes[side]);
            let is_readable = (kv.format, kv.size) == (format, size) && kv.raw.is_contiguous(3);
            require(if steps.is_staged[side] { format == Format::F32 } else { is_readable });
            steps.is_staged[side].then(|| floats(layout.staged[side], [Attend::KEYS, size]))
        };
        let (staged, query_data) = ([staged(0), staged(1)], floats(layout.queries, steps.query_dims()));
        let is_padded = steps.sizes != call.problem.sizes();
        if is_padded {
            // The padding stays 0.
            query_data.fill(0);
            staged.iter().flatten().for_each(|rows| rows.fill(0));
        }
        let entry = |(operation, data)| call.engine.routine(operation, data);
        Self {
            call,
            steps,
            entries: [entry(steps.routine(0)), entry(steps.routine(1))],
            terms: floats(layout.terms, [3, steps.stride()]),
            query_data,
            bias_rows: floats(layout.rows, [steps.queries, Attend::KEYS]),
            bias_columns: layout.bias_columns.map(|offset| floats(offset, [Attend::KEYS, steps.stride()])),
            staged,
            stages_once: steps.is_staged == [true; 2] && !is_padded && call.values_are_keys(),
            layout,
            scratch,
        }
    }

    /// Begins a task.
    #[inline(always)]
    pub fn walk(&'a self, queries: &'a Queries<'a>) -> Walk<'a> {
        let (Call { problem, options, kv_cache, .. }, steps, count) = (self.call, self.steps, queries.rows.len());
        require((1..=steps.queries).contains(&count));
        let term = |row: usize| &self.terms.cells::<f32>(row)[..count.next_multiple_of(Attend::LANES)];
        queries.write_positions(term(0));
        let by_head = |row: usize, values: Option<&[f32]>| {
            values.map_or(ptr::null(), |values| {
                queries.write_by_head(values, term(row));
                term(row).as_ptr().cast()
            })
        };
        let weight_bytes = if steps.is_prefill { 0 } else { count * Attend::WEIGHTS * size_of::<f32>() };
        let job = Attend {
            phase: Phase::Start,
            queries: count,
            keys: 0,
            key_size: steps.sizes[0],
            value_size: steps.sizes[1],
            stride: steps.stride(),
            kv_strides: [0; 2],
            prefetch: Default::default(),
            query_data: self.query_data.origin_mut().cast(),
            weights: self.scratch.at(self.layout.weights).origin_of(weight_bytes).cast(),
            totals: ptr::null_mut(),
            positions: term(0).as_ptr().cast(),
            reach: [0.0; 2],
            scale: problem.scale,
            cap: problem.cap,
            slopes: by_head(1, options.slopes),
            origin: 0.0,
            bias: ptr::null(),
            shared_bias: false,
            sinks: by_head(2, options.sinks),
            wants_log_sum_exp: options.log_sum_exp.is_some(),
            skips_zeros: false,
            finite: Cell::new(true),
        };
        let head = |side: usize| kv_cache[side].head(queries.sequence.index, queries.sequence.pages, queries.head);
        Walk { worker: self, queries, kv: [head(0), head(1)], seen: queries.seen(), job, lockstep: None }
    }
}

/// One task's way through keys.
pub(super) struct Walk<'a> {
    worker: &'a Worker<'a>,
    queries: &'a Queries<'a>,
    kv: [KvHead<'a>; 2],
    seen: Range<usize>,
    /// Its pointers are to the worker's views, which have room for its sizes.
    job: Attend,
    /// The heads that take each block in turn, this one among them, and their rows of keys and values joined.
    lockstep: Option<(Range<usize>, [KvHead<'a>; 2])>,
}

impl<'a> Walk<'a> {
    /// Has it prefetch its share of the next block for all these heads, which must be interleaved if there are several.
    pub fn keep_in_step_with(&mut self, heads: Range<usize>) {
        let (sequence, kv_cache) = (self.queries.sequence, self.worker.call.kv_cache);
        let joined = |side: usize| kv_cache[side].joined_heads(sequence.index, sequence.pages, heads.clone());
        self.lockstep = (heads.len() > 1).then(|| (heads.clone(), [joined(0), joined(1)]));
    }

    /// The numbers of the segments that its queries see.
    pub fn segments(&self) -> Range<usize> {
        segments_of(&self.seen)
    }

    /// Goes through all its keys, and writes its results.
    pub fn run(&mut self) {
        let (Worker { layout, scratch, .. }, segments) = (self.worker, self.segments());
        let state = scratch.at(layout.state);
        loop {
            self.start(state);
            for segment in segments.clone() {
                self.take_keys(segment * SEGMENT_KEYS, SEGMENT_KEYS, state);
                self.merge(segment, state, scratch.at(layout.totals));
            }
            if self.finish(state) {
                return;
            }
        }
    }

    /// Runs a phase that reads no keys.
    #[inline(always)]
    fn on_state(&mut self, phase: Phase, state: Room<'_>) {
        self.job.phase = phase;
        let state = state.origin_of(self.worker.steps.state_bytes());
        // SAFETY: the job is valid, and the state has its size. Callers keep to the order of the phases.
        unsafe { (self.worker.entries[0])(&self.job, ptr::null(), ptr::null(), state) };
    }

    /// Brings in the queries, and starts a state.
    pub fn start(&mut self, state: Room<'_>) {
        let (Worker { call, steps, query_data, layout, scratch, .. }, queries) = (self.worker, self.queries);
        let (count, size) = (queries.rows.len(), call.queries.dims[3]);
        if steps.is_prefill {
            // Fewer rows than a vector has lanes would be transposed one element at a time.
            let source = queries.as_floats(call.queries).filter(|_| count >= Attend::LANES).unwrap_or_else(|| {
                let gathered = scratch.at(layout.rows).matrix(F32, [count.max(Attend::LANES), size]);
                gathered.slice(0, count..gathered.rows()).fill(0);
                queries.gather(call.engine, call.queries, 0..size, &gathered);
                gathered
            });
            call.engine.copy(source.transposed(), query_data.slice(1, 0..source.rows()));
        } else {
            queries.gather(call.engine, call.queries, 0..size, query_data);
        }
        self.on_state(Phase::Start, state);
    }

    /// Merges the state of each segment in turn, which leaves that of all keys in the last one's place.
    #[inline(always)]
    pub fn merge(&mut self, segment: usize, state: Room<'_>, totals: Room<'_>) {
        let segments = self.segments();
        let phase = match (segment == segments.start, segment + 1 == segments.end) {
            (true, true) => return,
            (true, false) => Phase::MergeFirst,
            (false, false) => Phase::Merge,
            (false, true) => Phase::MergeLast,
        };
        self.job.totals = totals.origin_of(self.worker.steps.totals_bytes()).cast();
        self.on_state(phase, state);
    }

    /// Turns the state of all keys into results, and writes those.
    ///
    /// If some are not finite, a hidden value may be the cause. It then writes nothing and says so, and the walk must be
    /// [run](Self::run) once more, which it will do with more care.
    pub fn finish(&mut self, state: Room<'_>) -> bool {
        self.on_state(Phase::Finish, state);
        let (Worker { call, steps, layout, scratch, .. }, queries) = (self.worker, self.queries);
        let is_final = core::mem::replace(&mut self.job.skips_zeros, true) || call.options.propagates_nan;
        if !(is_final || self.job.finite.get()) {
            return false;
        }
        let by_query =
            state.matrix(F32, steps.state_dims()).transposed_if(steps.is_prefill).slice(0, 0..queries.rows.len());
        if let Some((log_sum_exp, _)) = &call.options.log_sum_exp {
            queries.scatter(call.engine, &by_query, log_sum_exp);
        }
        let header = by_query.cols() - steps.sizes[1];
        let mut results = by_query.slice(1, header..by_query.cols());
        if steps.is_prefill && queries.as_floats(call.output).is_none() {
            // Only one matrix of `f32` is transposed in whole vectors.
            let rows = scratch.at(layout.rows).matrix(F32, results.dims);
            call.engine.copy(results, rows);
            results = rows;
        }
        queries.scatter(call.engine, &results, call.output);
        true
    }

    /// Takes in those that its queries see of some whole blocks of keys, into the state of their segment.
    pub fn take_keys(&mut self, first: usize, count: usize, state: Room<'_>) {
        let (Worker { call, steps, .. }, queries) = (self.worker, self.queries);
        let mask = call.mask.as_ref().map(|mask| {
            self.job.shared_bias = queries.share_a_row_of(mask);
            (mask, if self.job.shared_bias { queries.first().as_matrix(mask) } else { queries.as_matrix(mask) })
        });
        let state = state.origin_of(steps.state_bytes());
        let (mut start, end) = (self.seen.start.max(first), self.seen.end.min(first + count));
        while start < end {
            let mut block = self.block_from(start);
            start = block.end;
            let next = self.block_from(start);
            if let Some((mask, rows)) = &mask {
                block = self.apply(mask, rows.as_ref(), block);
            }
            if !block.is_empty() {
                self.take_block(block, next, state);
            }
        }
    }

    /// Blocks end at multiples of their size, whoever the queries are.
    #[inline(always)]
    fn block_from(&self, start: usize) -> Range<usize> {
        start..self.seen.end.min((start | (Attend::KEYS - 1)) + 1)
    }

    #[inline(always)]
    fn take_block(&mut self, block: Range<usize>, next: Range<usize>, state: *mut u8) {
        /// Further than any key of a block is from any query of a job.
        const FAR: i128 = (Attend::QUERIES + Attend::KEYS) as i128;
        let (Worker { steps, entries, stages_once, .. }, Queries { sequence, tokens, .. }) =
            (self.worker, self.queries);
        require(block.len() <= Attend::KEYS);
        let shift = tokens.start as i128 - block.start as i128;
        self.job.reach = sequence.reach.map(|reach| (reach + shift).clamp(-FAR, FAR) as i32 as f32);
        (self.job.keys, self.job.origin) = (block.len(), (sequence.position + shift) as i32 as f32);

        // What is read soonest after a block's keys is its values, unless those are staged, and then the next keys.
        let (mut value_spans, mut key_spans) = (Spans::new(), Spans::new());
        if steps.prefetches {
            let (kv, next, ahead) = match &self.lockstep {
                None => (&self.kv, next, steps.is_staged[1]),
                Some((heads, joined)) => {
                    let share = |head: usize| next.start + next.len() * (head - heads.start) / heads.len();
                    (joined, share(self.queries.head)..share(self.queries.head + 1), true)
                }
            };
            if !stages_once {
                value_spans.list(&kv[1], if ahead { &next } else { &block });
            }
            key_spans.list(&kv[0], &next);
        }
        self.job.prefetch = [value_spans.as_next_rows(), key_spans.as_next_rows()];

        let staged_keys = self.stage(0, &block);
        let staged = [staged_keys, if *stages_once { staged_keys } else { self.stage(1, &block) }];
        if steps.is_prefill {
            let [keys, values] = [self.in_one_page(0, staged[0], &block), self.in_one_page(1, staged[1], &block)];
            (self.job.phase, self.job.kv_strides) = (Phase::Block, [keys.strides[0], values.strides[0]]);
            // SAFETY: the job describes the block, whose rows the worker found readable, and the state was started.
            return unsafe { entries[0](&self.job, keys.origin(), values.origin(), state) };
        }
        for (side, phase) in [Phase::Score, Phase::Sum].into_iter().enumerate() {
            let mut addresses = RowAddresses::new();
            match staged[side] {
                Some(rows) => addresses.push(rows),
                None => self.kv[side].for_each_page(
                    &block,
                    #[inline(always)]
                    |_, rows| addresses.push(rows),
                ),
            }
            let rows = addresses.padded();
            self.job.phase = phase;
            // SAFETY: as above. Each phase reads only its own side.
            unsafe { entries[side](&self.job, rows, rows, state) };
        }
    }

    /// The rows of a block, for a routine that takes one matrix.
    #[inline(always)]
    fn in_one_page(&self, side: usize, mut staged: Option<RawMatrix<'a>>, block: &Range<usize>) -> RawMatrix<'a> {
        if staged.is_none() {
            self.kv[side].for_each_page(block, |_, rows| staged = Some(rows));
        }
        staged.filter(|rows| rows.rows() == block.len()).expect("a plan stages blocks that cross pages")
    }

    /// Copies a block of keys or values to `f32` rows, if the plan says so.
    #[inline(always)]
    fn stage(&self, side: usize, block: &Range<usize>) -> Option<RawMatrix<'a>> {
        let (call, staged) = (self.worker.call, self.worker.staged[side]?.slice(0, 0..block.len()));
        let kv = &call.kv_cache[side];
        let Some((operation, data)) = decoder(kv.format).filter(|_| kv.shape().is_quantized()) else {
            self.kv[side].for_each_page(block, |first, rows| {
                call.engine.copy(rows, staged.block(first..first + rows.rows(), 0..kv.size))
            });
            return Some(staged);
        };
        let mut addresses = RowAddresses::new();
        self.kv[side].for_each_page(block, |_, rows| addresses.push(rows));
        require(staged.cols() == kv.size);
        let job = Attend { phase: Phase::Widen, keys: block.len(), key_size: kv.size, ..self.job.clone() };
        // SAFETY: the rows are whole blocks of the routine's format, and the staged ones have no gaps.
        unsafe { call.engine.routine(operation, data)(&job, addresses.padded(), ptr::null(), staged.origin_mut()) };
        Some(staged)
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
        require(bias_columns.is_some() == steps.is_prefill);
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
