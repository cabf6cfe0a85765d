//! Weight formats, and the table of how each is encoded when packed.

use super::{Codebook, DataType, Encoding, Field, Offset, Quants, SubScales, named_enum};
use crate::types::{Error, Result};

named_enum! {
    /// How weights are encoded. Those from `q4_0` to `tq2_0`, and from `iq1_s` to `q2_0`, are GGUF's.
    #[allow(non_camel_case_types, reason = "these are the names that everyone knows")]
    Format as "weight format" {
        F32 = "f32" | "float32" | "fp32",
        F64 = "f64" | "float64" | "fp64",
        F16 = "f16" | "float16" | "fp16",
        Bf16 = "bf16" | "bfloat16",
        /// — `i8` or `u8`, with a scale and a zero point for each feature.
        I8 = "i8" | "u8" | "int8" | "uint8",
        Q4_0 = "q4_0",
        Q4_1 = "q4_1",
        Q5_0 = "q5_0",
        Q5_1 = "q5_1",
        Q8_0 = "q8_0",
        Q2_K = "q2_k",
        Q3_K = "q3_k",
        Q4_K = "q4_k",
        Q5_K = "q5_k",
        Q6_K = "q6_k",
        Iq4Nl = "iq4_nl",
        Iq4Xs = "iq4_xs",
        Mxfp4 = "mxfp4",
        Tq1_0 = "tq1_0",
        Tq2_0 = "tq2_0",
        /// — FP8 E4M3, with scales.
        Fp8 = "fp8" | "e4m3" | "f8_e4m3",
        /// — ONNX `MatMulNBits` of 4 bits, with no zero points.
        NBits4 = "nbits4",
        /// — the same of 8 bits.
        NBits8 = "nbits8",
        /// — `MatMulNBits` of 2 bits, with or without zero points.
        NBits2Z = "nbits2z",
        /// — `MatMulNBits` of 4 bits, with zero points.
        NBits4Z = "nbits4z",
        /// — the same of 8 bits.
        NBits8Z = "nbits8z",
        /// — `MatMulNBits` of 2 bits in blocks of 16, with or without zero points.
        NBits2B16 = "nbits2b16",
        /// — the same of 4 bits.
        NBits4B16 = "nbits4b16",
        /// — the same of 8 bits.
        NBits8B16 = "nbits8b16",
        Iq1S = "iq1_s",
        Iq1M = "iq1_m",
        Iq2Xxs = "iq2_xxs",
        Iq2Xs = "iq2_xs",
        Iq2S = "iq2_s",
        Iq3Xxs = "iq3_xxs",
        Iq3S = "iq3_s",
        Nvfp4 = "nvfp4",
        Q1_0 = "q1_0",
        Q2_0 = "q2_0",
    }
}

/// The values of IQ4's sixteen codes, plus 128.
const IQ4: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of E2M1's sixteen codes, plus 16.
const E2M1: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];
/// Q1_0's and Q2_0's values, plus 8. With that zero they share the kernels of Q4_0's byte panels.
const Q1: [u8; 16] = [7, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const Q2: [u8; 16] = [7, 8, 9, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// IQ1's values are -1, 0 or 1, shifted up or down by an eighth. These are eight times those shifted up, plus 16.
const IQ1_S: [u8; 16] = [9, 17, 25, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// The same plus 32, and from index 4 on those shifted down.
const IQ1_M: [u8; 16] = [25, 33, 41, 0, 23, 31, 39, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// GGUF's number for each type, with the weights and the bytes in one of its blocks.
const GGUF: &[(u32, Format, usize, usize)] = &[
    (0, Format::F32, 1, 4),
    (1, Format::F16, 1, 2),
    (2, Format::Q4_0, 32, 18),
    (3, Format::Q4_1, 32, 20),
    (6, Format::Q5_0, 32, 22),
    (7, Format::Q5_1, 32, 24),
    (8, Format::Q8_0, 32, 34),
    (10, Format::Q2_K, 256, 84),
    (11, Format::Q3_K, 256, 110),
    (12, Format::Q4_K, 256, 144),
    (13, Format::Q5_K, 256, 176),
    (14, Format::Q6_K, 256, 210),
    (16, Format::Iq2Xxs, 256, 66),
    (17, Format::Iq2Xs, 256, 74),
    (18, Format::Iq3Xxs, 256, 98),
    (19, Format::Iq1S, 256, 50),
    (20, Format::Iq4Nl, 32, 18),
    (21, Format::Iq3S, 256, 110),
    (22, Format::Iq2S, 256, 82),
    (23, Format::Iq4Xs, 256, 136),
    (24, Format::I8, 1, 1),
    (28, Format::F64, 1, 8),
    (29, Format::Iq1M, 256, 56),
    (30, Format::Bf16, 1, 2),
    (34, Format::Tq1_0, 256, 54),
    (35, Format::Tq2_0, 256, 66),
    (39, Format::Mxfp4, 32, 17),
    (40, Format::Nvfp4, 64, 36),
    (41, Format::Q1_0, 128, 18),
    (42, Format::Q2_0, 64, 18),
    (43, Format::Fp8, 1, 1),
];

impl Format {
    /// The type of its weights, if it is `f32` or `f64`. Only those are multiplied unpacked.
    #[inline(always)]
    pub(crate) const fn as_plain(self) -> Option<DataType> {
        if matches!(self, Self::F32 | Self::F64) { Some(self.decoded()) } else { None }
    }

    /// The format of a GGUF tensor type.
    pub fn from_gguf(number: u32) -> Result<Self> {
        GGUF.iter().find(|row| row.0 == number).map(|row| row.1).ok_or(Error::UnknownGgufType(number))
    }

    /// The weights and the bytes in one of its blocks in a file, unless its scales are kept apart.
    pub(crate) fn source_block(self) -> Option<(usize, usize)> {
        GGUF.iter().find(|row| row.1 == self).map(|row| (row.2, row.3))
    }

    /// The bytes that a row of `depth` weights takes in a GGUF or safetensors file.
    pub fn row_bytes(self, depth: usize) -> Result<usize> {
        let Some((block, bytes)) = self.source_block() else {
            return Err(Error::InvalidArgument("weights of this format come with separate scales, not as plain rows"));
        };
        if !depth.is_multiple_of(block) {
            return Err(Error::PartialBlock { format: self, depth, block });
        }
        (depth / block).checked_mul(bytes).ok_or(Error::SizeOverflow)
    }

    /// The type that its weights decode to.
    pub const fn decoded(self) -> DataType {
        if matches!(self, Self::F64) { DataType::F64 } else { DataType::F32 }
    }

    /// How its packed blocks are decoded; `None` for plain floats.
    pub(crate) const fn encoding(self) -> Option<Encoding> {
        use Quants::{Bits, Table, TableTrits};
        use SubScales::{Nibbles, Odd, Ones, Scales, ScalesAndMins, SignedOdd};
        const fn centred(quants: Quants, zero: u8, scale: Field) -> Encoding {
            let (offset, sub) = (Offset::None, SubScales::None);
            Encoding { quants, zero, group: 32, depth: 32, scale, offset, sub }
        }
        const fn with_min(bits: u8) -> Encoding {
            Encoding { offset: Offset::Min, ..centred(Bits(bits), 0, Field::F16) }
        }
        const fn with_zero_points(quants: Quants, group: usize) -> Encoding {
            let zero = if quants.max() == u8::MAX { 128 } else { 0 };
            Encoding { offset: Offset::ZeroPoint, group, depth: group, ..centred(quants, zero, Field::Own) }
        }
        const fn two_level(base: Encoding, group: usize, sub: SubScales) -> Encoding {
            Encoding { group, depth: Encoding::TWO_LEVEL_DEPTH, sub, ..base }
        }
        const fn with_codebook(codebook: Codebook, group: usize, scale: Field) -> Encoding {
            two_level(centred(Quants::Codebook(codebook), codebook.zero(), scale), group, Odd)
        }
        const fn iq1(table: &'static [u8; 16], zero: u8, group: usize, flips: bool) -> Encoding {
            two_level(centred(TableTrits { table, flips }, zero, Field::F16Over(8)), group, SignedOdd)
        }
        Some(match self {
            Self::F32 | Self::F64 | Self::F16 | Self::Bf16 => return None,
            Self::I8 => with_zero_points(Quants::Signed, 32),
            Self::Q4_0 => centred(Bits(4), 8, Field::F16),
            Self::Q4_1 => with_min(4),
            Self::Q5_0 => centred(Bits(5), 16, Field::F16),
            Self::Q5_1 => with_min(5),
            Self::Q8_0 => centred(Bits(8), 128, Field::F16),
            Self::Q2_K => two_level(with_min(2), 16, Nibbles),
            Self::Q3_K => two_level(centred(Bits(3), 4, Field::F16), 16, Scales),
            Self::Q4_K => two_level(with_min(4), 32, ScalesAndMins),
            Self::Q5_K => two_level(with_min(5), 32, ScalesAndMins),
            Self::Q6_K => two_level(centred(Bits(6), 32, Field::F16), 16, Scales),
            Self::Iq4Nl => centred(Table(4, &IQ4), 128, Field::F16),
            Self::Iq4Xs => two_level(centred(Table(4, &IQ4), 128, Field::F16), 32, Scales),
            Self::Mxfp4 => centred(Table(4, &E2M1), 16, Field::E8M0),
            Self::Tq1_0 => two_level(centred(Quants::Trits, 1, Field::F16), 32, Ones),
            Self::Tq2_0 => two_level(centred(Bits(2), 1, Field::F16), 32, Ones),
            Self::Fp8 => centred(Quants::Fp8, 0, Field::Own),
            Self::NBits4 => centred(Bits(4), 8, Field::Own),
            Self::NBits8 => centred(Bits(8), 128, Field::Own),
            Self::NBits2Z => with_zero_points(Bits(2), 32),
            Self::NBits4Z => with_zero_points(Bits(4), 32),
            Self::NBits8Z => with_zero_points(Bits(8), 32),
            Self::NBits2B16 => with_zero_points(Bits(2), 16),
            Self::NBits4B16 => with_zero_points(Bits(4), 16),
            Self::NBits8B16 => with_zero_points(Bits(8), 16),
            Self::Iq1S => iq1(&IQ1_S, 16, 32, false),
            Self::Iq1M => iq1(&IQ1_M, 32, 16, true),
            Self::Iq2Xxs => with_codebook(Codebook::Iq2Xxs, 32, Field::F16Over(8)),
            Self::Iq2Xs => with_codebook(Codebook::Iq2Xs, 16, Field::F16Over(8)),
            Self::Iq2S => with_codebook(Codebook::Iq2S, 16, Field::F16Over(8)),
            Self::Iq3Xxs => with_codebook(Codebook::Iq3Xxs, 32, Field::F16Over(4)),
            Self::Iq3S => with_codebook(Codebook::Iq3S, 32, Field::F16),
            Self::Nvfp4 => Encoding { group: 16, depth: 16, ..centred(Table(4, &E2M1), 16, Field::Ue4m3) },
            Self::Q1_0 => Encoding { depth: 128, ..centred(Table(1, &Q1), 8, Field::F16) },
            Self::Q2_0 => Encoding { depth: 64, ..centred(Table(2, &Q2), 8, Field::F16) },
        })
    }
}
