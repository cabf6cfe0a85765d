//! One thread's part: the loops inside a task.

use core::ops::Range;
use core::ptr;

use super::blocking::Blocking;
use super::calls::KernelCall;
use super::sections::Section;
use super::{Call, Gather, Geometry, Operands, Schedule, Sums, Unstaged, Wanted};
use crate::Engine;
use crate::inventory::{Extraction, Job, Strides, Upcoming, div_rem};

/// The outputs that one thread computes in one go.
struct Task {
    item: usize,
    tokens: Range<usize>,
    features: Range<usize>,
    operands: Operands,
}

/// Names a block that is in scratch: its matrix, its first row and its first depth.
type Held = Option<(*const u8, usize, usize)>;

pub(super) struct Worker<'a> {
    engine: &'a Engine,
    schedule: &'a Schedule,
    blocking: &'a Blocking,
    call: &'a dyn Call,
    gather: Option<&'a dyn Gather>,
    scratch: *mut u8,
    /// What an earlier task of this call left in scratch, which the next often needs too.
    extracted: Held,
    staged: Held,
    /// The item and the first token of the latest task that was gathered for.
    gathered: Option<(usize, usize)>,
}

/// `0..total` in pieces of `step`.
fn pieces(total: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = move |start: usize| (start < total).then(|| start..total.min(start + step));
    core::iter::successors(piece(0), move |previous| piece(previous.end))
}

impl<'a> Worker<'a> {
    pub fn new(
        engine: &'a Engine,
        schedule: &'a Schedule,
        blocking: &'a Blocking,
        call: &'a dyn Call,
        scratch: *mut u8,
    ) -> Self {
        Self {
            engine,
            schedule,
            blocking,
            call,
            gather: call.gather(),
            scratch,
            extracted: None,
            staged: None,
            gathered: None,
        }
    }

    /// # Safety
    /// As for [`run`](super::run). The scratch must be as large as the blocking says, and no other thread may have it
    /// or this task.
    pub unsafe fn run(&mut self, index: usize) {
        let task = self.task(index);
        let (schedule, kernel) = (self.schedule, self.schedule.choice.kernel);
        let (k, bias) = (schedule.geometry.k, self.call.bias(task.item).from(task.features.start));
        let is_in_place = self.blocking.scratch.activations.is_none() && self.gather.is_none();
        let activation_step =
            if is_in_place { schedule.geometry.activations.col } else { kernel.activations.quant_size() as isize };
        // SAFETY: every range below lies within the task, and the task within the product.
        unsafe {
            for depth in pieces(k, schedule.segment) {
                let (weights, weight_strides) = self.weights(&task, &depth);
                let (first_row, stride) = self.activations(&task, &depth);
                let (last, hint) = (depth.end == k, self.prefetch_hint(&task, &depth));
                let at_once = if last || self.gather.is_some() { self.blocking.hot_tokens } else { task.tokens.len() };
                for rows in pieces(task.tokens.len(), at_once) {
                    let block = self.block(&task, &rows);
                    let (activations, activation_stride) = match self.gather {
                        Some(gather) => self.gather_rows(gather, &task, &block, &depth),
                        None => (first_row.offset(rows.start as isize * stride), stride),
                    };
                    let job = Job {
                        depth: depth.len(),
                        features: task.features.len(),
                        tokens: rows.len(),
                        weight_stride: kernel.packing.kernel_stride(weight_strides),
                        activation_stride,
                        activation_step,
                        sum_stride: block.sum_stride,
                        accumulate: depth.start > 0 || self.call.accumulates(),
                        block: schedule.kernel_block(),
                        bias,
                        upcoming: hint.from(0, rows.start),
                    };
                    for call in KernelCall::covering(kernel, schedule.tiles, job, weight_strides) {
                        call.run(Operands { weights, activations, output: block.sums });
                    }
                    if let Some((section, totals)) = self.section_ending_at(depth.end).zip(self.blocking.scratch.totals)
                    {
                        let first = self.scratch.add(totals.offset + rows.start * totals.stride);
                        section.end(kernel.accumulator, &block, first, totals.stride);
                    }
                    if last {
                        self.call.finish(&block);
                    }
                }
            }
            if k == 0 {
                self.finish_empty_sums(&task);
            }
        }
    }

    /// Nothing within a section, or if the product has only one.
    fn section_ending_at(&self, depth: usize) -> Option<Section> {
        match self.schedule.section? {
            _ if depth == self.schedule.geometry.k => Some(Section::Last),
            section if depth == section => Some(Section::First),
            section => depth.is_multiple_of(section).then_some(Section::Middle),
        }
    }

    /// Tasks that follow one another share their tokens, and so their staged activations.
    fn task(&self, index: usize) -> Task {
        let (blocking, geometry) = (self.blocking, &self.schedule.geometry);
        let (row, column) = div_rem(index, blocking.feature_blocks);
        let (item, row) = div_rem(row, blocking.token_blocks);
        let piece = |index: usize, size: usize, total: usize| index * size..total.min((index + 1) * size);
        Task {
            item,
            tokens: piece(row, blocking.tokens, geometry.n),
            features: piece(column, blocking.features, geometry.m),
            operands: self.call.operands(item),
        }
    }

    /// The task's weights at these depths, in the kernel's layout.
    unsafe fn weights(&mut self, task: &Task, depth: &Range<usize>) -> (*const u8, Strides) {
        let Geometry { weights: strides, block, .. } = self.schedule.geometry;
        let (first_block, _) = div_rem(depth.start, block.depth.into());
        let source = task.operands.weights.wrapping_offset(strides.offset(task.features.start, first_block));
        let Some(extract) = self.schedule.extract else { return (source, strides) };

        let panels = self.schedule.choice.kernel.packing;
        let wanted = Some((task.operands.weights, task.features.start, depth.start));
        if core::mem::replace(&mut self.extracted, wanted) != wanted {
            let panel_width = panels.panel_width();
            let job = Extraction { features: task.features.len(), depth: depth.len(), strides, panel_width, block };
            // SAFETY: scratch starts with room for one block of panels.
            unsafe { extract(&job, source, ptr::null(), self.scratch) };
        }
        (self.scratch, panels.packed_strides(panels.block(), depth.len()))
    }

    /// What kernels should prefetch: the weights that most likely come after the task's at these depths.
    fn prefetch_hint(&self, task: &Task, depth: &Range<usize>) -> Upcoming {
        let Geometry { m, k, layout, weights: strides, block, .. } = self.schedule.geometry;
        let (feature, depth) = if depth.end < k { (task.features.start, depth.end) } else { (task.features.end, 0) };
        if feature == m || self.blocking.prefetch_share == 0 {
            return Upcoming::default();
        }
        let address = task.operands.weights.wrapping_offset(strides.offset(feature, depth / usize::from(block.depth)));
        Upcoming {
            address: address.addr(),
            panel_stride: strides.offset(layout.panel_width(), 0),
            share: self.blocking.prefetch_share,
        }
    }

    /// The task's activations at these depths, as the kernel reads them, and the stride between tokens.
    unsafe fn activations(&mut self, task: &Task, depth: &Range<usize>) -> (*const u8, isize) {
        let (geometry, form) = (&self.schedule.geometry, self.schedule.choice.kernel.activations);
        let first_token = task.operands.activations.wrapping_offset(geometry.activations.offset(task.tokens.start, 0));
        let has_no_gaps = geometry.activations.row == geometry.k as isize;
        let following =
            geometry.k - depth.end + if has_no_gaps { (geometry.n - task.tokens.end) * geometry.k } else { 0 };
        let is_in_place = self.schedule.lacks_only_padding() && depth.len() + following >= form.bytes(depth.len());
        let Some(staged) = self.blocking.scratch.activations.filter(|_| !is_in_place) else {
            let skipped = match geometry.activation_form == Some(form) {
                true => form.bytes(depth.start) as isize,
                false => geometry.activations.offset(0, depth.start),
            };
            return (first_token.wrapping_offset(skipped), geometry.activations.row);
        };

        let window = self.blocking.scratch.window;
        let (start, rows) = (depth.start - div_rem(depth.start, window).1, self.scratch.wrapping_add(staged.offset));
        let (wanted, length) =
            (Some((task.operands.activations, task.tokens.start, start)), window.min(geometry.k - start));
        let stride = form.tight_stride(length).unwrap_or(staged.stride);
        if core::mem::replace(&mut self.staged, wanted) != wanted {
            let source = Unstaged {
                origin: first_token.wrapping_offset(geometry.activations.offset(0, start)),
                data: geometry.activation_type,
                strides: geometry.activations,
                tokens: task.tokens.len(),
                depth: length,
            };
            // SAFETY: scratch has a row of one window for each of the task's tokens.
            unsafe { source.stage(self.engine, form, rows, stride) };
        }
        (rows.wrapping_add(form.bytes(depth.start - start)), stride as isize)
    }

    /// A block's activations at these depths, from a call that gathers them.
    unsafe fn gather_rows(
        &mut self,
        gather: &dyn Gather,
        task: &Task,
        block: &Sums,
        depth: &Range<usize>,
    ) -> (*const u8, isize) {
        let is_new = self.gathered.replace((task.item, task.tokens.start)) != Some((task.item, task.tokens.start));
        let (tokens, workspace) = (block.tokens.clone(), block.workspace.cast_mut());
        // SAFETY: the blocking keeps within the gather's capacity, and sets its workspace aside.
        unsafe { gather.rows(&Wanted { item: task.item, task: &task.tokens, is_new, tokens, depth, workspace }) }
    }

    /// Where the sums and outputs of some of the task's rows are.
    fn block(&self, task: &Task, rows: &Range<usize>) -> Sums {
        let geometry = &self.schedule.geometry;
        let tokens = task.tokens.start + rows.start..task.tokens.start + rows.end;
        let output = task.operands.output.wrapping_offset(geometry.output.offset(tokens.start, task.features.start));
        let (sums, sum_stride) = match self.blocking.scratch.sums {
            None => (output, geometry.output.row),
            Some(staged) => {
                // With one segment no sums outlive their epilogue, so the same rows serve again.
                let row = if geometry.k > self.schedule.segment { rows.start } else { 0 };
                (self.scratch.wrapping_add(staged.offset + row * staged.stride), staged.stride as isize)
            }
        };
        let workspace = self.scratch.wrapping_add(self.blocking.scratch.workspace);
        Sums { item: task.item, tokens, features: task.features.clone(), sums, sum_stride, output, workspace }
    }

    /// With no depth the sums are zero, and the epilogue still applies.
    unsafe fn finish_empty_sums(&self, task: &Task) {
        let row_bytes = task.features.len() * self.schedule.choice.kernel.accumulator.size();
        for rows in pieces(task.tokens.len(), self.blocking.hot_tokens) {
            let block = self.block(task, &rows);
            // SAFETY: the block has these rows, and zero bytes are a zero of every type.
            unsafe {
                for row in 0..rows.len() as isize {
                    block.sums.offset(row * block.sum_stride).write_bytes(0, row_bytes);
                }
                self.call.finish(&block);
            }
        }
    }
}
