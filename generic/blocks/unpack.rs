//! The extractor to byte panels, which spares a kernel the unpacking that each of its rows of tiles would repeat.

use core::marker::PhantomData;

use super::Encoded;
use super::reader::{Cursor, Reader};
use crate::generic::target::Body;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Block, Extraction};
use crate::types::Encoding;

/// A panel takes `VECTORS` vectors. With a `RUN`, it writes signed panels of such runs.
pub(crate) struct Unpack<W, E, const VECTORS: usize, const RUN: u8 = 0>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize, const RUN: u8> Body for Unpack<W, E, VECTORS, RUN> {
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
                                Self::write_quad(target, readers[vector], &at, quad, vector);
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

impl<W: Words, E: Encoded, const VECTORS: usize, const RUN: u8> Unpack<W, E, VECTORS, RUN> {
    /// Writes one vector's quad. In runs of eight, an even quad is zipped with the next, and writes for both.
    #[inline(always)]
    unsafe fn write_quad(fields: *mut u8, reader: Reader<W>, at: &Cursor<E>, quad: usize, vector: usize) {
        // SAFETY: the caller's quad is within the block and the target, as is the other of its pair.
        unsafe {
            if const { RUN == 0 } {
                Self::write(fields, quad, vector, reader.quad(at, quad));
            } else if const { RUN == 4 } {
                Self::write(fields, quad, vector, Self::signed(reader.quad(at, quad)));
            } else if quad.is_multiple_of(2) {
                let even = Self::signed(reader.quad(at, quad)).settled().bits_as_floats();
                let [low, high] = even.zip(Self::signed(reader.quad(at, quad + 1)).settled().bits_as_floats());
                Self::write(fields, quad, vector, W::from_bits(low));
                Self::write(fields, quad + 1, vector, W::from_bits(high));
            }
        }
    }

    /// The quants less their zero. Moving that to 128 carries out of no byte.
    #[inline(always)]
    fn signed(quants: W) -> W {
        quants.add(quants.constant(0x0101_0101 * u32::from(128 - E::ENCODING.zero))).xor(quants.constant(0x8080_8080))
    }

    #[inline(always)]
    unsafe fn write(fields: *mut u8, field: usize, vector: usize, words: W) {
        // SAFETY: the caller has room for the field.
        unsafe { words.store(fields.add((field * VECTORS + vector) * size_of::<W>())) }
    }
}
