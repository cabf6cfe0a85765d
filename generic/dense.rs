//! Float kernels whose vectors run across output features: each sum is one chain of multiply-adds.
//!
//! Activations are broadcast straight from the caller's rows, so they are never packed.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::{Body, Family};
use super::vector::Vector;
use crate::buffer::CACHE_LINE;
use crate::inventory::Job;

/// Kernels on packed panels.
pub(crate) struct Panels<V>(PhantomData<V>);
/// Kernels on the caller's own weights, where those of one depth are contiguous.
pub(crate) struct Columns<V>(PhantomData<V>);

impl<V: Vector> Family for Panels<V> {
    const LANES: usize = V::LANES;
    type Body<const VECTORS: usize, const TOKENS: usize> = Dense<V, true, VECTORS, TOKENS>;
}

impl<V: Vector> Family for Columns<V> {
    const LANES: usize = V::LANES;
    type Body<const VECTORS: usize, const TOKENS: usize> = Dense<V, false, VECTORS, TOKENS>;
}

pub(crate) struct Dense<V, const PACKED: bool, const VECTORS: usize, const TOKENS: usize>(PhantomData<V>);

/// How far ahead of a kernel its panels are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 1024;

impl<V: Vector, const PACKED: bool, const VECTORS: usize, const TOKENS: usize> Body
    for Dense<V, PACKED, VECTORS, TOKENS>
{
    type Job = Job;

    #[inline(always)]
    unsafe fn run(job: &Job, weights: *const u8, mut activations: *const u8, mut sums: *mut u8) {
        let tile_stride = if PACKED { Self::PANELS as isize * job.weight_stride } else { Self::BYTES as isize };
        let mut tokens = job.tokens;
        loop {
            let (mut weights, mut tile_sums, mut features) = (weights, sums, job.features);
            loop {
                let last_lanes = features.min(VECTORS * V::LANES) - (VECTORS - 1) * V::LANES;
                // SAFETY: the job is made of whole tiles, but for the last lanes.
                unsafe { Self::tile(job, weights, activations, tile_sums, last_lanes) };
                if features <= VECTORS * V::LANES {
                    break;
                }
                features -= VECTORS * V::LANES;
                weights = weights.wrapping_offset(tile_stride);
                tile_sums = tile_sums.wrapping_add(Self::BYTES);
            }
            tokens -= TOKENS;
            if tokens == 0 {
                break;
            }
            activations = activations.wrapping_offset(TOKENS as isize * job.activation_stride);
            sums = sums.wrapping_offset(TOKENS as isize * job.sum_stride);
        }
    }
}

impl<V: Vector, const PACKED: bool, const VECTORS: usize, const TOKENS: usize> Dense<V, PACKED, VECTORS, TOKENS> {
    /// Of one row of the tile.
    const BYTES: usize = VECTORS * size_of::<V>();
    const PANELS: usize = Self::BYTES.div_ceil(CACHE_LINE);
    /// Without masks, a short last vector is moved back to overlap the one before. The shared lanes get equal sums.
    const OVERLAPS: bool = !PACKED && !V::MASKS && VECTORS > 1;
    const UNROLL: usize = if PACKED { 4 } else { 1 };

    #[inline(always)]
    unsafe fn tile(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8, last_lanes: usize) {
        // SAFETY: the loops stay within the tile and the job's depth.
        unsafe {
            let mut tile = [[V::zero(); VECTORS]; TOKENS];
            let whole = job.depth - job.depth % Self::UNROLL;
            let mut depth = 0;
            while depth < whole {
                for step in 0..Self::UNROLL {
                    Self::step(job, &mut tile, weights, activations, depth + step, last_lanes);
                }
                depth += Self::UNROLL;
            }
            while depth < job.depth {
                Self::step(job, &mut tile, weights, activations, depth, last_lanes);
                depth += 1;
            }
            Self::store(job, tile, sums, last_lanes);
        }
    }

    /// Adds the products of one depth. Whichever side of the tile is shorter is held in registers.
    #[inline(always)]
    unsafe fn step(
        job: &Job,
        tile: &mut [[V; VECTORS]; TOKENS],
        weights: *const u8,
        activations: *const u8,
        depth: usize,
        last_lanes: usize,
    ) {
        // SAFETY: the caller's depth is within the job's.
        unsafe {
            let mut loaded = [V::zero(); VECTORS];
            let mut broadcast = [V::zero(); TOKENS];
            for outer in 0..VECTORS.max(TOKENS) {
                for inner in 0..VECTORS.min(TOKENS) {
                    let (vector, token) = if VECTORS > TOKENS { (outer, inner) } else { (inner, outer) };
                    if token == 0 {
                        loaded[vector] = Self::weights(job, weights, vector, depth, last_lanes);
                    }
                    if vector == 0 {
                        let row = activations.offset(token as isize * job.activation_stride);
                        broadcast[token] = V::splat(row.cast::<V::Scalar>().add(depth).read());
                    }
                    tile[token][vector] = loaded[vector].mul_add(broadcast[token], tile[token][vector]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn weights(job: &Job, weights: *const u8, vector: usize, depth: usize, last_lanes: usize) -> V {
        // SAFETY: panels are padded to whole vectors, and of columns only the tile's lanes are read.
        unsafe {
            if PACKED {
                let (panel, within) = (vector * size_of::<V>() / CACHE_LINE, vector * size_of::<V>() % CACHE_LINE);
                let line = weights.offset(panel as isize * job.weight_stride).add(depth * CACHE_LINE);
                if within == 0 {
                    V::prefetch(line.wrapping_add(PREFETCH_DISTANCE));
                }
                V::load(line.add(within).cast())
            } else {
                Self::load(weights.offset(depth as isize * job.weight_stride).cast(), vector, last_lanes)
            }
        }
    }

    /// One vector of a row that ends with the tile's last lane.
    #[inline(always)]
    unsafe fn load(row: *const V::Scalar, vector: usize, last_lanes: usize) -> V {
        // SAFETY: each arm reads only the tile's lanes.
        unsafe {
            if vector + 1 < VECTORS {
                V::load(row.add(vector * V::LANES))
            } else if Self::OVERLAPS {
                V::load(row.add((vector - 1) * V::LANES + last_lanes))
            } else {
                V::load_first(row.add(vector * V::LANES), last_lanes)
            }
        }
    }

    #[inline(always)]
    unsafe fn store(job: &Job, mut tile: [[V; VECTORS]; TOKENS], sums: *mut u8, last_lanes: usize) {
        // SAFETY: each arm touches only the tile's lanes.
        unsafe {
            if job.accumulate {
                for token in 0..TOKENS {
                    let row = sums.offset(token as isize * job.sum_stride).cast();
                    for vector in 0..VECTORS {
                        tile[token][vector] = Self::load(row, vector, last_lanes).add(tile[token][vector]);
                    }
                }
            }
            for token in 0..TOKENS {
                let row = sums.offset(token as isize * job.sum_stride).cast::<V::Scalar>();
                for vector in 0..VECTORS - 1 {
                    tile[token][vector].store(row.add(vector * V::LANES));
                }
                let (last, end) = (tile[token][VECTORS - 1], row.add((VECTORS - 1) * V::LANES));
                if Self::OVERLAPS {
                    last.store(end.add(last_lanes).sub(V::LANES))
                } else {
                    last.store_first(end, last_lanes)
                }
            }
        }
    }
}
