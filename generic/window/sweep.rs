//! Depthwise convolution and pooling, with vectors across the channels.

use core::marker::PhantomData;

use super::fold::Fold;
use super::strip::{CHAINS, Input, Place, Strip, Tile, counted, stepped};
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
        let is_wide = across.output >= 3.min(job.channels / V::LANES) && across.taps <= 4 * across.input;
        // SAFETY: the loops stay within the job's pixels.
        unsafe {
            if !I::IS_BYTE && (!is_wide || across.output == 1 || V::EMULATED && job.channels < V::LANES) {
                for row in 0..down.output {
                    for col in 0..across.output {
                        Self::pixel(job, Place::new::<F>(job, origins, [row, col]), col);
                    }
                }
                return;
            }
            let mut col = 0;
            while col < across.output {
                // The last two strips share what is left, so that both have several chains.
                let left = across.output - col;
                let pixels = if left <= CHAINS { left } else { CHAINS.min(left.div_ceil(2)) };
                Self::strip(job, &Strip::new::<F>(job, col, pixels), origins);
                col += pixels;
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
            for _ in 0..place.rows {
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
                let operand = if F::COUNTS { V::splat(count) } else { F::bias(&job.ending, channel, lanes) };
                F::finish(tile[vector], &job.ending, operand).store_first(place.output.add(channel), lanes);
            }
        }
    }

    #[inline(always)]
    unsafe fn strip(job: &Sweep, strip: &Strip, origins: [*const f32; 3]) {
        let across = &job.slides[1];
        // Windows with these taps and this stride share their loads.
        let shared = !V::EMULATED && across.dilation == 1 && strip.inputs.start < across.taps.min(strip.inputs.end);
        for row in 0..job.slides[0].output {
            let place = Place::new::<F>(job, origins, [row, strip.col]);
            // SAFETY: each arm's constants are the job's.
            unsafe {
                match (if shared { across.taps } else { 0 }, across.stride) {
                    _ if !I::IS_BYTE && !V::MASKS && !V::EMULATED && job.channels < V::LANES => {
                        Self::tile::<1, 0, 0>(job, strip, place, 0, job.channels)
                    }
                    (3, 1) => Self::channels::<3, 1>(job, strip, place),
                    (3, 2) => Self::channels::<3, 2>(job, strip, place),
                    (5, 1) if !I::IS_BYTE => Self::channels::<5, 1>(job, strip, place),
                    (5, 2) if F::WEIGHTED && !I::IS_BYTE => Self::channels::<5, 2>(job, strip, place),
                    (7, 1) if F::WEIGHTED && !I::IS_BYTE => Self::channels::<7, 1>(job, strip, place),
                    _ => Self::channels::<0, 0>(job, strip, place),
                }
            }
        }
    }

    /// Unless `TAPS` is 0, a window has that many adjacent columns, and the next one starts `STEP` further on.
    #[inline(always)]
    unsafe fn channels<const TAPS: usize, const STEP: usize>(job: &Sweep, strip: &Strip, place: Place) {
        // With 32 registers, two vectors share the steps and the tests of each column.
        let (in_pairs, mut channel) = (!I::IS_BYTE && (V::MASKS || V::BY_LANE), 0);
        // SAFETY: the tiles stay within the job's channels.
        unsafe {
            while in_pairs && channel + 2 * V::LANES <= job.channels {
                Self::tile::<2, TAPS, STEP>(job, strip, place, channel, V::LANES);
                channel += 2 * V::LANES;
            }
            while channel < job.channels {
                if V::MASKS && !I::IS_BYTE {
                    Self::tile::<1, TAPS, STEP>(job, strip, place, channel, V::LANES.min(job.channels - channel));
                } else {
                    // Without masks a partial vector takes far more code and time than one that overlaps the last.
                    Self::tile::<1, TAPS, STEP>(job, strip, place, channel.min(job.channels - V::LANES), V::LANES);
                }
                channel = opaque(channel + V::LANES);
            }
        }
    }

    /// One row of a strip, by `VECTORS` vectors of `lanes` channels.
    #[inline(always)]
    unsafe fn tile<const VECTORS: usize, const TAPS: usize, const STEP: usize>(
        job: &Sweep,
        strip: &Strip,
        place: Place,
        channel: usize,
        lanes: usize,
    ) {
        let (mut input, mut weights) = (I::at(place.input, channel), place.weights.wrapping_add(channel));
        // SAFETY: the loops stay within the strip's pixels and inputs, and the caller's channels.
        unsafe {
            let (mut tile, mut row) = (Tile::<I, F, VECTORS>::new(lanes), 0);
            while row < place.rows {
                match TAPS {
                    0 => tile.fold_any_row(job, strip, input, weights),
                    _ => tile.fold_shared_row::<TAPS, STEP>(job, strip, input, weights),
                }
                input = stepped(input, job.slides[0].dilation, job.input.row);
                weights = stepped(weights, 1, job.weights.row);
                row = opaque(row + 1);
            }
            tile.store(job, strip, place, channel);
        }
    }
}
