//! The readers of shape lists, saved audits and feature lists.
#![no_main]
#![allow(dead_code, reason = "the command uses the rest of its modules")]

#[path = "../../crates/cli/src/audit/facts.rs"]
mod facts;
#[path = "../../crates/cli/src/input.rs"]
mod input;
#[path = "../../crates/cli/src/bench/shapes.rs"]
mod shapes;

use millstone::isa::Host;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (text, host) = (input::decode(bytes), Host::detect());
    assert!(shapes::parse(&text).into_iter().flatten().all(|shape| shape.m > 0 && shape.k > 0));
    let _ = facts::facts(&text);
    let list = &text[..text.floor_char_boundary(24)];
    assert!(host.edited(list).into_iter().all(|edited| host.cpu().isa.includes(edited.cpu().isa)));
});
