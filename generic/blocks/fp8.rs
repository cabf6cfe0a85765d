//! Decodes FP8 by way of `f16`, which CPUs widen in one instruction, subnormals included.
//!
//! An E4M3 code with its bits moved down by one is an `f16` of 1/256 of its value. Only NaN differs, and the
//! [packed codes](crate::types::Quants::Fp8) are arranged so that one subtraction mends that: it borrows from the
//! sign into the exponent just for NaN.

use super::Encoded;
use super::exact::Sink;
use super::reader::{Cursor, Reader};
use crate::generic::tile;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::Block;
use crate::types::{CACHE_LINE, FP8_OVER_F16};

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
            for quad in 0..tile::rolled::<W::Floats>(Block::STEP / 4) {
                for panel in 0..VECTORS / per_panel {
                    // A line of codes is two fields, each with two depths of all 16 features.
                    let line = readers[panel * per_panel].field(at.quants + 4 * quad, 0);
                    let mut decoded = [[0u32; CACHE_LINE / 4]; 2];
                    for part in 0..per_panel {
                        let [low, high] = halves(W::load(line.add(part * size_of::<W>())));
                        low.store(decoded[0].as_mut_ptr().add(part * W::LANES).cast());
                        high.store(decoded[1].as_mut_ptr().add(part * W::LANES).cast());
                    }
                    unrolled!(for W, step in 0..4, of at most [0 1 2 3] => {
                        let place = start + 4 * quad + step;
                        for part in 0..if place < depth { per_panel } else { 0 } {
                            let from = decoded[step % 2].as_ptr().cast::<u16>().add(step / 2 * Block::PANEL + part * W::LANES);
                            let vector = panel * per_panel + part;
                            sink.take(place, vector, W::load_f16(from.cast()).mul(scales[vector]));
                        }
                    });
                }
            }
            at.advance(Block::STEP);
            start += Block::STEP;
        }
    }
}
