//! What safe code must not be able to break. It builds with any features, and is small enough for sanitizers.
//!
//! `MILLSTONE_TEST_EFFORT` is the percentage of the usual work to do, and `PROPTEST_RNG_SEED` picks other cases.

mod calls;
mod findings;
mod threads;

use self::calls::Dice;

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().unwrap_or_else(|_| panic!("{name} is a number")))
}

/// Makes seeded calls, and says what percentage of them were accepted.
fn accepted(call: calls::Call, usual_count: u64) -> u64 {
    let count = (usual_count * variable("MILLSTONE_TEST_EFFORT", 100)).div_ceil(100).max(100);
    let first = variable("PROPTEST_RNG_SEED", 0) << 32;
    let is_accepted = |&seed: &u64| {
        let bytes: Vec<_> = calls::noise(seed).map(|bits| (bits >> 24) as u8).take(400).collect();
        let outcome = std::panic::catch_unwind(|| call(&mut Dice::new(&bytes)));
        outcome.unwrap_or_else(|_| panic!("case {seed} panicked")).is_ok()
    };
    (first..first + count).filter(is_accepted).count() as u64 * 100 / count
}

macro_rules! random_calls {
    ($($(#[$gate:meta])* $name:ident: $count:literal,)*) => {$(
        $(#[$gate])*
        #[test]
        fn $name() {
            let percent = accepted(calls::$name, $count);
            let least = if cfg!(feature = "full") { 5 } else { 0 };
            assert!((least..100).contains(&percent), "{percent}% were accepted, so the cases miss one side");
        }
    )*};
}

random_calls! {
    names: 1000,
    queries: 1000,
    unpacked_products: 3000,
    packed_products: 4000,
    grouped_products: 2000,
    #[cfg(feature = "routines")]
    routines: 4000,
    #[cfg(feature = "attention")]
    attention: 2000,
    #[cfg(feature = "convolution")]
    convolutions: 4000,
    #[cfg(feature = "convolution")]
    poolings: 2000,
    #[cfg(feature = "recurrence")]
    recurrences: 3000,
    #[cfg(feature = "saved")]
    saved_products: 6000,
    #[cfg(all(feature = "convolution", feature = "saved"))]
    saved_convolutions: 6000,
}
