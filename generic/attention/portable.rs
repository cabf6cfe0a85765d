//! The portable rows of attention.

use crate::generic::portable::Lanes;
use crate::generic::portable_words::PortableWords;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(in crate::generic) const ROWS: Rows = attention_rows! {
    "generic" for Portable, built if all();
    prefill: 2 x 4 of Lanes<f32, 4>;
    decode: 1 of PortableWords;
};
