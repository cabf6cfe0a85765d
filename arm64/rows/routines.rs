//! Elementwise and row routines, and recurrences, on NEON.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows =
    routine_rows!("neon" for Neon, built if target_arch = "aarch64": super::neon::F32x4, super::words::I32x4<false>);

pub(super) const RECURRENCES: Rows = recurrence_rows! {
    "neon" for Neon, built if target_arch = "aarch64": super::neon::F32x4;
    delta rule: 4, scan: 4;
};
