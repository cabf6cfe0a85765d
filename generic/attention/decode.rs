//! Decoding: a few queries against a long KV cache. Vectors run along the head, and each key and value is read from
//! memory once.
//!
//! A score is summed in 16 lanes, however many registers that takes, so all instruction sets give the same bits.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::kv_cache::{KvElement, LoadHalves};
use super::prefetch::Prefetcher;
use super::{NO_SCORE, Watch, biased, capped, fold, normalizer, within};
use crate::generic::math::{Math, exp2_nonpositive};
use crate::generic::target::Body;
use crate::inventory::{Attend, Phase};

const LANES: usize = Attend::LANES;

/// The vectors of sums that a tile has for each query.
const WIDTH: usize = 4;

/// One query's work on a block.
#[repr(C, align(64))]
struct Row {
    /// Four partial sums for each key.
    quads: [f32; WIDTH * Attend::KEYS],
    /// Scores, and later weights.
    weights: [f32; Attend::KEYS],
    /// The factor of the sums so far, in each lane.
    decay: [f32; LANES],
}

/// The routine for a KV cache of `T`, whose register tiles have up to `QUERIES` queries.
pub(crate) struct Decode<W, T, const QUERIES: usize>(PhantomData<(W, T)>);

impl<V: Math, W: LoadHalves<Floats = V>, T: KvElement, const QUERIES: usize> Body for Decode<W, T, QUERIES> {
    type Job = Attend;

    #[inline(always)]
    unsafe fn run(job: &Attend, keys: *const u8, values: *const u8, state: *mut u8) {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match job.phase {
                Phase::Start => start(job, state.cast()),
                Phase::Block => Self::block(job, keys.cast(), values.cast(), state.cast()),
                Phase::Finish => finish::<V>(job, state.cast()),
            }
        }
    }
}

/// Runs a body for each tile of queries, with a constant for its height. Tiles are about equally tall.
macro_rules! by_queries {
    ($job:ident, $first:ident, $height:ident => $body:expr) => {
        let mut $first = 0;
        while $first < $job.queries {
            let left = $job.queries - $first;
            let height = if left > QUERIES && left < 2 * QUERIES { left.div_ceil(2) } else { left.min(QUERIES) };
            by_queries!(@each height, $height => $body; 1 2 3 4);
            $first += height;
        }
    };
    (@each $found:ident, $height:ident => $body:expr; $($value:literal)*) => {$(
        if const { $value <= QUERIES } && $found == $value {
            const $height: usize = $value;
            $body
        }
    )*};
}

impl<V: Math, W: LoadHalves<Floats = V>, T: KvElement, const QUERIES: usize> Decode<W, T, QUERIES> {
    #[inline(always)]
    unsafe fn block(job: &Attend, keys: *const T, values: *const T, state: *mut f32) {
        const { assert!(QUERIES <= 4) };
        let mut rows = MaybeUninit::<[Row; Attend::FEW_QUERIES]>::uninit();
        let rows = rows.as_mut_ptr().cast::<Row>();
        let passes = job.queries.div_ceil(QUERIES);
        let (next_values, next_keys) =
            (&mut Prefetcher::new(job.prefetch[0], passes), &mut Prefetcher::new(job.prefetch[1], passes));
        // SAFETY: each query has a row and a state, and each step reads only what the one before wrote.
        unsafe {
            by_queries!(job, first, N => Self::score::<N>(job, keys, job.query_data.add(first * job.key_size), rows.add(first), next_values));
            for query in 0..job.queries {
                weigh::<V>(job, query, rows.add(query), state.add(query * job.record()));
            }
            if job.skips_zeros {
                for query in 0..job.queries {
                    for vector in 0..job.value_size / V::LANES {
                        let state = state.add(query * job.record());
                        Self::sum::<1, 1, true>(job, values, vector * V::LANES, rows.add(query), state, next_keys);
                    }
                }
            } else {
                by_queries!(job, first, N => Self::sums::<N>(job, values, rows.add(first), state.add(first * job.record()), next_keys));
            }
        }
    }

    /// The quads of `N` queries, for whole vectors of keys. Past the block's end its last key repeats.
    #[inline(always)]
    unsafe fn score<const N: usize>(
        job: &Attend,
        keys: *const T,
        queries: *const f32,
        rows: *mut Row,
        prefetcher: &mut Prefetcher,
    ) {
        let (parts, tile_keys) = (LANES / V::LANES, V::LANES / WIDTH);
        let (mut next, mut left) = (keys, job.keys);
        for tile in 0..job.keys.next_multiple_of(V::LANES) / tile_keys {
            // SAFETY: each pointer is at one of the block's keys, whose size is a multiple of 16.
            unsafe {
                let mut sources = [keys; WIDTH];
                for key in 0..tile_keys {
                    sources[key] = next;
                    if left > 1 {
                        (next, left) = (next.byte_offset(job.key_stride), left - 1);
                    }
                }
                let mut sums = [[V::zero(); WIDTH]; N];
                core::hint::assert_unchecked(job.key_size >= LANES);
                for step in 0..job.key_size / LANES {
                    prefetcher.step::<V>(WIDTH * V::LANES * size_of::<T>());
                    for index in 0..WIDTH {
                        let depth = step * LANES + index % parts * V::LANES;
                        let from = sources[index / parts].add(depth);

                        let key = T::load::<W>(from);
                        for query in 0..N {
                            let factor = V::load(queries.add(query * job.key_size + depth));
                            sums[query][index] = factor.mul_add(key, sums[query][index]).settled();
                        }
                    }
                }
                for query in 0..N {
                    let quads = (&raw mut (*rows.add(query)).quads).cast::<f32>();
                    fold::to_quads(sums[query]).store(quads.add(tile * V::LANES));
                }
            }
        }
    }

    /// Adds the weighted values to the sums of `N` queries.
    #[inline(always)]
    unsafe fn sums<const N: usize>(
        job: &Attend,
        values: *const T,
        rows: *const Row,
        state: *mut f32,
        prefetcher: &mut Prefetcher,
    ) {
        let mut first = 0;
        // SAFETY: each tile lies within the values' size, which is a multiple of 16.
        unsafe {
            while first + WIDTH * V::LANES <= job.value_size {
                Self::sum::<N, WIDTH, false>(job, values, first, rows, state, prefetcher);
                first += WIDTH * V::LANES;
            }
            if const { WIDTH * V::LANES > LANES } && first + 2 * V::LANES <= job.value_size {
                Self::sum::<N, 2, false>(job, values, first, rows, state, prefetcher);
                first += 2 * V::LANES;
            }
            if const { V::LANES == LANES } && first < job.value_size {
                Self::sum::<N, 1, false>(job, values, first, rows, state, prefetcher);
            }
        }
    }

    /// The tile of `VECTORS` vectors of elements, from `first` on.
    #[inline(always)]
    unsafe fn sum<const N: usize, const VECTORS: usize, const SKIPS_ZEROS: bool>(
        job: &Attend,
        values: *const T,
        first: usize,
        rows: *const Row,
        state: *mut f32,
        prefetcher: &mut Prefetcher,
    ) {
        // SAFETY: the caller's tile lies within the values' size.
        unsafe {
            let sums = state.add(Attend::HEADER + first);
            let mut tile = [[V::zero(); VECTORS]; N];
            for query in 0..N {
                let decay = V::load((&raw const (*rows.add(query)).decay).cast());
                for vector in 0..VECTORS {
                    tile[query][vector] = V::load(sums.add(query * job.record() + vector * V::LANES)).mul(decay);
                }
            }
            let mut values = values.add(first);
            for key in 0..job.keys {
                prefetcher.step::<V>(VECTORS * V::LANES * size_of::<T>());
                let mut weights = [V::zero(); N];
                for vector in 0..VECTORS {
                    let value = T::load::<W>(values.add(vector * V::LANES));
                    for query in 0..N {
                        if vector == 0 {
                            weights[query] =
                                V::splat((&raw const (*rows.add(query)).weights).cast::<f32>().add(key).read());
                        }
                        let weight = weights[query];
                        let value = if SKIPS_ZEROS { value.zero_where(weight.equal(V::zero())) } else { value };
                        tile[query][vector] = weight.mul_add(value, tile[query][vector]).settled();
                    }
                }
                values = values.wrapping_byte_offset(job.value_stride);
            }
            for query in 0..N {
                for vector in 0..VECTORS {
                    tile[query][vector].store(sums.add(query * job.record() + vector * V::LANES));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn start(job: &Attend, state: *mut f32) {
    for query in 0..job.queries {
        // SAFETY: each query has a record.
        unsafe {
            let state = state.add(query * job.record());
            state.cast::<[f32; LANES]>().write([NO_SCORE; LANES]);
            state.add(LANES).write_bytes(0, job.record() - LANES);
        }
    }
}

/// One query's step of the online softmax: it makes weights of its quads, and updates its greatest score and total.
#[inline(always)]
unsafe fn weigh<V: Math>(job: &Attend, query: usize, row: *mut Row, state: *mut f32) {
    let (vectors, parts) = (job.keys.div_ceil(V::LANES), LANES / V::LANES);
    // SAFETY: the row has quads for these vectors, and the bias is padded to them.
    unsafe {
        let (quads, weights) = ((&raw const (*row).quads).cast::<[V; WIDTH]>(), (&raw mut (*row).weights).cast::<V>());
        let position = *job.positions.add(query);
        let (first, end) = (position + job.reach[0], (position + job.reach[1]).min(job.keys as i32 as f32));
        let all_seen = first <= 0.0 && end == (vectors * V::LANES) as i32 as f32;
        let bias = job.bias.wrapping_add(if job.shared_bias { 0 } else { query * Attend::KEYS });
        let before = V::load(state);
        let mut greatest = before;
        for vector in 0..vectors {
            let mut score = fold::from_quads(*quads.add(vector)).mul(V::splat(job.scale * LOG2_E));
            if job.cap != 0.0 {
                score = capped(job, score);
            }
            if !job.bias.is_null() {
                score = biased(score, V::load(bias.add(vector * V::LANES)));
            }
            if !all_seen {
                let keys = score.lane_numbers().add(V::splat((vector * V::LANES) as i32 as f32));
                score = within(score, keys, V::splat(first), V::splat(end));
            }
            greatest = greatest.max(score);
            weights.add(vector).write(score);
        }

        // After the first few blocks a greater score is rare, and the rest need not wait to learn its value.
        let mut decay = V::splat(1.0);
        if V::mask_bits(before.less(greatest)) == 0 {
            greatest = before;
        } else {
            greatest = V::splat(greatest.max_lane());
            decay = exp2_nonpositive(before.sub(greatest));
        }
        decay.store((&raw mut (*row).decay).cast());
        for part in 0..parts {
            let totals = state.add(LANES + part * V::LANES);
            let (mut total, mut vector) = (V::load(totals).mul(decay), part);
            while vector < vectors {
                let weight = exp2_nonpositive(weights.add(vector).read().sub(greatest));
                weights.add(vector).write(weight);
                total = total.add(weight);
                vector += parts;
            }
            total.store(totals);
            greatest.store(state.add(part * V::LANES));
        }
    }
}

/// Merges the pieces in order, into the first.
#[inline(always)]
unsafe fn finish<V: Math>(job: &Attend, state: *mut f32) {
    let stride = job.queries * job.record();
    // SAFETY: each query has a record in each piece.
    unsafe {
        let mut watch = Watch(V::zero());
        for query in 0..job.queries {
            let state = state.add(query * job.record());
            let (mut greatest, mut total) = (V::load(state), V::zero());
            for piece in 1..job.pieces {
                greatest = greatest.max(V::load(state.add(piece * stride)));
            }
            // Each piece's factor takes the place of its greatest score.
            for piece in 0..job.pieces {
                let state = state.add(piece * stride);
                let factor = exp2_nonpositive(V::load(state).sub(greatest));
                total = factor.mul_add(V::splat(fold::total::<V>(state.add(LANES))), total);
                factor.store(state);
            }
            let normalizer = normalizer(total);
            for vector in 0..job.value_size / V::LANES {
                let (sums, mut sum) = (state.add(Attend::HEADER + vector * V::LANES), V::zero());
                for piece in 0..job.pieces {
                    sum = V::load(state.add(piece * stride)).mul_add(V::load(sums.add(piece * stride)), sum);
                }
                watch.see(sum.mul(normalizer)).store(sums);
            }
        }
        job.finite.set(watch.all_finite());
    }
}
