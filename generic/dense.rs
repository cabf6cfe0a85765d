//! Float GEMM microkernels whose vectors run across output features: each accumulator is one chain of multiply-adds.
//!
//! Activations are broadcast straight from the caller's rows, so they are never packed.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;

use super::target::{Family, Target};
use super::tile::{self, Edge, Microkernel, Place, Tiled};
use super::vector::Vector;
use crate::inventory::{Entry, Job};
use crate::types::{CACHE_LINE, Float};

/// Where a kernel finds its weights.
pub(crate) trait Source {
    type Vector: Vector;
    const EDGE: Edge;
    /// See [`Family::EDGE_VECTORS`].
    const EDGE_VECTORS: usize = 0;
    /// The bytes of one depth in a panel; 0 if the weights are not in panels.
    const DEPTH_BYTES: usize;
    /// See [`KernelSpec::takes_bias`](crate::inventory::KernelSpec::takes_bias).
    const TAKES_BIAS: bool = false;
    /// Whether the sums in a tile's empty lanes start as NaN. See [`tile::nan_padding`].
    const PADS_SUMS: bool = false;

    /// From one tile's weights to those of the next, for tiles of this many vectors.
    fn tile_stride(job: &Job, vectors: usize) -> isize;

    /// One of the `VECTORS` vectors of weights at a depth.
    unsafe fn load<const VECTORS: usize>(job: &Job, weights: *const u8, depth: usize, vector: usize) -> Self::Vector;
}

/// Packed panels, which are padded to whole vectors.
pub(crate) struct Panels<V>(PhantomData<V>);

impl<V: Vector> Source for Panels<V> {
    type Vector = V;
    const EDGE: Edge = Edge::Partial;
    const DEPTH_BYTES: usize = CACHE_LINE;
    const TAKES_BIAS: bool = size_of::<V::Scalar>() == size_of::<f32>();

    #[inline(always)]
    fn tile_stride(job: &Job, vectors: usize) -> isize {
        (vectors * size_of::<V>() / CACHE_LINE) as isize * job.weight_stride
    }

    #[inline(always)]
    unsafe fn load<const VECTORS: usize>(job: &Job, weights: *const u8, depth: usize, vector: usize) -> V {
        let (panel, within) = (vector * size_of::<V>() / CACHE_LINE, vector * size_of::<V>() % CACHE_LINE);
        // SAFETY: the caller's vector and depth are within the job's panels.
        unsafe { V::load(weights.offset(panel as isize * job.weight_stride).add(depth * CACHE_LINE + within).cast()) }
    }
}

impl<V: Vector> Family for Panels<V> {
    const LANES: usize = V::LANES;
    type Body<const VECTORS: usize, const TOKENS: usize> = Tiled<Dense<Self, VECTORS, TOKENS>>;
}

/// The caller's own weights, where those of one depth are contiguous.
pub(crate) type Columns<V> = Strided<V, false, false>;

/// `NARROW` is for a job that is narrower than the family's own vector, and `SHORT` for one that is narrower than `V`.
pub(crate) struct Strided<V, const NARROW: bool, const SHORT: bool>(PhantomData<V>);

impl<V: Vector, const NARROW: bool, const SHORT: bool> Source for Strided<V, NARROW, SHORT> {
    type Vector = V;
    const EDGE: Edge = if V::MASKS || SHORT { Edge::Partial } else { Edge::Overlapping };
    const EDGE_VECTORS: usize = if NARROW || V::MASKS { 2 } else { 0 };
    const DEPTH_BYTES: usize = 0;
    // Only x86 has masks, and there a multiply-add on a NaN sum raises no flag. That keeps the padding out of the loop.
    const PADS_SUMS: bool = V::MASKS;

    #[inline(always)]
    fn tile_stride(_: &Job, vectors: usize) -> isize {
        (vectors * size_of::<V>()) as isize
    }

    #[inline(always)]
    unsafe fn load<const VECTORS: usize>(job: &Job, weights: *const u8, depth: usize, vector: usize) -> V {
        // SAFETY: the caller's depth is within the job's, and only the tile's lanes are read.
        unsafe {
            let row = weights.offset(depth as isize * job.weight_stride).cast();
            let loaded = Self::EDGE.load::<V, VECTORS>(job, row, vector);
            if !SHORT || V::MASKS {
                return loaded;
            }
            // Negated, since adding -0 changes no weight, and adding 0 would change -0.
            loaded.add(tile::nan_padding::<V, VECTORS>(job).mul(V::splat(Float::from_f64(-1.0))))
        }
    }
}

impl<V: Vector> Family for Columns<V> {
    const LANES: usize = V::LANES;
    const EDGE_VECTORS: usize = <Self as Source>::EDGE_VECTORS;
    type Body<const VECTORS: usize, const TOKENS: usize> = Tiled<Dense<Self, VECTORS, TOKENS>>;

    /// There is nothing for such a tile to overlap, so it is made of 16-byte vectors.
    fn narrow<T: Target, const TOKENS: usize>(features: usize) -> Option<Entry<Job>> {
        if features == V::Narrow::LANES && features < V::LANES {
            Some(T::run::<Tiled<Dense<Strided<V::Narrow, true, false>, 1, TOKENS>>>)
        } else if const { V::MASKS } || features >= V::LANES {
            None
        } else if const { V::LANES > V::Narrow::LANES } && features > V::Narrow::LANES {
            Some(T::run::<Tiled<Dense<Strided<V::Narrow, true, false>, 2, TOKENS>>>)
        } else {
            Some(T::run::<Tiled<Dense<Strided<V::Narrow, true, true>, 1, TOKENS>>>)
        }
    }
}

pub(crate) struct Dense<S, const VECTORS: usize, const TOKENS: usize>(PhantomData<S>);

impl<V: Vector, S: Source<Vector = V>, const VECTORS: usize, const TOKENS: usize> Microkernel
    for Dense<S, VECTORS, TOKENS>
{
    type Sum = V::Scalar;
    const FEATURES: usize = VECTORS * V::LANES;
    const TOKENS: usize = TOKENS;
    const ONE_ACROSS: bool = VECTORS <= S::EDGE_VECTORS;
    const PANELS: usize = if S::DEPTH_BYTES > 0 { (VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) } else { 0 };
    const SPREADS: bool = S::DEPTH_BYTES > 0 && tile::spreads::<V>(VECTORS, TOKENS);

    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        S::tile_stride(job, VECTORS)
    }

    #[inline(always)]
    unsafe fn tile(
        job: &Job,
        weights: *const u8,
        activations: *const u8,
        sums: *mut u8,
        Place { should_prefetch, feature, gap }: Place,
    ) {
        // SAFETY: the loops stay within the tile and the job's depth, which is at least 1.
        unsafe {
            if !Self::ONE_ACROSS && gap == 0 {
                tile::prefetch_sums::<V, VECTORS, TOKENS>(job, sums);
            }
            let mut tile = [[V::zero(); VECTORS]; TOKENS];
            if S::PADS_SUMS {
                for token in 0..TOKENS {
                    tile[token][VECTORS - 1] = tile::nan_padding::<V, VECTORS>(job);
                }
            }
            let rows = tile::rows::<TOKENS>(job, activations);
            let unroll = Self::UNROLL;
            let by_steps = V::BY_LANE && S::DEPTH_BYTES == 0 && job.activation_step != size_of::<V::Scalar>() as isize;
            let rest = if by_steps { job.depth } else { job.depth % unroll };
            let whole = job.depth - rest;
            let prefetches = should_prefetch && (S::DEPTH_BYTES > 0 || !Self::ONE_ACROSS && job.upcoming.share > 0);
            // A copy stays in registers, where the job would be read again after each sum has settled.
            let (copy, mut depth) = (&{ *job }, 0);
            while depth < whole {
                if prefetches {
                    Self::prefetch(job, weights, feature, depth);
                }
                if V::BY_LANE {
                    Self::steps_by_lane(copy, &mut tile, weights, &rows, depth);
                } else {
                    for step in 0..unroll {
                        Self::step(copy, &mut tile, weights, &rows, depth + step, None);
                    }
                }
                // Behind a compiler barrier on x86, or each token would get a pointer of its own to move. Columns go
                // without, since their addresses would then need a multiplication.
                depth = if S::DEPTH_BYTES > 0 && !V::BY_LANE { tile::opaque(depth + unroll) } else { depth + unroll };
                core::hint::assert_unchecked(depth.is_multiple_of(unroll));
            }
            for step in 0..rest {
                Self::step(copy, &mut tile, weights, &rows, whole + step, None);
            }
            if S::TAKES_BIAS && !job.bias.values.is_null() {
                Self::add_bias(job, &mut tile, job.bias.values.add(feature).cast(), gap);
            }
            S::EDGE.store_with::<V, tile::FloatAddition, VECTORS, TOKENS>(job, tile, sums, gap);
        }
    }
}

impl<V: Vector, S: Source<Vector = V>, const VECTORS: usize, const TOKENS: usize> Dense<S, VECTORS, TOKENS> {
    /// The depths that one iteration of the loop takes: just enough to make the loop's own overhead negligible.
    const UNROLL: usize = match VECTORS * TOKENS * size_of::<V>() / CACHE_LINE {
        _ if V::BY_LANE => V::LANES,
        // On columns, a second depth takes more pointers than there are registers.
        _ if S::DEPTH_BYTES == 0 || V::EMULATED || V::LOADS_FIRST => 1,
        // Narrow weights come a line at a time.
        12.. if S::DEPTH_BYTES != CACHE_LINE / 2 => 1,
        _ => 2,
    };

    /// Prefetches as many weights as one iteration of the loop reads: further down the panels, or for unpacked columns,
    /// in the next band of depths.
    #[inline(always)]
    fn prefetch(job: &Job, weights: *const u8, feature: usize, depth: usize) {
        if S::DEPTH_BYTES > 0 {
            let lines = Self::UNROLL * S::DEPTH_BYTES / CACHE_LINE;
            return tile::prefetch_panels::<V>(
                job,
                weights.wrapping_add(depth * S::DEPTH_BYTES),
                lines,
                [Self::PANELS, TOKENS],
            );
        }
        for depth in depth..depth + Self::UNROLL {
            let row = job.upcoming.from(feature, 0).address.wrapping_add_signed(depth as isize * job.weight_stride);
            for line in 0..(VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) {
                tile::prefetch_far(row.wrapping_add(line * CACHE_LINE));
            }
        }
    }

    #[inline(always)]
    unsafe fn add_bias(job: &Job, tile: &mut [[V; VECTORS]; TOKENS], values: *const V::Scalar, gap: usize) {
        // SAFETY: there is a value for each of the tile's features.
        unsafe {
            let [min, max] = job.bias.bounds;
            let (min, max) = (V::splat(Float::from_f64(min.into())), V::splat(Float::from_f64(max.into())));
            for vector in 0..VECTORS {
                let bias = S::EDGE.load::<V, VECTORS>(job, values.add(tile::gaps_before::<V>(vector) * gap), vector);
                for token in 0..TOKENS {
                    tile[token][vector] = tile[token][vector].add(bias).at_least(min).at_most(max);
                }
            }
        }
    }

    /// Adds the products of as many depths as a vector has lanes, with one load of activations for each token.
    #[inline(always)]
    unsafe fn steps_by_lane(
        job: &Job,
        tile: &mut [[V; VECTORS]; TOKENS],
        weights: *const u8,
        rows: &[*const u8; TOKENS],
        depth: usize,
    ) {
        const { assert!(!V::BY_LANE || V::LANES == 2 || V::LANES == 4) };
        // SAFETY: the caller's depths are within the job's.
        unsafe {
            let mut held = [V::zero(); TOKENS];
            for token in 0..TOKENS {
                held[token] = V::load(rows[token].cast::<V::Scalar>().add(depth));
            }
            // Written out, since the lane is part of the instruction and compilers leave long loops rolled.
            Self::step(job, tile, weights, rows, depth, Some((&held, 0)));
            Self::step(job, tile, weights, rows, depth + 1, Some((&held, 1)));
            if V::LANES == 4 {
                Self::step(job, tile, weights, rows, depth + 2, Some((&held, 2)));
                Self::step(job, tile, weights, rows, depth + 3, Some((&held, 3)));
            }
        }
    }

    /// Adds the products of one depth.
    /// The activations come from one lane of vectors that are `held`, or else from memory.
    #[inline(always)]
    unsafe fn step(
        job: &Job,
        tile: &mut [[V; VECTORS]; TOKENS],
        weights: *const u8,
        rows: &[*const u8; TOKENS],
        depth: usize,
        held: Option<(&[V; TOKENS], usize)>,
    ) {
        // SAFETY: the caller's depth is within the job's.
        unsafe {
            let step = if S::DEPTH_BYTES == 0 { job.activation_step } else { size_of::<V::Scalar>() as isize };
            let mut loaded = [V::zero(); VECTORS];
            let mut broadcast = [V::zero(); TOKENS];
            tile::for_each_sum!((vector in VECTORS, token in TOKENS) => {
                if token == 0 {
                    loaded[vector] = S::load::<VECTORS>(job, weights, depth, vector);
                }
                if vector == 0 {
                    broadcast[token] = match held {
                        Some((held, lane)) => held[token].splat_lane(lane),
                        None => V::splat(rows[token].offset(depth as isize * step).cast::<V::Scalar>().read()),
                    };
                }
                tile[token][vector] = loaded[vector].mul_add(broadcast[token], tile[token][vector]).settled();
            });
        }
    }
}
