//! Rotary position embedding (RoPE): each pair of a head rotates by its token's angle for that pair.

use core::marker::PhantomData;

use super::walk::{self, Span, Stored};
use crate::generic::math::{Interleave, Math};
use crate::generic::target::Body;
use crate::inventory::Rotate;

/// The rotation of a block. A pair is two neighbours if `ADJACENT`, or else one element from each half.
pub(crate) struct Rotation<V, const ADJACENT: bool>(PhantomData<V>);

impl<V: Interleave, const ADJACENT: bool> Body for Rotation<V, ADJACENT> {
    type Job = Rotate;

    #[inline(always)]
    unsafe fn run(job: &Rotate, input: *const u8, _: *const u8, output: *mut u8) {
        let Rotate { pass, heads, pairs, angles, angle_strides } = *job;
        let whole = pairs - pairs % V::LANES;
        // SAFETY: the loops stay within the job's rows, heads and pairs.
        unsafe {
            for row in 0..pass.rows {
                // Tables of no pairs are empty, and nothing has checked their strides.
                let cos = angles[0].wrapping_byte_offset(angle_strides[0].wrapping_mul(row as isize));
                let sin = angles[1].wrapping_byte_offset(angle_strides[1].wrapping_mul(row as isize));
                let mut x = input.offset(pass.input.offset(row, 0)).cast::<f32>();
                let mut out = output.offset(pass.output.offset(row, 0)).cast::<f32>();
                for _ in 0..heads {
                    let mut pair = 0;
                    while pair < whole {
                        Self::rotate(x, [cos, sin], out, pairs, Span::whole(pair));
                        pair += V::LANES;
                    }
                    if whole < pairs {
                        Self::rotate(x, [cos, sin], out, pairs, Span::partial(whole, pairs % V::LANES));
                    }
                    if 2 * pairs < pass.cols && x != out {
                        walk::write::<V, _>(&Stored(x.add(2 * pairs)), out.add(2 * pairs), pass.cols - 2 * pairs);
                    }
                    (x, out) = (x.add(pass.cols), out.add(pass.cols));
                }
            }
        }
    }
}

impl<V: Interleave, const ADJACENT: bool> Rotation<V, ADJACENT> {
    /// Rotates a span of a head's pairs.
    #[inline(always)]
    unsafe fn rotate(x: *const f32, [cos, sin]: [*const f32; 2], output: *mut f32, pairs: usize, span: Span) {
        // SAFETY: the caller has these pairs, of which the angles have one element and the heads two.
        unsafe {
            let (cos, sin) = (span.load::<V>(cos), span.load::<V>(sin));
            if !ADJACENT {
                let [first, second] = rotated([span.load(x), span.load(x.add(pairs))], cos, sin);
                span.store(first, output);
                return span.store(second, output.add(pairs));
            }
            let elements = 2 * span.lanes::<V>();
            let low = Span::partial(2 * span.col, elements.min(V::LANES));
            let high = Span::partial(2 * span.col + V::LANES, elements.saturating_sub(V::LANES));
            let upper = if elements > V::LANES { high.load(x) } else { V::zero() };
            let [first, second] = rotated(low.load::<V>(x).deinterleave(upper), cos, sin);
            let [lower, upper] = first.interleave(second);
            low.store(lower, output);
            if elements > V::LANES {
                high.store(upper, output);
            }
        }
    }
}

/// Each product rounds on its own, as in the frameworks that models are trained in.
#[inline(always)]
fn rotated<V: Math>([first, second]: [V; 2], cos: V, sin: V) -> [V; 2] {
    [first.mul(cos).sub(second.mul(sin)), second.mul(cos).add(first.mul(sin))]
}
