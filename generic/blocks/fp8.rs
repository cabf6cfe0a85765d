//! Decodes FP8 by way of `f16`, which CPUs widen in one instruction, subnormals included.
//!
//! An E4M3 code with its bits moved down by one is an `f16` of 1/256 of its value. Only NaN differs, and the
//! [packed codes](crate::types::Quants::Fp8) are arranged so that one subtraction mends that: it borrows from the
//! sign into the exponent just for NaN.

use core::mem::MaybeUninit;

use super::Encoded;
use super::exact::Sink;
use super::reader::{Cursor, Reader};
use crate::generic::tile;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::Block;
use crate::types::FP8_OVER_F16;

/// Two depths of a panel, as `f16`s.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u16; 2 * Block::PANEL]);

/// The `f16`s of the low codes of each 16-bit field, and of the high ones.
#[inline(always)]
fn halves<W: Words>(codes: W) -> [W; 2] {
    let half = |magnitudes: W, signs: W| {
        codes.constant(0xbf00_bf00).sub(magnitudes.masked(0x3f80_3f80)).xor(signs.masked(0x8000_8000))
    };
    [half(codes.shl(7), codes.shl(8)), half(codes.shr(1), codes)]
}

/// Gives the sink each vector of weights of each depth.
///
/// # Safety
/// The readers' panels must hold this depth, and the sink must take it.
#[inline(always)]
pub(super) unsafe fn decode<W: Words, E: Encoded, const VECTORS: usize>(
    readers: &[Reader<W>; VECTORS],
    block: Block,
    depth: usize,
    should_prefetch: bool,
    sink: &mut impl Sink<W::Floats>,
) {
    let per_panel = Block::PANEL / W::LANES;
    // SAFETY: the loops stay within the blocks that hold the depth, and the sink gets no depth past it.
    unsafe {
        let (mut at, mut start) = (Cursor::<E>::new(block), 0);
        while start < depth {
            let mut scales = [W::Floats::zero(); VECTORS];
            for vector in 0..VECTORS {
                if should_prefetch {
                    readers[vector].prefetch(&at, Block::STEP);
                }
                scales[vector] = readers[vector].scale(&at).mul(W::Floats::splat(FP8_OVER_F16));
            }
            let whole = (depth - start).min(Block::STEP);
            // A line of codes is two fields, each with two depths of all 16 features. All of a block's are decoded before
            // any is read back, so that no load waits for a store.
            let mut decoded = [[[MaybeUninit::<Line>::uninit(); 2]; Block::STEP / 4]; VECTORS];
            for quad in 0..tile::rolled::<W::Floats>(Block::STEP / 4) {
                for vector in 0..VECTORS {
                    let (panel, part) = (vector / per_panel, vector % per_panel * size_of::<W>());
                    let line = readers[panel * per_panel].field(at.quants + 4 * quad, 0);
                    let [low, high] = halves(W::load(line.add(part)));
                    let [even, odd] = decoded[panel].get_unchecked_mut(quad);
                    low.store(even.as_mut_ptr().cast::<u8>().add(part));
                    high.store(odd.as_mut_ptr().cast::<u8>().add(part));
                }
            }
            let mut place = 0;
            while place < whole {
                unrolled!(for W, step in 0..2, of at most [0 1] => {
                    if step == 0 || place + 1 < whole {
                        for vector in 0..VECTORS {
                            let field = decoded[vector / per_panel].get_unchecked(place / 4)[step].as_ptr().cast::<u16>();
                            let from = field.add(place / 2 % 2 * Block::PANEL + vector % per_panel * W::LANES);
                            sink.take(start + place + step, vector, W::load_f16(from.cast()).mul(scales[vector]));
                        }
                    }
                });
                place = tile::opaque(place + 2);
            }
            at.advance(Block::STEP);
            start += Block::STEP;
        }
    }
}
