//! What all generic microkernels share: the two loops over a job's register tiles, and the storing of a tile's
//! accumulators.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::marker::PhantomData;
use core::num::Wrapping;
use core::ops::Add;

use super::target::Body;
use super::vector::Vector;
use crate::inventory::{Block, Job, Upcoming};
use crate::types::CACHE_LINE;

/// Tiles of up to this many tokens wait on their weights. They serve products of few tokens, or the edges of others.
const FEW_TOKENS: usize = 3;
/// Under this depth, a tile's time goes to storing its sums.
const SHALLOW: usize = 16;

/// A job with fewer weights than this does not prefetch them, unless it accumulates. Most of its prefetches would land
/// past their end, and each that meets an unmapped page walks the page tables.
const FEW_WEIGHTS: usize = 1 << 14;
/// The same for a job that [spreads](Microkernel::SPREADS) its panels. Fewer may well be in the L2 cache, where
/// prefetches only take the slots of loads, and its long streams suit the hardware prefetcher if they are not.
const CACHED_WEIGHTS: usize = 1 << 18;

/// Where a tile lies in its job.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Whether the tile should prefetch its weights. Rows of tiles after the first find theirs in the L2 cache already.
    pub should_prefetch: bool,
    /// Its first feature.
    pub feature: usize,
    /// The features between one of its panels and the next. Only tiles that [spread](Microkernel::SPREADS) have any.
    pub gap: usize,
}

/// The arithmetic of one register tile.
pub(crate) trait Microkernel {
    type Sum;
    const FEATURES: usize;
    const TOKENS: usize;
    /// Whether a job is never more than one tile wide.
    const ONE_ACROSS: bool = false;
    /// The panels that a tile reads, if it reads panels.
    const PANELS: usize = Self::FEATURES.div_ceil(Block::PANEL);

    /// Whether its panels may lie apart, so that each is followed in the next tile by its neighbour in memory. A
    /// prefetcher runs past the end of a panel, which otherwise wastes up to half of what the L2 cache delivers.
    const SPREADS: bool = false;

    /// From one tile's weights to those of the next.
    #[inline(always)]
    fn tile_stride(job: &Job) -> isize {
        (Self::FEATURES / Block::PANEL) as isize * job.weight_stride
    }

    /// # Safety
    /// As for [`Body::run`](super::target::Body::run), with the pointers at one of the job's tiles.
    unsafe fn tile(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8, place: Place);
}

/// The body that runs a job a row of tiles at a time, so that their activations stay in the nearest cache.
pub(crate) struct Tiled<K>(PhantomData<K>);

impl<K: Microkernel> Body for Tiled<K> {
    type Job = Job;

    #[inline(always)]
    unsafe fn run(job: &Job, weights: *const u8, mut activations: *const u8, mut sums: *mut u8) {
        let (tiles, width) = (job.features / K::FEATURES, CACHE_LINE / size_of::<K::Sum>());
        let spreads = K::SPREADS && tiles > 1 && job.depth >= SHALLOW;
        let (panel_stride, gap) = (job.weight_stride, if spreads { (tiles - 1) * width } else { 0 });
        let job = if spreads { &Job { weight_stride: panel_stride * tiles as isize, ..*job } } else { job };
        let mut token = 0;
        loop {
            let (mut feature, mut weights) = (0, weights);
            loop {
                let job = behind_barrier(job);
                let least = if spreads && K::TOKENS < FEW_TOKENS { CACHED_WEIGHTS } else { FEW_WEIGHTS };
                let should_prefetch =
                    (K::TOKENS == 1 || token == 0) && (job.features * job.depth >= least || job.accumulate);
                let (first_row, first_sum) =
                    (compiler_barrier(activations), sums.wrapping_add(feature * size_of::<K::Sum>()));
                if K::PANELS > 0 && K::TOKENS >= FEW_TOKENS && !spreads && job.upcoming.share > 0 {
                    prefetch_next_panels(
                        job.upcoming.from(feature / K::FEATURES * K::PANELS, token),
                        K::TOKENS,
                        K::PANELS,
                    );
                }
                // SAFETY: a job is made of whole tiles, and has at least one, of some depth.
                unsafe {
                    core::hint::assert_unchecked(job.depth > 0);
                    K::tile(job, weights, first_row, first_sum, Place { should_prefetch, feature, gap });
                }
                feature += if spreads { width } else { K::FEATURES };
                if K::ONE_ACROSS || if spreads { feature > gap } else { feature >= job.features } {
                    break;
                }
                weights = weights.wrapping_offset(if spreads { panel_stride } else { K::tile_stride(job) });
            }
            let job = behind_barrier(job);
            token += K::TOKENS;
            if token == job.tokens {
                break;
            }
            activations = activations.wrapping_offset(K::TOKENS as isize * job.activation_stride);
            sums = sums.wrapping_offset(K::TOKENS as isize * job.sum_stride);
        }
    }
}

/// Whether a tile of whole panels should [spread](Microkernel::SPREADS) them.
pub(crate) const fn spreads<V: Vector>(vectors: usize, tokens: usize) -> bool {
    let bytes = vectors * size_of::<V>();
    tokens <= FEW_TOKENS && bytes > CACHE_LINE && bytes.is_multiple_of(CACHE_LINE) && !V::EMULATED
}

/// Prefetches a tile's share of the next job's panels into the L2 cache.
#[inline(always)]
pub(crate) fn prefetch_next_panels(hint: Upcoming, tokens: usize, panels: usize) {
    let mut offset = 0;
    while offset < tokens * hint.share {
        for panel in 0..panels {
            prefetch_far(hint.from(panel, 0).address.wrapping_add(offset));
        }
        // Behind a compiler barrier, since unrolling this loop would only add code.
        offset = opaque(offset + CACHE_LINE);
    }
}

/// Prefetches a line into the L2 cache.
#[inline(always)]
#[allow(unused_variables, reason = "other architectures have no such hint")]
pub(crate) fn prefetch_far(address: usize) {
    // SAFETY: a prefetch never faults, and every CPU of these architectures has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T1 }>(core::ptr::without_provenance(address));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

/// Visits a tile's sums in the order that holds its shorter side in registers.
macro_rules! for_each_sum {
    (($vector:ident in $vectors:expr, $token:ident in $tokens:expr) => $body:block) => {
        for outer in 0..$vectors.max($tokens) {
            for inner in 0..$vectors.min($tokens) {
                let ($vector, $token) = if $vectors > $tokens { (outer, inner) } else { (inner, outer) };
                $body
            }
        }
    };
}
pub(super) use for_each_sum;

/// A compiler barrier for a number: it returns the same value, which the optimiser can no longer reason about. It emits
/// no code, and being pure it may still be moved or merged.
#[inline(always)]
#[allow(unused_mut, reason = "other architectures leave the number as it is")]
pub(crate) fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is empty.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// A compiler barrier for a pointer: it returns the same address, which the optimiser can neither reason about nor
/// compute before it gets here. So unlike [`opaque`], it also stops hoisting out of loops. It emits no code.
#[inline(always)]
#[allow(unused_mut, reason = "other architectures leave the address as it is")]
pub(crate) fn compiler_barrier<T>(pointer: *const T) -> *const T {
    let mut address = pointer.addr();
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is empty.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) address, options(nomem, nostack, preserves_flags));
    }
    pointer.with_addr(address)
}

/// The same job behind a compiler barrier, so that its fields must be loaded again. Otherwise compilers hoist out of
/// the loops all that any tile might need, and spill it, which takes longer than a shallow tile does.
#[inline(always)]
fn behind_barrier(job: &Job) -> &Job {
    // SAFETY: the address is the same.
    unsafe { &*compiler_barrier(job) }
}

/// The length of a loop that must stay one. WebAssembly has no assembly to hide it in, so there it goes through memory.
#[inline(always)]
pub(crate) fn rolled<V: Vector>(length: usize) -> usize {
    if V::LOADS_FIRST { core::hint::black_box(length) } else { opaque(length) }
}

/// Each token's activations. Their addresses are behind a compiler barrier, or the compiler would derive each from the
/// one before with an addition inside the depth loop.
#[inline(always)]
pub(crate) fn rows<const TOKENS: usize>(job: &Job, activations: *const u8) -> [*const u8; TOKENS] {
    let mut rows = [activations; TOKENS];
    for token in 1..TOKENS {
        rows[token] = rows[token - 1].wrapping_offset(job.activation_stride).map_addr(opaque);
    }
    rows
}

/// The prefetch distance in bytes from a panel's current line, when `panels` that lie `stride` apart are read side by
/// side. It is a whole tile if that has at most `next_tile` bytes.
#[inline(always)]
pub(crate) fn prefetch_distance(stride: isize, panels: usize, next_tile: usize) -> usize {
    /// The bytes that memory delivers during its own latency, with a margin since kernels prefetch in bursts.
    const DISTANCE: usize = 8192;
    // A short panel runs into its neighbour, which is here already. The same place in the next tile is not.
    match stride.unsigned_abs().wrapping_mul(panels) {
        tile if panels > 1 && tile <= next_tile => tile << usize::from(tile < DISTANCE / 2),
        _ => DISTANCE / panels,
    }
}

/// Prefetches `lines` lines in each of a tile's panels, at the [prefetch distance](prefetch_distance) from `first`.
#[inline(always)]
pub(crate) fn prefetch_panels<V: Vector>(job: &Job, first: *const u8, lines: usize, [panels, tokens]: [usize; 2]) {
    /// What the L1 cache can hold beside the tile that is being read.
    const NEXT_TILE: usize = 20 << 10;
    // Hardware keeps up with eight streams by itself, and with four if each line takes just one instruction. Arm cores
    // also do with one, where hints would take a GEMM's slots.
    let is_left_to_hardware = panels >= if tokens == 1 && size_of::<V>() == CACHE_LINE { 4 } else { 8 };
    for panel in 0..if is_left_to_hardware || V::BY_LANE && panels == 1 { 0 } else { panels } {
        for line in 0..lines {
            let first = first.wrapping_offset(panel as isize * job.weight_stride);
            V::prefetch(first.wrapping_add(line * CACHE_LINE).wrapping_add(prefetch_distance(
                job.weight_stride,
                panels,
                NEXT_TILE,
            )));
        }
    }
}

/// Prefetches the memory of a tile's sums before it starts, so that storing them does not stall. A shallow tile ends
/// too soon to gain.
#[inline(always)]
pub(crate) fn prefetch_sums<V: Vector, const VECTORS: usize, const TOKENS: usize>(job: &Job, sums: *mut u8) {
    if job.depth < SHALLOW {
        return;
    }
    let (bytes, mut row) = (VECTORS * size_of::<V>(), compiler_barrier(sums));
    for _ in 0..TOKENS {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            // By last bytes: where a row is not aligned, the tile before has brought in its first line.
            V::prefetch(row.wrapping_add(bytes - 1 - line * CACHE_LINE));
        }
        row = row.wrapping_offset(job.sum_stride);
    }
}

/// How a tile's last vector deals with a job that is too narrow to fill it.
#[derive(Clone, Copy)]
pub(crate) enum Edge {
    /// It has empty lanes, which are never stored.
    Partial,
    /// It is moved back to overlap the vector before. The lanes that they share get equal sums.
    Overlapping,
    /// It may be empty, as may those before it.
    Padded,
}

/// How sums are added to those in memory.
pub(crate) trait Addition<V: Vector> {
    /// Whether the lanes hold the bits of `i32`s.
    const IS_EXACT: bool = false;

    fn vectors(a: V, b: V) -> V;
}

pub(crate) struct FloatAddition;

impl<V: Vector> Addition<V> for FloatAddition {
    #[inline(always)]
    fn vectors(a: V, b: V) -> V {
        a.add(b)
    }
}

/// The features that are left for a tile's last vector.
#[inline(always)]
fn last_lanes<V: Vector, const VECTORS: usize>(job: &Job) -> usize {
    job.features.min(VECTORS * V::LANES) - (VECTORS - 1) * V::LANES
}

/// Zeros in the lanes of a tile's last vector that have a feature, and quiet NaNs in the empty ones. An infinite
/// activation raises the invalid flag when it meets the zeros of a partial load, but not when it meets NaN.
#[inline(always)]
pub(crate) unsafe fn nan_padding<V: Vector, const VECTORS: usize>(job: &Job) -> V {
    const ZEROS_THEN_NANS: &[[u64; CACHE_LINE / 8]; 2] = &[[0; _], [u64::MAX; _]];
    // SAFETY: no vector is longer than a line, and the caller vouches for the CPU.
    unsafe { V::load(ZEROS_THEN_NANS.as_ptr().add(1).cast::<V::Scalar>().sub(last_lanes::<V, VECTORS>(job))) }
}

/// The panels that a tile has before this vector's.
#[inline(always)]
pub(crate) fn gaps_before<V: Vector>(vector: usize) -> usize {
    vector * size_of::<V>() / CACHE_LINE
}

impl Edge {
    /// Where a vector starts in a row of the tile.
    #[inline(always)]
    fn start<V: Vector, const VECTORS: usize>(self, job: &Job, vector: usize) -> usize {
        match self {
            Self::Overlapping if vector > 0 && vector + 1 == VECTORS => {
                (vector - 1) * V::LANES + last_lanes::<V, VECTORS>(job)
            }
            _ => vector * V::LANES,
        }
    }

    /// One vector of a row that ends with the tile's last feature.
    #[inline(always)]
    pub unsafe fn load<V: Vector, const VECTORS: usize>(self, job: &Job, row: *const V::Scalar, vector: usize) -> V {
        // SAFETY: each arm reads only the tile's lanes.
        unsafe {
            let from = row.add(self.start::<V, VECTORS>(job, vector));
            match self {
                Self::Partial if vector + 1 == VECTORS => V::load_first(from, last_lanes::<V, VECTORS>(job)),
                _ => V::load(from),
            }
        }
    }

    /// Stores a tile's sums, or adds them to those in memory.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const VECTORS: usize, const TOKENS: usize>(
        self,
        job: &Job,
        tile: [[V; VECTORS]; TOKENS],
        sums: *mut u8,
    ) {
        // SAFETY: the caller's promises are the same.
        unsafe { self.store_with::<V, FloatAddition, VECTORS, TOKENS>(job, tile, sums, 0) }
    }

    #[inline(always)]
    pub unsafe fn store_with<V: Vector, A: Addition<V>, const VECTORS: usize, const TOKENS: usize>(
        self,
        job: &Job,
        mut tile: [[V; VECTORS]; TOKENS],
        sums: *mut u8,
        gap: usize,
    ) {
        let (job, masked) = (behind_barrier(job), matches!(self, Self::Partial) && V::MASKS);
        let stride = job.sum_stride;
        // SAFETY: each arm touches only the tile's lanes.
        unsafe {
            if !masked && !matches!(self, Self::Overlapping) && job.features < VECTORS * V::LANES {
                let (spilled, width) = (tile, VECTORS * V::LANES);
                return match const { A::IS_EXACT } {
                    true => store_spilled::<Wrapping<i32>>(job, spilled.as_ptr().cast(), width, TOKENS, sums),
                    false => store_spilled::<V::Scalar>(job, spilled.as_ptr().cast(), width, TOKENS, sums),
                };
            }
            let (edge, lanes) = (if masked { self } else { Self::Overlapping }, last_lanes::<V, VECTORS>(job));
            let last = edge.start::<V, VECTORS>(job, VECTORS - 1);
            if job.accumulate {
                let sums = compiler_barrier(sums);
                for token in 0..TOKENS {
                    let row = sums.offset(token as isize * stride).cast::<V::Scalar>();
                    for vector in 0..VECTORS {
                        let row = row.add(gaps_before::<V>(vector) * gap);
                        tile[token][vector] =
                            A::vectors(edge.load::<V, VECTORS>(job, row, vector), tile[token][vector]);
                    }
                }
            }
            for token in 0..TOKENS {
                let row = sums.offset(token as isize * stride).cast::<V::Scalar>();
                for vector in 0..VECTORS {
                    let start = if vector + 1 == VECTORS { last } else { vector * V::LANES };
                    let to = row.add(start + gaps_before::<V>(vector) * gap);
                    match edge {
                        Self::Partial if vector + 1 == VECTORS => tile[token][vector].store_first(to, lanes),
                        _ => tile[token][vector].store(to),
                    }
                }
            }
        }
    }
}

/// Stores a tile that is wider than its job. Without masks that takes much code, so kernels share this one copy.
/// Its ABI tells them that it does not unwind, which spares each a landing pad.
#[inline(never)]
unsafe extern "C" fn store_spilled<T: Copy + Add<Output = T>>(
    job: &Job,
    tile: *const T,
    width: usize,
    tokens: usize,
    sums: *mut u8,
) {
    for token in 0..tokens {
        // SAFETY: the job is this one tile wide, and narrower than `width`.
        unsafe {
            let (from, to) = (tile.add(token * width), sums.offset(token as isize * job.sum_stride).cast::<T>());
            for feature in 0..job.features {
                let (sum, to) = (from.add(feature).read(), to.add(feature));
                to.write(if job.accumulate { to.read() + sum } else { sum });
            }
        }
    }
}
