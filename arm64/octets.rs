//! Exact `i8` products by `smmla`, on the packed quads that `sdot` reads.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::arch::aarch64::{vcombine_s8, vld1_s8, vreinterpretq_s32_s8};

use super::neon::F32x4;
use super::words::I32x4;
use crate::generic::lanewise::IntegerAddition;
use crate::generic::target::Family;
use crate::generic::tile::{self, Edge, Microkernel, Place, Tiled};
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Block, Job};
use crate::types::CACHE_LINE;

type W = I32x4<true>;

pub(super) struct Octets;

impl Family for Octets {
    const LANES: usize = W::LANES;
    type Body<const VECTORS: usize, const TOKENS: usize> = Tiled<OctetTile<VECTORS, TOKENS>>;
}

/// At most a panel wide. An odd token is paired with itself.
pub(super) struct OctetTile<const VECTORS: usize, const TOKENS: usize>;

impl<const VECTORS: usize, const TOKENS: usize> Microkernel for OctetTile<VECTORS, TOKENS> {
    type Sum = f32;
    const FEATURES: usize = VECTORS * W::LANES;
    const TOKENS: usize = TOKENS;

    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        job.weight_stride
    }

    #[inline(always)]
    unsafe fn tile(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8, _: Place) {
        // SAFETY: weights and activations are both padded to 32 depths. A job lies within one block of integers, whose
        // header is for other kernels.
        unsafe {
            tile::prefetch_sums::<F32x4, VECTORS, TOKENS>(job, sums);
            let weights = weights.add(usize::from(job.block.header) * Block::PANEL);
            let rows = tile::rows::<TOKENS>(job, activations);
            // For each pair of tokens and each vector: the sums of its first two features, and of its last two.
            let mut squares = [[[W::splat(0); 2]; VECTORS]; TOKENS];
            for octet in 0..job.depth.div_ceil(8) {
                let mut pairs = [W::splat(0); TOKENS];
                for pair in 0..TOKENS.div_ceil(2) {
                    let first = vld1_s8(rows[2 * pair].add(8 * octet).cast());
                    let second = vld1_s8(rows[(2 * pair + 1).min(TOKENS - 1)].add(8 * octet).cast());
                    pairs[pair] = I32x4(vreinterpretq_s32_s8(vcombine_s8(first, second)));
                }
                for vector in 0..VECTORS {
                    let quad = weights.add(2 * octet * CACHE_LINE + vector * size_of::<W>());
                    let halves = W::load(quad).bits_as_floats().zip(W::load(quad.add(CACHE_LINE)).bits_as_floats());
                    for half in 0..2 {
                        for pair in 0..TOKENS.div_ceil(2) {
                            let square = &mut squares[pair][vector][half];
                            *square = square.dot_octets(pairs[pair], W::from_bits(halves[half])).settled();
                        }
                    }
                }
            }

            let mut tile = [[F32x4::zero(); VECTORS]; TOKENS];
            for token in 0..TOKENS {
                for vector in 0..VECTORS {
                    let [low, high] = squares[token / 2][vector];
                    tile[token][vector] = low.zip_octets(high)[token % 2].bits_as_floats();
                }
            }
            Edge::Partial.store_with::<_, IntegerAddition<W>, VECTORS, TOKENS>(job, tile, sums, 0);
        }
    }
}
