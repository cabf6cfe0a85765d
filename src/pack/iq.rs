//! The unpackers of GGUF's formats that index a grid.
//!
//! IQ2 and IQ3 keep their indices, as a [`Codebook`] lays them out. IQ1's grid is too large to look up in registers, so
//! its points are written out as trits.

use core::array::from_fn;

use super::gguf::{half, spread, word};
use super::panels::{Lane, LaneReader};
use crate::types::{Codebook, TRIT_PLACES, grids};

/// Field `index` of bytes that are cut into fields of `bits` bits, from the lowest.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1)
}

/// Writes the nibbles of [odd sub-scales](crate::types::SubScales::Odd).
#[inline(always)]
fn push_nibbles<const GROUPS: usize>(nibbles: [u8; GROUPS], lane: &mut Lane<'_>) {
    let byte = |group: usize| nibbles[group] | nibbles[GROUPS / 2 + group] << 4;
    (0..GROUPS / 4).for_each(|pair| lane.push([byte(2 * pair), byte(2 * pair + 1)]));
}

/// Eight signs from the low seven bits. The last makes the negative ones even in number.
#[inline(always)]
fn with_parity(signs: u32) -> u8 {
    let seven = signs as u8 & 0x7f;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Writes all that follows a block's sub-scales, from the index of each point and the signs of each eight depths.
#[inline(always)]
fn push_points<const POINTS: usize>(codebook: Codebook, indices: [u16; POINTS], signs: [u8; 32], lane: &mut Lane<'_>) {
    let (pairs, bits) = (indices.as_chunks::<2>().0, codebook.high_bits());
    for pairs in pairs.chunks(16 / bits.max(1)).filter(|_| bits > 0) {
        let high = |[first, second]: [u16; 2]| u32::from(first >> 8) | u32::from(second >> 8) << 16;
        lane.push(pairs.iter().rfold(0, |word, &pair| word << bits | high(pair)));
    }
    for (indices, signs) in indices.chunks_exact(32 / codebook.run()).zip(signs.as_chunks::<4>().0) {
        indices.as_chunks().0.iter().for_each(|&[a, b, c, d]| lane.push([a, c, b, d].map(|index| index as u8)));
        let in_nibbles = |signs: u32| spread::<1>(signs) | spread::<1>(signs >> 4) << 4;
        lane.push(signs.iter().rfold(0, |word, &octet| word << 1 | in_nibbles(octet.into())));
    }
}

/// Writes the sub-scales of IQ2_XXS or IQ3_XXS, and returns the signs. Each group has both in one word.
#[inline(always)]
fn scales_and_signs(words: [u32; 8], lane: &mut Lane<'_>) -> [u8; 32] {
    push_nibbles(words.map(|word| (word >> 28) as u8), lane);
    from_fn(|octet| with_parity(words[octet / 4] >> (octet % 4 * 7)))
}

/// Indices whose low bytes and high bits lie apart.
#[inline(always)]
fn joined<const POINTS: usize>(low: &[u8], high: &[u8], codebook: Codebook) -> [u16; POINTS] {
    from_fn(|point| u16::from_le_bytes([low[point], field(high, codebook.high_bits(), point)]))
}

#[inline(always)]
pub(super) fn iq2_xxs(block: &[u8; 66], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    let signs = scales_and_signs(from_fn(|group| word(block, 6 + 8 * group)), lane);
    push_points::<32>(Codebook::Iq2Xxs, from_fn(|point| block[2 + point / 4 * 8 + point % 4].into()), signs, lane);
}

#[inline(always)]
pub(super) fn iq2_xs(block: &[u8; 74], lane: &mut Lane<'_>) {
    let both: [u16; 32] = from_fn(|point| half(block, 2 + 2 * point));
    lane.push(half(block, 0));
    push_nibbles::<16>(from_fn(|group| field(&block[66..], 4, group)), lane);
    push_points(Codebook::Iq2Xs, both.map(|both| both & 511), both.map(|both| with_parity((both >> 9).into())), lane);
}

#[inline(always)]
pub(super) fn iq2_s(block: &[u8; 82], lane: &mut Lane<'_>) {
    let indices = joined::<32>(&block[2..], &block[66..], Codebook::Iq2S);
    lane.push(half(block, 0));
    push_nibbles::<16>(from_fn(|group| field(&block[74..], 4, group)), lane);
    push_points(Codebook::Iq2S, indices, from_fn(|octet| block[34 + octet]), lane);
}

#[inline(always)]
pub(super) fn iq3_xxs(block: &[u8; 98], lane: &mut Lane<'_>) {
    lane.push(half(block, 0));
    let signs = scales_and_signs(from_fn(|group| word(block, 66 + 4 * group)), lane);
    push_points::<64>(Codebook::Iq3Xxs, from_fn(|point| block[2 + point].into()), signs, lane);
}

#[inline(always)]
pub(super) fn iq3_s(block: &[u8; 110], lane: &mut Lane<'_>) {
    let indices = joined::<64>(&block[2..], &block[66..], Codebook::Iq3S);
    lane.push(half(block, 0));
    push_nibbles::<8>(from_fn(|group| field(&block[106..], 4, group)), lane);
    push_points(Codebook::Iq3S, indices, from_fn(|octet| block[74 + octet]), lane);
}

/// The nibble of the sub-scale `2 * scale + 1`, or of minus that. A group whose values are shifted down is negated in
/// both its sub-scale and its trits, and is then shifted up.
#[inline(always)]
fn signed_nibble(scale: u16, is_negated: bool) -> u8 {
    if is_negated { 7 - (scale & 7) as u8 } else { 8 + (scale & 7) as u8 }
}

/// Writes the trits of IQ1's points, from the index of each and whether to negate it.
#[inline(always)]
fn push_trits(points: [(u16, bool); 32], lane: &mut Lane<'_>) {
    let ranks = points.map(|(index, is_negated)| {
        let ranks = grids::IQ1[usize::from(index) % grids::IQ1.len()];
        u32::from(if is_negated { 0xaaaa - ranks } else { ranks })
    });
    // Each byte is a number of five digits, and then the least fraction of 256 that starts with those.
    let mut words = [0u32; 13];
    for (quad, (word, power)) in TRIT_PLACES.into_iter().enumerate() {
        words[word] += spread::<2>(ranks[quad / 2] >> (quad % 2 * 8)) * u32::from(81 / power);
    }
    let fraction = |digits: u8| (u16::from(digits) * 256).div_ceil(243) as u8;
    words.into_iter().for_each(|word| lane.push(word.to_le_bytes().map(fraction)));
}

#[inline(always)]
pub(super) fn iq1_s(block: &[u8; 50], lane: &mut Lane<'_>) {
    // For each group: the top three bits of four indices, three of its sub-scale, and the sign of its shift.
    let groups: [u16; 8] = from_fn(|group| half(block, 34 + 2 * group));
    let index = |point: usize| u16::from(block[2 + point]) | (groups[point / 4] >> (point % 4 * 3) & 7) << 8;
    lane.push(half(block, 0));
    push_nibbles(groups.map(|group| signed_nibble(group >> 12, group >> 15 == 1)), lane);
    push_trits(from_fn(|point| (index(point), groups[point / 4] >> 15 == 1)), lane);
}

#[inline(always)]
pub(super) fn iq1_m(block: &[u8; 56], lane: &mut Lane<'_>) {
    // Each has four sub-scales of three bits, and a nibble of the scale.
    let scales: [u16; 4] = from_fn(|part| half(block, 48 + 2 * part));
    // For each point: the top three bits of its index, and the sign of its shift.
    let high: [u8; 32] = from_fn(|point| field(&block[32..], 4, point));
    let is_down = |point: usize| high[point] >= 8;
    let index = |point: usize| u16::from_le_bytes([block[point], high[point] & 7]);
    let nibble = |group: usize| signed_nibble(scales[group / 4] >> (group % 4 * 3), is_down(2 * group));
    let flip = |group: usize| u16::from(is_down(2 * group) != is_down(2 * group + 1));
    lane.push(scales.iter().rfold(0, |scale, part| scale << 4 | part >> 12));
    push_nibbles::<16>(from_fn(nibble), lane);
    lane.push((0..16).rfold(0u16, |flips, group| flips << 1 | flip(group)).to_le_bytes());
    push_trits(from_fn(|point| (index(point), is_down(point & !1))), lane);
}

/// The inverse of [`push_nibbles`] and [`signed_nibble`]: each group's scale, and whether it is negated.
fn take_signed_scales<const GROUPS: usize>(lane: &mut LaneReader<'_>) -> [(u16, bool); GROUPS] {
    let mut bytes = [0; GROUPS];
    bytes[..GROUPS / 2].as_chunks_mut::<2>().0.iter_mut().for_each(|pair| *pair = lane.take());
    from_fn(|group| match u16::from(bytes[group % (GROUPS / 2)] >> (group / (GROUPS / 2) * 4) & 15) {
        nibble @ ..8 => (7 - nibble, true),
        nibble => (nibble - 8, false),
    })
}

/// The inverse of [`push_trits`]: the index of each point.
fn take_indices(lane: &mut LaneReader<'_>, is_negated: impl Fn(usize) -> bool) -> [u16; 32] {
    let words: [[u8; 4]; 13] = from_fn(|_| lane.take());
    let ranks_of = |quad: usize| {
        let (word, power) = TRIT_PLACES[quad];
        words[word].iter().rfold(0, |ranks, &fraction| ranks << 2 | (((u16::from(fraction) * power) & 255) * 3) >> 8)
    };
    from_fn(|point| {
        let ranks = ranks_of(2 * point) | ranks_of(2 * point + 1) << 8;
        // Only a damaged record holds a point that the grid lacks.
        grids::IQ1.binary_search(&if is_negated(point) { 0xaaaa - ranks } else { ranks }).unwrap_or(0) as u16
    })
}

/// The inverse of [`iq1_s`].
pub(super) fn iq1_s_source(lane: &mut LaneReader<'_>, block: &mut [u8]) {
    block[..2].copy_from_slice(&lane.take::<2>());
    let scales = take_signed_scales::<8>(lane);
    let indices = take_indices(lane, |point| scales[point / 4].1);
    block[2..34].copy_from_slice(&indices.map(|index| index as u8));
    for (group, (scale, is_negated)) in scales.into_iter().enumerate() {
        let high = indices[4 * group..][..4].iter().rfold(0, |high, index| high << 3 | index >> 8);
        block[34 + 2 * group..][..2].copy_from_slice(&(high | scale << 12 | u16::from(is_negated) << 15).to_le_bytes());
    }
}

/// The inverse of [`iq1_m`].
pub(super) fn iq1_m_source(lane: &mut LaneReader<'_>, block: &mut [u8]) {
    let (scale, scales) = (u16::from_le_bytes(lane.take()), take_signed_scales::<16>(lane));
    let flips = u16::from_le_bytes(lane.take());
    let indices = take_indices(lane, |point| scales[point / 2].1);
    block[..32].copy_from_slice(&indices.map(|index| index as u8));
    for (group, (_, is_down)) in scales.into_iter().enumerate() {
        let high = |point: usize, is_down: bool| (indices[point] >> 8) as u8 | u8::from(is_down) << 3;
        block[32 + group] = high(2 * group, is_down) | high(2 * group + 1, is_down != (flips >> group & 1 == 1)) << 4;
    }
    for (part, scales) in scales.chunks_exact(4).enumerate() {
        let fields = scales.iter().rfold(0, |fields, (scale, _)| fields << 3 | scale);
        block[48 + 2 * part..][..2].copy_from_slice(&(fields | scale >> (4 * part) << 12).to_le_bytes());
    }
}
