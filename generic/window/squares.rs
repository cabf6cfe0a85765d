//! Depthwise convolution and pooling of square windows, on NCHW planes that are read in place.
//!
//! A strip of one vector of outputs goes down a plane. Each row under it is loaded once, and one shuffle for each column
//! of taps deals it out to all the windows that are open there, whatever the stride and the dilation.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Range;

use super::fold::{Fold, Open};
use super::planes::{AlongRows, count};
use super::strip::stepped;
use crate::generic::math::Interleave;
use crate::generic::target::{Body, Target};
use crate::generic::tile::{opaque, rolled};
use crate::inventory::{Entry, Planes, Slide};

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

/// The lanes of each of two twins.
const HALF: usize = Planes::PICKED_FROM / 4;
/// The input of planes that stay in the nearest cache while each strip passes over them in turn.
const GROUP_BYTES: usize = 8 << 10;

/// It leaves other windows to [`AlongRows`]. Its target must be the one that runs it.
pub(crate) struct Squares<V, F, T>(PhantomData<(V, F, T)>);

impl<V: Pick, F: Fold, T: Target> Body for Squares<V, F, T> {
    type Job = Planes;

    #[inline(always)]
    unsafe fn run(job: &Planes, input: *const u8, weights: *const u8, output: *mut u8) {
        const { assert!(2 * V::LANES == Planes::PICKED_FROM) };
        if !job.has_small_squares(F::WEIGHTED) {
            // SAFETY: the job is the same.
            return unsafe { AlongRows::<V, F>::run(job, input, weights, output) };
        }
        let ([down, across], (planes, width)) = (&job.slides, job.strips());
        let (phases, step) = down.phases();
        // Each shape has a function of its own, or the small ones would leave on the stack what the large ones must.
        let run: Entry<Strip<V>> = match (down.taps, step) {
            (2, _) if !F::WEIGHTED => T::run::<Shape<V, F, 2, 2>>,
            (5, _) if F::WEIGHTED => T::run::<Shape<V, F, 5, 1>>,
            (_, 1) => T::run::<Shape<V, F, 3, 1>>,
            _ => T::run::<Shape<V, F, 3, 2>>,
        };
        let plane_bytes = job.padded_rows().saturating_mul(across.input).saturating_mul(size_of::<f32>());
        let cached = planes * (GROUP_BYTES >> plane_bytes.ilog2()).div_ceil(2).max(1);
        // A lone strip reads its planes in order, so a shorter prefetch distance serves it.
        let (group, prefetch_planes) = if across.output <= width { (job.channels, 2) } else { (cached, cached) };
        let apart = if planes == 1 { V::LANES } else { 0 };
        // SAFETY: scratch has room for a count for each row, there is a one for each lane, and each strip lies within
        // the job's columns and channels.
        unsafe {
            if F::COUNTS {
                count(&job.counted[0], down.output, job.scratch.cast());
            }
            let (numbers, stride) = (V::zero().lane_numbers(), V::splat(across.stride as i32 as f32));
            let of_twin = numbers.sub(V::splat(HALF as f32)).mul_add(stride, V::splat(V::LANES as f32));
            let starts = numbers.mul(stride).first_or(V::LANES - (planes - 1) * HALF, of_twin);
            let (mut first, mut col) = (0, 0);
            while first < job.channels {
                let (end, written) = (job.channels.min(first + group), (1 << width.min(across.output - col)) - 1);
                let counted = if F::COUNTS { within(&job.counted[1], col) } else { 0 };
                let (channels, within) = (first..end, within(across, col));
                let strip =
                    Strip { job, channels, planes, phases, prefetch_planes, apart, starts, within, counted, written };
                let input = input.cast::<f32>().wrapping_offset(across.start(col));
                run(&strip, input.cast(), weights, output.cast::<f32>().add(col).cast());
                (first, col) = if col + width < across.output { (first, col + width) } else { (end, 0) };
            }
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

/// One vector of columns of some planes, or half a vector of each of two twins at a time.
///
/// Its pointers are the start of its first window and its first output, both in the job's first plane and row, and the
/// job's weights.
struct Strip<V> {
    job: *const Planes,
    channels: Range<usize>,
    /// 1, or 2 for twins.
    planes: usize,
    /// Those of the [slide](Slide::phases) down the rows.
    phases: usize,
    /// The prefetch distance, in planes.
    prefetch_planes: usize,
    /// The columns between the two vectors that taps are picked from.
    apart: usize,
    /// Where each lane's window starts within that pair.
    starts: V,
    /// Bits for the columns that may be read, for those that an average counts, and for the outputs.
    within: u32,
    counted: u32,
    written: u32,
}

/// A strip's part of one plane, or of twins.
struct Part<V> {
    /// The pair of vectors in row 0, with the lanes that may be read.
    inputs: [(*const f32, u32); 2],
    /// The same for each twin's outputs.
    outputs: [(*const f32, u32); 2],
    /// The bias, or the columns of each window that an average counts.
    operand: V,
    /// The bytes to the input that is prefetched: in later planes, or else further down.
    prefetch_offset: isize,
}

/// Each window of a phase takes `STEP` rows that the one above it did not.
struct Shape<V, F, const TAPS: usize, const STEP: usize>(PhantomData<(V, F)>);

impl<V: Pick, F: Fold, const TAPS: usize, const STEP: usize> Body for Shape<V, F, TAPS, STEP> {
    type Job = Strip<V>;

    #[inline(always)]
    unsafe fn run(strip: &Strip<V>, input: *const u8, weights: *const u8, output: *mut u8) {
        let (input, weights, output) = (input.cast::<f32>(), weights.cast::<f32>(), output.cast::<f32>());
        let &Strip {
            channels: Range { start: mut plane, end },
            planes,
            phases,
            prefetch_planes,
            apart,
            starts,
            within,
            written,
            ..
        } = strip;
        // SAFETY: the strip is one of its job's, whose channels each have their weights and any bias.
        unsafe {
            let job = &{ *strip.job };
            let ([down, across], ones) = (&job.slides, [1.0; Planes::PICKED_FROM].as_ptr());
            let ones = [V::zero().load_where(ones, strip.counted), V::zero().load_where(ones, strip.counted >> apart)];
            let (mut picks, mut operand) = ([starts.picks(); TAPS], V::zero());
            for tap in 0..TAPS {
                picks[tap] = starts.add(V::splat((tap * across.dilation) as i32 as f32)).picks();
                operand = if F::COUNTS { operand.add(V::pick(ones, picks[tap])) } else { operand };
            }
            while plane < end {
                // An odd plane out is its own twin.
                let twin = planes.min(end - plane) - 1;
                if F::WEIGHTED && !job.post_ops.bias.is_null() {
                    operand = Self::by_halves(job.post_ops.bias.add(plane), twin);
                }
                let [later, rows] =
                    if plane + prefetch_planes < job.channels { [prefetch_planes, 0] } else { [0, down.output] };
                let part = &Part {
                    inputs: [
                        (stepped(input, plane, job.input.row), within),
                        (stepped(input.wrapping_add(apart), plane + twin, job.input.row), within >> apart),
                    ],
                    outputs: [
                        (stepped(output, plane, job.output.row), written),
                        (stepped(output.wrapping_sub(HALF), plane + twin, job.output.row), written << HALF),
                    ],
                    operand,
                    prefetch_offset: job.input.offset(later, rows * down.stride),
                };
                let mut row = 0;
                while job.is_streamed && row < down.output {
                    V::prefetch(part.outputs[0].0.wrapping_byte_offset(job.output.offset(later, rows + row)).cast());
                    row = opaque(row + 1);
                }
                let (mut held, mut from) = (MaybeUninit::<[[V; TAPS]; TAPS]>::uninit(), weights.wrapping_add(plane));
                // Weights that the registers cannot hold take less code in a loop.
                for row in 0..if F::WEIGHTED && TAPS > 3 { rolled::<V>(TAPS) } else { TAPS } {
                    for tap in 0..TAPS {
                        let weight = if F::WEIGHTED { Self::by_halves(from, twin) } else { V::zero() };
                        held.as_mut_ptr().cast::<V>().add(row * TAPS + tap).write(weight);
                        from = stepped(from, 1, job.weight_stride);
                    }
                }
                let mut phase = 0;
                while phase < phases {
                    Self::phase(job, part, (&picks, held.assume_init_ref()), [phase, phases], planes == 2);
                    phase = opaque(phase + 1);
                }
                plane = opaque(plane + planes);
            }
        }
    }
}

impl<V: Pick, F: Fold, const TAPS: usize, const STEP: usize> Shape<V, F, TAPS, STEP> {
    /// The first value in the lower lanes, and that of its twin in the upper.
    #[inline(always)]
    unsafe fn by_halves(values: *const f32, twin: usize) -> V {
        // SAFETY: the caller has both.
        unsafe { V::splat(values.read()).first_or(HALF, V::splat(values.add(twin).read())) }
    }

    /// Makes the rows of one phase.
    #[inline(always)]
    unsafe fn phase(
        job: &Planes,
        part: &Part<V>,
        (picks, weights): (&[V::Picks; TAPS], &[[V; TAPS]; TAPS]),
        [phase, phases]: [usize; 2],
        has_twins: bool,
    ) {
        let down = &job.slides[0];
        // The windows above the first are dropped, but their rows are its own too.
        let mut row = phase as isize - (Open::<V, F, TAPS, STEP>::ABOVE * phases) as isize;
        let mut fresh = row * down.stride as isize - down.before + ((TAPS - STEP) * down.dilation) as isize;
        // SAFETY: only rows and lanes within the planes are read, and only the strip's own are written. An average has
        // the count of each row in scratch.
        unsafe {
            let (mut open, padding) = (Open::<V, F, TAPS, STEP>::new(), V::splat(F::NEUTRAL));
            while row < down.output as isize {
                unrolled!(for V, index in 0..STEP, of at most [0 1] => {
                    let input = opaque((fresh as usize).wrapping_add(index * down.dilation));
                    if input < down.input {
                        let (offset, mut pair) = (input as isize * job.input.col, [padding; 2]);
                        for vector in 0..2 {
                            let (first, lanes) = part.inputs[vector];
                            pair[vector] = padding.load_where(first.wrapping_byte_offset(offset), lanes);
                        }
                        V::prefetch(part.inputs[1].0.wrapping_byte_offset(offset.wrapping_add(part.prefetch_offset)).cast());
                        let mut taps = [padding; TAPS];
                        for tap in 0..TAPS {
                            taps[tap] = V::pick(pair, picks[tap]);
                        }
                        open.fold_row(index, taps, weights);
                    } else {
                        seldom();
                    }
                });
                let folded = open.close();
                if let Ok(row) = usize::try_from(row) {
                    let operand = match F::COUNTS {
                        true => part.operand.mul(V::splat(job.scratch.cast::<f32>().add(row).read())),
                        false => part.operand,
                    };
                    let (value, offset) = (F::finish(folded, &job.post_ops, operand), row as isize * job.output.col);
                    let to = |twin: usize| part.outputs[twin].0.cast_mut().wrapping_byte_offset(offset);
                    value.store_where(to(0), part.outputs[0].1);
                    if has_twins {
                        value.store_where(to(1), part.outputs[1].1);
                    }
                } else {
                    seldom();
                }
                row = opaque((row + phases as isize) as usize) as isize;
                fresh += (phases * down.stride) as isize;
            }
        }
    }
}
