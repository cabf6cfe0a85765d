//! The routine that a plan names is the one that runs.
//!
//! The suite holds kernels and extractors to their plans. It cannot spy on these routines, whose jobs are private.

use alloc::collections::BTreeSet;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;

use itertools::iproduct;

use crate::dispatch::{ExplainedPlan, Loss};
use crate::inventory::{Code, Inventory, Operation, Routine, RoutineEntry, RoutineJob, Row, Rows};
use crate::isa::Host;
use crate::{Attention, Channels, Engine, Filters, Pooling, Product, TensorMut, TensorRef, Window, f16};

std::thread_local! {
    /// The routines that the spies stand for.
    static REAL: RefCell<Vec<&'static Routine>> = RefCell::default();
    static RAN: RefCell<Vec<&'static Routine>> = RefCell::default();
}

/// # Safety
/// As for the real routine of its index.
unsafe extern "C" fn spy<J: RoutineJob, const INDEX: usize>(job: &J, x: *const u8, w: *const u8, y: *mut u8) {
    let real = REAL.with_borrow(|real| real[INDEX]);
    RAN.with_borrow_mut(|ran| ran.push(real));
    // SAFETY: the caller's promises are the same.
    unsafe { J::entry(real.entry().unwrap().0).unwrap()(job, x, w, y) }
}

/// A spy for this code, if plans name its kind.
fn spied<const INDEX: usize>(code: Code) -> Option<Code> {
    match code {
        Code::Attend(_) => Some(Code::Attend(spy::<_, INDEX>)),
        Code::Convolve(_) => Some(Code::Convolve(spy::<_, INDEX>)),
        Code::Planes(_) => Some(Code::Planes(spy::<_, INDEX>)),
        Code::Sweep(_) => Some(Code::Sweep(spy::<_, INDEX>)),
        Code::Winograd(_) => Some(Code::Winograd(spy::<_, INDEX>)),
        _ => None,
    }
}

/// The host's engine with spies for its routines. It serves this thread until the next is made.
fn spying(host: Host) -> Engine {
    macro_rules! spies {
        ($($index:literal)*) => { [$(spied::<$index>),*] };
    }
    let spies = spies!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    let (builtin, mut real) = (Inventory::builtin(), Vec::new());
    let routines = Vec::from_iter(Engine::new(host).unwrap().dispatcher().routines().flatten().map(|routine| {
        let Some(code) = spies[real.len()](routine.entry().unwrap().0) else { return *routine };
        real.push(routine);
        // SAFETY: the spy hands its job on to the real routine.
        unsafe { Row::new(**routine, Some(RoutineEntry(code))) }
    }));
    REAL.set(real);
    let rows = Rows {
        kernels: Vec::from_iter(builtin.kernels().copied()).leak(),
        extractors: Vec::from_iter(builtin.extractors().copied()).leak(),
        routines: routines.leak(),
        tiers: Vec::from_iter(builtin.tiers().copied()).leak(),
    };
    Engine::with_inventory(Inventory::default().with(rows).unwrap(), host).unwrap()
}

/// Holds each call to its plan, by each algorithm that applies, with the host's routines and with the portable ones.
fn check<Case: Copy + core::fmt::Debug>(
    cases: impl Iterator<Item = Case> + Clone,
    call: impl Fn(&Engine, Case) -> Vec<ExplainedPlan>,
) {
    for host in [Host::detect(), Host::detect().edited("=generic").unwrap()] {
        let (engine, mut named_routines) = (spying(host), 0);
        let mut check_on = |engine: &Engine, case| {
            let [named] = call(engine, case).try_into().unwrap();
            let is_transform =
                |routine: &&Routine| matches!(routine.operation, Operation::WinogradInput | Operation::WinogradOutput);
            let (transforms, ran): (Vec<_>, Vec<_>) = RAN.take().into_iter().partition(is_transform);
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
