//! The unpackers of GGUF's block formats: each reads one block, and writes its header and its quants in depth order.

use core::array::from_fn;

use super::panels::{Lane, low_bits};
use super::{PackedWeights, Packer, iq};
use crate::types::{Error, Format, Layout, Result};

impl Packer<'_> {
    /// `bytes` must hold exactly the rows.
    pub(super) fn gguf(&self, format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<PackedWeights> {
        let layout = Layout::panels(format);
        let packed = self.uninitialised(layout, layout.block(), features, depth)?;
        match format {
            Format::Q4_0 | Format::Iq4Nl => self.each_block(packed, bytes, q4_0),
            Format::Q4_1 => self.each_block(packed, bytes, q4_1),
            Format::Q5_0 => self.each_block(packed, bytes, q5_0),
            Format::Q5_1 => self.each_block(packed, bytes, q5_1),
            Format::Q8_0 => self.each_block(packed, bytes, q8_0),
            Format::Q2_K => self.each_block(packed, bytes, q2_k),
            Format::Q3_K => self.each_block(packed, bytes, q3_k),
            Format::Q4_K => self.each_block(packed, bytes, q4_k),
            Format::Q5_K => self.each_block(packed, bytes, q5_k),
            Format::Q6_K => self.each_block(packed, bytes, q6_k),
            Format::Iq4Xs => self.each_block(packed, bytes, iq4_xs),
            Format::Mxfp4 => self.each_block(packed, bytes, mxfp4),
            Format::Tq1_0 => self.each_block(packed, bytes, tq1_0),
            Format::Tq2_0 => self.each_block(packed, bytes, tq2_0),
            Format::Iq1S => self.each_block(packed, bytes, iq::iq1_s),
            Format::Iq1M => self.each_block(packed, bytes, iq::iq1_m),
            Format::Iq2Xxs => self.each_block(packed, bytes, iq::iq2_xxs),
            Format::Iq2Xs => self.each_block(packed, bytes, iq::iq2_xs),
            Format::Iq2S => self.each_block(packed, bytes, iq::iq2_s),
            Format::Iq3Xxs => self.each_block(packed, bytes, iq::iq3_xxs),
            Format::Iq3S => self.each_block(packed, bytes, iq::iq3_s),
            Format::Nvfp4 => self.each_block(packed, bytes, nvfp4),
            Format::Q1_0 => self.each_block(packed, bytes, q1_0),
            Format::Q2_0 => self.each_block(packed, bytes, q2_0),
            _ => Err(Error::InvalidArgument("this is not one of GGUF's block formats")),
        }
    }

    #[inline(never)]
    fn each_block<const N: usize>(
        &self,
        packed: PackedWeights,
        bytes: &[u8],
        unpack: impl Fn(&[u8; N], &mut Lane<'_>) + Sync + Copy,
    ) -> Result<PackedWeights> {
        let (block_depth, _) = packed.layout.format.source_block().expect("all of those are GGUF's");
        let (blocks, per_row, shift) = (bytes.as_chunks().0, packed.depth / block_depth, block_depth.ilog2());
        self.fill(packed, block_depth, move |feature, start, lane| {
            unpack(&blocks[feature * per_row + (start >> shift)], lane);
            Ok(())
        })
    }
}

#[inline(always)]
pub(super) fn half(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
pub(super) fn word(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|byte| block[at + byte]))
}

/// GGUF's one scheme for small fields: each run of `RUN` bytes gives its lowest `BITS` bits first, then the next.
/// They come out a byte each, four to a word.
#[inline(always)]
fn fields<const BITS: usize, const RUN: usize, const QUADS: usize>(bytes: &[u8]) -> [u32; QUADS] {
    let mut quads = [0; QUADS];
    for (quads, run) in quads.chunks_exact_mut(2 * RUN / BITS).zip(bytes.as_chunks::<RUN>().0) {
        for (pass, quads) in quads.chunks_exact_mut(RUN / 4).enumerate() {
            for (index, quad) in quads.iter_mut().enumerate() {
                *quad = word(run, 4 * index) >> (pass * BITS) & low_bits(BITS);
            }
        }
    }
    quads
}

#[inline(always)]
fn join<const QUADS: usize>(mut low: [u32; QUADS], high: [u32; QUADS], shift: u32) -> [u32; QUADS] {
    low.iter_mut().zip(high).for_each(|(low, high)| *low |= high << shift);
    low
}

/// A byte for each of the four fields that start `fields`, which have `BITS` bits each.
#[inline(always)]
pub(super) fn spread<const BITS: usize>(fields: u32) -> u32 {
    let fields = fields & (u32::MAX >> (32 - 4 * BITS));
    let halves = (fields | fields << (16 - 2 * BITS)) & (0x0001_0001 * ((1 << (2 * BITS)) - 1));
    (halves | halves << (8 - BITS)) & low_bits(BITS)
}

/// Writes sub-scales that are stored as 32 more.
#[inline(always)]
fn push_centred<const QUADS: usize>(scales: [u32; QUADS], lane: &mut Lane<'_>) {
    scales.iter().for_each(|quad| lane.push_pairs(&quad.to_le_bytes().map(|scale| scale.wrapping_sub(32))));
}

#[inline(always)]
pub(super) fn q4_0(block: &[u8; 18], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push_quads(4, &fields::<4, 16, 8>(&block[2..]));
}

#[inline(always)]
fn q4_1(block: &[u8; 20], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push(half(block, 2));
    lane.push_quads(4, &fields::<4, 16, 8>(&block[4..]));
}

#[inline(always)]
fn five_bits(bytes: &[u8], lane: &mut Lane<'_>) {
    let high = from_fn(|quad| spread::<1>(word(bytes, 0) >> (4 * quad)));
    lane.push_quads(5, &join(fields::<4, 16, 8>(&bytes[4..]), high, 4));
}

#[inline(always)]
fn q5_0(block: &[u8; 22], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    five_bits(&block[2..], lane);
}

#[inline(always)]
fn q5_1(block: &[u8; 24], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push(half(block, 2));
    five_bits(&block[4..], lane);
}

#[inline(always)]
pub(super) fn q8_0(block: &[u8; 34], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push_quads(8, &from_fn::<_, 8, _>(|quad| word(block, 2 + 4 * quad) ^ 0x8080_8080));
}

#[inline(always)]
fn mxfp4(block: &[u8; 17], lane: &mut Lane<'_>) {
    lane.push(block[0]);
    lane.push_quads(4, &fields::<4, 16, 8>(&block[1..]));
}

/// Each 16 depths become a block of their own. As in ggml, the NaN scale 0x7f counts as 0, and a scale's sign is ignored.
#[inline(always)]
fn nvfp4(block: &[u8; 36], lane: &mut Lane<'_>) {
    for (&scale, nibbles) in block[..4].iter().zip(block[4..].as_chunks::<8>().0) {
        lane.push(if scale == 0x7f { 0 } else { scale & 0x7f });
        lane.push_quads(4, &fields::<4, 8, 4>(nibbles));
    }
}

#[inline(always)]
fn q1_0(block: &[u8; 18], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push_quads(1, &from_fn::<_, 32, _>(|quad| spread::<1>(u32::from(block[2 + quad / 2]) >> (quad % 2 * 4))));
}

#[inline(always)]
fn q2_0(block: &[u8; 18], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push_quads(2, &from_fn::<_, 16, _>(|quad| spread::<2>(block[2 + quad].into())));
}

/// K-quants subtract their min, and the packed form adds it.
const NEGATE: u16 = 0x8000;

#[inline(always)]
fn q2_k(block: &[u8; 84], lane: &mut Lane<'_>) {
    lane.push(half(block, 80));
    lane.push(half(block, 82) ^ NEGATE);
    lane.push_pairs(&block[..16]);
    lane.push_quads(2, &fields::<2, 32, 64>(&block[16..80]));
}

#[inline(always)]
fn q3_k(block: &[u8; 110], lane: &mut Lane<'_>) {
    let scales = join(fields::<4, 8, 4>(&block[96..104]), fields::<2, 4, 4>(&block[104..108]), 4);
    lane.push(half(block, 108));
    push_centred(scales, lane);
    lane.push_quads(3, &join(fields::<2, 32, 64>(&block[32..96]), fields::<1, 32, 64>(&block[..32]), 2));
}

/// The header of Q4_K and Q5_K, whose twelve bytes hold eight scales and eight mins of 6 bits.
#[inline(always)]
fn scales_and_mins(block: &[u8], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    lane.push(half(block, 2) ^ NEGATE);
    for (first, shift) in [(4, 0), (8, 4)] {
        lane.push_pairs(&from_fn::<_, 8, _>(|group| match group {
            ..4 => block[first + group] & 63,
            _ => block[8 + group] >> shift & 15 | block[first + group - 4] >> 6 << 4,
        }));
    }
}

#[inline(always)]
fn q4_k(block: &[u8; 144], lane: &mut Lane<'_>) {
    scales_and_mins(block, lane);
    lane.push_quads(4, &fields::<4, 32, 64>(&block[16..]));
}

#[inline(always)]
fn q5_k(block: &[u8; 176], lane: &mut Lane<'_>) {
    scales_and_mins(block, lane);
    lane.push_quads(5, &join(fields::<4, 32, 64>(&block[48..]), fields::<1, 32, 64>(&block[16..48]), 4));
}

#[inline(always)]
fn q6_k(block: &[u8; 210], lane: &mut Lane<'_>) {
    lane.push(half(block, 208));
    lane.push_pairs(&block[192..208]);
    lane.push_quads(6, &join(fields::<4, 64, 64>(&block[..128]), fields::<2, 32, 64>(&block[128..192]), 4));
}

#[inline(always)]
fn iq4_xs(block: &[u8; 136], lane: &mut Lane<'_>) {
    let low = from_fn(|quad| spread::<4>(half(block, 4 + 2 * quad).into()));
    let scales = join::<2>(low, from_fn(|quad| spread::<2>(block[2 + quad].into())), 4);
    lane.push(half(block, 0));
    push_centred(scales, lane);
    lane.push_quads(4, &fields::<4, 16, 64>(&block[8..]));
}

#[inline(always)]
fn tq1_0(block: &[u8; 54], lane: &mut Lane<'_>) {
    lane.push(half(block, 52));
    lane.push_bytes(&block[..52]);
}

#[inline(always)]
fn tq2_0(block: &[u8; 66], lane: &mut Lane<'_>) {
    lane.push(half(block, 64));
    lane.push_quads(2, &fields::<2, 32, 64>(&block[..64]));
}
