//! Narrow weights at exact precision, with the extractors and conversions that every core uses.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

pub(in crate::arm64) const ROWS: Rows = with_block_formats!(exact_rows! {
    "neon" for Neon, built if target_arch = "aarch64": 4 lanes of super::words::I32x4<false>, fused true;
    halves: 32 x 1, 32 x 2, 16 x 4; extracted from 13 tokens;
    blocks: 16 x 1, 16 x 3; extracted from 4 tokens;
    bytes: extracted from 9 tokens;
});
