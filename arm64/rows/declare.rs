//! The macros of rows that multiply signed bytes.

/// Kernels of fast precision on packed blocks, with no byte panels beside them. Tiles are features x tokens.
macro_rules! packed_rows {
    (
        tuned: $($tuned:ident $tuned_name:literal)*;
        other: $($other:ident $other_name:literal)*;
        $prefix:literal for $target:ident: $gemv:literal x 1, $features:literal x $tokens:literal;
    ) => {{
        use $crate::types::Format;
        use $crate::inventory::*;

        macro_rules! kernel {
            ($format:ident $name:literal, $wide:literal x $tall:literal) => {
                block_kernel!(
                    concat!($prefix, "_", $name), $target, target_arch = "aarch64", Layout::panels(Format::$format), Format::$format.groups().unwrap(), true,
                    Fast<super::words::I32x4<true>, $crate::generic::blocks::Packed<{ Format::$format as usize }>>, 4, $wide x $tall
                )
            };
        }

        const KERNELS: &[Kernel] = &[
            $(#[cfg(feature = $tuned_name)] kernel!($tuned $tuned_name, $features x $tokens),)*
            $(#[cfg(feature = $tuned_name)] kernel!($tuned $tuned_name, $gemv x 1),)*
            $(#[cfg(feature = $other_name)] kernel!($other $other_name, $gemv x 1),)*
        ];
        Rows { kernels: KERNELS, ..Rows::NONE }
    }};
}

/// Kernels of fast precision on signed panels, and the extractors that write those. The first break-even is for formats
/// with a few-token kernel, and the second for those with only a GEMV.
macro_rules! signed_rows {
    (
        tuned: $($tuned:ident $tuned_name:literal)*;
        other: $($other:ident $other_name:literal)*;
        $prefix:literal for $target:ident, boost $boost:literal: by $multiply:ident in runs of $run:literal;
        extracted from $tuned_break_even:literal or $other_break_even:literal tokens;
    ) => {{
        #[cfg(target_arch = "aarch64")]
        use $crate::generic::{blocks::{Packed, Signed, Unpack, first_alike_signed}, target::Target};
        use $crate::types::Format;
        use $crate::generic::{extractor_spec, kernel_spec};
        use $crate::inventory::*;

        const fn panels(format: Format) -> Layout {
            Layout { format, order: Order::SignedPanels($run) }
        }
        // Only formats with sub-scales have the registers for eight tokens.
        const fn spec([short, tall]: [&'static str; 2], format: Format) -> KernelSpec {
            let (name, tokens) = if format.encoding().unwrap().is_two_level() { (tall, 8) } else { (short, 4) };
            KernelSpec { boost: $boost, ..kernel_spec::<$target>(name, panels(format), format.groups().unwrap(), [16, tokens, 16], true) }
        }
        macro_rules! kernel {
            ($format:ident $name:literal) => {
                row!(
                    spec([concat!($prefix, "_", $name, "_signed_16x4"), concat!($prefix, "_", $name, "_signed_16x8")], Format::$format),
                    built if target_arch = "aarch64",
                    super::signed::tiles::<$target, super::signed::$multiply, Signed<{ first_alike_signed(Format::$format) }>>
                )
            };
        }
        macro_rules! extractor {
            ($format:ident $name:literal, $break_even:literal) => {
                row!(
                    extractor_spec::<$target>(concat!($prefix, "_", $name, "_to_signed"), Layout::panels(Format::$format), panels(Format::$format), $break_even),
                    built if target_arch = "aarch64",
                    $target::run::<Unpack<super::words::I32x4<true>, Packed<{ Format::$format as usize }>, 4, $run>>
                )
            };
        }

        const KERNELS: &[Kernel] = &[
            $(#[cfg(feature = $tuned_name)] kernel!($tuned $tuned_name),)*
            $(#[cfg(feature = $other_name)] kernel!($other $other_name),)*
        ];
        const EXTRACTORS: &[Extractor] = &[
            $(#[cfg(feature = $tuned_name)] extractor!($tuned $tuned_name, $tuned_break_even),)*
            $(#[cfg(feature = $other_name)] extractor!($other $other_name, $other_break_even),)*
        ];
        Rows { kernels: KERNELS, extractors: EXTRACTORS, ..Rows::NONE }
    }};
}
