//! Direct convolution on the product's microkernels, for filters whose rows are deep.
//!
//! In NHWC a row of a window is contiguous, and the windows along a line are one stride apart. So a microkernel reads
//! them in place, one row of taps at a time. There is no im2col, and padding is never multiplied.

use core::ops::Range;

use super::{Plan, Planning, Row, Then, across_filters, plain_schedule};
use crate::conv::call::Call;
use crate::conv::image::{Block, CHANNEL, COL, FLOAT, Held, Image, ROW as ROWS, halve};
use crate::conv::layer::Layer;
use crate::conv::packing::PANEL;
use crate::conv::sink::Stage;
use crate::conv::slide::{self, Slide};
use crate::dispatch::{Applies, Blocking, Dispatcher, PlanSummary, Planner, needs};
use crate::driver::{Geometry, JobOptions, Multiplier, Schedule, Schedules};
use crate::executor::{Scheduler, Tasks, even};
use crate::types::{DataType, Result};
use crate::view::{RawShape, RawWeights, Regions, Room, WeightShape};

pub(super) const ROW: Row = Row {
    name: "direct-rows",
    applies,
    cost: |planner, layer| across_filters(planner.model, layer, layer.groups()),
    plan,
};

/// The pixels and the filters of a block.
const PIXELS: usize = 448;
const FILTERS: usize = 64;

fn applies(_: &Planner<'_>, layer: &Layer) -> Applies {
    needs(layer.sums_rows_of_taps(layer.dense()?), "filters of this size and type are summed as a product's weights")
}

fn plan(&Planning { planner, layer, threads }: &Planning<'_>, schedules: &mut Schedules, then: Then<'_>) -> Result<()> {
    let (groups, [height, width]) = (layer.groups(), layer.y.pixels());
    let pixel_bytes = groups.spacing.channels * FLOAT;
    let band_bytes = |pixels| slide::largest_reach(&layer.slides, pixels).saturating_mul(pixel_bytes);
    let mut cols = even(width, PIXELS);
    let mut rows = even(height, PIXELS / cols);
    while band_bytes([rows, cols]) > planner.budgets.resident && halve(&mut rows, &mut cols) {}

    // Groups may share cache lines, so every group runs on a block of pixels before the next block starts.
    let filters = even(groups.filters(), FILTERS).next_multiple_of(PANEL);
    let totals = [groups.filters(), groups.count, width, height, layer.images()];
    let mut tasks = Tasks::new(totals, [filters, 1, cols, rows, 1], threads);
    for side in [3, 2] {
        tasks.split_for_threads(side, |&[_, _, cols, rows, _]| rows * cols > PIXELS / 8);
    }
    let ([_, _, cols, rows, _], mut scratch) = (tasks.block, Regions::default());
    scratch.add(rows * cols * filters * FLOAT);
    let is_dense = layer.x.is_nhwc() && (layer.slides[COL].taps == 1 || layer.x.strides[COL] == pixel_bytes as isize);
    let band = (!is_dense).then(|| scratch.add(band_bytes([rows, cols])));
    tasks.scratch = scratch.bytes;

    let weights = WeightShape { features: filters.min(groups.filters()), depth: groups.spacing.row, ..groups.weights };
    let line = |len| RawShape { data: DataType::F32, dims: [rows * cols, len], strides: [0, FLOAT as isize] };
    let schedule = plain_schedule(planner, schedules, &Geometry::new(&weights, &line(weights.depth), &line(filters)))?;
    then(&Direct { schedule, tasks, band, prefetch_share: schedule.prefetch_share(planner, rows * cols) })
}

struct Direct<'a> {
    schedule: &'a Schedule,
    tasks: Tasks<5>,
    /// Where a band of the input starts in scratch, after a slab for the sums, if one is needed.
    band: Option<usize>,
    prefetch_share: usize,
}

impl Plan for Direct<'_> {
    fn schedule(&self) -> Option<&Schedule> {
        Some(self.schedule)
    }

    fn summary(&self, _: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["filters", "groups", "columns", "rows", "images"], &self.tasks);
        PlanSummary::on_kernel(ROW.name, self.schedule.choice, blocking)
    }

    fn run(&self, call: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.tasks, |task, scratch, held| self.run_task(call, task, scratch, held))
    }
}

impl Direct<'_> {
    fn run_task(&self, call: &Call<'_>, task: [Range<usize>; 5], scratch: Room<'_>, held: &mut Held) {
        let ([filters, group, cols, rows, images], groups) = (task, call.layer.groups());
        let (group, each, spacing) = (group.start, groups.filters(), groups.spacing);
        let channels = group * each + filters.start..group * each + filters.end;
        let block = Block { image: images.start, area: [rows, cols], channels };
        let reach = slide::reach(&call.layer.slides, &block.area);
        let (inputs, band) =
            (group * spacing.channels..(group + 1) * spacing.channels, self.band.map(|at| scratch.at(at)));
        let x = call.input(block.image, inputs, &reach, band, held.replace(&block, group));
        let ([down, across], sums) =
            (slide::over(&call.layer.slides, &block.area, &reach), call.sink.sums(&block, scratch));
        let row_of_taps =
            |filters, tap| call.weights(group, filters).of_depths(tap * spacing.row..(tap + 1) * spacing.row);
        for tap in 0..down.taps {
            let next = match tap + 1 < down.taps {
                true => row_of_taps(filters.clone(), tap + 1),
                false => row_of_taps(filters.end % each..each, 0),
            };
            let options = JobOptions {
                accumulate: tap > 0,
                prefetch: next.prefetched(self.prefetch_share),
                ..Default::default()
            };
            let slides = [Slide { taps: 1, before: down.before - tap as isize, ..down }, across];
            add_row_of_taps(
                Multiplier::new(call.engine, self.schedule),
                row_of_taps(filters.clone(), tap),
                slides,
                [&x, &sums],
                options,
            );
        }
        call.sink.finish(&block, &sums, Stage::Bare);
    }
}

/// Multiplies each rectangle of windows that have the same taps within the input, a line of its longer side at a time.
fn add_row_of_taps(
    multiplier: Multiplier<'_>,
    weights: RawWeights<'_>,
    [down, across]: [Slide; 2],
    [x, sums]: [&Image<'_>; 2],
    mut options: JobOptions<'_>,
) {
    for rows in down.spans(0..down.output) {
        for cols in across.spans(0..across.output) {
            let order =
                if cols.outputs.len() >= rows.outputs.len() { [ROWS, COL, CHANNEL] } else { [COL, ROWS, CHANNEL] };
            let sums = sums.slice(ROWS, rows.outputs.clone()).slice(COL, cols.outputs.clone()).axes(order);
            if rows.taps.is_empty() || cols.taps.is_empty() {
                (0..if options.accumulate { 0 } else { sums.dims[0] }).for_each(|at| sums.line(at).fill(0));
                continue;
            }
            let weights = weights.of_depths(cols.taps.start * x.channels()..cols.taps.end * x.channels());
            let windows = x.stepped(ROWS, rows.first_input, down.stride, rows.outputs.len());
            let windows =
                windows.windows([cols.first_input, across.stride, cols.outputs.len()], 0..weights.depth).axes(order);
            for at in 0..sums.dims[0] {
                multiplier.multiply(weights, windows.line(at), sums.line(at), options);
                options.prefetch = options.prefetch.from(0, sums.dims[1]);
            }
        }
    }
}
