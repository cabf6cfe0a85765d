//! The portable rows of attention.

use half::{bf16, f16};

use super::kv_cache::{BLOCK, KvFormat, SCALE_BYTES};
use crate::generic::portable::Lanes;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
use crate::types::Format;

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(in crate::generic) const ROWS: Rows = attention_rows! {
    "generic" for Portable, built if all();
    prefill: 2 x 4 of Lanes<f32, 4>;
    decode: 1 of Scalar<{ Format::F16 as usize }>;
    others: 1 of Scalar<{ Format::Bf16 as usize }>, Scalar<{ Format::Q8_0 as usize }>, Scalar<{ Format::Q4_0 as usize }>;
};

/// The narrow format with this index, an element at a time.
struct Scalar<const FORMAT: usize>;

impl<const FORMAT: usize> Scalar<FORMAT> {
    const FORMAT: Format = Format::ALL[FORMAT];
}

impl<const FORMAT: usize> KvFormat for Scalar<FORMAT> {
    type Vector = Lanes<f32, 4>;
    const UNIT: usize = if matches!(Self::FORMAT, Format::F16 | Format::Bf16) { 4 } else { BLOCK };
    const UNIT_BYTES: usize = match Self::FORMAT {
        Format::Q8_0 => SCALE_BYTES + BLOCK,
        Format::Q4_0 => SCALE_BYTES + BLOCK / 2,
        _ => Self::UNIT * size_of::<f16>(),
    };

    #[inline(never)]
    unsafe fn load(unit: *const u8, first: usize, _: Self::Vector) -> Self::Vector {
        // SAFETY: the caller has a unit there.
        let unit = unsafe { core::slice::from_raw_parts(unit, Self::UNIT_BYTES) };
        let half = |index: usize| [unit[2 * index], unit[2 * index + 1]];
        let scale = if Self::UNIT == BLOCK { f16::from_le_bytes(half(0)).to_f32_const() } else { 1.0 };
        Lanes(core::array::from_fn(|lane| match (Self::FORMAT, first + lane) {
            (Format::F16, at) => f16::from_le_bytes(half(at)).to_f32_const(),
            (Format::Bf16, at) => bf16::from_le_bytes(half(at)).to_f32_const(),
            (Format::Q8_0, at) => f32::from(unit[SCALE_BYTES + at] as i8) * scale,
            (_, at) => (f32::from(unit[SCALE_BYTES + at % 16] >> (at / 16 * 4) & 15) - 8.0) * scale,
        }))
    }

    type Keys = *const u8;

    #[inline(always)]
    unsafe fn load_keys(units: [*const u8; 4]) -> Self::Keys {
        units[0]
    }

    #[inline(always)]
    unsafe fn quad(&unit: &Self::Keys, index: usize) -> Self::Vector {
        // SAFETY: the caller's unit is still there.
        unsafe { Self::load(unit, 4 * index, Lanes([0.0; 4])) }
    }
}
