//! The packed form of block formats, which is all that their kernels know of them.
//!
//! A weight is `scale * sub_scale * (quant - zero)`, plus an offset if its format has one. One feature's block is a
//! header and then its quants, in 32-bit words. A panel interleaves the blocks of 16 features field by field, so that a
//! vector load gives each lane its own feature's field, and four quants in a lane are four depths in a row: a quad.
//!
//! The header holds, where present: the scale, the min or zero point, the sub-scales, the sub-mins, and the weights'
//! term of Winograd's inner product.

/// An E4M3 code's value, over that of the `f16` with the same sign, exponent and mantissa.
pub(crate) const FP8_OVER_F16: f32 = 256.0;

/// How the quants of 32 depths lie in words. All decode to unsigned bytes.
#[derive(Clone, Copy)]
pub(crate) enum Quants {
    /// 2, 4 or 8 bits: a word holds 4, 2 or 1 quads, the first in the lowest bits of its bytes.
    /// 3 or 5 bits: the words of one bit less, then a word whose bit `j` in each byte is quad `j`'s top bit.
    /// 6 bits: three words hold three quads, and in their top bits a fourth.
    Bits(u8),
    /// 8 bits in two's complement, as integer kernels read them. They decode to 128 more.
    Signed,
    /// 4 bits that index a table.
    Table(&'static [u8; 16]),
    /// TQ1_0's own bytes, each a fraction of up to five base-3 digits.
    Trits,
    /// E4M3 floats, which only exact kernels read, in 16-bit fields of two depths. Each has its sign inverted, and its
    /// other bits taken from 126, so that NaN wraps to 127.
    Fp8,
    /// A byte each, none above this.
    Bytes(u8),
    /// A byte each, none above 15 but for the shifts of Winograd's inner product. Only a kernel's stack holds these.
    Winograd,
}

impl Quants {
    /// The largest that they decode to, which decides how many products a 16-bit sum can take.
    pub const fn max(self) -> u8 {
        match self {
            Self::Bits(bits) => u8::MAX >> (8 - bits),
            Self::Signed | Self::Fp8 => u8::MAX,
            Self::Table(table) if table[15] > 127 => u8::MAX,
            Self::Table(_) => 31,
            Self::Trits => 2,
            Self::Bytes(max) => max,
            Self::Winograd => 15,
        }
    }

    /// The bytes that this many take. Trits are not in depth order, so a part of a block takes none.
    pub const fn bytes(self, depth: usize) -> usize {
        match self {
            Self::Bits(bits) => depth * bits as usize / 8,
            Self::Table(_) => depth / 2,
            Self::Trits => depth / 256 * 52,
            Self::Signed | Self::Fp8 | Self::Bytes(_) | Self::Winograd => depth,
        }
    }
}

/// The type of a header's scale, and of its min.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    F16,
    F32,
    /// Half of a power of two, as its biased exponent.
    E8M0,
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
}

#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    pub quants: Quants,
    pub zero: u8,
    /// The depths that share a scale: 16 or 32.
    pub group: usize,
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

    /// The bytes of one array of sub-scales.
    pub const fn sub_bytes(self) -> usize {
        Self::TWO_LEVEL_DEPTH / self.group
    }

    pub const fn block(self) -> Block {
        let scale = match self.scale {
            Field::E8M0 => 1,
            Field::F16 => 2,
            Field::F32 | Field::Own => 4,
        };
        let depth = if self.is_two_level() { Self::TWO_LEVEL_DEPTH } else { self.group };
        self.block_with(depth, scale, if self.has_offset() { scale } else { 0 })
    }

    pub const fn block_with(self, depth: usize, scale_bytes: u8, offset_bytes: u8) -> Block {
        let arrays = match self.sub {
            SubScales::None | SubScales::Ones => 0,
            SubScales::Scales | SubScales::Nibbles => 1,
            SubScales::ScalesAndMins => 2,
        };
        let term = if matches!(self.quants, Quants::Winograd) { size_of::<i32>() } else { 0 };
        let header = scale_bytes + offset_bytes + (arrays * self.sub_bytes() + term) as u8;
        let bytes = header as u16 + self.quants.bytes(depth) as u16;
        Block { depth: depth as u16, bytes, header, scale_bytes, offset_bytes }
    }

    /// The encoding of its [byte panels](crate::inventory::Order::BytePanels). The arithmetic stays the same.
    pub const fn unpacked(self) -> Self {
        // Below 15 nothing more is gained, and formats that agree share their kernels.
        let max = if self.quants.max() < 15 { 15 } else { self.quants.max() };
        let offset = if self.has_offset() { Offset::Min } else { Offset::None };
        Self { quants: Quants::Bytes(max), scale: Field::F32, offset, ..self }
    }

    /// The encoding of its [signed panels](crate::inventory::Order::SignedPanels).
    pub const fn signed(self) -> Self {
        Self { quants: Quants::Signed, zero: 128, ..self.unpacked() }
    }

    /// Equal for encodings that are equal once unpacked.
    pub const fn unpacked_key(self) -> u64 {
        let max = self.unpacked().quants.max();
        u64::from_le_bytes([max, self.zero, self.group as u8, self.has_offset() as u8, self.sub as u8, 0, 0, 0])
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
