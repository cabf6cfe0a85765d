//! `f16` and `bf16` weights, which stay narrow in memory and are widened as they are loaded.

use core::marker::PhantomData;

use super::dense::{Dense, Source};
use super::target::{Body, Family};
use super::tile::{self, Edge, Tiled};
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Block, Extraction, Job};
use crate::types::CACHE_LINE;

/// Panels of `bf16` if `BRAIN`, else of `f16`. Either way a cache line holds two depths.
pub(crate) struct Halves<W, const BRAIN: bool>(PhantomData<W>);

impl<W: Words, const BRAIN: bool> Halves<W, BRAIN> {
    /// The weights of one depth, from feature `first` of a panel on.
    #[inline(always)]
    unsafe fn widen(panel: *const u8, depth: usize, first: usize) -> W::Floats {
        // SAFETY: the caller's depth is within the panel.
        unsafe {
            let line = panel.add(depth / 2 * CACHE_LINE);
            if !BRAIN {
                return W::load_f16(panel.add(2 * (depth * Block::PANEL + first)));
            }
            let pairs = W::load(line.add(4 * first));
            if depth.is_multiple_of(2) { pairs.shl(16) } else { pairs.masked(0xffff_0000) }.bits_as_floats()
        }
    }
}

impl<W: Words, const BRAIN: bool> Source for Halves<W, BRAIN> {
    type Vector = W::Floats;
    const EDGE: Edge = Edge::Partial;
    const DEPTH_BYTES: usize = CACHE_LINE / 2;

    #[inline(always)]
    fn tile_stride(job: &Job, vectors: usize) -> isize {
        (vectors * W::LANES / Block::PANEL) as isize * job.weight_stride
    }

    #[inline(always)]
    unsafe fn load<const VECTORS: usize>(job: &Job, weights: *const u8, depth: usize, vector: usize) -> W::Floats {
        let (panel, first) = (vector * W::LANES / Block::PANEL, vector * W::LANES % Block::PANEL);
        // SAFETY: the caller's vector and depth are within the job's panels.
        unsafe { Self::widen(weights.offset(panel as isize * job.weight_stride), depth, first) }
    }
}

impl<W: Words, const BRAIN: bool> Family for Halves<W, BRAIN> {
    const LANES: usize = W::LANES;
    type Body<const VECTORS: usize, const TOKENS: usize> = Tiled<Dense<Self, VECTORS, TOKENS>>;
}

/// The extractor to `f32` panels.
impl<W: Words, const BRAIN: bool> Body for Halves<W, BRAIN> {
    type Job = Extraction;

    #[inline(always)]
    unsafe fn run(job: &Extraction, source: *const u8, _: *const u8, panels: *mut u8) {
        let mut target = panels.cast::<f32>();
        for panel in 0..job.features.div_ceil(Block::PANEL) {
            let panel = source.wrapping_offset(job.strides.offset(panel * Block::PANEL, 0));
            for pair in 0..job.depth.div_ceil(2) {
                W::Floats::prefetch(panel.wrapping_add(pair * CACHE_LINE + tile::prefetch_distance(0, 1, 0)));
                unrolled!(for W, half in 0..2, of at most [0 1] => {
                    for vector in 0..if half == 0 || 2 * pair + 1 < job.depth { Block::PANEL / W::LANES } else { 0 } {
                        // SAFETY: both sides have this panel and depth.
                        unsafe {
                            Self::widen(panel, 2 * pair + half, vector * W::LANES).store(target);
                            target = target.add(W::LANES);
                        }
                    }
                });
            }
        }
    }
}
