//! Writes the panels of narrow formats, as [`Encoding`](crate::types::Encoding) lays them out.

use core::mem::MaybeUninit;

use super::packer::WriteRange;
use super::{PackedWeights, Packer};
use crate::types::{Block, Result};

/// The mask of the low bits of each byte in a word.
#[inline(always)]
pub(super) const fn low_bits(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}

/// One feature's place in a panel. Fields are written in order.
pub(super) struct Lane<'a> {
    rest: &'a mut [MaybeUninit<u8>],
    feature: usize,
}

impl Lane<'_> {
    /// Writes the next field, which is an integer or an array of them.
    #[inline(always)]
    pub fn push<T: Copy>(&mut self, value: T) {
        let (field, rest) = core::mem::take(&mut self.rest).split_at_mut(Block::PANEL * size_of::<T>());
        // SAFETY: the field has room for a value of each feature.
        unsafe { field.as_mut_ptr().cast::<T>().add(self.feature % Block::PANEL).write_unaligned(value) };
        self.rest = rest;
    }

    /// Writes sub-scales, two to a field.
    #[inline(always)]
    pub fn push_pairs(&mut self, values: &[u8]) {
        values.as_chunks::<2>().0.iter().for_each(|&pair| self.push(pair));
    }

    /// Writes quants that are whole bytes, a multiple of 32 of them.
    #[inline(always)]
    pub fn push_bytes(&mut self, quants: &[u8]) {
        quants.as_chunks::<4>().0.iter().for_each(|&quad| self.push(quad));
    }

    /// Writes quants of this many bits, given a byte each in depth order: a multiple of 32, or of 16 if the bits are even.
    #[inline(always)]
    pub fn push_quads(&mut self, bits: usize, quads: &[u32]) {
        // A word of `bits` bits from each of the quads in turn, starting at their bit `from`.
        let merge = |quads: &[u32], from: usize, bits: usize| {
            let field = |quad: &u32| quad >> from & low_bits(bits);
            quads.iter().enumerate().fold(0, |word, (index, quad)| word | field(quad) << (index * bits))
        };
        match bits {
            6 => {
                for quads in quads.chunks_exact(4) {
                    for word in 0..3 {
                        self.push(merge(&quads[word..=word], 0, 6) | merge(&quads[3..], 2 * word, 2) << 6);
                    }
                }
            }
            3 | 5 => {
                for quads in quads.chunks_exact(8) {
                    quads.chunks_exact(8 / (bits - 1)).for_each(|quads| self.push(merge(quads, 0, bits - 1)));
                    self.push(merge(quads, bits - 1, 1));
                }
            }
            _ => quads.chunks_exact(8 / bits).for_each(|quads| self.push(merge(quads, 0, bits))),
        }
    }
}

/// Reads what a [`Lane`] wrote, in the same order.
pub(super) struct LaneReader<'a> {
    pub rest: &'a [u8],
    pub feature: usize,
}

impl LaneReader<'_> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let field;
        (field, self.rest) = self.rest.split_at(Block::PANEL * N);
        field.as_chunks().0[self.feature % Block::PANEL]
    }
}

impl Packer<'_> {
    /// Has the panels of new weights written, a range at a time. `write` must set all their bytes, padding included.
    pub(super) fn write_panels(
        &self,
        mut packed: PackedWeights,
        write: &WriteRange<'_, MaybeUninit<u8>>,
    ) -> Result<PackedWeights> {
        let (dims, row_bytes) = ([packed.features, packed.depth], packed.block.row_bytes(packed.depth));
        self.for_each_range(dims, packed.layout.panel_width(), (packed.storage.as_uninit(), row_bytes), write)?;
        Ok(packed)
    }

    /// Fills each panel a piece of `step` depths at a time, so that what is written stays in cache until it is whole.
    /// `write` is given a feature and the piece's first depth, and must write all of that feature's fields for it.
    #[inline(always)]
    pub(super) fn fill(
        &self,
        packed: PackedWeights,
        step: usize,
        write: impl Fn(usize, usize, &mut Lane<'_>) -> Result<()> + Sync + Copy,
    ) -> Result<PackedWeights> {
        let (depth, block) = (packed.depth, packed.block);
        let packed = self.write_panels(packed, &|features, mut rest| {
            // What a local copy captures can stay in registers, since no store to a panel can alias it.
            let (write, depth, block, step) = (write, depth, block, step);
            for first in features.clone().step_by(Block::PANEL) {
                let lanes = Block::PANEL.min(features.end - first);
                for start in (0..depth).step_by(step) {
                    let piece;
                    (piece, rest) = rest.split_at_mut(Block::PANEL * block.row_bytes(step.min(depth - start)));
                    if lanes < Block::PANEL {
                        piece.fill(MaybeUninit::new(0));
                    }
                    for feature in 0..lanes {
                        let mut lane = Lane { rest: piece, feature };
                        write(first + feature, start, &mut lane)?;
                        assert!(lane.rest.is_empty(), "a packer left part of a block unwritten");
                    }
                }
            }
            Ok(())
        })?;
        packed.completed()
    }
}
