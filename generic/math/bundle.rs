//! Several vectors as one. Code on a bundle interleaves their chains, so that none waits on its own latency.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::mem::MaybeUninit;

use super::{Exponent, Math};
use crate::generic::vector::Vector;

#[derive(Clone, Copy)]
pub(crate) struct Bundle<V, const N: usize>(pub [V; N]);

/// An array with a value for each part. `array::from_fn` would take a closure, and lose the target's features.
macro_rules! parts {
    ($part:ident => $value:expr) => {{
        let mut parts = [MaybeUninit::uninit(); N];
        for $part in 0..N {
            parts[$part] = MaybeUninit::new($value);
        }
        // SAFETY: each has been written.
        #[allow(unused_unsafe)]
        let parts: [_; N] = unsafe { assume_written(parts) };
        parts
    }};
}

#[inline(always)]
unsafe fn assume_written<T: Copy, const N: usize>(parts: [MaybeUninit<T>; N]) -> [T; N] {
    // SAFETY: the caller has written them all.
    unsafe { parts.as_ptr().cast::<[T; N]>().read() }
}

/// Methods that work part by part.
macro_rules! partwise {
    ($($method:ident($($operand:ident),*)),*) => {$(
        #[inline(always)]
        fn $method(self $(, $operand: Self)*) -> Self {
            Self(parts!(part => self.0[part].$method($($operand.0[part]),*)))
        }
    )*};
}

impl<V: Vector, const N: usize> Vector for Bundle<V, N> {
    type Scalar = V::Scalar;
    type Narrow = V::Narrow;
    const LANES: usize = N * V::LANES;
    const FUSED: bool = V::FUSED;

    partwise!(add(other), mul(other), mul_add(factor, addend), at_least(bound), at_most(bound), settled());

    #[inline(always)]
    unsafe fn splat(value: V::Scalar) -> Self {
        // SAFETY: the caller vouches for the CPU.
        Self([unsafe { V::splat(value) }; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const V::Scalar) -> Self {
        // SAFETY: the caller has all the lanes there.
        unsafe { Self(parts!(part => V::load(from.add(part * V::LANES)))) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const V::Scalar, count: usize) -> Self {
        // SAFETY: each part reads just its share of `count`.
        unsafe {
            Self(parts!(part => match count.saturating_sub(part * V::LANES) {
                0 => V::zero(),
                left => V::load_first(from.add(part * V::LANES), left.min(V::LANES)),
            }))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut V::Scalar) {
        for part in 0..N {
            // SAFETY: the caller has room for all the lanes there.
            unsafe { self.0[part].store(to.add(part * V::LANES)) }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut V::Scalar, count: usize) {
        for part in 0..count.div_ceil(V::LANES) {
            // SAFETY: each part writes just its share of `count`.
            unsafe { self.0[part].store_first(to.add(part * V::LANES), (count - part * V::LANES).min(V::LANES)) }
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        let zipped = parts!(part => self.0[part].zip(other.0[part]));
        [Self(parts!(part => zipped[part][0])), Self(parts!(part => zipped[part][1]))]
    }

    #[inline(always)]
    fn sum(mut self) -> V::Scalar {
        for level in 1..=N.ilog2() {
            for part in 0..N >> level {
                self.0[part] = self.0[part].add(self.0[part + (N >> level)]);
            }
        }
        self.0[0].sum()
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        V::prefetch(address);
    }
}

impl<V: Math, const N: usize> Math for Bundle<V, N> {
    type Mask = [V::Mask; N];

    partwise!(sub(other), div(divisor), sqrt(), and(other), or(other), xor(other), max(other));
    partwise!(low_bits_as_exponent(), exponent_as_low_bits());

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        parts!(part => self.0[part].less(other.0[part]))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        parts!(part => self.0[part].equal(other.0[part]))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        Self(parts!(part => V::select(mask[part], yes.0[part], no.0[part])))
    }

    #[inline(always)]
    fn zero_where(self, mask: Self::Mask) -> Self {
        Self(parts!(part => self.0[part].zero_where(mask[part])))
    }

    #[inline(always)]
    fn mask_bits(mask: Self::Mask) -> u32 {
        assert!(Self::LANES <= u32::BITS as usize);
        let mut bits = 0;
        for part in 0..N {
            bits |= V::mask_bits(mask[part]) << (part * V::LANES);
        }
        bits
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        let mut greatest = self.0[0];
        for part in 1..N {
            greatest = greatest.max(self.0[part]);
        }
        greatest.max_lane()
    }

    #[inline(always)]
    fn scaled(self, exponent: Exponent<Self>) -> Self {
        Self(parts!(part => self.0[part].scaled(exponent.part(part))))
    }

    #[inline(always)]
    fn scaled_far(self, exponent: Exponent<Self>) -> Self {
        Self(parts!(part => self.0[part].scaled_far(exponent.part(part))))
    }
}

impl<V: Math, const N: usize> Exponent<Bundle<V, N>> {
    #[inline(always)]
    fn part(self, part: usize) -> Exponent<V> {
        Exponent { value: self.value.0[part], biased: self.biased.0[part] }
    }
}
