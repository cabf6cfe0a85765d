//! Functions of one `f64` that `core` lacks. They take only IEEE 754's basic operations, so all CPUs agree on them.

/// `1 / sqrt(x)` of an `x` that is neither negative nor subnormal, by Newton's method.
pub(crate) fn inverse_sqrt(x: f64) -> f64 {
    if !x.is_normal() {
        return 1.0 / x;
    }
    // Halving and negating the exponent comes within a tenth, and each step doubles the digits that are right.
    let guess = f64::from_bits((3 * 1f64.to_bits() - x.to_bits()) / 2);
    (0..5).fold(guess, |root, _| root * (1.5 - 0.5 * x * root * root))
}
