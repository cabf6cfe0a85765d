//! The macros with which architectures declare their rows. Those of other operators lie beside their bodies.

#[macro_use]
pub(super) mod assembled;
#[macro_use]
mod narrow;
pub(super) mod spec;

/// Declares a [`Target`](super::target::Target). One literal gives both the compiler's features and the rows' needs.
macro_rules! target {
    ($name:ident for $arch:expr $(, enable $features:literal)?, built if $built:meta, proof $proof:expr) => {
        pub(crate) struct $name;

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

/// A counted loop, written out so that its index is a constant whatever the compiler thinks of the body's size.
/// It stays a loop for emulated vectors and words, and in unoptimised builds, where the
/// copies would take minutes to compile.
macro_rules! unrolled {
    (for $words:ty, $index:ident in 0..$count:expr, of at most [$($value:literal)*] => $body:block) => {
        if const { <$words>::EMULATED || cfg!(unoptimized) } {
            for $index in 0..<$words>::count($count) $body
        } else {
            $({
                let $index: usize = $value;
                if $index < $count $body
            })*
        }
    };
}

/// A row whose entry is named only in the builds that have it. The library's unit tests run no row, and leaving the code
/// out saves compiling it twice.
macro_rules! row {
    ($spec:expr, built if $built:meta, $entry:expr) => {{
        let spec = $spec;
        #[cfg($built)]
        // SAFETY: those who call this macro derive the entry and the description from the same arguments.
        let row = unsafe { $crate::inventory::Row::new(spec, if cfg!(test) { None } else { Some($entry as _) }) };
        #[cfg(not($built))]
        let row = $crate::inventory::Row::declared(spec);
        row
    }};
}

/// Rows that are declared only with a cargo feature.
macro_rules! rows_with {
    ($feature:literal, $rows:expr) => {{
        #[cfg(feature = $feature)]
        let rows = $rows;
        #[cfg(not(feature = $feature))]
        let rows = $crate::inventory::Rows::NONE;
        rows
    }};
}

/// The rows of a format, which are declared only with the cargo feature of its name.
macro_rules! rows_of {
    (F32, $rows:expr) => {
        $rows
    };
    (F64, $rows:expr) => {
        rows_with!("f64", $rows)
    };
    (F16, $rows:expr) => {
        rows_with!("f16", $rows)
    };
    (Bf16, $rows:expr) => {
        rows_with!("bf16", $rows)
    };
    (I8, $rows:expr) => {
        rows_with!("i8", $rows)
    };
}

/// The row of a routine, whose body takes a job of the named type.
macro_rules! routine {
    ($name:expr, for $target:ident, built if $built:meta: $operation:ident of $data:ident, $job:ident => $body:ty) => {
        row!(
            $crate::generic::routine_spec::<$target>($name, $crate::inventory::Operation::$operation, $crate::types::DataType::$data),
            built if $built,
            $crate::inventory::RoutineEntry($crate::inventory::Code::$job(<$target as $crate::generic::target::Target>::run::<$body>))
        )
    };
}

/// The kernels of one float type on packed panels. Tiles are features x tokens.
macro_rules! panel_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $data:ident in $lanes:literal lanes of $vector:ty,
        fused $fused:literal;
        tiles: $($features:literal x $tokens:literal),+;
    ) => { rows_of!($data, {
        #[cfg($built)]
        use $crate::generic::{dense, target::tiles, vector::Vector};
        use $crate::inventory::*;

        #[cfg($built)]
        const _: () = assert!(<$vector>::LANES == $lanes && <$vector>::FUSED == $fused);
        const KERNELS: &[Kernel] = &[$(row!(
            $crate::generic::kernel_spec::<$target>(
                concat!($prefix, "_", $features, "x", $tokens), Layout::panels($crate::types::Format::$data), Form::$data, [$features, $tokens, $lanes], $fused,
            ),
            built if $built, tiles::<$target, dense::Panels<$vector>, { $features / $lanes }, $tokens>
        )),+];
        Rows { kernels: KERNELS, ..Rows::NONE }
    })};
}

/// What one float type needs beside its kernels on panels: kernels for each order of unpacked weights, the extractors
/// that pack those, and the routines of epilogues.
macro_rules! view_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $data:ident in $lanes:literal lanes of $vector:ty,
        fused $fused:literal;
        columns: $($column_features:literal x $column_tokens:literal),+;
        rows: $($row_features:literal x $row_tokens:literal),+;
    ) => { rows_of!($data, {
        #[cfg($built)]
        use $crate::generic::{copy, dense, dot, routines::elementwise, target::{Target, tiles}, vector::Vector};
        use $crate::inventory::*;
        use $crate::types::Format;

        #[cfg($built)]
        const _: () = assert!(<$vector>::LANES == $lanes && <$vector>::FUSED == $fused);
        const PANELS: Layout = Layout::panels(Format::$data);
        /// The tokens from which packing columns, and rows, beats reading them in place. Wide vectors do that well.
        const BREAK_EVENS: [usize; 2] = match $lanes * $crate::types::DataType::$data.size() {
            64.. => [128, 64],
            32.. => [128, 20],
            _ => [13, 13],
        };

        const fn kernel(name: &'static str, order: Order, features: usize, tokens: usize) -> KernelSpec {
            let lanes = if matches!(order, Order::Rows) { 1 } else { $lanes };
            $crate::generic::kernel_spec::<$target>(name, Layout { order, ..PANELS }, Form::$data, [features, tokens, lanes], $fused)
        }

        const fn packer(name: &'static str, order: Order, break_even: usize) -> Extractor {
            let spec = $crate::generic::extractor_spec::<$target>(name, Layout { order, ..PANELS }, PANELS, break_even);
            row!(spec, built if $built, $target::run::<copy::Pack<$target, $vector>>)
        }

        const KERNELS: &[Kernel] = &[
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
            packer(concat!($prefix, "_pack_columns"), Order::Columns, BREAK_EVENS[0]),
            packer(concat!($prefix, "_pack_rows"), Order::Rows, BREAK_EVENS[1]),
            packer(concat!($prefix, "_pack_scattered"), Order::Scattered, 1),
        ];
        const ROUTINES: &[Routine] = &[
            routine!(concat!($prefix, "_copy"), for $target, built if $built: Copy of $data, Pass => copy::CopyBlock<$vector>),
            routine!(concat!($prefix, "_add"), for $target, built if $built: Add of $data, Pass => elementwise::Map<$vector, elementwise::Add>),
            routine!(concat!($prefix, "_mul"), for $target, built if $built: Mul of $data, Pass => elementwise::Map<$vector, elementwise::Mul>),
            routine!(concat!($prefix, "_blend"), for $target, built if $built: Blend of $data, Pass => elementwise::Map<$vector, elementwise::Blend>),
            routine!(concat!($prefix, "_clamp"), for $target, built if $built: Clamp of $data, Pass => elementwise::Map<$vector, elementwise::Clamp>),
        ];
        Rows { kernels: KERNELS, extractors: EXTRACTORS, routines: ROUTINES, tiers: &[] }
    })};
}

/// All rows of one float type on one target: `panel_rows!` and `view_rows!`.
macro_rules! float_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $data:ident in $lanes:literal lanes of $vector:ty,
        fused $fused:literal;
        panels: $($features:literal x $tokens:literal),+;
        $($views:tt)*
    ) => {{
        use $crate::inventory::{Kernel, Rows};

        const ON_PANELS: Rows = panel_rows! {
            $prefix for $target, built if $built: $data in $lanes lanes of $vector, fused $fused;
            tiles: $($features x $tokens),+;
        };
        const ON_VIEWS: Rows = view_rows! {
            $prefix for $target, built if $built: $data in $lanes lanes of $vector, fused $fused;
            $($views)*
        };
        const PARTS: &[&[Kernel]] = &[ON_PANELS.kernels, ON_VIEWS.kernels];
        const KERNELS: [Kernel; $crate::generic::total_len(PARTS)] = $crate::generic::joined(PARTS);
        Rows { kernels: &KERNELS, ..ON_VIEWS }
    }};
}
