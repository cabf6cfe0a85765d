//! The macros with which architectures declare their rows.

/// Declares a [`Target`](super::target::Target). One literal gives both the compiler's features and the rows' needs.
macro_rules! target {
    ($name:ident for $arch:expr $(, enable $features:literal)?, built if $built:meta, proof $proof:expr) => {
        struct $name;

        impl $crate::generic::target::Target for $name {
            const NEEDS: $crate::isa::IsaSet = $crate::isa::IsaSet::for_target($arch, concat!($($features)?));
            const PROOF: $crate::inventory::Proof = $proof;

            $(#[cfg_attr($built, target_feature(enable = $features))])?
            unsafe extern "C" fn run<B: $crate::generic::target::Body>(
                job: &B::Job,
                first: *const u8,
                second: *const u8,
                output: *mut u8,
            ) {
                // SAFETY: the caller's promises are the body's needs.
                unsafe { B::run(job, first, second, output) }
            }
        }
    };
}

/// A row whose entry is named only in the builds that have it.
macro_rules! row {
    ($spec:expr, built if $built:meta, $entry:expr) => {{
        let spec = $spec;
        #[cfg($built)]
        // SAFETY: those who call this macro derive the entry and the description from the same arguments.
        let row = unsafe { $crate::inventory::Row::new(spec, Some($entry as _)) };
        #[cfg(not($built))]
        let row = $crate::inventory::Row::declared(spec);
        row
    }};
}

/// All rows of one float type on one target: kernels for each order of weights, with their tiles as features x
/// tokens; the extractors that pack unpacked weights; and the routines of epilogues.
macro_rules! float_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $data:ident in $lanes:literal lanes of $vector:ty,
        fused $fused:literal;
        panels: $($panel_features:literal x $panel_tokens:literal),+;
        columns: $($column_features:literal x $column_tokens:literal),+;
        rows: $($row_features:literal x $row_tokens:literal),+;
    ) => {{
        use $crate::generic::target::Target;
        #[cfg($built)]
        use $crate::generic::{copy, dense, dot, elementwise, target::tiles, vector::Vector};
        use $crate::inventory::*;
        use $crate::{DataType, Format};

        #[cfg($built)]
        const _: () = assert!(<$vector>::LANES == $lanes && <$vector>::FUSED == $fused);
        const PANELS: Layout = Layout::panels(Format::$data);

        const fn kernel(name: &'static str, order: Order, features: usize, tokens: usize) -> KernelSpec {
            let along_depth = matches!(order, Order::Rows);
            KernelSpec {
                name,
                needs: $target::NEEDS,
                proof: $target::PROOF,
                packing: Layout { order, ..PANELS },
                activations: DataType::$data,
                accumulator: DataType::$data,
                tile: Tile { features, tokens },
                lanes: if along_depth { 1 } else { $lanes },
                boost: 0,
                summation: if along_depth { Summation::Interleaved } else { Summation::Chain },
                fused: $fused,
            }
        }

        const fn packer(name: &'static str, order: Order, break_even: usize) -> Extractor {
            let from = Layout { order, ..PANELS };
            let spec = ExtractorSpec { name, needs: $target::NEEDS, proof: $target::PROOF, from, to: PANELS, break_even };
            row!(spec, built if $built, $target::run::<copy::Pack<$vector>>)
        }

        const fn routine(name: &'static str, operation: Operation) -> RoutineSpec {
            RoutineSpec { name, needs: $target::NEEDS, proof: $target::PROOF, operation, data: DataType::$data }
        }

        const KERNELS: &[Kernel] = &[
            $(row!(
                kernel(concat!($prefix, "_", $panel_features, "x", $panel_tokens), PANELS.order, $panel_features, $panel_tokens),
                built if $built, tiles::<$target, dense::Panels<$vector>, { $panel_features / $lanes }, $panel_tokens>
            ),)+
            $(row!(
                kernel(concat!($prefix, "_columns_", $column_features, "x", $column_tokens), Order::Columns, $column_features, $column_tokens),
                built if $built, tiles::<$target, dense::Columns<$vector>, { $column_features / $lanes }, $column_tokens>
            ),)+
            $(row!(
                kernel(concat!($prefix, "_rows_", $row_features, "x", $row_tokens), Order::Rows, $row_features, $row_tokens),
                built if $built, tiles::<$target, dot::Dots<$vector>, $row_features, $row_tokens>
            ),)+
        ];
        const EXTRACTORS: &[Extractor] = &[
            packer(concat!($prefix, "_pack_columns"), Order::Columns, 13),
            packer(concat!($prefix, "_pack_rows"), Order::Rows, 13),
            packer(concat!($prefix, "_pack_scattered"), Order::Scattered, 1),
        ];
        const ROUTINES: &[Routine] = &[
            row!(routine(concat!($prefix, "_copy"), Operation::Copy), built if $built, $target::run::<copy::CopyBlock<$vector>>),
            row!(routine(concat!($prefix, "_add"), Operation::Add), built if $built, $target::run::<elementwise::Map<$vector, elementwise::Add>>),
            row!(routine(concat!($prefix, "_mul"), Operation::Mul), built if $built, $target::run::<elementwise::Map<$vector, elementwise::Mul>>),
            row!(routine(concat!($prefix, "_blend"), Operation::Blend), built if $built, $target::run::<elementwise::Map<$vector, elementwise::Blend>>),
            row!(routine(concat!($prefix, "_clamp"), Operation::Clamp), built if $built, $target::run::<elementwise::Map<$vector, elementwise::Clamp>>),
        ];
        Rows { kernels: KERNELS, extractors: EXTRACTORS, routines: ROUTINES, tiers: &[] }
    }};
}
