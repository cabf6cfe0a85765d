//! The extractor to byte panels, which spares a kernel the unpacking that each of its rows of tiles would repeat.

use core::marker::PhantomData;

use super::Encoded;
use super::reader::{Cursor, Reader};
use crate::generic::target::Body;
use crate::generic::words::Words;
use crate::inventory::{Block, Extraction};
use crate::types::Encoding;

/// A panel takes `VECTORS` vectors.
pub(crate) struct Unpack<W, E, const VECTORS: usize>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize> Body for Unpack<W, E, VECTORS> {
    type Job = Extraction;

    #[inline(always)]
    unsafe fn run(job: &Extraction, source: *const u8, _: *const u8, mut target: *mut u8) {
        let block = const { E::ENCODING.unpacked().block() };
        let (length, step) = (usize::from(block.depth), usize::from(block.depth).min(Block::STEP));
        let sub_bytes = usize::from(block.header - block.scale_bytes - block.offset_bytes) * Block::PANEL;
        // SAFETY: the loops stay within the blocks that hold the job, and write the fields of theirs in order.
        unsafe {
            for panel in 0..job.features.div_ceil(Block::PANEL) {
                let readers =
                    Reader::<W>::of_panel::<VECTORS>(source.offset(job.strides.offset(panel * Block::PANEL, 0)));
                let mut at = Cursor::<E>::new(job.block);
                for _ in 0..job.depth.div_ceil(length) {
                    for vector in 0..VECTORS {
                        let scale = readers[vector].scale(&at);
                        Self::write(target, 0, vector, W::from_bits(scale));
                        if const { E::ENCODING.has_offset() } {
                            Self::write(target, 1, vector, W::from_bits(readers[vector].min(&at, scale)));
                        }
                    }
                    target = target.add(usize::from(block.header) * Block::PANEL);
                    if length == Encoding::TWO_LEVEL_DEPTH {
                        target.sub(sub_bytes).copy_from_nonoverlapping(readers[0].field(at.sub_scales(), 0), sub_bytes);
                    }
                    for _ in 0..length / step {
                        readers[0].prefetch(&at, step);
                        unrolled!(for W, quad in 0..step / 4, of at most [0 1 2 3 4 5 6 7] => {
                            for vector in 0..VECTORS {
                                Self::write(target, quad, vector, readers[vector].quad(&at, quad));
                            }
                        });
                        target = target.add(step * Block::PANEL);
                        at.advance(step);
                    }
                }
            }
        }
    }
}

impl<W: Words, E, const VECTORS: usize> Unpack<W, E, VECTORS> {
    #[inline(always)]
    unsafe fn write(fields: *mut u8, field: usize, vector: usize, words: W) {
        // SAFETY: the caller has room for the field.
        unsafe { words.store(fields.add((field * VECTORS + vector) * size_of::<W>())) }
    }
}
