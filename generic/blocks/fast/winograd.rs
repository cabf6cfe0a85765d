//! Winograd's inner product, which trades one of two dot products for two byte additions. It pays on cores that have more
//! vector adders than multipliers, and gives the same integers. For weights `w` from 0 to 15 and activations `x`:
//!
//! ```text
//! wa·xa + wb·xb  =  (wa + 120 + xb)·(wb - 8 + xa)  -  (wa + 120)·(wb - 8)  -  (xa·xb + 120 xa - 8 xb)
//! ```
//!
//! The first factor fits a `u8` and the second an `i8`, since activations are within ±120. The second term is known once
//! the weights are unpacked, and the third once the activations are rounded. Only the first half of each group is paired
//! so, with `a` its first eight depths and `b` the next eight: that keeps adders and multipliers equally busy.

use super::{FastTile, Grid};
use crate::generic::blocks::Encoded;
use crate::generic::blocks::reader::{Cursor, Reader};
use crate::generic::words::Words;
use crate::inventory::Group32;

/// What is added to each byte of a group's first four quads of weights, as they are unpacked.
pub(in crate::generic::blocks) const WEIGHT_SHIFTS: [i8; 4] = [Group32::MAX_QUANT, Group32::MAX_QUANT, -8, -8];

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    /// A group's sums, from `starts` that take off the activations' term. A two-level format has one term of the weights
    /// for a whole block, which is left to the caller.
    #[inline(always)]
    pub(super) unsafe fn winograd_group(
        readers: &[Reader<W>; VECTORS],
        at: &Cursor<E>,
        first_quad: usize,
        rows: &[*const u8; TOKENS],
        position: usize,
        starts: [W; TOKENS],
    ) -> Grid<W, VECTORS, TOKENS> {
        /// Each step's quad, and the one that it is paired with. Adders also start and finish a group, so the paired
        /// steps lie apart from that and from each other. On Zen 5 the worst order is an eighth slower.
        const STEPS: [(usize, Option<usize>); 6] =
            [(4, None), (5, None), (0, Some(2)), (6, None), (1, Some(3)), (7, None)];
        let (mut sums, mut terms) = ([[starts[0]; VECTORS]; TOKENS], [starts[0]; VECTORS]);
        for vector in 0..if E::ENCODING.is_two_level() { 0 } else { VECTORS } {
            // SAFETY: the cursor is at a block. The term is held in a register, since the loop has no loads to spare.
            terms[vector] = unsafe { readers[vector].winograd_term(at) }.settled();
        }
        for token in 0..TOKENS {
            for vector in 0..VECTORS {
                sums[token][vector] = match E::ENCODING.is_two_level() {
                    true => starts[token],
                    false => starts[token].add(terms[vector]).settled(),
                };
            }
        }
        unrolled!(for W, step in 0..STEPS.len(), of at most [0 1 2 3 4 5] => {
            let (a, is_paired, b) = (STEPS[step].0, STEPS[step].1.is_some(), STEPS[step].1.unwrap_or(0));
            // SAFETY: the caller's group is within both operands.
            unsafe {
                let mut weights = [[W::splat(0); 2]; VECTORS];
                for vector in 0..VECTORS {
                    let reader = readers[vector];
                    weights[vector] = [reader.quad(at, first_quad + a), reader.quad(at, first_quad + b)];
                }
                for token in 0..TOKENS {
                    let quants = rows[token].add(position);
                    let (xa, xb) = (W::broadcast(quants.add(4 * a)), W::broadcast(quants.add(4 * b)));
                    for vector in 0..VECTORS {
                        let (sum, [wa, wb]) = (sums[token][vector], weights[vector]);
                        let sum = match is_paired {
                            true => sum.dot_quads(wa.add_bytes(xb), wb.add_bytes(xa)),
                            false => sum.dot_quads(wa, xa),
                        };
                        sums[token][vector] = sum.settled();
                    }
                }
            }
        });
        sums
    }
}
