//! Direct convolution, whose accumulators stay in registers through a whole window, which is read in place.
//!
//! Vectors run across filters, as in a product's kernels. But each pixel of a tile has its own address, so tiles pass
//! the ends of rows, and one call serves many narrow groups.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use super::lanewise::LaneDot;
use super::rescale::Requantizer;
use super::target::{Body, Target};
use super::tile::{self, FloatAddition, opaque};
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Block, Convolve, Entry, div_rem};
use crate::types::CACHE_LINE;

const WORD: usize = size_of::<f32>();
/// The most pixels of a tile, which is then one vector wide.
const TALLEST: usize = 10;
/// The most vectors of a tile. With two pixels, they fit in 16 registers too.
const WIDEST: usize = 4;
/// For each width of tile, the one height at which its sums and all its operands fit 15 registers together. Compilers
/// that [load first](Vector::LOADS_FIRST) spill any more.
const SHORT_HEIGHTS: [usize; WIDEST] = [6, 4, 2, 2];

/// Words that are one `f32` each.
pub(crate) struct Singles<W>(PhantomData<W>);

impl<W: Words> LaneDot for Singles<W> {
    type Words = W;
    type Addition = FloatAddition;
    const DEPTHS: usize = 1;

    #[inline(always)]
    fn dot(sums: W, weights: W, activations: W) -> W {
        W::from_bits(weights.bits_as_floats().mul_add(activations.bits_as_floats(), sums.bits_as_floats()))
    }
}

/// The routine, with tiles of up to `VECTORS` vectors, or of [`WIDEST`] for a job of one or two pixels.
pub(crate) struct Windows<T, D, const VECTORS: usize>(PhantomData<(T, D)>);

/// Where a pixel's window and its sums are.
#[derive(Clone, Copy)]
struct Pixel {
    window: *const u8,
    sums: *mut f32,
}

/// The part of a job that has one shape of tile: some pixels, and strips of filters that are each one tile wide.
struct Part {
    job: *const Convolve,
    /// Whole tiles, of which the last may overhang into copies of the last pixel.
    pixels: Range<*const Pixel>,
    first_filter: usize,
    /// Of one strip.
    filters: usize,
    strips: usize,
    /// From one strip to the next: in the input, in the weights and in the sums.
    strides: (isize, isize, usize),
}

impl<T: Target, D: LaneDot, const VECTORS: usize> Body for Windows<T, D, VECTORS> {
    type Job = Convolve;

    #[inline(always)]
    unsafe fn run(job: &Convolve, input: *const u8, weights: *const u8, output: *mut u8) {
        let vectors = if job.pixels <= 2 { WIDEST } else { VECTORS };
        let (pointers, widths) = ((input, weights, output), [D::Words::LANES, vectors]);
        // SAFETY: the caller's promises are the same.
        unsafe {
            if const { <D::Words as Words>::Floats::LOADS_FIRST } {
                cover::<true>(job, pointers, widths, Self::short_tiles);
            } else {
                cover::<false>(job, pointers, widths, Self::tiles);
            }
        }
    }
}

impl<T: Target, D: LaneDot, const VECTORS: usize> Windows<T, D, VECTORS> {
    /// The code for tiles of this many vectors, and at least this height.
    fn tiles(vectors: usize, height: usize) -> Entry<Part> {
        macro_rules! tiles {
            ($($vectors:literal x $height:literal)*) => {$(
                if const { $vectors <= VECTORS || $vectors * $height <= 12 } && vectors == $vectors && height <= $height {
                    return T::run::<Tiles<D, $vectors, $height>>;
                }
            )*};
        }
        tiles!(4 x 2  4 x 4  4 x 6  3 x 4  3 x 6  2 x 4  2 x 6  1 x 6);
        T::run::<Tiles<D, 1, TALLEST>>
    }

    /// The same for [`SHORT_HEIGHTS`].
    fn short_tiles(vectors: usize, _: usize) -> Entry<Part> {
        match vectors {
            1 => T::run::<Tiles<D, 1, { SHORT_HEIGHTS[0] }>>,
            2 => T::run::<Tiles<D, 2, { SHORT_HEIGHTS[1] }>>,
            3 => T::run::<Tiles<D, 3, { SHORT_HEIGHTS[2] }>>,
            _ => T::run::<Tiles<D, 4, { SHORT_HEIGHTS[3] }>>,
        }
    }
}

/// How many of the pixels that are `left` go to tiles of one height next, and that height. There are no tiles of much
/// fewer than eight sums, which would only wait on their own latency.
fn next_tiles(vectors: usize, left: usize) -> (usize, usize) {
    match left {
        7.. if vectors == 1 => (((left + 3) / TALLEST * TALLEST).min(left), TALLEST),
        ..=4 => (left, left),
        7 | 8 => (4, 4),
        _ => (((left + 1) / 6 * 6).min(left), 6),
    }
}

/// Fills a table with a job's pixels from `first` on.
#[inline(never)]
fn locate(job: &Convolve, (input, output): (*const u8, *mut u8), first: usize, mut table: &mut [MaybeUninit<Pixel>]) {
    let ((mut row, mut col), steps) = (div_rem(first, job.width), (job.input.col, job.output.col));
    while let Some(pixels @ [_, ..]) = table.split_off_mut(..table.len().min(job.width - col)) {
        let mut window = input.wrapping_offset(job.input.offset(row, col));
        let mut sums = output.wrapping_offset(job.output.offset(row, col));
        for pixel in pixels {
            pixel.write(Pixel { window, sums: sums.cast() });
            (window, sums) = (window.wrapping_offset(steps.0), sums.wrapping_offset(steps.1));
        }
        (row, col) = (row + 1, 0);
    }
}

/// Cuts a job into parts, whose tiles have [`SHORT_HEIGHTS`] if they are `SHORT`. It needs no vectors, so all
/// targets share it.
#[inline(never)]
unsafe fn cover<const SHORT: bool>(
    job: &Convolve,
    (input, weights, output): (*const u8, *const u8, *mut u8),
    [lanes, most_vectors]: [usize; 2],
    tiles: fn(usize, usize) -> Entry<Part>,
) {
    /// Whole tiles of every height.
    const BATCH: usize = 120;
    let mut table = [const { MaybeUninit::uninit() }; 2 * BATCH + TALLEST];
    let mut done = 0;
    while done < job.pixels {
        let count = if job.pixels - done < 2 * BATCH { job.pixels - done } else { BATCH };
        locate(job, (input, output), done, &mut table[..count]);
        let last = table[count - 1];
        table[count..count + TALLEST].fill(last);

        let mut first_filter = 0;
        while first_filter < job.filters {
            let left = job.filters - first_filter;
            let filters = left.min(most_vectors * lanes);
            // Strips are the same filters of each group, or else neighbours within the one.
            let (strips, input_stride, step, taken) = match job.groups {
                1 if left > filters => (left / filters, 0, filters, left - left % filters),
                groups => (groups, job.group_stride, job.filters, filters),
            };
            let strides = (input_stride, step.div_ceil(Block::PANEL) as isize * job.panels.row, step);
            let panels = weights.wrapping_offset((first_filter / Block::PANEL) as isize * job.panels.row);
            let (vectors, mut first) = ((filters + lanes - 1) >> lanes.ilog2(), 0);
            let mut part = Part { job, pixels: ptr::null()..ptr::null(), first_filter, filters, strips, strides };
            while first < count {
                let (mut pixels, height) = if SHORT {
                    (count - first, SHORT_HEIGHTS[vectors - 1])
                } else {
                    next_tiles(vectors, count - first)
                };
                if job.prefetch.share > 0 {
                    // One tile at a time, so that the prefetches are spread over the work.
                    pixels = pixels.min(height);
                    let prefetch = job.prefetch.from(first_filter / Block::PANEL, done + first);
                    tile::prefetch_next_panels(prefetch, pixels, taken.div_ceil(Block::PANEL));
                }
                let start = table.as_ptr().wrapping_add(first).cast::<Pixel>();
                part.pixels = start..start.wrapping_add(pixels);
                // SAFETY: the part lies within the job, and its strips have the tile's vectors. Only the last tile
                // overhangs its part, into copies of the last pixel.
                unsafe { tiles(vectors, height)(&part, panels, ptr::null(), ptr::null_mut()) };
                first += pixels;
            }
            first_filter += taken;
        }
        done += count;
    }
}

struct Tiles<D, const VECTORS: usize, const PIXELS: usize>(PhantomData<D>);

impl<W: Words, D: LaneDot<Words = W>, const VECTORS: usize, const PIXELS: usize> Body for Tiles<D, VECTORS, PIXELS> {
    type Job = Part;

    #[inline(always)]
    unsafe fn run(part: &Part, first_panels: *const u8, _: *const u8, _: *mut u8) {
        let mut next = part.pixels.start;
        // SAFETY: a part has at least one tile and one strip, all of the job's.
        unsafe {
            if const { D::DEPTHS > 1 } {
                return Self::strip_by_strip(part, first_panels);
            }
            loop {
                let pixels = &*next.cast::<[Pixel; PIXELS]>();
                let (mut offset, mut panels, mut filter) = (0isize, first_panels, part.first_filter);
                core::hint::assert_unchecked(part.strips > 0);
                for _ in 0..part.strips {
                    Self::prefetch_sums(pixels, filter);
                    Self::store(part, Self::sum(&*part.job, pixels, offset, panels), pixels, filter);
                    (offset, panels) = (offset.wrapping_add(part.strides.0), panels.wrapping_offset(part.strides.1));
                    filter += part.strides.2;
                }
                next = next.add(PIXELS);
                if next >= part.pixels.end {
                    break;
                }
            }
        }
    }
}

impl<W: Words, D: LaneDot<Words = W>, const VECTORS: usize, const PIXELS: usize> Tiles<D, VECTORS, PIXELS> {
    /// Integers go down each strip in turn, so that the terms which requantise it are worked out once.
    #[inline(always)]
    unsafe fn strip_by_strip(part: &Part, mut panels: *const u8) {
        let (mut offset, mut filter) = (0isize, part.first_filter);
        // SAFETY: as for `run`. A job that requantises has terms for each filter, and a byte for each sum.
        unsafe {
            for _ in 0..part.strips {
                let (mut requantizer, mut next) = (None, part.pixels.start);
                if let Some(rescale) = (*part.job).rescale.as_ref() {
                    requantizer = Some(Requantizer::<W, VECTORS>::new(rescale, filter, part.filters));
                }
                while next < part.pixels.end {
                    let pixels = &*next.cast::<[Pixel; PIXELS]>();
                    let tile = Self::sum(&*part.job, pixels, offset, panels);
                    // Behind a compiler barrier, so that the terms take no registers from the sums.
                    if let Some(requantizer) = *tile::compiler_barrier(&raw const requantizer) {
                        unrolled!(for W, pixel in 0..PIXELS, of at most [0 1 2 3 4 5 6 7 8 9] => {
                            let mut sums = [W::splat(0); VECTORS];
                            for vector in 0..VECTORS {
                                sums[vector] = W::from_bits(tile[pixel % PIXELS][vector]);
                            }
                            requantizer.store(sums, pixels[pixel % PIXELS].sums.cast::<u8>().add(filter));
                        });
                    } else {
                        Self::store(part, tile, pixels, filter);
                    }
                    next = next.add(PIXELS);
                }
                (offset, panels) = (offset.wrapping_add(part.strides.0), panels.wrapping_offset(part.strides.1));
                filter += part.strides.2;
            }
        }
    }

    /// Prefetches the sums of a later tile. Shallow filters make a large image faster than its stores could fetch it.
    #[inline(always)]
    fn prefetch_sums(pixels: &[Pixel; PIXELS], filter: usize) {
        const DISTANCE: usize = 4096;
        for pixel in pixels {
            for line in 0..(VECTORS * size_of::<W>()).div_ceil(CACHE_LINE) {
                W::Floats::prefetch(
                    pixel.sums.wrapping_add(filter).wrapping_byte_add(DISTANCE + line * CACHE_LINE).cast(),
                );
            }
        }
    }

    /// The sums of a strip whose input starts at `offset` in each window.
    #[inline(always)]
    unsafe fn sum(
        job: &Convolve,
        pixels: &[Pixel; PIXELS],
        offset: isize,
        panels: *const u8,
    ) -> [[W::Floats; VECTORS]; PIXELS] {
        // SAFETY: each run's words lie within the input and the panels, which are padded to whole vectors.
        unsafe {
            let (mut tile, mut windows) = ([[W::Floats::zero(); VECTORS]; PIXELS], [ptr::null(); PIXELS]);
            for pixel in 0..PIXELS {
                windows[pixel] = pixels[pixel].window;
            }
            let (panel_stride, step) = (job.panels.row, job.step);
            for run in &*job.runs {
                let (mut word, mut line) = (offset.wrapping_add(run.input), panels.offset(run.weights));
                let end = line.wrapping_offset(run.words as isize * job.panels.col);
                loop {
                    let (mut loaded, mut broadcast) = ([W::splat(0); VECTORS], [W::splat(0); PIXELS]);
                    tile::for_each_sum!((vector in VECTORS, pixel in PIXELS) => {
                        if pixel == 0 {
                            let (panel, lane) = (vector * W::LANES / Block::PANEL, vector * W::LANES % Block::PANEL);
                            loaded[vector] = W::load(line.offset(panel as isize * panel_stride).add(lane * WORD));
                        }
                        if vector == 0 {
                            broadcast[pixel] = Self::broadcast(windows[pixel].wrapping_offset(word));
                        }
                        let sums = D::dot(W::from_bits(tile[pixel][vector]), loaded[vector], broadcast[pixel]);
                        tile[pixel][vector] = sums.settled().bits_as_floats();
                    });
                    // Behind a compiler barrier, or the compiler would give each address a counter of its own.
                    word = opaque(word.wrapping_add(step) as usize) as isize;
                    line = line.wrapping_offset(job.panels.col).map_addr(opaque);
                    if line == end {
                        break;
                    }
                }
            }
            tile
        }
    }

    #[inline(always)]
    unsafe fn broadcast(word: *const u8) -> W {
        // SAFETY: the caller has a word there.
        unsafe {
            if const { !W::Floats::BY_LANE } {
                return W::broadcast(word);
            }
            // A broadcasting load would take a slot of the multiply-adds, which can read this one lane instead.
            let lane = W::from_bits(W::Floats::load_first(word.cast(), 1)).settled();
            W::from_bits(lane.bits_as_floats().splat_lane(0))
        }
    }

    /// Applies the bias and clamp to the sums of a strip that starts at this filter, and stores them.
    #[inline(always)]
    unsafe fn store(part: &Part, mut tile: [[W::Floats; VECTORS]; PIXELS], pixels: &[Pixel; PIXELS], filter: usize) {
        let last = part.filters - (VECTORS - 1) * W::LANES;
        let lanes = |vector: usize| if vector + 1 == VECTORS { last } else { W::LANES };
        // SAFETY: the bias and each pixel's sums have a value for each of the strip's filters.
        unsafe {
            let job = &*part.job;
            if D::DEPTHS == 1 && !job.bias.values.is_null() {
                let (min, max) = (W::Floats::splat(job.bias.bounds[0]), W::Floats::splat(job.bias.bounds[1]));
                for vector in 0..VECTORS {
                    let bias = W::Floats::load_first(job.bias.values.add(filter + vector * W::LANES), lanes(vector));
                    for pixel in 0..PIXELS {
                        tile[pixel][vector] = tile[pixel][vector].add(bias).at_least(min).at_most(max);
                    }
                }
            }
            let accumulates = D::DEPTHS == 1 && job.accumulate;
            if !W::Floats::MASKS && last < W::LANES {
                return Self::store_partial(part, tile, pixels, filter, accumulates);
            }
            let last = if W::Floats::MASKS { last } else { W::LANES };
            let lanes = |vector: usize| if vector + 1 == VECTORS { last } else { W::LANES };
            // All loads come before the stores, since the pixels that overhang share their sums.
            if accumulates {
                for pixel in 0..PIXELS {
                    for vector in 0..VECTORS {
                        let old =
                            W::Floats::load_first(pixels[pixel].sums.add(filter + vector * W::LANES), lanes(vector));
                        tile[pixel][vector] = old.add(tile[pixel][vector]);
                    }
                }
            }
            for pixel in 0..PIXELS {
                let row = pixels[pixel].sums.add(filter);
                for vector in 0..VECTORS {
                    tile[pixel][vector].store_first(row.add(vector * W::LANES), lanes(vector));
                }
            }
        }
    }

    /// Without masks a partial vector takes much code, so a loop stores such a tile, less the pixels that overhang.
    #[inline(always)]
    unsafe fn store_partial(
        part: &Part,
        tile: [[W::Floats; VECTORS]; PIXELS],
        pixels: &[Pixel; PIXELS],
        filter: usize,
        accumulates: bool,
    ) {
        let mut spilled = [[MaybeUninit::<W::Floats>::uninit(); VECTORS]; PIXELS];
        // SAFETY: each pixel's sums have a value for each of the strip's filters.
        unsafe {
            for pixel in 0..PIXELS {
                for vector in 0..VECTORS {
                    // Volatile, or the tile would live in memory all along.
                    spilled[pixel][vector].as_mut_ptr().write_volatile(tile[pixel][vector]);
                }
            }
            let (mut pixel, last) = (0, part.filters - (VECTORS - 1) * W::LANES);
            while pixel < PIXELS && pixels.as_ptr().add(pixel) < part.pixels.end {
                for vector in 0..VECTORS {
                    let (sums, to) =
                        (spilled[pixel][vector].assume_init(), pixels[pixel].sums.add(filter + vector * W::LANES));
                    let lanes = if vector + 1 == VECTORS { last } else { W::LANES };
                    if accumulates { W::Floats::load_first(to, lanes).add(sums) } else { sums }.store_first(to, lanes);
                }
                pixel = opaque(pixel + 1);
            }
        }
    }
}
