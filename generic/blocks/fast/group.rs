//! The integer sums of one group, which both loops share.

use super::{FastTile, Grid};
use crate::generic::blocks::Encoded;
use crate::generic::blocks::codebook::Codes;
use crate::generic::blocks::reader::{Cursor, Reader};
use crate::generic::tile::rolled;
use crate::generic::words::Words;

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    /// Adds minus the quants' zero times a sum of activations, which is stored for a zero of `stored`.
    #[inline(always)]
    pub(super) unsafe fn offsets(starts: &mut [W; TOKENS], rows: &[*const u8; TOKENS], position: usize, stored: u8) {
        for token in 0..if Self::ZERO > 0 { TOKENS } else { 0 } {
            // SAFETY: the caller's field is within the activations' group.
            let offset = unsafe { W::broadcast(rows[token].add(position)) };
            // Compilers would otherwise shift before they broadcast, which takes more instructions.
            let offset = if Self::ZERO == stored { offset } else { offset.settled() };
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
    pub(super) unsafe fn group<const SCALED: bool>(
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
            let zero = W::splat(0);
            let (mut partial, mut codes) = ([[zero; VECTORS]; TOKENS], [Codes::new(); VECTORS]);
            for token in 0..W::count(TOKENS) {
                partial[token] = [starts[token]; VECTORS];
            }
            let (mut first, end) =
                (0, if const { Self::UNROLL < Self::QUADS } { rolled::<W::Floats>(Self::QUADS) } else { 0 });
            loop {
                unrolled!(for W, step in 0..Self::UNROLL / Self::HELD, of at most [0 1 2 3 4 5 6 7] => {
                    let quad = first + step * Self::HELD;
                    let mut quants = [[[zero; 2]; VECTORS]; 2];
                    for held in 0..Self::HELD {
                        for vector in 0..VECTORS {
                            let loaded = readers[vector].next_quad(at, first_quad + quad + held, &mut codes[vector]);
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
                            if ((step + 1) * Self::HELD).is_multiple_of(Self::CHAIN) {
                                *total = Self::absorb::<SCALED>(*total, sum, factors[vector]).settled();
                                partial[token][vector] = zero;
                            } else {
                                partial[token][vector] = sum.settled();
                            }
                        }
                    }
                });
                first += Self::UNROLL;
                if const { Self::UNROLL == Self::QUADS } || first >= end {
                    break;
                }
            }
            if const { Self::CHAIN > Self::UNROLL } {
                for token in 0..TOKENS {
                    for vector in 0..VECTORS {
                        let total = &mut totals[token][vector];
                        *total = Self::absorb::<SCALED>(*total, partial[token][vector], factors[vector]);
                    }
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
}
