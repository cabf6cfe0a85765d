//! Floats on NEON.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

// NEON has 32 registers. Sums take at most 24, and both operands of a multiply-add need the rest.
pub(in crate::arm64) const NEON_F32: Rows = float_rows! {
    "neon_f32" for Neon, built if target_arch = "aarch64": F32 in 4 lanes of super::neon::F32x4, fused true;
    panels: 32 x 1, 32 x 3, 16 x 5;
    columns: 32 x 1, 32 x 3, 16 x 5, 8 x 8;
    rows: 4 x 1, 2 x 2, 1 x 4;
};
pub(in crate::arm64) const NEON_F64: Rows = float_rows! {
    "neon_f64" for Neon, built if target_arch = "aarch64": F64 in 2 lanes of super::neon::F64x2, fused true;
    panels: 16 x 1, 16 x 3, 8 x 5;
    columns: 16 x 1, 16 x 3, 8 x 5, 4 x 8;
    rows: 4 x 1, 2 x 2, 1 x 4;
};
