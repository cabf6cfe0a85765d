//! Winograd's F(2 x 2, 3 x 3): each tile of four outputs takes 16 products of channels, where its windows have 36.
//!
//! A block of tiles is transformed into 16 matrices. Each is multiplied by its own weights, and the 16 matrices of sums
//! are transformed into outputs.

use core::ops::Range;
use core::ptr;

use super::{Plan, Planning, Row, Then, across_filters, plain_schedule};
use crate::conv::call::Call;
use crate::conv::image::{Block, COL, FLOAT, Held, Image, ROW as ROWS};
use crate::conv::layer::Layer;
use crate::conv::packing::{Arrangement, MATRICES, PANEL};
use crate::conv::sink::Stage;
use crate::conv::slide;
use crate::dispatch::{Blocking, Dispatcher, PlanSummary, Planner, needs};
use crate::driver::{Geometry, JobOptions, Multiplier, Schedule, Schedules};
use crate::engine::Engine;
use crate::epilogue::BiasClamp;
use crate::executor::{Scheduler, Tasks, even};
use crate::inventory::{self, Operation};
use crate::tuning::Cycles;
use crate::types::{DataType, Result};
use crate::view::{Raw, RawShape, Regions, Room, WeightShape, require, staged_stride};

pub(super) const ROW: Row = Row {
    name: "winograd",
    applies: |_, layer| needs(layer.packing()?.arrangement == Arrangement::Winograd, "the filters are not Winograd's"),
    cost,
    plan,
};

/// The tiles of a block: enough to repay reading the weights, and few enough for their matrices to stay in cache.
const TILES: usize = 112;
/// The filters of a block.
const FILTERS: usize = 64;
/// The scratch for the matrices of inputs.
const MAX_INPUT_BYTES: usize = 2 << 20;

/// A product of channels for each matrix and tile.
fn cost(planner: &Planner<'_>, layer: &Layer) -> Cycles {
    across_filters(planner.model, layer, layer.groups()) * (MATRICES / 4) as f64
}

fn plan(&Planning { planner, layer, threads }: &Planning<'_>, schedules: &mut Schedules, then: Then<'_>) -> Result<()> {
    let (groups, [height, width]) = (layer.groups(), layer.y.pixels().map(|length| length.div_ceil(2)));
    let (depth, filters) = (groups.weights.depth, even(groups.filters(), FILTERS).next_multiple_of(PANEL));
    let most = TILES.min(MAX_INPUT_BYTES / (MATRICES * depth * FLOAT));
    let (cols, totals) = (even(width, most), [groups.filters(), width, height, groups.count, layer.images()]);
    let mut tasks = Tasks::new(totals, [filters, cols, even(height, most / cols), 1, 1], threads);
    tasks.split_for_threads(2, |&[_, cols, rows, ..]| rows * cols > TILES / 2);

    let (rows, mut scratch) = (tasks.block[2], Regions::default());
    let [inputs, sums] = [depth, filters].map(|channels| {
        let tile = staged_stride(channels * FLOAT);
        let matrix = staged_stride(rows * cols * tile);
        Matrices { offset: scratch.add(MATRICES * matrix), strides: [matrix, tile, FLOAT] }
    });
    let slab = scratch.add(4 * rows * cols * filters * FLOAT);
    let band = (!layer.x.is_nhwc()).then(|| scratch.add((2 * rows + 2) * (2 * cols + 2) * depth * FLOAT));
    tasks.scratch = scratch.bytes;

    let weights = WeightShape { features: filters.min(groups.filters()), ..groups.weights };
    let matrix = |of: &Matrices, len| RawShape {
        data: DataType::F32,
        dims: [rows * cols, len],
        strides: [of.strides[1] as isize, FLOAT as isize],
    };
    let schedule =
        plain_schedule(planner, schedules, &Geometry::new(&weights, &matrix(&inputs, depth), &matrix(&sums, filters)))?;
    then(&Winograd {
        schedule,
        tasks,
        inputs,
        sums,
        slab,
        band,
        prefetch_share: schedule.prefetch_share(planner, rows * cols),
    })
}

/// Where 16 matrices of tiles by channels lie in scratch.
struct Matrices {
    offset: usize,
    strides: [usize; 3],
}

impl Matrices {
    fn view<'a>(&self, scratch: Room<'a>, tiles: usize, channels: usize) -> Raw<'a, 3> {
        scratch.at(self.offset).view(DataType::F32, [MATRICES, tiles, channels], self.strides)
    }
}

struct Winograd<'a> {
    schedule: &'a Schedule,
    tasks: Tasks<5>,
    inputs: Matrices,
    sums: Matrices,
    /// Where a slab of the output starts, and a band of the input if one is needed.
    slab: usize,
    band: Option<usize>,
    prefetch_share: usize,
}

impl Plan for Winograd<'_> {
    fn schedule(&self) -> Option<&Schedule> {
        Some(self.schedule)
    }

    fn summary(&self, _: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["filters", "tile columns", "tile rows", "groups", "images"], &self.tasks);
        PlanSummary::on_kernel(ROW.name, self.schedule.choice, blocking)
    }

    fn run(&self, call: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.tasks, |task, scratch, held| self.run_task(call, task, scratch, held))
    }
}

impl Winograd<'_> {
    fn run_task(&self, call: &Call<'_>, task: [Range<usize>; 5], scratch: Room<'_>, held: &mut Held) {
        let ([filters, cols, rows, group, images], Call { engine, layer, sink, .. }) = (task, call);
        let (group, each, depth) = (group.start, layer.groups().filters(), layer.groups().weights.depth);
        let (tiles, first) = ([rows.len(), cols.len()], [rows.start, cols.start]);
        let area = [ROWS, COL].map(|axis| 2 * first[axis]..layer.y.dims[axis].min(2 * (first[axis] + tiles[axis])));
        let block =
            Block { image: images.start, area, channels: group * each + filters.start..group * each + filters.end };
        let inputs = self.inputs.view(scratch, tiles[0] * tiles[1], depth);
        if held.replace(&block, group) {
            let (reach, band) = (slide::reach(&layer.slides, &block.area), self.band.map(|at| scratch.at(at)));
            let x = call.input(block.image, group * depth..(group + 1) * depth, &reach, band, true);
            let corner = slide::over(&layer.slides, &block.area, &reach).map(|slide| slide.start(0));
            transform(engine, Operation::WinogradInput, (tiles, corner), [&x, &inputs], BiasClamp::default());
        }

        let (sums, multiplier) =
            (self.sums.view(scratch, inputs.dims[1], filters.len()), Multiplier::new(engine, self.schedule));
        let weights = |matrix: usize, filters| call.weights(group * MATRICES + matrix, filters);
        for matrix in 0..MATRICES {
            let next = if matrix + 1 < MATRICES {
                weights(matrix + 1, filters.clone())
            } else {
                weights(0, filters.end % each..each)
            };
            let options = JobOptions { prefetch: next.prefetched(self.prefetch_share), ..Default::default() };
            multiplier.multiply(weights(matrix, filters.clone()), inputs.line(matrix), sums.line(matrix), options);
        }
        let y = sink.sums(&block, scratch.at(self.slab));
        transform(engine, Operation::WinogradOutput, (tiles, [0; 2]), [&y, &sums], sink.bias_clamp(&block.channels));
        sink.finish(&block, &y, Stage::Clamped);
    }
}

/// Runs either transform on some tiles, the first of which starts at `corner` in the image.
fn transform(
    engine: &Engine,
    operation: Operation,
    (tiles, corner): ([usize; 2], [isize; 2]),
    [image, matrices]: [&Image<'_>; 2],
    bias_clamp: BiasClamp<'_>,
) {
    let channels = image.channels();
    require(
        image.data == DataType::F32 && image.is_nhwc() && matrices.dims == [MATRICES, tiles[0] * tiles[1], channels],
    );
    require(bias_clamp.bias.is_none_or(|bias| bias.len() == channels));
    let job = inventory::Winograd {
        tiles,
        corner,
        size: image.pixels(),
        channels,
        image: image.strides_of(ROWS, COL),
        matrices: matrices.strides_of(0, 1),
        post_ops: bias_clamp.post_ops(),
    };
    let (from, to) = if operation == Operation::WinogradInput { (image, matrices) } else { (matrices, image) };
    // SAFETY: the routine touches only pixels within the image's size, and each matrix has a row for each tile.
    unsafe { engine.routine(operation, DataType::F32)(&job, from.origin(), ptr::null(), to.origin_mut()) }
}
