//! The natural logarithm, by the series of atanh: with s = f / (2 + f), ln(1 + f) is 2s + 2s³/3 + 2s⁵/5 and so on.

use core::f32::consts::SQRT_2;

use super::exp::LN_2_PARTS;
use super::{Math, exp};

/// ln(1 + f), from `TERMS` terms of the series after its first. That one is written as `f - s f`, so that the largest
/// part of the result is exact.
#[inline(always)]
fn ln_1p<V: Math, const TERMS: usize>(f: V) -> V {
    let minus_s = f.div(f.constant(-2.0).sub(f));
    let square = minus_s.mul(minus_s);
    let minus_rest = square.polynomial::<TERMS>(core::array::from_fn(|term| -2.0 / (2 * term + 3) as f32));
    minus_s.mul_add(square.mul_add(minus_rest, f), f)
}

/// ln x of any `x`, subnormal ones included.
#[inline(always)]
pub(crate) fn ln<V: Math>(x: V) -> V {
    /// Its last place counts in ones, so an integer in its low bits adds to it.
    const UNITS: f32 = (1 << 23) as f32;
    let (zero, one, is_subnormal) = (x.constant(0.0), x.constant(1.0), x.less(x.constant(f32::MIN_POSITIVE)));
    let normal = V::select(is_subnormal, x.mul(x.constant(UNITS)), x);
    let bias = V::select(is_subnormal, x.constant(UNITS + 127.0 + 23.0), x.constant(UNITS + 127.0));
    let exponent = normal.exponent_as_low_bits().or(x.constant(UNITS)).sub(bias);
    let mantissa = normal.and(x.constant(f32::from_bits((1 << 23) - 1))).or(one);

    // The series is shortest for a mantissa that is centred on 1.
    let is_high = x.constant(SQRT_2).less(mantissa);
    let exponent = V::select(is_high, exponent.add(one), exponent);
    let rest = ln_1p::<V, 4>(V::select(is_high, mantissa.mul(x.constant(0.5)), mantissa).sub(one));
    let [high, low] = LN_2_PARTS;
    let finite = exponent.mul_add(x.constant(high), exponent.mul_add(x.constant(low), rest));

    let positive = V::select(x.less(x.constant(f32::INFINITY)), finite, x);
    V::select(x.less(zero), x.constant(f32::NAN), V::select(x.equal(zero), x.constant(f32::NEG_INFINITY), positive))
}

/// ln(1 + eˣ), which is max(x, 0) + ln(1 + e^-|x|). That neither overflows, nor loses a small result.
#[inline(always)]
pub(crate) fn softplus<V: Math>(x: V) -> V {
    x.at_least(x.constant(0.0)).add(ln_1p::<V, 7>(exp(x.or(x.constant(-0.0)))))
}
