//! Direct NCHW convolution for shallow or few filters, on the routine of [`runs`](super::runs) with its operands
//! exchanged: vectors run across pixels, and weights are broadcast. So no lane is empty, and neither image is
//! transposed.
//!
//! For each column of taps, a band of the input is copied to planes as wide as the output. The inputs of any tap are
//! then contiguous across the ends of rows, like the outputs.

use core::mem::MaybeUninit;

use super::groups::{Groups, PANEL};
use super::runs::{self, MAX_TAPS};
use super::slide::Area;
use super::tasks::{Blocks, Scheduler, even};
use super::{Layer, copies};
use crate::driver::{Sums, WorkerStates, staged_stride};
use crate::inventory::{Bias, Convolve, Entry, Order, PACKED_SEGMENT, Pass, Run, Strides, Upcoming};
use crate::types::CACHE_LINE;
use crate::{DataType, Executor, Result};

const FLOAT: usize = size_of::<f32>();
/// The planes of a block, which should stay in the nearest cache.
const NEAR_BYTES: usize = 24 << 10;
/// The least pixels of a block, and its least rows for each that it shares with the next.
const PIXELS: usize = 256;
const ROWS_PER_OVERLAP: usize = 2;
const MAX_BAND_BYTES: usize = 512 << 10;

pub(super) struct PlanarAlgorithm<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    entry: Entry<Convolve>,
    /// Of a block.
    pixels: [usize; 2],
    /// From one plane to the next.
    plane: usize,
}

impl<'a> PlanarAlgorithm<'a> {
    /// The algorithm, if it can serve the layer and is faster than transposing to NHWC and back.
    pub fn new(layer: &'a Layer<'a>, groups: &'a Groups) -> Option<Self> {
        /// In vector multiply-adds: the cost of copying or finishing a vector, and of transposing one.
        const COPY: usize = 4;
        const TRANSPOSE: usize = 12;
        let (x, y, [down, across], depth) = (&layer.x, &layer.sink.y, layer.slides, groups.weights().depth());
        let is_planar = x.pixel_strides.col == FLOAT as isize && y.has_contiguous_pixels() && layer.sink.is_whole();
        let serves = is_planar
            && (x.data, y.data, down.stride, across.stride) == (DataType::F32, DataType::F32, 1, 1)
            && !layer.sink.finisher.reads_output()
            && groups.weights().layout().order != Order::Rows
            && depth <= PACKED_SEGMENT
            && down.taps * across.taps <= MAX_TAPS;
        let entry = serves.then(|| runs::routine(layer.sink.finisher.engine, DataType::F32))??;

        let (planes, overlap) = (across.taps * groups.spacing.channels, down.extent() - 1);
        let pixels = PIXELS.max(NEAR_BYTES / FLOAT / planes);
        let cols = even(across.output, 4 * pixels);
        let rows = if cols < across.output { 1 } else { (pixels / cols).max(ROWS_PER_OVERLAP * overlap) };
        let rows = even(down.output, rows);
        let plane = (rows + overlap).checked_mul(cols * FLOAT).filter(|&plane| plane <= MAX_BAND_BYTES / planes)?;

        let copying = COPY * planes * (rows + overlap) * (cols.div_ceil(PANEL) + 1);
        // Its loads split cache lines, and it skips no padding.
        let own = (rows * cols).div_ceil(PANEL) * groups.filters * (depth + depth / 8 + COPY) + copying;
        // Tiles of one vector wait for their loads.
        let products = (groups.filters.div_ceil(PANEL) * depth).max(depth + depth / 4);
        let transposed = rows * cols * (products + groups.filters.div_ceil(PANEL) * TRANSPOSE);
        // A last vector may overhang its plane.
        (own < transposed).then(|| Self {
            layer,
            groups,
            entry,
            pixels: [rows, cols],
            plane: staged_stride(plane + CACHE_LINE),
        })
    }

    /// # Safety
    /// The layer must fit the filters.
    pub unsafe fn run(&self, executor: Option<&dyn Executor>, workers: &mut WorkerStates) -> Result<()> {
        let (sizes, groups, [rows, cols]) = (self.layer.sink.y.sizes, self.groups, self.pixels);
        let work = [sizes.images, sizes.area(), sizes.channels, groups.weights().depth()];
        let scheduler = Scheduler::new(executor, &work, runs::WORK_PER_THREAD);
        let mut blocks =
            Blocks([(sizes.pixels[1], cols), (sizes.pixels[0], rows), (groups.count, 1), (sizes.images, 1)]);
        while scheduler.wants_more(&blocks) && blocks.0[1].1 > 1 && blocks.0[1].1 * cols > PIXELS / 2 {
            blocks.0[1].1 = blocks.0[1].1.div_ceil(2);
        }
        let bytes = self.layer.slides[1].taps * groups.spacing.channels * self.plane;
        scheduler.run(workers, blocks, bytes, |block, band, (): &mut ()| {
            let [cols, rows, groups, images] = block;
            let area = [rows, cols];
            // SAFETY: each block is one thread's alone, as is the scratch, which has room for the planes of any.
            unsafe {
                band.write_bytes(0, bytes);
                self.copy(images.start, groups.start, &area, band);
                self.multiply(images.start, groups.start, &area, band);
            }
        })
    }

    /// Writes all of an area's planes but their padding.
    unsafe fn copy(&self, image: usize, group: usize, [rows, cols]: &Area, band: *mut u8) {
        let (Layer { x, slides: [down, across], sink, .. }, channels) = (self.layer, self.groups.spacing.channels);
        let (reach, across) = (down.reach(rows), across.part(cols));
        let output = Strides { row: (cols.len() * FLOAT) as isize, col: FLOAT as isize };
        for tap in 0..across.taps {
            let cols = across.outputs_of(tap);
            if reach.is_empty() || cols.is_empty() {
                continue;
            }
            let pass = Pass { rows: reach.len(), cols: cols.len(), input: x.pixel_strides, output, ..Pass::default() };
            let first = output.offset((reach.start as isize - down.start(rows.start)) as usize, cols.start);
            for channel in 0..channels {
                let from = x.at(image, group * channels + channel, [reach.start, across.input_of(cols.start, tap)]);
                // SAFETY: these pixels lie within the image, and within their plane.
                unsafe {
                    let to = band.add((tap * channels + channel) * self.plane).offset(first);
                    copies::copy(sink.finisher.engine, DataType::F32, &pass, from, to);
                }
            }
        }
    }

    /// The job's pixels are the filters, whose weights lie side by side in panels, and its filters are the pixels.
    unsafe fn multiply(&self, image: usize, group: usize, [rows, cols]: &Area, band: *const u8) {
        let (Layer { slides: [down, across], sink, .. }, groups) = (self.layer, self.groups);
        let mut runs = [const { MaybeUninit::uninit() }; MAX_TAPS];
        let runs = &mut runs[..down.taps * across.taps];
        let words = groups.spacing.channels;
        for row in 0..down.taps {
            for col in 0..across.taps {
                let tap = row * across.taps + col;
                let planes = col * words * self.plane + row * down.dilation * cols.len() * FLOAT;
                runs[tap].write(Run { input: (tap * words * CACHE_LINE) as isize, weights: planes as isize, words });
            }
        }
        let (first, area) = (rows.start * across.output + cols.start, rows.len() * cols.len());
        let channel_stride = sink.y.channel_stride;
        let mut job = Convolve {
            pixels: 0,
            width: PANEL,
            input: Strides { row: groups.weights().strides().offset(PANEL, 0), col: FLOAT as isize },
            output: Strides { row: channel_stride.wrapping_mul(PANEL as isize), col: channel_stride },
            // SAFETY: each tap has written its run.
            runs: unsafe { runs.assume_init_ref() },
            step: CACHE_LINE as isize,
            filters: area,
            panels: Strides { row: CACHE_LINE as isize, col: self.plane as isize },
            groups: 1,
            group_stride: 0,
            accumulate: false,
            bias: Bias::default(),
            prefetch: Upcoming::default(),
        };
        // Whole panels, and whole tiles.
        let together = 3 * PANEL;
        for filter in (0..groups.filters).step_by(together) {
            job.pixels = together.min(groups.filters - filter);
            let channel = group * groups.filters + filter;
            let output = sink.y.at(image, channel, [rows.start, cols.start]);
            let channels = channel..channel + job.pixels;
            // SAFETY: the filters lie within their group, each tap's inputs within the band, and the sums in the output.
            unsafe {
                (self.entry)(&job, groups.origin(group, filter), band, output);
                let sums = Sums::new(image, channels, first..first + area, (output, channel_stride), output);
                sink.finish_by_channel(&sums, false);
            }
        }
    }
}
