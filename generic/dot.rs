//! Float kernels whose vectors run along the depth, for weights stored as rows.
//!
//! Each sum is kept in 64 bytes of lanes, however many registers that takes, so all ISAs give the same bits.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::Family;
use super::tile::{Microkernel, Place, Tiled};
use super::vector::{GROUP_BYTES, Vector};
use crate::buffer::CACHE_LINE;
use crate::inventory::Job;

/// The most registers that one sum takes.
const MAX_PARTS: usize = CACHE_LINE / GROUP_BYTES;

pub(crate) struct Dots<V>(PhantomData<V>);

impl<V: Vector> Family for Dots<V> {
    const LANES: usize = 1;
    type Body<const FEATURES: usize, const TOKENS: usize> = Tiled<Dot<V, FEATURES, TOKENS>>;
}

pub(crate) struct Dot<V, const FEATURES: usize, const TOKENS: usize>(PhantomData<V>);

impl<V: Vector, const FEATURES: usize, const TOKENS: usize> Microkernel for Dot<V, FEATURES, TOKENS> {
    type Sum = V::Scalar;
    const FEATURES: usize = FEATURES;
    const TOKENS: usize = TOKENS;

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

            for token in 0..TOKENS {
                for feature in 0..FEATURES {
                    let [a, b, c, d] = [
                        parts[0][token][feature],
                        parts[1][token][feature],
                        parts[2][token][feature],
                        parts[3][token][feature],
                    ];
                    let sum = match Self::PARTS {
                        1 => a.sum(),
                        2 => a.add(b).sum(),
                        _ => a.add(c).add(b.add(d)).sum(),
                    };
                    let target = sums.offset(token as isize * job.sum_stride).cast::<V::Scalar>().add(feature);
                    // Volatile, or compilers add whatever is there regardless, and may raise a floating-point flag.
                    target.write(if job.accumulate { target.read_volatile() + sum } else { sum });
                }
            }
        }
    }
}

impl<V: Vector, const FEATURES: usize, const TOKENS: usize> Dot<V, FEATURES, TOKENS> {
    const PARTS: usize = CACHE_LINE / size_of::<V>();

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
