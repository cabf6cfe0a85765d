//! 128-bit vectors of `f32`.

use core::arch::wasm32::*;

use crate::generic::vector::Vector;

#[derive(Clone, Copy)]
pub(super) struct F32x4(pub v128);

/// Methods that are one instruction on two registers.
macro_rules! binary {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            Self($intrinsic(self.0, other.0))
        }
    )*};
}
pub(super) use binary;

impl Vector for F32x4 {
    type Scalar = f32;
    type Narrow = Self;
    const LANES: usize = 4;
    /// A relaxed multiply-add may round once, but no body may count on it.
    const FUSED: bool = false;
    const LOADS_FIRST: bool = true;

    // `pmax` and `pmin` keep their first operand unless the second beats it, which is one instruction on x86.
    binary! { add: f32x4_add, mul: f32x4_mul, at_least: f32x4_pmax, at_most: f32x4_pmin }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(f32x4_splat(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { v128_load(from.cast()) })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: each arm reads just `count` lanes.
        unsafe {
            match count {
                1 => Self(v128_load32_zero(from.cast())),
                2 => Self(v128_load64_zero(from.cast())),
                3 => Self(v128_load32_lane::<2>(v128_load64_zero(from.cast()), from.add(2).cast())),
                _ => Self::load(from),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { v128_store(to.cast(), self.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: each arm writes just `count` lanes.
        unsafe {
            match count {
                1 => to.write(f32x4_extract_lane::<0>(self.0)),
                2 | 3 => {
                    to.cast::<u64>().write_unaligned(u64x2_extract_lane::<0>(self.0));
                    if count == 3 {
                        to.add(2).write(f32x4_extract_lane::<2>(self.0));
                    }
                }
                _ => self.store(to),
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        #[cfg(target_feature = "relaxed-simd")]
        return Self(f32x4_relaxed_madd(self.0, factor.0, addend.0));
        #[cfg(not(target_feature = "relaxed-simd"))]
        self.mul(factor).add(addend)
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        [Self(i32x4_shuffle::<0, 4, 1, 5>(self.0, other.0)), Self(i32x4_shuffle::<2, 6, 3, 7>(self.0, other.0))]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [first, second] = self.add(self.upper_half()).lower_half();
        first + second
    }
}

impl F32x4 {
    /// Lanes 2 and 3, twice.
    #[inline(always)]
    pub fn upper_half(self) -> Self {
        Self(i32x4_shuffle::<2, 3, 2, 3>(self.0, self.0))
    }

    #[inline(always)]
    pub fn lower_half(self) -> [f32; 2] {
        [f32x4_extract_lane::<0>(self.0), f32x4_extract_lane::<1>(self.0)]
    }
}

/// Whether [`Vector::mul_add`] rounds once on this engine: only then does (1 + ε)(1 - ε) differ from 1.
#[cfg(feature = "std")]
pub(super) fn fuses() -> bool {
    let [above, below, minus_one] =
        [1.0 + f32::EPSILON, 1.0 - f32::EPSILON, -1.0].map(|value| F32x4(f32x4_splat(core::hint::black_box(value))));
    above.mul_add(below, minus_one).sum() != 0.0
}
