//! Wide windows, whose taps are dealt to [interleaved chains](WIDE_CHAINS).

use core::mem::MaybeUninit;

use super::fold::{Average, Fold};
use crate::generic::math::Math;
use crate::generic::tile::{opaque, rolled};
use crate::inventory::Planes;
use crate::numerics::WIDE_CHAINS;

/// The taps of a row that all chains take in turn, so that memory is read as a few streams.
const SEGMENT: usize = 8 * WIDE_CHAINS;
/// The most vectors that the chains of one plane take.
const MOST_VECTORS: usize = 4;

/// The sums of `COUNT` vectors of windows, which are `step` floats apart. `at` finds a row and a column of the first.
///
/// # Safety
/// Each vector must have `lanes` floats under each tap.
#[inline(always)]
pub(super) unsafe fn sums<V: Math, const COUNT: usize>(
    [rows, cols]: [usize; 2],
    at: impl Fn(usize, usize) -> *const f32,
    step: usize,
    lanes: usize,
) -> [V; COUNT] {
    let mut chains = [const { MaybeUninit::<[V; COUNT]>::uninit() }; WIDE_CHAINS];
    // SAFETY: the loops stay within the windows, and a chain is written with its first tap, or else as zeros.
    unsafe {
        for chain in rows * cols..WIDE_CHAINS {
            chains[chain].write([V::zero(); COUNT]);
        }
        // Hardware prefetchers do not follow the chains, so each prefetches its taps of the next segment.
        let ahead = if cols > SEGMENT { at(0, SEGMENT).byte_offset_from(at(0, 0)) } else { 0 };
        let (mut row, mut start) = (0, 0);
        while row < rows {
            let end = cols.min(start + SEGMENT);
            for first in start..end.min(start + WIDE_CHAINS) {
                let (tap, mut col) = (row * cols + first, first);
                let chain = &mut chains[tap % WIDE_CHAINS];
                let mut tile = if tap < WIDE_CHAINS { [V::zero(); COUNT] } else { chain.assume_init() };
                while col < end {
                    for vector in 0..COUNT {
                        let tap = at(row, col).add(vector * step);
                        tile[vector] = tile[vector].add(V::load_first(tap, lanes));
                        if ahead != 0 {
                            V::prefetch(tap.wrapping_byte_offset(ahead).cast());
                        }
                    }
                    col = opaque(col + WIDE_CHAINS);
                }
                chain.write(tile);
            }
            (row, start) = if end < cols { (row, end) } else { (row + 1, 0) };
        }
        for vector in 0..rolled::<V>(COUNT).min(COUNT) {
            let mut sums = [V::zero(); WIDE_CHAINS];
            for chain in 0..WIDE_CHAINS {
                sums[chain] = chains[chain].assume_init_ref()[vector];
            }
            chains[0].assume_init_mut()[vector] = halved::<V, Average, WIDE_CHAINS>(sums, WIDE_CHAINS);
        }
        chains[0].assume_init()
    }
}

/// Folds the upper half of the first `count` values into the lower, until one is left.
#[inline(always)]
fn halved<V: Math, F: Fold, const MOST: usize>(mut values: [V; MOST], count: usize) -> V {
    unrolled!(for V, level in 0..count.ilog2() as usize, of at most [0 1 2 3] => {
        let half = count >> (level + 1);
        for index in 0..half {
            values[index] = F::step(values[index], values[index + half], values[index]);
        }
    });
    values[0]
}

/// Pools whole planes, whose chains are the lanes of their vectors.
///
/// # Safety
/// The job must be [global](Planes::is_global).
#[inline(always)]
pub(super) unsafe fn whole_planes<V: Math, F: Fold>(job: &Planes, mut input: *const f32, mut output: *mut f32) {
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
            F::finish(V::splat(folded), &job.post_ops, count).store_first(output, 1);
            (input, output) = (input.wrapping_byte_offset(job.input.row), output.wrapping_byte_offset(job.output.row));
        }
    }
}
