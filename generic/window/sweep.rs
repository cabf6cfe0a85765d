//! Depthwise convolution and pooling in NHWC, with vectors across the channels.

use core::marker::PhantomData;

use super::fold::Fold;
use super::roll::{self, Roll};
use super::strip::{CHAINS, Input, Place, Strip, Tile, counted, stepped};
use super::wide;
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::generic::tile::opaque;
use crate::inventory::Sweep;

pub(crate) struct AcrossChannels<I, F>(PhantomData<(I, F)>);

impl<V: Math, I: Input<Floats = V>, F: Fold> Body for AcrossChannels<I, F> {
    type Job = Sweep;

    #[inline(always)]
    unsafe fn run(job: &Sweep, input: *const u8, weights: *const u8, output: *mut u8) {
        let (job, origins) = (&{ *job }, [input.cast(), weights.cast(), output.cast_const().cast()]);
        let [down, across] = &job.slides;
        // Strips are for rows that give several chains, and windows that are not mostly padding.
        let has_strips = across.output >= 3.min(job.channels / V::LANES) && across.taps <= 4 * across.input;
        // Poolings that share no loads are best read in order, and have no weights to hold.
        let is_in_order = !F::WEIGHTED && across.taps <= across.stride && job.channels >= CHAINS * V::LANES;
        let has_strips = has_strips && !is_in_order && !(F::COUNTS && job.is_wide);
        // SAFETY: the loops stay within the job's pixels.
        unsafe {
            if !I::IS_BYTE && (!has_strips || across.output == 1 || V::EMULATED && job.channels < V::LANES) {
                for row in 0..down.output {
                    for col in 0..across.output {
                        Self::pixel(job, Place::new::<F>(job, origins, [row, col]), col);
                    }
                }
                return;
            }
            let rolls = roll::suits::<V, F>(job);
            let (most, mut col) = (if rolls { roll::most_pixels(across.taps) } else { CHAINS }, 0);
            while col < across.output {
                // The last two strips share what is left, so that both have several chains.
                let left = across.output - col;
                let strip = &Strip::new::<F>(job, col, if left <= most { left } else { most.min(left.div_ceil(2)) });
                match across.taps {
                    _ if !rolls => Self::strip(job, strip, origins),
                    5 if F::IN_ANY_ORDER => Roll::<I, F, 5>::strip(job, strip, origins),
                    _ => Roll::<I, F, 3>::strip(job, strip, origins),
                }
                col += strip.pixels;
            }
        }
    }
}

impl<V: Math, I: Input<Floats = V>, F: Fold> AcrossChannels<I, F> {
    /// All channels of one pixel.
    #[inline(always)]
    unsafe fn pixel(job: &Sweep, mut place: Place, col: usize) {
        let (across, mut channel) = (&job.slides[1], 0);
        let (taps, count) = (across.taps_of(col), place.counted_rows * counted::<F>(&job.counted[1], col));
        place.input = stepped(place.input, taps.start * across.dilation, job.input.col);
        place.weights = stepped(place.weights, taps.start, job.weights.col);
        let window = (taps.end - taps.start, count);
        // SAFETY: the vectors stay within the job's channels.
        unsafe {
            while !V::EMULATED && channel + CHAINS * V::LANES <= job.channels {
                Self::vectors::<CHAINS>(job, place, window, channel, V::LANES);
                channel += CHAINS * V::LANES;
            }
            while channel + 3 * V::LANES <= job.channels {
                Self::vectors::<3>(job, place, window, channel, V::LANES);
                channel += 3 * V::LANES;
            }
            while channel < job.channels {
                Self::vectors::<1>(job, place, window, channel, V::LANES.min(job.channels - channel));
                channel += V::LANES;
            }
        }
    }

    /// Vectors of `lanes` channels of one pixel, whose window has `cols` columns and counts as `count` taps.
    #[inline(always)]
    unsafe fn vectors<const COUNT: usize>(
        job: &Sweep,
        place: Place,
        (cols, count): (usize, f32),
        channel: usize,
        lanes: usize,
    ) {
        let [down, across] = &job.slides;
        let mut rows = (place.input.wrapping_add(channel), place.weights.wrapping_add(channel));
        // SAFETY: the loops stay within the window.
        unsafe {
            let mut tile = [V::splat(F::NEUTRAL); COUNT];
            let is_wide = F::COUNTS && job.is_wide;
            if is_wide {
                let at = |row: usize, col: usize| {
                    rows.0.wrapping_byte_offset(job.input.offset(row * down.dilation, col * across.dilation))
                };
                tile = wide::sums([place.rows, cols], at, V::LANES, lanes);
            }
            for _ in 0..if is_wide { 0 } else { place.rows } {
                let (mut input, mut weights) = rows;
                rows = (stepped(input, down.dilation, job.input.row), stepped(weights, 1, job.weights.row));
                let mut col = 0;
                while col < cols {
                    for vector in 0..COUNT {
                        let weight = F::load(weights.wrapping_add(vector * V::LANES), lanes);
                        tile[vector] =
                            F::step(tile[vector], V::load_first(input.add(vector * V::LANES), lanes), weight);
                    }
                    (input, weights) =
                        (stepped(input, across.dilation, job.input.col), stepped(weights, 1, job.weights.col));
                    col = opaque(col + 1);
                }
            }
            for vector in 0..COUNT {
                let channel = channel + vector * V::LANES;
                let operand = if F::COUNTS { V::splat(count) } else { F::bias(&job.post_ops, channel, lanes) };
                F::finish(tile[vector], &job.post_ops, operand).store_first(place.output.add(channel), lanes);
            }
        }
    }

    #[inline(always)]
    unsafe fn strip(job: &Sweep, strip: &Strip, origins: [*const f32; 3]) {
        let across = &job.slides[1];
        let can_share = !V::EMULATED && across.dilation == 1 && strip.inputs.start < across.taps.min(strip.inputs.end);
        let shape = if can_share { (across.taps, across.stride) } else { (0, 0) };
        // With 32 registers, two vectors share the steps and the tests of each column.
        let in_pairs = !I::IS_BYTE && (V::MASKS || V::BY_LANE);
        for row in 0..job.slides[0].output {
            let (place, mut channel) = (Place::new::<F>(job, origins, [row, strip.col]), 0);
            // SAFETY: the tiles stay within the job's channels.
            unsafe {
                if !I::IS_BYTE && !V::MASKS && !V::EMULATED && job.channels < V::LANES {
                    Self::tile::<1>(job, strip, (0, 0), place, 0, job.channels);
                    continue;
                }
                while in_pairs && channel + 2 * V::LANES <= job.channels {
                    Self::tile::<2>(job, strip, shape, place, channel, V::LANES);
                    channel += 2 * V::LANES;
                }
                while channel < job.channels {
                    if V::MASKS && !I::IS_BYTE {
                        Self::tile::<1>(job, strip, shape, place, channel, V::LANES.min(job.channels - channel));
                    } else {
                        // Without masks a partial vector takes far more code and time than one that overlaps the last.
                        Self::tile::<1>(job, strip, shape, place, channel.min(job.channels - V::LANES), V::LANES);
                    }
                    channel = opaque(channel + V::LANES);
                }
            }
        }
    }

    /// One row of a strip, by `VECTORS` vectors of `lanes` channels. Windows of the commonest shapes share their loads.
    /// A shape is zeros, or the adjacent columns of a window and the stride to the next.
    #[inline(always)]
    unsafe fn tile<const VECTORS: usize>(
        job: &Sweep,
        strip: &Strip,
        shape: (usize, usize),
        place: Place,
        channel: usize,
        lanes: usize,
    ) {
        // Widening bytes takes registers too, and with masks such maxima roll instead.
        let holds_wide_rows = if V::MASKS { !F::IN_ANY_ORDER } else { !I::IS_BYTE };
        // SAFETY: each arm's constants are the job's, and the caller's channels too.
        unsafe {
            let mut tile = Tile::<I, F, VECTORS>::new(lanes);
            match shape {
                (3, 1) => tile.fold::<3, 1>(job, strip, place, channel),
                (3, 2) => tile.fold::<3, 2>(job, strip, place, channel),
                (5, 1) if holds_wide_rows => tile.fold::<5, 1>(job, strip, place, channel),
                (5, 2) if F::WEIGHTED && !I::IS_BYTE => tile.fold::<5, 2>(job, strip, place, channel),
                (7, 1) if F::WEIGHTED && holds_wide_rows => tile.fold::<7, 1>(job, strip, place, channel),
                (7, 2) if F::WEIGHTED && V::MASKS && !I::IS_BYTE => tile.fold::<7, 2>(job, strip, place, channel),
                _ => tile.fold::<0, 0>(job, strip, place, channel),
            }
            tile.store(job, strip, place, channel);
        }
    }
}
