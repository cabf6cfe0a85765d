//! Floats on AVX-512. Of its 32 registers 24 hold sums.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::avx512::{F32x16, F64x8};

target! {
    Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    float_rows! {
        "avx512_f32" for Avx512, built if target_arch = "x86_64": F32 in 16 lanes of F32x16, fused true;
        panels: 64 x 1, 128 x 1, 128 x 2, 64 x 6, 48 x 8;
        columns: 128 x 1, 128 x 2, 64 x 6, 48 x 8;
        rows: 8 x 1, 4 x 3, 4 x 6;
    },
    float_rows! {
        "avx512_f64" for Avx512, built if target_arch = "x86_64": F64 in 8 lanes of F64x8, fused true;
        panels: 32 x 1, 64 x 1, 32 x 6;
        columns: 64 x 1, 32 x 6, 24 x 8;
        rows: 8 x 1, 4 x 4;
    },
];
