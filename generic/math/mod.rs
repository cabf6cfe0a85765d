//! Elementary functions on vectors of `f32`.
//!
//! They are made only of operations that IEEE 754 defines exactly, so all vectors with a fused multiply-add give the
//! same bits. `docs/routines.md` states their error bounds.

mod activations;
mod bundle;
mod exp;
mod log;
mod portable;
mod scalar;
mod sine;

pub(crate) use self::activations::{clamped_swiglu, erf, gelu, gelu_tanh, sigmoid, silu, tanh};
pub(crate) use self::bundle::Bundle;
pub(crate) use self::exp::{Exponent, exp, exp_nonpositive, exp2_nonpositive};
pub(crate) use self::log::{ln, softplus};
pub(crate) use self::scalar::inverse_sqrt;
pub(crate) use self::sine::{MAX_ANGLE, reduced_angle, shifted_sine};
use super::vector::Vector;

/// What elementary functions and reductions need of a vector, beyond multiplying and adding.
pub(crate) trait Math: Vector<Scalar = f32> {
    /// A yes or a no for each lane.
    type Mask: Copy;

    fn sub(self, other: Self) -> Self;
    fn div(self, divisor: Self) -> Self;
    fn sqrt(self) -> Self;

    /// This and the next two work on the bits.
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Shifts each lane's low nine bits up to its sign and exponent.
    fn low_bits_as_exponent(self) -> Self;
    /// The inverse.
    fn exponent_as_low_bits(self) -> Self;

    /// No where either is NaN.
    fn less(self, other: Self) -> Self::Mask;
    /// No where either is NaN.
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    /// A bit for each lane, the first lane's lowest.
    fn mask_bits(mask: Self::Mask) -> u32;

    /// The greatest of the lanes, none of which is NaN.
    fn max_lane(self) -> f32;

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: `self` is proof of the instructions.
        unsafe { Self::splat(value) }
    }

    #[inline(always)]
    fn first_lane(self) -> f32 {
        // SAFETY: a vector is an array of its lanes.
        unsafe { (&raw const self).cast::<f32>().read() }
    }

    /// Held between two bounds that are not NaN. NaN stays NaN.
    #[inline(always)]
    fn within(self, [least, greatest]: [f32; 2]) -> Self {
        self.at_least(self.constant(least)).at_most(self.constant(greatest))
    }

    /// The greater of each lane and another's. Lanes of `other` that are NaN are passed over.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(self.less(other), other, self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(self.constant(f32::from_bits(u32::MAX >> 1)))
    }

    /// The greater of each lane and another's, or NaN if either is.
    #[inline(always)]
    fn max_or_nan(self, other: Self) -> Self {
        Self::select(other.equal(other), self.at_least(other), other)
    }

    /// The lesser of each lane and another's, or NaN if either is.
    #[inline(always)]
    fn min_or_nan(self, other: Self) -> Self {
        Self::select(other.equal(other), self.at_most(other), other)
    }

    /// A magnitude, with another's sign.
    #[inline(always)]
    fn with_sign_of(self, other: Self) -> Self {
        self.or(other.and(self.constant(-0.0)))
    }

    /// Zero where the mask says yes, whatever was there.
    #[inline(always)]
    fn zero_where(self, mask: Self::Mask) -> Self {
        Self::select(mask, self.constant(0.0), self)
    }

    #[inline(always)]
    fn nan_as_zero(self) -> Self {
        Self::select(self.equal(self), self, self.constant(0.0))
    }

    /// Its first `count` lanes, and then the other's.
    #[inline(always)]
    fn first_or(self, count: usize, other: Self) -> Self {
        Self::select(self.lane_numbers().less(self.constant(count as i32 as f32)), self, other)
    }

    /// 0, 1, 2 and so on.
    #[inline(always)]
    fn lane_numbers(self) -> Self {
        const NUMBERS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        assert!(Self::LANES <= NUMBERS.len());
        // SAFETY: `self` is proof of the instructions, and there is a number for each lane.
        unsafe { Self::load(NUMBERS.as_ptr()) }
    }

    /// Times two to a power from -126 to 127.
    #[inline(always)]
    fn scaled(self, exponent: Exponent<Self>) -> Self {
        self.mul(exponent.power())
    }

    /// A value near 1 times two to a power from -240 to 240, rounded once.
    #[inline(always)]
    fn scaled_far(self, exponent: Exponent<Self>) -> Self {
        let [first, second] = exponent.halves();
        self.scaled(first).scaled(second)
    }

    /// The polynomial with these coefficients, the constant first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.constant(coefficients[N - 1]);
        for power in 1..N {
            value = value.mul_add(self, self.constant(coefficients[N - 1 - power]));
        }
        value
    }
}

/// Vectors whose lanes can be dealt out in turn.
pub(crate) trait Interleave: Math {
    /// The even lanes of this vector and the next, and the odd ones.
    fn deinterleave(self, next: Self) -> [Self; 2];
    /// The inverse.
    fn interleave(self, odd: Self) -> [Self; 2];
}
