//! The parts of a sweep: strips of the output's columns, and the tiles that go down them.

#![allow(unused_assignments, reason = "the last iteration of an unrolled loop steps its pointers too")]

use core::marker::PhantomData;
use core::ops::Range;

use super::fold::Fold;
use crate::generic::math::Math;
use crate::generic::tile::opaque;
use crate::generic::words::Words;
use crate::inventory::{Slide, Sweep};

/// The chains of a tile: pixels of a row, or else vectors of one pixel's channels.
pub(super) const CHAINS: usize = 8;

/// How the channels of the input become floats.
pub(crate) trait Input {
    type Floats: Math;
    /// Bytes come only in whole vectors.
    const IS_BYTE: bool;

    unsafe fn load(job: &Sweep, from: *const f32, lanes: usize) -> Self::Floats;
    /// Memory that loads as a tap which changes no value.
    unsafe fn padding<F: Fold>(job: &Sweep) -> Self::Floats;

    #[inline(always)]
    fn at(pixel: *const f32, channel: usize) -> *const f32 {
        if Self::IS_BYTE { pixel.wrapping_byte_add(channel) } else { pixel.wrapping_add(channel) }
    }
}

pub(crate) struct Floats<V>(PhantomData<V>);
pub(crate) struct Bytes<W>(PhantomData<W>);

impl<V: Math> Input for Floats<V> {
    type Floats = V;
    const IS_BYTE: bool = false;

    #[inline(always)]
    unsafe fn load(_: &Sweep, from: *const f32, lanes: usize) -> V {
        // SAFETY: the caller has these lanes.
        unsafe { V::load_first(from, lanes) }
    }

    #[inline(always)]
    unsafe fn padding<F: Fold>(_: &Sweep) -> V {
        // SAFETY: the caller vouches for the CPU.
        unsafe { V::splat(F::NEUTRAL) }
    }
}

impl<W: Words> Input for Bytes<W> {
    type Floats = W::Floats;
    const IS_BYTE: bool = true;

    /// A byte that is put in the low bits of 2²³ is added to it, so no conversion is needed.
    #[inline(always)]
    unsafe fn load(job: &Sweep, from: *const f32, _: usize) -> W::Floats {
        let base = ((1 << 23) + if job.is_signed { 128 } else { 0 }) as f32;
        // SAFETY: the caller has a byte for each lane.
        let bytes = unsafe { W::load_bytes(from.cast()) };
        let raised = bytes.xor(bytes.constant(base.to_bits())).bits_as_floats();
        raised.sub(raised.constant(base + job.zero_point as f32))
    }

    #[inline(always)]
    unsafe fn padding<F: Fold>(job: &Sweep) -> W::Floats {
        // SAFETY: the caller vouches for the CPU, and a word is read from four bytes.
        unsafe { W::broadcast([job.zero_point as u8; 4].as_ptr().cast()).bits_as_floats() }
    }
}

/// The operands of a tile, at the first row of its taps that lies within the input and at their first column.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub input: *const f32,
    pub weights: *const f32,
    pub output: *mut f32,
    /// The rows of taps that lie within the input, and those that an average counts.
    pub rows: usize,
    pub counted_rows: f32,
}

impl Place {
    #[inline(always)]
    pub fn new<F: Fold>(job: &Sweep, [input, weights, output]: [*const f32; 3], [row, col]: [usize; 2]) -> Self {
        let [down, across] = &job.slides;
        let taps = down.taps_of(row);
        let top = down.start(row).wrapping_add((taps.start * down.dilation) as isize);
        let first = top.wrapping_mul(job.input.row).wrapping_add(across.start(col).wrapping_mul(job.input.col));
        Self {
            input: input.wrapping_byte_offset(first),
            weights: weights.wrapping_byte_offset((taps.start as isize).wrapping_mul(job.weights.row)),
            output: output.cast_mut().wrapping_byte_offset(job.output.offset(row, col)),
            rows: taps.end - taps.start,
            counted_rows: counted::<F>(&job.counted[0], row),
        }
    }
}

#[inline(always)]
pub(super) fn counted<F: Fold>(slide: &Slide, output: usize) -> f32 {
    let taps = if F::COUNTS { slide.taps_of(output) } else { 0..0 };
    (taps.end - taps.start) as isize as f32
}

/// A pointer that is some steps further on. It is behind a compiler barrier, or the compiler would work out each
/// address of a tile beforehand.
#[inline(always)]
pub(super) fn stepped(pointer: *const f32, steps: usize, stride: isize) -> *const f32 {
    pointer.wrapping_byte_offset((steps as isize).wrapping_mul(stride)).map_addr(opaque)
}

/// Some columns of the output. Tiles go down them, so that the rows which they share stay in the nearest cache.
pub(super) struct Strip {
    pub col: usize,
    pub pixels: usize,
    /// The columns of the input that may be read, counted from the first window's start.
    pub inputs: Range<usize>,
    pub counted: [f32; CHAINS],
}

impl Strip {
    #[inline(always)]
    pub fn new<F: Fold>(job: &Sweep, col: usize, pixels: usize) -> Self {
        let (across, mut taps) = (&job.slides[1], [0.0; CHAINS]);
        let (start, span) = (across.start(col), (pixels - 1) * across.stride + across.extent());
        for pixel in 0..if F::COUNTS { pixels } else { 0 } {
            taps[pixel % CHAINS] = counted::<F>(&job.counted[1], col + pixel);
        }
        let inputs = (-start).max(0) as usize..span.min((across.input as isize - start).max(0) as usize);
        Self { col, pixels, inputs, counted: taps }
    }
}

/// The folded values of a strip's pixels, and of any others that fill the chains.
pub(super) struct Tile<I: Input, F, const VECTORS: usize> {
    pixels: [[I::Floats; VECTORS]; CHAINS],
    lanes: usize,
    fold: PhantomData<F>,
}

impl<V: Math, I: Input<Floats = V>, F: Fold, const VECTORS: usize> Tile<I, F, VECTORS> {
    #[inline(always)]
    pub unsafe fn new(lanes: usize) -> Self {
        // SAFETY: the caller vouches for the CPU.
        Self { pixels: [[unsafe { V::splat(F::NEUTRAL) }; VECTORS]; CHAINS], lanes, fold: PhantomData }
    }

    /// A pixel of the input, or the weights of a tap.
    #[inline(always)]
    unsafe fn load<const WEIGHTS: bool>(&self, job: &Sweep, from: *const f32) -> [V; VECTORS] {
        // SAFETY: the caller has the tile's channels there.
        unsafe {
            let mut vectors = [V::zero(); VECTORS];
            for vector in 0..if WEIGHTS && !F::WEIGHTED { 0 } else { VECTORS } {
                vectors[vector] = match WEIGHTS {
                    true => V::load_first(from.add(vector * V::LANES), self.lanes),
                    false => I::load(job, I::at(from, vector * V::LANES), self.lanes),
                };
            }
            vectors
        }
    }

    #[inline(always)]
    fn step(&mut self, pixel: usize, x: [V; VECTORS], weights: [V; VECTORS]) {
        for vector in 0..VECTORS {
            self.pixels[pixel][vector] = F::step(self.pixels[pixel][vector], x[vector], weights[vector]);
        }
    }

    /// Unless `TAPS` is 0, a window has that many adjacent columns, and the next one starts `STEP` further on.
    #[inline(always)]
    pub unsafe fn fold<const TAPS: usize, const STEP: usize>(
        &mut self,
        job: &Sweep,
        strip: &Strip,
        place: Place,
        channel: usize,
    ) {
        let (mut input, mut weights, mut row) = (I::at(place.input, channel), place.weights.wrapping_add(channel), 0);
        while row < place.rows {
            // SAFETY: the row of taps lies within the input.
            unsafe {
                match TAPS {
                    0 => self.fold_any_row(job, strip, input, weights),
                    _ => self.fold_shared_row::<TAPS, STEP>(job, strip, input, weights),
                }
            }
            input = stepped(input, job.slides[0].dilation, job.input.row);
            weights = stepped(weights, 1, job.weights.row);
            row = opaque(row + 1);
        }
    }

    /// Folds one row of taps, and loads each input once for all the windows that hold it.
    #[inline(always)]
    unsafe fn fold_shared_row<const TAPS: usize, const STEP: usize>(
        &mut self,
        job: &Sweep,
        strip: &Strip,
        mut input: *const f32,
        mut weights: *const f32,
    ) {
        // SAFETY: only the strip's inputs are read. The first of them is under the first window.
        unsafe {
            let mut held = [[V::zero(); VECTORS]; TAPS];
            for tap in 0..TAPS {
                held[tap] = self.load::<true>(job, weights);
                weights = stepped(weights, 1, job.weights.col);
            }
            unrolled!(for V, col in 0..(CHAINS - 1) * STEP + TAPS, of at most [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20] => {
                if col > 0 && col == strip.inputs.end {
                    return;
                }
                if col + 1 >= TAPS || col >= strip.inputs.start {
                    let x = self.load::<false>(job, input);
                    for pixel in 0..CHAINS {
                        if col >= pixel * STEP && col - pixel * STEP < TAPS {
                            self.step(pixel, x, held[col - pixel * STEP]);
                        }
                    }
                }
                input = stepped(input, 1, job.input.col);
            });
        }
    }

    #[inline(always)]
    unsafe fn fold_any_row(&mut self, job: &Sweep, strip: &Strip, mut first: *const f32, mut weights: *const f32) {
        let (across, mut tap) = (&job.slides[1], 0);
        while tap < across.taps {
            let (mut input, mut col) = (first, tap * across.dilation);
            // SAFETY: only the strip's inputs are read, and each tap has its weights.
            unsafe {
                let held = self.load::<true>(job, weights);
                // Partial loads without masks are too much code to have twice.
                if !V::EMULATED
                    && (V::MASKS || self.lanes == V::LANES)
                    && col >= strip.inputs.start
                    && col + (strip.pixels - 1) * across.stride < strip.inputs.end
                {
                    'folded: {
                        unrolled!(for V, pixel in 0..CHAINS, of at most [0 1 2 3 4 5 6 7] => {
                            if pixel > 0 && pixel == strip.pixels {
                                break 'folded;
                            }
                            self.step(pixel, self.load::<false>(job, input), held);
                            input = stepped(input, across.stride, job.input.col);
                        });
                    }
                } else {
                    unrolled!(for V, pixel in 0..CHAINS, of at most [0 1 2 3 4 5 6 7] => {
                        if strip.inputs.contains(&col) {
                            self.step(pixel, self.load::<false>(job, input), held);
                        }
                        (input, col) = (stepped(input, across.stride, job.input.col), opaque(col.wrapping_add(across.stride)));
                    });
                }
            }
            (first, weights) = (stepped(first, across.dilation, job.input.col), stepped(weights, 1, job.weights.col));
            tap = opaque(tap + 1);
        }
    }

    #[inline(always)]
    pub unsafe fn store(&self, job: &Sweep, strip: &Strip, place: Place, channel: usize) {
        // SAFETY: the output has the strip's pixels, and the caller's channels.
        unsafe {
            let (mut operands, mut output) = ([V::zero(); VECTORS], place.output.add(channel));
            for vector in 0..VECTORS {
                operands[vector] = F::bias(&job.post_ops, channel + vector * V::LANES, self.lanes);
            }
            unrolled!(for V, pixel in 0..CHAINS, of at most [0 1 2 3 4 5 6 7] => {
                if pixel > 0 && pixel == strip.pixels {
                    return;
                }
                if F::COUNTS {
                    operands = [V::splat(place.counted_rows).mul(V::splat(strip.counted[pixel])); VECTORS];
                }
                for vector in 0..VECTORS {
                    let value = F::finish(self.pixels[pixel][vector], &job.post_ops, operands[vector]);
                    value.store_first(output.add(vector * V::LANES), self.lanes);
                }
                output = stepped(output, 1, job.output.col).cast_mut();
            });
        }
    }
}
