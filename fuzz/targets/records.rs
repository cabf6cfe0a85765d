//! The reader of saved weights and filters, and the kernels on whatever it accepts.
#![no_main]
#![allow(dead_code, unused_imports, reason = "it makes only some of the shared calls")]

#[path = "../../tests/soundness/calls/mod.rs"]
mod calls;

use calls::{Call, Dice, saved_convolutions, saved_products};
use millstone::{AlignedBytes, Filters, PackedWeights};

// The input is a record, and also the choices that forge one with a right checksum.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = AlignedBytes::new(bytes).and_then(PackedWeights::from_saved);
    let _ = AlignedBytes::new(bytes).and_then(Filters::from_saved);
    let dice = &mut Dice::new(bytes);
    let _ = dice.pick::<Call>(&[saved_products, saved_convolutions])(dice);
});
