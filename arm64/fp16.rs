//! `f16` sums, for callers who accept them.

use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Fp16 for Arch::Aarch64, enable "neon,fp16", built if target_arch = "aarch64", proof Proof::Emulated);

pub(super) const ROWS: Rows = f16_sum_rows! {
    "fp16_f16" for Fp16, built if target_arch = "aarch64", boost 0: F16Runs in registers::F16x16;
    tiles: 64 x 1, 32 x 5;
};

#[cfg(target_arch = "aarch64")]
mod registers {
    use core::arch::aarch64::*;

    use crate::arm64::neon::F32x4;
    use crate::generic::f16_sums::HalfPanel;
    use crate::generic::panel_sums::PanelSums;
    use crate::generic::vector::Vector;

    /// Two registers of eight. Only rows that need `fp16` may name it.
    #[derive(Clone, Copy)]
    pub(super) struct F16x16([float16x8_t; 2]);

    impl HalfPanel for F16x16 {
        type Floats = F32x4;
        type Activations = float16x8_t;
        const CHAINS: usize = 1;
        const STEPS: usize = 8;

        #[inline(always)]
        unsafe fn zero() -> Self {
            // SAFETY: the caller vouches for the CPU.
            Self([unsafe { vreinterpretq_f16_u16(vdupq_n_u16(0)) }; 2])
        }

        #[inline(always)]
        unsafe fn load_weights(from: *const u8, _single: bool) -> Self {
            // SAFETY: the caller vouches for the CPU and the memory.
            Self(unsafe { from.cast::<[float16x8_t; 2]>().read_unaligned() })
        }

        #[inline(always)]
        unsafe fn load_activations(from: *const u8, single: bool) -> float16x8_t {
            // SAFETY: as above.
            unsafe {
                vreinterpretq_f16_u16(if single {
                    vld1q_lane_u16::<0>(from.cast(), vdupq_n_u16(0))
                } else {
                    vld1q_u16(from.cast())
                })
            }
        }

        #[inline(always)]
        fn mul_add(self, weights: Self, activations: float16x8_t, step: usize) -> Self {
            // The lane is part of the instruction, so only one arm is left once it is known.
            macro_rules! by_lane {
                ($($lane:literal)*) => {
                    match step {
                        // SAFETY: a register is proof of its instructions.
                        $($lane => unsafe {[
                            vfmaq_laneq_f16::<$lane>(self.0[0], weights.0[0], activations),
                            vfmaq_laneq_f16::<$lane>(self.0[1], weights.0[1], activations),
                        ]},)*
                        _ => unreachable!(),
                    }
                };
            }
            Self(by_lane!(0 1 2 3 4 5 6 7))
        }

        #[inline(always)]
        fn add_to(self, totals: &mut PanelSums) {
            for half in 0..2 {
                // SAFETY: a register is proof of its instructions, and there are eight totals for each.
                unsafe {
                    let (sums, lower) = (self.0[half], totals.0.as_mut_ptr().add(8 * half));
                    let upper = lower.add(4);
                    F32x4::load(lower).add(F32x4(vcvt_f32_f16(vget_low_f16(sums)))).store(lower);
                    F32x4::load(upper).add(F32x4(vcvt_high_f32_f16(sums))).store(upper);
                }
            }
        }
    }
}
