//! Float kernels whose vectors run along the depth, for weights stored as rows.
//!
//! Each sum is kept in 64 bytes of lanes, however many registers that takes, so all ISAs give the same bits.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::Family;
use super::tile::{Microkernel, Place, Tiled, opaque};
use super::vector::{GROUP_BYTES, MAX_GROUP, Vector};
use crate::buffer::CACHE_LINE;
use crate::inventory::Job;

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

            let group = V::Narrow::LANES;
            for token in 0..TOKENS {
                for first in 0..FEATURES.div_ceil(group) {
                    let (first, mut folded) = (first * group, [V::Narrow::zero(); MAX_GROUP]);
                    let count = group.min(FEATURES - first);
                    for index in 0..count {
                        folded[index] = Self::folded(&parts, token, first + index);
                    }
                    let target = sums.offset(token as isize * job.sum_stride).cast::<V::Scalar>().add(first);
                    let mut totals = sum_each(folded);
                    if job.accumulate {
                        // Hidden, or compilers add whatever is there regardless, and may raise a floating-point flag.
                        totals = V::Narrow::load_first(target.map_addr(opaque), count).add(totals);
                    }
                    totals.store_first(target, count);
                }
            }
        }
    }
}

/// The sums of as many 16-byte vectors as one has lanes. They share their shuffles, and add as [`Vector::sum`] does.
#[inline(always)]
fn sum_each<V: Vector>([a, b, c, d]: [V; MAX_GROUP]) -> V {
    #[inline(always)]
    fn merge<V: Vector>(a: V, b: V) -> V {
        let [low, high] = a.zip(b);
        low.add(high)
    }
    if V::LANES == 2 { merge(a, b) } else { merge(merge(a, c), merge(b, d)) }
}

impl<V: Vector, const FEATURES: usize, const TOKENS: usize> Dot<V, FEATURES, TOKENS> {
    const PARTS: usize = CACHE_LINE / size_of::<V>();

    /// One sum's chains, added by halves down to 16 bytes.
    #[inline(always)]
    fn folded(parts: &[[[V; FEATURES]; TOKENS]; MAX_PARTS], token: usize, feature: usize) -> V::Narrow {
        let [a, b] = [parts[0][token][feature], parts[1][token][feature]];
        match Self::PARTS {
            1 => a.folded(),
            2 => a.add(b).folded(),
            _ => a.add(parts[2][token][feature]).add(b.add(parts[3][token][feature])).folded(),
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
