//! 64-bit Arm: its rows, tiers, described CPUs and detection.
//!
//! Code is compiled with the module of its target, so each set of rows has its own and they build in parallel.

#[macro_use]
mod declare;

mod attention;
mod bf16;
mod cpus;
#[cfg(any(target_arch = "aarch64", test))]
mod detect;
mod dotprod;
mod exact;
mod fp16;
mod i8mm;
mod in_order;
#[cfg(target_arch = "aarch64")]
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod octets;
mod routines;
mod scalable;
#[cfg(all(target_arch = "aarch64", feature = "conversions"))]
mod signed;
mod widening;
mod window;
#[cfg(target_arch = "aarch64")]
mod words;

use crate::inventory::{Proof, Rows};
use crate::isa::{Arch, Architecture};

pub(crate) const ARCHITECTURE: Architecture = Architecture {
    cpus: cpus::DESCRIBED,
    rows: &[
        &[NEON_F32, NEON_F64, in_order::ROWS, exact::ROWS, bf16::ROWS],
        &[fp16::ROWS],
        &[attention::ROWS],
        &[window::ROWS],
        &[routines::ROWS],
        &[scalable::sve::ROWS, scalable::sme::ROWS],
        &[widening::BLOCKS, widening::INT8],
        &[dotprod::PACKED, dotprod::SIGNED, dotprod::INT8],
        &[i8mm::BLOCKS, i8mm::INT8],
    ],
    #[cfg(target_arch = "aarch64")]
    detect: Some(detect::native),
    #[cfg(not(target_arch = "aarch64"))]
    detect: None,
};

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

// NEON has 32 registers. Sums take at most 24, and both operands of a multiply-add need the rest.
const NEON_F32: Rows = float_rows! {
    "neon_f32" for Neon, built if target_arch = "aarch64": F32 in 4 lanes of neon::F32x4, fused true;
    panels: 32 x 1, 32 x 3, 16 x 5;
    columns: 32 x 1, 32 x 3, 16 x 5, 8 x 8;
    rows: 4 x 1, 2 x 2, 1 x 4;
};
const NEON_F64: Rows = float_rows! {
    "neon_f64" for Neon, built if target_arch = "aarch64": F64 in 2 lanes of neon::F64x2, fused true;
    panels: 16 x 1, 16 x 3, 8 x 5;
    columns: 16 x 1, 16 x 3, 8 x 5, 4 x 8;
    rows: 4 x 1, 2 x 2, 1 x 4;
};
