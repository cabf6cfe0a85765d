//! Sums that a kernel keeps in memory of its own, on their way to the job's.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "only those two need it")
)]

use crate::inventory::Block;

/// One token's sums for one panel.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct PanelSums(pub [f32; Block::PANEL]);

impl PanelSums {
    pub const ZERO: Self = Self([0.0; Block::PANEL]);

    /// Stores the first `count`, or adds them to those in memory.
    #[inline(always)]
    pub unsafe fn store(&self, to: *mut f32, count: usize, accumulate: bool) {
        // SAFETY: the caller has `count` sums there.
        unsafe {
            if count < Block::PANEL {
                return self.store_some(to, count, accumulate);
            }
            let (mut sums, to) = (self.0, to.cast::<[f32; Block::PANEL]>());
            if accumulate {
                let earlier = to.read();
                for feature in 0..Block::PANEL {
                    sums[feature] += earlier[feature];
                }
            }
            to.write(sums);
        }
    }

    /// Only a product's last panel comes here, so all kernels share this one copy.
    #[inline(never)]
    unsafe fn store_some(&self, to: *mut f32, count: usize, accumulate: bool) {
        for (feature, &sum) in self.0[..count].iter().enumerate() {
            // SAFETY: as in `store`.
            unsafe { to.add(feature).write(if accumulate { to.add(feature).read() + sum } else { sum }) };
        }
    }
}
