//! Elementwise and row routines, and recurrences, on AVX2.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::{avx2::F32x8, words::I32x8};

target!(Avx2 for Arch::X86_64, enable "avx2,fma", built if target_arch = "x86_64", proof Proof::Hardware);

pub(super) const ROWS: &[Rows] = &[
    routine_rows!("avx2" for Avx2, built if target_arch = "x86_64": F32x8, I32x8<false>),
    recurrence_rows! {
        "avx2" for Avx2, built if target_arch = "x86_64": F32x8;
        delta rule: 2, scan: 4;
    },
];
