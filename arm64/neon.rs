//! 128-bit vectors, with NEON.

use core::arch::aarch64::*;
use core::arch::asm;

use crate::generic::vector::Vector;

#[derive(Clone, Copy)]
pub(super) struct F32x4(pub float32x4_t);

#[derive(Clone, Copy)]
pub(super) struct F64x2(pub float64x2_t);

/// Stable Rust has no intrinsic for this.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
}

/// The methods of [`Vector`] that are one instruction, given their intrinsics.
macro_rules! single_instructions {
    ($splat:ident, $load:ident, $store:ident, $add:ident, $mul:ident, $fma:ident, $max:ident, $min:ident, $low:ident, $high:ident) => {
        const FUSED: bool = true;
        const BY_LANE: bool = true;

        plain_instructions!($splat, $load, $store, $add, $mul, $low, $high);

        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: a vector is proof of its instructions.
            Self(unsafe { $fma(addend.0, self.0, factor.0) })
        }

        #[inline(always)]
        fn at_least(self, bound: Self) -> Self {
            // SAFETY: a vector is proof of its instructions. `fmax` passes NaN on, where `fmaxnm` would not.
            Self(unsafe { $max(self.0, bound.0) })
        }

        #[inline(always)]
        fn at_most(self, bound: Self) -> Self {
            // SAFETY: as above.
            Self(unsafe { $min(self.0, bound.0) })
        }

        #[inline(always)]
        fn prefetch(address: *const u8) {
            prefetch(address);
        }
    };
}

impl Vector for F32x4 {
    type Scalar = f32;
    type Narrow = Self;
    const LANES: usize = 4;

    single_instructions!(
        vdupq_n_f32,
        vld1q_f32,
        vst1q_f32,
        vaddq_f32,
        vmulq_f32,
        vfmaq_f32,
        vmaxq_f32,
        vminq_f32,
        vzip1q_f32,
        vzip2q_f32
    );

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        unsafe {
            match count {
                4 => Self::load(from),
                1 => Self(vld1q_lane_f32::<0>(from, vdupq_n_f32(0.0))),
                _ => {
                    let pair = vcombine_f32(vld1_f32(from), vdup_n_f32(0.0));
                    Self(if count == 2 { pair } else { vld1q_lane_f32::<2>(from.add(2), pair) })
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe {
            match count {
                4 => self.store(to),
                1 => vst1q_lane_f32::<0>(to, self.0),
                _ => {
                    vst1_f32(to, vget_low_f32(self.0));
                    if count == 3 {
                        vst1q_lane_f32::<2>(to.add(2), self.0);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector is proof of its instructions. `vaddvq_f32` would add neighbours first, for other bits.
        unsafe { vpadds_f32(vadd_f32(vget_low_f32(self.0), vget_high_f32(self.0))) }
    }
}

impl Vector for F64x2 {
    type Scalar = f64;
    type Narrow = Self;
    const LANES: usize = 2;

    single_instructions!(
        vdupq_n_f64,
        vld1q_f64,
        vst1q_f64,
        vaddq_f64,
        vmulq_f64,
        vfmaq_f64,
        vmaxq_f64,
        vminq_f64,
        vzip1q_f64,
        vzip2q_f64
    );

    #[inline(always)]
    unsafe fn load_first(from: *const f64, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        unsafe { if count == 2 { Self::load(from) } else { Self(vld1q_lane_f64::<0>(from, vdupq_n_f64(0.0))) } }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f64, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe { if count == 2 { self.store(to) } else { vst1q_lane_f64::<0>(to, self.0) } }
    }

    #[inline(always)]
    fn sum(self) -> f64 {
        // SAFETY: a vector is proof of its instructions.
        unsafe { vpaddd_f64(self.0) }
    }
}
