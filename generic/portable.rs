//! A vector in plain Rust, which compilers map to whatever registers the target has.

use core::array::from_fn;

use super::vector::Vector;
use crate::types::Float;

/// One 16-byte group of lanes; or more, for kernels that never shuffle.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<T, const N: usize>(pub [T; N]);

impl<T: Float, const N: usize> Vector for Lanes<T, N> {
    type Scalar = T;
    type Narrow = Self;
    const LANES: usize = N;
    /// Without the instruction, a fused multiply-add is a slow library call.
    const FUSED: bool = false;
    const EMULATED: bool = true;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller has N elements there.
        Self(unsafe { from.cast::<[T; N]>().read() })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        if const { N > 4 } {
            let mut lanes = [T::zero(); N];
            // SAFETY: the caller has `count` elements there. A branch for each of so many lanes would be much code.
            unsafe { lanes.as_mut_ptr().copy_from_nonoverlapping(from, count.min(N)) };
            return Self(lanes);
        }
        // SAFETY: the caller has `count` elements there.
        Self(from_fn(|lane| if lane < count { unsafe { from.add(lane).read() } } else { T::zero() }))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the caller has room for N elements there.
        unsafe { to.cast::<[T; N]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        for lane in 0..N {
            if lane < count {
                // SAFETY: the caller has room for `count` elements there.
                unsafe { to.add(lane).write(self.0[lane]) }
            }
        }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul(factor).add(addend)
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] < bound.0[lane] { bound.0[lane] } else { self.0[lane] }))
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] > bound.0[lane] { bound.0[lane] } else { self.0[lane] }))
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        from_fn(|half| Self(from_fn(|lane| [self, other][lane % 2].0[(half * N + lane) / 2])))
    }

    #[inline(always)]
    fn sum(mut self) -> T {
        let mut half = N / 2;
        while half > 0 {
            for lane in 0..half {
                self.0[lane] = self.0[lane] + self.0[lane + half];
            }
            half /= 2;
        }
        self.0[0]
    }
}
