//! `f32` on CPUs with only SSE2 or AVX. A product needs a register of its own there, so tiles are smaller.
//!
//! They give the bits of the portable kernels, which also serve these CPUs' unpacked weights of few tokens.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::unfused::{AvxLine, Sse2Line};

target!(Sse2 for Arch::X86_64, enable "sse2", built if target_arch = "x86_64", proof Proof::Hardware);
target!(Avx for Arch::X86_64, enable "avx", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[
    panel_rows! {
        "sse2_f32" for Sse2, built if target_arch = "x86_64": F32 in 16 lanes of Sse2Line, fused false;
        tiles: 32 x 1, 16 x 2;
    },
    panel_rows! {
        "avx_f32" for Avx, built if target_arch = "x86_64": F32 in 16 lanes of AvxLine, fused false;
        tiles: 32 x 1, 16 x 5;
    },
];
