//! The kernels of AMX and AVX-512 FP16 on software models of those instructions, which no emulator has.
//!
//! The tests add these rows to their inventory. No release build has them, and the built-in inventory never does.

mod tiles;

use core::arch::x86_64::__m512i;
use core::mem::transmute;

use half::f16;

use self::tiles::Model;
use super::amx::kernel::any_tile;
use super::amx::{BF16, INT8};
use super::fp16::registers::{F16x32, HalfFma};
use crate::inventory::{KernelSpec, Proof, Rows};
use crate::isa::{Arch, IsaSet};
use crate::numerics::f16_fma::f16_mul_add;

target!(Software for Arch::Other, built if all(), proof Proof::Emulated);
target!(Avx512 for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl", built if all(), proof Proof::Emulated);

/// Rows for this crate's own tests. Dispatch chooses them only when they are forced.
pub static MODELLED: &[Rows] = &[AMX, FP16];

const fn in_software(name: &'static str, spec: KernelSpec) -> KernelSpec {
    KernelSpec { name, needs: IsaSet::EMPTY, proof: Proof::Emulated, ..spec }
}

const AMX: Rows = Rows {
    kernels: &[
        #[cfg(feature = "i8")]
        row!(in_software("modelled_amx_int8_32x32", INT8), built if all(), any_tile::<Software, Model, false>),
        #[cfg(feature = "bf16")]
        row!(in_software("modelled_amx_bf16_32x32", BF16), built if all(), any_tile::<Software, Model, true>),
    ],
    ..Rows::NONE
};

/// All their other instructions are real.
const FP16: Rows = f16_sum_rows! {
    "modelled_avx512fp16_f16" for Avx512, built if all(), boost -8: F16PairRuns in F16x32<SoftwareFma>;
    tiles: 64 x 1, 48 x 6;
};

#[derive(Clone, Copy)]
struct SoftwareFma;

impl HalfFma for SoftwareFma {
    #[inline(never)]
    unsafe fn mul_add(a: __m512i, b: __m512i, sums: __m512i) -> __m512i {
        // SAFETY: a register and its lanes are the same 64 bytes.
        unsafe {
            let [a, b, sums] = transmute::<[__m512i; 3], [[f16; 32]; 3]>([a, b, sums]);
            transmute::<[f16; 32], __m512i>(core::array::from_fn(|lane| f16_mul_add(a[lane], b[lane], sums[lane])))
        }
    }
}
