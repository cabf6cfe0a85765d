//! Activations. Multipliers are scarcer than adders and dividers, so each is a ratio of short polynomials.

use core::f32::consts::LOG2_E;

use super::{Exponent, Math};

/// With `N, D = E ± r`, eʳ is `N / D` if `E` is r coth(r / 2). This is that, in r², within ±ln 2 / 2.
const EVEN_PART: [f32; 3] = [2.0, 0.16666618, -0.002766011];

/// The argument at which the exponent of e⁻ˣ is 128, whose power is infinite.
const SIGMOID_VANISHES: f32 = -88.7;
/// An argument at which the sigmoid rounds to 1.
const SIGMOID_SATURATES: f32 = 20.0;

/// 1 / (1 + e⁻ˣ), for an `x` within those two. It is `D / (D + 2ⁿ N)`, which takes one division for both.
#[inline(always)]
fn bounded_sigmoid<V: Math>(x: V) -> V {
    let exponent = Exponent::nearest(x, -LOG2_E);
    let minus_r = exponent.short_remainder(x, -1.0);
    let even = minus_r.mul(minus_r).polynomial(EVEN_PART);
    let (numerator, denominator) = (even.sub(minus_r), even.add(minus_r));
    denominator.div(numerator.mul_add(exponent.power(), denominator))
}

/// 1 / (1 + e⁻ˣ).
#[inline(always)]
pub(crate) fn sigmoid<V: Math>(x: V) -> V {
    bounded_sigmoid(x.at_least(x.constant(SIGMOID_VANISHES)).at_most(x.constant(SIGMOID_SATURATES)))
}

/// x times its sigmoid.
#[inline(always)]
pub(crate) fn silu<V: Math>(x: V) -> V {
    let x = x.at_least(x.constant(SIGMOID_VANISHES));
    x.mul(bounded_sigmoid(x.at_most(x.constant(SIGMOID_SATURATES))))
}

/// g σ(alpha g) (u + 1), where g is the gate held under the limit, and u is `up` held within it on both sides.
#[inline(always)]
pub(crate) fn clamped_swiglu<V: Math>(gate: V, up: V, alpha: V, limit: V) -> V {
    // A finite gate times a vanishing sigmoid is 0, where minus infinity would give NaN.
    let gate = gate.at_least(gate.constant(f32::MIN)).at_most(limit);
    let up = up.at_least(limit.xor(limit.constant(-0.0))).at_most(limit);
    gate.mul(sigmoid(gate.mul(alpha))).mul(up.add(up.constant(1.0)))
}

/// x (1 + tanh u) / 2, with u = √(2 / π) (x + 0.044715 x³). That is x times the sigmoid of 2u.
#[inline(always)]
pub(crate) fn gelu_tanh<V: Math>(x: V) -> V {
    const FACTOR: f64 = core::f64::consts::FRAC_2_SQRT_PI * core::f64::consts::SQRT_2;
    /// Where 2u is [`SIGMOID_VANISHES`].
    const VANISHES: f32 = -10.06;
    let x = x.at_least(x.constant(VANISHES));
    let twice_u = x.mul(x.mul(x).polynomial([FACTOR as f32, (FACTOR * 0.044715) as f32]));
    x.mul(bounded_sigmoid(twice_u.at_most(x.constant(SIGMOID_SATURATES))))
}

/// With |x| = n ln 2 / 2 + r and h = (2ⁿ - 1) / 2, tanh |x| is `(h N + r) / (h N + E)`. Nothing cancels near 0.
#[inline(always)]
pub(crate) fn tanh<V: Math>(x: V) -> V {
    /// [`EVEN_PART`] at 2r, halved.
    const EVEN: [f32; 3] = [EVEN_PART[0] / 2.0, EVEN_PART[1] * 2.0, EVEN_PART[2] * 8.0];
    let magnitude = x.abs().at_most(x.constant(SIGMOID_SATURATES / 2.0));
    let exponent = Exponent::nearest(magnitude, 2.0 * LOG2_E);
    let r = exponent.short_remainder(magnitude, 0.5);
    let even = r.mul(r).polynomial(EVEN);
    let (h, numerator) = (exponent.power().mul_add(x.constant(0.5), x.constant(-0.5)), even.add(r));
    h.mul_add(numerator, r).div(h.mul_add(numerator, even)).with_sign_of(x)
}

/// The minimax ratio, in relative error, of x P(x²) to Q(x²).
#[inline(always)]
pub(crate) fn erf<V: Math>(x: V) -> V {
    const P: [f32; 6] = [29622.809, 4998.669, 1384.7894, 98.857635, 7.4788895, 0.05381961];
    const Q: [f32; 6] = [26252.531, 13180.783, 2995.6597, 392.98117, 30.519625, 1.0];
    const ROUNDS_TO_ONE: f32 = 3.92;
    let (magnitude, square, one) = (x.abs(), x.mul(x), x.constant(1.0));
    let ratio = magnitude.mul(square.polynomial(P)).div(square.polynomial(Q));
    V::select(x.constant(ROUNDS_TO_ONE).less(magnitude), one, ratio.at_most(one)).with_sign_of(x)
}

/// x Φ(x), which is max(x, 0) - |x| Φ(-|x|). The fourth root of that tail is near a ratio of low degree.
#[inline(always)]
pub(crate) fn gelu<V: Math>(x: V) -> V {
    /// In -|x|. The fit is closer beyond 3.7, where an error of the usual size would show in `f16`.
    const P: [f32; 3] = [-2620.6377, -748.00977, -54.860096];
    const Q: [f32; 6] = [-3116.4814, -267.9077, -197.93974, 6.0579367, -0.49212912, 1.0];
    const TAIL_VANISHES: f32 = -5.5;
    let (negative, positive) = (x.or(x.constant(-0.0)), x.at_least(x.constant(0.0)));
    let root = negative.polynomial(P).div(negative.polynomial(Q));
    let square = root.mul(root);
    V::select(negative.less(x.constant(TAIL_VANISHES)), positive, square.mul(square).mul_add(negative, positive))
}
