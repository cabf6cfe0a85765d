//! The routine that a plan names is the one that runs.

use std::collections::BTreeSet;

use itertools::iproduct;
use millstone::dispatch::{ExplainedPlan, Loss};
use millstone::inventory::{Operation, Routine};
use millstone::isa::Host;
use millstone::selftest::spies::{spying, take_ran};
use millstone::{Attention, Channels, Engine, Filters, Pooling, Product, TensorMut, TensorRef, Window, f16};

/// Holds each call to its plan, by each algorithm that applies, with the host's routines and with the portable ones.
fn check<Case: Copy + std::fmt::Debug>(
    cases: impl Iterator<Item = Case> + Clone,
    call: impl Fn(&Engine, Case) -> Vec<ExplainedPlan>,
) {
    for host in [Host::detect(), Host::detect().edited("=generic").unwrap()] {
        // SAFETY: the calls have no executor, and the engine is dropped before the next is made.
        let (engine, mut named_routines) = (unsafe { spying(host) }, 0);
        let mut check_on = |engine: &Engine, case| {
            let [named] = call(engine, case).try_into().unwrap();
            let is_transform =
                |routine: &&Routine| matches!(routine.operation, Operation::WinogradInput | Operation::WinogradOutput);
            let (transforms, ran): (Vec<_>, Vec<_>) = take_ran().into_iter().partition(is_transform);
            let own = named.plan.routine.filter(|routine| !is_transform(routine));
            let names = |routines: &[&Routine]| BTreeSet::from_iter(routines.iter().map(|routine| routine.name));
            assert_eq!(names(&ran), names(own.as_slice()), "{case:?}: {:?}", named.plan);
            assert_eq!(transforms.is_empty(), named.plan.algorithm != "winograd", "{case:?}: {:?}", named.plan);
            named_routines += usize::from(own.is_some());
            named.algorithms
        };
        for case in cases.clone() {
            let rivals = check_on(&engine, case).into_iter().filter(|(_, loss)| matches!(loss, Loss::Costlier(_)));
            rivals.for_each(|(rival, _)| drop(check_on(&engine.forcing_algorithm(rival).unwrap(), case)));
        }
        assert!(named_routines > 0);
    }
}

const LAYOUTS: [Channels; 2] = [Channels::First, Channels::Last];

fn image(layout: Channels, channels: usize, side: usize) -> [usize; 4] {
    if layout == Channels::First { [1, channels, side, side] } else { [1, side, side, channels] }
}

fn zeros<T: Default + Clone>(dims: &[usize]) -> Vec<T> {
    vec![T::default(); dims.iter().product()]
}

#[test]
fn a_convolution_runs_the_routine_of_its_plan() {
    // Groups, with the inputs and outputs of each.
    let channels = [[20, 1, 1], [1, 3, 16], [4, 4, 8], [1, 120, 32]];
    let cases = iproduct!(LAYOUTS, channels, [(1, false), (3, false), (3, true)]);
    check(cases, |engine, (layout, [groups, inputs, outputs], (taps, winograd))| {
        let (filter_dims, window) = ([groups * outputs, inputs, taps, taps], Window::new(layout));
        let (x_dims, weights) = (image(layout, groups * inputs, 12), zeros::<f32>(&filter_dims));
        let pack = if winograd { Filters::winograd } else { Filters::new };
        let filters = pack(TensorRef::new(&weights, &filter_dims).unwrap(), groups, window).unwrap();
        let y_dims = filters.output_dims(&x_dims).unwrap();
        let (x, mut y) = (zeros::<f32>(&x_dims), zeros::<f32>(&y_dims));
        let (x, y) = (TensorRef::new(&x, &x_dims).unwrap(), TensorMut::new(&mut y, &y_dims).unwrap());
        let product = Product::new().engine(engine);
        let named = engine.dispatcher().plan_convolution(&product, (&x).into(), filters.spec(), (&y).into());
        product.convolve(x, &filters, y).and(named).unwrap()
    });
}

#[test]
fn a_pooling_runs_the_routine_of_its_plan() {
    check(iproduct!(LAYOUTS, [3, 20], [2, 3, 12], [false, true]), |engine, (layout, channels, taps, is_max)| {
        let new = if is_max { Pooling::max } else { Pooling::average };
        let (pooling, x_dims) = (new(&[taps; 2], Window::new(layout)).engine(engine), image(layout, channels, 12));
        let y_dims = pooling.output_dims(&x_dims).unwrap();
        let (x, mut y) = (zeros::<f32>(&x_dims), zeros::<f32>(&y_dims));
        let (x, y) = (TensorRef::new(&x, &x_dims).unwrap(), TensorMut::new(&mut y, &y_dims).unwrap());
        let named = engine.dispatcher().plan_pooling(&pooling, (&x).into(), (&y).into());
        pooling.run(x, y).and(named).unwrap()
    });
}

#[test]
fn attention_runs_the_routine_of_its_plan() {
    check(iproduct!([1, 5, 40], [9, 300], [16, 21]), |engine, (tokens, keys, size)| {
        let (queries, cache) = ([1, 2, tokens, size], [1, 1, keys, size]);
        let (q, kv, mut y) = (zeros::<f32>(&queries), zeros::<f16>(&cache), zeros::<f32>(&queries));
        let (q, kv) = (TensorRef::new(&q, &queries).unwrap(), TensorRef::new(&kv, &cache).unwrap());
        let (y, attention) = (TensorMut::new(&mut y, &queries).unwrap(), Attention::new().engine(engine));
        let specs = [(&q).into(), (&kv).into(), (&kv).into(), (&y).into()];
        let named = engine.dispatcher().plan_attention(&attention, specs);
        attention.run(q, kv, kv, y).and(named).unwrap()
    });
}
