//! How the taps of a window become one value.

use crate::generic::math::Math;
use crate::inventory::Ending;

pub(crate) trait Fold {
    /// The value of no taps, and a tap that changes no value.
    const NEUTRAL: f32 = 0.0;
    const WEIGHTED: bool = false;
    /// Whether it ends by dividing by the number of taps.
    const COUNTS: bool = false;

    fn step<V: Math>(folded: V, x: V, weight: V) -> V;

    /// The operand is a bias, or the number of taps.
    #[inline(always)]
    fn finish<V: Math>(folded: V, _ending: &Ending, _operand: V) -> V {
        folded
    }

    /// The weights of `lanes` channels, or their biases: zeros if the fold takes none.
    #[inline(always)]
    unsafe fn load<V: Math>(from: *const f32, lanes: usize) -> V {
        // SAFETY: the caller has the values, if the fold takes any.
        unsafe { if Self::WEIGHTED { V::load_first(from, lanes) } else { V::zero() } }
    }

    /// The biases of `lanes` channels.
    #[inline(always)]
    unsafe fn bias<V: Math>(ending: &Ending, channel: usize, lanes: usize) -> V {
        // SAFETY: the caller's channels are the job's.
        unsafe { if ending.bias.is_null() { V::zero() } else { Self::load(ending.bias.wrapping_add(channel), lanes) } }
    }
}

pub(crate) struct Weighted;
pub(crate) struct Maximum;
pub(crate) struct Average;

impl Fold for Weighted {
    const WEIGHTED: bool = true;

    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, weight: V) -> V {
        x.mul_add(weight, sum)
    }

    #[inline(always)]
    fn finish<V: Math>(sum: V, ending: &Ending, bias: V) -> V {
        sum.add(bias).within(ending.bounds)
    }
}

impl Fold for Maximum {
    const NEUTRAL: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn step<V: Math>(greatest: V, x: V, _: V) -> V {
        greatest.max_or_nan(x)
    }
}

impl Fold for Average {
    const COUNTS: bool = true;

    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, _: V) -> V {
        sum.add(x)
    }

    #[inline(always)]
    fn finish<V: Math>(sum: V, _: &Ending, taps: V) -> V {
        sum.div(taps)
    }
}
