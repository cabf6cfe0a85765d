//! Sums along several vectors at once.

use crate::generic::math::Math;
use crate::inventory::Attend;

/// Cuts two vectors into runs of `2 * half` lanes, and adds the upper half of each run to its lower.
///
/// It is written lane by lane, from which compilers make two shuffles and an addition.
#[inline(always)]
pub(super) fn fold<V: Math>(a: V, b: V, half: usize) -> V {
    let (mut lower, mut upper) = (a, b);
    macro_rules! by_lane {
        ($($lane:literal)*) => {$(
            if const { $lane < V::LANES } {
                let from = $lane / half * 2 * half + $lane % half;
                let source = if from < V::LANES { &raw const a } else { &raw const b }.cast::<f32>();
                // SAFETY: a vector is an array of its lanes, and no run lies in both.
                unsafe {
                    (&raw mut lower).cast::<f32>().add($lane).write(source.add(from % V::LANES).read());
                    (&raw mut upper).cast::<f32>().add($lane).write(source.add(from % V::LANES + half).read());
                }
            }
        )*};
    }
    by_lane!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    lower.add(upper)
}

/// Takes the 16 partial sums of each of `LANES / 4` keys down to four, in the same order on every instruction set.
#[inline(always)]
pub(super) fn to_quads<V: Math>([a, b, c, d]: [V; 4]) -> V {
    match V::LANES {
        4 => a.add(c).add(b.add(d)),
        8 => fold(a.add(b), c.add(d), 4),
        _ => fold(fold(a, b, 8), fold(c, d, 8), 4),
    }
}

/// Takes the four partial sums of each of `LANES` keys down to one.
#[inline(always)]
pub(super) fn from_quads<V: Math>([a, b, c, d]: [V; 4]) -> V {
    fold(fold(a, b, 2), fold(c, d, 2), 1)
}

/// The sum of 16 floats, in the same order as the two above.
#[inline(always)]
pub(super) unsafe fn total<V: Math>(from: *const f32) -> f32 {
    const { assert!(Attend::LANES == 16) };
    // SAFETY: each arm reads just the 16.
    unsafe {
        match V::LANES {
            4 => to_quads([V::load(from), V::load(from.add(4)), V::load(from.add(8)), V::load(from.add(12))]),
            8 => V::load(from).add(V::load(from.add(8))),
            _ => V::load(from),
        }
        .sum()
    }
}
