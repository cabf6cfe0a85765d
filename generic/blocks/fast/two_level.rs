//! The loop of formats that have an integer scale for each group, and a float one for each block.

use core::mem::offset_of;

use super::{FastTile, Grid};
use crate::generic::blocks::Encoded;
use crate::generic::blocks::reader::{Cursor, Reader};
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Group256, Job};
use crate::types::Encoding;

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    #[inline(always)]
    pub(super) unsafe fn two_level(
        job: &Job,
        readers: &[Reader<W>; VECTORS],
        rows: &[*const u8; TOKENS],
        should_prefetch: bool,
    ) -> Grid<W::Floats, VECTORS, TOKENS> {
        // SAFETY: the loops stay within the job's blocks.
        unsafe {
            let mut tile = [[W::Floats::zero(); VECTORS]; TOKENS];
            let (mut at, mut rows) = (Cursor::<E>::new(job.block), *rows);
            for _ in 0..job.depth.div_ceil(Encoding::TWO_LEVEL_DEPTH) {
                Self::two_level_block(&mut tile, readers, &mut at, &rows, should_prefetch);
                at.next_block();
                for token in 0..TOKENS {
                    rows[token] = rows[token].add(size_of::<Group256>());
                }
            }
            tile
        }
    }

    /// Adds the block at the cursor to the tile. The rows start at their own group for it.
    #[inline(always)]
    pub(super) unsafe fn two_level_block(
        tile: &mut Grid<W::Floats, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &mut Cursor<E>,
        rows: &[*const u8; TOKENS],
        should_prefetch: bool,
    ) {
        // SAFETY: the caller's block is within both operands.
        unsafe {
            let mut totals = [[W::splat(0); VECTORS]; TOKENS];
            for vector in 0..if Self::WINOGRAD { VECTORS } else { 0 } {
                for token in 0..TOKENS {
                    totals[token][vector] = readers[vector].winograd_term(at);
                }
            }
            for pair in 0..E::ENCODING.sub_bytes() / 2 {
                if should_prefetch {
                    for vector in 0..VECTORS {
                        readers[vector].prefetch(at, 2 * Self::GROUP);
                    }
                }
                by_columns!(scaled_group(totals, readers, at, rows, pair, false));
                by_columns!(scaled_group(totals, readers, at, rows, pair, true));
                at.skip(2 * Self::GROUP);
            }

            if const { W::PAIRED_SUMS && Self::ZERO > 0 } {
                let sums = Self::weighted_sums(readers, at, rows, false);
                for token in 0..W::count(TOKENS) {
                    for vector in 0..VECTORS {
                        totals[token][vector] = totals[token][vector].sub(sums[token][vector].shl(Self::ZERO.ilog2()));
                    }
                }
            }
            let mut factors = [W::Floats::zero(); VECTORS];
            for vector in 0..VECTORS {
                factors[vector] = readers[vector].scale(at);
            }
            Self::fold(tile, &totals, factors, rows);
            if const { E::ENCODING.has_offset() } {
                let sums = Self::weighted_sums(readers, at, rows, true);
                for vector in 0..VECTORS {
                    factors[vector] = readers[vector].offset(at);
                }
                Self::fold(tile, &sums, factors, rows);
            }
        }
    }

    /// Adds one group of a pair to the totals, times its sub-scales.
    #[inline(always)]
    unsafe fn scaled_group(
        totals: &mut Grid<W, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        rows: &[*const u8; TOKENS],
        pair: usize,
        second: bool,
    ) {
        let depth = (2 * pair + usize::from(second)) * Self::GROUP;
        // SAFETY: the caller's group is within the block.
        unsafe {
            let (mut starts, mut factors) = ([W::splat(0); TOKENS], [W::splat(0); VECTORS]);
            for token in 0..if Self::WINOGRAD { TOKENS } else { 0 } {
                starts[token] = W::broadcast(rows[token].add(offset_of!(Group256, winograd_offsets) + depth / 8));
            }
            for part in 0..if W::PAIRED_SUMS { 0 } else { Self::GROUP / 16 } {
                Self::offsets(&mut starts, rows, offset_of!(Group256, offsets) + depth / 4 + 4 * part, 32);
            }
            let first_quad = usize::from(second) * Self::QUADS;
            let mut sums = *totals;
            // Its loop has no registers to spare for the factors.
            if const { Self::WINOGRAD } {
                sums = Self::winograd_group(readers, at, first_quad, rows, depth, starts);
            }
            for vector in 0..VECTORS {
                let scales = readers[vector].sub_pair(at, pair, false);
                factors[vector] = if W::PAIRED_SUMS { scales.repeat_half(second) } else { scales.signed_half(second) };
            }
            if const { !Self::WINOGRAD } {
                return Self::group::<true>(totals, readers, at, first_quad, rows, depth, starts, factors);
            }
            for token in 0..TOKENS {
                for vector in 0..VECTORS {
                    totals[token][vector] =
                        totals[token][vector].add(sums[token][vector].mul(factors[vector])).settled();
                }
            }
        }
    }

    /// A block's sums of each group's activations, weighted by the sub-mins or else by the sub-scales.
    #[inline(always)]
    unsafe fn weighted_sums(
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        rows: &[*const u8; TOKENS],
        mins: bool,
    ) -> Grid<W, VECTORS, TOKENS> {
        let position =
            if Self::GROUP == 16 { offset_of!(Group256, sums_of_16) } else { offset_of!(Group256, sums_of_32) };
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
    ) {
        for token in 0..W::count(TOKENS) {
            // SAFETY: the caller's group is within the activations.
            let scale = unsafe { W::broadcast(rows[token].add(offset_of!(Group256, scale))) }.bits_as_floats();
            for vector in 0..VECTORS {
                tile[token][vector] =
                    totals[token][vector].to_floats().mul_add(factors[vector].mul(scale), tile[token][vector]);
            }
        }
    }
}
