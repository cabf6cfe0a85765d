//! `bf16` products by `bfdot`, for callers who let their activations be rounded.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Bfdot for Arch::Aarch64, enable "neon,bf16", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows = lanewise_rows! {
    "bfdot_bf16" for Bfdot, built if target_arch = "aarch64": Bf16 by Bf16Pairs in 4 lanes of super::words::Bf16Dot;
    tiles: 32 x 1, 32 x 2, 16 x 5;
};
