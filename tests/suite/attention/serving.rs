//! Continuous batches on paged and quantised KV caches, held to a scalar reference bit for bit.

use itertools::iproduct;
use millstone::inventory::Operation;
use millstone::{Attention, DataType, Engine, Error, Format, Mask, MatRef, Scratch, TensorMut, TensorRef, bf16, f16};
use proptest::prelude::*;

use super::reference::{Key, Query};
use crate::support::{Spawner, cases, engine, engines, hash, sample};

const FORMATS: [Format; 5] = [Format::F32, Format::F16, Format::Bf16, Format::Q8_0, Format::Q4_0];
const ALGORITHMS: [&str; 4] = ["flash-prefill", "flash-decode", "split-kv-prefill", "split-kv-decode"];

/// A row's bytes, and the values that they stand for.
fn encoded(format: Format, row: &[f32]) -> (Vec<u8>, Vec<f32>) {
    fn each<const N: usize>(row: &[f32], encode: impl Fn(f32) -> ([u8; N], f32)) -> (Vec<u8>, Vec<f32>) {
        (row.iter().flat_map(|&value| encode(value).0).collect(), row.iter().map(|&value| encode(value).1).collect())
    }
    let bytes = match format {
        Format::F32 => return each(row, |value| (value.to_le_bytes(), value)),
        Format::F16 => return each(row, |value| (f16::from_f32(value).to_le_bytes(), f16::from_f32(value).into())),
        Format::Bf16 => return each(row, |value| (bf16::from_f32(value).to_le_bytes(), bf16::from_f32(value).into())),
        _ => format.quantize(MatRef::row_major(row, 1, row.len()).unwrap()).unwrap(),
    };
    let values = bytes.chunks(format.row_bytes(32).unwrap()).flat_map(|block| {
        let quant = move |at: usize| {
            if format == Format::Q8_0 {
                block[2 + at] as i8
            } else {
                (block[2 + at % 16] >> (at / 16 * 4) & 15) as i8 - 8
            }
        };
        (0..32).map(move |at| f32::from(quant(at)) * f16::from_le_bytes([block[0], block[1]]).to_f32())
    });
    (bytes.clone(), values.collect())
}

#[derive(Clone, Debug)]
struct Case {
    /// The queries of each sequence, and the keys before those.
    sequences: Vec<(usize, usize)>,
    heads: usize,
    group: usize,
    sizes: [usize; 2],
    formats: [Format; 2],
    page: Option<usize>,
    /// Whether the heads of a token lie side by side.
    interleaved: bool,
    /// Whether the values are the start of the keys.
    is_latent: bool,
    causal: bool,
    window: Option<usize>,
    cap: Option<f32>,
    has_slopes: bool,
    has_sinks: bool,
    has_mask: bool,
}

/// The memory of keys or values, which starts out as NaN in every format.
struct Cache {
    bytes: Vec<u8>,
    dims: [usize; 4],
    strides: [isize; 4],
}

impl Case {
    fn new(sequences: &[(usize, usize)], group: usize, sizes: [usize; 2]) -> Self {
        Self {
            sequences: sequences.into(),
            heads: 1,
            group,
            sizes,
            formats: [Format::F16; 2],
            page: None,
            interleaved: false,
            is_latent: false,
            causal: true,
            window: None,
            cap: None,
            has_slopes: false,
            has_sinks: false,
            has_mask: false,
        }
    }

    fn any() -> impl Strategy<Value = Self> {
        use prop::{option, sample::select};
        let sequence = prop_oneof![4 => (0..3usize, 0..1300usize), 2 => (1..20usize, 0..200usize), 1 => (20..70usize, 440..520usize)];
        let shape = (prop::collection::vec(sequence, 1..4), 1..3usize, 1..5usize, [1..70usize, 1..70usize]);
        let storage = ([select(&FORMATS), select(&FORMATS)], option::of(select(&[1, 5, 16, 64, 128])));
        let scores = (option::weighted(0.3, 1..700usize), option::weighted(0.2, 0.5..30.0f32));
        (shape, storage, scores, [prop::bool::weighted(0.3); 7]).prop_map(
            |((sequences, heads, group, sizes), (formats, page), (window, cap), flags)| {
                let [interleaved, is_latent, sees_all, has_slopes, has_sinks, has_mask, is_round] = flags;
                let is_latent = is_latent && formats[0] == formats[1] && sizes[1] <= sizes[0];
                let step = |side: usize| {
                    if FORMATS[3..].contains(&formats[side]) {
                        32
                    } else if is_round {
                        16
                    } else {
                        1
                    }
                };
                let sizes = [0, 1].map(|side| sizes[side].next_multiple_of(step(side)));
                let causal = !sees_all;
                Self {
                    sequences,
                    heads,
                    group,
                    sizes,
                    formats,
                    page,
                    interleaved,
                    is_latent,
                    causal,
                    window,
                    cap,
                    has_slopes,
                    has_sinks,
                    has_mask,
                }
            },
        )
    }

    /// Of a query (2), a key (0) or a value (1).
    fn row(&self, side: usize, sequence: usize, head: usize, position: usize) -> Vec<f32> {
        let seed = if side == 1 && self.is_latent { 0 } else { side } + 3 * sequence + 16 * head;
        (0..self.sizes[side % 2]).map(|at| (hash(seed, position, at) % 4001) as f32 / 1000.0 - 2.0).collect()
    }

    /// The rows of these positions of each sequence, as `[tokens, heads, size]`.
    fn rows(&self, side: usize, positions: impl Fn(usize, usize) -> std::ops::Range<usize>) -> (Vec<f32>, [usize; 3]) {
        let (heads, mut rows) = (if side == 2 { self.heads * self.group } else { self.heads }, Vec::new());
        for (sequence, &(tokens, past)) in self.sequences.iter().enumerate() {
            rows.extend(
                iproduct!(positions(tokens, past), 0..heads).flat_map(|(at, head)| self.row(side, sequence, head, at)),
            );
        }
        let dims = [rows.len() / heads / self.sizes[side % 2], heads, self.sizes[side % 2]];
        (rows, dims)
    }

    fn longest(&self) -> usize {
        self.sequences.iter().map(|(tokens, past)| tokens + past).max().unwrap()
    }

    fn slope(head: usize) -> f32 {
        0.5f32.powi(4 + head as i32)
    }

    fn sink(head: usize) -> f32 {
        [2.0, f32::NEG_INFINITY, 7.5][head % 3]
    }

    fn bias(&self, token: usize, key: usize) -> f32 {
        if self.has_mask {
            [0.0, 0.0, -0.75, f32::NEG_INFINITY][hash(9, token / 3, key / 37) as usize % 4]
        } else {
            0.0
        }
    }

    /// For each token and query head, its results and its log-sum-exp: by the reference, and in `f64`.
    fn expected(&self) -> (Vec<f32>, Vec<f64>) {
        let (mut all, mut first_token) = ((Vec::new(), Vec::new()), 0);
        for (sequence, &(tokens, past)) in self.sequences.iter().enumerate() {
            let stored = |side: usize, head, at| encoded(self.formats[side], &self.row(side, sequence, head, at)).1;
            let kv = Vec::from_iter(
                iproduct!(0..self.heads, 0..past + tokens).map(|(head, at)| [stored(0, head, at), stored(1, head, at)]),
            );
            for (token, head) in iproduct!(0..tokens, 0..self.heads * self.group) {
                let (own, rows) = (past + token, &kv[head / self.group * (past + tokens)..][..past + tokens]);
                let keys = rows.iter().enumerate().map(|(position, [key, value])| Key {
                    position,
                    key,
                    value,
                    distance: own.abs_diff(position),
                    bias: self.bias(first_token + token, position),
                });
                let is_seen = |key: &Key<'_>| {
                    key.bias.is_finite()
                        && (!self.causal || key.position <= own)
                        && self.window.is_none_or(|window| key.distance < window)
                };
                let (keys, query) = (Vec::from_iter(keys.filter(is_seen)), &self.row(2, sequence, head, own));
                let (slope, sink) =
                    (self.has_slopes.then(|| Self::slope(head)), self.has_sinks.then(|| Self::sink(head)));
                let query = Query { query, value_size: self.sizes[1], cap: self.cap, slope, sink };
                all.0.extend(query.attend(&keys));
                all.1.extend(query.attend_exactly(&keys));
            }
            first_token += tokens;
        }
        all
    }

    /// Appends each sequence's past and then its new tokens, and attends.
    fn run(&self, engine: &Engine, threads: usize) -> Vec<f32> {
        let (count, page, longest) = (self.sequences.len(), self.page.unwrap_or(self.longest()), self.longest());
        let width = self.page.map_or(1, |page| longest.div_ceil(page));
        // Pages are dealt out backwards and in turn. Those that a sequence does not reach are not there.
        let entry = |(index, at): (usize, usize)| {
            let (tokens, past) = self.sequences[index];
            if at * page < tokens + past { (count * width - 1 - at * count - index) as u32 } else { u32::MAX }
        };
        let table = Vec::from_iter(iproduct!(0..count, 0..width).map(entry));
        let mut caches = [0, 1].map(|side| {
            let row = self.formats[side].row_bytes(self.sizes[side]).unwrap();
            let [head, key] = if self.interleaved { [row, self.heads * row] } else { [page * row, row] };
            let (dims, strides) = ([count * width, self.heads, page, row], [self.heads * page * row, head, key, 1]);
            Cache { bytes: vec![0xff; dims.iter().product()], dims, strides: strides.map(|stride| stride as isize) }
        });

        let (executor, mut scratch) = (Spawner::new(threads), Scratch::new());
        let (mut lengths, mut starts) = (Vec::new(), Vec::new());
        let options = || {
            let options =
                Attention::new().engine(engine).executor(&executor).cache_formats(self.formats[0], self.formats[1]);
            if self.page.is_some() { options.block_table(&table) } else { options }
        };
        let stages: [fn(usize, usize) -> std::ops::Range<usize>; 2] =
            [|_, past| 0..past, |tokens, past| past..past + tokens];
        for stage in stages {
            let ranges = self.sequences.iter().map(|&(tokens, past)| stage(tokens, past));
            lengths = ranges.clone().map(|range| range.end as u32).collect();
            starts = ranges.fold(vec![0], |starts, range| {
                [&starts[..], &[starts[starts.len() - 1] + range.len() as u32]].concat()
            });
            for (side, Cache { bytes, dims, strides }) in caches.iter_mut().enumerate() {
                let ((rows, shape), cache) =
                    (self.rows(side, stage), TensorMut::strided(bytes, dims, strides).unwrap());
                let rows = TensorRef::new(&rows, &shape).unwrap().permuted(&[1, 0, 2]).unwrap();
                let append = if side == 0 { Attention::append_keys } else { Attention::append_values };
                append(options().key_lengths(&lengths).query_starts(&starts), rows, cache).unwrap();
            }
        }

        let (queries, [tokens, heads, size]) = self.rows(2, stages[1]);
        let [slopes, sinks] = [Self::slope, Self::sink].map(|own| Vec::from_iter((0..heads).map(own)));
        let bias = Vec::from_iter(iproduct!(0..tokens, 0..longest).map(|(token, key)| self.bias(token, key)));
        let (mut output, mut sums) = (vec![f32::NAN; tokens * heads * self.sizes[1]], vec![f32::NAN; tokens * heads]);
        let mut attention = options().key_lengths(&lengths).query_starts(&starts).scratch(&mut scratch);
        attention = attention.log_sum_exp(TensorMut::new(&mut sums, &[tokens, heads]).unwrap().t());
        attention = if self.causal { attention.causal() } else { attention };
        attention = self.window.into_iter().fold(attention, Attention::window);
        attention = self.cap.into_iter().fold(attention, Attention::soft_cap);
        attention = if self.has_slopes { attention.alibi(&slopes) } else { attention };
        attention = if self.has_sinks { attention.sinks(&sinks) } else { attention };
        let mask = Mask::additive(TensorRef::new(&bias, &[tokens, longest]).unwrap()).unwrap();
        attention = if self.has_mask { attention.mask(mask) } else { attention };
        let [keys, values] = [0, 1].map(|side| {
            let memory = &caches[if self.is_latent { 0 } else { side }];
            TensorRef::strided(&memory.bytes, &caches[side].dims, &memory.strides).unwrap()
        });
        let queries = TensorRef::new(&queries, &[tokens, heads, size]).unwrap().permuted(&[1, 0, 2]).unwrap();
        let results =
            TensorMut::new(&mut output, &[tokens, heads, self.sizes[1]]).unwrap().permuted(&[1, 0, 2]).unwrap();
        attention.run(queries, keys, values, results).unwrap();
        assert!(scratch.bytes() <= threads * Scratch::MAX_BYTES_PER_THREAD);
        output.chunks(self.sizes[1]).zip(sums).flat_map(|(results, sum)| [results, &[sum]].concat()).collect()
    }

    fn check(&self) {
        let (expected, exact) = self.expected();
        let forced = ALGORITHMS.map(|name| engine().forcing_algorithm(name).unwrap());
        for (engine, threads) in engines().iter().map(|engine| (engine, 1)).chain(forced.iter().zip([3, 2, 5, 3])) {
            let is_fused =
                !engine.dispatcher().routine(Operation::Decode, DataType::F16).unwrap().name.starts_with("generic");
            let found = self.run(engine, threads);
            assert_eq!(found.len(), expected.len());
            for (index, ((&found, expected), &exact)) in found.iter().zip(&expected).zip(&exact).enumerate() {
                let case =
                    format_args!("{self:?} on {threads} threads of {:?}: output {index} is {found}", engine.host());
                assert!(f64::from(found) == exact || (f64::from(found) - exact).abs() < 3e-5, "{case}, not {exact}");
                assert!(!is_fused || found.to_bits() == expected.to_bits(), "{case}, not {expected}");
            }
        }
    }
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn any_batch_has_the_bits_of_its_queries_alone(case in Case::any()) {
        case.check();
    }
}

#[test]
fn segments_that_do_not_fit_scratch_merge_in_waves() {
    // Latent attention, and several sequences that end in different waves.
    let latent = Case { is_latent: true, heads: 3, page: Some(16), ..Case::new(&[(1, 3700), (1, 5)], 33, [96, 64]) };
    let wide = Case { heads: 2, has_sinks: true, ..Case::new(&[(1, 2700), (1, 4200), (0, 3), (1, 0)], 10, [32, 1024]) };
    sample([wide, latent]).for_each(|case| case.check());
}

#[test]
fn a_mixed_batch_has_a_plan_for_each_kind_of_sequence_and_latent_decoding_is_split() {
    let plans = |options: Attention<'_>, queries: [usize; 4], cache: [usize; 4]| {
        let [queries, cache] = [queries, cache].map(|dims| millstone::TensorSpec::new(DataType::F32, &dims).unwrap());
        let plans = engine().dispatcher().plan_attention(&options, [queries, cache, cache, queries]).unwrap();
        Vec::from_iter(plans.iter().map(|plan| (plan.plan.algorithm, plan.plan.blocking.threads)))
    };
    let mixed = Attention::new().key_lengths(&[90, 7, 50]).query_starts(&[0, 1, 2, 42]);
    assert_eq!(plans(mixed, [1, 4, 42, 32], [3, 2, 90, 32]), [("flash-prefill", 1), ("flash-decode", 1)]);
    let threads = Spawner::new(2);
    assert_eq!(
        plans(Attention::new().executor(&threads), [1, 16, 1, 512], [1, 1, 4096, 512]),
        [("split-kv-prefill", 2)]
    );
}

#[test]
fn appended_rows_of_any_type_are_converted_and_a_nan_stays_one() {
    let mut new = [bf16::from_f32(1.5); 64];
    let (mut halves, mut blocks) = ([f16::ZERO; 3 * 64], [0u8; 2 * 34]);
    Attention::new()
        .offset(1)
        .append_values(TensorRef::new(&new, &[1, 64]).unwrap(), TensorMut::new(&mut halves, &[3, 64]).unwrap())
        .unwrap();
    assert_eq!(halves, *[[f16::ZERO; 64], [f16::from_f32(1.5); 64], [f16::ZERO; 64]].as_flattened());
    new[40] = bf16::NAN;
    for format in [Format::Q8_0, Format::Q4_0] {
        let (bytes, options) = (format.row_bytes(32).unwrap(), Attention::new().cache_formats(format, format));
        options
            .append_keys(TensorRef::new(&new, &[2, 32]).unwrap(), TensorMut::new(&mut blocks, &[2, bytes]).unwrap())
            .unwrap();
        assert_eq!(blocks[..bytes], encoded(format, &[1.5; 32]).0);
        assert!(f16::from_le_bytes([blocks[bytes], blocks[bytes + 1]]).is_nan());
    }
}

#[test]
fn bad_sequences_and_formats_are_refused_and_nothing_is_written() {
    let (floats, bytes) = ([0.0f32; 2 * 3 * 32], vec![0u8; 4 * 8 * 128 + 1]);
    let queries = TensorRef::new(&floats, &[2, 3, 32]).unwrap();
    let q8 = || Attention::new().cache_formats(Format::Q8_0, Format::Q8_0);
    let paged = |table, lengths| q8().block_table(table).key_lengths(lengths);
    let (mut sums, floats) = ([0.0; 8], || Attention::new().cache_formats(Format::F32, Format::F32));
    for (options, pages, row, skipped, cause) in [
        (paged(&[0, 4], &[9]), 4, 34, 0, "page 4, but there are 4"),
        (paged(&[0, 1], &[17]), 4, 34, 0, "17 keys, but the KV cache has room for 16"),
        (paged(&[0, 1, 2], &[3, 3]).query_starts(&[0, 1, 3]), 4, 34, 0, "a row for each sequence"),
        (q8().block_table(&[0]), 4, 34, 0, "needs the length"),
        (q8().key_lengths(&[3, 3]), 1, 34, 0, "key lengths"),
        (q8().query_starts(&[0, 2, 1, 3]), 3, 34, 0, "never fall"),
        (q8().query_starts(&[0, 2]), 1, 34, 0, "the last start"),
        (q8().query_starts(&[0, 1, 3]), 1, 34, 0, "one for each sequence"),
        (q8(), 1, 35, 0, "whole number"),
        (Attention::new().cache_formats(Format::Q4_K, Format::Q4_K), 1, 34, 0, "format is q8_0"),
        (Attention::new(), 1, 32, 0, "formats are given"),
        (floats(), 1, 128, 1, "aligned"),
        (q8().alibi(&[1.0]), 1, 34, 0, "slopes"),
        (q8().alibi(&[1.0; 2]).offset(1 << 25), 1, 34, 0, "ALiBi"),
        (q8().sinks(&[0.0, f32::NAN]), 1, 34, 0, "sink"),
        (q8().log_sum_exp(TensorMut::new(&mut sums, &[2, 4]).unwrap()), 1, 34, 0, "log-sum-exp"),
    ] {
        let (cache, mut output) =
            (TensorRef::new(&bytes[skipped..], &[pages, 1, 8, row]).unwrap(), [7.0f32; 2 * 3 * 32]);
        let error = options.run(queries, cache, cache, TensorMut::new(&mut output, &[2, 3, 32]).unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause) && output == [7.0; 2 * 3 * 32], "{error}, not {cause}");
    }
    let mut cache = [7u8; 4 * 2 * 8 * 34];
    let mut append =
        |options: Attention<'_>| options.append_keys(queries, TensorMut::new(&mut cache, &[4, 2, 8, 34]).unwrap());
    assert_eq!(append(paged(&[0, 4], &[9])), Err(Error::PageOutOfRange { index: 4, len: 4 }));
    assert!(matches!(append(paged(&[0, 1], &[2])), Err(Error::InvalidArgument(_))));
    assert_eq!(cache, [7; 4 * 2 * 8 * 34]);
}
