//! Kernels that multiply and add in `f16`, which has twice the lanes of `f32`.
//!
//! A long `f16` sum soon stops growing, or overflows. So each chain is short, and the chains are added up in `f32`.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "only those two need it")
)]

use core::marker::PhantomData;

use super::panel_sums::PanelSums;
use super::target::Family;
use super::tile::{self, Microkernel, Place, Tiled};
use super::vector::Vector;
use crate::inventory::{Block, Job};
use crate::numerics::F16_CHAIN;
use crate::types::CACHE_LINE;

/// The kernels of one [`HalfPanel`] on one target. Tiles are features x tokens.
macro_rules! f16_sum_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta, boost $boost:literal: $summation:ident in $panel:ty;
        tiles: $($features:literal x $tokens:literal),+;
    ) => { rows_of!(F16, {
        #[cfg($built)]
        use $crate::generic::{f16_sums::{F16Sums, HalfPanel}, target::tiles};
        use $crate::inventory::*;

        #[cfg($built)]
        const _: () = assert!(<$panel>::CHAINS == Summation::$summation.f16_chains());
        const fn spec(name: &'static str, features: usize, tokens: usize) -> KernelSpec {
            let (packing, sizes) = (Layout::panels($crate::types::Format::F16), [features, tokens, Block::PANEL]);
            let spec = $crate::generic::kernel_spec::<$target>(name, packing, Form::F16, sizes, true);
            KernelSpec { summation: Summation::$summation, boost: $boost, ..spec }
        }
        const KERNELS: &[Kernel] = &[$(row!(
            spec(concat!($prefix, "_", $features, "x", $tokens), $features, $tokens),
            built if $built, tiles::<$target, F16Sums<$panel>, { $features / Block::PANEL }, $tokens>
        )),+];
        Rows { kernels: KERNELS, ..Rows::NONE }
    })};
}

/// The registers that hold an `f16` for each feature of a panel and each chain. As with a [`Vector`], a value is proof
/// that the CPU has its instructions.
pub(crate) trait HalfPanel: Copy {
    type Floats: Vector<Scalar = f32>;
    /// A register of one token's activations.
    type Activations: Copy;
    /// The depths of one step, each of which goes to a chain of its own: 1 or 2.
    const CHAINS: usize;
    /// The steps that one load of activations serves: at most 8.
    const STEPS: usize;

    unsafe fn zero() -> Self;
    /// The weights of one step. If `single`, it reads just one depth, and any other is zeros.
    unsafe fn load_weights(from: *const u8, single: bool) -> Self;
    /// The activations of [`HalfPanel::STEPS`] steps. If `single`, it reads just one, and the rest are zeros.
    unsafe fn load_activations(from: *const u8, single: bool) -> Self::Activations;
    /// Adds the weights times the activations of one step, rounding once.
    fn mul_add(self, weights: Self, activations: Self::Activations, step: usize) -> Self;
    /// Adds the sum of each feature's chains to its total, in `f32`.
    fn add_to(self, totals: &mut PanelSums);
}

pub(crate) struct F16Sums<H>(PhantomData<H>);

impl<H: HalfPanel> Family for F16Sums<H> {
    const LANES: usize = Block::PANEL;
    type Body<const PANELS: usize, const TOKENS: usize> = Tiled<F16Tile<H, PANELS, TOKENS>>;
}

pub(crate) struct F16Tile<H, const PANELS: usize, const TOKENS: usize>(PhantomData<H>);

const HALF: usize = size_of::<u16>();
/// From one depth of a panel to the next.
const DEPTH_BYTES: usize = Block::PANEL * HALF;

impl<H: HalfPanel, const PANELS: usize, const TOKENS: usize> Microkernel for F16Tile<H, PANELS, TOKENS> {
    type Sum = f32;
    const FEATURES: usize = PANELS * Block::PANEL;
    const TOKENS: usize = TOKENS;
    const PANELS: usize = PANELS;

    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        PANELS as isize * job.weight_stride
    }

    #[inline(always)]
    unsafe fn tile(
        job: &Job,
        weights: *const u8,
        activations: *const u8,
        sums: *mut u8,
        Place { should_prefetch, .. }: Place,
    ) {
        let (rows, span) = (tile::rows::<TOKENS>(job, activations), H::CHAINS * H::STEPS);
        let mut totals = [[PanelSums::ZERO; PANELS]; TOKENS];
        // SAFETY: every depth below is within the job's, and the last panel stores only the features that are left.
        unsafe {
            // Behind a compiler barrier, so that they stay in memory and leave the registers to the chains.
            let totals = &mut *(&raw mut totals).map_addr(tile::opaque);
            let mut depth = 0;
            while depth < job.depth {
                let end = job.depth.min(depth + H::CHAINS * F16_CHAIN);
                let mut chains = [[H::zero(); PANELS]; TOKENS];
                while depth + span <= end {
                    if should_prefetch {
                        let (first, lines) = (weights.add(depth * DEPTH_BYTES), span * DEPTH_BYTES / CACHE_LINE);
                        tile::prefetch_panels::<H::Floats>(job, first, lines, [PANELS, TOKENS]);
                    }
                    Self::add_products(job, &mut chains, weights, &rows, depth, false);
                    depth += span;
                }
                // These all go to the first chain, so with two there may be only one.
                const { assert!(H::CHAINS == 1 || H::CHAINS * H::STEPS == 2) };
                while depth < end {
                    Self::add_products(job, &mut chains, weights, &rows, depth, true);
                    depth = tile::opaque(depth + 1);
                }
                unrolled!(for H::Floats, token in 0..TOKENS, of at most [0 1 2 3 4 5 6 7] => {
                    for panel in 0..PANELS {
                        chains[token][panel].add_to(&mut totals[token][panel]);
                    }
                });
            }
            for token in 0..tile::opaque(TOKENS).min(TOKENS) {
                let row = sums.offset(token as isize * job.sum_stride).cast::<f32>();
                for panel in 0..PANELS {
                    let first = panel * Block::PANEL;
                    let count = if panel + 1 < PANELS { Block::PANEL } else { job.features - first };
                    totals[token][panel].store(row.add(first), count, job.accumulate);
                }
            }
        }
    }
}

impl<H: HalfPanel, const PANELS: usize, const TOKENS: usize> F16Tile<H, PANELS, TOKENS> {
    /// Adds the products from `depth` on that one load of activations serves, or a `single` one.
    #[inline(always)]
    unsafe fn add_products(
        job: &Job,
        chains: &mut [[H; PANELS]; TOKENS],
        weights: *const u8,
        rows: &[*const u8; TOKENS],
        depth: usize,
        single: bool,
    ) {
        // SAFETY: the caller's depths are within the job's.
        unsafe {
            let mut activations = [H::load_activations(rows[0].add(depth * HALF), single); TOKENS];
            for token in 1..TOKENS {
                activations[token] = H::load_activations(rows[token].add(depth * HALF), single);
            }
            unrolled!(for H::Floats, step in 0..if single { 1 } else { H::STEPS }, of at most [0 1 2 3 4 5 6 7] => {
                for panel in 0..PANELS {
                    let panel_start = weights.offset(panel as isize * job.weight_stride);
                    let loaded = H::load_weights(panel_start.add((depth + step * H::CHAINS) * DEPTH_BYTES), single);
                    for token in 0..TOKENS {
                        chains[token][panel] = chains[token][panel].mul_add(loaded, activations[token], step);
                    }
                }
            });
        }
    }
}
