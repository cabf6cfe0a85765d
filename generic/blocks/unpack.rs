//! The extractor to byte panels, which spares a kernel the unpacking that each of its rows of tiles would repeat.

use core::marker::PhantomData;

use super::Encoded;
use super::codebook::Codes;
use super::fast::winograd::WEIGHT_SHIFTS;
use super::reader::{Cursor, Reader};
use crate::generic::target::Body;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Block, Extraction};
use crate::types::{Encoding, Quants};

/// A panel takes `VECTORS` vectors. With a `RUN`, it writes signed panels of such runs.
pub(crate) struct Unpack<W, E, const VECTORS: usize, const RUN: u8 = 0>(PhantomData<(W, E)>);

impl<W: Words, E: Encoded, const VECTORS: usize, const RUN: u8> Body for Unpack<W, E, VECTORS, RUN> {
    type Job = Extraction;

    #[inline(always)]
    unsafe fn run(job: &Extraction, source: *const u8, _: *const u8, mut target: *mut u8) {
        for panel in 0..job.features.div_ceil(Block::PANEL) {
            // SAFETY: the panel is the job's, and the panels that it writes follow one another.
            unsafe {
                let source = source.offset(job.strides.offset(panel * Block::PANEL, 0));
                target = Self::panel::<BytesOf<E>, true>(source, Cursor::new(job.block), job.depth, target);
            }
        }
    }
}

struct BytesOf<E>(PhantomData<E>);

impl<E: Encoded> Encoded for BytesOf<E> {
    const ENCODING: Encoding = E::ENCODING.unpacked();
}

impl<W: Words, E: Encoded, const VECTORS: usize, const RUN: u8> Unpack<W, E, VECTORS, RUN> {
    /// Unpacks `depth` depths of one panel from the cursor on, and returns the end of what it wrote.
    #[inline(always)]
    pub(super) unsafe fn panel<To: Encoded, const PREFETCHES: bool>(
        source: *const u8,
        mut at: Cursor<E>,
        depth: usize,
        mut target: *mut u8,
    ) -> *mut u8 {
        let (block, is_winograd) = const { (To::ENCODING.block(), matches!(To::ENCODING.quants, Quants::Winograd)) };
        let (length, step) = (usize::from(block.depth), usize::from(block.depth).min(Block::STEP));
        let readers = Reader::<W>::of_panel::<VECTORS>(source);
        // SAFETY: the loops stay within the blocks that hold these depths, and write the fields of theirs in order.
        unsafe {
            for _ in 0..depth.div_ceil(length) {
                for vector in 0..VECTORS {
                    let scale = readers[vector].scale(&at);
                    Self::write(target, 0, vector, W::from_bits(scale));
                    if const { E::ENCODING.has_offset() } {
                        Self::write(target, 1, vector, W::from_bits(readers[vector].min(&at, scale)));
                    }
                }
                if const { E::ENCODING.is_two_level() } {
                    let fields = target.add(usize::from(block.scale_bytes + block.offset_bytes) * Block::PANEL);
                    Self::write_sub_scales(fields, readers[0].field(at.sub_scales(), 0));
                }
                target = target.add(usize::from(block.header) * Block::PANEL);
                let (header_end, mut terms) = (target, [W::splat(0); VECTORS]);
                for _ in 0..length / step {
                    if PREFETCHES {
                        readers[0].prefetch(&at, step);
                    }
                    for vector in 0..if is_winograd { VECTORS } else { 0 } {
                        terms[vector] =
                            terms[vector].sub(Self::write_shifted_quads(target, readers[vector], &at, vector));
                    }
                    let mut codes = [Codes::new(); VECTORS];
                    unrolled!(for W, quad in 0..step / 4, of at most [0 1 2 3 4 5 6 7] => {
                        for vector in 0..if is_winograd && quad < WEIGHT_SHIFTS.len() { 0 } else { VECTORS } {
                            Self::write_quad(target, readers[vector], &at, quad, vector, &mut codes[vector]);
                        }
                    });
                    target = target.add(step * Block::PANEL);
                    at.advance(step);
                }
                for vector in 0..if is_winograd { VECTORS } else { 0 } {
                    Self::write(header_end.sub(size_of::<[W; VECTORS]>()), 0, vector, terms[vector]);
                }
            }
        }
        target
    }

    /// Copies a panel's sub-scales and sub-mins. Odd ones get a byte each.
    #[inline(always)]
    unsafe fn write_sub_scales(fields: *mut u8, stored: *const u8) {
        let bytes = const { E::ENCODING.stored_sub_bytes() * Block::PANEL };
        // SAFETY: the caller's headers have them, in whole vectors.
        unsafe {
            let Some(least) = (const { E::ENCODING.sub.least_odd() }) else {
                return fields.copy_from_nonoverlapping(stored, bytes);
            };
            let least = W::splat(i32::from_ne_bytes([least as u8; 4]));
            for vector in 0..bytes / size_of::<W>() {
                let at = vector * size_of::<W>();
                let nibbles = W::load(stored.add(at));
                nibbles.shl(1).masked(0x1e1e_1e1e).add_bytes(least).store(fields.add(at));
                nibbles.shr(3).masked(0x1e1e_1e1e).add_bytes(least).store(fields.add(bytes + at));
            }
        }
    }

    /// Writes the quads that Winograd's inner product pairs. Returns their term of it, times any sub-scale.
    #[inline(always)]
    unsafe fn write_shifted_quads(fields: *mut u8, reader: Reader<W>, at: &Cursor<E>, vector: usize) -> W {
        // SAFETY: the caller's group is within the block and the target.
        unsafe {
            let mut quads = [W::splat(0); WEIGHT_SHIFTS.len()];
            unrolled!(for W, quad in 0..quads.len(), of at most [0 1 2 3] => {
                let shift = W::splat(i32::from_ne_bytes([WEIGHT_SHIFTS[quad] as u8; 4]));
                quads[quad] = reader.quad(at, quad).add_bytes(shift);
                Self::write(fields, quad, vector, quads[quad]);
            });
            let term = W::splat(0).dot_quads(quads[0], quads[2]).dot_quads(quads[1], quads[3]);
            if const { !E::ENCODING.is_two_level() } {
                return term;
            }
            let group = at.within / E::ENCODING.group;
            term.mul(reader.sub_pair(at, group / 2, false).signed_half(group % 2 == 1))
        }
    }

    /// Writes one vector's quad. In runs of eight, an even quad is zipped with the next, and writes for both.
    #[inline(always)]
    unsafe fn write_quad(
        fields: *mut u8,
        reader: Reader<W>,
        at: &Cursor<E>,
        quad: usize,
        vector: usize,
        codes: &mut Codes<W>,
    ) {
        // SAFETY: the caller's quad is within the block and the target, as is the other of its pair.
        unsafe {
            if const { RUN == 0 } {
                Self::write(fields, quad, vector, reader.next_quad(at, quad, codes));
            } else if const { RUN == 4 } {
                Self::write(fields, quad, vector, Self::signed(reader.next_quad(at, quad, codes)));
            } else if quad.is_multiple_of(2) {
                let even = Self::signed(reader.next_quad(at, quad, codes)).settled().bits_as_floats();
                let [low, high] =
                    even.zip(Self::signed(reader.next_quad(at, quad + 1, codes)).settled().bits_as_floats());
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
