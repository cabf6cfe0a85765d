//! The loop of formats that have a float scale for each group.

use core::mem::offset_of;
use core::ops::Range;

use super::{FastTile, Grid};
use crate::generic::blocks::Encoded;
use crate::generic::blocks::reader::{Cursor, Reader};
use crate::generic::math::Math;
use crate::generic::tile::opaque;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Group32, Job};
use crate::types::Encoding;

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    #[inline(always)]
    pub(super) unsafe fn one_level(
        job: &Job,
        readers: &[Reader<W>; VECTORS],
        rows: &[*const u8; TOKENS],
        should_prefetch: bool,
    ) -> Grid<W::Floats, VECTORS, TOKENS> {
        // SAFETY: the loop stays within the job's groups.
        unsafe {
            let mut tile = [[W::Floats::zero(); VECTORS]; TOKENS];
            let mut at = Cursor::<E>::new(job.block);
            let (groups, mut first) = (job.depth.div_ceil(Self::GROUP), 0);
            while first < groups {
                let end = groups.min(first + Encoding::TWO_LEVEL_DEPTH / Self::GROUP);
                Self::one_level_span(&mut tile, readers, &mut at, rows, first..end, should_prefetch);
                first = end;
            }
            tile
        }
    }

    /// Adds the groups that share the activations' scale to the tile, and moves the cursor past them.
    #[inline(always)]
    pub(super) unsafe fn one_level_span(
        tile: &mut Grid<W::Floats, VECTORS, TOKENS>,
        readers: &[Reader<W>; VECTORS],
        at: &mut Cursor<E>,
        rows: &[*const u8; TOKENS],
        groups: Range<usize>,
        should_prefetch: bool,
    ) {
        // SAFETY: the caller's groups are within both operands.
        unsafe {
            let mut span = [[W::Floats::zero(); VECTORS]; TOKENS];
            for group in groups.start..opaque(groups.end) {
                if should_prefetch {
                    for vector in 0..VECTORS {
                        readers[vector].prefetch(at, Self::GROUP);
                    }
                }
                by_columns!(one_group(span, readers, at, rows, group));
                at.advance(Self::GROUP);
            }
            let position = groups.start * Self::GROUP / 32 * size_of::<Group32>() + offset_of!(Group32, scale);
            for token in 0..W::count(TOKENS) {
                let scale = W::broadcast(rows[token].add(position)).bits_as_floats();
                for vector in 0..VECTORS {
                    tile[token][vector] = span[token][vector].mul_add(scale, tile[token][vector]);
                }
            }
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
            let starts_last = W::PAIRED_SUMS;
            let mut totals = [[W::splat(0); VECTORS]; TOKENS];
            let starts = if starts_last { [W::splat(0); TOKENS] } else { Self::biased_offsets(rows, record, half) };
            let ones = [W::splat(0x0001_0001); VECTORS];
            if const { Self::WINOGRAD } {
                totals = Self::winograd_group(readers, at, 0, rows, record, starts);
            } else {
                Self::group::<false>(&mut totals, readers, at, 0, rows, record + 16 * half, starts, ones);
            }
            let starts = if starts_last { Self::biased_offsets(rows, record, half) } else { [W::splat(0); TOKENS] };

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

    /// Each token's bias, with the offset of its group, or of this half of it, added to its bits.
    #[inline(always)]
    unsafe fn biased_offsets(rows: &[*const u8; TOKENS], record: usize, half: usize) -> [W; TOKENS] {
        // SAFETY: the caller's record is one of the activations' groups.
        unsafe {
            let mut starts = [W::splat(0); TOKENS];
            let first = if Self::WINOGRAD { offset_of!(Group32, winograd_start) } else { offset_of!(Group32, bias) };
            for token in 0..W::count(TOKENS) {
                // Compilers would otherwise add before they broadcast, which takes more instructions.
                starts[token] = W::broadcast(rows[token].add(record + first)).settled();
            }
            let [whole, first_half] = [0, 4].map(|part| record + offset_of!(Group32, offsets) + part);
            if Self::WINOGRAD {
                // That start has the offset of a zero of 8 in it already.
                const { assert!(!Self::WINOGRAD || E::ENCODING.is_two_level() || matches!(Self::ZERO, 0 | 8)) };
                for token in 0..if Self::ZERO == 0 { TOKENS } else { 0 } {
                    starts[token] = starts[token].sub(W::broadcast(rows[token].add(whole)));
                }
            } else if Self::GROUP == 32 {
                Self::offsets(&mut starts, rows, whole, 8);
            } else if Self::ZERO > 0 {
                // The second half's offset is the whole group's less the first half's.
                let mut firsts = [W::splat(0); TOKENS];
                Self::offsets(&mut firsts, rows, first_half, 8);
                if half == 1 {
                    Self::offsets(&mut starts, rows, whole, 8);
                }
                for token in 0..W::count(TOKENS) {
                    starts[token] =
                        if half == 1 { starts[token].sub(firsts[token]) } else { starts[token].add(firsts[token]) };
                }
            }
            starts
        }
    }
}
