//! With vectors across the channels.
//!
//! The routines want NHWC images, and most of them `f32`s. Any other image is copied, a block at a time, to a slab in
//! scratch that has that layout and type.

use super::pieces::Pieces;
use super::{Windows, is_channelwise, sweeps};
use crate::conv::algorithms::{Plan, Planning, Row, Then};
use crate::conv::call::{Call, Terms};
use crate::conv::image::{Block, CHANNEL, COL, FLOAT, Image, LINE, ROW as ROWS};
use crate::conv::layer::Layer;
use crate::conv::sink::Stage;
use crate::conv::slide::{self, Area};
use crate::dispatch::{Blocking, Dispatcher, PlanSummary, Planner};
use crate::driver::Schedules;
use crate::epilogue::TokenSums;
use crate::executor::{Scheduler, Tasks, even};
use crate::inventory::Operation;
use crate::tuning::{CostModel, Cycles, count};
use crate::types::{DataType, Error, Quantization, Result};
use crate::view::{RawMatrix, RawShape, Regions, Room, require};

pub(in crate::conv::algorithms) const ROW: Row =
    Row { name: "channelwise-nhwc", applies: |_, layer| is_channelwise(layer), cost, plan };

/// The scratch for a block's input, and for its sums.
const MAX_SLAB_BYTES: usize = 5 << 20;
const MAX_SUM_BYTES: usize = 1 << 19;

/// The taps of a window that can lie within the image.
fn taps(Layer { slides: [down, across], .. }: &Layer) -> usize {
    down.taps.min(down.input).saturating_mul(across.taps.min(across.input))
}

fn cost(planner: &Planner<'_>, layer @ Layer { x, y, .. }: &Layer) -> Cycles {
    /// In multiply-adds, with its load.
    const TAP: f64 = 1.2;
    let (model, lines) = (planner.model, CostModel::lines(y.channels(), FLOAT));
    let moving = |images: &RawShape<4>| if images.is_nhwc() { model.copy } else { model.transpose + model.store };
    // An input that has several outputs is repeated for each, one element at a time.
    let input = if y.channels() > x.channels() { count(y.channels()) * 2.5 * model.copy } else { lines * moving(x) };
    let output = lines * (TAP * count(taps(layer)) * model.multiply_add + moving(y));
    count(layer.images()) * (count(x.area()) * input + count(y.area()) * output)
}

/// The channels, rows and columns of blocks that suit the caches.
fn cached_block(
    planner: &Planner<'_>,
    layer @ Layer { x, y, slides: [down, across], .. }: &Layer,
    takes_bytes: bool,
) -> [usize; 3] {
    /// The extent of a block that is read where it lies.
    const STRIP_CHANNELS: usize = 256;
    const STRIP_ROWS: usize = 32;
    const COLS: usize = 128;
    /// Prefetchers follow only so many rows at once of an image that comes from far away.
    const STREAMED_ROWS: usize = 4;
    /// With fewer, most rows of a transposed block would overlap the next block's.
    const TRANSPOSED_ROWS: usize = 8;
    let ([height, width, all, _], budgets) = (y.dims, &planner.budgets);
    let channels = |most: usize| even(all, most.max(LINE)).next_multiple_of(LINE).min(all);
    match (x.is_nhwc(), x.data.is_byte()) {
        // The routine goes down strips, and the rows that their windows share stay in the nearest cache.
        (true, false) => {
            let is_streamed = x.area().saturating_mul(all) > budgets.streamed_input / FLOAT;
            let (rows, cols) = if is_streamed { (STREAMED_ROWS, 8 * COLS) } else { (STRIP_ROWS, COLS) };
            [channels(STRIP_CHANNELS / if down.taps <= 3 { 1 } else { 2 }), even(height, rows), even(width, cols)]
        }
        // Whole rows are widened and finished with the fewest calls.
        (is_nhwc, true) => {
            let channels = channels(STRIP_CHANNELS / if is_nhwc { 2 } else { 4 });
            let inputs = if takes_bytes { 0 } else { down.stride.saturating_mul(across.stride) };
            let area = budgets.window_block / FLOAT / channels.next_multiple_of(LINE) / inputs.saturating_add(1);
            let cols = even(width, (area / down.taps).max(LINE));
            [channels, even(height, (area / cols).max(down.taps)), cols]
        }
        (false, false) => {
            let (cols, floats) = (even(width, COLS), budgets.window_rows / FLOAT);
            let rows = even(height, TRANSPOSED_ROWS.max(floats / LINE / cols));
            [channels(floats / slide::largest_reach(&layer.slides, [rows, cols]).max(rows * cols)), rows, cols]
        }
    }
}

/// Whether a pooling can run [flat](sweeps::as_flat_rows), and its windows either share few loads or leave most lanes empty.
fn suits_flat_rows(layer @ Layer { x, y, slides: [_, across], .. }: &Layer) -> bool {
    let is_dense = |images: &RawShape<4>| {
        images.data == DataType::F32 && images.is_nhwc() && images.strides[COL] == (x.channels() * FLOAT) as isize
    };
    let gains =
        across.taps <= 2 && across.output > 1 || x.channels() <= LINE / 4 && across.output >= LINE + across.extent();
    layer.packing().is_err() && across.stride == 1 && gains && is_dense(x) && is_dense(y)
}

fn plan(&Planning { planner, layer, threads }: &Planning<'_>, _: &mut Schedules, then: Then<'_>) -> Result<()> {
    /// With few registers, a byte that more windows read is better widened once, in a slab.
    const MOST_READS: usize = 9;
    let (Layer { x, slides: [down, across], .. }, [height, width, all, images]) = (layer, layer.y.dims);
    let is_read_often = || taps(layer) / down.stride / across.stride > MOST_READS;
    let has_byte_routine = x.data.is_byte() && layer.packing().is_ok() && all == x.channels() && all >= LINE;
    let (takes_bytes, is_flat) =
        (has_byte_routine && (planner.has_line_vectors() || !is_read_often()), suits_flat_rows(layer));
    let [channels, rows, cols] = cached_block(planner, layer, takes_bytes);
    let mut tasks =
        Tasks::new([width, height, all, images], [cols, rows, if is_flat { all } else { channels }, 1], threads);

    // Blocks shrink until they fit in scratch, and there are enough for the threads.
    let pieces = Pieces::of(layer);
    let (input, [totals, sums]) = loop {
        let (input, outputs) = (Input::new(layer, &tasks.block, takes_bytes), tasks.block.iter().product());
        let totals = pieces.map_or(0, |_| Pieces::scratch_bytes(outputs));
        let sums = if layer.holds_sums() { 0 } else { outputs * FLOAT };
        let is_too_large = input.band.saturating_add(input.slab) > MAX_SLAB_BYTES || totals + sums > MAX_SUM_BYTES;
        let is_wanted = is_too_large || tasks.wants_more();
        match &mut tasks.block {
            // Threads that shared pixels would each fetch the other's lines.
            [_, rows @ (7..), ..] if is_wanted => *rows = rows.div_ceil(2),
            [_, _, channels, _] if is_wanted && *channels > 4 * LINE => {
                *channels = (*channels / 2).next_multiple_of(LINE)
            }
            [_, length @ (2..), ..] | [length @ (2..), ..] if is_wanted => *length = length.div_ceil(2),
            _ if !is_too_large => break (input, [totals, sums]),
            [_, _, channels @ (2..), _] => *channels /= 2,
            _ => return Err(Error::InvalidArgument("a window over 8-bit images spans at most 2^20 pixels")),
        }
    };
    let mut scratch = Regions::default();
    let [_, sums, slab, band] = [totals, sums, input.slab, input.band].map(|bytes| scratch.add(bytes));
    let (operation, is_flat) = (layer.fold.operations()[0], is_flat && tasks.block[2] == all);
    then(&Nhwc {
        operation,
        tasks: Tasks { scratch: scratch.bytes, ..tasks },
        pieces,
        is_flat,
        input,
        sums,
        slab,
        band,
    })
}

/// How the input of a block reaches the routine.
#[derive(Clone, Copy)]
struct Input {
    /// The type that the routine reads.
    data: DataType,
    /// The output channels for each of its own.
    multiplier: usize,
    /// Whether its bytes are first transposed to NHWC, in a band, and whether it is copied to a slab of NHWC `f32`s.
    has_band: bool,
    has_slab: bool,
    /// Whether those take even the columns that no window reads. Whole rows are one contiguous run, which is transposed
    /// faster than many short ones.
    has_whole_rows: bool,
    /// The bytes of each.
    band: usize,
    slab: usize,
}

impl Input {
    #[inline]
    fn new(
        Layer { x, y, slides: [down, across], .. }: &Layer,
        &[cols, rows, channels, _]: &[usize; 4],
        takes_bytes: bool,
    ) -> Self {
        // The routine on bytes needs a whole vector in each block.
        let reads_bytes = takes_bytes && channels >= LINE && !(1..LINE).contains(&(x.channels() % channels));
        let is_repeated = y.channels() > x.channels();
        let has_band = x.data.is_byte() && !x.is_nhwc() && !is_repeated;
        let has_slab = !reads_bytes && (x.data.is_byte() || channels > 1 && (is_repeated || !x.is_nhwc()));
        let has_whole_rows = has_slab && !x.is_nhwc() && across.input < 2 * LINE && cols == across.output;
        let cols = if has_whole_rows { across.input } else { across.longest_reach(cols) };
        let elements = down.longest_reach(rows).saturating_mul(cols).saturating_mul(channels);
        let (band, slab) =
            (if has_band { elements } else { 0 }, if has_slab { elements.saturating_mul(FLOAT) } else { 0 });
        Self {
            data: if reads_bytes { DataType::U8 } else { DataType::F32 },
            multiplier: if is_repeated { y.channels() / x.channels() } else { 1 },
            has_band,
            has_slab,
            has_whole_rows,
            band,
            slab,
        }
    }
}

struct Nhwc {
    operation: Operation,
    tasks: Tasks<4>,
    pieces: Option<Pieces>,
    /// Whether it is a pooling whose rows are run [flat](sweeps::as_flat_rows).
    is_flat: bool,
    input: Input,
    /// Where these start in scratch, after the totals of pieces.
    sums: usize,
    slab: usize,
    band: usize,
}

impl Plan for Nhwc {
    fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["columns", "rows", "channels", "images"], &self.tasks);
        PlanSummary::on_routine(ROW.name, dispatcher.routine(self.operation, self.input.data), blocking)
    }

    fn run(&self, call @ Call { layer, sink, .. }: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        // The zero points are taken off before these sums are made.
        let integers = call.terms.map(|terms| {
            let mut integers = Terms { input: Quantization { zero_points: &[0], ..terms.input }, ..*terms }.integers(0);
            (integers.are_floats, integers.token_sums) = (true, TokenSums::Recent(RawMatrix::of_slice(&[0i32])));
            integers
        });
        let sweep = |part: &Windows<'_>| part.sweep(call.engine, self.operation, layer.zero_point);
        let run = |all: &Windows<'_>| {
            if self.is_flat { sweeps::as_flat_rows(all, &sweep) } else { sweeps::in_phases(all, &sweep) }
        };
        scheduler.run(&self.tasks, |[cols, rows, channels, images], scratch, (): &mut ()| {
            let block = Block { image: images.start, area: [rows, cols], channels };
            let mut reach = slide::reach(&layer.slides, &block.area);
            if self.input.has_whole_rows {
                reach[COL] = 0..layer.x.dims[COL];
            }
            let images = [self.input(call, &block, &reach, scratch), sink.sums(&block, scratch.at(self.sums))];
            let windows = &Windows::new(call, &block, slide::over(&layer.slides, &block.area, &reach), images);
            self.pieces.map_or_else(|| run(windows), |pieces| pieces.run(windows, scratch, &run));
            // A bias and a clamp must wait for all pieces.
            sink.finish(&block, &windows.y, Stage::new(&integers, self.pieces.is_none()));
        })
    }
}

impl Nhwc {
    /// An area of the input, with a contiguous channel for each of a block's.
    #[inline(always)]
    fn input<'a>(
        &self,
        call: &Call<'a>,
        Block { image, channels, .. }: &Block,
        reach: &Area,
        scratch: Room<'a>,
    ) -> Image<'a> {
        let band = self.input.has_band.then(|| scratch.at(self.band));
        let multiplier = self.input.multiplier;
        if !self.input.has_slab {
            let first = if multiplier == 1 { channels.start } else { channels.start / multiplier };
            return call.input(*image, first..first + channels.len(), reach, band, true);
        }
        let slab = scratch.at(self.slab).image(DataType::F32, [reach[ROWS].len(), reach[COL].len()], channels.len());
        // Every `multiplier`th channel from one on has an input of its own.
        for offset in 0..multiplier.min(channels.len()) {
            let (first, len) = ((channels.start + offset) / multiplier, (channels.len() - offset).div_ceil(multiplier));
            let x = call.input(*image, first..first + len, reach, band, true);
            widen(call, x, slab.stepped(CHANNEL, offset, multiplier, len));
        }
        slab
    }
}

/// Copies an image to `f32`s. Bytes lose their zero point, and so are 0 in the padding.
#[inline(always)]
fn widen(Call { engine, layer, .. }: &Call<'_>, mut from: Image<'_>, mut to: Image<'_>) {
    if from.has_even_pixels() && to.has_even_pixels() {
        (from, to) = (from.joined(ROWS, COL), to.joined(ROWS, COL));
    }
    let quantization = [1.0, layer.zero_point as f32];
    for (from, to) in (0..from.dims[ROWS]).map(|row| (from.line(row), to.line(row))) {
        if from.data.is_byte() {
            let operand =
                RawMatrix::of_slice(&quantization).slice(1, 0..1).broadcast_block(0..from.rows(), 0..from.cols());
            require(from.dims == to.dims && to.data == DataType::F32);
            // SAFETY: the routine takes any strides, and each element of the operand is a scale before a zero point.
            unsafe { engine.pass((Operation::Dequantize, from.data), [&from, &operand, &to], [0.0; 2]) }
        } else {
            engine.copy(from, to);
        }
    }
}
