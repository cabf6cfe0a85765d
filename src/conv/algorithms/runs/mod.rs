//! Direct convolution by a routine that sums whole windows in registers, on CPUs that have one. It needs no im2col.
//!
//! It reads each window where it lies, as a few runs of taps. Pixels whose windows lose the same taps to the padding
//! are a class, with runs of its own. Where classes would be too small, a band of the input is padded instead.

mod band;
mod classes;
mod plan;

use core::mem::MaybeUninit;
use core::ops::Range;

use self::classes::Axis;
use super::{Plan, Row};
use crate::conv::call::Call;
use crate::conv::copies::copy;
use crate::conv::image::{Block, CHANNEL, COL, Held, Image, ROW as ROWS};
use crate::conv::packing::{Groups, PANEL};
use crate::conv::sink::Stage;
use crate::conv::slide::Area;
use crate::dispatch::{Blocking, Dispatcher, PlanSummary};
use crate::executor::{Scheduler, Tasks, pieces};
use crate::inventory::{Bias, Convolve, Form, Operation, Routine, Run, Upcoming};
use crate::numerics::PACKED_SEGMENT;
use crate::types::{CACHE_LINE, DataType, Result, Strides};
use crate::view::{RawWeights, Room};

pub(super) const ROW: Row = Row { name: "direct-windows", applies: plan::applies, cost: plan::cost, plan: plan::plan };

const WORD: usize = size_of::<f32>();
/// The words in a block of 8-bit weights.
const BLOCK_WORDS: usize = PACKED_SEGMENT / WORD;
/// Integers are summed in one go, and a panel of deeper filters would crowd the L2 cache.
const MAX_QUADS: usize = 1 << 13;
/// Each has a run at most, and each further block of 8-bit weights another.
pub(super) const MAX_TAPS: usize = 121;
const MAX_RUNS: usize = MAX_TAPS + MAX_QUADS / BLOCK_WORDS;

/// The type that names the routine for images of this one.
fn routine_type(data: DataType) -> DataType {
    if data.is_byte() { DataType::U8 } else { DataType::F32 }
}

/// The routine for images of this type, if the CPU has one.
pub(super) fn routine(dispatcher: &Dispatcher, data: DataType) -> Option<&'static Routine> {
    dispatcher.routine(Operation::Convolve, routine_type(data))
}

struct Runs {
    data: DataType,
    /// Filters, groups, columns, rows and images.
    tasks: Tasks<5>,
    axes: [Axis; 2],
    /// Of a filter, and of each part that is summed from zero, as in a product.
    words: usize,
    segment: usize,
    /// Whether a block's input is transposed to NHWC, and whether it is then copied to a padded band.
    transposes: bool,
    pads: bool,
    /// Where those two bands start in scratch, after a slab for the sums.
    bands: [usize; 2],
    /// Whether the weights come from far enough away to be worth prefetching.
    prefetches: bool,
    /// The same for the input.
    prefetches_input: bool,
}

impl Plan for Runs {
    fn summary(&self, dispatcher: &Dispatcher) -> PlanSummary {
        let blocking = Blocking::of(["filters", "groups", "columns", "rows", "images"], &self.tasks);
        PlanSummary::on_routine(
            ROW.name,
            routine(dispatcher, self.data),
            blocking.with("words", self.words, self.segment),
        )
    }

    fn run(&self, call: &Call<'_>, scheduler: &mut Scheduler<'_>) -> Result<()> {
        scheduler.run(&self.tasks, |task, scratch, held| self.run_task(call, task, scratch, held))
    }
}

/// What a block reads: NHWC or planar pixels, and where the first of those lies in the image.
struct Input<'a> {
    x: Image<'a>,
    corner: [isize; 2],
}

impl Runs {
    fn run_task(&self, call: &Call<'_>, task: [Range<usize>; 5], scratch: Room<'_>, held: &mut Held) {
        /// A block with fewer pixels leaves no time to prefetch the next weights.
        const PREFETCHING_PIXELS: usize = 16;
        let ([filters, groups, cols, rows, images], all) = (task, call.layer.word_groups());
        let (each, inputs, last) = (all.filters(), all.spacing.channels, groups.len() - 1);
        let channels = groups.start * each + filters.start..(groups.start + last) * each + filters.end;
        let (pixels, block) = (rows.len() * cols.len(), Block { image: images.start, area: [rows, cols], channels });
        let is_new = held.replace(&block, groups.start);
        let input = self.input(call, &block, groups.start * inputs..groups.end * inputs, scratch, is_new);
        let (x, integers) = (&input.x, call.terms.map(|terms| terms.integers(Form::U8Quads.shift(self.data))));
        // With no epilogue in between, the routine requantises its sums in registers.
        let (y, epilogue) = (&call.sink.y, &call.sink.post_ops.epilogue);
        let token = integers.and_then(|integers| integers.shared_token()).filter(|_| epilogue.passes() == 0);
        let rescale = (integers.zip(token.as_ref()).zip(epilogue.output))
            .map(|((integers, token), output)| integers.requantizing(block.channels.clone(), token, y.data, output));
        let sums = match rescale {
            None => call.sink.sums(&block, scratch),
            Some(_) if y.is_nhwc() => call.sink.output(&block),
            Some(_) => scratch.image(y.data, block.pixels(), block.channels.len()),
        };
        let weights = call
            .bank()
            .in_words()
            .of_features(groups.start * all.pitch() + filters.start..(groups.end - 1) * all.pitch() + filters.end);
        let mut job = Convolve {
            pixels: 0,
            width: 0,
            input: x.steps(self.axes.map(|axis| axis.slide.stride)),
            output: sums.strides_of(ROWS, COL),
            runs: &[],
            step: word_step(x),
            filters: filters.len(),
            panels: Strides { row: weights.strides.offset(PANEL, 0), col: CACHE_LINE as isize },
            groups: groups.len(),
            group_stride: x.strides[CHANNEL].wrapping_mul(inputs as isize),
            accumulate: false,
            bias: if self.segment < self.words {
                Bias::default()
            } else {
                call.sink.bias_clamp(&block.channels).for_kernels()
            },
            rescale: rescale.as_ref().map_or(core::ptr::null(), core::ptr::from_ref),
            prefetch: Upcoming::default(),
        };
        for words in pieces(0..self.words, self.segment) {
            if self.prefetches && pixels >= PREFETCHING_PIXELS {
                let mut next = weights.prefetched((self.segment * CACHE_LINE).div_ceil(pixels));
                next.address += if words.end < self.words { words.end * CACHE_LINE } else { 0 };
                job.prefetch = next.from(if words.end < self.words { 0 } else { filters.len().div_ceil(PANEL) }, 0);
            }
            self.add_segment(call, &mut job, (&weights, words), (&input, &sums), &block.area);
            job.accumulate = true;
        }
        match rescale {
            None => call.sink.finish(&block, &sums, Stage::new(&integers, !job.bias.values.is_null())),
            Some(_) if y.is_nhwc() => {}
            Some(_) => copy(call.engine, &sums, &call.sink.output(&block)),
        }
    }

    /// Sums some words of each of an area's windows, a class at a time.
    fn add_segment(
        &self,
        call: &Call<'_>,
        job: &mut Convolve,
        (weights, words): (&RawWeights<'_>, Range<usize>),
        (Input { x, corner }, sums): (&Input<'_>, &Image<'_>),
        area: &Area,
    ) {
        let ([mut down, across], groups) = (self.axes, call.layer.word_groups());
        if words.len() < self.words {
            down = down.narrowed(words.start / groups.spacing.row..words.end.div_ceil(groups.spacing.row));
        }
        let entry = call.engine.routine(Operation::Convolve, routine_type(self.data));
        let mut runs = [const { MaybeUninit::uninit() }; MAX_RUNS];
        for [rows, tap_rows] in down.classes(area[0].clone()) {
            for [cols, tap_cols] in across.classes(area[1].clone()) {
                let runs = list_runs(groups, x, [(&down, tap_rows.clone()), (&across, tap_cols)], &words, &mut runs);
                (job.pixels, job.width, job.runs) = (rows.len() * cols.len(), cols.len(), runs);
                if !job.runs.is_empty() || !job.accumulate {
                    // The first window may start in the padding, which its runs then leave out.
                    let [top, left] =
                        [down.slide.start(rows.start) - corner[0], across.slide.start(cols.start) - corner[1]];
                    let window =
                        x.origin().wrapping_offset(x.strides_of(ROWS, COL).offset(top as usize, left as usize));
                    let own = [
                        rows.start - area[0].start..rows.end - area[0].start,
                        cols.start - area[1].start..cols.end - area[1].start,
                    ];
                    // SAFETY: a class reads only taps that lie within the image, or within the padded band, which has
                    // room for a word more. The weights and the sums have the job's filters.
                    unsafe { entry(job, window, weights.origin(), sums.cropped(&own).origin_mut()) };
                    job.prefetch = job.prefetch.from(0, job.pixels);
                }
            }
        }
    }
}

/// The runs of some taps along both axes, as far as they lie within a segment.
fn list_runs(
    groups: &Groups,
    x: &Image<'_>,
    [(down, rows), (across, cols)]: [(&Axis, Range<usize>); 2],
    segment: &Range<usize>,
    runs: &mut [MaybeUninit<Run>; MAX_RUNS],
) -> *const [Run] {
    let (spacing, size) = (groups.spacing, x.data.size());
    let steps = x.steps([down.slide.dilation, across.slide.dilation]);
    let joined = if spacing.joins_taps(x, across.slide.dilation) { cols.len() } else { 1 };
    let length = (joined * spacing.channels * size).div_ceil(WORD);
    // Bytes come in blocks, each after a header.
    let header = usize::from(groups.weights.block.header) * PANEL;
    let mut count = 0;
    for row in rows {
        let mut col = cols.start;
        while col < cols.end {
            let first = spacing.start([down.first_tap + row, across.first_tap + col]) * size / WORD;
            let (mut word, end) = (first.max(segment.start), segment.end.min(first + length));
            while word < end {
                let block = word / BLOCK_WORDS;
                let words = if header > 0 { end.min((block + 1) * BLOCK_WORDS) } else { end } - word;
                let input = steps.offset(row, col).wrapping_add(word_step(x).wrapping_mul((word - first) as isize));
                runs[count].write(Run { input, weights: ((block + 1) * header + word * CACHE_LINE) as isize, words });
                (count, word) = (count + 1, word + words);
            }
            col += joined;
        }
    }
    &raw const runs[..count] as *const [Run]
}

/// From one word of a run to the next. Bytes must be contiguous.
fn word_step(x: &Image<'_>) -> isize {
    if x.data.is_byte() { WORD as isize } else { x.strides[CHANNEL] }
}
