//! Fast precision: exact integer sums over each group of rounded activations, folded into `f32`.
//!
//! With `I` the sum of `(quant - zero) * activation`, and `x` the activations' scale, each sum takes, for each 256 depths:
//!
//! - in a one-level format: `span * x`, where `span` has taken for each group `(I * 2⁻ʰ) * scale`, then
//!   `min * (2⁻ʰ * sum of activations)`;
//! - in a two-level one: `(sum of sub_scale * I) * (scale * x)`, then `(sum of sub_min * sum of activations) * (min * x)`.
//!
//! Each of these is one fused multiply-add. How an ISA gets its integers cannot change them.

use core::marker::PhantomData;
use core::mem::offset_of;

use super::Encoded;
use super::reader::{Cursor, Reader};
use crate::generic::math::Math;
use crate::generic::target::Family;
use crate::generic::tile::{self, Edge, Microkernel, Tiled, opaque};
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Block, Group32, Group256, Job};
use crate::types::Encoding;

/// The kernels of one encoding, all `VECTORS` wide.
pub(crate) struct Fast<W, E, const VECTORS: usize>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize> Family for Fast<W, E, VECTORS> {
    const LANES: usize = VECTORS * W::LANES;
    type Body<const ONE: usize, const TOKENS: usize> = Tiled<FastTile<W, E, VECTORS, TOKENS>>;
}

pub(crate) struct FastTile<W, E, const VECTORS: usize, const TOKENS: usize>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> Microkernel for FastTile<W, E, VECTORS, TOKENS> {
    type Sum = f32;
    const FEATURES: usize = VECTORS * W::LANES;
    const TOKENS: usize = TOKENS;
    const PANELS: usize = Self::FEATURES.div_ceil(Block::PANEL);

    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        (Self::FEATURES / Block::PANEL) as isize * job.weight_stride
    }

    #[inline(always)]
    unsafe fn tile(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8, fresh: bool) {
        const { assert!(!W::BY_LANE || VECTORS <= 4) };
        // SAFETY: weights and activations are both padded to whole groups.
        unsafe {
            tile::prefetch_sums::<W::Floats, VECTORS, TOKENS>(job, sums);
            let (readers, rows) = (Reader::of_tile(job, weights), tile::rows(job, activations));
            let tile = if const { E::ENCODING.is_two_level() } {
                Self::two_level(job, &readers, &rows, fresh)
            } else {
                Self::one_level(job, &readers, &rows, fresh)
            };
            Edge::Padded.store(job, tile, sums);
        }
    }
}

type Grid<T, const VECTORS: usize, const TOKENS: usize> = [[T; VECTORS]; TOKENS];

/// Calls a method on a tile's grid and readers. Words that work by lane hold a whole group of activations in few
/// registers, so they take one vector of features at a time, and keep only its partial sums.
macro_rules! by_columns {
    ($method:ident($grid:ident, $readers:ident, $($argument:expr),*)) => {
        if const { W::BY_LANE } {
            unrolled!(for W, vector in 0..VECTORS, of at most [0 1 2 3] => {
                let mut column = [[$grid[0][vector]]; TOKENS];
                for token in 0..TOKENS {
                    column[token] = [$grid[token][vector]];
                }
                FastTile::<W, E, 1, TOKENS>::$method(&mut column, &[$readers[vector]], $($argument),*);
                for token in 0..TOKENS {
                    [$grid[token][vector]] = column[token];
                }
            });
        } else {
            Self::$method(&mut $grid, $readers, $($argument),*);
        }
    };
}

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    const GROUP: usize = E::ENCODING.group;
    const QUADS: usize = Self::GROUP / 4;
    /// Whether the dot product takes the quants' zero off by itself.
    const CENTRED: bool = W::SMALL_QUANTS && E::ENCODING.quants.max() > 127;
    const ZERO: u8 = if Self::CENTRED { E::ENCODING.zero - 128 } else { E::ENCODING.zero };
    /// The quads that a partial sum can take. Each adds two products to a 16-bit sum.
    const CHAIN: usize = {
        let largest = if Self::CENTRED { 128 } else { E::ENCODING.quants.max() as usize };
        let safe = i16::MAX as usize / (2 * largest * 127);
        if W::PAIRED_SUMS && safe < Self::QUADS { 1 << safe.ilog2() } else { Self::QUADS }
    };
    /// The quads that are loaded together. A short chain is run whole, so that its partial sums need no registers.
    const HELD: usize = if Self::CHAIN == 2 { 2 } else { 1 };

    #[inline(always)]
    unsafe fn one_level(
        job: &Job,
        readers: &[Reader<W>; VECTORS],
        rows: &[*const u8; TOKENS],
        fresh: bool,
    ) -> Grid<W::Floats, VECTORS, TOKENS> {
        // SAFETY: the loop stays within the job's groups.
        unsafe {
            let mut tile = [[W::Floats::zero(); VECTORS]; TOKENS];
            let mut at = Cursor::<E>::new(job.block);
            let (groups, mut first) = (job.depth.div_ceil(Self::GROUP), 0);
            while first < groups {
                let mut span = [[W::Floats::zero(); VECTORS]; TOKENS];
                let end = groups.min(first + Encoding::TWO_LEVEL_DEPTH / Self::GROUP);
                for group in first..opaque(end) {
                    if fresh {
                        for vector in 0..VECTORS {
                            readers[vector].prefetch(&at, Self::GROUP);
                        }
                    }
                    by_columns!(one_group(span, readers, &at, rows, group));
                    at.advance(Self::GROUP);
                }
                let position = first * Self::GROUP / 32 * size_of::<Group32>() + offset_of!(Group32, scale);
                for token in 0..W::count(TOKENS) {
                    let scale = W::broadcast(rows[token].add(position)).bits_as_floats();
                    for vector in 0..VECTORS {
                        tile[token][vector] = span[token][vector].mul_add(scale, tile[token][vector]);
                    }
                }
                first = end;
            }
            tile
        }
    }

    /// Adds one group of a one-level format to the tile.
    #[inline(always)]
    unsafe fn one_group(
        tile: &mut Grid<W::Floats, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        rows: &[*const u8; TOKENS],
        group: usize,
    ) {
        // SAFETY: the caller's group is within the job.
        unsafe {
            // The activations' group, and which of its sums goes with these weights.
            let (record, half) = (group * Self::GROUP / 32 * size_of::<Group32>(), group * Self::GROUP % 32 / 16);
            let sum = 4 * if Self::GROUP == 32 { 0 } else { 1 + half };

            // Sums start from the bits of a float, so a subtraction both converts and halves them.
            let starts_last = W::PAIRED_SUMS || E::OCTETS;
            let mut totals = [[W::splat(0); VECTORS]; TOKENS];
            let starts = if starts_last { [W::splat(0); TOKENS] } else { Self::biased_offsets(rows, record, sum) };
            let ones = [W::splat(0x0001_0001); VECTORS];
            Self::group::<false>(&mut totals, readers, at, 0, rows, record + 16 * half, starts, ones);
            let starts = if starts_last { Self::biased_offsets(rows, record, sum) } else { [W::splat(0); TOKENS] };

            let (mut scales, mut mins) = ([W::Floats::zero(); VECTORS], [W::Floats::zero(); VECTORS]);
            for vector in 0..VECTORS {
                scales[vector] = readers[vector].scale(at);
                if const { E::ENCODING.has_offset() } {
                    mins[vector] = readers[vector].min(at, scales[vector]);
                }
            }
            for token in 0..W::count(TOKENS) {
                let bias = W::broadcast(rows[token].add(record + offset_of!(Group32, bias))).bits_as_floats();
                let scaled_sum =
                    W::broadcast(rows[token].add(record + offset_of!(Group32, scaled_sums) + sum)).bits_as_floats();
                for vector in 0..VECTORS {
                    let total = totals[token][vector].add(starts[token]).bits_as_floats();
                    let mut sum = total.sub(bias).mul_add(scales[vector], tile[token][vector]);
                    if const { E::ENCODING.has_offset() } {
                        sum = mins[vector].mul_add(scaled_sum, sum);
                    }
                    tile[token][vector] = if W::BY_LANE { W::from_bits(sum).settled().bits_as_floats() } else { sum };
                }
            }
        }
    }

    /// Each token's bias, with the offset of the sum at `sum` added to its bits.
    #[inline(always)]
    unsafe fn biased_offsets(rows: &[*const u8; TOKENS], record: usize, sum: usize) -> [W; TOKENS] {
        // SAFETY: the caller's record is one of the activations' groups.
        unsafe {
            let mut starts = [W::splat(0); TOKENS];
            for token in 0..W::count(TOKENS) {
                // Compilers would otherwise add before they broadcast, which takes more instructions.
                starts[token] = W::broadcast(rows[token].add(record + offset_of!(Group32, bias))).settled();
            }
            Self::offsets(&mut starts, rows, record + offset_of!(Group32, offsets) + sum, 8);
            starts
        }
    }

    #[inline(always)]
    unsafe fn two_level(
        job: &Job,
        readers: &[Reader<W>; VECTORS],
        rows: &[*const u8; TOKENS],
        fresh: bool,
    ) -> Grid<W::Floats, VECTORS, TOKENS> {
        // SAFETY: the loops stay within the job's blocks.
        unsafe {
            let mut tile = [[W::Floats::zero(); VECTORS]; TOKENS];
            let mut at = Cursor::<E>::new(job.block);
            for block in 0..job.depth.div_ceil(Encoding::TWO_LEVEL_DEPTH) {
                let record = block * size_of::<Group256>();
                let mut totals = [[W::splat(0); VECTORS]; TOKENS];
                for pair in 0..E::ENCODING.sub_bytes() / 2 {
                    if fresh {
                        for vector in 0..VECTORS {
                            readers[vector].prefetch(&at, 2 * Self::GROUP);
                        }
                    }
                    by_columns!(scaled_group(totals, readers, &at, rows, record, pair, false));
                    by_columns!(scaled_group(totals, readers, &at, rows, record, pair, true));
                    at.skip(2 * Self::GROUP);
                }

                if const { W::PAIRED_SUMS && Self::ZERO > 0 } {
                    let sums = Self::weighted_sums(readers, &at, rows, record, false);
                    for token in 0..W::count(TOKENS) {
                        for vector in 0..VECTORS {
                            totals[token][vector] =
                                totals[token][vector].sub(sums[token][vector].shl(Self::ZERO.ilog2()));
                        }
                    }
                }
                let mut factors = [W::Floats::zero(); VECTORS];
                for vector in 0..VECTORS {
                    factors[vector] = readers[vector].scale(&at);
                }
                Self::fold(&mut tile, &totals, factors, rows, record);
                if const { E::ENCODING.has_offset() } {
                    let sums = Self::weighted_sums(readers, &at, rows, record, true);
                    for vector in 0..VECTORS {
                        factors[vector] = readers[vector].offset(&at);
                    }
                    Self::fold(&mut tile, &sums, factors, rows, record);
                }
                at.next_block();
            }
            tile
        }
    }

    /// Adds one group of a pair to the totals, times its sub-scales.
    #[inline(always)]
    unsafe fn scaled_group(
        totals: &mut Grid<W, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        rows: &[*const u8; TOKENS],
        record: usize,
        pair: usize,
        second: bool,
    ) {
        let depth = (2 * pair + usize::from(second)) * Self::GROUP;
        // SAFETY: the caller's group is within the block.
        unsafe {
            let (mut starts, mut factors) = ([W::splat(0); TOKENS], [W::splat(0); VECTORS]);
            for part in 0..if W::PAIRED_SUMS { 0 } else { Self::GROUP / 16 } {
                Self::offsets(&mut starts, rows, record + offset_of!(Group256, offsets) + depth / 4 + 4 * part, 32);
            }
            for vector in 0..VECTORS {
                let scales = readers[vector].sub_pair(at, pair, false);
                factors[vector] = if W::PAIRED_SUMS { scales.repeat_half(second) } else { scales.signed_half(second) };
            }
            Self::group::<true>(
                totals,
                readers,
                at,
                usize::from(second) * Self::QUADS,
                rows,
                record + depth,
                starts,
                factors,
            );
        }
    }

    /// Adds minus the quants' zero times a sum of activations, which is stored for a zero of `stored`.
    #[inline(always)]
    unsafe fn offsets(starts: &mut [W; TOKENS], rows: &[*const u8; TOKENS], position: usize, stored: u8) {
        for token in 0..if Self::ZERO > 0 { TOKENS } else { 0 } {
            // SAFETY: the caller's field is within the activations' group.
            let offset = unsafe { W::broadcast(rows[token].add(position)) };
            let offset = if Self::ZERO < stored {
                offset.sar(stored.ilog2() - Self::ZERO.ilog2())
            } else {
                offset.shl((Self::ZERO / stored).ilog2())
            };
            starts[token] = starts[token].add(offset);
        }
    }

    /// The inner loop. Adds a group's products to the totals, times `factors` if they are `SCALED`.
    /// Only 32-bit partial sums have room for `starts`.
    #[inline(always)]
    #[allow(clippy::too_many_arguments, reason = "all are registers once it is inlined")]
    unsafe fn group<const SCALED: bool>(
        totals: &mut Grid<W, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        first_quad: usize,
        rows: &[*const u8; TOKENS],
        position: usize,
        starts: [W; TOKENS],
        factors: [W; VECTORS],
    ) {
        // SAFETY: the caller's group is within both operands.
        unsafe {
            if const { E::OCTETS } {
                return Self::group_of_octets::<SCALED>(totals, readers, at, first_quad, rows, position, factors);
            }
            let zero = W::splat(0);
            let mut partial = [[zero; VECTORS]; TOKENS];
            for token in 0..W::count(TOKENS) {
                partial[token] = [starts[token]; VECTORS];
            }
            unrolled!(for W, step in 0..Self::QUADS / Self::HELD, of at most [0 1 2 3 4 5 6 7] => {
                let quad = step * Self::HELD;
                let mut quants = [[[zero; 2]; VECTORS]; 2];
                for held in 0..Self::HELD {
                    for vector in 0..VECTORS {
                        let loaded = readers[vector].quad(at, first_quad + quad + held);
                        quants[held][vector] = if Self::CENTRED { loaded.centre() } else { [loaded; 2] };
                    }
                }
                for token in 0..W::count(TOKENS) {
                    let mut activations = [zero; 2];
                    for held in 0..Self::HELD {
                        let from = rows[token].add(position + 4 * (quad + held));
                        activations[held] = if W::BY_LANE { W::load(from.sub((quad + held) % 4 * 4)) } else { W::broadcast(from) };
                    }
                    for vector in 0..VECTORS {
                        let (mut sum, total) = (partial[token][vector], &mut totals[token][vector]);
                        for held in 0..Self::HELD {
                            let (quants, activations) = (quants[held][vector], activations[held]);
                            sum = match (W::BY_LANE, Self::CENTRED) {
                                (true, _) => sum.dot_lane(quants[0], activations, (quad + held) % 4),
                                (false, true) => sum.dot_centred(quants, activations),
                                (false, false) => sum.dot_quads(quants[0], activations),
                            };
                        }
                        if (quad + Self::HELD).is_multiple_of(Self::CHAIN) {
                            *total = Self::absorb::<SCALED>(*total, sum, factors[vector]).settled();
                            partial[token][vector] = zero;
                        } else {
                            partial[token][vector] = sum.settled();
                        }
                    }
                }
            });
        }
    }

    /// [`Self::group`] for two tokens at a time, on signed quants. An odd token is paired with itself.
    #[inline(always)]
    unsafe fn group_of_octets<const SCALED: bool>(
        totals: &mut Grid<W, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        first_quad: usize,
        rows: &[*const u8; TOKENS],
        position: usize,
        factors: [W; VECTORS],
    ) {
        // SAFETY: the caller's group is within both operands.
        unsafe {
            let mut partial = [[[W::splat(0); 2]; VECTORS]; TOKENS];
            unrolled!(for W, octet in 0..Self::QUADS / 2, of at most [0 1 2 3] => {
                let run = position + octet / 2 * 16;
                for vector in 0..VECTORS {
                    for pair in 0..TOKENS.div_ceil(2) {
                        let (first, second) = (rows[2 * pair], rows[(2 * pair + 1).min(TOKENS - 1)]);
                        let tokens = W::load(first.add(run)).zip_octets(W::load(second.add(run)))[octet % 2];
                        for half in 0..2 {
                            let [features, _] = readers[vector].quad(at, first_quad + 2 * octet + half).centre();
                            partial[pair][vector][half] = partial[pair][vector][half].dot_octets(tokens, features).settled();
                        }
                    }
                }
            });
            for vector in 0..VECTORS {
                for token in 0..TOKENS {
                    let [low, high] = partial[token / 2][vector];
                    let sums = low.zip_octets(high)[token % 2];
                    totals[token][vector] =
                        Self::absorb::<SCALED>(totals[token][vector], sums, factors[vector]).settled();
                }
            }
        }
    }

    #[inline(always)]
    fn absorb<const SCALED: bool>(total: W, partial: W, factor: W) -> W {
        match (W::PAIRED_SUMS, SCALED) {
            (true, _) => total.add_pairs(partial, SCALED.then_some(factor)),
            (false, true) => total.add(partial.mul(factor)),
            (false, false) => total.add(partial),
        }
    }

    /// A block's sums of each group's activations, weighted by the sub-mins or else by the sub-scales.
    #[inline(always)]
    unsafe fn weighted_sums(
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        rows: &[*const u8; TOKENS],
        record: usize,
        mins: bool,
    ) -> Grid<W, VECTORS, TOKENS> {
        let position = record
            + if Self::GROUP == 16 { offset_of!(Group256, sums_of_16) } else { offset_of!(Group256, sums_of_32) };
        // SAFETY: the loop stays within the block's groups.
        unsafe {
            let mut totals = [[W::splat(0); VECTORS]; TOKENS];
            for pair in 0..E::ENCODING.sub_bytes() / 2 {
                let mut weights = [W::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    weights[vector] = readers[vector].sub_pair(at, pair, mins);
                }
                for token in 0..W::count(TOKENS) {
                    let sums = W::broadcast(rows[token].add(position + 4 * pair));
                    for vector in 0..VECTORS {
                        totals[token][vector] = totals[token][vector].dot_pairs(weights[vector], sums).settled();
                    }
                }
            }
            totals
        }
    }

    /// Adds a block's integers to the tile, times the weights' factors and the activations' scale.
    #[inline(always)]
    unsafe fn fold(
        tile: &mut Grid<W::Floats, VECTORS, TOKENS>,
        totals: &Grid<W, VECTORS, TOKENS>,
        factors: [W::Floats; VECTORS],
        rows: &[*const u8; TOKENS],
        record: usize,
    ) {
        for token in 0..W::count(TOKENS) {
            // SAFETY: the caller's group is within the activations.
            let scale = unsafe { W::broadcast(rows[token].add(record + offset_of!(Group256, scale))) }.bits_as_floats();
            for vector in 0..VECTORS {
                tile[token][vector] =
                    totals[token][vector].to_floats().mul_add(factors[vector].mul(scale), tile[token][vector]);
            }
        }
    }
}
