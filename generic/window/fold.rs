//! How the taps of a window become one value.

use core::marker::PhantomData;

use crate::generic::math::Math;
use crate::inventory::PostOps;

pub(crate) trait Fold: Copy {
    /// The value of no taps, and a tap that changes no value.
    const NEUTRAL: f32 = 0.0;
    const WEIGHTED: bool = false;
    /// Whether it ends by dividing by the number of taps.
    const COUNTS: bool = false;
    /// Whether the order of its taps changes no result.
    const IN_ANY_ORDER: bool = false;

    fn step<V: Math>(folded: V, x: V, weight: V) -> V;

    /// The operand is a bias, or the number of taps.
    fn finish<V: Math>(folded: V, post_ops: &PostOps, operand: V) -> V;

    /// The weights of `lanes` channels, or their biases: zeros if the fold takes none.
    #[inline(always)]
    unsafe fn load<V: Math>(from: *const f32, lanes: usize) -> V {
        // SAFETY: the caller has the values, if the fold takes any.
        unsafe { if Self::WEIGHTED { V::load_first(from, lanes) } else { V::zero() } }
    }

    /// The biases of `lanes` channels.
    #[inline(always)]
    unsafe fn bias<V: Math>(post_ops: &PostOps, channel: usize, lanes: usize) -> V {
        // SAFETY: the caller's channels are the job's.
        unsafe {
            if post_ops.bias.is_null() { V::zero() } else { Self::load(post_ops.bias.wrapping_add(channel), lanes) }
        }
    }
}

/// The square windows of a column that have begun and not ended, from the top. Each starts `STEP` rows below the last.
#[derive(Clone, Copy)]
pub(super) struct Open<V, F, const TAPS: usize, const STEP: usize>([V; TAPS], PhantomData<F>);

impl<V: Math, F: Fold, const TAPS: usize, const STEP: usize> Open<V, F, TAPS, STEP> {
    /// The windows that have to close before the first whose rows have all been folded.
    pub const ABOVE: usize = (TAPS - 1) / STEP;

    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: the caller vouches for the CPU.
        Self([unsafe { V::splat(F::NEUTRAL) }; TAPS], PhantomData)
    }

    /// Folds the taps of one of the top window's last `STEP` rows into each window that holds them.
    #[inline(always)]
    pub fn fold_row(&mut self, index: usize, taps: [V; TAPS], weights: &[[V; TAPS]; TAPS]) {
        let (last, mut x) = (TAPS - STEP + index, taps[0]);
        unrolled!(for V, tap in 0..TAPS, of at most [0 1 2 3 4 5 6] => {
            x = if F::IN_ANY_ORDER && tap > 0 { F::step(x, taps[tap % TAPS], x) } else { taps[tap % TAPS] };
            for window in 0..if !F::IN_ANY_ORDER || tap + 1 == TAPS { last / STEP + 1 } else { 0 } {
                let row = last - window * STEP;
                let is_first = F::IN_ANY_ORDER && row == 0;
                self.0[window] = if is_first { x } else { F::step(self.0[window], x, weights[row][tap % TAPS]) };
            }
        });
    }

    /// Takes the top window away, and opens another.
    #[inline(always)]
    pub fn close(&mut self) -> V {
        let top = self.0[0];
        unrolled!(for V, window in 0..Self::ABOVE, of at most [0 1 2 3 4 5] => {
            self.0[window % TAPS] = self.0[(window + 1) % TAPS];
        });
        self.0[Self::ABOVE] = top.constant(F::NEUTRAL);
        top
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Weighted;
#[derive(Clone, Copy)]
pub(crate) struct Maximum;
#[derive(Clone, Copy)]
pub(crate) struct Average;

impl Fold for Weighted {
    const WEIGHTED: bool = true;

    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, weight: V) -> V {
        x.mul_add(weight, sum)
    }

    #[inline(always)]
    fn finish<V: Math>(sum: V, post_ops: &PostOps, bias: V) -> V {
        sum.add(bias).within(post_ops.bounds)
    }
}

impl Fold for Maximum {
    const NEUTRAL: f32 = f32::NEG_INFINITY;
    const IN_ANY_ORDER: bool = true;

    #[inline(always)]
    fn step<V: Math>(greatest: V, x: V, _: V) -> V {
        greatest.max_or_nan(x)
    }

    /// Which of two zeros wins depends on their order and the CPU, so both become plus zero.
    #[inline(always)]
    fn finish<V: Math>(greatest: V, _: &PostOps, _: V) -> V {
        greatest.add(greatest.constant(0.0))
    }
}

impl Fold for Average {
    const COUNTS: bool = true;

    #[inline(always)]
    fn step<V: Math>(sum: V, x: V, _: V) -> V {
        sum.add(x)
    }

    #[inline(always)]
    fn finish<V: Math>(sum: V, _: &PostOps, taps: V) -> V {
        sum.div(taps)
    }
}
