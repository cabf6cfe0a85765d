//! The recurrent layers, against their definitions in `f64`, and against themselves with their tokens cut otherwise.

use std::ops::Range;

use itertools::iproduct;
use millstone::dispatch::ExplainedPlan;
use millstone::inventory::Operation;
use millstone::{
    DataType, DeltaRule, Engine, MatRef, Operand, Recurrence, Scratch, SelectiveScan, Step, TensorMut, TensorRef,
    TensorSpec, bf16, f16,
};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::matrix::Number;
use crate::support::{Spawner, cases, engines, hash};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    DeltaRule,
    Scan,
    Convolution,
}

/// A convolution has `key_size` taps, and a channel for each element of each head's value.
#[derive(Clone, Copy, Debug)]
struct Layer {
    kind: Kind,
    key_heads: usize,
    heads: usize,
    key_size: usize,
    value_size: usize,
    tiles_heads: bool,
}

/// A token of the sequence with this seed.
type Token = (usize, usize);

/// A value from -1 to 1 that every float type holds exactly.
fn coarse(input: usize, (sequence, token): Token, index: usize) -> f64 {
    (hash(input + 16 * sequence, token, index) % 257) as f64 / 128.0 - 1.0
}

/// The inputs, and what the layer is defined to make of them.
impl Layer {
    fn width(&self) -> usize {
        self.heads * self.value_size
    }

    fn state_dims(&self) -> [usize; 3] {
        match self.kind {
            Kind::Convolution => [1, self.key_size - 1, self.width()],
            _ => [self.heads, self.key_size, self.value_size],
        }
    }

    fn first_state(&self, sequence: usize) -> Vec<f64> {
        (0..self.state_dims().iter().product()).map(|index| coarse(0, (sequence, 0), index)).collect()
    }

    /// No key is longer than 1.
    fn key(&self, token: Token, index: usize) -> f64 {
        coarse(1, token, index) / f64::from(1 << self.key_size.next_power_of_two().ilog2().div_ceil(2))
    }

    fn query(&self, token: Token, index: usize) -> f64 {
        coarse(2, token, index)
    }

    fn value(&self, token: Token, index: usize) -> f64 {
        coarse(3, token, index)
    }

    fn log_decay(&self, token: Token, head: usize) -> f64 {
        -coarse(4, token, head).abs() / 4.0
    }

    /// Beta, or dt.
    fn strength(&self, token: Token, head: usize) -> f64 {
        coarse(5, token, head).abs()
    }

    /// The scan's a and d, and the convolution's weights and biases.
    fn parameters(&self, which: usize, len: usize) -> Vec<f32> {
        (0..len).map(|index| coarse(6, (0, which), index) as f32 - if which == 0 { 1.0 } else { 0.0 }).collect()
    }

    fn define(&self, token: Token, state: &mut Vec<f64>) -> Vec<f64> {
        let &Self { kind, key_heads, heads, key_size, value_size, .. } = self;
        let width = self.width();
        if kind == Kind::Convolution {
            let (weights, biases) = (self.parameters(2, key_size * width), self.parameters(3, width));
            state.extend((0..width).map(|channel| self.value(token, channel)));
            let sum =
                |channel| (channel..state.len()).step_by(width).map(|at| state[at] * f64::from(weights[at])).sum();
            let sums = (0..width).map(sum).zip(biases).map(|(sum, bias): (f64, f32)| sum + f64::from(bias));
            let output = sums.map(|x| x / (1.0 + (-x).exp())).collect();
            state.drain(..width);
            return output;
        }
        let [a, d] = [0, 1].map(|which| self.parameters(which, heads));
        let output = |(head, col): (usize, usize)| {
            let first = key_size * if self.tiles_heads { head % key_heads } else { head * key_heads / heads };
            let (value, strength) = (self.value(token, head * value_size + col), self.strength(token, head));
            let rows = || (0..key_size).map(|row| (first + row, (head * key_size + row) * value_size + col));
            let log_decay =
                if kind == Kind::Scan { strength * f64::from(a[head]) } else { self.log_decay(token, head) };
            rows().for_each(|(_, at)| state[at] *= log_decay.exp());
            let recalled: f64 = rows().map(|(index, at)| self.key(token, index) * state[at]).sum();
            let delta = strength * if kind == Kind::Scan { value } else { value - recalled };
            rows().for_each(|(index, at)| state[at] += self.key(token, index) * delta);
            let answer: f64 = rows().map(|(index, at)| self.query(token, index) * state[at]).sum();
            if kind == Kind::Scan { answer + f64::from(d[head]) * value } else { answer / (key_size as f64).sqrt() }
        };
        iproduct!(0..heads, 0..value_size).map(output).collect()
    }
}

/// A tensor that is made from its elements in row-major order, and stored in one of four ways.
struct Stored<T> {
    data: Vec<T>,
    dims: Vec<usize>,
    strides: Vec<isize>,
}

impl<T: Number> Stored<T> {
    /// Bit 0 of the way transposes its last two dimensions, and bit 1 leaves gaps.
    fn new(dims: &[usize], way: usize, values: impl IntoIterator<Item = f64>) -> Self {
        let mut order = Vec::from_iter((0..dims.len()).rev());
        order.swap(0, way & 1);
        let (mut strides, mut len) = (vec![0; dims.len()], 1);
        for axis in order {
            (strides[axis], len) = (len as isize, len * dims[axis].max(1) + (way & 2));
        }
        let mut stored = Self { data: vec![T::GAP; len], dims: dims.to_vec(), strides };
        stored.places().into_iter().zip(values).for_each(|(place, value)| stored.data[place] = T::nearest(value));
        stored
    }

    fn places(&self) -> Vec<usize> {
        self.dims.iter().zip(&self.strides).fold(vec![0], |outer, (&len, &stride)| {
            iproduct!(outer, 0..len).map(|(place, at)| place + at * stride as usize).collect()
        })
    }

    fn view(&self) -> TensorRef<'_, T> {
        TensorRef::strided(&self.data, &self.dims, &self.strides).unwrap()
    }

    fn view_mut(&mut self) -> TensorMut<'_, T> {
        TensorMut::strided(&mut self.data, &self.dims, &self.strides).unwrap()
    }

    fn into_elements(mut self) -> Vec<f64> {
        let take = |place: usize| std::mem::replace(&mut self.data[place], T::GAP).value();
        let elements =
            Self { data: vec![], dims: self.dims, strides: self.strides }.places().into_iter().map(take).collect();
        assert!(self.data.iter().all(|&gap| gap == T::GAP), "a gap was written");
        elements
    }
}

/// How a call is made, none of which may change a bit.
#[derive(Clone, Copy, Debug, Default)]
struct Manner {
    /// Of the inputs, the state and the output.
    ways: [usize; 3],
    threads: usize,
    is_staged: bool,
}

impl Layer {
    /// Runs tokens that make `items` rows of a batch, and checks that the plan is the one that was named.
    fn run<T: Number, O: Number>(
        &self,
        (engine, manner): (&Engine, Manner),
        options: Recurrence<'_>,
        (items, tokens): (usize, &[Token]),
        states: &mut [Vec<f64>],
    ) -> Vec<f64> {
        let &Self { kind, key_heads, heads, key_size, value_size, .. } = self;
        let ([way, state_way, output_way], length) = (manner.ways, tokens.len() / items);
        let dims = |inner: &[usize]| [&[items, length], inner].concat();
        let rows = |inner: &[usize], input: fn(&Self, Token, usize) -> f64| {
            Vec::from_iter(
                iproduct!(tokens, 0..inner.iter().product()).map(|(&token, index)| input(self, token, index)),
            )
        };
        let input = |inner: &[usize], input| Stored::<T>::new(&dims(inner), way, rows(inner, input));
        let [log_decays, strengths] = [Self::log_decay, Self::strength]
            .map(|gate| Stored::<f32>::new(&dims(&[heads]), way, rows(&[heads], gate)));
        let [queries, keys] = [Self::query, Self::key].map(|which| input(&[key_heads, key_size], which));
        let is_convolution = kind == Kind::Convolution;
        let inner = if is_convolution { vec![self.width()] } else { vec![heads, value_size] };
        let (values, mut output) = (input(&inner, Self::value), Stored::<O>::new(&dims(&inner), output_way, []));
        let state_dims = [&[states.len()], &self.state_dims()[usize::from(is_convolution)..]].concat();
        let mut state = Stored::<f32>::new(&state_dims, state_way, states.concat());

        let (executor, mut scratch) = (Spawner::new(manner.threads.max(1)), Scratch::new());
        let engine = &if manner.is_staged { engine.forcing_algorithm("staged-state").unwrap() } else { engine.clone() };
        scratch.record_plans(true);
        let options = if self.tiles_heads { options.tiled_heads() } else { options };
        let options = options.engine(engine).executor(&executor).scratch(&mut scratch);
        let (dispatcher, [a, d]) = (engine.dispatcher(), [0, 1].map(|which| self.parameters(which, heads)));
        let (queries, keys, values, strengths) = (queries.view(), keys.view(), values.view(), strengths.view());
        let (state_view, output_view) = (state.view_mut(), output.view_mut());
        let specs: (TensorSpec, TensorSpec) = ((&values).into(), (&state_view).into());
        let named: Option<ExplainedPlan> = match kind {
            Kind::DeltaRule => {
                let named = dispatcher.plan_gated_delta_rule(&options, specs.0, specs.1);
                let inputs = DeltaRule { queries, keys, values, log_decays: log_decays.view(), betas: strengths };
                options.gated_delta_rule(inputs, state_view, output_view).and(named)
            }
            Kind::Scan => {
                let named = dispatcher.plan_selective_scan(&options, specs.0, specs.1);
                let inputs = SelectiveScan { x: values, dt: strengths, a: &a, b: keys, c: queries, d: Some(&d) };
                options.selective_scan(inputs, state_view, output_view).and(named)
            }
            Kind::Convolution => {
                let named = dispatcher.plan_short_convolution(&options, specs.0, specs.1);
                let (weights, biases) = (self.parameters(2, key_size * self.width()), self.parameters(3, self.width()));
                let weights = Stored::<T>::new(&[key_size, self.width()], way, weights.into_iter().map(f64::from));
                let weights = MatRef::new(&weights.data, weights.view().matrix()).unwrap();
                let steps = [Step::Add(Operand::PerColumn(&biases)), Step::Silu];
                options.short_convolution(values, weights, &steps, state_view, output_view).and(named)
            }
        }
        .unwrap();
        assert_eq!(scratch.take_plans(), Vec::from_iter(named.iter().map(|named| named.plan.clone())));
        assert_eq!(executor.most_used(), named.map_or(1, |named| named.plan.blocking.threads));

        let mut elements = state.into_elements().into_iter();
        states.iter_mut().flatten().for_each(|element| *element = elements.next().unwrap());
        output.into_elements()
    }

    /// The output and the last state of one sequence, in one plain call.
    fn alone(&self, engine: &Engine, sequence: usize, length: usize) -> [Vec<f64>; 2] {
        let (tokens, mut states) = (tokens(sequence, 0..length), [self.first_state(sequence)]);
        let output = self.run::<f32, f32>((engine, Manner::default()), Recurrence::new(), (1, &tokens), &mut states);
        [output, states.concat()]
    }
}

fn tokens(sequence: usize, range: Range<usize>) -> Vec<Token> {
    range.map(|token| (sequence, token)).collect()
}

fn layers() -> impl Strategy<Value = Layer> {
    let sizes = prop_oneof![4 => (1..20usize, 1..90usize), 1 => (select(&[64, 128]), select(&[64, 128, 150]))];
    let layers =
        (select(&[Kind::DeltaRule, Kind::Scan, Kind::Convolution]), 1..3usize, 1..4usize, sizes, any::<bool>());
    layers.prop_map(|(kind, key_heads, group, (key_size, value_size), tiles_heads)| Layer {
        kind,
        key_heads,
        heads: key_heads * group,
        key_size: if kind == Kind::Convolution { 1 + key_size % 5 } else { key_size },
        value_size: if kind == Kind::Convolution { 3 * value_size } else { value_size },
        tiles_heads,
    })
}

fn manners() -> impl Strategy<Value = Manner> {
    ([0..4usize, 0..4, 0..4], 1..4usize, any::<bool>()).prop_map(|(ways, threads, is_staged)| Manner {
        ways,
        threads,
        is_staged,
    })
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 0..7usize, 1 => 60..140usize]
}

fn is_fused(engine: &Engine) -> bool {
    !engine.dispatcher().routine(Operation::DeltaRule, DataType::F32).unwrap().needs.is_empty()
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn each_layer_is_near_its_definition_with_the_same_bits_on_every_cpu(layer in layers(), length in lengths()) {
        let mut state = layer.first_state(0);
        let output = Vec::from_iter((0..length).flat_map(|token| layer.define((0, token), &mut state)));
        let (expected, best) = ([output, state].concat(), layer.alone(&engines()[0], 0, length).concat());
        let size = expected.iter().fold(0.0, |size: f64, value| size.max(value.abs()));
        for engine in engines() {
            let found = layer.alone(engine, 0, length).concat();
            prop_assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= 2e-6 * size));
            prop_assert!(found.len() == expected.len() && (!is_fused(engine) || found == best));
        }
    }

    /// Two calls serve three sequences, whose states lie in the other order in a pool of four.
    #[test]
    fn a_continuous_batch_has_the_bits_of_whole_sequences(
        (layer, manner, engine) in (layers(), manners(), select(engines())),
        lengths in [[lengths(), lengths(), lengths()], [lengths(), lengths(), lengths()]],
    ) {
        let (mut states, mut outputs) = ([3, 2, 1, 0].map(|seed| layer.first_state(seed)), [vec![], vec![], vec![]]);
        let mut done = [0; 3];
        for lengths in lengths {
            let all = Vec::from_iter((0..3).flat_map(|own| tokens(own, done[own]..done[own] + lengths[own])));
            let starts = [0, 1, 2, 3].map(|own| lengths[..own].iter().sum::<usize>() as u32);
            let options = Recurrence::new().token_starts(&starts).state_slots(&[3, 2, 1]);
            let output = layer.run::<f16, f32>((&engine, manner), options, (1, &all), &mut states);
            all.iter().zip(output.chunks(layer.width())).for_each(|(&(own, _), row)| outputs[own].extend(row));
            done = [0, 1, 2].map(|own| done[own] + lengths[own]);
        }
        for own in 0..3 {
            prop_assert!([outputs[own].clone(), states[3 - own].clone()] == layer.alone(&engine, own, done[own]));
        }
        prop_assert!(states[0] == layer.first_state(3));
    }

    #[test]
    fn a_batch_decoded_token_by_token_rounds_only_its_output(
        (layer, manner, engine) in (layers(), manners(), select(engines())),
        length in 1..6usize,
    ) {
        let (mut states, whole) = ([0, 1].map(|own| layer.first_state(own)), [0, 1].map(|own| layer.alone(&engine, own, length)));
        for token in 0..length {
            let found = layer.run::<f32, bf16>((&engine, manner), Recurrence::new(), (2, &[(0, token), (1, token)]), &mut states);
            let expected = whole.iter().flat_map(|[output, _]| &output[token * layer.width()..][..layer.width()]);
            prop_assert!(expected.map(|&value| bf16::nearest(value).value()).eq(found));
        }
        prop_assert!(states == whole.map(|[_, state]| state));
    }

    #[test]
    fn sequences_that_share_a_slot_take_it_in_turn((layer, manner, length) in (layers(), manners(), lengths())) {
        let (engine, mut states, options) = (&engines()[0], [layer.first_state(0)], Recurrence::new().state_slots(&[0, 0]));
        let output = layer.run::<bf16, f32>((engine, manner), options, (2, &tokens(0, 0..2 * length)), &mut states);
        prop_assert!([output, states.concat()] == layer.alone(engine, 0, 2 * length));
    }
}

#[test]
fn a_refusal_names_its_cause_and_writes_nothing() {
    let (keys, values, gates, state): (&[usize], &[usize], &[usize], &[usize]) =
        (&[3, 2, 4], &[3, 4, 5], &[3, 4], &[4, 4, 5]);
    let right = [keys, keys, values, gates, gates, state, values];
    let refusal = |options: Recurrence<'_>, dims: [&[usize]; 7]| {
        let (inputs, mut state, mut output) = ([1.0f32; 200], vec![7.0; 1 << 15], [7.0f32; 200]);
        let [queries, keys, values, log_decays, betas] =
            [0, 1, 2, 3, 4].map(|at| TensorRef::new(&inputs, dims[at]).unwrap());
        let (state_view, output_view) =
            (TensorMut::new(&mut state, dims[5]).unwrap(), TensorMut::new(&mut output, dims[6]).unwrap());
        let result =
            options.gated_delta_rule(DeltaRule { queries, keys, values, log_decays, betas }, state_view, output_view);
        assert!(state.iter().chain(&output).all(|&value| value == 7.0));
        result.unwrap_err().to_string()
    };
    let wrong_dims: [(Range<usize>, &[usize], &str); 11] = [
        (0..1, &[3, 1, 4], "heads of the queries"),
        (1..2, &[2, 2, 4], "tokens of the keys"),
        (0..2, &[3, 3, 4], "multiple"),
        (0..2, &[3, 0, 4], "multiple"),
        (3..4, &[3, 2], "heads of the log decays"),
        (4..5, &[2, 1, 3, 4], "more dimensions"),
        (5..6, &[4, 5, 4], "columns of the state"),
        (5..6, &[4, 3, 5], "size of the keys"),
        (5..6, &[4, 1025, 5], "1024"),
        (5..6, &[2, 4, 4, 5], "states, one for each"),
        (6..7, &[3, 4, 4], "size of the output"),
    ];
    for (tensors, wrong, cause) in wrong_dims {
        let mut dims = right;
        dims[tensors].fill(wrong);
        let message = refusal(Recurrence::new(), dims);
        assert!(message.contains(cause), "{message}");
    }
    for (options, cause) in [
        (Recurrence::new().token_starts(&[]), "token starts"),
        (Recurrence::new().token_starts(&[0, 2]), "token starts"),
        (Recurrence::new().token_starts(&[0, 4, 3]), "token starts"),
        (Recurrence::new().state_slots(&[0, 0]), "state slots"),
        (Recurrence::new().state_slots(&[1]), "no slot 1"),
    ] {
        let message = refusal(options, right);
        assert!(message.contains(cause), "{message}");
    }
}
