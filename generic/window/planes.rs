//! Depthwise convolution and pooling in NCHW, with vectors along the rows of each channel's plane.
//!
//! A plane is first copied into scratch with its padding, so that any tap of any window is one plain load.

use core::marker::PhantomData;

use super::fold::{Average, Fold};
use super::strip::{counted, stepped};
use super::wide;
use crate::generic::math::Interleave;
use crate::generic::target::Body;
use crate::generic::tile::{opaque, rolled};
use crate::inventory::{Planes, Slide, Strides};
use crate::types::CACHE_LINE;

/// The vectors of a tile.
const VECTORS: usize = 4;
const FLOAT: isize = size_of::<f32>() as isize;

pub(crate) struct AlongRows<V, F>(PhantomData<(V, F)>);

/// A job, and where its plane lies in scratch. Distances are in `f32`s.
struct Staged {
    job: Planes,
    /// Column 0 of the first row that windows cover.
    origin: *mut f32,
    /// From one run of a row to the next, and from one row to the next.
    pitch: usize,
    row: usize,
    /// For each row of the output and for each column, those of its window that an average counts.
    counted: [*mut f32; 2],
}

impl Staged {
    /// How many of a plane's rows windows cover, and where the first one lies and is staged.
    #[inline(always)]
    fn rows(&self, plane: *const f32) -> (usize, (*const f32, *mut f32)) {
        let (job, down) = (&self.job, &self.job.slides[0]);
        let (top, bottom) =
            ((-down.before).max(0), (job.padded_rows() as isize - down.before).min(down.input as isize));
        let from = plane.wrapping_byte_offset(top.wrapping_mul(job.input.col));
        ((bottom - top).max(0) as usize, (from, self.origin.wrapping_add(down.before.max(0) as usize * self.row)))
    }

    /// Copies those rows for any stride.
    #[inline(never)]
    unsafe fn deal_out(&self, plane: *const f32) {
        let ((rows, (mut from, mut to)), across) = (self.rows(plane), &self.job.slides[1]);
        for _ in 0..rows {
            for run in 0..across.stride.min(across.input) {
                for (place, col) in (run..across.input).step_by(across.stride).enumerate() {
                    // SAFETY: the column lies within the plane, and a run has room for all of its own.
                    unsafe { to.add(run * self.pitch + place).write(from.add(col).read()) }
                }
            }
            (from, to) = (from.wrapping_byte_offset(self.job.input.col), to.wrapping_add(self.row));
        }
    }

    /// From a window's own place in a row to one of its taps.
    #[inline(always)]
    fn tap(&self, tap: usize) -> isize {
        let across = &self.job.slides[1];
        let (col, stride) = ((tap * across.dilation) as isize - across.before, across.stride as isize);
        let (place, run) = if stride <= 2 {
            (col >> (stride - 1), col & (stride - 1))
        } else {
            (col.div_euclid(stride), col.rem_euclid(stride))
        };
        place + run * self.pitch as isize
    }
}

/// Writes the taps that each of `outputs` averages counts. Those past the slide's own repeat its last.
#[inline(never)]
pub(super) unsafe fn count(slide: &Slide, outputs: usize, counts: *mut f32) {
    for output in 0..outputs {
        // SAFETY: the caller has room for them.
        unsafe { counts.add(output).write(counted::<Average>(slide, opaque(output).min(slide.output - 1))) }
    }
}

/// One channel's part of a job.
#[derive(Clone, Copy)]
struct Channel<V> {
    weights: *const f32,
    bias: V,
    output: *mut f32,
}

impl<V: Interleave, F: Fold> Body for AlongRows<V, F> {
    type Job = Planes;

    #[inline(always)]
    unsafe fn run(job: &Planes, input: *const u8, weights: *const u8, output: *mut u8) {
        let [down, across] = job.slides;
        if !F::WEIGHTED && job.is_global(F::IN_ANY_ORDER) {
            // SAFETY: that is its condition.
            return unsafe { wide::whole_planes::<V, F>(job, input.cast(), output.cast()) };
        }
        let ((margin, pitch), scratch) = (job.margin_and_pitch(), job.scratch.cast::<f32>());
        let row = pitch * across.stride;
        let floats = margin + job.padded_rows() * row + CACHE_LINE / FLOAT as usize;
        let counts = [scratch.wrapping_add(floats + pitch), scratch.wrapping_add(floats)];
        let staged = &Staged { job: *job, origin: scratch.wrapping_add(margin), pitch, row, counted: counts };
        let job = &staged.job;
        // Vectors with masks pick these taps instead.
        let is_small =
            !V::EMULATED && !V::MASKS && (down.taps, across.taps, down.dilation) == (3, 3, 1) && down.output >= VECTORS;
        // SAFETY: scratch is as large as the job says, and the loops stay within its channels.
        unsafe {
            // Planes differ only within the image, so the padding is written once.
            for vector in 0..floats / V::LANES {
                V::splat(F::NEUTRAL).store(scratch.add(vector * V::LANES));
            }
            if F::COUNTS {
                count(&job.counted[0], down.output, counts[0]);
                count(&job.counted[1], pitch, counts[1]);
            }
            for index in 0..job.channels {
                let plane = input.offset(job.input.offset(index, 0)).cast();
                match across.stride {
                    1 => Self::stage::<1>(staged, plane),
                    2 if !V::EMULATED => Self::stage::<2>(staged, plane),
                    _ => staged.deal_out(plane),
                }
                let has_bias = F::WEIGHTED && !job.post_ops.bias.is_null();
                let channel = Channel {
                    weights: weights.cast::<f32>().wrapping_add(index),
                    bias: V::splat(if has_bias { job.post_ops.bias.add(index).read() } else { 0.0 }),
                    output: output.offset(job.output.offset(index, 0)).cast(),
                };
                match down.stride {
                    1 if is_small => Self::three_by_three::<1>(staged, channel),
                    2 if is_small => Self::three_by_three::<2>(staged, channel),
                    _ => Self::any_window(staged, channel),
                }
            }
        }
    }
}

impl<V: Interleave, F: Fold> AlongRows<V, F> {
    /// Copies the rows of a plane that windows cover.
    #[inline(always)]
    unsafe fn stage<const STRIDE: usize>(staged: &Staged, plane: *const f32) {
        let (job, width, (rows, first)) = (&staged.job, staged.job.slides[1].input, staged.rows(plane));
        let steps = width / (STRIDE * V::LANES);
        let (whole, rest) = (steps * STRIDE * V::LANES, width % (STRIDE * V::LANES));
        // SAFETY: only the plane's own columns are read, and a run has room for whole vectors of them.
        unsafe {
            let (mut from, mut to) = first;
            for _ in 0..if steps > 0 { rows } else { 0 } {
                let mut step = 0;
                while step < steps {
                    let from = from.add(step * STRIDE * V::LANES);
                    Self::put::<STRIDE>(
                        staged,
                        [V::load(from), V::load(from.add((STRIDE - 1) * V::LANES))],
                        to.add(step * V::LANES),
                    );
                    step = opaque(step + 1);
                }
                (from, to) = (from.wrapping_byte_offset(job.input.col), to.wrapping_add(staged.row));
            }

            let (mut from, mut to, neutral) =
                (first.0.wrapping_add(whole), first.1.wrapping_add(steps * V::LANES), V::splat(F::NEUTRAL));
            for _ in 0..if rest > 0 { rows } else { 0 } {
                let mut last = [neutral; 2];
                for index in 0..STRIDE {
                    if rest > index * V::LANES {
                        let lanes = V::LANES.min(rest - index * V::LANES);
                        let values = V::load_first(from.add(index * V::LANES), lanes);
                        last[index] = if F::NEUTRAL == 0.0 { values } else { values.first_or(lanes, neutral) };
                    }
                }
                Self::put::<STRIDE>(staged, last, to);
                (from, to) = (from.wrapping_byte_offset(job.input.col), to.wrapping_add(staged.row));
            }
        }
    }

    /// Stores the first vector; or for a stride of 2, both of them split.
    #[inline(always)]
    unsafe fn put<const STRIDE: usize>(staged: &Staged, [first, second]: [V; 2], to: *mut f32) {
        let runs = if STRIDE == 2 { first.deinterleave(second) } else { [first; 2] };
        for run in 0..STRIDE {
            // SAFETY: the caller's row has these runs.
            unsafe { runs[run].store(to.add(run * staged.pitch)) }
        }
    }

    #[inline(always)]
    unsafe fn weight(job: &Planes, channel: Channel<V>, tap: usize) -> V {
        // SAFETY: the caller's tap is one of the job's.
        unsafe {
            V::splat(if F::WEIGHTED {
                channel.weights.byte_offset(tap as isize * job.weight_stride).read()
            } else {
                0.0
            })
        }
    }

    /// The weights stay in registers, and a tile goes down the rows so that its windows share their loads.
    #[inline(always)]
    unsafe fn three_by_three<const STRIDE: usize>(staged: &Staged, channel: Channel<V>) {
        let (job, [height, width]) = (&staged.job, [staged.job.slides[0].output, staged.job.slides[1].output]);
        let taps = [staged.tap(0), staged.tap(1), staged.tap(2)];
        // SAFETY: the last tile is moved back to overlap the one before, so all lie within the plane.
        unsafe {
            let mut weights = [V::zero(); 9];
            for tap in 0..9 {
                weights[tap] = Self::weight(job, channel, tap);
            }
            for tile in 0..height.div_ceil(VECTORS) {
                let (top, mut col) = ((tile * VECTORS).min(height - VECTORS), 0);
                while col < width {
                    // Without a compiler barrier, every load's address would be worked out before each row of tiles.
                    let mut input = staged.origin.add(top * STRIDE * staged.row + col).map_addr(opaque);
                    let mut tile = [V::splat(F::NEUTRAL); VECTORS];
                    macro_rules! rows {
                        ($($row:literal)*) => {$(
                            for tap in 0..if $row < (VECTORS - 1) * STRIDE + 3 { 3 } else { 0 } {
                                let x = V::load(input.offset(taps[tap]));
                                for index in 0..VECTORS {
                                    if let Some(down @ 0..3) = usize::checked_sub($row, index * STRIDE) {
                                        tile[index] = F::step(tile[index], x, weights[3 * down + tap]).settled();
                                    }
                                }
                            }
                            input = input.map_addr(opaque).wrapping_add(staged.row);
                        )*};
                    }
                    rows!(0 1 2 3 4 5 6 7 8);
                    let _ = input;
                    Self::store(staged, channel, tile, [top, col], [1, 0]);
                    col += V::LANES;
                }
            }
        }
    }

    /// Tiles go down the rows if there are enough of them, and else along.
    #[inline(always)]
    unsafe fn any_window(staged: &Staged, channel: Channel<V>) {
        let (height, width) = (staged.job.slides[0].output, staged.job.slides[1].output);
        let (down, vector) = ([1, 0], [0, V::LANES]);
        // A wide average has chains enough in one vector.
        let is_wide = F::COUNTS && staged.job.is_wide;
        let rows = if height >= VECTORS && !is_wide { VECTORS } else { 1 };
        // SAFETY: as above.
        unsafe {
            for tile in 0..height.div_ceil(rows) {
                let (top, mut col) = ((tile * rows).min(height - rows), 0);
                while col < width {
                    let is_along = rows == 1 && !is_wide && col + VECTORS * V::LANES <= width;
                    if rows > 1 || is_along {
                        Self::tile::<VECTORS>(staged, channel, [top, col], if is_along { vector } else { down });
                    } else {
                        Self::tile::<1>(staged, channel, [top, col], down);
                    }
                    col += if is_along { VECTORS * V::LANES } else { V::LANES };
                }
            }
        }
    }

    /// Its vectors are `steps` rows and columns apart.
    #[inline(always)]
    unsafe fn tile<const COUNT: usize>(
        staged: &Staged,
        channel: Channel<V>,
        [top, col]: [usize; 2],
        steps: [usize; 2],
    ) {
        let (job, [down, across]) = (&staged.job, &staged.job.slides);
        let (step, is_wide) = (steps[0] * down.stride * staged.row + steps[1], COUNT == 1 && F::COUNTS && job.is_wide);
        let at = |row: usize, tap: usize| {
            let first = (top * down.stride + row * down.dilation) * staged.row + col;
            staged.origin.cast_const().wrapping_add(first).wrapping_offset(staged.tap(tap))
        };
        // SAFETY: the caller's tile lies within the plane, and scratch holds all its taps.
        unsafe {
            let mut tile = [V::splat(F::NEUTRAL); COUNT];
            if is_wide {
                tile = wide::sums([down.taps, across.taps], at, step, V::LANES);
            }
            for row in 0..if is_wide { 0 } else { down.taps } {
                for tap in 0..across.taps {
                    let (input, weight) = (at(row, tap), Self::weight(job, channel, row * across.taps + tap));
                    for index in 0..COUNT {
                        tile[index] = F::step(tile[index], V::load(input.add(index * step)), weight);
                    }
                }
            }
            Self::store(staged, channel, tile, [top, col], steps);
        }
    }

    #[inline(always)]
    unsafe fn store<const COUNT: usize>(
        staged: &Staged,
        channel: Channel<V>,
        tile: [V; COUNT],
        [top, left]: [usize; 2],
        steps: [usize; 2],
    ) {
        let (job, lanes) = (&staged.job, V::LANES.min(staged.job.slides[1].output - left));
        let strides = Strides { row: job.output.col, col: FLOAT };
        let first = channel.output.wrapping_byte_offset(strides.offset(top, left));
        let (step, [rows, cols], mut values) = (strides.offset(steps[0], steps[1]), staged.counted, tile);
        // SAFETY: each of the caller's vectors has this many columns left, and their counts fill whole vectors.
        unsafe {
            for index in 0..COUNT {
                let operand = match F::COUNTS {
                    true => V::load(cols.add(left + index * steps[1]))
                        .mul(V::splat(rows.add(top + index * steps[0]).read())),
                    false => channel.bias,
                };
                values[index] = F::finish(tile[index], &job.post_ops, operand);
            }
            if V::MASKS || lanes == V::LANES {
                for index in 0..COUNT {
                    values[index].store_first(stepped(first, index, step).cast_mut(), lanes);
                }
            } else {
                // Without masks, a partial store is too much code to unroll.
                let waiting = { values };
                for index in 0..rolled::<V>(COUNT).min(COUNT) {
                    waiting[index].store_first(stepped(first, index, step).cast_mut(), lanes);
                }
            }
        }
    }
}
