//! [`Math`] in plain Rust.

use core::array::from_fn;

use super::{Interleave, Math};
use crate::generic::portable::Lanes;
use crate::generic::vector::Vector;

macro_rules! lanewise {
    ($($method:ident($a:ident $(, $b:ident)?) = $value:expr;)*) => {$(
        #[inline(always)]
        fn $method(self $(, $b: Self)?) -> Self {
            Self(from_fn(|lane| {
                let $a = self.0[lane];
                $(let $b = $b.0[lane];)?
                $value
            }))
        }
    )*};
}

impl<const N: usize> Math for Lanes<f32, N> {
    type Mask = [bool; N];

    lanewise! {
        sub(a, b) = a - b;
        div(a, b) = a / b;
        sqrt(a) = square_root(a);
        and(a, b) = f32::from_bits(a.to_bits() & b.to_bits());
        or(a, b) = f32::from_bits(a.to_bits() | b.to_bits());
        xor(a, b) = f32::from_bits(a.to_bits() ^ b.to_bits());
        low_bits_as_exponent(a) = f32::from_bits(a.to_bits() << 23);
        exponent_as_low_bits(a) = f32::from_bits(a.to_bits() >> 23);
    }

    #[inline(always)]
    fn less(self, other: Self) -> [bool; N] {
        from_fn(|lane| self.0[lane] < other.0[lane])
    }

    #[inline(always)]
    fn equal(self, other: Self) -> [bool; N] {
        from_fn(|lane| self.0[lane] == other.0[lane])
    }

    #[inline(always)]
    fn select(mask: [bool; N], yes: Self, no: Self) -> Self {
        Self(from_fn(|lane| if mask[lane] { yes.0[lane] } else { no.0[lane] }))
    }

    #[inline(always)]
    fn mask_bits(mask: [bool; N]) -> u32 {
        mask.into_iter().rev().fold(0, |bits, yes| bits << 1 | u32::from(yes))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

impl<const N: usize> Interleave for Lanes<f32, N> {
    #[inline(always)]
    fn deinterleave(self, next: Self) -> [Self; 2] {
        from_fn(|odd| Self(from_fn(|lane| [self, next][2 * lane / N].0[2 * lane % N + odd])))
    }

    /// All its lanes are one group.
    #[inline(always)]
    fn interleave(self, odd: Self) -> [Self; 2] {
        self.zip(odd)
    }
}

#[cfg(feature = "std")]
#[inline(always)]
fn square_root(x: f32) -> f32 {
    x.sqrt()
}

/// `core` has none. Newton's steps in `f64` come near enough to round as the instruction does.
#[cfg(not(feature = "std"))]
fn square_root(x: f32) -> f32 {
    if !(x > 0.0 && x.is_finite()) {
        return if x < 0.0 { f32::NAN } else { x };
    }
    let x = f64::from(x);
    let guess = f64::from_bits((x.to_bits() + 1f64.to_bits()) / 2);
    (0..5).fold(guess, |root, _| 0.5 * (root + x / root)) as f32
}
