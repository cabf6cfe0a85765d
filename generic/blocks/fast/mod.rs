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

use super::Encoded;
use super::reader::Reader;
use crate::generic::target::Family;
use crate::generic::tile::{self, Edge, Microkernel, Place, Tiled};
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Group32, Job};
use crate::types::Quants;

/// The kernels of one encoding, all `VECTORS` wide.
pub(crate) struct Fast<W, E, const VECTORS: usize>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize> Family for Fast<W, E, VECTORS> {
    const LANES: usize = VECTORS * W::LANES;
    const ONE_TOKEN: bool = W::EMULATED;
    type Body<const ONE: usize, const TOKENS: usize> = Tiled<FastTile<W, E, VECTORS, TOKENS>>;
}

pub(crate) struct FastTile<W, E, const VECTORS: usize, const TOKENS: usize>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> Microkernel for FastTile<W, E, VECTORS, TOKENS> {
    type Sum = f32;
    const FEATURES: usize = VECTORS * W::LANES;
    const TOKENS: usize = TOKENS;

    #[inline(always)]
    unsafe fn tile(
        job: &Job,
        weights: *const u8,
        activations: *const u8,
        sums: *mut u8,
        Place { should_prefetch, .. }: Place,
    ) {
        const { assert!(!W::BY_LANE || VECTORS <= 4) };
        // SAFETY: weights and activations are both padded to whole groups.
        unsafe {
            tile::prefetch_sums::<W::Floats, VECTORS, TOKENS>(job, sums);
            let (readers, rows) = (Reader::of_tile(job, weights), tile::rows(job, activations));
            let tile = if const { E::ENCODING.is_two_level() } {
                Self::two_level(job, &readers, &rows, should_prefetch)
            } else {
                Self::one_level(job, &readers, &rows, should_prefetch)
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

mod group;
mod one_level;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 needs it"))]
pub(crate) mod spans;
mod two_level;
pub(super) mod winograd;

impl<W: Words, E: Encoded, const VECTORS: usize, const TOKENS: usize> FastTile<W, E, VECTORS, TOKENS> {
    const GROUP: usize = E::ENCODING.group;
    const QUADS: usize = Self::GROUP / 4;
    const WINOGRAD: bool = matches!(E::ENCODING.quants, Quants::Winograd);
    /// Whether the dot product takes the quants' zero off by itself.
    const CENTRED: bool = W::SMALL_QUANTS && E::ENCODING.quants.max() > 127;
    const ZERO: u8 = if Self::CENTRED { E::ENCODING.zero - 128 } else { E::ENCODING.zero };
    /// The quads that a partial sum can take. Each adds two products to a 16-bit sum.
    const CHAIN: usize = {
        let largest = if Self::CENTRED { 128 } else { E::ENCODING.quants.max() as usize };
        let safe = i16::MAX as usize / (2 * largest * Group32::MAX_QUANT as usize);
        if W::PAIRED_SUMS && safe < Self::QUADS { 1 << safe.ilog2() } else { Self::QUADS }
    };
    /// The quads that are loaded together. A short chain is run whole, so that its partial sums need no registers.
    const HELD: usize = if Self::CHAIN == 2 { 2 } else { 1 };
    /// The quads that one iteration of a group's loop takes: all, unless that [spills](Vector::LOADS_FIRST). Then it is
    /// those that share a word, or a chain that ends within the group.
    const UNROLL: usize = {
        let least = match E::ENCODING.quants {
            _ if !W::Floats::LOADS_FIRST => Self::QUADS,
            Quants::Bits(8) | Quants::Signed | Quants::Bytes(_) => 1,
            Quants::Bits(4) | Quants::Table(4, _) => 2,
            _ => Self::QUADS,
        };
        if least < Self::CHAIN && Self::CHAIN < Self::QUADS { Self::CHAIN } else { least }
    };
}
