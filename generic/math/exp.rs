//! The exponential: a power of two, times a polynomial in what is left of the argument.

use core::f32::consts::{LN_2, LOG2_E};

use super::Math;
use crate::generic::ROUNDER;

/// Adding it rounds to an integer, and leaves that in the low bits with the bias of a float's exponent.
const BIAS: f32 = ROUNDER + 127.0;

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
pub(super) const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (core::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// The minimax polynomials, in relative error, of eˣ within ±ln 2 / 2 and of 2ˣ within ±1/2. Both are 1 at 0.
const EXP: [f32; 6] = [1.0, 0.9999997, 0.49999148, 0.1666765, 0.04189816, 0.008289484];
#[allow(clippy::approx_constant, reason = "it is fitted, and only near ln 2")]
const EXP2: [f32; 6] = [1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269405];

/// An integer in each lane, in both forms that instruction sets scale by.
#[derive(Clone, Copy)]
pub(crate) struct Exponent<V> {
    pub value: V,
    /// The value plus [`BIAS`].
    pub(super) biased: V,
}

impl<V: Math> Exponent<V> {
    #[inline(always)]
    fn from_biased(biased: V) -> Self {
        Self { value: biased.sub(biased.constant(BIAS)), biased }
    }

    /// The nearest to `x * factor`.
    #[inline(always)]
    pub(super) fn nearest(x: V, factor: f32) -> Self {
        Self::from_biased(x.mul_add(x.constant(factor), x.constant(BIAS)))
    }

    #[inline(always)]
    pub(super) fn power(self) -> V {
        self.biased.low_bits_as_exponent()
    }

    /// Two that add up to it.
    #[inline(always)]
    pub(super) fn halves(self) -> [Self; 2] {
        let half = Self::nearest(self.value, 0.5);
        [half, Self::from_biased(self.biased.sub(half.value))]
    }

    /// `x` less this many steps of `unit` times ln 2, where `unit` is a power of two of either sign.
    #[inline(always)]
    fn remainder(self, x: V, unit: f32) -> V {
        let [high, low] = LN_2_PARTS;
        self.value.mul_add(x.constant(-unit * low), self.value.mul_add(x.constant(-unit * high), x))
    }

    /// The same in one fused step, which is off by 2⁻²⁸ of `x`.
    #[inline(always)]
    pub(super) fn short_remainder(self, x: V, unit: f32) -> V {
        if V::FUSED { self.value.mul_add(x.constant(-unit * LN_2), x) } else { self.remainder(x, unit) }
    }
}

/// eˣ of any `x`, subnormal results included.
#[inline(always)]
pub(crate) fn exp<V: Math>(x: V) -> V {
    let x = x.at_least(x.constant(-105.0)).at_most(x.constant(89.0));
    let exponent = Exponent::nearest(x, LOG2_E);
    exponent.remainder(x, 1.0).polynomial(EXP).scaled_far(exponent)
}

/// eˣ of an `x` that is at most 0, or NaN. It is 0 below -87, and so never subnormal.
///
/// It takes ln 2 in one part, which costs less accuracy than the subtraction that made `x` did. It holds up to 88 too.
#[inline(always)]
pub(crate) fn exp_nonpositive<V: Math>(x: V) -> V {
    let exponent = Exponent::nearest(x, LOG2_E);
    exponent.short_remainder(x, 1.0).polynomial(EXP).scaled(exponent).zero_where(x.less(x.constant(-87.0)))
}

/// 2ˣ of an `x` that is at most 0, or NaN. It is 0 below -125. The cheapest, where a scale can take in log₂ e.
#[inline(always)]
pub(crate) fn exp2_nonpositive<V: Math>(x: V) -> V {
    let exponent = Exponent::from_biased(x.add(x.constant(BIAS)));
    x.sub(exponent.value).polynomial(EXP2).scaled(exponent).zero_where(x.less(x.constant(-125.0)))
}
