//! Depthwise convolution and pooling, with vectors along the rows of each channel's plane.
//!
//! A plane is first copied into scratch with its padding, so that any tap of any window is one plain load.

use core::marker::PhantomData;

use super::fold::Fold;
use crate::buffer::CACHE_LINE;
use crate::generic::math::Interleave;
use crate::generic::target::Body;
use crate::generic::tile::opaque;
use crate::inventory::Planes;

/// The vectors of a tile.
const VECTORS: usize = 4;
const FLOAT: isize = size_of::<f32>() as isize;

pub(crate) struct AlongRows<V, F>(PhantomData<(V, F)>);

/// A job, and where its plane lies in scratch. Distances are in `f32`s.
struct Staged {
    job: Planes,
    /// Column 0 of the first row that windows cover.
    origin: *mut f32,
    /// From a row's even columns to its odd ones, and from one row to the next.
    pitch: usize,
    row: usize,
}

impl Staged {
    /// From a window's own place in a row to one of its taps.
    #[inline(always)]
    fn tap(&self, tap: usize) -> isize {
        let (col, shift) = ((tap * self.job.dilations[1]) as isize - self.job.before[1], self.job.strides[1] - 1);
        (col >> shift) + (col & shift as isize) * self.pitch as isize
    }
}

/// One channel's part of a job.
#[derive(Clone, Copy)]
struct Channel<V> {
    weights: *const f32,
    /// That of [`Fold::finish`].
    operand: V,
    output: *mut f32,
}

impl<V: Interleave, F: Fold> Body for AlongRows<V, F> {
    type Job = Planes;

    #[inline(always)]
    unsafe fn run(job: &Planes, input: *const u8, weights: *const u8, output: *mut u8) {
        let ((margin, pitch), scratch) = (job.margin_and_pitch(), job.scratch.cast::<f32>());
        let staged = &Staged { job: *job, origin: scratch.wrapping_add(margin), pitch, row: pitch * job.strides[1] };
        let job = &staged.job;
        let is_small = !V::EMULATED && job.taps == [3, 3] && job.dilations[0] == 1 && job.output_size[0] >= VECTORS;
        // SAFETY: scratch is as large as the job says, and the loops stay within its channels.
        unsafe {
            // Planes differ only within the image, so the padding is written once.
            for vector in 0..(margin + job.padded_rows() * staged.row + CACHE_LINE / FLOAT as usize) / V::LANES {
                V::splat(F::NEUTRAL).store(scratch.add(vector * V::LANES));
            }
            for index in 0..job.channels {
                let plane = input.offset(job.input.offset(index, 0)).cast();
                if job.strides[1] == 1 {
                    Self::stage::<1>(staged, plane)
                } else {
                    Self::stage::<2>(staged, plane)
                }
                let has_bias = F::WEIGHTED && !job.ending.bias.is_null();
                let otherwise = if F::COUNTS { job.ending.divisor } else { 0.0 };
                let channel = Channel {
                    weights: weights.cast::<f32>().wrapping_add(index),
                    operand: V::splat(if has_bias { job.ending.bias.add(index).read() } else { otherwise }),
                    output: output.offset(job.output.offset(index, 0)).cast(),
                };
                match job.strides[0] {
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
        let (job, [height, width]) = (&staged.job, staged.job.input_size);
        let (top, bottom) =
            ((-job.before[0]).max(0), (job.padded_rows() as isize - job.before[0]).min(height as isize));
        let first = (
            plane.wrapping_byte_offset(top.wrapping_mul(job.input.col)),
            staged.origin.wrapping_add(job.before[0].max(0) as usize * staged.row),
        );
        let steps = width / (STRIDE * V::LANES);
        let (whole, rest) = (steps * STRIDE * V::LANES, width % (STRIDE * V::LANES));
        // SAFETY: only the plane's own columns are read, and a run has room for whole vectors of them.
        unsafe {
            let (mut from, mut to) = first;
            for _ in top..if steps > 0 { bottom } else { top } {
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
            for _ in top..if rest > 0 { bottom } else { top } {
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
        let (job, [height, width]) = (&staged.job, staged.job.output_size);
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
                    // Hidden, or the compiler would work out every load's address before each row of tiles.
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
                    let output = channel.output.byte_offset(top as isize * job.output.col).add(col);
                    Self::store(job, channel, tile, output, job.output.col, width - col);
                    col += V::LANES;
                }
            }
        }
    }

    /// Tiles go down the rows if there are enough of them, and else along.
    #[inline(always)]
    unsafe fn any_window(staged: &Staged, channel: Channel<V>) {
        let (job, [height, width]) = (&staged.job, staged.job.output_size);
        let (down, vector) = ([job.strides[0] * staged.row, job.output.col as usize], [V::LANES, size_of::<V>()]);
        let rows = if height >= VECTORS { VECTORS } else { 1 };
        // SAFETY: as above.
        unsafe {
            for tile in 0..height.div_ceil(rows) {
                let (top, mut col) = ((tile * rows).min(height - rows), 0);
                while col < width {
                    let is_along = rows == 1 && col + VECTORS * V::LANES <= width;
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

    /// Its vectors are `steps` apart: in `f32`s of scratch, and in bytes of the output.
    #[inline(always)]
    unsafe fn tile<const COUNT: usize>(
        staged: &Staged,
        channel: Channel<V>,
        [top, col]: [usize; 2],
        steps: [usize; 2],
    ) {
        let job = &staged.job;
        // SAFETY: the caller's tile lies within the plane, and scratch holds all its taps.
        unsafe {
            let mut tile = [V::splat(F::NEUTRAL); COUNT];
            for row in 0..job.taps[0] {
                let input = staged.origin.add((top * job.strides[0] + row * job.dilations[0]) * staged.row + col);
                for tap in 0..job.taps[1] {
                    let (input, weight) =
                        (input.offset(staged.tap(tap)), Self::weight(job, channel, row * job.taps[1] + tap));
                    for index in 0..COUNT {
                        tile[index] = F::step(tile[index], V::load(input.add(index * steps[0])), weight);
                    }
                }
            }
            let output = channel.output.byte_offset(top as isize * job.output.col).add(col);
            Self::store(job, channel, tile, output, steps[1] as isize, job.output_size[1] - col);
        }
    }

    #[inline(always)]
    unsafe fn store<const COUNT: usize>(
        job: &Planes,
        channel: Channel<V>,
        tile: [V; COUNT],
        mut output: *mut f32,
        step: isize,
        cols: usize,
    ) {
        for index in 0..COUNT {
            let value = F::finish(tile[index], &job.ending, channel.operand);
            // SAFETY: each of the caller's vectors has at least this many columns left.
            unsafe { value.store_first(output, cols.min(V::LANES)) };
            output = output.map_addr(opaque).wrapping_byte_offset(step);
        }
    }
}
