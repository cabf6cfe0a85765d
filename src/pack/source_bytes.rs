//! The bytes of a GGUF file, back out of packed weights.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use half::{bf16, f16};
use once_cell::race::OnceBox;

use super::panels::LaneReader;
use super::{PackedWeights, iq};
use crate::buffer::zeros;
use crate::types::{Block, Error, FP8_OVER_F16, Format, Result};
use crate::view::MatMut;

impl PackedWeights {
    /// Writes the rows of these features as a GGUF file holds them: the inverse of [`from_bytes`](Self::from_bytes) for
    /// all but `f64` and `i8`. A host can then keep only the packed copy.
    ///
    /// They are the source's own bytes, except that a narrow NaN may become another, and that an `nvfp4` scale loses what
    /// is ignored in it. The first call for a block format takes some milliseconds besides.
    pub fn read_bytes(&self, features: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let format = self.layout.format;
        if features.end > self.features {
            return Err(Error::IndexOutOfRange { index: features.end - 1, len: self.features });
        }
        Error::check_size("bytes of the rows", features.len() * format.row_bytes(self.depth)?, bytes.len())?;
        match format {
            Format::F64 | Format::I8 => Err(Error::InvalidArgument("weights of f64 and i8 are read with `read_rows`")),
            _ if bytes.is_empty() => Ok(()),
            Format::F32 => self.read_floats(features, bytes, |value| Some(value.to_le_bytes())),
            Format::F16 => self.read_floats(features, bytes, |value| Some(f16::from_f32(value).to_le_bytes())),
            Format::Bf16 => self.read_floats(features, bytes, |value| Some(bf16::from_f32(value).to_le_bytes())),
            Format::Fp8 => self.read_floats(features, bytes, fp8_code),
            Format::Iq1S => self.read_blocks(features, bytes, &iq::iq1_s_source),
            Format::Iq1M => self.read_blocks(features, bytes, &iq::iq1_m_source),
            _ => {
                static MOVES: [OnceBox<Vec<Move>>; Format::ALL.len()] = [const { OnceBox::new() }; _];
                let moves = MOVES[format as usize].get_or_try_init(|| Move::all_of(format).map(Box::new))?;
                self.read_blocks(features, bytes, &|lane, block| {
                    block.fill(0);
                    moves.iter().for_each(|own| own.undo(lane, block));
                })
            }
        }
    }

    fn read_floats<const N: usize>(
        &self,
        features: Range<usize>,
        bytes: &mut [u8],
        encode: impl Fn(f32) -> Option<[u8; N]>,
    ) -> Result<()> {
        let mut values = zeros(Block::PANEL.min(features.len()) * self.depth)?;
        let runs = bytes.as_chunks_mut().0.chunks_mut(values.len());
        for (first, encoded) in features.step_by(Block::PANEL).zip(runs) {
            let (rows, features) =
                (encoded.len() / self.depth, core::array::from_fn::<_, { Block::PANEL }, _>(|row| first + row));
            self.read_rows(&features[..rows], MatMut::row_major(&mut values, rows, self.depth)?)?;
            for (bytes, &value) in encoded.iter_mut().zip(&values) {
                *bytes =
                    encode(value).ok_or(Error::InvalidArgument("FP8 weights with scales are read with `read_rows`"))?;
            }
        }
        Ok(())
    }

    fn read_blocks(
        &self,
        features: Range<usize>,
        bytes: &mut [u8],
        read: &dyn Fn(&mut LaneReader<'_>, &mut [u8]),
    ) -> Result<()> {
        let (block_depth, block_bytes) = self.layout.format.source_block().expect("it has rows of bytes");
        let [panel_bytes, piece_bytes] =
            [self.depth, block_depth].map(|depth| Block::PANEL * self.block.row_bytes(depth));
        for (feature, row) in features.zip(bytes.chunks_exact_mut(self.layout.format.row_bytes(self.depth)?)) {
            let panel = &self.packed_bytes().bytes[feature / Block::PANEL * panel_bytes..];
            for (rest, block) in panel.chunks_exact(piece_bytes).zip(row.chunks_exact_mut(block_bytes)) {
                read(&mut LaneReader { rest, feature }, block);
            }
        }
        Ok(())
    }
}

/// The E4M3 code that has just this value.
fn fp8_code(value: f32) -> Option<[u8; 1]> {
    let bits = f16::from_f32(value / FP8_OVER_F16).to_bits();
    let (sign, magnitude) = ((bits >> 8) as u8 & 0x80, (bits >> 7) as u8 & 0x7f);
    let is_exact = f16::from_bits(bits & 0xbf80).to_f32() * FP8_OVER_F16 == value && magnitude != 0x7f;
    if value.is_nan() { Some([0x7f]) } else { is_exact.then_some([sign | magnitude]) }
}

/// Some bits of a source block's byte, which packing moves together and perhaps inverts.
#[derive(Clone, Copy, PartialEq)]
struct Move {
    source: usize,
    /// Their byte in the piece of a panel that holds the block, for its first feature.
    packed: usize,
    /// The bytes from there to the next feature's.
    lane_stride: usize,
    /// How far left they rotate on the way back.
    rotation: u32,
    /// That packed byte, if the block is all zeros.
    inverted: u8,
    mask: u8,
}

impl Move {
    /// Learns what packing does to a format, by packing a block of zeros and a block for each bit. That spares each
    /// format a second description, backwards. It holds for all but IQ1, whose packers do more than move bits.
    fn all_of(format: Format) -> Result<Vec<Self>> {
        let (block_depth, block_bytes) = format.source_block().expect("it has rows of bytes");
        let blocks = 1 + 8 * block_bytes;
        let mut probes = zeros::<u8>(Block::PANEL * blocks * block_bytes)?;
        for row in probes.chunks_exact_mut(blocks * block_bytes) {
            (0..blocks - 1).for_each(|bit| row[(1 + bit) * block_bytes + bit / 8] = 1 << (bit % 8));
        }
        let packed = PackedWeights::from_bytes(format, &probes, Block::PANEL, blocks * block_depth)?;
        let pieces = packed.packed_bytes().bytes;
        let (blank, pieces) = pieces.split_at(pieces.len() / blocks);
        let pieces = pieces.chunks_exact(blank.len());

        // A packed bit that several source bits change, such as a sign that is their parity, is no copy of any.
        let (mut changed, mut shared) = (zeros::<u8>(blank.len())?, zeros::<u8>(blank.len())?);
        for piece in pieces.clone() {
            for (((byte, blank), changed), shared) in piece.iter().zip(blank).zip(&mut changed).zip(&mut shared) {
                *shared |= *changed & (byte ^ blank);
                *changed |= byte ^ blank;
            }
        }

        let mut moves = Vec::<Self>::new();
        for (bit, piece) in pieces.enumerate() {
            let copied = |at: usize| (piece[at] ^ blank[at]) & !shared[at];
            let mut lanes = (0..blank.len()).filter(|&at| copied(at) != 0);
            let (Some(packed), Some(next)) = (lanes.next(), lanes.next()) else { continue };
            let own = Self {
                source: bit / 8,
                packed,
                lane_stride: next - packed,
                rotation: (bit as u32 + 8 - copied(packed).trailing_zeros()) % 8,
                inverted: blank[packed],
                mask: 1 << (bit % 8),
            };
            match moves.last_mut() {
                Some(last) if *last == (Self { mask: last.mask, ..own }) => last.mask |= own.mask,
                _ => moves.push(own),
            }
        }
        Ok(moves)
    }

    fn undo(&self, lane: &LaneReader<'_>, block: &mut [u8]) {
        let packed = lane.rest[self.packed + lane.feature % Block::PANEL * self.lane_stride];
        block[self.source] |= (packed ^ self.inverted).rotate_left(self.rotation) & self.mask;
    }
}
