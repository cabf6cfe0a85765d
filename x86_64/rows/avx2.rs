//! Floats on AVX2. Of its 16 registers 12 hold sums, and a GEMV needs 8 chains.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::avx2::{F32x8, F64x4};

target!(Avx2 for Arch::X86_64, enable "avx2,fma", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[
    float_rows! {
        "avx2_f32" for Avx2, built if target_arch = "x86_64": F32 in 8 lanes of F32x8, fused true;
        panels: 64 x 1, 32 x 3, 16 x 6;
        columns: 64 x 1, 32 x 3, 24 x 4, 16 x 6, 8 x 8;
        rows: 4 x 1, 2 x 3, 1 x 4;
    },
    float_rows! {
        "avx2_f64" for Avx2, built if target_arch = "x86_64": F64 in 4 lanes of F64x4, fused true;
        panels: 32 x 1, 16 x 3, 8 x 6;
        columns: 32 x 1, 16 x 3, 12 x 4, 8 x 6;
        rows: 4 x 1, 2 x 3, 1 x 4;
    },
];
