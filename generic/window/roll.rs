//! Small square windows with vectors across the channels, where registers can hold their weights and two rows of sums.
//!
//! One vector of a strip's channels goes down all its rows. Each input is loaded once, for all the windows that are open
//! there, so no cache need keep the rows that they share.

#![allow(unused_assignments, reason = "the last iteration of an unrolled loop steps its pointers too")]

use core::hint::select_unpredictable;
use core::marker::PhantomData;

use super::fold::{Fold, Open};
use super::strip::{Input, Strip, counted, stepped};
use crate::generic::math::Math;
use crate::generic::tile::opaque;
use crate::inventory::{Slide, Sweep};

/// The most pixels of a strip, whose open windows take up to 16 registers.
pub(super) const fn most_pixels(taps: usize) -> usize {
    if taps <= 3 { 7 } else { 4 }
}

/// Whether a job can roll, and is the faster for it.
#[inline(always)]
pub(super) fn suits<V: Math, F: Fold>(job: &Sweep) -> bool {
    /// Fewer rows do not repay loading the weights, and opening the first windows. Images that come from memory
    /// are cut into fewer, since they must be read in order.
    const FEWEST_ROWS: usize = 5;
    /// Pixels that are a multiple of this apart fall in one or two sets of the nearest cache.
    const ALIASED_BYTES: isize = 2 << 10;
    let [down, across] = &job.slides;
    let is_plain = |slide: &Slide| (slide.taps, slide.stride, slide.dilation) == (down.taps, 1, 1);
    let gains = match down.taps {
        3 => down.output >= FEWEST_ROWS && job.output.col % ALIASED_BYTES != 0,
        5 => F::IN_ANY_ORDER,
        _ => false,
    };
    // An average waits on its divisions, and gains too little for the code.
    V::MASKS && !F::COUNTS && gains && is_plain(down) && is_plain(across)
}

pub(super) struct Roll<I, F, const TAPS: usize>(PhantomData<(I, F)>);

impl<V: Math, I: Input<Floats = V>, F: Fold, const TAPS: usize> Roll<I, F, TAPS> {
    /// Both slides must have these taps, and no stride or dilation.
    #[inline(always)]
    pub unsafe fn strip(job: &Sweep, strip: &Strip, origins: [*const f32; 3]) {
        let mut channel = 0;
        while channel < job.channels {
            let first = if I::IS_BYTE { channel.min(job.channels - V::LANES) } else { channel };
            // SAFETY: the lanes lie within the job's channels.
            unsafe { Self::vector(job, strip, origins, first, V::LANES.min(job.channels - first)) };
            channel = opaque(channel + V::LANES);
        }
    }

    #[inline(always)]
    unsafe fn vector(
        job: &Sweep,
        strip: &Strip,
        [input, weights, output]: [*const f32; 3],
        channel: usize,
        lanes: usize,
    ) {
        let [down, across] = &job.slides;
        let input = I::at(input, channel).wrapping_byte_offset(across.start(strip.col).wrapping_mul(job.input.col));
        let output = output.wrapping_add(channel).wrapping_byte_offset(job.output.offset(0, strip.col));
        let readable = (1u32 << strip.inputs.end) - (1 << strip.inputs.start.min(strip.inputs.end));
        // SAFETY: only inputs that lie within the image are read, and only the strip's pixels are written.
        unsafe {
            let (mut held, bias) = ([[V::zero(); TAPS]; TAPS], F::bias::<V>(&job.post_ops, channel, lanes));
            for tap in 0..TAPS * TAPS {
                let from =
                    weights.wrapping_add(channel).wrapping_byte_offset(job.weights.offset(tap / TAPS, tap % TAPS));
                held[tap / TAPS][tap % TAPS] = F::load(from, lanes);
            }
            let padding = I::padding::<F>(job);
            let padding = (&raw const padding).cast::<f32>();
            let mut open = [Open::<V, F, TAPS, 1>::new(); most_pixels(3)];
            // Windows above the first are dropped. Those that hold only padding need not even be opened.
            let mut row = down.before.clamp(0, TAPS as isize - 1) - (TAPS as isize - 1);
            while row < down.output as isize {
                let last = (row - down.before + TAPS as isize - 1) as usize;
                let (mut from, mut to) =
                    (stepped(input, last, job.input.row), stepped(output, row as usize, job.output.row));
                let (bits, mut x) = (if last < down.input { readable } else { 0 }, [V::zero(); TAPS]);
                let rows = V::splat(counted::<F>(&job.counted[0], row.max(0) as usize));
                'row: {
                    unrolled!(for V, col in 0..most_pixels(TAPS) + TAPS - 1, of at most [0 1 2 3 4 5 6 7 8] => {
                        let pixel = col.saturating_sub(TAPS - 1);
                        if pixel > 0 && pixel == strip.pixels {
                            break 'row;
                        }
                        unrolled!(for V, tap in 0..TAPS - 1, of at most [0 1 2 3] => {
                            x[tap % TAPS] = x[(tap + 1) % TAPS];
                        });
                        x[TAPS - 1] = I::load(job, select_unpredictable(bits & 1 << col != 0, from, padding), lanes);
                        from = stepped(from, 1, job.input.col);
                        if col + 1 >= TAPS {
                            open[pixel].fold_row(0, x, &held);
                            let folded = open[pixel].close();
                            if row >= 0 {
                                let operand = if F::COUNTS { rows.mul(V::splat(strip.counted[pixel])) } else { bias };
                                F::finish(folded, &job.post_ops, operand).store_first(to.cast_mut(), lanes);
                                to = stepped(to, 1, job.output.col);
                            }
                        }
                    });
                }
                row = opaque((row + 1) as usize) as isize;
            }
        }
    }
}
