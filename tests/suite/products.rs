//! Seeded products of any shape, strides, API and epilogue, on each ISA level of the host.

use millstone::isa::Caches;
use millstone::{Engine, Executor};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::case::{Api, Case, Op, Values};
use crate::support::{Spawner, cases, engines};

/// Sizes as firmware and hypervisors report them: missing, absurd, or merely odd.
pub fn any_caches() -> impl Strategy<Value = Caches> {
    let size = || select(&[0, 1, 1, 17_001, 131_073, 200_003, 1 << 30, usize::MAX]);
    (size(), size(), size()).prop_map(|(l1, l2, l3)| Caches { l1, l2, l3 })
}

/// Up to `most`, and often one of the sizes that change the algorithm.
pub fn size(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1 => 0..=5usize, 1 => Just(1), 4 => 1..=most]
}

/// One long side or two, so that each is cut into blocks while the work stays small.
fn blocked_sizes() -> impl Strategy<Value = (usize, usize, usize)> {
    prop_oneof![
        (100..1500usize, 1..300usize, size(16)),
        (size(40), 1..100usize, 100..1200usize),
        (size(150), 500..2300usize, size(20)),
        (60..200usize, 60..600usize, 13..70usize),
    ]
}

/// On both sides of the limits of small products, in one segment and in several.
fn small_sizes() -> impl Strategy<Value = (usize, usize, usize)> {
    prop_oneof![3 => (size(150), size(200), size(40)), 1 => (size(18), 500..2200usize, size(30))]
}

proptest! {
    #![proptest_config(cases(3000))]

    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn small_products_are_right(case in Case::any((size(70), size(40), size(20)))) {
        engines().iter().for_each(|engine| case.check(engine, None));
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn blocked_products_are_right_with_any_caches_and_threads(
        case in Case::any(blocked_sizes()),
        caches in any_caches(),
        threads in 1..6usize,
    ) {
        let spawner = Spawner::new(threads);
        for engine in engines() {
            let engine = Engine::new(engine.host().with_caches(caches)).unwrap();
            case.check(&engine, (threads > 1).then_some(&spawner as &dyn Executor));
        }
    }
}

proptest! {
    #![proptest_config(cases(600))]

    /// A step that changes nothing sends a product through the whole driver.
    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn the_path_of_small_products_gives_the_drivers_bits(case in Case::any(small_sizes())) {
        let small = Case { steps: vec![], ..case };
        let whole = Case { steps: vec![Op::Clamp(f64::NEG_INFINITY, f64::INFINITY)], ..small.clone() };
        // A tier may have the driver pack weights that a small product reads in place.
        let has_no_tier = |engine: &Engine| small.choice(&engine.forcing_algorithm("blocked").unwrap()).tier.is_none();
        for engine in engines().iter().filter(|engine| small.api == Api::Packed || has_no_tier(engine)) {
            let [found, expected] = [&small, &whole].map(|case| case.run(engine, None, Values::INEXACT));
            small.assert_same(&found, &expected, "the whole driver");
        }
    }

    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn deep_products_of_few_features_are_right_when_transposed(case in Case::any((2..14usize, 40..700usize, 8..70usize))) {
        engines().iter().for_each(|engine| case.check(engine, None));
    }
}
