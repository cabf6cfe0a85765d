//! Prefill: many queries. Vectors run across them, so the softmax needs no shuffles, and keys and values are broadcast
//! from where they lie.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::prefetch::TilePrefetcher;
use super::{NO_SCORE, Watch, biased, capped, normalizer, within};
use crate::generic::math::{Math, exp2_nonpositive};
use crate::generic::target::Body;
use crate::generic::tile::opaque;
use crate::inventory::{Attend, Phase};

/// From one row of queries, bias or state to the next.
const STRIDE: usize = Attend::QUERIES;

/// The height of a tile of one vector, which needs this many chains to fill the pipes. No tile is taller.
const TALLEST: usize = 8;

/// The routine whose full tiles are `VECTORS` of queries by `ROWS` keys, or as many elements of the values.
pub(crate) struct Prefill<V, const VECTORS: usize, const ROWS: usize>(PhantomData<V>);

impl<V: Math, const VECTORS: usize, const ROWS: usize> Body for Prefill<V, VECTORS, ROWS> {
    type Job = Attend;

    #[inline(always)]
    unsafe fn run(job: &Attend, keys: *const u8, values: *const u8, state: *mut u8) {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match job.phase {
                Phase::Start => Self::start(job, state.cast()),
                Phase::Block => Self::block(job, keys, values, state.cast()),
                Phase::Finish => Self::finish(job, state.cast()),
            }
        }
    }
}

impl<V: Math, const VECTORS: usize, const ROWS: usize> Prefill<V, VECTORS, ROWS> {
    #[inline(always)]
    unsafe fn start(job: &Attend, state: *mut f32) {
        for vector in 0..job.queries.div_ceil(V::LANES) {
            let first = vector * V::LANES;
            let lanes = V::LANES.min(job.queries - first);
            // SAFETY: all rows are padded to whole vectors.
            unsafe {
                let scale = V::splat(job.scale * LOG2_E);
                for row in 0..job.key_size {
                    let queries = job.query_data.add(row * STRIDE + first);
                    let loaded = if lanes == V::LANES { V::load(queries) } else { V::load_first(queries, lanes) };
                    loaded.mul(scale).store(queries);
                }
                V::splat(NO_SCORE).store(state.add(first));
                for row in 1..Attend::HEADER_ROWS + job.value_size {
                    V::zero().store(state.add(row * STRIDE + first));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn block(job: &Attend, keys: *const u8, values: *const u8, state: *mut f32) {
        const { assert!(matches!(VECTORS, 2 | 3) && ROWS <= TALLEST) };
        let mut scores = MaybeUninit::<[[V; VECTORS]; Attend::KEYS + TALLEST]>::uninit();
        let scores = scores.as_mut_ptr().cast::<V>();
        let strips = job.queries.div_ceil(VECTORS * V::LANES);
        let prefetchers = &mut [
            TilePrefetcher::new(job.prefetch[0], strips * job.keys.div_ceil(ROWS)),
            TilePrefetcher::new(job.prefetch[1], strips * (job.value_size / ROWS)),
        ];
        let mut first = 0;
        while first < job.queries {
            let left = (job.queries - first).div_ceil(V::LANES);
            // Two strips of two vectors are faster than one of three and one of one.
            let vectors = if left == 4 { 2 } else { left.min(VECTORS) };
            // SAFETY: the strip's vectors hold some of the job's queries, and the buffer has room for its scores.
            unsafe {
                match vectors {
                    3 if const { VECTORS == 3 } => {
                        Strip::<V, 3>::new(job, first, state, scores).run::<ROWS>(keys, values, prefetchers)
                    }
                    2 => Strip::<V, 2>::new(job, first, state, scores).run::<ROWS>(keys, values, prefetchers),
                    _ => Strip::<V, 1>::new(job, first, state, scores).run::<TALLEST>(keys, values, prefetchers),
                }
            }
            first += vectors * V::LANES;
        }
    }

    #[inline(always)]
    unsafe fn finish(job: &Attend, state: *mut f32) {
        // SAFETY: all rows are padded to whole vectors.
        unsafe {
            let mut watch = Watch(V::zero());
            for vector in 0..job.queries.div_ceil(V::LANES) {
                let state = state.add(vector * V::LANES);
                let factor = normalizer(V::load(state.add(STRIDE)));
                for row in Attend::HEADER_ROWS..Attend::HEADER_ROWS + job.value_size {
                    watch.see(V::load(state.add(row * STRIDE)).mul(factor)).store(state.add(row * STRIDE));
                }
            }
            job.finite.set(watch.all_finite());
        }
    }
}

/// `N` vectors of queries, and the keys of a block that any of them sees.
struct Strip<'a, V, const N: usize> {
    job: &'a Attend,
    first_query: usize,
    first_key: usize,
    keys: usize,
    /// The keys, counted from the first, that all of them see.
    open: [usize; 2],
    state: *mut f32,
    /// For each key, its scores and later its weights.
    scores: *mut [V; N],
}

impl<'a, V: Math, const N: usize> Strip<'a, V, N> {
    #[inline(always)]
    unsafe fn new(job: &'a Attend, first_query: usize, state: *mut f32, scores: *mut V) -> Self {
        let last_query = job.queries.min(first_query + N * V::LANES) - 1;
        // SAFETY: both are among the job's queries.
        let [earliest, latest] = unsafe { [*job.positions.add(first_query), *job.positions.add(last_query)] };
        let key = |position: f32, side: usize| ((position + job.reach[side]) as i32).clamp(0, job.keys as i32) as usize;
        let first_key = key(earliest, 0);
        let keys = key(latest, 1).saturating_sub(first_key);
        let open = [key(latest, 0) - first_key, key(earliest, 1).saturating_sub(first_key)];
        Self { job, first_query, first_key, keys, open, state: state.wrapping_add(first_query), scores: scores.cast() }
    }

    #[inline(always)]
    unsafe fn run<const ROWS: usize>(&self, keys: *const u8, values: *const u8, prefetchers: &mut [TilePrefetcher; 2]) {
        if self.keys == 0 {
            return;
        }
        let job = self.job;
        // SAFETY: the loops stay within the strip's keys and the values' size.
        unsafe {
            let keys = keys.offset(self.first_key as isize * job.key_stride);
            let values = values.offset(self.first_key as isize * job.value_stride);
            for tile in 0..self.keys.div_ceil(ROWS) {
                prefetchers[0].take::<V>();
                self.score::<ROWS>(keys, tile * ROWS);
            }
            self.adjust();
            let decay = self.weigh();
            let tiles = if job.skips_zeros { 0 } else { job.value_size / ROWS };
            for tile in 0..tiles {
                prefetchers[1].take::<V>();
                self.sum::<ROWS, false>(values, tile * ROWS, decay);
            }
            for element in tiles * ROWS..job.value_size {
                self.sum::<1, true>(values, element, decay);
            }
        }
    }

    #[inline(always)]
    unsafe fn load(row: *const f32) -> [V; N] {
        // SAFETY: the caller's row has the strip's vectors.
        unsafe {
            let mut vectors = [V::zero(); N];
            for vector in 0..N {
                vectors[vector] = V::load(row.add(vector * V::LANES));
            }
            vectors
        }
    }

    #[inline(always)]
    unsafe fn store(vectors: [V; N], row: *mut f32) {
        for vector in 0..N {
            // SAFETY: the caller's row has the strip's vectors.
            unsafe { vectors[vector].store(row.add(vector * V::LANES)) };
        }
    }

    /// The scores of `ROWS` keys from `first` on. Past the strip's end its last key repeats.
    #[inline(always)]
    unsafe fn score<const ROWS: usize>(&self, keys: *const u8, first: usize) {
        let job = self.job;
        // SAFETY: each row is one of the strip's keys, and the buffer has room for a tile past its end.
        unsafe {
            let mut rows = [keys.cast::<f32>(); ROWS];
            for row in 0..ROWS {
                let key = (first + row).min(self.keys - 1);
                rows[row] = keys.offset(key as isize * job.key_stride).map_addr(opaque).cast();
            }
            let mut tile = [[V::zero(); N]; ROWS];
            let queries = job.query_data.add(self.first_query);
            core::hint::assert_unchecked(job.key_size > 0);
            for depth in 0..job.key_size {
                let queries = Self::load(queries.add(depth * STRIDE));
                for row in 0..ROWS {
                    let key = V::splat(rows[row].add(depth).read());
                    for vector in 0..N {
                        tile[row][vector] = queries[vector].mul_add(key, tile[row][vector]).settled();
                    }
                }
            }
            for row in 0..ROWS {
                Self::store(tile[row], self.scores.add(first + row).cast());
            }
        }
    }

    /// Applies the cap, the bias and the reach.
    #[inline(always)]
    unsafe fn adjust(&self) {
        let job = self.job;
        // SAFETY: the loops stay within the strip's keys, whose scores are written.
        unsafe {
            if job.cap != 0.0 {
                for index in 0..self.keys * N {
                    let score = self.scores.cast::<V>().add(index);
                    *score = capped(job, *score);
                }
            }
            if !job.bias.is_null() {
                for key in 0..self.keys {
                    let bias = match job.shared_bias {
                        true => [V::splat(*job.bias.add(self.first_key + key)); N],
                        false => Self::load(job.bias.add((self.first_key + key) * STRIDE + self.first_query)),
                    };
                    let scores = &mut *self.scores.add(key);
                    for vector in 0..N {
                        scores[vector] = biased(scores[vector], bias[vector]);
                    }
                }
            }
            let positions = Self::load(job.positions.add(self.first_query));
            for [start, end] in [[0, self.open[0]], [self.open[1].max(self.open[0]), self.keys]] {
                for key in start..end.min(self.keys) {
                    let (scores, key) = (&mut *self.scores.add(key), V::splat((self.first_key + key) as i32 as f32));
                    for vector in 0..N {
                        let first = positions[vector].add(V::splat(job.reach[0]));
                        let end = positions[vector].add(V::splat(job.reach[1]));
                        scores[vector] = within(scores[vector], key, first, end);
                    }
                }
            }
        }
    }

    /// One step of the online softmax: it replaces scores by weights, and returns the factors that rescale the sums so
    /// far.
    #[inline(always)]
    unsafe fn weigh(&self) -> [V; N] {
        // SAFETY: the loops stay within the strip's keys, whose scores are written.
        unsafe {
            let before = Self::load(self.state);
            let (mut greatest, mut decay, mut totals) = (before, before, Self::load(self.state.add(STRIDE)));
            for key in 0..self.keys {
                for vector in 0..N {
                    greatest[vector] = greatest[vector].max((*self.scores.add(key))[vector]);
                }
            }
            for vector in 0..N {
                decay[vector] = exp2_nonpositive(before[vector].sub(greatest[vector]));
                totals[vector] = totals[vector].mul(decay[vector]);
            }
            for key in 0..self.keys {
                let scores = &mut *self.scores.add(key);
                for vector in 0..N {
                    scores[vector] = exp2_nonpositive(scores[vector].sub(greatest[vector]));
                    totals[vector] = totals[vector].add(scores[vector]);
                }
            }
            Self::store(greatest, self.state);
            Self::store(totals, self.state.add(STRIDE));
            decay
        }
    }

    /// Adds `ROWS` elements of the weighted values, from `first` on, to their sums.
    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const SKIPS_ZEROS: bool>(&self, values: *const u8, first: usize, decay: [V; N]) {
        // SAFETY: the caller's elements are within the values' size.
        unsafe {
            let sums = self.state.add((Attend::HEADER_ROWS + first) * STRIDE);
            let mut tile = [[V::zero(); N]; ROWS];

            let mut values = values.cast::<f32>().add(first);
            for key in 0..self.keys {
                let weights = Self::load(self.scores.add(key).cast());
                for row in 0..ROWS {
                    let value = V::splat(values.add(row).read());
                    for vector in 0..N {
                        let weight = weights[vector];
                        let value = if SKIPS_ZEROS { value.zero_where(weight.equal(V::zero())) } else { value };
                        tile[row][vector] = weight.mul_add(value, tile[row][vector]).settled();
                    }
                }
                values = values.wrapping_byte_offset(self.job.value_stride);
            }
            for row in 0..ROWS {
                for vector in 0..N {
                    let sum = sums.add(row * STRIDE + vector * V::LANES);
                    V::load(sum).mul_add(decay[vector], tile[row][vector]).store(sum);
                }
            }
        }
    }
}
