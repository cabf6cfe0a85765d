//! Kernel bodies that are generic over a vector type, and the portable rows made from them.

#[macro_use]
mod declare;

#[macro_use]
pub(crate) mod attention;
pub(crate) mod blocks;
pub(crate) mod convert;
#[cfg(feature = "convolution")]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
pub(crate) mod convolve;
pub(crate) mod copy;
pub(crate) mod dense;
pub(crate) mod dot;
#[macro_use]
pub(crate) mod f16_sums;
pub(crate) mod forms;
pub(crate) mod groups;
pub(crate) mod halves;
pub(crate) mod lanewise;
pub(crate) mod math;
pub(crate) mod panel_sums;
mod portable;
mod portable_words;
pub(crate) mod rescale;
#[macro_use]
pub(crate) mod routines;
pub(crate) mod target;
pub(crate) mod tile;
#[macro_use]
pub(crate) mod vector;
#[macro_use]
pub(crate) mod window;
pub(crate) mod words;

pub(crate) use self::declare::assembled::Assembly;
pub(crate) use self::declare::spec::{extractor_spec, joined, kernel_spec, routine_spec, total_len};
use self::portable::Lanes;
use self::portable_words::PortableWords;
use self::target::Target;
use crate::inventory::{Entry, Extraction, Extractor, Layout, Proof, Rows};
use crate::isa::Arch;
use crate::types::{DataType, Error, Format, Result};

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(crate) static ROWS: &[Rows] = &[
    attention::portable::ROWS,
    routines::portable::ROWS,
    routines::portable::RECURRENCES,
    panel_rows! {
        "generic_f32" for Portable, built if all(): F32 in 16 lanes of Lanes<f32, 16>, fused false;
        tiles: 32 x 1, 16 x 4;
    },
    view_rows! {
        "generic_f32" for Portable, built if all(): F32 in 4 lanes of Lanes<f32, 4>, fused false;
        columns: 16 x 1, 8 x 4;
        rows: 2 x 1, 1 x 4;
    },
    panel_rows! {
        "generic_f64" for Portable, built if all(): F64 in 8 lanes of Lanes<f64, 8>, fused false;
        tiles: 16 x 1, 8 x 4;
    },
    view_rows! {
        "generic_f64" for Portable, built if all(): F64 in 2 lanes of Lanes<f64, 2>, fused false;
        columns: 8 x 1, 4 x 4;
        rows: 2 x 1, 1 x 4;
    },
    window::portable::ROWS,
    with_block_formats!(exact_rows! {
        "generic" for Portable, built if all(): 16 lanes of PortableWords, fused false;
        halves: extracted from 1 tokens;
        blocks: extracted from 1 tokens;
        bytes: extracted from 1 tokens;
    }),
    with_block_formats!(fast_rows! {
        "generic" for Portable, built if all(): 16 lanes of PortableWords, fused false;
        bytes: 16 x 4, other formats 16 x 4;
    }),
    lanewise_rows! {
        "generic_int8" for Portable, built if all(): I8 by U8Quads in 16 lanes of lanewise::Quads<PortableWords>;
        tiles: 16 x 1, 16 x 4;
    },
];

/// A format's feature declares its portable rows, so those tell whether it is on.
pub(crate) fn check_in_build(format: Format) -> Result<()> {
    let is_read = ROWS.iter().flat_map(|rows| rows.extractors).any(|row| row.from.format == format);
    if is_read { Ok(()) } else { Err(Error::NotInBuild { feature: format.name() }) }
}

/// The portable extractor between two layouts, for work that has no engine.
pub(crate) fn extractor(from: Layout, to: Layout) -> Option<&'static Extractor> {
    ROWS.iter().flat_map(|rows| rows.extractors).find(|row| (row.from, row.to) == (from, to))
}

/// Packs any view into panels of any width, for other crates' layouts that have no extractor.
pub(crate) fn any_width_packer(data: DataType) -> Entry<Extraction> {
    match data {
        DataType::F64 => Portable::run::<copy::Pack<Portable, Lanes<f64, 2>>>,
        _ => Portable::run::<copy::Pack<Portable, Lanes<f32, 4>>>,
    }
}

/// Floats of this size count in ones, so adding it rounds to nearest even, on every target and in vectors.
pub(crate) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The nearest integer to a value under 2²² in magnitude, ties to even.
#[inline(always)]
pub(crate) fn round_to_even(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

/// The sum of bytes, each with these bits flipped. Compilers sum a chunk of 16 in one instruction.
#[inline(always)]
pub(crate) fn sum_bytes(bytes: &[u8], flip: u8) -> i32 {
    let (chunks, rest) = bytes.as_chunks::<16>();
    let mut total = rest.iter().map(|byte| i32::from(byte ^ flip)).sum();
    for chunk in chunks {
        total += i32::from(chunk.map(|byte| byte ^ flip).iter().map(|&byte| u16::from(byte)).sum::<u16>());
    }
    total
}
