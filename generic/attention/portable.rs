//! The portable rows of attention.

use super::kv_cache::LoadHalves;
use crate::generic::portable::Lanes;
use crate::generic::portable_words::PortableWords;
use crate::generic::words::Words;
use crate::inventory::{Proof, Rows};
use crate::isa::Arch;

target!(Portable for Arch::Other, built if all(), proof Proof::Hardware);

pub(in crate::generic) const ROWS: Rows = attention_rows! {
    "generic" for Portable, built if all();
    prefill: 2 x 4 of Lanes<f32, 4>;
    decode: 1 of PortableWords;
};

impl LoadHalves for PortableWords {
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        // SAFETY: the caller has a half for each lane.
        let halves = unsafe { from.cast::<[u16; Self::LANES]>().read() };
        Self::from_bits(Lanes(halves.map(|half| f32::from_bits(half.into()))))
    }
}
