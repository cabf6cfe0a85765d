//! Float kernels whose vectors run along the depth, for weights stored as rows.
//!
//! Each sum is kept in 64 bytes of lanes, however many registers that takes, so all ISAs give the same bits.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::Family;
use super::tile::{Microkernel, Place, Tiled, opaque};
use super::vector::{GROUP_BYTES, MAX_GROUP, Vector};
use crate::inventory::Job;
use crate::types::CACHE_LINE;

/// The most registers that one sum takes.
const MAX_PARTS: usize = CACHE_LINE / GROUP_BYTES;

pub(crate) struct Dots<V>(PhantomData<V>);

impl<V: Vector> Family for Dots<V> {
    const LANES: usize = 1;
    const ONE_TOKEN: bool = V::EMULATED;
    type Body<const FEATURES: usize, const TOKENS: usize> = Tiled<Dot<V, FEATURES, TOKENS>>;
}

pub(crate) struct Dot<V, const FEATURES: usize, const TOKENS: usize>(PhantomData<V>);

impl<V: Vector, const FEATURES: usize, const TOKENS: usize> Microkernel for Dot<V, FEATURES, TOKENS> {
    type Sum = V::Scalar;
    const FEATURES: usize = FEATURES;
    const TOKENS: usize = TOKENS;
    const PANELS: usize = 0;

    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        FEATURES as isize * job.weight_stride
    }

    #[inline(always)]
    unsafe fn tile(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8, _: Place) {
        // SAFETY: the loops stay within the tile and the job's depth.
        unsafe {
            let mut parts = [[[V::zero(); FEATURES]; TOKENS]; MAX_PARTS];
            let mut depth = 0;
            while depth + Self::PARTS * V::LANES <= job.depth {
                for part in 0..Self::PARTS {
                    Self::step(job, &mut parts[part], weights, activations, depth, V::LANES);
                    depth += V::LANES;
                }
            }
            for part in 0..Self::PARTS {
                if depth < job.depth {
                    Self::step(job, &mut parts[part], weights, activations, depth, V::LANES.min(job.depth - depth));
                    depth += V::LANES;
                }
            }

            assert!(Self::RUNS <= 8 * Self::GROUPS);
            unrolled!(for V, batch in 0..Self::RUNS.div_ceil(Self::GROUPS), of at most [0 1 2 3 4 5 6 7] => {
                Self::store_runs(job, &parts, sums, batch * Self::GROUPS);
            });
        }
    }
}

/// Adds the upper halves of `count` vectors to their lower, until each has one lane in every group, or else one of the
/// `GROUPS`. They share their shuffles, and add as [`Vector::sum`] does.
#[inline(always)]
fn sum_each<V: Vector, const GROUPS: bool>([a, b, c, d]: [V; MAX_GROUP], count: usize) -> V {
    #[inline(always)]
    fn merge<V: Vector, const GROUPS: bool>(a: V, b: V) -> V {
        let [low, high] = if GROUPS { a.zip_groups(b) } else { a.zip(b) };
        low.add(high)
    }
    match count {
        1 => a,
        2 => merge::<V, GROUPS>(a, b),
        _ => merge::<V, GROUPS>(merge::<V, GROUPS>(a, c), merge::<V, GROUPS>(b, d)),
    }
}

type Parts<V, const FEATURES: usize, const TOKENS: usize> = [[[V; FEATURES]; TOKENS]; MAX_PARTS];

impl<V: Vector, const FEATURES: usize, const TOKENS: usize> Dot<V, FEATURES, TOKENS> {
    const PARTS: usize = CACHE_LINE / size_of::<V>();
    const GROUPS: usize = size_of::<V>() / GROUP_BYTES;
    /// The tile's sums, in runs of one token's that fit a group.
    const RUNS: usize = TOKENS * FEATURES.div_ceil(V::Narrow::LANES);

    /// Finishes the runs from `first` on, one in each group of a vector.
    #[inline(always)]
    unsafe fn store_runs(job: &Job, parts: &Parts<V, FEATURES, TOKENS>, sums: *mut u8, first: usize) {
        let width = V::Narrow::LANES;
        // SAFETY: only the tile's own sums are touched.
        unsafe {
            let mut lanes = [V::zero(); MAX_GROUP];
            for lane in 0..width {
                let mut runs = [V::zero(); MAX_GROUP];
                for group in 0..Self::GROUPS {
                    // Repeating a sum costs less than a zero would, since its work is shared.
                    let run = (first + group).min(Self::RUNS - 1);
                    runs[group] = Self::joined(parts, run % TOKENS, (run / TOKENS * width + lane).min(FEATURES - 1));
                }
                lanes[lane] = sum_each::<V, true>(runs, Self::GROUPS);
            }
            let (totals, stride, accumulate) = (sum_each::<V, false>(lanes, width), job.sum_stride, job.accumulate);
            if !V::EMULATED && (!FEATURES.is_multiple_of(width) || first + Self::GROUPS > Self::RUNS) {
                // Compilers put what they like in lanes that nothing uses, such as twice a sum, which may overflow.
                core::hint::black_box(totals);
            }
            for run in first..Self::RUNS.min(first + Self::GROUPS) {
                let (token, feature) = (run % TOKENS, run / TOKENS * width);
                let target = sums.offset(token as isize * stride).cast::<V::Scalar>().add(feature);
                let (mut totals, count) = (totals.group(run - first), width.min(FEATURES - feature));
                if accumulate {
                    // Without a compiler barrier, compilers add whatever is there regardless, and may raise a
                    // floating-point flag.
                    totals = V::Narrow::load_first(target.map_addr(opaque), count).add(totals);
                }
                totals.store_first(target, count);
            }
        }
    }

    /// One sum's chains, added by halves down to one vector.
    #[inline(always)]
    fn joined(parts: &Parts<V, FEATURES, TOKENS>, token: usize, feature: usize) -> V {
        let [a, b] = [parts[0][token][feature], parts[1][token][feature]];
        match Self::PARTS {
            1 => a,
            2 => a.add(b),
            _ => a.add(parts[2][token][feature]).add(b.add(parts[3][token][feature])),
        }
    }

    /// Adds the products of `lanes` depths. Lanes past them add zero times zero.
    #[inline(always)]
    unsafe fn step(
        job: &Job,
        part: &mut [[V; FEATURES]; TOKENS],
        weights: *const u8,
        activations: *const u8,
        depth: usize,
        lanes: usize,
    ) {
        // SAFETY: the caller's depths are within the job's.
        unsafe {
            let mut tokens = [V::zero(); TOKENS];
            for feature in 0..FEATURES {
                let row = weights.offset(feature as isize * job.weight_stride).cast::<V::Scalar>();
                let weight = V::load_first(row.add(depth), lanes);
                for token in 0..TOKENS {
                    if feature == 0 {
                        let row = activations.offset(token as isize * job.activation_stride).cast::<V::Scalar>();
                        tokens[token] = V::load_first(row.add(depth), lanes);
                    }
                    part[token][feature] = weight.mul_add(tokens[token], part[token][feature]);
                }
            }
        }
    }
}
