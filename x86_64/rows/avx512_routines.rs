//! Elementwise and row routines, and recurrences, on AVX-512.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;
#[cfg(target_arch = "x86_64")]
use crate::x86_64::{avx512::F32x16, words::I32x16};

target! {
    Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Hardware
}

pub(super) const ROWS: &[Rows] = &[
    routine_rows!("avx512" for Avx512, built if target_arch = "x86_64": F32x16, I32x16<false>),
    recurrence_rows! {
        "avx512" for Avx512, built if target_arch = "x86_64": F32x16;
        delta rule: 4, scan: 4;
    },
];
