//! Winograd's F(2 x 2, 3 x 3): each tile of four outputs takes 16 products of channels, where its windows have 36.
//!
//! A block of tiles is transformed into 16 matrices. Each is multiplied by its own weights, and the 16 matrices of sums
//! are transformed into outputs.

use core::ops::Range;
use core::ptr;

use super::groups::PANEL;
use super::sink::Block;
use super::tasks::{Blocks, Held, Scheduler, even};
use super::{Layer, dense};
use crate::driver::{Geometry, Operands, Schedule, staged_stride};
use crate::inventory::{Form, Job, Operation, PostOps, Strides, Winograd};
use crate::{DataType, Executor, PackedWeights, Result, Scratch};

pub(super) const MATRICES: usize = 16;
/// The channels of a group, in and out, for which this is faster than windows. Each sum is then one segment.
pub(super) const CHANNELS: Range<usize> = 16..4096;

const FLOAT: usize = size_of::<f32>();
/// The tiles of a block: enough to repay reading the weights, and few enough for their matrices to stay in cache.
const TILES: usize = 112;
const MAX_INPUT_BYTES: usize = 2 << 20;
/// The filters of a block.
const FILTERS: usize = 64;
/// The products of channels that take a few microseconds.
const WORK_PER_THREAD: usize = 1 << 16;

/// A filter's weights for one input channel, transformed. They are rounded once.
pub(super) fn transform(taps: [[f32; 3]; 3]) -> [[f32; 4]; 4] {
    let spread = |[a, b, c]: [f64; 3]| [a, (a + b + c) / 2.0, (a - b + c) / 2.0, c];
    let rows = taps.map(|row| spread(row.map(f64::from)));
    let columns: [_; 4] = core::array::from_fn(|col| spread(rows.map(|row| row[col])));
    core::array::from_fn(|row| columns.map(|column| column[row] as f32))
}

struct WinogradAlgorithm<'a> {
    layer: &'a Layer<'a>,
    groups: &'a [PackedWeights],
    schedule: &'a Schedule,
    /// Of one group.
    outputs: usize,
    /// The matrices of inputs, with which scratch starts, and those of sums.
    inputs: Strides,
    sums: Strides,
    /// Where the sums, a slab of the output and a band of the input start.
    offsets: [usize; 3],
}

/// # Safety
/// The layer must fit the filters of these groups, which have 3 x 3 taps, no stride and no dilation.
pub(super) unsafe fn run(
    layer: &Layer<'_>,
    groups: &[PackedWeights],
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let (sizes, depth) = (layer.sink.y.sizes, groups[0].depth());
    let ([height, width], outputs) = (sizes.pixels.map(|length| length.div_ceil(2)), sizes.channels / groups.len());
    let most = TILES.min(MAX_INPUT_BYTES / (MATRICES * depth * FLOAT));
    let cols = even(width, most);
    let (rows, filters) = (even(height, most / cols), even(outputs, FILTERS).next_multiple_of(PANEL));
    let mut blocks = Blocks([(outputs, filters), (width, cols), (height, rows), (sizes.images * groups.len(), 1)]);
    let scheduler = Scheduler::new(executor, &[sizes.images, height, width, depth, sizes.channels], WORK_PER_THREAD);
    while scheduler.wants_more(&blocks) && blocks.0[2].1 * cols > TILES / 2 && blocks.0[2].1 > 1 {
        blocks.0[2].1 = blocks.0[2].1.div_ceil(2);
    }
    let (rows, tiles) = (blocks.0[2].1, blocks.0[2].1 * cols);

    let [inputs, sums] = [depth, filters].map(|channels| {
        let row = staged_stride(channels * FLOAT);
        Strides { row: staged_stride(tiles * row) as isize, col: row as isize }
    });
    let geometry = Geometry {
        m: filters.min(outputs),
        n: tiles,
        activation_form: Some(Form::F32),
        activations: Strides { row: inputs.col, col: FLOAT as isize },
        output: Strides { row: sums.col, col: FLOAT as isize },
        ..dense::geometry(&groups[0])
    };
    let (schedule, workers) = dense::plain_schedule(layer, &geometry, scratch)?;
    let first_sum = MATRICES * inputs.row as usize;
    let slab = first_sum + MATRICES * sums.row as usize;
    let band = slab + 4 * tiles * filters * FLOAT;
    let bytes =
        band + if layer.x.has_contiguous_channels() { 0 } else { (2 * rows + 2) * (2 * cols + 2) * depth * FLOAT };
    let algorithm =
        WinogradAlgorithm { layer, groups, schedule, outputs, inputs, sums, offsets: [first_sum, slab, band] };
    // SAFETY: each block is one thread's alone, as is the scratch, which has room for any.
    scheduler.run(workers, blocks, bytes, |block, scratch, held| unsafe { algorithm.run(block, scratch, held) })
}

impl WinogradAlgorithm<'_> {
    unsafe fn run(&self, [filters, cols, rows, items]: [Range<usize>; 4], scratch: *mut u8, held: &mut Held) {
        let Layer { x, slides, sink, .. } = self.layer;
        let (image, group) = (items.start / self.groups.len(), items.start % self.groups.len());
        let (engine, weights) = (sink.finisher.engine, &self.groups[group]);
        let [sums, slab, band] = self.offsets.map(|offset| scratch.wrapping_add(offset));
        let (tiles, first) = ([rows.len(), cols.len()], [rows.start, cols.start]);
        let area = [0, 1].map(|axis| 2 * first[axis]..slides[axis].output.min(2 * (first[axis] + tiles[axis])));
        let corner = area.each_ref().map(|pixels| pixels.start as isize);

        if held.replace(items.start, &area) {
            let (depth, band) = (weights.depth(), (!x.has_contiguous_channels()).then_some(band));
            let corner = [0, 1].map(|axis| corner[axis] - slides[axis].before);
            let size = [0, 1].map(|axis| slides[axis].reach(&area[axis]).end);
            // SAFETY: the tiles read only their reach, which lies within the image.
            unsafe {
                let x = self.layer.input_of(image, group * depth..(group + 1) * depth, &area, band, true);
                let (image, matrices, post_ops) = (x.pixel_strides, self.inputs, PostOps::NONE);
                let job = Winograd { tiles, corner, size, channels: depth, image, matrices, post_ops };
                engine.routine(Operation::WinogradInput, DataType::F32)(&job, x.at(0, 0, [0, 0]), ptr::null(), scratch);
            }
        }

        let channels = group * self.outputs + filters.start..group * self.outputs + filters.end;
        let y = sink.place_for_sums(image, &channels, &area, slab);
        let job = Winograd {
            tiles,
            corner,
            size: sink.y.sizes.pixels,
            channels: channels.len(),
            image: y.pixel_strides,
            matrices: self.sums,
            post_ops: sink.post_ops(channels.start),
        };
        let panels = |matrix: usize, filter: usize| {
            let filter = matrix * (weights.features() / MATRICES) + filter;
            weights.origin().wrapping_offset(weights.strides().offset(filter, 0))
        };
        // SAFETY: scratch has the tiles' matrices on both sides, and the area lies within the output.
        unsafe {
            for matrix in 0..MATRICES {
                let next = if matrix + 1 < MATRICES {
                    panels(matrix + 1, filters.start)
                } else {
                    panels(0, filters.end % self.outputs)
                };
                let operands = Operands {
                    weights: panels(matrix, filters.start),
                    activations: scratch.offset(self.inputs.offset(matrix, 0)),
                    output: sums.offset(self.sums.offset(matrix, 0)),
                };
                let job = Job { features: filters.len(), tokens: tiles[0] * tiles[1], ..self.schedule.job(next) };
                self.schedule.multiply(job, operands);
            }
            engine.routine(Operation::WinogradOutput, DataType::F32)(&job, sums, ptr::null(), y.at(0, 0, [0, 0]));
            sink.finish(&Block::after_post_ops(image, channels, &y, &area, None), &area);
        }
    }
}
