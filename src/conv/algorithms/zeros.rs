//! Windows that read nothing: at an alpha of 0, or in a phase of a transposed convolution that has no taps. Their sums
//! are zeros, and the epilogue still applies.

use super::{Plan, Planning, Row, Then};
use crate::conv::call::Call;
use crate::conv::image::{Block, FLOAT, ROW as ROWS};
use crate::conv::layer::{Fold, Layer};
use crate::conv::sink::Stage;
use crate::dispatch::{Blocking, Dispatcher, PlanSummary, Planner, needs};
use crate::driver::Schedules;
use crate::executor::{Scheduler, Tasks, even};
use crate::tuning::{CostModel, Cycles, count};
use crate::types::Result;

pub(super) const ROW: Row = Row {
    name: "zeros",
    applies: |_, layer| needs(matches!(layer.fold, Fold::Zeros), "the windows read taps"),
    cost,
    plan,
};

fn cost(planner: &Planner<'_>, Layer { y, .. }: &Layer) -> Cycles {
    count(y.area() * y.dims[3]) * CostModel::lines(y.channels(), FLOAT) * planner.model.finished_sums(0.0)
}

fn plan(Planning { planner, layer, threads }: &Planning<'_>, _: &mut Schedules, then: Then<'_>) -> Result<()> {
    const MOST_CHANNELS: usize = 64;
    let ([height, width, all, images], sums) = (layer.y.dims, planner.budgets.sum_slab / FLOAT);
    let channels = even(all, MOST_CHANNELS);
    let cols = even(width, sums / channels);
    let rows = even(height, sums / channels / cols);
    let tasks = Tasks::new([all, width, height, images], [channels, cols, rows, 1], *threads);
    then(&Zeros(Tasks { scratch: rows * cols * channels * FLOAT, ..tasks }))
}

struct Zeros(Tasks<4>);

impl Plan for Zeros {
    fn summary(&self, _: &Dispatcher) -> PlanSummary {
        PlanSummary::on_routine(ROW.name, None, Blocking::of(["channels", "columns", "rows", "images"], &self.0))
    }

    fn run(&self, Call { sink, .. }: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.0, |[channels, cols, rows, images], slab, (): &mut ()| {
            let block = Block { image: images.start, area: [rows, cols], channels };
            let sums = sink.sums(&block, slab);
            (0..sums.dims[ROWS]).for_each(|row| sums.line(row).fill(0));
            sink.finish(&block, &sums, Stage::Bare);
        })
    }
}
