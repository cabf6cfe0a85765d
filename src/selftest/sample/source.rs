//! Seeded weights as a model's file holds them, and what each of them stands for.

use alloc::vec::Vec;

use half::{bf16, f16};

use super::Term;
use super::gguf::{Definition, bits};
use crate::pack::{Fp8, NBits, PackedWeights, Scales, ZeroPoints};
use crate::selftest::matrix::Random;
use crate::types::{Error, Format, Quantization, Result};
use crate::view::MatRef;

/// Features 1 to 5 repeat one of these bytes, which makes the largest and the least quants of every format.
const EXTREMES: [u8; 5] = [0xff, 0x00, 0x7f, 0x80, 0x77];
/// The lengths of blocks that weights choose for themselves, up to several segments.
const OWN_BLOCKS: [usize; 7] = [32, 64, 128, 256, 1024, 2048, 4096];

/// Rows of bytes, and whatever comes with them.
pub(super) struct Source {
    format: Format,
    pub depth: usize,
    row_bytes: usize,
    bytes: Vec<u8>,
    kind: Kind,
}

enum Kind {
    Halves,
    Gguf(Definition),
    Integers { signed: bool, scales: Vec<f32>, zero_points: Vec<i32> },
    NBits { bits: usize, block_size: usize, scales: Floats, zero_points: Zeros },
    Fp8 { tile_features: usize, tile_depth: usize, scales: Floats },
}

enum Zeros {
    Absent,
    Packed(Vec<u8>),
    Floats(Floats),
}

enum Floats {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
}

impl Floats {
    fn new(choice: usize, count: usize, value: impl FnMut() -> f32) -> Self {
        let values = core::iter::repeat_with(value).take(count);
        match choice % 3 {
            0 => Self::F32(values.collect()),
            1 => Self::F16(values.map(f16::from_f32).collect()),
            _ => Self::Bf16(values.map(bf16::from_f32).collect()),
        }
    }

    fn at(&self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
            Self::Bf16(values) => values[index].to_f32(),
        }
    }

    fn first(&self, count: usize) -> Scales<'_> {
        match self {
            Self::F32(values) => Scales::F32(&values[..count]),
            Self::F16(values) => Scales::F16(&values[..count]),
            Self::Bf16(values) => Scales::Bf16(&values[..count]),
        }
    }
}

pub(super) fn scale(random: &mut Random) -> f32 {
    random.fraction() as f32 / 16.0
}

impl Kind {
    fn new(format: Format, features: usize, depth: usize, seed: usize, random: &mut Random) -> Result<Self> {
        let own_block = OWN_BLOCKS[seed % OWN_BLOCKS.len()];
        // The last is the kind of zero points: absent, packed, or one of three types of floats.
        let (bits, block_size, zeros) = match format {
            Format::F16 | Format::Bf16 => return Ok(Self::Halves),
            Format::I8 => return Ok(Self::integers(features, seed, random)),
            Format::Fp8 => {
                let (tile_features, tile_depth) = ([1, 5][seed % 2], if own_block < depth { own_block } else { depth });
                let count = features.div_ceil(tile_features) * tiles_across(depth, tile_depth);
                return Ok(Self::Fp8 { tile_features, tile_depth, scales: Floats::new(seed, count, || scale(random)) });
            }
            Format::NBits4 => (4, own_block, 0),
            Format::NBits8 => (8, own_block, 0),
            Format::NBits2Z => (2, own_block, seed % 5),
            Format::NBits4Z => (4, own_block, 1 + seed % 4),
            Format::NBits8Z => (8, own_block, 1 + seed % 4),
            Format::NBits2B16 => (2, 16, seed % 5),
            Format::NBits4B16 => (4, 16, seed % 5),
            Format::NBits8B16 => (8, 16, seed % 5),
            _ => {
                let unknown = Error::InvalidArgument("samples are of narrow formats, not of f32 or f64");
                return Definition::of(format).map(Self::Gguf).ok_or(unknown);
            }
        };
        let (blocks, middle) = (depth.div_ceil(block_size), (1 << (bits - 1)) as f64);
        let zero_points = match zeros {
            0 => Zeros::Absent,
            1 => Zeros::Packed((0..features * (blocks * bits).div_ceil(8)).map(|_| random.byte()).collect()),
            _ => Zeros::Floats(Floats::new(zeros, features * blocks, || (middle * (1.0 + random.fraction())) as f32)),
        };
        let scales = Floats::new(seed, features * blocks, || scale(random));
        Ok(Self::NBits { bits, block_size, scales, zero_points })
    }

    fn integers(features: usize, seed: usize, random: &mut Random) -> Self {
        let signed = seed.is_multiple_of(2);
        let scales = (0..if seed % 5 == 4 { 1 } else { features }).map(|_| scale(random)).collect();
        let mut zero_point = || integer(random.byte(), signed);
        let zero_points = match seed % 3 {
            0 => alloc::vec![0],
            1 => (0..features).map(|_| zero_point()).collect(),
            _ => alloc::vec![zero_point()],
        };
        Self::Integers { signed, scales, zero_points }
    }
}

fn integer(byte: u8, signed: bool) -> i32 {
    if signed { (byte as i8).into() } else { byte.into() }
}

fn tiles_across(depth: usize, tile_depth: usize) -> usize {
    depth.div_ceil(tile_depth.max(1)).max(1)
}

pub(super) fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (code >> 3 & 15, u32::from(code & 7));
    let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    steps as f32 / if code < 0x80 { 512.0 } else { -512.0 }
}

impl Source {
    pub fn new(format: Format, features: usize, depth: usize, seed: usize) -> Result<Self> {
        let random = &mut Random::new((seed as u64) << 32 ^ depth as u64);
        let kind = Kind::new(format, features, depth, seed, random)?;
        let row_bytes = match kind {
            Kind::NBits { bits, block_size, .. } => depth.next_multiple_of(block_size) * bits / 8,
            Kind::Fp8 { .. } => depth,
            _ => format.row_bytes(depth)?,
        };
        let mut bytes = Vec::with_capacity(features * row_bytes);
        for feature in 0..features {
            let extreme = EXTREMES.get(feature.wrapping_sub(1)).copied();
            bytes.extend((0..row_bytes).map(|_| extreme.unwrap_or_else(|| random.byte())));
        }
        let mut source = Self { format, depth, row_bytes, bytes, kind };
        source.make_finite(random)?;
        Ok(source)
    }

    /// Random bytes are valid quants, but not floats of a usual size.
    fn make_finite(&mut self, random: &mut Random) -> Result<()> {
        match &self.kind {
            Kind::Halves => self.bytes.as_chunks_mut().0.iter_mut().for_each(|bytes| {
                *bytes = match self.format {
                    Format::F16 => f16::from_f32(random.fraction() as f32).to_le_bytes(),
                    _ => bf16::from_f32(random.fraction() as f32).to_le_bytes(),
                }
            }),
            Kind::Gguf(definition) => {
                for block in self.bytes.chunks_exact_mut(self.format.row_bytes(definition.depth)?) {
                    definition.make_finite(block, random);
                    // Its sub-scales are whole bytes, and zeros there would hide the least quants.
                    if self.format == Format::Q6_K {
                        block[192..208].fill_with(|| random.byte());
                    }
                }
            }
            Kind::Fp8 { .. } => self.bytes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|nan| *nan -= 1),
            Kind::Integers { .. } | Kind::NBits { .. } => {}
        }
        Ok(())
    }

    /// The depths whose integer sums fast precision folds into `f32` at once.
    pub fn fold_depth(&self) -> usize {
        match &self.kind {
            Kind::Gguf(definition) => definition.fold_depth(),
            Kind::NBits { block_size: 16, .. } => 16,
            _ => 32,
        }
    }

    /// The scale of a feature of 8-bit integers, and their zero point as it counts against [`Term::quant`].
    pub fn integer_terms(&self, feature: usize) -> Option<(f32, i32)> {
        let Kind::Integers { signed, scales, zero_points } = &self.kind else { return None };
        Some((scales[feature % scales.len()], zero_points[feature % zero_points.len()] - if *signed { 0 } else { 128 }))
    }

    /// Appends the weights of one feature.
    pub fn decode(&self, feature: usize, terms: &mut Vec<Term>) {
        let (row, depth) = (&self.bytes[feature * self.row_bytes..][..self.row_bytes], self.depth);
        match &self.kind {
            Kind::Halves => terms.extend(row.as_chunks().0.iter().map(|&bytes| match self.format {
                Format::F16 => Term::float(f16::from_le_bytes(bytes).to_f32()),
                _ => Term::float(bf16::from_le_bytes(bytes).to_f32()),
            })),
            Kind::Gguf(definition) => {
                let block_bytes = self.row_bytes * definition.depth / depth.max(1);
                row.chunks(block_bytes.max(1)).for_each(|block| terms.extend(definition.terms(block)));
            }
            Kind::Integers { signed, scales, zero_points } => {
                let (scale, zero_point) = (scales[feature % scales.len()], zero_points[feature % zero_points.len()]);
                let zero = if *signed { 0 } else { 128 };
                terms.extend(
                    row.iter().map(|&byte| Term::affine(integer(byte, *signed), zero, zero_point as f32, scale)),
                );
            }
            &Kind::NBits { bits: width, block_size, ref scales, ref zero_points } => {
                let (blocks, middle) = (depth.div_ceil(block_size), 1 << (width - 1));
                let field = |bytes: &[u8], index: usize| bits(bytes[index * width / 8], index % (8 / width), width);
                let zero = if width == 8 || self.format == Format::NBits4 { middle } else { 0 };
                for block in 0..blocks {
                    let zero_point = match zero_points {
                        Zeros::Absent => middle as f32,
                        Zeros::Packed(bytes) => field(&bytes[feature * (blocks * width).div_ceil(8)..], block) as f32,
                        Zeros::Floats(values) => values.at(feature * blocks + block),
                    };
                    let scale = scales.at(feature * blocks + block);
                    let indices = block * block_size..depth.min((block + 1) * block_size);
                    terms.extend(indices.map(|index| Term::affine(field(row, index), zero, zero_point, scale)));
                }
            }
            Kind::Fp8 { tile_features, tile_depth, scales } => {
                let first = feature / tile_features * tiles_across(depth, *tile_depth);
                let weight = |index: usize| e4m3(row[index]) * scales.at(first + index / tile_depth);
                terms.extend((0..depth).map(weight).map(Term::float));
            }
        }
    }

    pub fn bytes(&self) -> usize {
        let floats = |floats: &Floats| match floats {
            Floats::F32(values) => size_of_val(&values[..]),
            Floats::F16(values) => size_of_val(&values[..]),
            Floats::Bf16(values) => size_of_val(&values[..]),
        };
        self.bytes.len()
            + match &self.kind {
                Kind::Halves | Kind::Gguf(_) => 0,
                Kind::Integers { scales, zero_points, .. } => size_of_val(&scales[..]) + zero_points.len(),
                Kind::NBits { scales, zero_points: Zeros::Packed(bytes), .. } => floats(scales) + bytes.len(),
                Kind::NBits { scales, zero_points: Zeros::Floats(values), .. } => floats(scales) + floats(values),
                Kind::NBits { scales, .. } | Kind::Fp8 { scales, .. } => floats(scales),
            }
    }

    /// Packs the first features, through the public API.
    pub fn pack(&self, features: usize) -> Result<PackedWeights> {
        let (bytes, depth) = (&self.bytes[..features * self.row_bytes], self.depth);
        match &self.kind {
            Kind::Halves | Kind::Gguf(_) => PackedWeights::from_bytes(self.format, bytes, features, depth),
            Kind::Integers { signed, scales, zero_points } => {
                let (scales, zero_points) =
                    (&scales[..scales.len().min(features)], &zero_points[..zero_points.len().min(features)]);
                let quantization = Quantization { scales, zero_points };
                if !signed {
                    return PackedWeights::from_integers(MatRef::row_major(bytes, features, depth)?, quantization);
                }
                let values: Vec<_> = bytes.iter().map(|&byte| byte as i8).collect();
                PackedWeights::from_integers(MatRef::row_major(&values, features, depth)?, quantization)
            }
            &Kind::NBits { bits, block_size, ref scales, ref zero_points } => {
                let blocks = depth.div_ceil(block_size);
                let zero_points = match zero_points {
                    Zeros::Absent => ZeroPoints::Absent,
                    Zeros::Packed(bytes) => ZeroPoints::Packed(&bytes[..features * (blocks * bits).div_ceil(8)]),
                    Zeros::Floats(values) => ZeroPoints::Floats(values.first(features * blocks)),
                };
                let scales = scales.first(features * blocks);
                PackedWeights::from_nbits(NBits {
                    features,
                    depth,
                    bits,
                    block_size,
                    quants: bytes,
                    scales,
                    zero_points,
                })
            }
            &Kind::Fp8 { tile_features, tile_depth, ref scales } => {
                let scales = scales.first(features.div_ceil(tile_features) * tiles_across(depth, tile_depth));
                let codes = MatRef::row_major(bytes, features, depth)?;
                PackedWeights::from_fp8(Fp8 { codes, scales, tile_features, tile_depth })
            }
        }
    }
}
