//! Depthwise convolution and pooling of square windows, on planes that are read where they lie.
//!
//! A strip of one vector of outputs goes down a plane. Each row under it is loaded once, and one shuffle for each column
//! of taps deals it out to all the windows that are open there, whatever the stride and the dilation.

use core::hint::black_box;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr;

use super::fold::{Fold, Open};
use super::planes::{AlongRows, count};
use super::strip::stepped;
use crate::generic::math::Interleave;
use crate::generic::target::Body;
use crate::generic::tile::{opaque, rolled};
use crate::inventory::{Ending, Planes, Slide};

/// Vectors that can load any of their lanes, and pick any lanes from a pair, in one instruction each.
pub(crate) trait Pick: Interleave {
    /// For each lane, one of a pair's.
    type Picks: Copy;

    /// The lanes that these whole numbers name. Those past the pair pick anything.
    fn picks(self) -> Self::Picks;
    fn pick(pair: [Self; 2], picks: Self::Picks) -> Self;
    /// Reads only the lanes whose bits are set, and keeps its own in the others.
    unsafe fn load_where(self, from: *const f32, bits: u32) -> Self;
    /// Writes only the lanes whose bits are set.
    unsafe fn store_where(self, to: *mut f32, bits: u32);
}

/// The input of planes that stay in the nearest cache while each strip passes over them in turn.
const GROUP_BYTES: usize = 8 << 10;

/// It leaves other windows to [`AlongRows`].
pub(crate) struct Squares<V, F>(PhantomData<(V, F)>);

impl<V: Pick, F: Fold> Body for Squares<V, F> {
    type Job = Planes;

    #[inline(always)]
    unsafe fn run(job: &Planes, input: *const u8, weights: *const u8, output: *mut u8) {
        const { assert!(2 * V::LANES == Planes::PICKED_FROM) };
        if !job.has_small_squares(F::WEIGHTED) {
            // SAFETY: the job is the same.
            return unsafe { AlongRows::<V, F>::run(job, input, weights, output) };
        }
        let (job, origins) = (&{ *job }, [input.cast(), weights.cast(), output.cast_const().cast()]);
        let ([down, across], (planes, width)) = (&job.slides, job.strips());
        let (phases, step) = down.phases();
        let plane_bytes = job.padded_rows().saturating_mul(across.input).saturating_mul(size_of::<f32>());
        let cached = planes * (GROUP_BYTES >> plane_bytes.ilog2()).div_ceil(2).max(1);
        // A lone strip reads its planes in order, and need not look as far ahead.
        let (group, lead) = if across.output <= width { (job.channels, 2) } else { (cached, cached) };
        if F::COUNTS {
            // SAFETY: scratch has room for a count for each row.
            unsafe { count(&job.counted[0], down.output, job.scratch.cast()) };
        }
        let (mut first, mut col) = (0, 0);
        while first < job.channels {
            let channels @ Range { end, .. } = first..job.channels.min(first + group);
            // SAFETY: the strip lies within the job's columns and channels, and each arm's constants are the job's.
            unsafe {
                let strip =
                    &Strip::<V, F>::new(job, origins, col..across.output.min(col + width), [planes, phases, lead]);
                match (down.taps, step) {
                    (2, 1) if !F::WEIGHTED => strip.run::<2, 1>(channels),
                    (2, _) if !F::WEIGHTED => strip.run::<2, 2>(channels),
                    (3, 1) => strip.run::<3, 1>(channels),
                    (3, 2) => strip.run::<3, 2>(channels),
                    (3, _) => strip.run::<3, 3>(channels),
                    (7, 1) if F::WEIGHTED => strip.run::<7, 1>(channels),
                    (7, _) if F::WEIGHTED => strip.run::<7, 2>(channels),
                    (_, 1) => strip.run::<5, 1>(channels),
                    _ => strip.run::<5, 2>(channels),
                }
            }
            (first, col) = if col + width < across.output { (first, opaque(col + width)) } else { (end, 0) };
        }
    }
}

/// Keeps a branch out of a loop's straight line.
#[cold]
#[inline(always)]
fn seldom() {}

/// A bit for each input from an output's window on that lies within the input.
#[inline(always)]
fn within(slide: &Slide, output: usize) -> u32 {
    let start = slide.start(output);
    let before = |place: isize| ((1u64 << (place - start).clamp(0, u32::BITS as isize)) - 1) as u32;
    before(slide.input as isize) & !before(0)
}

/// One vector of columns of each plane, or half a vector of each of two twins.
struct Strip<'a, V, F> {
    job: &'a Planes,
    /// 1, or 2 for twins.
    planes: usize,
    /// Those of the [slide](Slide::phases) down the rows.
    phases: usize,
    /// How many planes ahead it asks for lines.
    lead: usize,
    /// The pair of vectors that taps are picked from: their places in the first plane's row 0, and their lanes within it.
    inputs: [(*const f32, u32); 2],
    /// The same for the outputs of each twin.
    outputs: [(*const f32, u32); 2],
    weights: *const f32,
    /// Where each lane's window starts within the pair.
    starts: V,
    /// The columns of each window that an average counts.
    counted: V,
    fold: PhantomData<F>,
}

/// A strip's part of one plane, or of twins.
struct Part<V, const TAPS: usize> {
    inputs: [*const f32; 2],
    outputs: [*const f32; 2],
    weights: [[V; TAPS]; TAPS],
    bias: V,
    ending: Ending,
    /// The bytes to the input and the output that come next: in other planes, or else further down.
    ahead: [isize; 2],
}

impl<'a, V: Pick, F: Fold> Strip<'a, V, F> {
    const HALF: usize = V::LANES / 2;

    #[inline(always)]
    unsafe fn new(
        job: &'a Planes,
        [input, weights, output]: [*const f32; 3],
        cols: Range<usize>,
        [planes, phases, lead]: [usize; 3],
    ) -> Self {
        let (across, apart) = (&job.slides[1], if planes == 1 { V::LANES } else { 0 });
        let (input, output) = (input.wrapping_offset(across.start(cols.start)), output.wrapping_add(cols.start));
        let (readable, written) = (within(across, cols.start), (1 << cols.len()) - 1);
        // SAFETY: the caller vouches for the CPU, and there is a one for each lane.
        unsafe {
            let (numbers, stride) = (V::zero().lane_numbers(), V::splat(across.stride as i32 as f32));
            let of_twin = numbers.sub(V::splat(Self::HALF as f32)).mul_add(stride, V::splat(V::LANES as f32));
            let mut strip = Self {
                job,
                planes,
                phases,
                lead,
                inputs: [(input, readable), (input.wrapping_add(apart), readable >> apart)],
                outputs: [(output, written), (output.wrapping_sub(Self::HALF), written << Self::HALF)],
                weights,
                starts: numbers.mul(stride).first_or(V::LANES - (planes - 1) * Self::HALF, of_twin),
                counted: V::zero(),
                fold: PhantomData,
            };
            let (ones, counted) = ([1.0; Planes::PICKED_FROM].as_ptr(), within(&job.counted[1], cols.start));
            let pair = [V::zero().load_where(ones, counted), V::zero().load_where(ones, counted >> apart)];
            let mut tap = 0;
            while F::COUNTS && tap < across.taps {
                strip.counted = strip.counted.add(V::pick(pair, Self::picks(job, strip.starts, tap)));
                tap = opaque(tap + 1);
            }
            strip
        }
    }

    #[inline(always)]
    fn picks(job: &Planes, starts: V, tap: usize) -> V::Picks {
        starts.add(starts.constant((tap * job.slides[1].dilation) as i32 as f32)).picks()
    }

    /// The first value in the lower lanes, and that of its twin in the upper.
    #[inline(always)]
    unsafe fn by_halves(values: *const f32, twin: usize) -> V {
        // SAFETY: the caller has both.
        unsafe { V::splat(values.read()).first_or(Self::HALF, V::splat(values.add(twin).read())) }
    }

    /// Each window of a phase takes `STEP` rows that the one above it did not.
    #[inline(always)]
    unsafe fn run<const TAPS: usize, const STEP: usize>(&self, channels: Range<usize>) {
        // Hidden, or all sizes of window would share these values, and leave them on the stack for the largest's sake.
        let (starts, ending) = black_box((self.starts, self.job.ending));
        let (job, down, mut picks) = (self.job, &self.job.slides[0], [Self::picks(self.job, starts, 0); TAPS]);
        for tap in 1..TAPS {
            picks[tap] = Self::picks(job, starts, tap);
        }
        // SAFETY: the channels are the job's, and each has its weights and any bias.
        unsafe {
            let (nowhere, weights) = ([ptr::null(); 2], [[V::zero(); TAPS]; TAPS]);
            let mut part = Part { inputs: nowhere, outputs: nowhere, weights, bias: V::zero(), ending, ahead: [0; 2] };
            let mut lower = channels.start;
            while lower < channels.end {
                // An odd plane out is its own twin.
                let twin = self.planes.min(channels.end - lower) - 1;
                for index in 0..2 {
                    part.inputs[index] = stepped(self.inputs[index].0, lower + index * twin, job.input.row);
                    part.outputs[index] = stepped(self.outputs[index].0, lower + index * twin, job.output.row);
                }
                let [planes, rows] = if lower + self.lead < job.channels { [self.lead, 0] } else { [0, down.output] };
                part.ahead = [job.input.offset(planes, rows * down.stride), job.output.offset(planes, rows)];
                if F::WEIGHTED {
                    // Weights that the registers cannot hold take less code in a loop.
                    let (rows, mut from) =
                        (if TAPS > 3 { rolled::<V>(TAPS).min(TAPS) } else { TAPS }, self.weights.add(lower));
                    for row in 0..rows {
                        for tap in 0..TAPS {
                            part.weights[row][tap] = Self::by_halves(from, twin);
                            from = stepped(from, 1, job.weight_stride);
                        }
                    }
                    if !ending.bias.is_null() {
                        part.bias = Self::by_halves(ending.bias.add(lower), twin);
                    }
                }
                let mut phase = 0;
                while phase < self.phases {
                    self.roll::<TAPS, STEP>(&picks, &part, phase);
                    phase = opaque(phase + 1);
                }
                lower = opaque(lower + self.planes);
            }
        }
    }

    /// Makes the rows of one phase.
    #[inline(always)]
    unsafe fn roll<const TAPS: usize, const STEP: usize>(
        &self,
        picks: &[V::Picks; TAPS],
        part: &Part<V, TAPS>,
        phase: usize,
    ) {
        let (job, down) = (self.job, &self.job.slides[0]);
        // As first rows, or the compiler would make a loop for each combination.
        let [twins_from, streams_from] =
            [self.planes == 2, job.is_streamed].map(|is_so| opaque(if is_so { 0 } else { usize::MAX }));
        // The windows above the first are dropped, but their rows are its own too.
        let mut row = phase as isize - (Open::<V, F, TAPS, STEP>::ABOVE * self.phases) as isize;
        let mut fresh = row * down.stride as isize - down.before + ((TAPS - STEP) * down.dilation) as isize;
        // SAFETY: only rows and lanes within the planes are read, and only the strip's own are written.
        unsafe {
            let (mut open, padding) = (Open::<V, F, TAPS, STEP>::new(), V::splat(F::NEUTRAL));
            while row < down.output as isize {
                unrolled!(for V, index in 0..STEP, of at most [0 1 2] => {
                    let input = opaque((fresh as usize).wrapping_add(index * down.dilation));
                    if input < down.input {
                        let (offset, mut pair) = (input as isize * job.input.col, [padding; 2]);
                        for vector in 0..2 {
                            let from = part.inputs[vector].wrapping_byte_offset(offset);
                            pair[vector] = padding.load_where(from, self.inputs[vector].1);
                        }
                        V::prefetch(part.inputs[1].wrapping_byte_offset(offset.wrapping_add(part.ahead[0])).cast());
                        let mut taps = [padding; TAPS];
                        for tap in 0..TAPS {
                            taps[tap] = V::pick(pair, picks[tap]);
                        }
                        open.fold_row(index, taps, &part.weights);
                    } else {
                        seldom();
                    }
                });
                let folded = open.close();
                if let Ok(row) = usize::try_from(row) {
                    let rows = V::splat(if F::COUNTS { job.scratch.cast::<f32>().add(row).read() } else { 0.0 });
                    let value =
                        F::finish(folded, &part.ending, if F::COUNTS { self.counted.mul(rows) } else { part.bias });
                    let to =
                        |twin: usize| part.outputs[twin].cast_mut().wrapping_byte_offset(row as isize * job.output.col);
                    value.store_where(to(0), self.outputs[0].1);
                    if row >= twins_from {
                        seldom();
                        value.store_where(to(1), self.outputs[1].1);
                    }
                    if row >= streams_from {
                        seldom();
                        V::prefetch(to(0).wrapping_byte_offset(part.ahead[1]).cast());
                    }
                } else {
                    seldom()
                }
                row = opaque((row + self.phases as isize) as usize) as isize;
                fresh += (self.phases * down.stride) as isize;
            }
        }
    }
}
