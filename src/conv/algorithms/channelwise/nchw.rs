//! On NCHW images, with vectors along their rows.

use core::ptr;

use super::pieces::Pieces;
use super::{Windows, is_channelwise};
use crate::conv::algorithms::{Plan, Planning, Row, Then};
use crate::conv::call::Call;
use crate::conv::image::{Block, COL, FLOAT, LINE};
use crate::conv::layer::{Fold, Layer};
use crate::conv::slide::Slide;
use crate::dispatch::{Applies, Blocking, Dispatcher, PlanSummary, Planner, needs};
use crate::driver::Schedules;
use crate::executor::{Scheduler, Tasks, even};
use crate::inventory::{Operation, Planes, PostOps};
use crate::tuning::{CostModel, Cycles, count};
use crate::types::DataType::F32;
use crate::types::{Result, Strides};

pub(in crate::conv::algorithms) const ROW: Row = Row { name: "channelwise-nchw", applies, cost, plan };

/// The scratch for padded rows.
const MAX_STAGED_BYTES: usize = 1 << 20;

/// A job with no strides and no post-ops, which has all that its costs and its scratch depend on.
#[inline(always)]
pub(super) fn bare_job(slides: [Slide; 2], channels: usize, is_wide: bool) -> Planes {
    let (input, output, post_ops, scratch) = (Strides::default(), Strides::default(), PostOps::NONE, ptr::null_mut());
    Planes {
        slides,
        counted: slides,
        is_wide,
        is_streamed: false,
        channels,
        input,
        output,
        weight_stride: 0,
        post_ops,
        scratch,
    }
}

/// How the routine reads a plane.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// As one window.
    Global,
    /// Where it lies, picking each vector of taps out of two.
    Picked,
    /// From a padded copy.
    Staged,
}

/// The job of whole planes, and how they are read.
#[inline(always)]
fn whole_job(planner: &Planner<'_>, Layer { slides, x, fold, .. }: &Layer) -> (Planes, Reading) {
    let job = bare_job(*slides, x.channels(), matches!(fold, Fold::Average { is_wide: true, .. }));
    let reading = if job.is_global(matches!(fold, Fold::Maximum)) {
        Reading::Global
    } else if planner.has_line_vectors() && job.has_small_squares(matches!(fold, Fold::Filters { .. })) {
        Reading::Picked
    } else {
        Reading::Staged
    };
    (job, reading)
}

/// The rows of a block, whose input stays in the nearest cache, and the scratch that the routine needs for them.
fn band(planner: &Planner<'_>, (job, reading): &(Planes, Reading)) -> (usize, usize) {
    /// Planes that are read where they lie are cut into bands so tall that the rows which two share cost little.
    const WINDOWS_IN_A_BAND: usize = 8;
    let ([down, across], budget) = (&job.slides, planner.budgets.window_rows);
    let rows = match reading {
        Reading::Global => return (1, 0),
        Reading::Picked => {
            even(down.output, (budget / FLOAT / across.input / down.stride).max(WINDOWS_IN_A_BAND * down.extent()))
        }
        // Whole tiles, and enough of them to repay the rows that two bands share.
        Reading::Staged => down
            .output
            .div_ceil(job.scratch_bytes().div_ceil(budget))
            .max(down.taps)
            .next_multiple_of(4)
            .min(down.output),
    };
    (rows, Planes { slides: [down.part(&(0..rows)), *across], ..*job }.scratch_bytes())
}

fn applies(planner: &Planner<'_>, layer @ Layer { x, y, slides: [_, across], .. }: &Layer) -> Applies {
    is_channelwise(layer)?;
    // One pixel has no stride, which only an epilogue would miss.
    let has_rows = y.has_contiguous_pixels() || y.area() == 1 && layer.packing().is_err();
    needs(x.is_contiguous(COL) && x.area() > 0 && has_rows && layer.is_whole(), "the images are not NCHW")?;
    needs((x.data, y.data) == (F32, F32) && !layer.reads_output, "it takes only f32 images, and no beta")?;
    needs(x.channels() == y.channels(), "an input channel has several outputs")?;
    needs(across.before >= 0, "the windows skip the first columns")?;
    let job = whole_job(planner, layer);
    needs(job.1 != Reading::Global || across.taps >= LINE, "a plane is less than a vector")?;
    needs(
        job.0.scratch_bytes() <= MAX_STAGED_BYTES || band(planner, &job).1 <= MAX_STAGED_BYTES,
        "the rows are too long",
    )
}

fn cost(planner: &Planner<'_>, layer @ Layer { slides: [down, across], .. }: &Layer) -> Cycles {
    let (model, (job, reading)) = (planner.model, whole_job(planner, layer));
    let (taps, in_rows) =
        (count(down.taps) * count(across.taps), |rows, cols| count(rows) * CostModel::lines(cols, FLOAT));
    let plane = match reading {
        Reading::Global => in_rows(1, across.taps) * model.copy / 2.0 + 2.0 * model.reduce,
        Reading::Staged => {
            // In multiply-adds. Only windows of 3 x 3 share their loads.
            let tap = if (down.taps, across.taps, down.dilation) == (3, 3, 1) { 1.6 } else { 2.6 };
            // In copies. Longer strides take their columns apart one at a time.
            let padding = if across.stride <= 2 { 1.25 } else { 8.0 };
            model.call
                + padding * model.copy * in_rows(down.input, across.input)
                + tap * model.multiply_add * taps * in_rows(down.output, across.output)
        }
        Reading::Picked => {
            let ((planes, width), weights) = (job.strips(), if layer.packing().is_ok() { taps } else { 0.0 });
            let rows = down.input.min(down.output.saturating_mul(down.taps));
            // Shuffles and multiply-adds have pipes of their own. A store is masked, and a weight is broadcast.
            let shuffling = model.shuffle * count(rows) * count(across.taps) + 3.0 * model.store * count(down.output);
            let multiplying = 1.5 * model.multiply_add * weights * count(down.output.max(rows / down.stride));
            let strip = 0.625 * model.call + model.copy * weights + shuffling.max(multiplying);
            strip * count(across.output.div_ceil(width)) / count(planes)
        }
    };
    count(layer.images() * layer.y.channels()) * plane
}

fn plan(&Planning { planner, layer, threads }: &Planning<'_>, _: &mut Schedules, then: Then<'_>) -> Result<()> {
    let ((rows, staged), [height, width, all, images]) = (band(planner, &whole_job(planner, layer)), layer.y.dims);
    let (channels, pieces) = (even(all, planner.budgets.window_block / (rows * width * FLOAT)), Pieces::of(layer));
    let mut tasks = Tasks::new([height, all, images], [rows, channels, 1], threads);
    tasks.split_for_threads(1, |_| true);
    let total_bytes = pieces.map_or(0, |_| Pieces::scratch_bytes(rows * width * channels));
    tasks.scratch = total_bytes + staged;
    let is_streamed = layer.y.area().saturating_mul(all) > planner.budgets.streamed_output / FLOAT;
    then(&Nchw { operation: layer.fold.operations()[1], tasks, pieces, total_bytes, is_streamed })
}

struct Nchw {
    operation: Operation,
    tasks: Tasks<3>,
    pieces: Option<Pieces>,
    /// The room for the totals of pieces, after which the routine's scratch starts.
    total_bytes: usize,
    is_streamed: bool,
}

impl Plan for Nchw {
    fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["rows", "channels", "images"], &self.tasks);
        PlanSummary::on_routine(ROW.name, dispatcher.routine(self.operation, F32), blocking)
    }

    fn run(&self, call @ Call { layer, sink, .. }: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        let [down, across] = layer.slides;
        scheduler.run(&self.tasks, |[rows, channels, images], scratch, (): &mut ()| {
            let (slides, corner) = ([down.part(&rows), across], [channels.start, rows.start * across.output]);
            let block = Block { image: images.start, area: [rows, 0..across.output], channels };
            let images = [call.x.image(block.image, block.channels.clone()), sink.output(&block)];
            let windows = &Windows::new(call, &block, slides, images);
            // A piece needs no more scratch than its window.
            let run = |part: &Windows<'_>| {
                part.planes(call.engine, self.operation, self.is_streamed, scratch.at(self.total_bytes))
            };
            self.pieces.map_or_else(|| run(windows), |pieces| pieces.run(windows, scratch, &run));
            if layer.packing().is_ok() {
                sink.finish_planes(block.image, corner, [windows.y.by_pixel().transposed(); 2], self.pieces.is_none());
            }
        })
    }
}
