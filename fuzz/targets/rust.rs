//! The safe API's argument checks, names and feature lists.
#![no_main]

#[path = "../../tests/soundness/calls/mod.rs"]
mod calls;

use calls::*;

const CALLS: &[Call] = &[
    unpacked_products,
    packed_products,
    grouped_products,
    routines,
    attention,
    convolutions,
    poolings,
    saved_products,
    saved_convolutions,
    names,
    queries,
    recurrences,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let dice = &mut Dice::new(bytes);
    let _ = dice.pick(CALLS)(dice);
});
