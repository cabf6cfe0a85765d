//! Integer and `bf16` products on AMX, the matrix unit of Sapphire Rapids and its successors.
//!
//! Vector kernels win with few tokens, so these rows rank below them, and the `amx` tier chooses them.

#[cfg(target_arch = "x86_64")]
pub(super) mod kernel;
#[cfg(target_arch = "x86_64")]
pub(super) mod unit;

#[cfg(target_arch = "x86_64")]
use self::{kernel::any_tile, unit::Hardware};
use crate::generic::kernel_spec;
use crate::inventory::{Block, Form, KernelSpec, Layout, Proof, Rows};
use crate::isa::{Arch, Feature};
use crate::types::Format;

// Stable Rust has no target feature for AMX. Assembly needs none, and the rows add it to their needs.
target! {
    Amx for Arch::X86_64, enable "avx512f,avx512bw,avx512dq,avx512vl",
    built if target_arch = "x86_64", proof Proof::Unproven
}

/// Two registers across and two down.
const SIDE: usize = 2 * Block::PANEL;

const fn spec(name: &'static str, feature: Feature, format: Format, form: Form) -> KernelSpec {
    let spec = kernel_spec::<Amx>(name, Layout::panels(format), form, [SIDE, SIDE, Block::PANEL], true);
    KernelSpec { needs: spec.needs.with(feature), boost: -8, ..spec }
}

pub(super) const INT8: KernelSpec = spec("amx_int8_32x32", Feature::AmxInt8, Format::I8, Form::U8Quads);
pub(super) const BF16: KernelSpec = spec("amx_bf16_32x32", Feature::AmxBf16, Format::Bf16, Form::Bf16Pairs);

pub(super) const ROWS: Rows = Rows {
    kernels: &[
        #[cfg(feature = "i8")]
        row!(INT8, built if target_arch = "x86_64", any_tile::<Amx, Hardware, false>),
        #[cfg(feature = "bf16")]
        row!(BF16, built if target_arch = "x86_64", any_tile::<Amx, Hardware, true>),
    ],
    ..Rows::NONE
};
