//! The loops inside a task.

use core::ops::Range;

use super::sections::Section;
use super::{Blocks, Call, Geometry, JobOptions, Multiplier, Operands, Schedule, Wanted};
use crate::engine::Engine;
use crate::epilogue::Sums;
use crate::executor::{Scheduler, pieces};
use crate::inventory::{Upcoming, div_rem};
use crate::types::Result;
use crate::view::{RawMatrix, RawWeights, Room};

/// A block's matrix, its first row and its first depth. An array would be compared by wide loads, which stall.
type Name = (usize, usize, usize);

/// Names what a thread's earlier tasks left in its scratch, which the next often needs too.
#[derive(Default)]
pub(crate) struct Held {
    extracted: Option<Name>,
    staged: Option<Name>,
    gathered: Option<Name>,
}

/// Whether a block is yet to be made. From now on it counts as held.
fn replace(held: &mut Option<Name>, wanted: Name) -> bool {
    held.replace(wanted) != Some(wanted)
}

/// The loop nest of one call.
#[derive(Clone, Copy)]
pub(crate) struct Nest<'a> {
    engine: &'a Engine,
    schedule: &'a Schedule,
    blocks: &'a Blocks,
    call: &'a dyn Call,
}

/// The outputs that one thread computes in one go, and its scratch.
struct Task<'a> {
    item: usize,
    tokens: Range<usize>,
    features: Range<usize>,
    operands: &'a Operands<'a>,
    room: Room<'a>,
}

impl<'a> Nest<'a> {
    #[inline]
    pub fn new(engine: &'a Engine, schedule: &'a Schedule, blocks: &'a Blocks, call: &'a dyn Call) -> Self {
        Self { engine, schedule, blocks, call }
    }

    /// Runs all its tasks.
    pub fn run(&self, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.blocks.tasks, |block, room, held| self.run_task(block, room, held))
    }

    pub fn run_task(&self, [features, tokens, items]: [Range<usize>; 3], room: Room<'_>, held: &mut Held) {
        let (Self { schedule, blocks, call, .. }, item) = (*self, items.start);
        let (multiplier, k) = (Multiplier::new(self.engine, schedule), schedule.geometry.k);
        // Only convolution gathers, and other builds are spared the code.
        let gather = if cfg!(feature = "convolution") { call.gather() } else { None };
        let (bias, workspace) = (call.bias(item).of(features.clone()), room.at(blocks.workspace));
        let task = Task { item, tokens, features, operands: &call.operands(item), room };
        if k == 0 {
            return self.finish_zeros(task);
        }
        let all_weights = task.operands.weights.of_features(task.features.clone());
        for depth in pieces(0..k, schedule.segment) {
            let name = (task.operands.weights.origin().addr(), task.features.start, depth.start);
            let weights =
                multiplier.extracted(all_weights.of_depths(depth.clone()), room, || replace(&mut held.extracted, name));
            let activations = if gather.is_none() { self.activations(&task, &depth, held) } else { RawMatrix::EMPTY };
            let (is_last, prefetch) = (depth.end == k, self.prefetch_hint(&task, &depth));
            let at_once = if is_last || gather.is_some() { blocks.hot_tokens } else { task.tokens.len() };
            for rows in pieces(0..task.tokens.len(), at_once) {
                let activations = match gather {
                    None => activations.slice(0, rows.clone()),
                    Some(gather) => {
                        let (first, is_new) =
                            (task.tokens.start, replace(&mut held.gathered, (item, task.tokens.start, 0)));
                        let (task, tokens) = (task.tokens.clone(), first + rows.start..first + rows.end);
                        gather.rows(&Wanted { item, task, is_new, tokens, depth: depth.clone() }, workspace)
                    }
                };
                let accumulate = depth.start > 0 || blocks.accumulates;
                let options = JobOptions { accumulate, bias, prefetch: prefetch.from(0, rows.start) };
                let mut block = self.block(&task, &rows);
                multiplier.multiply(weights, activations, block.sums, options);
                if let Some((section, totals)) = self.section_ending_at(depth.end).zip(blocks.totals) {
                    let (room, sums) = (room.at(totals.offset + rows.start * totals.stride), block.sums);
                    section.end(sums, room.rows(sums.data, sums.dims, totals.stride));
                }
                if is_last {
                    call.finish(&mut block, workspace);
                }
            }
        }
    }

    /// With no depth the sums are zero, and the epilogue still applies.
    #[cold]
    fn finish_zeros(&self, task: Task<'_>) {
        for rows in pieces(0..task.tokens.len(), self.blocks.hot_tokens) {
            let mut block = self.block(&task, &rows);
            block.sums.fill(0);
            self.call.finish(&mut block, task.room.at(self.blocks.workspace));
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

    /// What kernels should prefetch: the weights that most likely come after the task's at these depths.
    #[inline(always)]
    fn prefetch_hint(&self, task: &Task<'_>, depth: &Range<usize>) -> Upcoming {
        let Geometry { m, k, .. } = self.schedule.geometry;
        let (feature, depth) = if depth.end < k { (task.features.start, depth.end) } else { (task.features.end, 0) };
        if feature == m || self.blocks.prefetch_share == 0 {
            return Upcoming::default();
        }
        task.operands.weights.of_features(feature..m).of_depths(depth..k).prefetched(self.blocks.prefetch_share)
    }

    /// The task's activations at these depths, as the kernel reads them.
    #[inline(always)]
    fn activations<'t>(&self, task: &Task<'t>, depth: &Range<usize>, held: &mut Held) -> RawMatrix<'t> {
        let (all, form, k) =
            (task.operands.activations, self.schedule.choice.kernel.activations, self.schedule.geometry.k);
        let (own, bytes) = (all.slice(0, task.tokens.clone()), form.bytes(depth.len()));
        let Some(staged) = self.blocks.activations else {
            let start = form.bytes(depth.start);
            return own.slice(1, if all.data.is_byte() { start..start + bytes } else { depth.clone() });
        };
        // Whatever follows a row can stand for its padding, since that of the weights is zeros.
        if cfg!(feature = "conversions") && self.schedule.lacks_only_padding() {
            let first = task.tokens.start * k + depth.start;
            if depth.start + bytes <= k {
                return own.slice(1, depth.start..depth.start + bytes);
            } else if all.is_joinable(0, 1) && first + (own.rows() - 1) * k + bytes <= all.rows() * k {
                return all.joined(0, 1).slice(1, first..all.rows() * k).runs(0, 1, own.rows(), k, bytes);
            }
        }

        let window = self.blocks.window;
        let start = depth.start - div_rem(depth.start, window).1;
        let (source, room) = (own.slice(1, start..k.min(start + window)), task.room.at(staged.offset));
        let stride = form.tight_stride(source.cols()).unwrap_or(staged.stride);
        if replace(&mut held.staged, (all.origin().addr(), task.tokens.start, start)) {
            self.engine.stage(source, form, room, stride);
        }
        room.at(form.bytes(depth.start - start)).rows(crate::types::DataType::U8, [own.rows(), bytes], stride)
    }

    /// The sums and the outputs of some of the task's rows.
    #[inline(always)]
    fn block<'t>(&self, task: &Task<'t>, rows: &Range<usize>) -> Sums<'t> {
        let (first, data) = (task.tokens.start + rows.start, self.schedule.choice.kernel.accumulator);
        let output = match task.operands.output {
            output if output.is_empty() => output,
            output => output.block(first..first + rows.len(), task.features.clone()),
        };
        let sums = match self.blocks.sums {
            None => output.cast(data),
            Some(staged) => {
                // With one segment no sums outlive their epilogue, so the same rows serve again.
                let row = if self.schedule.geometry.k > self.schedule.segment { rows.start } else { 0 };
                let room = task.room.at(staged.offset + row * staged.stride);
                room.rows(data, [rows.len(), task.features.len()], staged.stride)
            }
        };
        Sums { item: task.item, corner: [first, task.features.start], is_transposed: false, sums, output }
    }
}

impl RawWeights<'_> {
    /// The hint with which each token prefetches this many bytes of each of these panels.
    pub fn prefetched(&self, share: usize) -> Upcoming {
        Upcoming {
            address: self.origin().addr(),
            panel_stride: self.strides.offset(self.layout.panel_width(), 0),
            share,
        }
    }
}
