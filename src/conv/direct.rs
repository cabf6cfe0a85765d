//! Direct convolution on the product's microkernels, for filters whose rows are deep.
//!
//! In NHWC a row of a window is contiguous, and the windows along a line are one stride apart. So a microkernel reads
//! them in place, one row of taps at a time. There is no im2col, and padding is never multiplied.

use core::ops::Range;

use super::groups::Groups;
use super::image::Images;
use super::sink::Block;
use super::slide::{self, Area, Line, Slide};
use super::tasks::{Blocks, Held, Scheduler, even, halve};
use super::{Layer, dense};
use crate::driver::{Geometry, Operands, Schedule};
use crate::inventory::{Form, Job, Layout, PACKED_SEGMENT, Strides};
use crate::{Executor, Format, Result, Scratch};

const PANELS: Layout = Layout::panels(Format::F32);
const FLOAT: usize = size_of::<f32>();
/// The depth of a row of taps that repays a visit to the sums.
const SHALLOWEST_ROW: usize = 48;
/// The weights of a deeper row would not stay in cache.
const DEEPEST_ROW: usize = 2048;
/// Fewer need taller tiles than the edges of an image give.
const LEAST_FILTERS: usize = 32;
/// The pixels and the filters of a block.
const PIXELS: usize = 448;
const FILTERS: usize = 64;
/// The input of a block, which should stay in the L2 cache. A single window never takes more.
const BAND_BYTES: usize = 512 << 10;
/// The multiply-adds that take a few microseconds.
const WORK_PER_THREAD: usize = 1 << 17;

/// Whether filters take this algorithm. It sums in an order of its own, so the choice depends on the filters alone:
/// otherwise an output's bits would change with the image's size or layout.
pub(super) fn suits(layer: &Layer<'_>, groups: &Groups) -> bool {
    let ([down, across], weights) = (layer.slides, groups.weights());
    let is_window = down.taps * across.taps > 1 && (down.dilation, across.dilation) == (1, 1);
    is_window
        && weights.layout() == PANELS
        && groups.filters >= LEAST_FILTERS
        && (PACKED_SEGMENT + 1..=BAND_BYTES / FLOAT).contains(&weights.depth())
        && (SHALLOWEST_ROW..=DEEPEST_ROW).contains(&groups.spacing.row)
}

struct DirectAlgorithm<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    schedule: &'a Schedule,
    /// The input channels of one group.
    channels: usize,
    /// Where a band of the input starts in scratch, after a slab of the output, if one is needed.
    band: Option<usize>,
}

/// # Safety
/// The layer must fit the filters of these groups, which must [suit](suits) this algorithm.
pub(super) unsafe fn run(
    layer: &Layer<'_>,
    groups: &Groups,
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let (x, sizes, weights, [down, across]) = (&layer.x, layer.sink.y.sizes, groups.weights(), layer.slides);
    let ([height, width], channels) = (sizes.pixels, x.sizes.channels / groups.count);
    let band_bytes = |rows, cols| {
        down.longest_reach(rows).saturating_mul(across.longest_reach(cols)).saturating_mul(channels * FLOAT)
    };
    let cols = even(width, PIXELS);
    let mut pixels = [even(height, PIXELS / cols), cols];
    while band_bytes(pixels[0], pixels[1]) > BAND_BYTES {
        halve(&mut pixels);
    }
    let [mut rows, mut cols] = pixels;

    let filters = even(groups.filters, FILTERS).next_multiple_of(PANELS.panel_width());
    // Groups may share cache lines, so every group runs on a block of pixels before the next block starts.
    let mut blocks =
        Blocks([(groups.filters, filters), (groups.count, 1), (width, cols), (height, rows), (sizes.images, 1)]);
    let scheduler =
        Scheduler::new(executor, &[sizes.images, sizes.area(), sizes.channels, weights.depth()], WORK_PER_THREAD);
    while scheduler.wants_more(&blocks) && rows * cols > PIXELS / 8 {
        let longer = if rows > 1 { &mut rows } else { &mut cols };
        *longer = longer.div_ceil(2);
        (blocks.0[2].1, blocks.0[3].1) = (cols, rows);
    }

    let geometry = Geometry {
        m: filters.min(groups.filters),
        k: weights.depth() / down.taps,
        n: rows * cols,
        activation_form: Some(Form::F32),
        ..dense::geometry(weights)
    };
    let (schedule, workers) = dense::plain_schedule(layer, &geometry, scratch)?;
    let is_dense =
        x.has_contiguous_channels() && (across.taps == 1 || x.pixel_strides.col == (channels * FLOAT) as isize);
    let slab_bytes = rows * cols * filters * FLOAT;
    let algorithm = DirectAlgorithm { layer, groups, schedule, channels, band: (!is_dense).then_some(slab_bytes) };
    let bytes = slab_bytes + if is_dense { 0 } else { band_bytes(rows, cols) };
    // SAFETY: each block is one thread's alone, as is the scratch, which has room for any.
    scheduler.run(workers, blocks, bytes, |block, scratch, held| unsafe { algorithm.run(block, scratch, held) })
}

impl DirectAlgorithm<'_> {
    unsafe fn run(&self, [filters, groups, cols, rows, images]: [Range<usize>; 5], scratch: *mut u8, held: &mut Held) {
        let (layer, area) = (self.layer, [rows, cols]);
        let (image, group) = (images.start, groups.start);
        let (each, taps) = (self.groups.filters, layer.slides[0].taps);
        let channels = group * each + filters.start..group * each + filters.end;
        let y = layer.sink.place_for_sums(image, &channels, &area, scratch);
        let panels = |filter: usize, tap: usize| {
            let Geometry { weights, k, .. } = self.schedule.geometry;
            self.groups.origin(group, filter).wrapping_offset(weights.offset(0, tap * k))
        };
        let (inputs, band) =
            (group * self.channels..(group + 1) * self.channels, self.band.map(|at| scratch.wrapping_add(at)));
        // SAFETY: the block lies within the output, and scratch has room for its band and its sums.
        unsafe {
            let x = layer.input_of(image, inputs, &area, band, held.replace(image * self.groups.count + group, &area));
            for tap in 0..taps {
                let next = if tap + 1 < taps { panels(filters.start, tap + 1) } else { panels(filters.end % each, 0) };
                let job = Job { features: filters.len(), accumulate: tap > 0, ..self.schedule.job(next) };
                self.add_row_of_taps(job, (panels(filters.start, tap), tap), &x, &y, &area);
            }
            layer.sink.finish(
                &Block { post_ops_done: false, ..Block::after_post_ops(image, channels, &y, &area, None) },
                &area,
            );
        }
    }

    unsafe fn add_row_of_taps(
        &self,
        mut job: Job,
        (panels, tap): (*const u8, usize),
        x: &Images,
        y: &Images,
        area: &Area,
    ) {
        let [down, across] = self.layer.slides;
        let row = Slide { taps: 1, before: down.before - tap as isize, ..down };
        for spans in slide::rectangles([row, across], area.clone()) {
            let input = x.at(0, 0, spans.each_ref().map(|span| span.first_input));
            let output = y.at(0, 0, spans.each_ref().map(|span| span.outputs.start));
            let [rows, cols] = &spans;
            let weights =
                panels.wrapping_offset(self.schedule.geometry.weights.offset(0, cols.taps.start * self.channels));
            job.depth = rows.taps.len() * cols.taps.len() * self.channels;
            let strides: [Strides; 2] = [x.steps([down.stride, across.stride]), y.pixel_strides];
            for Line { input, output, pixels } in slide::lines(&spans, (input, output), strides) {
                (job.tokens, job.activation_stride, job.sum_stride) = (pixels, input.1, output.1);
                // SAFETY: these taps of the line's windows lie within the input, and its sums within the block.
                unsafe {
                    if job.depth > 0 {
                        self.schedule.multiply(job, Operands { weights, activations: input.0, output: output.0 });
                    } else if !job.accumulate {
                        (0..pixels as isize)
                            .for_each(|pixel| output.0.offset(pixel * output.1).write_bytes(0, job.features * FLOAT));
                    }
                }
                job.upcoming = job.upcoming.from(0, pixels);
            }
        }
    }
}
