//! Rows whose code is assembly: one function, or a table with one for each size of a tile. `assembled.h` writes tables.

use crate::generic::{Portable, kernel_spec};
use crate::inventory::{Form, Job, KernelSpec, Layout, Proof};
use crate::isa::IsaSet;

include!(concat!(env!("OUT_DIR"), "/job_offsets.rs"));

/// What holds of all of an instruction set's assembly kernels.
pub(crate) struct Assembly {
    pub needs: IsaSet,
    pub proof: Proof,
    /// Whether those on floats are fused.
    pub fused: bool,
    /// Whether those on `f32` panels apply a bias.
    pub takes_bias: bool,
}

impl Assembly {
    pub const fn spec(&self, name: &'static str, packing: Layout, form: Form, sizes: [usize; 3]) -> KernelSpec {
        let spec = kernel_spec::<Portable>(name, packing, form, sizes, self.fused || !matches!(form, Form::F32));
        KernelSpec { needs: self.needs, proof: self.proof, takes_bias: spec.takes_bias && self.takes_bias, ..spec }
    }
}

/// A row whose code is one function of an assembly file, which takes any job.
macro_rules! assembled_row {
    ($spec:expr, $symbol:literal in $file:literal) => {
        row!($spec, built if assembled = $file, {
            unsafe extern "C" {
                #[link_name = concat!(env!("MILLSTONE_SYMBOL_PREFIX"), $symbol)]
                fn run(job: &$crate::inventory::Job, weights: *const u8, activations: *const u8, sums: *mut u8);
            }
            (|_| run) as $crate::inventory::TileEntry
        })
    };
}

/// The rows of the assembly file `$source`. Each line has a table, `<prefix>_by_<side>`, with a function for each
/// length of that side of a tile. Tiles are features x tokens, the largest last.
macro_rules! assembled_rows {
    (
        $source:literal for $assembly:ident: $format:ident by $form:ident;
        $($prefix:literal on $order:ident in $lanes:literal lanes, by $side:ident: $($features:literal x $tokens:literal),+;)+
    ) => {
        rows_of!($format, {
            use $crate::inventory::*;

            const PARTS: &[&[Kernel]] = &[$({
                #[cfg(assembled = $source)]
                fn entry(tile: Tile) -> Entry<Job> {
                    const LARGEST: Tile = *[$(Tile { features: $features, tokens: $tokens }),+].last().unwrap();
                    unsafe extern "C" {
                        #[link_name = concat!(env!("MILLSTONE_SYMBOL_PREFIX"), $prefix, "_by_", stringify!($side))]
                        safe static TABLE: [Entry<Job>; LARGEST.$side];
                    }
                    TABLE[tile.$side - 1]
                }
                const PACKING: Layout = assembled_rows!($order of $crate::types::Format::$format);
                &[$(row!(
                    $assembly.spec(concat!($prefix, "_", $features, "x", $tokens), PACKING, Form::$form, [$features, $tokens, $lanes]),
                    built if assembled = $source, entry
                )),+]
            }),+];
            const KERNELS: [Kernel; $crate::generic::total_len(PARTS)] = $crate::generic::joined(PARTS);
            Rows { kernels: &KERNELS, ..Rows::NONE }
        })
    };
    (Panels of $format:expr) => {
        Layout::panels($format)
    };
    ($order:ident of $format:expr) => {
        Layout { format: $format, order: Order::$order }
    };
}
