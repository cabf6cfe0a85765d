//! Attention, against the softmax in `f64`.

mod reference;
mod serving;

use millstone::{Attention, DataType, Engine, Error, Executor, Mask, Scratch, TensorMut, TensorRef, bf16, f16};
use proptest::prelude::*;

use crate::support::layer::{nearest, with_type};
use crate::support::matrix::{Lay, Matrix, Number, Place};
use crate::support::{Spawner, cases, engine, engines, hash, sample};

const TYPES: [DataType; 3] = [DataType::F32, DataType::F16, DataType::Bf16];

macro_rules! with_float {
    ($data:expr, $name:ident => $body:expr) => {
        with_type!(@ $data, $name, $body, F32 f32, F16 f16, Bf16 bf16)
    };
}

type Index = [usize; 4];

fn indices([a, b, c, d]: Index) -> impl Iterator<Item = Index> {
    itertools::iproduct!(0..a, 0..b, 0..c, 0..d).map(Index::from)
}

/// How a tensor lies in its slice.
#[derive(Clone, Copy, Debug)]
struct Order {
    /// The dimensions, from the longest stride to the shortest.
    nesting: Index,
    gap: usize,
    /// Whether the third dimension runs backwards.
    reversed: bool,
    place: Place,
}

impl Order {
    const PLAIN: Self = Self { nesting: [0, 1, 2, 3], gap: 0, reversed: false, place: Place::BeforeGuard };

    fn any() -> impl Strategy<Value = Self> {
        let nesting = prop_oneof![3 => Just([0, 1, 2, 3]), 3 => Just([0, 2, 1, 3]), 1 => Just([1, 0, 3, 2])];
        let place = prop::sample::select(&[Place::BeforeGuard, Place::AfterGuard, Place::Offset]);
        (nesting, 0..2usize, prop::bool::weighted(0.2), place).prop_map(|(nesting, gap, reversed, place)| Self {
            nesting,
            gap,
            reversed,
            place,
        })
    }
}

/// A tensor in a slice that is just long enough.
struct Tensor<T> {
    memory: Matrix<T>,
    dims: Index,
    strides: [isize; 4],
}

impl<T: Number> Tensor<T> {
    fn new(dims: Index, order: Order, value: &dyn Fn(Index) -> f64) -> Self {
        let (mut strides, mut stride, mut span) = ([0; 4], 1, 1);
        for axis in order.nesting.into_iter().rev() {
            strides[axis] = if axis == 2 && order.reversed { -(stride as isize) } else { stride as isize };
            span += dims[axis].saturating_sub(1) * stride;
            stride = stride * dims[axis] + order.gap;
        }
        let span = if dims.contains(&0) { 0 } else { span };
        let memory = Matrix::new(1, span, Lay::ROWS, order.place, &|_, _| T::GAP.value());
        let mut tensor = Self { memory, dims, strides };
        indices(dims).for_each(|index| *tensor.at(index) = T::nearest(value(index)));
        tensor
    }

    fn at(&mut self, index: Index) -> &mut T {
        let along = |axis: usize| if self.strides[axis] < 0 { self.dims[axis] - 1 - index[axis] } else { index[axis] };
        let offset: usize = (0..4).map(|axis| along(axis) * self.strides[axis].unsigned_abs()).sum();
        &mut self.memory.slice_mut()[offset]
    }

    fn view(&self) -> TensorRef<'_, T> {
        TensorRef::strided(self.memory.slice(), &self.dims, &self.strides).unwrap()
    }

    fn view_mut(&mut self) -> TensorMut<'_, T> {
        TensorMut::strided(self.memory.slice_mut(), &self.dims, &self.strides).unwrap()
    }

    fn into_elements(mut self) -> Vec<f64> {
        let elements = indices(self.dims).map(|index| std::mem::replace(self.at(index), T::GAP).value()).collect();
        assert!(self.memory.slice().iter().all(|&value| value == T::GAP), "a gap was written");
        elements
    }
}

#[derive(Clone, Copy, Debug)]
struct MaskCase {
    /// `u8` for a boolean mask.
    data: DataType,
    broadcasts: [bool; 4],
    /// The side of the squares of queries and keys that are hidden or seen together.
    grain: usize,
    order: Order,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    heads: usize,
    group: usize,
    tokens: usize,
    length: usize,
    sizes: [usize; 2],
    /// Of the queries and the output, and of the KV cache.
    types: [DataType; 2],
    orders: [Order; 4],
    causal: bool,
    window: Option<usize>,
    offset: Option<isize>,
    scale: Option<f32>,
    cap: Option<f32>,
    mask: Option<MaskCase>,
    /// A key whose row and value are NaN.
    spoilt: Option<usize>,
}

impl Case {
    fn new(heads: usize, group: usize, tokens: usize, length: usize, size: usize) -> Self {
        Self {
            batch: 1,
            heads,
            group,
            tokens,
            length,
            sizes: [size; 2],
            types: [DataType::F32; 2],
            orders: [Order::PLAIN; 4],
            causal: false,
            window: None,
            offset: None,
            scale: None,
            cap: None,
            mask: None,
            spoilt: None,
        }
    }

    fn any() -> impl Strategy<Value = Self> {
        use prop::{option, sample::select};
        let lengths = prop_oneof![3 => (1..4usize, 0..700usize), 3 => (0..40usize, 0..140usize), 1 => (60..130usize, 1..140usize)];
        let size = || prop_oneof![1..40usize, select(&[16, 32, 48, 64, 80, 112])];
        let sizes = (1..3usize, 1..3usize, 1..5usize, lengths, [size(), size()]);
        let mask_type = select(&[DataType::U8, DataType::U8, DataType::F32, DataType::F16, DataType::Bf16]);
        let mask = (mask_type, any::<[bool; 4]>(), select(&[1, 7, 100]), Order::any()).prop_map(
            |(data, [a, b, c, d], grain, order)| MaskCase { data, broadcasts: [a, b, c, d && a && b], grain, order },
        );
        let reach = (any::<bool>(), option::weighted(0.3, 1..90usize), option::weighted(0.3, -20..100isize));
        let scores = (option::weighted(0.3, -1.0..1.0f32), option::weighted(0.2, 0.5..30.0f32));
        let storage = ([select(&TYPES), select(&TYPES)], [(); 4].map(|()| Order::any()));
        (sizes, storage, reach, scores, option::of(mask), option::weighted(0.3, 0..100usize)).prop_map(
            |(sizes, (types, orders), (causal, window, offset), (scale, cap), mask, spoilt)| {
                let (batch, heads, group, (tokens, length), sizes) = sizes;
                Self {
                    batch,
                    heads,
                    group,
                    tokens,
                    length,
                    sizes,
                    types,
                    orders,
                    causal,
                    window,
                    offset,
                    scale,
                    cap,
                    mask,
                    spoilt,
                }
            },
        )
    }

    /// Of the queries, keys, values and output.
    fn dims(&self, tensor: usize) -> Index {
        let (heads, length) =
            if tensor.is_multiple_of(3) { (self.heads * self.group, self.tokens) } else { (self.heads, self.length) };
        [self.batch, heads, length, self.sizes[tensor / 2]]
    }

    fn element(&self, tensor: usize, [item, head, row, col]: Index) -> f64 {
        let value = (hash(tensor + 4 * item + 16 * head, row, col) % 4001) as f64 / 1000.0 - 2.0;
        if tensor > 0 && self.spoilt == Some(row) { f64::NAN } else { nearest(self.types[tensor.min(1)], value) }
    }

    fn bias(&self, index: Index) -> f64 {
        let Some(mask) = self.mask else { return 0.0 };
        let [item, head, token, key] = std::array::from_fn(|axis| if mask.broadcasts[axis] { 0 } else { index[axis] });
        match hash(item + 2 * (head / mask.grain), token / mask.grain, key / mask.grain) % 5 {
            0 | 1 => f64::NEG_INFINITY,
            2 if mask.data != DataType::U8 => (key % 9) as f64 / 4.0 - 1.0,
            _ => 0.0,
        }
    }

    fn sees(&self, token: usize, key: usize) -> bool {
        let position = self.offset.unwrap_or(self.length as isize - self.tokens as isize) + token as isize;
        let near = self.window.is_none_or(|window| position.abs_diff(key as isize) < window);
        near && (!self.causal || key as isize <= position)
    }

    fn expected(&self) -> Vec<f64> {
        let [q, k, v] = [0, 1, 2]
            .map(|tensor| indices(self.dims(tensor)).map(|index| self.element(tensor, index)).collect::<Vec<_>>());
        let ([key_size, value_size], [batch, heads, tokens, _]) = (self.sizes, self.dims(0));
        let scale = self.scale.map_or((key_size as f64).sqrt().recip(), f64::from);
        let mut output = vec![];
        for ([item, head, token, _], query) in indices([batch, heads, tokens, 1]).zip(q.chunks(key_size)) {
            let (mut sums, mut total) = (vec![0.0; value_size], 0.0);
            for key in (0..self.length).filter(|&key| self.sees(token, key)) {
                let (bias, row) =
                    (self.bias([item, head, token, key]), (item * self.heads + head / self.group) * self.length + key);
                if bias.is_finite() {
                    let score = scale * query.iter().zip(&k[row * key_size..]).map(|(q, k)| q * k).sum::<f64>();
                    let weight = (self.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()) + bias).exp();
                    sums.iter_mut().zip(&v[row * value_size..]).for_each(|(sum, value)| *sum += weight * value);
                    total += weight;
                }
            }
            output.extend(sums.iter().map(|sum| if total == 0.0 { 0.0 } else { sum / total }));
        }
        output
    }

    fn run(&self, engine: &Engine, executor: Option<&dyn Executor>) -> Vec<f64> {
        let mut scratch = Scratch::new();
        let mut attention = Attention::new().engine(engine).scratch(&mut scratch);
        macro_rules! options {
            ($($method:ident($value:expr)),*) => {$(
                if let Some(value) = $value {
                    attention = attention.$method(value);
                }
            )*};
        }
        options!(executor(executor), window(self.window), offset(self.offset), scale(self.scale), soft_cap(self.cap));
        let attention = if self.causal { attention.causal() } else { attention };
        let output = self.run_masked(attention);
        assert!(scratch.bytes() <= executor.map_or(1, Executor::threads) * Scratch::MAX_BYTES_PER_THREAD);
        output
    }

    fn run_masked(&self, attention: Attention<'_>) -> Vec<f64> {
        let Some(MaskCase { data, broadcasts, order, .. }) = self.mask else { return self.run_typed(attention) };
        let scores = [self.batch, self.heads * self.group, self.tokens, self.length];
        let dims = std::array::from_fn(|axis| if broadcasts[axis] { 1 } else { scores[axis] });
        if data == DataType::U8 {
            let mask = Tensor::<u8>::new(dims, order, &|index| self.bias(index).is_finite().into());
            return self.run_typed(attention.mask(Mask::nonzero(mask.view()).unwrap()));
        }
        with_float!(data, T => {
            let mask = Tensor::<T>::new(dims, order, &|index| self.bias(index));
            self.run_typed(attention.mask(Mask::additive(mask.view()).unwrap()))
        })
    }

    fn run_typed(&self, attention: Attention<'_>) -> Vec<f64> {
        with_float!(self.types[0], Q => with_float!(self.types[1], C => {
            let (q, k, v, mut output) = (self.tensor::<Q>(0), self.tensor::<C>(1), self.tensor::<C>(2), self.tensor::<Q>(3));
            attention.run(q.view(), k.view(), v.view(), output.view_mut()).unwrap();
            output.into_elements()
        }))
    }

    fn tensor<T: Number>(&self, tensor: usize) -> Tensor<T> {
        Tensor::new(self.dims(tensor), self.orders[tensor], &|index| self.element(tensor, index))
    }

    /// Checks each engine against the reference, and that neither threads nor fused engines differ by a bit.
    fn check(&self) {
        let expected = self.expected();
        let tolerance = [5e-5, 1.1e-3, 8e-3][TYPES.iter().position(|&data| data == self.types[0]).unwrap()];
        let same = |a: &[f64], b: &[f64]| a.iter().zip(b).all(|(a, b)| a == b || a.is_nan() && b.is_nan());
        let best = self.run(engine(), None);
        for engine in engines() {
            let found = self.run(engine, None);
            for (index, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
                let close = (found - expected).abs() <= tolerance || found.is_nan() && expected.is_nan();
                assert!(close, "{self:?} on {:?}: output {index} is {found}, not {expected}", engine.host());
            }
            let routine = engine.dispatcher().routine(millstone::inventory::Operation::Decode, DataType::F16).unwrap();
            assert!(routine.name.starts_with("generic") || same(&found, &best), "{self:?} on {routine:?}");
        }
        for threads in [2, 7] {
            assert!(same(&self.run(engine(), Some(&Spawner::new(threads))), &best), "{self:?} on {threads} threads");
        }
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn any_attention_is_right_and_has_the_same_bits_everywhere(case in Case::any()) {
        case.check();
    }
}

#[test]
fn threads_share_one_head_of_a_long_kv_cache() {
    for (group, window) in [(1, None), (3, Some(4500))] {
        let case = Case { causal: true, window, spoilt: window.map(|_| 2), ..Case::new(1, group, 1, 5003, 32) };
        let threads = Spawner::new(4);
        case.run(engine(), Some(&threads));
        assert_eq!(threads.most_used(), 4);
        case.check();
    }
}

#[test]
fn segments_of_keys_do_not_depend_on_which_queries_share_a_task() {
    let mask = Some(MaskCase { data: DataType::F32, broadcasts: [false; 4], grain: 100, order: Order::PLAIN });
    // These queries lie on both sides of the end of a segment, and so do the starts of their windows.
    let prefill = Case { causal: true, offset: Some(2000), ..Case::new(1, 1, 100, 2100, 5) };
    let decode = Case { causal: true, ..Case::new(1, 2, 1, 33_000, 16) };
    let narrowed = |case, window| Case { window: Some(window), spoilt: Some(1000), mask, ..case };
    let late = Case { offset: Some(16_340), length: 16_440, ..prefill };
    for case in sample([narrowed(prefill, 1030), narrowed(late, 70), narrowed(decode, 20_000), late, decode]) {
        case.check();
    }
}

#[test]
fn small_work_stays_on_the_calling_thread() {
    let threads = Spawner::new(4);
    Case::new(2, 1, 8, 8, 32).run(engine(), Some(&threads));
    assert_eq!(threads.most_used(), 1);
}

#[test]
fn the_largest_heads_fit_in_scratch() {
    let mask = Some(MaskCase { data: DataType::U8, broadcasts: [false; 4], grain: 1, order: Order::PLAIN });
    for (tokens, length) in [(240, 3), (8, 70)] {
        let types = [DataType::F16; 2];
        Case { types, mask, ..Case::new(1, 1, tokens, length, Attention::MAX_HEAD_SIZE) }.check();
    }
    // A longer KV cache needs room for totals too, even if no query sees its keys.
    let (size, mut scratch) = (Attention::MAX_HEAD_SIZE, Scratch::new());
    let ones = |rows| TensorRef::strided(&[f16::ONE], &[rows, size], &[0, 0]).unwrap();
    let mut output = vec![f16::ONE; 240 * size];
    let attention = Attention::new().causal().offset(-300).scratch(&mut scratch);
    attention.run(ones(240), ones(1 << 20), ones(1 << 20), TensorMut::new(&mut output, &[240, size]).unwrap()).unwrap();
    assert!(output.iter().all(|&result| result == f16::ZERO) && scratch.bytes() <= Scratch::MAX_BYTES_PER_THREAD);
}

/// The first element of each of `tokens` results, for heads of size 1.
fn attend(attention: Attention<'_>, tokens: usize, keys: &[f32], values: &[f32]) -> Vec<f32> {
    let (queries, mut output) = (vec![1.0f32; tokens], vec![f32::NAN; tokens]);
    let [q, k, v] = [&queries, keys, values].map(|data| TensorRef::new(data, &[data.len(), 1]).unwrap());
    attention.run(q, k, v, TensorMut::new(&mut output, &[tokens, 1]).unwrap()).unwrap();
    output
}

#[test]
fn a_query_whose_keys_are_all_masked_gives_zeros() {
    for (engine, tokens) in itertools::iproduct!(engines(), [1, 2, 20]) {
        let seen: Vec<bool> = (0..tokens * 3).map(|index| index >= 3).collect();
        let attention = Attention::new().engine(engine).mask(Mask::boolean(&seen, &[tokens, 3]).unwrap());
        let output = attend(attention, tokens, &[0.0; 3], &[1.0, 2.0, 3.0]);
        assert!(output[0] == 0.0 && output[1..].iter().all(|&value| value == 2.0), "{output:?}");
        assert_eq!(attend(Attention::new().engine(engine), tokens, &[], &[]), vec![0.0; tokens]);
    }
}

#[test]
fn extreme_scores_and_options_do_not_overflow() {
    for (engine, tokens) in itertools::iproduct!(engines(), [1, 20]) {
        let (attention, values) = (|| Attention::new().engine(engine), [1.0, 3.0, 100.0]);
        assert_eq!(attend(attention(), tokens, &[1e30, 1e30, -1e30], &values), vec![2.0; tokens]);
        // The least float is a common stand-in for minus infinity, but hides nothing if all keys have it.
        let lowest = Mask::additive(TensorRef::new(&[f32::MIN; 2], &[1, 2]).unwrap()).unwrap();
        assert_eq!(attend(attention().mask(lowest), tokens, &[0.0; 2], &values[..2]), vec![2.0; tokens]);
        for (offset, expected) in [(isize::MAX, 2.0), (isize::MIN, 0.0)] {
            let attention = attention().causal().window(usize::MAX).offset(offset);
            assert_eq!(attend(attention, tokens, &[0.0; 2], &values[..2]), vec![expected; tokens]);
        }
    }
}

#[test]
fn bad_arguments_are_refused_and_nothing_is_written() {
    let refusal = |attention: Attention<'_>, [q, k, v, o]: [&[usize]; 4]| {
        let (input, mut output) = ([0.0f32; 2048], [7.0f32; 2048]);
        let [q, k, v] = [q, k, v].map(|dims| TensorRef::new(&input, dims).unwrap());
        let error = attention.run(q, k, v, TensorMut::new(&mut output, o).unwrap()).unwrap_err();
        assert_eq!(output, [7.0; 2048]);
        error.to_string()
    };
    let good: [&[usize]; 4] = [&[2, 4, 3, 8], &[2, 2, 5, 8], &[2, 2, 5, 6], &[2, 4, 3, 6]];
    for (tensor, axis) in itertools::iproduct!(0..4, 0..4) {
        let (mut all, mut dims) = (good, good[tensor].to_vec());
        dims[axis] += 1;
        all[tensor] = &dims;
        assert!(refusal(Attention::new(), all).contains("expected"), "{all:?}");
    }
    let mask = Mask::boolean(&[true; 8], &[2, 4]).unwrap();
    let (three, two, long, five): (&[usize], &[usize], &[usize], &[usize]) =
        (&[3, 1, 1], &[2, 1, 1], &[1, 1025], &[2, 1, 1, 1, 1]);
    for (attention, dims, cause) in [
        (Attention::new().mask(mask), good, "mask"),
        (Attention::new().window(0), good, "window"),
        (Attention::new().scale(f32::NAN), good, "scale"),
        (Attention::new().soft_cap(0.0), good, "cap"),
        (Attention::new(), [three, two, two, three], "multiple"),
        (Attention::new(), [long; 4], "head size"),
        (Attention::new(), [five; 4], "4 dimensions"),
    ] {
        assert!(refusal(attention, dims).contains(cause), "{cause}");
    }
    let integers = TensorRef::new(&[0i32], &[1, 1]).unwrap();
    assert!(matches!(Mask::additive(integers), Err(Error::InvalidArgument(_))));
    let result = Attention::new().run(integers, integers, integers, TensorMut::new(&mut [0.0f32], &[1, 1]).unwrap());
    assert!(matches!(result, Err(Error::InvalidArgument(_))));
}

#[test]
fn an_infinite_value_of_no_weight_spoils_results_only_on_request() {
    // Decoding, and prefill.
    for tokens in [1, 40] {
        let attend = |options| attend(options, tokens, &[0.0, -1000.0], &[2.0, f32::INFINITY]);
        assert_eq!(attend(Attention::new()), vec![2.0; tokens]);
        assert!(attend(Attention::new().propagate_nan()).iter().all(|result| result.is_nan()));
    }
}
