//! The routines that sum whole windows of dense convolutions.

use crate::inventory::Rows;
#[cfg(all(target_arch = "x86_64", feature = "convolution"))]
use crate::{
    generic::convolve::{Singles, Windows},
    x86_64::words::{I32x8, I32x16},
};

macro_rules! convolve_rows {
    ($name:literal, enable $features:literal: $data:ident in $vectors:literal vectors of $dot:ty) => {
        rows_with!("convolution", {
            use crate::inventory::{Proof, Routine};
            use crate::isa::Arch;

            target!(Own for Arch::X86_64, enable $features, built if target_arch = "x86_64", proof Proof::Hardware);
            const ROUTINE: Routine = routine!(
                $name, for Own, built if target_arch = "x86_64": Convolve of $data, Convolve => Windows<Own, $dot, $vectors>
            );
            Rows { routines: &[ROUTINE], ..Rows::NONE }
        })
    };
}

pub(super) const ROWS: &[Rows] = &[
    convolve_rows!("avx2_f32_convolve", enable "avx2,fma": F32 in 2 vectors of Singles<I32x8<false>>),
    convolve_rows! {
        "avx512_f32_convolve", enable "avx512f,avx512bw,avx512dq,avx512vl": F32 in 4 vectors of Singles<I32x16<false>>
    },
    rows_of!(
        I8,
        convolve_rows! {
            "avx512vnni_u8_convolve", enable "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni":
            U8 in 4 vectors of crate::generic::lanewise::Quads<I32x16<true>>
        }
    ),
];
