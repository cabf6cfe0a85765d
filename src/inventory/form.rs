//! How kernels want their activations.

use super::Operation;
use crate::types::{DataType, Encoding, Format, Quants, SubScales, named_enum};

named_enum! {
    /// The form of one token's activations. The driver stages the caller's in it, unless they have it already.
    /// A row that ends within a pair, a quad or a group is padded: with any bytes if it is of bytes, and else with zeros.
    Form as "activation form" {
        F32 = "f32",
        F64 = "f64",
        /// — rounded to nearest even, with no padding. Only kernels that sum in `f16` read it.
        F16 = "f16",
        /// — `bf16`, rounded to nearest even.
        Bf16Pairs = "bf16-pairs",
        /// — `u8`; an `i8` is given as 128 more.
        U8Quads = "u8-quads",
        /// — `i8`, padded to a multiple of 32 depths; a `u8` is given as 128 less.
        I8Quads = "i8-quads",
        /// — as `u8-quads` in 16 bits each, padded as `i8-quads` are, every four depths in the order 0, 2, 1, 3.
        U16Quads = "u16-quads",
        /// — a [`Group32`] for every 32 depths.
        Groups32 = "groups32",
        /// — a [`Group256`] for every 256 depths.
        Groups256 = "groups256",
    }
}

/// 32 activations, each `scale * 2⁻ʰ * quant`.
///
/// Each eight groups share the scale of a [`Group256`]. A group's `h` is the most times that its largest magnitude can
/// be doubled without passing that of all eight, where a magnitude under 2⁻¹⁰⁰ counts as 2⁻¹⁰⁰. It is at most 96.
/// Kernels take that power of two in for free, where a scale of its own would cost each group a multiplication.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Group32 {
    /// From -120 to 120.
    pub quants: [i8; 32],
    /// The same in all eight groups.
    pub scale: f32,
    /// `1.5 * 2²³ * 2⁻ʰ`. Adding an integer to its bits adds that many times 2⁻ʰ to its value.
    pub bias: f32,
    /// -8 times the sum of the quants: of all, and of the first 16. A weight's zero point needs these.
    pub offsets: [i32; 2],
    /// The bits of `bias`, plus `offsets[0]`, plus the group's [Winograd offset](Group256::winograd_offsets).
    pub winograd_start: i32,
    /// 2⁻ʰ times the sum of the quants: of all, of the first 16 and of the last 16. A weight's min needs these.
    pub scaled_sums: [f32; 3],
}

impl Group32 {
    /// The largest magnitude of a quant, here and in a [`Group256`]. It leaves room to add a 4-bit weight within a byte,
    /// as Winograd's inner product does.
    pub const MAX_QUANT: i8 = 120;
}

/// 256 activations, each `scale * quant`.
///
/// The scale is the largest magnitude over 120, and a quant is the activation times 120 over that magnitude, rounded
/// to nearest even. The quants are zeros if the magnitude is under 2⁻¹⁰⁰, with a scale of 0, or not finite, with a
/// scale of NaN.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Group256 {
    /// From -120 to 120.
    pub quants: [i8; 256],
    /// What they count in.
    pub scale: f32,
    /// -32 times the sum of each 16 quants.
    pub offsets: [i32; 16],
    /// The sum of each 16 quants.
    pub sums_of_16: [i16; 16],
    /// The sum of each 32 quants.
    pub sums_of_32: [i16; 8],
    /// For each 32 quants: the sum of `8 * b - 120 * a - a * b`, with `a` each of the first eight and `b` the quant eight
    /// places on. That is minus the activations' term of Winograd's inner product.
    pub winograd_offsets: [i32; 8],
}

impl Form {
    /// The bytes that `depth` activations take. It saturates.
    #[inline]
    pub const fn bytes(self, depth: usize) -> usize {
        match self {
            Self::F32 | Self::F64 | Self::F16 => depth.saturating_mul(self.quant_size()),
            Self::Bf16Pairs => depth.div_ceil(2).saturating_mul(4),
            Self::U8Quads => depth.div_ceil(4).saturating_mul(4),
            Self::I8Quads | Self::U16Quads => depth.div_ceil(32).saturating_mul(32 * self.quant_size()),
            Self::Groups32 => depth.div_ceil(32).saturating_mul(size_of::<Group32>()),
            Self::Groups256 => depth.div_ceil(256).saturating_mul(size_of::<Group256>()),
        }
    }

    /// The stride at which short rows follow one another with no gaps, so that they can be staged as one. The next row
    /// serves as an integer's padding, since that of the weights is zeros.
    pub(crate) fn tight_stride(self, depth: usize) -> Option<usize> {
        /// Longer rows repay a start of their own, on a cache line.
        const LONGEST: usize = 256;
        let bytes = depth.saturating_mul(self.quant_size());
        (bytes <= LONGEST && (self.bytes(depth) == bytes || matches!(self, Self::U8Quads | Self::I8Quads)))
            .then_some(bytes)
    }

    /// Whether it loses bits of float activations, and so serves only callers who allow that.
    pub const fn rounds(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16Pairs | Self::Groups32 | Self::Groups256)
    }

    /// Whether activations of this type can be given in it.
    pub(crate) const fn is_made_from(self, data: DataType) -> bool {
        match self.accumulator() {
            DataType::F64 => matches!(data, DataType::F64),
            DataType::I32 => data.is_byte(),
            _ => data.widens_to_f32(),
        }
    }

    /// The form that this many contiguous activations of this type are in.
    #[inline]
    pub(crate) const fn of_contiguous(data: DataType, depth: usize) -> Option<Self> {
        match data {
            DataType::F32 => Some(Self::F32),
            DataType::F64 => Some(Self::F64),
            DataType::F16 => Some(Self::F16),
            DataType::U8 if Self::U8Quads.bytes(depth) == depth => Some(Self::U8Quads),
            DataType::I8 if Self::I8Quads.bytes(depth) == depth => Some(Self::I8Quads),
            _ => None,
        }
    }

    /// The bytes of one activation, without its share of its group's header.
    #[inline]
    pub(crate) const fn quant_size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16Pairs | Self::U16Quads => 2,
            Self::U8Quads | Self::I8Quads | Self::Groups32 | Self::Groups256 => 1,
        }
    }

    /// The type that the sums of its products are stored in.
    pub(crate) const fn accumulator(self) -> DataType {
        match self {
            Self::F64 => DataType::F64,
            Self::U8Quads | Self::I8Quads | Self::U16Quads => DataType::I32,
            _ => DataType::F32,
        }
    }

    /// The type that their epilogue is computed in.
    pub(crate) const fn epilogue(self) -> DataType {
        if matches!(self, Self::F64) { DataType::F64 } else { DataType::F32 }
    }

    /// What it adds to integer activations of this type.
    pub(crate) const fn shift(self, data: DataType) -> i32 {
        match (self, data) {
            (Self::U8Quads | Self::U16Quads, DataType::I8) => 128,
            (Self::I8Quads, DataType::U8) => -128,
            _ => 0,
        }
    }

    /// The routine that makes it from activations of this type.
    pub(crate) const fn routine(self, data: DataType) -> (Operation, DataType) {
        let operation = match self {
            Self::F16 => return (Operation::Narrow, DataType::F16),
            Self::F32 if !matches!(data, DataType::F32) => Operation::Widen,
            Self::F32 | Self::F64 => Operation::Copy,
            Self::Bf16Pairs => Operation::ToBf16Pairs,
            Self::U8Quads => Operation::ToU8Quads,
            Self::I8Quads => Operation::ToI8Quads,
            Self::U16Quads => Operation::ToU16Quads,
            Self::Groups32 => Operation::ToGroups32,
            Self::Groups256 => Operation::ToGroups256,
        };
        (operation, data)
    }
}

impl Format {
    /// The groups that fast precision rounds activations in, if it does for this format.
    pub const fn groups(self) -> Option<Form> {
        match self.encoding() {
            None | Some(Encoding { quants: Quants::Fp8, .. }) => None,
            Some(Encoding { sub: SubScales::None, .. }) => Some(Form::Groups32),
            Some(_) => Some(Form::Groups256),
        }
    }
}
