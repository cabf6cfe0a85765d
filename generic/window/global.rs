//! Pooling of whole planes, each of which is one run of taps. Lanes are its interleaved chains.

use super::fold::{Fold, halved};
use crate::generic::math::Math;
use crate::generic::tile::opaque;
use crate::inventory::{Planes, WIDE_CHAINS};

/// The most vectors that the chains of one plane take.
const MOST_VECTORS: usize = 4;

/// # Safety
/// The job must be [global](Planes::is_global), and its fold wide or in any order.
#[inline(always)]
pub(super) unsafe fn run<V: Math, F: Fold>(job: &Planes, mut input: *const f32, mut output: *mut f32) {
    let (taps, vectors) = (job.slides[1].taps, WIDE_CHAINS / V::LANES);
    let whole = taps - taps % WIDE_CHAINS;
    // SAFETY: the loops stay within the job's planes.
    unsafe {
        let (neutral, count) = (V::splat(F::NEUTRAL), V::splat(taps as isize as f32));
        for _ in 0..job.channels {
            let (mut chains, mut tap) = ([neutral; MOST_VECTORS], 0);
            while tap < whole {
                for vector in 0..vectors {
                    chains[vector] = F::step(chains[vector], V::load(input.add(tap + vector * V::LANES)), neutral);
                }
                tap = opaque(tap + WIDE_CHAINS);
            }
            for vector in 0..vectors {
                if let Some(left @ 1..) = taps.checked_sub(whole + vector * V::LANES) {
                    let lanes = left.min(V::LANES);
                    let last = V::load_first(input.add(taps - left), lanes).first_or(lanes, neutral);
                    chains[vector] = F::step(chains[vector], last, neutral);
                }
            }
            let lanes = halved::<V, F, MOST_VECTORS>(chains, vectors);
            let folded = match F::COUNTS {
                true => lanes.sum(),
                false if V::mask_bits(lanes.equal(lanes)).count_ones() as usize == V::LANES => lanes.max_lane(),
                false => f32::NAN,
            };
            F::finish(V::splat(folded), &job.ending, count).store_first(output, 1);
            (input, output) = (input.wrapping_byte_offset(job.input.row), output.wrapping_byte_offset(job.output.row));
        }
    }
}
