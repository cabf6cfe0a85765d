//! The packed form of block formats, which is all that their kernels know of them.
//!
//! A weight is `scale * sub_scale * (quant - zero)`, plus an offset if its format has one. One feature's block is a
//! header and then its quants, in 32-bit words. A panel interleaves the blocks of 16 features field by field, so that a
//! vector load gives each lane its own feature's field, and four quants in a lane are four depths in a row: a quad.
//!
//! The header holds, where present: the scale, the min or zero point, the sub-scales, the sub-mins, the bits that
//! its quants have no room for, and the weights' term of Winograd's inner product.

use super::Codebook;

/// An E4M3 code's value, over that of the `f16` with the same sign, exponent and mantissa.
pub(crate) const FP8_OVER_F16: f32 = 256.0;

/// The word of each quad of [`Quants::Trits`], and the power of three that brings its digits to the front. There are
/// runs of 8, 4 and 1 words, and all of a run's first digits come before its second ones.
pub(crate) const TRIT_PLACES: [(usize, u16); 64] = {
    let (mut places, mut quad) = ([(0, 0); 64], 0);
    while quad < 64 {
        let (first_quad, first_word, run) = match quad {
            ..40 => (0, 0, 8),
            40..60 => (40, 8, 4),
            _ => (60, 12, 1),
        };
        places[quad] = (first_word + (quad - first_quad) % run, 3u16.pow(((quad - first_quad) / run) as u32));
        quad += 1;
    }
    places
};

/// How the quants of 32 depths lie in words. All decode to unsigned bytes.
#[derive(Clone, Copy)]
pub(crate) enum Quants {
    /// 2, 4 or 8 bits: a word holds 4, 2 or 1 quads, the first in the lowest bits of its bytes.
    /// 3 or 5 bits: the words of one bit less, then a word whose bit `j` in each byte is quad `j`'s top bit.
    /// 6 bits: three words hold three quads, and in their top bits a fourth.
    Bits(u8),
    /// 8 bits in two's complement, as integer kernels read them. They decode to 128 more.
    Signed,
    /// 1, 2 or 4 bits that index a table. They lie as `Bits` do.
    Table(u8, &'static [u8; 16]),
    /// Points of a grid, and signs.
    Codebook(Codebook),
    /// TQ1_0's own bytes, each a fraction of up to five base-3 digits.
    Trits,
    /// Trits that index a table. With `flips`, the header has a bit for each 16 depths, which adds 4 to the indices of
    /// the last eight.
    TableTrits { table: &'static [u8; 16], flips: bool },
    /// E4M3 floats, which only exact kernels read, in 16-bit fields of two depths. Each has its sign inverted, and its
    /// other bits taken from 126, so that NaN wraps to 127.
    Fp8,
    /// A byte each, none above this.
    Bytes(u8),
    /// A byte each, none above 15 but for the shifts of Winograd's inner product. Only a kernel's stack holds these.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 needs it"))]
    Winograd,
}

impl Quants {
    /// A bound on what they decode to, which decides how many products a 16-bit sum can take.
    pub const fn max(self) -> u8 {
        match self {
            Self::Bits(bits) => u8::MAX >> (8 - bits),
            Self::Signed | Self::Fp8 => u8::MAX,
            Self::Table(_, table) | Self::TableTrits { table, .. } => all_bits_of(table),
            Self::Codebook(codebook) => all_bits_of(&codebook.table()),
            Self::Trits => 2,
            Self::Bytes(max) => max,
            Self::Winograd => 15,
        }
    }

    /// Whether decoding them takes longer than multiplying them by several tokens.
    pub const fn are_slow_to_decode(self) -> bool {
        matches!(self, Self::Codebook(_) | Self::TableTrits { .. })
    }

    /// The bytes that this many take. Trits are not in depth order, so a part of a block takes none.
    pub const fn bytes(self, depth: usize) -> usize {
        match self {
            Self::Bits(bits) | Self::Table(bits, _) => depth * bits as usize / 8,
            Self::Codebook(codebook) => depth / codebook.run() + depth / 8,
            Self::Trits | Self::TableTrits { .. } => depth / 256 * 52,
            Self::Signed | Self::Fp8 | Self::Bytes(_) | Self::Winograd => depth,
        }
    }

    /// The bytes that they have at the end of a header.
    pub const fn header_bytes(self) -> usize {
        match self {
            Self::Codebook(codebook) => Encoding::TWO_LEVEL_DEPTH / codebook.run() * codebook.high_bits() / 8,
            Self::TableTrits { flips: true, .. } => size_of::<u16>(),
            Self::Winograd => size_of::<i32>(),
            _ => 0,
        }
    }
}

/// The largest value that has no more bits than a table's.
const fn all_bits_of(table: &[u8; 16]) -> u8 {
    let (mut bits, mut index) = (0, 0);
    while index < table.len() {
        (bits, index) = (bits | table[index], index + 1);
    }
    u8::MAX >> bits.leading_zeros()
}

/// The type of a header's scale, and of its min.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    F16,
    /// An `f16` over this power of two. Dividing it beforehand could lose its last bits.
    F16Over(u8),
    F32,
    /// Half of a power of two, as its biased exponent.
    E8M0,
    /// Half of an E4M3 float that has no sign and no NaN.
    Ue4m3,
    /// Whatever the weights' own [`Block`] says.
    Own,
}

#[derive(Clone, Copy)]
pub(crate) enum Offset {
    None,
    /// The header's min, times any sub-min, is added.
    Min,
    /// The header's zero point takes the place of `zero`. It is half the range if the block has none.
    ZeroPoint,
}

/// The integer factors of each group in a block of 256. Those of two groups are stored as one 16-bit field.
#[derive(Clone, Copy)]
pub(crate) enum SubScales {
    /// The format has one level: each group has a header of its own, or shares its block's as it is.
    None,
    /// All are 1, and not stored.
    Ones,
    Scales,
    ScalesAndMins,
    /// A sub-scale in the low half of each byte, and a sub-min in the high.
    Nibbles,
    /// Odd numbers from 1 to 31, a nibble each. The second half of the groups has the high nibbles of the first's bytes.
    Odd,
    /// The same less 16.
    SignedOdd,
}

impl SubScales {
    /// The sub-scale that a nibble of 0 stands for, if they are odd.
    pub const fn least_odd(self) -> Option<i8> {
        match self {
            Self::Odd => Some(1),
            Self::SignedOdd => Some(-15),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    pub quants: Quants,
    pub zero: u8,
    /// The depths that share a scale: 16 or 32.
    pub group: usize,
    /// The depths that share a header, unless the weights choose.
    pub depth: usize,
    pub scale: Field,
    pub offset: Offset,
    pub sub: SubScales,
}

impl Encoding {
    pub const TWO_LEVEL_DEPTH: usize = 256;

    pub const fn is_two_level(self) -> bool {
        !matches!(self.sub, SubScales::None)
    }

    pub const fn has_offset(self) -> bool {
        !matches!(self.offset, Offset::None)
    }

    /// Whether the weights choose their block, and may end within one.
    pub const fn has_own_block(self) -> bool {
        matches!(self.scale, Field::Own)
    }

    /// The bytes of one array of sub-scales, if they have one each.
    pub const fn sub_bytes(self) -> usize {
        Self::TWO_LEVEL_DEPTH / self.group
    }

    /// The bytes of a header's sub-scales and sub-mins.
    pub const fn stored_sub_bytes(self) -> usize {
        match self.sub {
            SubScales::None | SubScales::Ones => 0,
            SubScales::Odd | SubScales::SignedOdd => self.sub_bytes() / 2,
            SubScales::Scales | SubScales::Nibbles => self.sub_bytes(),
            SubScales::ScalesAndMins => 2 * self.sub_bytes(),
        }
    }

    pub const fn block(self) -> Block {
        let scale = match self.scale {
            Field::E8M0 | Field::Ue4m3 => 1,
            Field::F16 | Field::F16Over(_) => 2,
            Field::F32 | Field::Own => 4,
        };
        self.block_with(self.depth, scale, if self.has_offset() { scale } else { 0 })
    }

    pub const fn block_with(self, depth: usize, scale_bytes: u8, offset_bytes: u8) -> Block {
        let header = scale_bytes + offset_bytes + (self.stored_sub_bytes() + self.quants.header_bytes()) as u8;
        let bytes = header as u16 + self.quants.bytes(depth) as u16;
        Block { depth: depth as u16, bytes, header, scale_bytes, offset_bytes }
    }

    /// The encoding of its [byte panels](crate::inventory::Order::BytePanels). The arithmetic stays the same.
    pub const fn unpacked(self) -> Self {
        // Below 15 nothing more is gained, and formats that agree share their kernels.
        let max = if self.quants.max() < 15 { 15 } else { self.quants.max() };
        let offset = if self.has_offset() { Offset::Min } else { Offset::None };
        let sub = if self.sub.least_odd().is_some() { SubScales::Scales } else { self.sub };
        let depth = if self.is_two_level() { self.depth } else { self.group };
        Self { quants: Quants::Bytes(max), scale: Field::F32, offset, sub, depth, ..self }
    }

    /// The encoding of its [signed panels](crate::inventory::Order::SignedPanels).
    pub const fn signed(self) -> Self {
        Self { quants: Quants::Signed, zero: 128, ..self.unpacked() }
    }

    /// Equal for encodings that are equal once unpacked.
    pub const fn unpacked_key(self) -> u64 {
        let Self { quants, zero, group, sub, .. } = self.unpacked();
        u64::from_le_bytes([quants.max(), zero, group as u8, self.has_offset() as u8, sub as u8, 0, 0, 0])
    }
}

/// The weights of one feature that are stored together: a header, then `depth` weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct Block {
    /// The weights in it.
    pub depth: u16,
    /// Its size, with the header.
    pub bytes: u16,
    /// The size of the header.
    pub header: u8,
    /// The size of the header's scale.
    pub scale_bytes: u8,
    /// The size of the header's min or zero point.
    pub offset_bytes: u8,
}

impl Block {
    /// The features in a panel of a narrow format.
    pub const PANEL: usize = 16;
    /// A row ends at a multiple of this depth, even within a longer block.
    pub(crate) const STEP: usize = 32;

    pub(crate) const fn plain(depth: u16, bytes: usize) -> Self {
        Self { depth, bytes: bytes as u16, header: 0, scale_bytes: 0, offset_bytes: 0 }
    }

    /// The bytes that `depth` weights of one feature take. It saturates.
    pub(crate) const fn row_bytes(self, depth: usize) -> usize {
        let (length, bytes, header) = (self.depth as usize, self.bytes as usize, self.header as usize);
        let last = match depth % length {
            0 => 0,
            _ if length <= Self::STEP => bytes,
            rest => header + (bytes - header) * rest.next_multiple_of(Self::STEP) / length,
        };
        (depth / length).saturating_mul(bytes).saturating_add(last)
    }
}
