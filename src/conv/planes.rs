//! Depthwise convolution and pooling with channels first, where rows are long enough to fill vectors.

use core::ptr;

use super::Layer;
use super::channelwise::{Fold, LINE};
use super::slide::Slide;
use super::tasks::{Blocks, Crew, even};
use crate::driver::{Seats, Sums};
use crate::inventory::{Ending, Operation, Planes, Strides};
use crate::{DataType, Result};

const FLOAT: usize = size_of::<f32>();
/// The padded rows that stay in the nearest cache while windows pass over them.
const STAGED_BYTES: usize = 16 << 10;
const MAX_STAGED_BYTES: usize = 1 << 20;
/// The outputs of a task.
const TASK_BYTES: usize = 128 << 10;

pub(super) struct Route<'a> {
    layer: &'a Layer<'a>,
    operation: Operation,
    weights: *const u8,
    /// For the rows of a whole task.
    job: Planes,
}

// SAFETY: the weights and the bias are only read, and each task gives the job its own scratch.
unsafe impl Sync for Route<'_> {}

/// Whether padding each plane takes less time than turning both images. Costs are about cycles for a vector.
fn is_faster(layer: &Layer<'_>) -> bool {
    const PLANE: f32 = 30.0;
    const PAD: f32 = 2.5;
    const TURN: f32 = 4.0;
    /// Windows that share their loads, and others.
    const TAP: [f32; 2] = [0.8, 1.3];
    let ([down, across], channels) = (layer.slides, layer.x.sizes.channels);
    let taps = down.taps as f32 * across.taps as f32;
    let tap = TAP[usize::from((down.taps, across.taps, down.dilation) != (3, 3, 1))];
    let in_rows = |rows: usize, cols: usize| rows as f32 * cols.div_ceil(LINE) as f32;
    let padded = PLANE + PAD * in_rows(down.input, across.input) + tap * taps * in_rows(down.output, across.output);
    let [inputs, outputs] = [layer.x.sizes, layer.sink.y.sizes].map(|sizes| sizes.area() as f32);
    let turned = TURN * (inputs + outputs) + TAP[0] * taps * outputs;
    padded * channels as f32 <= turned * channels.div_ceil(LINE) as f32
}

impl<'a> Route<'a> {
    /// The route, if it can serve a layer and is the faster one.
    pub fn new(layer: &'a Layer<'a>, fold: &Fold<'_>) -> Option<Self> {
        let (x, y, slides @ [down, across]) = (&layer.x, &layer.sink.y, layer.slides);
        let reads = x.data == DataType::F32 && x.pixel_strides.col == FLOAT as isize && across.stride <= 2;
        let writes = y.data == DataType::F32 && y.has_contiguous_pixels() && layer.sink.is_whole();
        let is_padded =
            across.taps > 0 && across.before >= 0 && x.sizes.area() > 0 && x.sizes.channels == y.sizes.channels;
        if !(reads && writes && is_padded && is_faster(layer)) || layer.sink.finisher.reads_output() {
            return None;
        }
        let (operation, weights, weight_stride, divisor) = match *fold {
            Fold::Weighted { weights, stride, .. } => (Operation::DepthwisePlanes, weights, stride as isize, 1.0),
            Fold::Maximum => (Operation::MaxPoolPlanes, ptr::null(), 0, 1.0),
            Fold::Average(counted) if counted.iter().all(Slide::has_whole_windows) => {
                (Operation::AveragePoolPlanes, ptr::null(), 0, down.taps as f32 * across.taps as f32)
            }
            Fold::Average(_) => return None,
        };
        let mut job = Planes {
            channels: 1,
            input_size: x.sizes.pixels,
            output_size: y.sizes.pixels,
            taps: slides.map(|slide| slide.taps),
            strides: slides.map(|slide| slide.stride),
            dilations: slides.map(|slide| slide.dilation),
            before: slides.map(|slide| slide.before),
            input: Strides { row: x.channel_stride, col: x.pixel_strides.row },
            output: Strides { row: y.channel_stride, col: y.pixel_strides.row },
            weight_stride,
            ending: Ending { divisor, ..Ending::NONE },
            scratch: ptr::null_mut(),
        };
        // Whole tiles, and enough of them to repay the rows that two bands share.
        let bands = job.scratch_bytes().div_ceil(STAGED_BYTES);
        job.output_size[0] = down.output.div_ceil(bands).max(down.taps).next_multiple_of(4).min(down.output);
        (job.scratch_bytes() <= MAX_STAGED_BYTES).then_some(Self { layer, operation, weights, job })
    }

    /// # Safety
    /// As for [`channelwise::run`](super::channelwise::run).
    pub unsafe fn run(&self, crew: Crew<'_>, seats: &mut Seats) -> Result<()> {
        let (sizes, [rows, width]) = (self.layer.sink.y.sizes, self.job.output_size);
        let channels = even(sizes.channels, TASK_BYTES / (rows * width * FLOAT));
        let mut blocks = Blocks([(sizes.pixels[0], rows), (sizes.channels, channels), (sizes.images, 1)]);
        while crew.wants_more(&blocks) && blocks.0[1].1 > 1 {
            blocks.0[1].1 = blocks.0[1].1.div_ceil(2);
        }
        crew.run(seats, blocks, self.job.scratch_bytes(), |[rows, channels, images], scratch, (): &mut ()| {
            let Self { layer: Layer { x, sink, .. }, operation, weights, mut job } = *self;
            (job.channels, job.output_size[0], job.scratch) = (channels.len(), rows.len(), scratch);
            job.before[0] -= (rows.start * job.strides[0]) as isize;
            job.ending = Ending { divisor: job.ending.divisor, ..sink.ending(channels.start) };
            let (input, output) =
                (x.at(images.start, channels.start, [0, 0]), sink.y.at(images.start, channels.start, [rows.start, 0]));
            let (weights, pixels) =
                (weights.wrapping_add(channels.start * FLOAT), rows.start * width..rows.end * width);
            // SAFETY: the block lies within the output, and is this thread's alone, as is the scratch.
            unsafe {
                sink.finisher.engine.routine(operation, DataType::F32)(&job, input, weights, output);
                sink.finish_by_channel(
                    &Sums::new(images.start, channels, pixels, (output, job.output.row), output),
                    true,
                );
            }
        })
    }
}
