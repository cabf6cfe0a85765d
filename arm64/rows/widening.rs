//! Integer products by widening multiplies, for cores without `sdot`.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

// The multiplies set the pace from two tokens on, and taller tiles spill.
pub(super) const BLOCKS: Rows = with_block_formats!(fast_rows! {
    "neon" for Neon, built if target_arch = "aarch64": 4 lanes of super::words::I32x4<false>, fused true;
    blocks: 16 x 1, 16 x 2;
    bytes: 16 x 2, other formats 16 x 2;
});

pub(super) const INT8: Rows = lanewise_rows! {
    "neon_int8" for Neon, built if target_arch = "aarch64": I8 by I8Quads in 4 lanes of super::words::WideningDot;
    tiles: 16 x 1, 16 x 2, 16 x 4;
};
