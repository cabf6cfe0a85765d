//! Prefill: many queries. Vectors run across them, so the softmax needs no shuffles, and keys and values are broadcast
//! from where they lie.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr;

use super::prefetch::TilePrefetcher;
use super::state::{Columns, State};
use super::{biased, capped, sloped, within};
use crate::generic::math::{Math, exp2_nonpositive};
use crate::generic::target::{Body, Target};
use crate::generic::tile::opaque;
use crate::inventory::{Attend, Phase};
use crate::numerics::attention::CHAINS;

/// The height of a tile of one vector, which needs this many sums to fill the pipes. No tile is taller.
const TALLEST: usize = 8;

/// The routine whose full tiles are `VECTORS` of queries by `ROWS` keys, or as many elements of the values.
pub(crate) struct Prefill<T, V, const VECTORS: usize, const ROWS: usize>(PhantomData<(T, V)>);

impl<T: Target, V: Math, const VECTORS: usize, const ROWS: usize> Body for Prefill<T, V, VECTORS, ROWS> {
    type Job = Attend;

    #[inline(always)]
    unsafe fn run(job: &Attend, keys: *const u8, values: *const u8, state: *mut u8) {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match job.phase {
                Phase::Block => return Self::block(job, keys, values, state.cast()),
                Phase::Start => Self::scale_queries(job),
                _ => {}
            }
            T::run::<State<V>>(&Columns::of_prefill(job), ptr::null(), ptr::null(), state);
        }
    }
}

impl<T: Target, V: Math, const VECTORS: usize, const ROWS: usize> Prefill<T, V, VECTORS, ROWS> {
    /// It also clears the lanes past the last query.
    #[inline(always)]
    unsafe fn scale_queries(job: &Attend) {
        for vector in 0..job.queries.div_ceil(V::LANES) {
            let first = vector * V::LANES;
            let lanes = V::LANES.min(job.queries - first);
            // SAFETY: all rows are padded to whole vectors.
            unsafe {
                let scale = V::splat(job.scale * LOG2_E);
                for row in 0..job.key_size {
                    let queries = job.query_data.add(row * job.stride + first);
                    let loaded = if lanes == V::LANES { V::load(queries) } else { V::load_first(queries, lanes) };
                    loaded.mul(scale).store(queries);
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
        // SAFETY: the job's spans outlast the call.
        let prefetchers = &mut unsafe {
            [
                TilePrefetcher::new(&job.prefetch[0], strips * job.keys.div_ceil(ROWS)),
                TilePrefetcher::new(&job.prefetch[1], strips * (job.value_size / ROWS)),
            ]
        };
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
            let keys = keys.offset(self.first_key as isize * job.kv_strides[0]);
            let values = values.offset(self.first_key as isize * job.kv_strides[1]);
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
                rows[row] = keys.offset(key as isize * job.kv_strides[0]).map_addr(opaque).cast();
            }
            let (scores, mut odd) = (self.scores.add(first), MaybeUninit::<[[V; N]; ROWS]>::uninit());
            for pass in 0..opaque(CHAINS) {
                let mut tile = [[V::zero(); N]; ROWS];
                let mut depth = pass / 2 + pass % 2 * 2;
                let mut queries = job.query_data.wrapping_add(depth * job.stride + self.first_query);
                while depth < job.key_size {
                    let factors = Self::load(queries);
                    for row in 0..ROWS {
                        let key = V::splat(rows[row].add(depth).read());
                        for vector in 0..N {
                            tile[row][vector] = factors[vector].mul_add(key, tile[row][vector]).settled();
                        }
                    }
                    (depth, queries) = (depth + CHAINS, queries.wrapping_add(CHAINS * job.stride));
                }
                // The even chains add up in the scores, and the odd ones beside them until the last.
                let mut half = if pass < 2 { scores } else { odd.as_mut_ptr().cast() };
                if pass % 2 == 1 {
                    Self::add_rows(&mut tile, half);
                }
                if pass == CHAINS - 1 {
                    half = scores;
                    Self::add_rows(&mut tile, half);
                }
                for row in 0..ROWS {
                    Self::store(tile[row], half.add(row).cast());
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_rows<const ROWS: usize>(tile: &mut [[V; N]; ROWS], rows: *const [V; N]) {
        for row in 0..ROWS {
            for vector in 0..N {
                // SAFETY: the caller has written these rows.
                tile[row][vector] = tile[row][vector].add(unsafe { (*rows.add(row))[vector] }).settled();
            }
        }
    }

    /// Applies the cap, the slopes, the bias and the reach.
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
            let positions = Self::load(job.positions.add(self.first_query));
            if !job.slopes.is_null() {
                let slopes = Self::load(job.slopes.add(self.first_query));
                for key in 0..self.keys {
                    let (scores, key) = (&mut *self.scores.add(key), V::splat((self.first_key + key) as i32 as f32));
                    for vector in 0..N {
                        scores[vector] =
                            sloped(scores[vector], slopes[vector], key, positions[vector].add(V::splat(job.origin)));
                    }
                }
            }
            if !job.bias.is_null() {
                for key in 0..self.keys {
                    let bias = match job.shared_bias {
                        true => [V::splat(*job.bias.add(self.first_key + key)); N],
                        false => Self::load(job.bias.add((self.first_key + key) * job.stride + self.first_query)),
                    };
                    let scores = &mut *self.scores.add(key);
                    for vector in 0..N {
                        scores[vector] = biased(scores[vector], bias[vector]);
                    }
                }
            }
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
            let (mut greatest, mut decay) = (before, before);
            for key in 0..self.keys {
                for vector in 0..N {
                    greatest[vector] = greatest[vector].max((*self.scores.add(key))[vector]);
                }
            }
            let mut chains = [[V::zero(); N]; CHAINS];
            for first in 0..opaque(CHAINS) {
                let (mut chain, mut key) = ([V::zero(); N], first);
                while key < self.keys {
                    let scores = &mut *self.scores.add(key);
                    for vector in 0..N {
                        scores[vector] = exp2_nonpositive(scores[vector].sub(greatest[vector]));
                        chain[vector] = chain[vector].add(scores[vector]);
                    }
                    key += CHAINS;
                }
                chains[first % CHAINS] = chain;
            }
            let mut totals = Self::load(self.state.add(self.job.stride));
            for vector in 0..N {
                let block = chains[0][vector].add(chains[2][vector]).add(chains[1][vector].add(chains[3][vector]));
                decay[vector] = exp2_nonpositive(before[vector].sub(greatest[vector]));
                totals[vector] = totals[vector].mul_add(decay[vector], block);
            }
            Self::store(greatest, self.state);
            Self::store(totals, self.state.add(self.job.stride));
            decay
        }
    }

    /// Adds `ROWS` elements of the weighted values, from `first` on, to their sums.
    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const SKIPS_ZEROS: bool>(&self, values: *const u8, first: usize, decay: [V; N]) {
        let stride = self.job.stride;
        // SAFETY: the caller's elements are within the values' size.
        unsafe {
            let sums = self.state.add((Attend::HEADER_ROWS + first) * stride);
            let mut tile = [[V::zero(); N]; ROWS];

            // Elements that only fill no tile come here too. Nothing is equal to NaN, so they skip no value.
            let skipped = V::splat(if self.job.skips_zeros { 0.0 } else { f32::NAN });
            let mut values = values.cast::<f32>().add(first);
            for key in 0..self.keys {
                let weights = Self::load(self.scores.add(key).cast());
                for row in 0..ROWS {
                    let value = V::splat(values.add(row).read());
                    for vector in 0..N {
                        let weight = weights[vector];
                        let value = if SKIPS_ZEROS { value.zero_where(weight.equal(skipped)) } else { value };
                        tile[row][vector] = weight.mul_add(value, tile[row][vector]).settled();
                    }
                }
                values = values.wrapping_byte_offset(self.job.kv_strides[1]);
            }
            for row in 0..ROWS {
                for vector in 0..N {
                    let sum = sums.add(row * stride + vector * V::LANES);
                    V::load(sum).mul_add(decay[vector], tile[row][vector]).store(sum);
                }
            }
        }
    }
}
