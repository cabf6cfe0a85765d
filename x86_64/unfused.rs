//! Vectors for CPUs that have no fused multiply-add.

use crate::generic::math::Bundle;
use crate::generic::vector::Vector;

/// One depth of a panel. As a single vector it needs no code for narrower edges, which these old CPUs are not worth.
pub(super) type Sse2Line = Bundle<Unfused<super::sse::F32x4>, 4>;
pub(super) type AvxLine = Bundle<Unfused<super::avx2::F32x8>, 2>;

/// A vector that multiplies and then adds. Of the rest, kernels on panels use nothing newer than its width.
#[derive(Clone, Copy)]
pub(super) struct Unfused<V>(V);

macro_rules! forward {
    ($($method:ident($($operand:ident)?)),*) => {$(
        #[inline(always)]
        fn $method(self $(, $operand: Self)?) -> Self {
            Self(self.0.$method($($operand.0)?))
        }
    )*};
}

impl<V: Vector<Scalar = f32>> Vector for Unfused<V> {
    type Scalar = f32;
    type Narrow = Self;
    const LANES: usize = V::LANES;
    const FUSED: bool = false;

    forward!(add(other), mul(other), at_least(bound), at_most(bound), settled());

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul(factor).add(addend)
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller's promises are the same.
        Self(unsafe { V::splat(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: as above.
        Self(unsafe { V::load(from) })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: as above.
        Self(unsafe { V::load_first(from, count) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: as above.
        unsafe { self.0.store(to) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: as above.
        unsafe { self.0.store_first(to, count) }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        self.0.zip(other.0).map(Self)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.sum()
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        V::prefetch(address);
    }
}
