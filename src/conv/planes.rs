//! Depthwise convolution and pooling on NCHW images, whose rows are long enough to fill vectors.

use core::ptr;

use super::Layer;
use super::channelwise::{Fold, LINE, has_wide_vectors};
use super::image::Sizes;
use super::pieces::Pieces;
use super::tasks::{Blocks, Scheduler, even};
use crate::driver::{Sums, WorkerStates};
use crate::inventory::{Operation, Planes, PostOps, Strides};
use crate::{DataType, Result};

const FLOAT: usize = size_of::<f32>();
/// The padded rows that stay in the nearest cache while windows pass over them.
const STAGED_BYTES: usize = 16 << 10;
const MAX_STAGED_BYTES: usize = 1 << 20;
/// Planes that are read where they lie are cut into bands so tall that the rows which two share cost little.
const WINDOWS_IN_A_BAND: usize = 8;
/// A larger output is taken to be in no cache.
const STREAMED_BYTES: usize = 4 << 20;
/// The outputs of a task.
const TASK_BYTES: usize = 128 << 10;

pub(super) struct PlanesAlgorithm<'a> {
    layer: &'a Layer<'a>,
    pieces: Option<Pieces>,
    operation: Operation,
    weights: *const u8,
    /// For a whole plane.
    job: Planes,
    /// Those of a task.
    rows: usize,
    scratch_bytes: usize,
}

// SAFETY: the weights and the bias are only read, and each task gives the job its own scratch.
unsafe impl Sync for PlanesAlgorithm<'_> {}

/// The cost of the alternative: transposing to NHWC and back, with vectors across the channels. This cost and the two
/// below are about cycles for each channel.
fn cost_of_transposing(layer: &Layer<'_>) -> f32 {
    const TRANSPOSE: f32 = 4.8;
    const TAP: f32 = 0.6;
    let ([down, across], channels) = (layer.slides, layer.x.sizes.channels);
    let [inputs, outputs] = [layer.x.sizes, layer.sink.y.sizes].map(|sizes| sizes.area() as f32);
    let vector = TRANSPOSE * (inputs + outputs)
        + TAP * down.taps.min(down.input) as f32 * across.taps.min(across.input) as f32 * outputs;
    vector * channels.div_ceil(LINE) as f32 / channels as f32
}

fn cost_of_staging(job: &Planes) -> f32 {
    const PLANE: f32 = 30.0;
    const PAD: f32 = 2.5;
    /// Windows that share their loads, and others.
    const TAP: [f32; 2] = [0.8, 1.3];
    let [down, across] = job.slides;
    let tap = TAP[usize::from((down.taps, across.taps, down.dilation) != (3, 3, 1))];
    let in_rows = |rows: usize, cols: usize| rows as f32 * cols.div_ceil(LINE) as f32;
    let taps = down.taps as f32 * across.taps as f32;
    let pad = if across.stride <= 2 { PAD } else { LINE as f32 };
    PLANE + pad * in_rows(down.input, across.input) + tap * taps * in_rows(down.output, across.output)
}

fn cost_of_squares(job: &Planes) -> f32 {
    const STRIP: f32 = 20.0;
    const WEIGHT: f32 = 2.0;
    const PICK: f32 = 1.6;
    const TAP: f32 = 0.75;
    const STORE: f32 = 3.0;
    let ([down, across], (planes, width)) = (job.slides, job.strips());
    let weights = if job.weight_stride == 0 { 0 } else { down.taps * across.taps };
    let rows = down.input.min(down.output.saturating_mul(down.taps));
    let shuffling = PICK * rows as f32 * across.taps as f32 + STORE * down.output as f32;
    let multiplying = TAP * weights as f32 * down.output.max(rows / down.stride) as f32;
    (STRIP + WEIGHT * weights as f32 + shuffling.max(multiplying)) * across.output.div_ceil(width) as f32
        / planes as f32
}

impl<'a> PlanesAlgorithm<'a> {
    /// The algorithm, if it can serve a layer and is faster than transposing to NHWC and back.
    pub fn new(layer: &'a Layer<'a>, fold: &Fold<'_>) -> Option<Self> {
        use Operation::*;
        let (x, y, slides @ [down, across]) = (&layer.x, &layer.sink.y, layer.slides);
        let reads = x.data == DataType::F32 && x.pixel_strides.col == FLOAT as isize && x.sizes.area() > 0;
        // One pixel has no stride, which only an epilogue would miss.
        let has_rows = y.has_contiguous_pixels() || y.sizes.area() == 1 && !matches!(fold, Fold::Weighted { .. });
        let writes =
            y.data == DataType::F32 && has_rows && layer.sink.is_whole() && !layer.sink.finisher.reads_output();
        if !(reads && writes && across.taps > 0 && across.before >= 0 && x.sizes.channels == y.sizes.channels) {
            return None;
        }
        let mut job = Planes {
            slides,
            counted: slides,
            is_wide: false,
            is_streamed: y.sizes.area().saturating_mul(y.sizes.channels) > STREAMED_BYTES / FLOAT,
            channels: x.sizes.channels,
            input: Strides { row: x.channel_stride, col: x.pixel_strides.row },
            output: Strides { row: y.channel_stride, col: y.pixel_strides.row },
            weight_stride: 0,
            post_ops: PostOps::NONE,
            scratch: ptr::null_mut(),
        };
        let (operation, weights) = match *fold {
            Fold::Weighted { weights, stride, .. } => {
                job.weight_stride = stride as isize;
                (DepthwisePlanes, weights)
            }
            Fold::Maximum => (MaxPoolPlanes, ptr::null()),
            Fold::Average { counted, is_wide, .. } => {
                (job.counted, job.is_wide) = (counted, is_wide);
                (AveragePoolPlanes, ptr::null())
            }
        };
        let pieces = fold.pieces(layer);
        if job.is_global(operation == MaxPoolPlanes) {
            return (across.taps >= LINE).then_some(Self {
                layer,
                pieces,
                operation,
                weights,
                job,
                rows: 1,
                scratch_bytes: 0,
            });
        }
        let picks = has_wide_vectors(layer) && job.has_small_squares(operation == DepthwisePlanes);
        if (if picks { cost_of_squares(&job) } else { cost_of_staging(&job) }) > cost_of_transposing(layer) {
            return None;
        }
        let rows = if picks {
            let cached = STAGED_BYTES / FLOAT / across.input / down.stride;
            even(down.output, cached.max(WINDOWS_IN_A_BAND * down.extent()))
        } else {
            // Whole tiles, and enough of them to repay the rows that two bands share.
            let bands = job.scratch_bytes().div_ceil(STAGED_BYTES);
            down.output.div_ceil(bands).max(down.taps).next_multiple_of(4).min(down.output)
        };
        let scratch_bytes = Planes { slides: [down.part(&(0..rows)), across], ..job }.scratch_bytes();
        (scratch_bytes <= MAX_STAGED_BYTES).then_some(Self {
            layer,
            pieces,
            operation,
            weights,
            job,
            rows,
            scratch_bytes,
        })
    }

    /// # Safety
    /// As for [`channelwise::run`](super::channelwise::run).
    pub unsafe fn run(&self, scheduler: Scheduler<'_>, workers: &mut WorkerStates) -> Result<()> {
        let sizes @ Sizes { pixels: [height, width], .. } = self.layer.sink.y.sizes;
        let channels = even(sizes.channels, TASK_BYTES / (self.rows * width * FLOAT));
        let mut blocks = Blocks([(height, self.rows), (sizes.channels, channels), (sizes.images, 1)]);
        while scheduler.wants_more(&blocks) && blocks.0[1].1 > 1 {
            blocks.0[1].1 = blocks.0[1].1.div_ceil(2);
        }
        let total_bytes = self.pieces.map_or(0, |_| Pieces::scratch_bytes(self.rows * width * channels));
        scheduler.run(
            workers,
            blocks,
            total_bytes + self.scratch_bytes,
            |[rows, channels, images], totals, (): &mut ()| {
                let Self { layer: Layer { x, sink, .. }, pieces, operation, weights, mut job, .. } = *self;
                (job.slides[0], job.counted[0]) = (job.slides[0].part(&rows), job.counted[0].part(&rows));
                (job.channels, job.scratch) = (channels.len(), totals.wrapping_add(total_bytes));
                job.post_ops = sink.post_ops(channels.start);
                let input = |pixel| x.at(images.start, channels.start, pixel);
                let output = sink.y.at(images.start, channels.start, [rows.start, 0]);
                let routine = sink.finisher.engine.routine(operation, DataType::F32);
                let (weights, pixels) =
                    (weights.wrapping_add(channels.start * FLOAT), rows.start * width..rows.end * width);
                // SAFETY: the block lies within the output, and is this thread's alone, as is the scratch.
                unsafe {
                    if let Some(pieces) = pieces {
                        let y = sink.y.from(images.start, channels.start).cropped(&[rows, 0..width], channels.len());
                        let counted = (operation == Operation::AveragePoolPlanes).then_some(job.counted);
                        // A piece needs no more scratch than its window.
                        pieces.run(job.slides, counted, (&y, totals.cast()), &|piece| {
                            let job =
                                Planes { slides: piece.slides, counted: piece.slides, post_ops: PostOps::NONE, ..job };
                            let weights = weights.wrapping_offset(piece.first_tap as isize * job.weight_stride);
                            routine(&job, input(piece.first_input), weights, output);
                        });
                    } else {
                        routine(&job, input([0, 0]), weights, output);
                    }
                    sink.finish_by_channel(
                        &Sums::new(images.start, channels, pixels, (output, job.output.row), output),
                        pieces.is_none(),
                    );
                }
            },
        )
    }
}
