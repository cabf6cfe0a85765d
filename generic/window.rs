//! Depthwise convolution and pooling, with vectors across the channels.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::math::Math;
use super::target::Body;
use crate::inventory::Sweep;

/// The rows of one target.
macro_rules! window_rows {
    ($prefix:literal for $target:ident, built if $built:meta: $vector:ty) => {{
        #[cfg($built)]
        use $crate::generic::window::{Average, Maximum, Sliding, Weighted};
        use $crate::inventory::{Routine, Rows};

        const ROUTINES: &[Routine] = &[
            routine!(concat!($prefix, "_depthwise"), for $target, built if $built: Depthwise of F32, Sweep => Sliding<$vector, Weighted>),
            routine!(concat!($prefix, "_max_pool"), for $target, built if $built: MaxPool of F32, Sweep => Sliding<$vector, Maximum>),
            routine!(concat!($prefix, "_average_pool"), for $target, built if $built: AveragePool of F32, Sweep => Sliding<$vector, Average>),
        ];
        Rows { routines: ROUTINES, ..Rows::NONE }
    }};
}

/// The portable rows, in a module of their own so that they compile beside the others.
pub(super) mod portable {
    use crate::generic::portable::Lanes;
    use crate::inventory::{Proof, Rows};
    use crate::isa::Arch;

    target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

    pub(in crate::generic) const ROWS: Rows = window_rows!("generic_f32" for Portable, built if all(): Lanes<f32, 4>);
}

/// How the taps of a window become one value.
pub(crate) trait Fold {
    const START: f32 = 0.0;
    const WEIGHTED: bool = false;

    fn step<V: Math>(folded: V, x: V, weight: V) -> V;

    #[inline(always)]
    fn finish<V: Math>(folded: V, _divisor: f32) -> V {
        folded
    }
}

pub(crate) struct Weighted;
pub(crate) struct Maximum;
pub(crate) struct Average;

impl Fold for Weighted {
    const WEIGHTED: bool = true;

    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, weight: V) -> V {
        x.mul_add(weight, sum)
    }
}

impl Fold for Maximum {
    const START: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn step<V: Math>(greatest: V, x: V, _: V) -> V {
        V::select(x.equal(x), greatest.max(x), x)
    }
}

impl Fold for Average {
    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, _: V) -> V {
        sum.add(x)
    }

    #[inline(always)]
    fn finish<V: Math>(sum: V, divisor: f32) -> V {
        sum.div(sum.constant(divisor))
    }
}

/// The pixels of a tile. With two vectors of channels, that is eight chains.
const PIXELS: usize = 4;

/// The first elements of a tile's operands.
#[derive(Clone, Copy)]
struct Place {
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
}

impl Place {
    #[inline(always)]
    fn moved(self, input: isize, output: isize) -> Self {
        Self { input: self.input.wrapping_byte_offset(input), output: self.output.wrapping_byte_offset(output), ..self }
    }

    #[inline(always)]
    fn at_channel(self, channel: usize) -> Self {
        let Self { input, weights, output } = self;
        Self {
            input: input.wrapping_add(channel),
            weights: weights.wrapping_add(channel),
            output: output.wrapping_add(channel),
        }
    }
}

/// A fold over every window of a sweep.
pub(crate) struct Sliding<V, F>(PhantomData<(V, F)>);

impl<V: Math, F: Fold> Body for Sliding<V, F> {
    type Job = Sweep;

    #[inline(always)]
    unsafe fn run(job: &Sweep, input: *const u8, weights: *const u8, output: *mut u8) {
        let (mut job, place) = (*job, Place { input: input.cast(), weights: weights.cast(), output: output.cast() });
        // The strip along an image's side is tiled downwards.
        if job.pixels[1] < PIXELS.min(job.pixels[0]) {
            job.pixels.reverse();
            (job.input, job.output) = (job.input.transposed(), job.output.transposed());
        }
        // SAFETY: the caller's promises are the same, and each arm's constants are the job's.
        unsafe {
            match job.taps[1] {
                _ if job.pixels[1] < PIXELS => Self::single_pixels(&job, place),
                3 if job.input.col == job.tap.col => Self::rows::<3>(&job, place),
                5 if F::WEIGHTED && job.input.col == job.tap.col => Self::rows::<5>(&job, place),
                _ => Self::rows::<0>(&job, place),
            }
        }
    }
}

impl<V: Math, F: Fold> Sliding<V, F> {
    #[inline(always)]
    unsafe fn single_pixels(job: &Sweep, place: Place) {
        for row in 0..job.pixels[0] {
            for col in 0..job.pixels[1] {
                let place = place.moved(job.input.offset(row, col), job.output.offset(row, col));
                // SAFETY: the pixel is one of the job's.
                unsafe { Self::channels::<1, 4, 0>(job, place) }
            }
        }
    }

    /// Unless `SHARED` is 0, a window has that many columns, and all but one are the next window's too.
    #[inline(always)]
    unsafe fn rows<const SHARED: usize>(job: &Sweep, place: Place) {
        for row in 0..job.pixels[0] {
            for tile in 0..job.pixels[1].div_ceil(PIXELS) {
                let col = (tile * PIXELS).min(job.pixels[1] - PIXELS);
                let place = place.moved(job.input.offset(row, col), job.output.offset(row, col));
                // SAFETY: the last tile is moved back to overlap the one before, so all lie within the row.
                unsafe { Self::channels::<PIXELS, 2, SHARED>(job, place) }
            }
        }
    }

    #[inline(always)]
    unsafe fn channels<const WIDTH: usize, const VECTORS: usize, const SHARED: usize>(job: &Sweep, place: Place) {
        let mut channel = 0;
        // SAFETY: the tiles stay within the job's channels.
        unsafe {
            while channel + VECTORS * V::LANES <= job.channels {
                Self::tile::<WIDTH, VECTORS, SHARED>(job, place.at_channel(channel), V::LANES);
                channel += VECTORS * V::LANES;
            }
            while channel < job.channels {
                Self::tile::<WIDTH, 1, SHARED>(job, place.at_channel(channel), V::LANES.min(job.channels - channel));
                channel += V::LANES;
            }
        }
    }

    /// `WIDTH` pixels by `VECTORS` vectors of `lanes` channels.
    #[inline(always)]
    unsafe fn tile<const WIDTH: usize, const VECTORS: usize, const SHARED: usize>(
        job: &Sweep,
        place: Place,
        lanes: usize,
    ) {
        // SAFETY: the loops stay within the tile and its windows.
        unsafe {
            let mut tile = [[V::splat(F::START); WIDTH]; VECTORS];
            for row in 0..job.taps[0] as isize {
                let mut input = place.input.wrapping_byte_offset(row * job.tap.row);
                let mut weights = place.weights.wrapping_byte_offset(row * job.weights.row);
                if SHARED > 0 {
                    for vector in 0..VECTORS {
                        let (input, weights) = (input.add(vector * V::LANES), weights.wrapping_add(vector * V::LANES));
                        Self::shared_row::<WIDTH, SHARED>(job, &mut tile[vector], input, weights, lanes);
                    }
                    continue;
                }
                for _ in 0..job.taps[1] {
                    for vector in 0..VECTORS {
                        let weight = Self::weight(weights.wrapping_add(vector * V::LANES), lanes);
                        for pixel in 0..WIDTH {
                            let x = input.byte_offset(pixel as isize * job.input.col).add(vector * V::LANES);
                            tile[vector][pixel] = F::step(tile[vector][pixel], V::load_first(x, lanes), weight);
                        }
                    }
                    input = input.wrapping_byte_offset(job.tap.col);
                    weights = weights.wrapping_byte_offset(job.weights.col);
                }
            }
            for pixel in 0..WIDTH {
                for vector in 0..VECTORS {
                    let to = place.output.byte_offset(pixel as isize * job.output.col).add(vector * V::LANES);
                    F::finish(tile[vector][pixel], job.divisor).store_first(to, lanes);
                }
            }
        }
    }

    /// Folds one row of taps, and loads each input once for all the windows that hold it.
    #[inline(always)]
    unsafe fn shared_row<const WIDTH: usize, const TAPS: usize>(
        job: &Sweep,
        folded: &mut [V; WIDTH],
        input: *const f32,
        weights: *const f32,
        lanes: usize,
    ) {
        // SAFETY: the windows span these columns.
        unsafe {
            let mut held = [V::zero(); TAPS];
            for tap in 0..TAPS {
                held[tap] = Self::weight(weights.wrapping_byte_offset(tap as isize * job.weights.col), lanes);
            }
            for col in 0..WIDTH + TAPS - 1 {
                let x = V::load_first(input.byte_offset(col as isize * job.tap.col), lanes);
                for tap in 0..TAPS {
                    if tap <= col && col - tap < WIDTH {
                        folded[col - tap] = F::step(folded[col - tap], x, held[tap]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn weight(from: *const f32, lanes: usize) -> V {
        // SAFETY: the caller has these weights, if the fold takes any.
        unsafe { if F::WEIGHTED { V::load_first(from, lanes) } else { V::zero() } }
    }
}
