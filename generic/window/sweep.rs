//! Depthwise convolution and pooling, with vectors across the channels.

use core::marker::PhantomData;

use super::fold::Fold;
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::inventory::Sweep;

/// The pixels of a tile, or one more. With two vectors of channels, that is at least eight chains.
const PIXELS: usize = 4;

/// The first channel of a tile's operands.
#[derive(Clone, Copy)]
struct Place {
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
}

impl Place {
    #[inline(always)]
    fn at_pixel(self, job: &Sweep, row: usize, col: usize) -> Self {
        let input = self.input.wrapping_byte_offset(job.input.offset(row, col));
        Self { input, output: self.output.wrapping_byte_offset(job.output.offset(row, col)), ..self }
    }
}

pub(crate) struct AcrossChannels<V, F>(PhantomData<(V, F)>);

impl<V: Math, F: Fold> Body for AcrossChannels<V, F> {
    type Job = Sweep;

    #[inline(always)]
    unsafe fn run(job: &Sweep, input: *const u8, weights: *const u8, output: *mut u8) {
        let (mut job, place) = (*job, Place { input: input.cast(), weights: weights.cast(), output: output.cast() });
        // The strip along an image's side is tiled downwards.
        if job.pixels[1] < PIXELS.min(job.pixels[0]) {
            job.pixels.reverse();
            (job.input, job.output) = (job.input.transposed(), job.output.transposed());
        }
        let is_shared = job.input.col == job.tap.col;
        // SAFETY: the caller's promises are the same, and each arm's constants are the job's.
        unsafe {
            match job.taps[1] {
                _ if job.pixels[1] < PIXELS || !V::MASKS && job.channels < V::LANES => Self::single_pixels(&job, place),
                _ if V::EMULATED => Self::rows::<0, 0>(&job, place),
                3 if is_shared => Self::rows::<3, 1>(&job, place),
                3 if job.input.col == job.tap.col.wrapping_mul(2) => Self::rows::<3, 2>(&job, place),
                5 if F::WEIGHTED && is_shared => Self::rows::<5, 1>(&job, place),
                _ => Self::rows::<0, 0>(&job, place),
            }
        }
    }
}

impl<V: Math, F: Fold> AcrossChannels<V, F> {
    #[inline(always)]
    unsafe fn single_pixels(job: &Sweep, place: Place) {
        for row in 0..job.pixels[0] {
            for col in 0..job.pixels[1] {
                // SAFETY: the pixel is one of the job's.
                unsafe { Self::channels::<1, 8, 0, 0>(job, place.at_pixel(job, row, col)) }
            }
        }
    }

    /// Unless `TAPS` is 0, a window has that many columns, and the next one starts `STEP` of them further on.
    #[inline(always)]
    unsafe fn rows<const TAPS: usize, const STEP: usize>(job: &Sweep, place: Place) {
        let width = job.pixels[1];
        // Wider tiles take the pixels that are left over, if there are enough of them.
        let wide = if F::WEIGHTED && !V::EMULATED && width % PIXELS <= width / PIXELS { width % PIXELS } else { 0 };
        for row in 0..job.pixels[0] {
            // SAFETY: a last tile is moved back to overlap the one before, so all lie within the row.
            unsafe {
                let mut col = 0;
                while col < wide * (PIXELS + 1) {
                    Self::channels::<{ PIXELS + 1 }, 2, TAPS, STEP>(job, place.at_pixel(job, row, col));
                    col += PIXELS + 1;
                }
                while col < width {
                    Self::channels::<PIXELS, 2, TAPS, STEP>(job, place.at_pixel(job, row, col.min(width - PIXELS)));
                    col += PIXELS;
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn channels<const WIDTH: usize, const VECTORS: usize, const TAPS: usize, const STEP: usize>(
        job: &Sweep,
        place: Place,
    ) {
        let mut channel = 0;
        // SAFETY: the tiles stay within the job's channels.
        unsafe {
            while channel + VECTORS * V::LANES <= job.channels {
                Self::tile::<WIDTH, VECTORS, TAPS, STEP>(job, place, channel, V::LANES);
                channel += VECTORS * V::LANES;
            }
            while VECTORS > 2 && channel + 2 * V::LANES <= job.channels {
                Self::tile::<WIDTH, 2, TAPS, STEP>(job, place, channel, V::LANES);
                channel += 2 * V::LANES;
            }
            while channel < job.channels {
                if V::MASKS || WIDTH == 1 {
                    Self::tile::<WIDTH, 1, TAPS, STEP>(job, place, channel, V::LANES.min(job.channels - channel));
                } else {
                    // Without masks a partial vector takes far more code and time than one that overlaps the last.
                    Self::tile::<WIDTH, 1, TAPS, STEP>(job, place, channel.min(job.channels - V::LANES), V::LANES);
                }
                channel += V::LANES;
            }
        }
    }

    /// `WIDTH` pixels by `VECTORS` vectors of `lanes` channels.
    #[inline(always)]
    unsafe fn tile<const WIDTH: usize, const VECTORS: usize, const TAPS: usize, const STEP: usize>(
        job: &Sweep,
        place: Place,
        channel: usize,
        lanes: usize,
    ) {
        // SAFETY: the loops stay within the tile and its windows.
        unsafe {
            let mut tile = [[V::splat(F::NEUTRAL); WIDTH]; VECTORS];
            let mut rows = (place.input.wrapping_add(channel), place.weights.wrapping_add(channel));
            for _ in 0..job.taps[0] {
                let (mut input, mut weights) = rows;
                rows = (input.wrapping_byte_offset(job.tap.row), weights.wrapping_byte_offset(job.weights.row));
                if TAPS > 0 {
                    for vector in 0..VECTORS {
                        let (input, weights) = (input.add(vector * V::LANES), weights.wrapping_add(vector * V::LANES));
                        Self::shared_row::<WIDTH, TAPS, STEP>(job, &mut tile[vector], input, weights, lanes);
                    }
                    continue;
                }
                for _ in 0..job.taps[1] {
                    for vector in 0..VECTORS {
                        let weight = F::load(weights.wrapping_add(vector * V::LANES), lanes);
                        for pixel in 0..WIDTH {
                            let x = input.byte_offset(pixel as isize * job.input.col).add(vector * V::LANES);
                            tile[vector][pixel] = F::step(tile[vector][pixel], V::load_first(x, lanes), weight);
                        }
                    }
                    input = input.wrapping_byte_offset(job.tap.col);
                    weights = weights.wrapping_byte_offset(job.weights.col);
                }
            }
            for vector in 0..VECTORS {
                let channel = channel + vector * V::LANES;
                let bias = F::bias(&job.ending, channel, lanes);
                for pixel in 0..WIDTH {
                    let to = place.output.byte_offset(pixel as isize * job.output.col).add(channel);
                    F::finish(tile[vector][pixel], &job.ending, bias).store_first(to, lanes);
                }
            }
        }
    }

    /// Folds one row of taps, and loads each input once for all the windows that hold it.
    #[inline(always)]
    unsafe fn shared_row<const WIDTH: usize, const TAPS: usize, const STEP: usize>(
        job: &Sweep,
        folded: &mut [V; WIDTH],
        input: *const f32,
        weights: *const f32,
        lanes: usize,
    ) {
        // SAFETY: the windows span these columns.
        unsafe {
            let (mut held, mut window) = ([V::zero(); TAPS], [V::zero(); TAPS]);
            for tap in 0..TAPS {
                held[tap] = F::load(weights.wrapping_byte_offset(tap as isize * job.weights.col), lanes);
            }
            for pixel in 0..WIDTH {
                for tap in 0..TAPS {
                    window[tap] = match pixel > 0 && tap + STEP < TAPS {
                        true => window[tap + STEP],
                        false => V::load_first(input.byte_offset((pixel * STEP + tap) as isize * job.tap.col), lanes),
                    };
                    folded[pixel] = F::step(folded[pixel], window[tap], held[tap]);
                }
            }
        }
    }
}
