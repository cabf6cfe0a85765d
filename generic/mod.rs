//! Kernel bodies that are generic over a vector type, and the portable rows made from them.

#[macro_use]
mod declare;

pub(crate) mod copy;
pub(crate) mod dense;
pub(crate) mod dot;
pub(crate) mod elementwise;
mod portable;
pub(crate) mod target;
pub(crate) mod tile;
pub(crate) mod vector;

use self::portable::Lanes;
use self::target::Target;
use crate::inventory::{Entry, Extraction, Proof, Rows};
use crate::isa::Arch;
use crate::{Element, Format};

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(crate) const ROWS: &[Rows] = &[
    float_rows! {
        "generic_f32" for Portable, built if all(): F32 in 4 lanes of Lanes<f32, 4>, fused false;
        panels: 32 x 1, 16 x 2, 16 x 4;
        columns: 32 x 1, 8 x 4;
        rows: 2 x 1, 1 x 4;
    },
    float_rows! {
        "generic_f64" for Portable, built if all(): F64 in 2 lanes of Lanes<f64, 2>, fused false;
        panels: 16 x 1, 8 x 2, 8 x 4;
        columns: 16 x 1, 4 x 4;
        rows: 2 x 1, 1 x 4;
    },
];

/// Packs any view into panels of any width, for other crates' layouts that have no extractor.
pub(crate) fn any_width_packer<T: Element>() -> Entry<Extraction> {
    match T::FORMAT {
        Format::F32 => Portable::run::<copy::Pack<Lanes<f32, 4>>>,
        Format::F64 => Portable::run::<copy::Pack<Lanes<f64, 2>>>,
    }
}
