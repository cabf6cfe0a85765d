//! Decoding: a few queries against a long KV cache. Vectors run along the head, and each key and value is read from
//! memory once.
//!
//! While keys are scored, each 16-byte group of lanes holds the four chains of one key.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;
use core::ptr;

use super::kv_cache::KvFormat;
use super::prefetch::Prefetcher;
use super::state::{Columns, State};
use super::{biased, capped, sloped, within};
use crate::generic::math::{Math, exp2_nonpositive};
use crate::generic::target::{Body, Target};
use crate::generic::vector::Vector;
use crate::inventory::{Attend, Phase};
use crate::numerics::attention::CHAINS;

/// The vectors of sums that a tile has for each query. One of more queries than this has half as many.
const WIDTH: usize = 4;

/// The addresses of a block's rows.
type Rows = *const *const u8;

/// The routine for a KV cache of the format `K`, whose register tiles have up to `QUERIES` queries.
pub(crate) struct Decode<T, K, const QUERIES: usize>(PhantomData<(T, K)>);

/// Runs a body for each tile of queries, with a constant for its height. Tiles are about equally tall.
macro_rules! by_queries {
    ($job:ident, $first:ident, $height:ident => $body:expr) => {
        const { assert!(QUERIES <= 2 * WIDTH) };
        let mut $first = 0;
        while $first < $job.queries {
            let left = $job.queries - $first;
            let height = if left > QUERIES && left < 2 * QUERIES { left.div_ceil(2) } else { left.min(QUERIES) };
            // Tall tiles of an odd height would not repay their code.
            let height = if height > WIDTH && height % 2 == 1 { height.div_ceil(2) } else { height };
            by_queries!(@each height, $height => $body; 1 2 3 4 6 8);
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

impl<T: Target, V: Math, K: KvFormat<Vector = V>, const QUERIES: usize> Body for Decode<T, K, QUERIES> {
    type Job = Attend;

    #[inline(always)]
    unsafe fn run(job: &Attend, keys: *const u8, values: *const u8, state: *mut u8) {
        let passes = job.queries.div_ceil(QUERIES);
        // SAFETY: the caller's promises are the same.
        unsafe {
            match job.phase {
                Phase::Score => {
                    let steps = passes * job.keys.div_ceil(V::LANES) * WIDTH * (job.key_size / K::UNIT);
                    let prefetcher = &mut Prefetcher::new(&job.prefetch[0], steps / Self::HELD);
                    by_queries!(job, first, N => Self::score::<N>(job, keys.cast(), first, prefetcher));
                    T::run::<Weigh<V>>(job, ptr::null(), ptr::null(), state);
                }
                Phase::Sum => {
                    let width = if job.queries.div_ceil(passes) > WIDTH { WIDTH / 2 } else { WIDTH };
                    let steps = passes * job.keys * job.value_size.div_ceil(width * V::LANES);
                    let prefetcher = &mut Prefetcher::new(&job.prefetch[1], steps);
                    if job.skips_zeros {
                        return Self::sum_carefully(job, values.cast(), state.cast(), prefetcher);
                    }
                    by_queries!(job, first, N => Self::sums::<N>(job, values.cast(), first, state.cast(), prefetcher));
                }
                Phase::Widen => Self::widen(job, keys.cast(), state.cast()),
                phase => {
                    for vector in 0..if phase == Phase::Start { job.queries * job.key_size / V::LANES } else { 0 } {
                        let queries = job.query_data.add(vector * V::LANES);
                        V::load(queries).mul(V::splat(job.scale * LOG2_E)).store(queries);
                    }
                    T::run::<State<V>>(&Columns::of_decoding(job), ptr::null(), ptr::null(), state);
                }
            }
        }
    }
}

impl<T: Target, V: Math, K: KvFormat<Vector = V>, const QUERIES: usize> Decode<T, K, QUERIES> {
    /// The vectors of keys that share each load of a query: as many as there are registers for.
    const HELD: usize = match V::LANES {
        16 => 2,
        8 => 1,
        _ => WIDTH,
    };

    /// The scores of `N` queries, for whole vectors of keys.
    #[inline(always)]
    unsafe fn score<const N: usize>(job: &Attend, rows: Rows, first: usize, prefetcher: &mut Prefetcher) {
        let (groups, size, scores) =
            (V::LANES / CHAINS, job.key_size, job.weights.wrapping_add(first * Attend::WEIGHTS));
        let (all_queries, passes) = (job.query_data.wrapping_add(first * size), N.div_ceil(WIDTH));
        // SAFETY: the list of rows is padded to whole vectors, and each has whole units.
        unsafe {
            core::hint::assert_unchecked(size >= K::UNIT);
            // Vector `v` of a tile has its keys `v`, `v + 4` and so on, so that transposing within groups sorts them.
            // Many queries take the even vectors in one pass, and the odd ones in another.
            for step in 0..passes * job.keys.div_ceil(V::LANES) {
                let (tile, pass, mut sums) = (step / passes, step % passes, [[V::zero(); WIDTH]; N]);
                let rows = rows.add(tile * V::LANES + pass);
                for unit in 0..size / K::UNIT {
                    unrolled!(for V, batch in 0..WIDTH / passes / Self::HELD, of at most [0 1 2 3] => {
                        prefetcher.step::<V>(Self::HELD * groups * K::UNIT_BYTES);
                        let queries = all_queries.add(unit * K::UNIT);
                        let mut units = [[ptr::null(); 4]; WIDTH];
                        for held in 0..Self::HELD {
                            for group in 0..groups {
                                let row = *rows.add(WIDTH * group + (batch * Self::HELD + held) * passes);
                                units[held][group] = row.add(unit * K::UNIT_BYTES);
                            }
                        }
                        let mut keys = [K::load_keys(units[0]); WIDTH];
                        for held in 1..Self::HELD {
                            keys[held] = K::load_keys(units[held]);
                        }
                        unrolled!(for V, quad in 0..K::UNIT / CHAINS, of at most [0 1 2 3 4 5 6 7] => {
                            let mut quads = [V::zero(); WIDTH];
                            for held in 0..Self::HELD {
                                quads[held] = K::quad(&keys[held], quad);
                            }
                            for query in 0..N {
                                let factor = V::load_groups(queries.add(query * size + quad * CHAINS), 0);
                                for held in 0..Self::HELD {
                                    let sum = &mut sums[query][batch * Self::HELD + held];
                                    *sum = factor.mul_add(quads[held], *sum).always_settled();
                                }
                            }
                        });
                    });
                }
                for query in 0..N {
                    let ([a, b, c, d], scores) = (sums[query], scores.add(query * Attend::WEIGHTS + tile * V::LANES));
                    let own =
                        if passes == 1 { add_chains(add_chains(a, c), add_chains(b, d)) } else { add_chains(a, b) };
                    if pass == 0 { own } else { add_chains(V::load(scores), own) }.store(scores);
                }
            }
        }
    }

    /// Adds the weighted values to the sums of `N` queries.
    #[inline(always)]
    unsafe fn sums<const N: usize>(
        job: &Attend,
        rows: Rows,
        query: usize,
        state: *mut f32,
        prefetcher: &mut Prefetcher,
    ) {
        let (least, mut first) = (K::UNIT.max(Attend::LANES), 0);
        // SAFETY: each tile lies within the values' size, which is a multiple of the least.
        unsafe {
            while N <= WIDTH && first + WIDTH * V::LANES <= job.value_size {
                Self::sum::<N, WIDTH, false>(job, rows, [query, first], state, prefetcher);
                first += WIDTH * V::LANES;
            }
            while 2 * V::LANES >= least && first + 2 * V::LANES <= job.value_size {
                Self::sum::<N, 2, false>(job, rows, [query, first], state, prefetcher);
                first += 2 * V::LANES;
            }
            if V::LANES >= least && first < job.value_size {
                Self::sum::<N, 1, false>(job, rows, [query, first], state, prefetcher);
            }
        }
    }

    /// The same for all queries, passing over values whose weight is 0.
    #[inline(always)]
    unsafe fn sum_carefully(job: &Attend, rows: Rows, state: *mut f32, prefetcher: &mut Prefetcher) {
        for query in 0..job.queries {
            for vector in 0..job.value_size / V::LANES {
                // SAFETY: the vector is within the values' size.
                unsafe { Self::sum::<1, 1, true>(job, rows, [query, vector * V::LANES], state, prefetcher) };
            }
        }
    }

    /// The tile of `N` queries by `VECTORS` vectors of elements, from this corner on.
    #[inline(always)]
    unsafe fn sum<const N: usize, const VECTORS: usize, const SKIPS_ZEROS: bool>(
        job: &Attend,
        rows: Rows,
        [first_query, first]: [usize; 2],
        state: *mut f32,
        prefetcher: &mut Prefetcher,
    ) {
        // A tile of whole units starts at one, which makes each vector's place in its own a constant.
        let (offset, within) =
            (first / K::UNIT * K::UNIT_BYTES, if VECTORS * V::LANES < K::UNIT { first % K::UNIT } else { 0 });
        // SAFETY: the caller's tile lies within the values' size.
        unsafe {
            let (all_weights, record) = (job.weights.add(first_query * Attend::WEIGHTS), job.record());
            let sums = state.add(first_query * record + Attend::HEADER + first);
            let mut tile = [[V::zero(); VECTORS]; N];
            for key in 0..job.keys {
                prefetcher.step::<V>((VECTORS * V::LANES).div_ceil(K::UNIT) * K::UNIT_BYTES);
                let (row, mut weights, mut scale) = ((*rows.add(key)).add(offset), [V::zero(); N], V::zero());
                unrolled!(for V, vector in 0..VECTORS, of at most [0 1 2 3] => {
                    let (unit, place) = (row.add(vector * V::LANES / K::UNIT * K::UNIT_BYTES), vector * V::LANES % K::UNIT);
                    if place == 0 {
                        scale = K::scale(unit);
                    }
                    let value = K::load(unit, within + place, scale);
                    for query in 0..N {
                        if vector == 0 {
                            weights[query] = V::splat(*all_weights.add(query * Attend::WEIGHTS + key));
                        }
                        let weight = weights[query];
                        let value = if SKIPS_ZEROS { value.zero_where(weight.equal(V::zero())) } else { value };
                        tile[query][vector] = weight.mul_add(value, tile[query][vector]).always_settled();
                    }
                });
            }
            for query in 0..N {
                let decay = V::load(all_weights.add(query * Attend::WEIGHTS + Attend::KEYS));
                for vector in 0..VECTORS {
                    let sums = sums.add(query * record + vector * V::LANES);
                    V::load(sums).mul_add(decay, tile[query][vector]).store(sums);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn widen(job: &Attend, rows: Rows, mut to: *mut f32) {
        for key in 0..job.keys {
            for unit in 0..job.key_size / K::UNIT {
                // SAFETY: the unit is one of the block's, and the caller has room for them all.
                unsafe {
                    let unit = (*rows.add(key)).add(unit * K::UNIT_BYTES);
                    let scale = K::scale(unit);
                    for vector in 0..K::UNIT / V::LANES {
                        K::load(unit, vector * V::LANES, scale).store(to);
                        to = to.add(V::LANES);
                    }
                }
            }
        }
    }
}

/// In each group of lanes, adds the upper half to the lower: of one vector in the even lanes, and the other in the odd.
/// Twice over, that adds the four chains of four keys.
#[inline(always)]
fn add_chains<V: Math>(even: V, odd: V) -> V {
    let [lower, upper] = even.zip(odd);
    lower.add(upper)
}

/// One step of the online softmax: it replaces scores by weights, and updates each query's greatest score and total.
/// All formats call this one copy.
struct Weigh<V>(PhantomData<V>);

impl<V: Math> Body for Weigh<V> {
    type Job = Attend;

    #[inline(always)]
    unsafe fn run(job: &Attend, _: *const u8, _: *const u8, state: *mut u8) {
        let vectors = job.keys.div_ceil(V::LANES);
        for query in 0..job.queries {
            // SAFETY: each query has a state, and scores for these vectors.
            unsafe {
                let (state, weights) =
                    (state.cast::<f32>().add(query * job.record()), job.weights.add(query * Attend::WEIGHTS));
                Self::adjust(job, query, weights);
                let before = V::load(state);
                let (mut greatest, mut decay) = (before, V::splat(1.0));
                for vector in 0..vectors {
                    greatest = greatest.max(V::load(weights.add(vector * V::LANES)));
                }
                // After the first few blocks a greater score is rare, and the rest need not wait to learn its value.
                if V::mask_bits(before.less(greatest)) == 0 {
                    greatest = before;
                } else {
                    greatest = V::splat(greatest.max_lane());
                    decay = exp2_nonpositive(before.sub(greatest));
                }
                let mut chains = V::Narrow::zero();
                for vector in 0..vectors {
                    let weights = weights.add(vector * V::LANES);
                    exp2_nonpositive(V::load(weights).sub(greatest)).store(weights);
                    for group in 0..V::LANES / CHAINS {
                        chains = chains.add(V::Narrow::load(weights.add(group * CHAINS)));
                    }
                }
                let total = V::load(state.add(Attend::LANES)).mul_add(decay, V::splat(chains.sum()));
                decay.store(weights.add(Attend::KEYS));
                for part in 0..Attend::LANES / V::LANES {
                    greatest.store(state.add(part * V::LANES));
                    total.store(state.add(Attend::LANES + part * V::LANES));
                }
            }
        }
    }
}

impl<V: Math> Weigh<V> {
    /// Applies the cap, the slope, the bias and the reach to one query's scores.
    #[inline(always)]
    unsafe fn adjust(job: &Attend, query: usize, scores: *mut f32) {
        let vectors = job.keys.div_ceil(V::LANES);
        // SAFETY: the query has scores for these vectors, and the bias is padded to them.
        unsafe {
            let position = *job.positions.add(query);
            let (first, end) = (position + job.reach[0], (position + job.reach[1]).min(job.keys as i32 as f32));
            let all_seen = first <= 0.0 && end == (vectors * V::LANES) as i32 as f32;
            if all_seen && job.cap == 0.0 && job.slopes.is_null() && job.bias.is_null() {
                return;
            }
            let bias = job.bias.wrapping_add(if job.shared_bias { 0 } else { query * Attend::KEYS });
            for vector in 0..vectors {
                let mut score = V::load(scores.add(vector * V::LANES));
                let keys = score.lane_numbers().add(V::splat((vector * V::LANES) as i32 as f32));
                if job.cap != 0.0 {
                    score = capped(job, score);
                }
                if !job.slopes.is_null() {
                    score = sloped(score, V::splat(*job.slopes.add(query)), keys, V::splat(position + job.origin));
                }
                if !job.bias.is_null() {
                    score = biased(score, V::load(bias.add(vector * V::LANES)));
                }
                within(score, keys, V::splat(first), V::splat(end)).store(scores.add(vector * V::LANES));
            }
        }
    }
}
