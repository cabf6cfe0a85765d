//! Kernels whose one instruction multiplies the several depths in a lane and adds them up: 8-bit integers, and `bf16`.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::Family;
use super::tile::{self, Addition, Edge, Microkernel, Place, Tiled};
use super::vector::Vector;
use super::words::{SplitQuads, Words};
use crate::inventory::{Block, Job};
use crate::types::CACHE_LINE;

/// One way to multiply a word of weights by activations.
pub(crate) trait LaneDot {
    type Words: Words;
    type Addition: Addition<<Self::Words as Words>::Floats>;
    /// The depths in a word of weights.
    const DEPTHS: usize;
    /// The words of activations that go with it.
    const PARTS: usize = 1;

    /// The weights for one word of activations.
    #[inline(always)]
    fn part(weights: Self::Words, _part: usize) -> Self::Words {
        weights
    }

    fn dot(sums: Self::Words, weights: Self::Words, activations: Self::Words) -> Self::Words;

    /// The same on one lane of the activations, for words that work [by lane](Words::BY_LANE).
    #[inline(always)]
    fn dot_lane(sums: Self::Words, weights: Self::Words, activations: Self::Words, lane: usize) -> Self::Words {
        Self::dot(sums, weights, Words::from_bits(activations.bits_as_floats().splat_lane(lane)))
    }
}

/// Adds registers that hold the bits of integers.
pub(crate) struct IntegerAddition<W>(PhantomData<W>);

impl<W: Words> Addition<W::Floats> for IntegerAddition<W> {
    const IS_EXACT: bool = true;

    #[inline(always)]
    fn vectors(a: W::Floats, b: W::Floats) -> W::Floats {
        W::from_bits(a).add(W::from_bits(b)).bits_as_floats()
    }
}

/// `i8` weights by the bytes that [`Words::dot_quads`] takes on their left, where it sums to 32 bits.
pub(crate) struct Quads<W>(PhantomData<W>);

impl<W: Words> LaneDot for Quads<W> {
    type Words = W;
    type Addition = IntegerAddition<W>;
    const DEPTHS: usize = 4;

    #[inline(always)]
    fn dot(sums: W, weights: W, activations: W) -> W {
        const { assert!(!W::PAIRED_SUMS) };
        sums.dot_quads(activations, weights)
    }
}

/// `i8` weights by 16-bit activations, where a product of quads could saturate.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 needs it"))]
pub(crate) struct Pairs<W>(PhantomData<W>);

impl<W: SplitQuads> LaneDot for Pairs<W> {
    type Words = W;
    type Addition = IntegerAddition<W>;
    const DEPTHS: usize = 4;
    const PARTS: usize = 2;

    #[inline(always)]
    fn part(weights: W, part: usize) -> W {
        weights.alternate_bytes(part == 1)
    }

    #[inline(always)]
    fn dot(sums: W, weights: W, activations: W) -> W {
        sums.dot_pairs(weights, activations)
    }
}

pub(crate) struct Lanewise<D>(PhantomData<D>);

impl<D: LaneDot> Family for Lanewise<D> {
    const LANES: usize = D::Words::LANES;
    const ONE_TOKEN: bool = D::Words::EMULATED;
    type Body<const VECTORS: usize, const TOKENS: usize> = Tiled<LanewiseTile<D, VECTORS, TOKENS>>;
}

const MAX_CHAINS: usize = 4;

pub(crate) struct LanewiseTile<D, const VECTORS: usize, const TOKENS: usize>(PhantomData<D>);

impl<W: Words, D: LaneDot<Words = W>, const VECTORS: usize, const TOKENS: usize> Microkernel
    for LanewiseTile<D, VECTORS, TOKENS>
{
    type Sum = f32;
    const FEATURES: usize = VECTORS * W::LANES;
    const TOKENS: usize = TOKENS;
    const SPREADS: bool = tile::spreads::<W::Floats>(VECTORS, TOKENS);

    #[inline(always)]
    unsafe fn tile(
        job: &Job,
        weights: *const u8,
        activations: *const u8,
        sums: *mut u8,
        Place { should_prefetch, gap, .. }: Place,
    ) {
        // SAFETY: weights and activations are both padded to whole words. A job lies within one block of integers,
        // whose header is for other kernels.
        unsafe {
            if gap == 0 {
                tile::prefetch_sums::<W::Floats, VECTORS, TOKENS>(job, sums);
            }
            let weights = weights.add(usize::from(job.block.header) * Block::PANEL);
            let (rows, words) = (tile::rows(job, activations), job.depth.div_ceil(D::DEPTHS));
            let mut chains = [[[W::Floats::zero(); VECTORS]; TOKENS]; MAX_CHAINS];
            let (copy, mut word) = (&{ *job }, 0);
            while word + Self::UNROLL <= words {
                if should_prefetch {
                    tile::prefetch_panels::<W::Floats>(
                        job,
                        weights.add(word * CACHE_LINE),
                        Self::UNROLL,
                        [Self::PANELS, TOKENS],
                    );
                }
                unrolled!(for W, step in 0..Self::UNROLL, of at most [0 1 2 3] => {
                    let lane = if W::BY_LANE { Some(step) } else { None };
                    Self::step(copy, &mut chains[step % Self::CHAINS], weights, &rows, word + step, lane);
                });
                word = if W::BY_LANE { word + Self::UNROLL } else { tile::opaque(word + Self::UNROLL) };
            }
            let mut tile = chains[0];
            for chain in 1..Self::CHAINS {
                tile::for_each_sum!((vector in VECTORS, token in TOKENS) => {
                    tile[token][vector] = D::Addition::vectors(tile[token][vector], chains[chain][token][vector]);
                });
            }
            while word < words {
                Self::step(copy, &mut tile, weights, &rows, word, None);
                word = tile::opaque(word + 1);
            }
            Edge::Partial.store_with::<_, D::Addition, VECTORS, TOKENS>(job, tile, sums, gap);
        }
    }
}

impl<W: Words, D: LaneDot<Words = W>, const VECTORS: usize, const TOKENS: usize> LanewiseTile<D, VECTORS, TOKENS> {
    /// The sets of sums that take the words in turn, so that a small tile does not wait on its own latency.
    const CHAINS: usize = match (VECTORS * TOKENS, size_of::<W>()) {
        // Floats must add in one order, whichever tile a sum falls in.
        _ if !D::Addition::IS_EXACT || W::EMULATED || W::Floats::LOADS_FIRST || D::PARTS > 1 => 1,
        (..=2, _) => MAX_CHAINS,
        (..=4, _) | (..=10, CACHE_LINE) => 2,
        _ => 1,
    };
    /// The words that one iteration of the loop takes.
    const UNROLL: usize = if W::BY_LANE || Self::CHAINS == MAX_CHAINS { 4 } else { 2 };

    /// Adds the products of one word. With a `lane`, its activations are that lane of a run of four words.
    #[inline(always)]
    unsafe fn step(
        job: &Job,
        tile: &mut [[W::Floats; VECTORS]; TOKENS],
        weights: *const u8,
        rows: &[*const u8; TOKENS],
        word: usize,
        lane: Option<usize>,
    ) {
        // SAFETY: the caller's word is within the job's depth.
        unsafe {
            unrolled!(for W, part in 0..D::PARTS, of at most [0 1] => {
                let (mut loaded, mut broadcast) = ([W::splat(0); VECTORS], [W::splat(0); TOKENS]);
                tile::for_each_sum!((vector in VECTORS, token in TOKENS) => {
                    if token == 0 {
                        let (panel, within) = (vector * size_of::<W>() / CACHE_LINE, vector * size_of::<W>() % CACHE_LINE);
                        let line = weights.offset(panel as isize * job.weight_stride).add(word * CACHE_LINE);
                        loaded[vector] = D::part(W::load(line.add(within)), part);
                    }
                    if vector == 0 {
                        broadcast[token] = match lane {
                            Some(lane) => W::load(rows[token].add(4 * (word - lane))),
                            None => W::broadcast(rows[token].add(4 * (word * D::PARTS + part))),
                        };
                    }
                    let sums = W::from_bits(tile[token][vector]);
                    let sums = match lane {
                        Some(lane) => D::dot_lane(sums, loaded[vector], broadcast[token], lane),
                        None => D::dot(sums, loaded[vector], broadcast[token]),
                    };
                    tile[token][vector] = sums.settled().bits_as_floats();
                });
            });
        }
    }
}
