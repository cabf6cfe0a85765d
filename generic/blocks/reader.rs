//! Reads the fields of packed blocks, a vector of features at a time.

use core::marker::PhantomData;

use super::Encoded;
use crate::generic::tile::prefetch_distance;
use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::{Block, Job};
use crate::types::CACHE_LINE;
use crate::types::{Encoding, Field, Offset, Quants, SubScales};

/// A place in a row of blocks. Its positions count the bytes of one feature.
pub(super) struct Cursor<E> {
    pub block: Block,
    pub header: usize,
    pub quants: usize,
    /// The depth within the block.
    pub within: usize,
    encoding: PhantomData<E>,
}

impl<E: Encoded> Cursor<E> {
    /// The start of a row. `own` matters only to formats whose weights choose their block.
    #[inline(always)]
    pub fn new(own: Block) -> Self {
        let block = if const { E::ENCODING.has_own_block() } { own } else { const { E::ENCODING.block() } };
        Self { block, header: 0, quants: block.header.into(), within: 0, encoding: PhantomData }
    }

    /// A depth at which a group starts.
    #[inline(always)]
    pub fn at_depth(own: Block, depth: usize) -> Self {
        let mut at = Self::new(own);
        let skipped = depth / usize::from(at.block.depth) * usize::from(at.block.bytes);
        (at.header, at.quants) = (skipped, at.quants + skipped);
        at.skip(depth % usize::from(at.block.depth));
        at
    }

    /// Moves on within a block.
    #[inline(always)]
    pub fn skip(&mut self, depth: usize) {
        self.within += depth;
        self.quants += E::ENCODING.quants.bytes(depth);
    }

    #[inline(always)]
    pub fn next_block(&mut self) {
        self.header += usize::from(self.block.bytes);
        (self.quants, self.within) = (self.header + usize::from(self.block.header), 0);
    }

    /// Moves on, to the next block if this one ends.
    #[inline(always)]
    pub fn advance(&mut self, depth: usize) {
        if depth == self.block.depth.into() || self.within + depth == self.block.depth.into() {
            self.next_block();
        } else {
            self.skip(depth);
        }
    }

    /// The position of the header's sub-scales.
    #[inline(always)]
    pub fn sub_scales(&self) -> usize {
        self.header + usize::from(self.block.scale_bytes + self.block.offset_bytes)
    }
}

/// One vector's features in a panel.
#[derive(Clone, Copy)]
pub(super) struct Reader<W> {
    panel: *const u8,
    first: usize,
    /// How many bytes past the weights that it reads it prefetches.
    distance: usize,
    words: PhantomData<W>,
}

impl<W: Words> Reader<W> {
    #[inline(always)]
    fn new<const VECTORS: usize>(panel: *const u8, first: usize, stride: isize) -> Self {
        /// These kernels take long enough over each line to fetch it from the L2 cache, which can hold this much of the
        /// next tile. A shorter distance would miss the start of every panel but the first.
        const NEXT_TILE: usize = 384 << 10;
        let distance = prefetch_distance(stride, VECTORS * W::LANES / Block::PANEL, NEXT_TILE);
        Self { panel, first, distance, words: PhantomData }
    }

    /// The readers of one panel.
    #[inline(always)]
    pub fn of_panel<const VECTORS: usize>(panel: *const u8) -> [Self; VECTORS] {
        const { assert!(VECTORS * W::LANES == Block::PANEL) };
        core::array::from_fn(|vector| Self::new::<VECTORS>(panel, vector * W::LANES, 0))
    }

    /// The readers of a tile. Where the job has fewer panels than the tile, its last is read again.
    #[inline(always)]
    pub fn of_tile<const VECTORS: usize>(job: &Job, weights: *const u8) -> [Self; VECTORS] {
        let mut readers = [Self::new::<VECTORS>(weights, 0, 0); VECTORS];
        for vector in 0..VECTORS {
            let feature = vector * W::LANES;
            let panel = (feature / Block::PANEL).min((job.features - 1) / Block::PANEL);
            readers[vector] = Self::new::<VECTORS>(
                weights.wrapping_offset(panel as isize * job.weight_stride),
                feature % Block::PANEL,
                job.weight_stride,
            );
        }
        readers
    }

    /// The address of this vector's part of the field at a position, whose values have `size` bytes.
    #[inline(always)]
    pub fn field(self, position: usize, size: usize) -> *const u8 {
        self.panel.wrapping_add(position * Block::PANEL + self.first * size)
    }

    /// Prefetches as many bytes as `depth` depths take, at the prefetch distance. The first vector of a panel does it
    /// for all.
    #[inline(always)]
    pub fn prefetch<E: Encoded>(self, at: &Cursor<E>, depth: usize) {
        // Only extracted panels have `f32` scales, and they were written a moment ago.
        if self.first == 0 && !matches!(E::ENCODING.scale, Field::F32) {
            let Block { depth: length, bytes, .. } = const { E::ENCODING.block() };
            let lines = (Block::PANEL * usize::from(bytes) * depth / usize::from(length)).div_ceil(CACHE_LINE);
            let position = if const { E::ENCODING.is_two_level() } {
                at.header + at.within * usize::from(bytes) / usize::from(length)
            } else {
                at.quants
            };
            for line in 0..lines {
                W::Floats::prefetch(
                    self.field(position, 0).wrapping_add(line * CACHE_LINE).wrapping_add(self.distance),
                );
            }
        }
    }

    /// The quants of four depths, as unsigned bytes. `index` counts quads from the cursor, and is a constant.
    #[inline(always)]
    pub unsafe fn quad<E: Encoded>(self, at: &Cursor<E>, index: usize) -> W {
        // SAFETY: the caller's quad is within the block.
        unsafe {
            match const { E::ENCODING.quants } {
                Quants::Bits(6) => self.six_bits(at.quants + index / 4 * 12, index % 4),
                Quants::Bits(bits @ (3 | 5)) => {
                    let (start, low_bits, index) =
                        (at.quants + index / 8 * 4 * usize::from(bits), u32::from(bits) - 1, index % 8);
                    let top = self.word(start + 4 * low_bits as usize);
                    let top = if index as u32 > low_bits {
                        top.shr(index as u32 - low_bits)
                    } else {
                        top.shl(low_bits - index as u32)
                    };
                    self.even_bits(start, low_bits, index).or(top.masked(0x0101_0101 << low_bits))
                }
                Quants::Bits(bits) => self.even_bits(at.quants, bits.into(), index),
                Quants::Table(table) => self.even_bits(at.quants, 4, index).lookup(table),
                Quants::Signed => self.word(at.quants + 4 * index).xor(W::splat(0x8080_8080_u32 as i32)),
                Quants::Fp8 => unreachable!(),
                Quants::Bytes(_) | Quants::Winograd => self.word(at.quants + 4 * index),
                Quants::Trits => self.trits(at.quants, at.within / 4 + index),
            }
        }
    }

    #[inline(always)]
    unsafe fn word(self, position: usize) -> W {
        // SAFETY: the caller's field is within the block.
        unsafe { W::load(self.field(position, 4)) }
    }

    #[inline(always)]
    unsafe fn even_bits(self, start: usize, bits: u32, index: usize) -> W {
        let bit = index as u32 * bits;
        // SAFETY: as for `word`.
        unsafe { self.word(start + bit as usize / 8 * 4) }.shr(bit % 8).masked(0x0101_0101 * ((1 << bits) - 1))
    }

    #[inline(always)]
    unsafe fn six_bits(self, start: usize, index: usize) -> W {
        // SAFETY: as for `word`.
        unsafe {
            if index < 3 {
                return self.word(start + 4 * index).masked(0x3f3f_3f3f);
            }
            let (low, middle) =
                (self.word(start).shr(6).masked(0x0303_0303), self.word(start + 4).shr(4).masked(0x0c0c_0c0c));
            low.or(middle).or(self.word(start + 8).shr(2).masked(0x3030_3030))
        }
    }

    /// A byte times a power of three, modulo 256, has the next digit first; times three more, that digit carries out.
    #[inline(always)]
    unsafe fn trits(self, start: usize, quad: usize) -> W {
        /// Each quad's word and power of three. TQ1_0 has runs of 8, 4 and 1 words, and gives all of a run's first
        /// digits before its second ones.
        const PLACES: [(usize, i32); 64] = {
            let (mut places, mut quad) = ([(0, 0); 64], 0);
            while quad < 64 {
                let (first_quad, first_word, run) = match quad {
                    ..40 => (0, 0, 8),
                    40..60 => (40, 8, 4),
                    _ => (60, 12, 1),
                };
                places[quad] = (first_word + (quad - first_quad) % run, 3i32.pow(((quad - first_quad) / run) as u32));
                quad += 1;
            }
            places
        };
        let (word, power) = &PLACES[quad % 64];
        // SAFETY: as for `word`.
        let (bytes, power) = unsafe { (self.word(start + 4 * word), W::splat(*power)) };
        let even = bytes.masked(0x00ff_00ff).mul(power).masked(0x00ff_00ff);
        let odd = bytes.shr(8).masked(0x00ff_00ff).mul(power).masked(0x00ff_00ff);
        even.add(even).add(even).shr(8).masked(0x0003_0003).or(odd.add(odd).add(odd).masked(0x0300_0300))
    }

    /// The header's scale.
    #[inline(always)]
    pub unsafe fn scale<E: Encoded>(self, at: &Cursor<E>) -> W::Floats {
        // SAFETY: the header starts with it.
        unsafe {
            if const { matches!(E::ENCODING.scale, Field::E8M0) } {
                // In two factors, since the smallest results are subnormal.
                let (exponent, bias) = (W::load_bytes(self.field(at.header, 1)), W::splat(63));
                let (low, high) = (exponent.shr(1), exponent.sub(exponent.shr(1)));
                return low.add(bias).shl(23).bits_as_floats().mul(high.add(bias).shl(23).bits_as_floats());
            }
            self.float(at.header, at.block.scale_bytes)
        }
    }

    /// The header's min or zero point.
    #[inline(always)]
    pub unsafe fn offset<E: Encoded>(self, at: &Cursor<E>) -> W::Floats {
        let position = at.header + usize::from(at.block.scale_bytes);
        // SAFETY: it follows the scale.
        unsafe {
            match at.block.offset_bytes {
                0 => W::Floats::splat(f32::from(E::ENCODING.quants.max() / 2 + 1)),
                1 => W::load_bytes(self.field(position, 1)).to_floats(),
                size => self.float(position, size),
            }
        }
    }

    /// What is added to `scale * (quant - zero)`: the header's min, or what its zero point comes to.
    #[inline(always)]
    pub unsafe fn min<E: Encoded>(self, at: &Cursor<E>, scale: W::Floats) -> W::Floats {
        // SAFETY: the caller's format has an offset.
        unsafe {
            let offset = self.offset(at);
            if const { matches!(E::ENCODING.offset, Offset::Min) } {
                return offset;
            }
            offset.mul_add(W::Floats::splat(-1.0), W::Floats::splat(E::ENCODING.zero.into())).mul(scale)
        }
    }

    /// Minus the block's own term of Winograd's inner product.
    #[inline(always)]
    pub unsafe fn winograd_term<E: Encoded>(self, at: &Cursor<E>) -> W {
        // SAFETY: the header ends with it.
        unsafe { self.word(at.header + usize::from(at.block.header) - size_of::<i32>()) }
    }

    #[inline(always)]
    unsafe fn float(self, position: usize, size: u8) -> W::Floats {
        // SAFETY: the caller's field is within the block.
        unsafe { if size == 2 { W::load_f16(self.field(position, 2)) } else { self.word(position).bits_as_floats() } }
    }

    /// The sub-scales, or else the sub-mins, of groups `2 * pair` and `2 * pair + 1`.
    #[inline(always)]
    pub unsafe fn sub_pair<E: Encoded>(self, at: &Cursor<E>, pair: usize, mins: bool) -> W {
        let encoding: Encoding = E::ENCODING;
        let second_array = mins && matches!(encoding.sub, SubScales::ScalesAndMins);
        let field = self.field(at.sub_scales() + usize::from(second_array) * encoding.sub_bytes() + 2 * pair, 2);
        // SAFETY: the caller's pair is within the block.
        unsafe {
            match encoding.sub {
                SubScales::None | SubScales::Ones => W::splat(0x0001_0001),
                SubScales::Scales | SubScales::ScalesAndMins => W::load_byte_pairs(field),
                SubScales::Nibbles => W::load_byte_pairs(field).shr(if mins { 4 } else { 0 }).masked(0x000f_000f),
            }
        }
    }
}
