//! Direct NCHW convolution for shallow or few filters, on the routine of [`runs`](super::runs) with its operands
//! exchanged: vectors run across pixels, and weights are broadcast. So no lane is empty, and neither image is
//! transposed.
//!
//! For each column of taps, a band of the input is copied to planes as wide as the output. The inputs of any tap are
//! then contiguous across the ends of rows, like the outputs.

use core::mem::MaybeUninit;

use super::runs::{MAX_TAPS, routine};
use super::{Plan, Planning, Row, START, Then};
use crate::conv::call::Call;
use crate::conv::copies::copy;
use crate::conv::image::{Block, CHANNEL, COL, FLOAT, ROW as ROWS};
use crate::conv::layer::Layer;
use crate::conv::packing::PANEL;
use crate::dispatch::{Applies, Blocking, Dispatcher, PlanSummary, Planner, needs};
use crate::driver::Schedules;
use crate::executor::{Scheduler, Tasks, even, pieces};
use crate::inventory::{Bias, Convolve, Operation, Run, Upcoming};
use crate::numerics::PACKED_SEGMENT;
use crate::tuning::{CostModel, Cycles, count};
use crate::types::DataType::F32;
use crate::types::{CACHE_LINE, Order, Result, Strides};
use crate::view::{Room, staged_stride};

pub(super) const ROW: Row = Row { name: "direct-nchw", applies, cost, plan };

/// The least pixels of a block, and its least rows for each that it shares with the next.
const PIXELS: usize = 256;
const ROWS_PER_OVERLAP: usize = 2;
/// The scratch for a block's planes.
const MAX_BAND_BYTES: usize = 512 << 10;

fn applies(planner: &Planner<'_>, layer @ Layer { x, y, slides: [down, across], .. }: &Layer) -> Applies {
    let weights = &layer.product()?.weights;
    needs(x.is_contiguous(COL) && y.has_contiguous_pixels() && layer.is_whole(), "the images are not NCHW")?;
    needs((x.data, y.data) == (F32, F32) && !layer.reads_output, "it takes only f32 images, and no beta")?;
    needs((down.stride, across.stride) == (1, 1), "the windows have a stride")?;
    needs(routine(planner.dispatcher, F32).is_some(), "the CPU has no routine that sums whole windows")?;
    needs(weights.layout.order != Order::Rows, "so few filters are packed as rows")?;
    needs(weights.depth <= PACKED_SEGMENT && down.taps * across.taps <= MAX_TAPS, "the filters are too large")?;
    needs(Band::new(planner, layer).plane_bytes() <= MAX_BAND_BYTES / planes(layer), "the windows are too tall")
}

/// One for each column of taps and each channel of a group.
fn planes(layer: &Layer) -> usize {
    layer.slides[COL].taps * layer.groups().spacing.channels
}

/// The outputs of a block whose planes stay in the nearest cache, and the further rows that its windows read.
struct Band {
    rows: usize,
    cols: usize,
    overlap: usize,
}

impl Band {
    fn new(planner: &Planner<'_>, layer @ Layer { slides: [down, across], .. }: &Layer) -> Self {
        let (pixels, overlap) = (PIXELS.max(planner.budgets.hot_block / FLOAT / planes(layer)), down.extent() - 1);
        let cols = even(across.output, 4 * pixels);
        let rows = if cols < across.output { 1 } else { (pixels / cols).max(ROWS_PER_OVERLAP * overlap) };
        Self { rows: even(down.output, rows), cols, overlap }
    }

    fn plane_bytes(&self) -> usize {
        (self.rows + self.overlap).saturating_mul(self.cols * FLOAT)
    }
}

fn cost(planner: &Planner<'_>, layer: &Layer) -> Cycles {
    /// Its loads split cache lines, and it skips no padding.
    const SLOWER: f64 = 9.0 / 8.0;
    let (model, groups, Band { rows, cols, overlap }) = (planner.model, layer.groups(), Band::new(planner, layer));
    let filter = SLOWER * count(groups.weights.depth) * model.multiply_add + model.copy;
    let copying = count(planes(layer) * (rows + overlap)) * (CostModel::lines(cols, FLOAT) + 1.0) * model.copy;
    let block = CostModel::lines(rows * cols, FLOAT) * count(groups.filters()) * filter + copying;
    block * super::pixels(layer, groups) / count(rows * cols) + START * model.call
}

fn plan(&Planning { planner, layer, threads }: &Planning<'_>, _: &mut Schedules, then: Then<'_>) -> Result<()> {
    let (band, [height, width]) = (Band::new(planner, layer), layer.y.pixels());
    let totals = [width, height, layer.groups().count, layer.images()];
    let mut tasks = Tasks::new(totals, [band.cols, band.rows, 1, 1], threads);
    tasks.split_for_threads(1, |&[cols, rows, ..]| rows * cols > PIXELS / 2);
    // A last vector may overhang its plane.
    let plane = staged_stride(band.plane_bytes() + CACHE_LINE);
    then(&Planar { tasks: Tasks { scratch: planes(layer) * plane, ..tasks }, plane })
}

struct Planar {
    tasks: Tasks<4>,
    /// From one plane to the next.
    plane: usize,
}

impl Plan for Planar {
    fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["columns", "rows", "groups", "images"], &self.tasks);
        PlanSummary::on_routine(ROW.name, routine(dispatcher, F32), blocking)
    }

    fn run(&self, call: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.tasks, |[cols, rows, group, images], band, (): &mut ()| {
            let each = call.layer.groups().filters();
            let block =
                Block { image: images.start, area: [rows, cols], channels: group.start * each..group.end * each };
            self.fill(call, &block, group.start, band);
            self.multiply(call, &block, group.start, band);
        })
    }
}

impl Planar {
    /// Writes a block's planes, with their padding.
    fn fill(&self, call: &Call<'_>, Block { image, area: [rows, cols], .. }: &Block, group: usize, band: Room<'_>) {
        let ([down, across], channels) = (&call.layer.slides, call.layer.groups().spacing.channels);
        band.matrix(F32, [1, self.tasks.scratch / FLOAT]).fill(0);
        let (reach, across, width) = (down.reach(rows), across.part(cols), cols.len());
        let x = call.x.image(*image, group * channels..(group + 1) * channels).slice(ROWS, reach.clone());
        for tap in 0..if reach.is_empty() { 0 } else { across.taps } {
            let cols = across.outputs_of(tap);
            if !cols.is_empty() {
                let (first, top) = (across.input_of(cols.start, tap), reach.start as isize - down.start(rows.start));
                let from = x.slice(COL, first..first + cols.len()).axes([CHANNEL, ROWS, COL]);
                let to = band.at(tap * channels * self.plane + (top as usize * width + cols.start) * FLOAT);
                copy(call.engine, &from, &to.view(F32, from.dims, [self.plane, width * FLOAT, FLOAT]));
            }
        }
    }

    /// The job's pixels are the filters, whose weights lie side by side in panels, and its filters are the pixels.
    fn multiply(
        &self,
        call: &Call<'_>,
        block @ Block { area: [rows, cols], .. }: &Block,
        group: usize,
        band: Room<'_>,
    ) {
        let ([down, across], groups) = (&call.layer.slides, call.layer.groups());
        let (mut runs, words) = ([const { MaybeUninit::uninit() }; MAX_TAPS], groups.spacing.channels);
        for row in 0..down.taps {
            for col in 0..across.taps {
                let (tap, top) = (row * across.taps + col, row * down.dilation * cols.len() * FLOAT);
                let weights = (col * words * self.plane + top) as isize;
                runs[tap].write(Run { input: (tap * words * CACHE_LINE) as isize, weights, words });
            }
        }
        // A block has whole rows, or a part of one.
        let first = rows.start * across.output + cols.start;
        let planes = call.sink.y.image(block.image, block.channels.clone()).by_pixel().transposed();
        let planes = planes.slice(1, first..first + rows.len() * cols.len());
        let mut job = Convolve {
            pixels: 0,
            width: PANEL,
            input: Strides { row: groups.weights.strides.offset(PANEL, 0), col: FLOAT as isize },
            output: Strides { row: planes.strides[0].wrapping_mul(PANEL as isize), col: planes.strides[0] },
            runs: &raw const runs[..down.taps * across.taps] as *const [Run],
            step: CACHE_LINE as isize,
            filters: planes.cols(),
            panels: Strides { row: CACHE_LINE as isize, col: self.plane as isize },
            groups: 1,
            group_stride: 0,
            accumulate: false,
            bias: Bias::default(),
            prefetch: Upcoming::default(),
        };
        let (entry, band) = (call.engine.routine(Operation::Convolve, F32), band.origin_of(self.tasks.scratch));
        // Whole panels, and whole tiles.
        for filters in pieces(0..groups.filters(), 3 * PANEL) {
            let (weights, sums) = (call.weights(group, filters.clone()), planes.slice(0, filters.clone()));
            job.pixels = filters.len();
            // SAFETY: each tap has written its run, whose weights lie within the panels and whose inputs lie within the
            // band. The sums have a contiguous row for each filter.
            unsafe { entry(&job, weights.origin(), band, sums.origin_mut()) };
            call.sink.finish_planes(block.image, [block.channels.start + filters.start, first], [sums; 2], false);
        }
    }
}
