//! The portable elementwise and row routines.

use crate::generic::portable::Lanes;
use crate::generic::portable_words::PortableWords;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(in crate::generic) const ROWS: Rows =
    routine_rows!("generic" for Portable, built if all(): Lanes<f32, 4>, PortableWords);

pub(in crate::generic) const RECURRENCES: Rows = recurrence_rows! {
    "generic" for Portable, built if all(): Lanes<f32, 4>;
    delta rule: 2, scan: 2;
};
