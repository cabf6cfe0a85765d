//! Depthwise convolution and pooling on NEON.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Neon for Arch::Aarch64, enable "neon", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows = window_rows!("neon_f32" for Neon, built if target_arch = "aarch64": super::neon::F32x4);

#[cfg(target_arch = "aarch64")]
impl crate::generic::window::planes::Unzip for super::neon::F32x4 {
    #[inline(always)]
    fn unzip(self, next: Self) -> [Self; 2] {
        use core::arch::aarch64::{vuzp1q_f32, vuzp2q_f32};
        // SAFETY: a vector is proof of its instructions.
        unsafe { [Self(vuzp1q_f32(self.0, next.0)), Self(vuzp2q_f32(self.0, next.0))] }
    }
}
