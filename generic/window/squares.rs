//! Depthwise convolution and pooling of square windows, on planes that are read where they lie.
//!
//! A strip of one vector of outputs goes down a plane. Each row under it is loaded once, and one shuffle for each column
//! of taps deals it out to all the windows that are open there, whatever the stride and the dilation.

#![allow(unused_assignments, reason = "the last turn of an unrolled loop steps its pointers too")]

use core::marker::PhantomData;

use super::fold::{Fold, Open};
use super::planes::AlongRows;
use super::strip::{counted, stepped};
use crate::generic::math::Interleave;
use crate::generic::target::Body;
use crate::generic::tile::opaque;
use crate::inventory::{Planes, Slide};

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

/// It leaves other windows to [`AlongRows`].
pub(crate) struct Squares<V, F>(PhantomData<(V, F)>);

impl<V: Pick, F: Fold> Body for Squares<V, F> {
    type Job = Planes;

    #[inline(always)]
    unsafe fn run(job: &Planes, input: *const u8, weights: *const u8, output: *mut u8) {
        if !job.has_small_squares(F::WEIGHTED) {
            // SAFETY: the job is the same.
            return unsafe { AlongRows::<V, F>::run(job, input, weights, output) };
        }
        let (job, origins) = (&{ *job }, (input.cast(), weights.cast(), output.cast()));
        // SAFETY: each arm's constants are the job's.
        unsafe {
            match (job.slides[0].taps, job.slides[0].phases().1) {
                (2, 1) => Self::planes::<2, 1>(job, origins),
                (2, _) => Self::planes::<2, 2>(job, origins),
                (3, 1) => Self::planes::<3, 1>(job, origins),
                (3, 2) => Self::planes::<3, 2>(job, origins),
                (3, _) => Self::planes::<3, 3>(job, origins),
                (5, 1) => Self::planes::<5, 1>(job, origins),
                (5, 2) => Self::planes::<5, 2>(job, origins),
                (5, _) => Self::planes::<5, 5>(job, origins),
                (7, 1) if F::WEIGHTED => Self::planes::<7, 1>(job, origins),
                (7, 2) if F::WEIGHTED => Self::planes::<7, 2>(job, origins),
                _ if F::WEIGHTED => Self::planes::<7, 7>(job, origins),
                _ => {}
            }
        }
    }
}

/// The input of planes that stay in the nearest cache while each strip passes over them in turn.
const GROUP_BYTES: usize = 8 << 10;

/// One vector of columns of any plane, or half a vector of each of two. Its bits name lanes.
struct Strip<V> {
    /// Those of the pair of vectors that its taps are picked from which lie within the rows.
    readable: [u32; 2],
    /// Those of each plane. The second may have none.
    written: [u32; 2],
    /// The columns of each window that an average counts.
    counted: V,
}

/// A strip's part of one plane, or of two.
struct Part<V, const TAPS: usize> {
    /// Each vector's place in row 0.
    inputs: [*const f32; 2],
    outputs: [*mut f32; 2],
    weights: [[V; TAPS]; TAPS],
    bias: V,
    /// The bytes to the input and the output that come next: in other planes, or else further down.
    ahead: [isize; 2],
}

/// A bit for each input from an output's window on that lies within the input.
#[inline(always)]
fn within(slide: &Slide, output: usize) -> u32 {
    let start = slide.start(output);
    let before = |place: isize| ((1u64 << (place - start).clamp(0, u32::BITS as isize)) - 1) as u32;
    before(slide.input as isize) & !before(0)
}

impl<V: Pick, F: Fold> Squares<V, F> {
    /// Each window of a [phase](Slide::phases) takes `STEP` rows that the one above it did not.
    #[inline(always)]
    unsafe fn planes<const TAPS: usize, const STEP: usize>(
        job: &Planes,
        (input, weights, output): (*const f32, *const f32, *mut f32),
    ) {
        const { assert!(2 * V::LANES == Planes::PICKED_FROM) };
        let ([down, across], (planes, width)) = (&job.slides, job.strips());
        let (phases, half) = (down.phases().0, V::LANES / 2);
        // From the first vector of a pair to the second, within a row.
        let apart = if planes == 1 { V::LANES } else { 0 };
        let plane_bytes = job.padded_rows().saturating_mul(across.input).saturating_mul(size_of::<f32>());
        let group =
            if across.output <= width { 2 } else { planes * (GROUP_BYTES >> plane_bytes.ilog2()).div_ceil(2).max(1) };
        // SAFETY: the loops stay within the job's channels, taps and pixels.
        unsafe {
            let (numbers, stride) = (V::zero().lane_numbers(), V::splat(across.stride as i32 as f32));
            let in_second = numbers.sub(V::splat(half as f32)).mul_add(stride, V::splat(V::LANES as f32));
            let starts = numbers.mul(stride).first_or(V::LANES / planes, in_second);
            let mut picks = [starts.picks(); TAPS];
            for tap in 1..TAPS {
                picks[tap] = starts.add(V::splat((tap * across.dilation) as i32 as f32)).picks();
            }
            let (mut first, mut col) = (0, 0);
            while first < job.channels {
                let (readable, written) = (within(across, col), (1 << width.min(across.output - col)) - 1);
                let mut strip = Strip {
                    readable: [readable, readable >> apart],
                    written: [written, if planes == 2 { written << half } else { 0 }],
                    counted: V::zero(),
                };
                if F::COUNTS {
                    let (ones, counted) = ([1.0; u32::BITS as usize].as_ptr(), within(&job.counted[1], col));
                    let pair = [V::zero().load_where(ones, counted), V::zero().load_where(ones, counted >> apart)];
                    for tap in 0..TAPS {
                        strip.counted = strip.counted.add(V::pick(pair, picks[tap]));
                    }
                }
                let end = if across.output <= width { job.channels } else { job.channels.min(first + group) };
                let (input, output, mut lower) = (input.wrapping_offset(across.start(col)), output.add(col), first);
                while lower < end {
                    // An odd plane out is its own twin.
                    let upper = (lower + planes).min(end) - 1;
                    let has_bias = F::WEIGHTED && !job.ending.bias.is_null();
                    let mut part = Part {
                        inputs: [
                            stepped(input, lower, job.input.row),
                            stepped(input.wrapping_add(apart), upper, job.input.row),
                        ],
                        outputs: [
                            stepped(output, lower, job.output.row).cast_mut(),
                            stepped(output.wrapping_sub(half), upper, job.output.row).cast_mut(),
                        ],
                        weights: [[V::zero(); TAPS]; TAPS],
                        bias: if has_bias {
                            Self::by_halves(job.ending.bias.add(lower), upper - lower)
                        } else {
                            V::zero()
                        },
                        ahead: if lower + group < job.channels {
                            [job.input.offset(group, 0), job.output.offset(group, 0)]
                        } else {
                            [job.input.offset(0, down.output * down.stride), job.output.offset(0, down.output)]
                        },
                    };
                    let mut from = weights.wrapping_add(lower);
                    unrolled!(for V, row in 0..if F::WEIGHTED { TAPS } else { 0 }, of at most [0 1 2 3 4 5 6] => {
                        for tap in 0..TAPS {
                            part.weights[row % TAPS][tap] = Self::by_halves(from, upper - lower);
                            from = stepped(from, 1, job.weight_stride);
                        }
                    });
                    let mut phase = 0;
                    while phase < phases {
                        Self::roll::<TAPS, STEP>(job, &strip, &picks, &part, [phase, phases]);
                        phase = opaque(phase + 1);
                    }
                    lower = opaque(lower + planes);
                }
                (first, col) = if col + width < across.output { (first, opaque(col + width)) } else { (end, 0) };
            }
        }
    }

    /// The first value in the lower lanes, and its twin in the upper.
    #[inline(always)]
    unsafe fn by_halves(values: *const f32, twin: usize) -> V {
        // SAFETY: the caller has both.
        unsafe { V::splat(values.read()).first_or(V::LANES / 2, V::splat(values.add(twin).read())) }
    }

    /// Makes every `phases`th row of a strip.
    #[inline(always)]
    unsafe fn roll<const TAPS: usize, const STEP: usize>(
        job: &Planes,
        strip: &Strip<V>,
        picks: &[V::Picks; TAPS],
        part: &Part<V, TAPS>,
        [phase, phases]: [usize; 2],
    ) {
        let (down, above) = (&job.slides[0], Open::<V, F, TAPS, STEP>::ABOVE);
        // The windows above the first are dropped, but their rows are its own too.
        let mut row = phase as isize - (above * phases) as isize;
        let mut fresh = row * down.stride as isize - down.before + ((TAPS - STEP) * down.dilation) as isize;
        // SAFETY: only rows and lanes within the planes are read, and only the strip's own are written.
        unsafe {
            let mut open = Open::<V, F, TAPS, STEP>::new();
            while row < down.output as isize {
                unrolled!(for V, index in 0..STEP, of at most [0 1 2 3 4 5 6] => {
                    let input = opaque((fresh as usize).wrapping_add(index * down.dilation));
                    if input < down.input {
                        let (offset, padding) = (input as isize * job.input.col, V::splat(F::NEUTRAL));
                        let (first, second) = (part.inputs[0].wrapping_byte_offset(offset), part.inputs[1].wrapping_byte_offset(offset));
                        let pair = [padding.load_where(first, strip.readable[0]), padding.load_where(second, strip.readable[1])];
                        V::prefetch(second.wrapping_byte_offset(part.ahead[0]).cast());
                        let mut taps = [padding; TAPS];
                        for tap in 0..TAPS {
                            taps[tap] = V::pick(pair, picks[tap]);
                        }
                        open.fold_row(index, taps, &part.weights);
                    }
                });
                let folded = open.close();
                if row >= 0 {
                    let rows = V::splat(counted::<F>(&job.counted[0], row as usize));
                    let operand = if F::COUNTS { strip.counted.mul(rows) } else { part.bias };
                    let (value, offset) = (F::finish(folded, &job.ending, operand), row * job.output.col);
                    value.store_where(part.outputs[0].wrapping_byte_offset(offset), strip.written[0]);
                    V::prefetch(part.outputs[0].wrapping_byte_offset(offset.wrapping_add(part.ahead[1])).cast());
                    if strip.written[1] != 0 {
                        value.store_where(part.outputs[1].wrapping_byte_offset(offset), strip.written[1]);
                    }
                }
                (row, fresh) =
                    (opaque((row + phases as isize) as usize) as isize, fresh + (phases * down.stride) as isize);
            }
        }
    }
}
