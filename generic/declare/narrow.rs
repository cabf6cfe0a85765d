//! The macros with which architectures declare the rows of narrow formats.

/// Calls a macro with the block formats: those that get few-token kernels of their own, and the rest.
///
/// A target that is to spend less code on some names the `common` formats, the `uncommon` ones and those with `grids` apart.
macro_rules! with_block_formats {
    (@lists $($arguments:tt)*) => {
        with_block_formats! {
            [Q4_0 "q4_0" Q8_0 "q8_0" Q4_K "q4_k" Q6_K "q6_k" NBits4 "nbits4" NBits4Z "nbits4z"]
            [Q5_0 "q5_0" Q5_K "q5_k" NBits8 "nbits8"]
            [
                I8 "i8" Q4_1 "q4_1" Q5_1 "q5_1" Q2_K "q2_k" Q3_K "q3_k" Iq4Nl "iq4_nl" Iq4Xs "iq4_xs" Mxfp4 "mxfp4"
                Tq1_0 "tq1_0" Tq2_0 "tq2_0" NBits2Z "nbits2z" NBits8Z "nbits8z" NBits2B16 "nbits2b16"
                NBits4B16 "nbits4b16" NBits8B16 "nbits8b16" Nvfp4 "nvfp4" Q1_0 "q1_0" Q2_0 "q2_0"
            ]
            [Iq1S "iq1_s" Iq1M "iq1_m" Iq2Xxs "iq2_xxs" Iq2Xs "iq2_xs" Iq2S "iq2_s" Iq3Xxs "iq3_xxs" Iq3S "iq3_s"]
            $($arguments)*
        }
    };
    ([$($common:tt)*] [$($tuned:tt)*] [$($other:tt)*] [$($grids:tt)*] $macro:ident! { $($arguments:tt)* }) => {
        $macro! { tuned: $($common)* $($tuned)*; other: $($other)* $($grids)*; $($arguments)* }
    };
    ([$($common:tt)*] $_tuned:tt $_other:tt $_grids:tt common: $macro:ident! { $($arguments:tt)* }) => {
        $macro! { tuned: $($common)*; other: ; $($arguments)* }
    };
    ($_common:tt [$($tuned:tt)*] [$($other:tt)*] $_grids:tt uncommon: $macro:ident! { $($arguments:tt)* }) => {
        $macro! { tuned: $($tuned)*; other: $($other)*; $($arguments)* }
    };
    ($_common:tt $_tuned:tt $_other:tt [$($grids:tt)*] grids: $macro:ident! { $($arguments:tt)* }) => {
        $macro! { tuned: ; other: $($grids)*; $($arguments)* }
    };
    ($($arguments:tt)*) => { with_block_formats!(@lists $($arguments)*) };
}

/// A kernel of a block format. Its family has one width, and serves narrower edges with it.
macro_rules! block_kernel {
    (
        $name:expr, $target:ident, $built:meta, $layout:expr, $form:expr, $fused:literal,
        $family:ident<$words:ty, $encoded:ty>, $lanes:literal, $features:literal x $tokens:literal
    ) => {
        row!(
            $crate::generic::kernel_spec::<$target>(concat!($name, "_", $features, "x", $tokens), $layout, $form, [$features, $tokens, $features], $fused),
            built if $built,
            $crate::generic::target::tiles::<$target, $crate::generic::blocks::$family<$words, $encoded, { $features / $lanes }>, 1, $tokens>
        )
    };
}

/// The rows that take narrow weights to `f32` on one target: kernels of exact precision, all extractors, and the
/// routines that convert types. Tiles are features x tokens; without any, the extractors serve every n.
macro_rules! exact_rows {
    (
        tuned: $($tuned:ident $tuned_name:literal)*;
        other: $($other:ident $other_name:literal)*;
        $prefix:literal for $target:ident, built if $built:meta: $lanes:literal lanes of $words:ty, fused $fused:literal;
        halves: $($($half_features:literal x $half_tokens:literal),+;)? extracted from $half_break_even:literal tokens;
        blocks: $($gemv:literal x 1, $($features:literal x $tokens:literal),+;)? extracted from $break_even:literal tokens;
        bytes: extracted from $byte_break_even:literal tokens;
    ) => { rows_with!("conversions", {
        #[cfg($built)]
        use $crate::generic::{blocks::{self, Packed}, convert::{self, Convert}, forms::{self, Stage}, groups, halves::Halves, target::Target};
        use $crate::generic::extractor_spec;
        use $crate::inventory::*;
        use $crate::types::Format;

        const F32: Layout = Layout::panels(Format::F32);
        /// With fewer tokens than this, a GEMV for each beats an extractor.
        const GEMV_BREAK_EVEN: usize = 3;

        #[allow(unused_macros, reason = "a target may have no tiles")]
        macro_rules! half_kernel {
            ($format:ident $name:literal, $brain:literal, $wide:literal x $tall:literal) => {
                row!(
                    $crate::generic::kernel_spec::<$target>(concat!($prefix, "_", $name, "_", $wide, "x", $tall), Layout::panels(Format::$format), Form::F32, [$wide, $tall, $lanes], $fused),
                    built if $built, $crate::generic::target::tiles::<$target, Halves<$words, $brain>, { $wide / $lanes }, $tall>
                )
            };
        }
        #[allow(unused_macros, reason = "as above")]
        macro_rules! exact_kernel {
            ($format:ident $name:literal, $wide:literal x $tall:literal) => {
                block_kernel!(
                    concat!($prefix, "_", $name, "_exact"), $target, $built, Layout::panels(Format::$format), Form::F32, $fused,
                    Exact<$words, Packed<{ Format::$format as usize }>>, $lanes, $wide x $tall
                )
            };
        }
        macro_rules! extractor {
            ($format:ident, $name:expr, $to:expr, $from_tokens:expr, $body:ty) => {
                row!(
                    extractor_spec::<$target>(concat!($prefix, "_", $name), Layout::panels(Format::$format), $to, $from_tokens),
                    built if $built, $target::run::<$body>
                )
            };
        }
        macro_rules! decoder {
            ($format:ident $name:literal, $from_tokens:expr) => {
                extractor!($format, concat!($name, "_to_f32"), F32, $from_tokens, blocks::Decode<$words, Packed<{ Format::$format as usize }>, { 16 / $lanes }>)
            };
        }
        macro_rules! unpacker {
            ($format:ident $name:literal, $from_tokens:expr) => {
                extractor!(
                    $format, concat!($name, "_to_bytes"), Layout { format: Format::$format, order: Order::BytePanels }, $from_tokens,
                    blocks::Unpack<$words, Packed<{ Format::$format as usize }>, { 16 / $lanes }>
                )
            };
        }
        macro_rules! pass {
            ($name:literal, $operation:ident, $data:ident, $body:ty) => {
                routine!(concat!($prefix, "_", $name), for $target, built if $built: $operation of $data, Pass => $body)
            };
        }

        macro_rules! kernels {
            (half $format:ident $name:literal, $brain:literal) => {
                &[$($(half_kernel!($format $name, $brain, $half_features x $half_tokens)),+)?]
            };
            (tuned $format:ident $name:literal) => {
                &[$(exact_kernel!($format $name, $gemv x 1), $(exact_kernel!($format $name, $features x $tokens)),+)?]
            };
            (other $format:ident $name:literal) => { &[$(exact_kernel!($format $name, $gemv x 1))?] };
        }

        const PARTS: &[&[Kernel]] = &[
            #[cfg(feature = "f16")] kernels!(half F16 "f16", false),
            #[cfg(feature = "bf16")] kernels!(half Bf16 "bf16", true),
            $(#[cfg(feature = $tuned_name)] kernels!(tuned $tuned $tuned_name),)*
            $(#[cfg(feature = $other_name)] kernels!(other $other $other_name),)*
            #[cfg(feature = "fp8")] kernels!(tuned Fp8 "fp8"),
        ];
        const KERNELS: [Kernel; $crate::generic::total_len(PARTS)] = $crate::generic::joined(PARTS);
        const EXTRACTORS: &[Extractor] = &[
            #[cfg(feature = "f16")] extractor!(F16, "f16_to_f32", F32, $half_break_even, Halves<$words, false>),
            #[cfg(feature = "bf16")] extractor!(Bf16, "bf16_to_f32", F32, $half_break_even, Halves<$words, true>),
            $(#[cfg(feature = $tuned_name)] decoder!($tuned $tuned_name, $break_even),)*
            $(#[cfg(feature = $other_name)] decoder!($other $other_name, GEMV_BREAK_EVEN),)*
            $(#[cfg(feature = $tuned_name)] unpacker!($tuned $tuned_name, $byte_break_even),)*
            $(#[cfg(feature = $other_name)] unpacker!($other $other_name, GEMV_BREAK_EVEN),)*
            #[cfg(feature = "fp8")] decoder!(Fp8 "fp8", $break_even),
        ];
        const ROUTINES: &[Routine] = &[
            pass!("f16_widen", Widen, F16, Convert<convert::WidenF16<$words>>),
            pass!("bf16_widen", Widen, Bf16, Convert<convert::WidenBf16<$words>>),
            pass!("f16_narrow", Narrow, F16, Convert<convert::NarrowF16<$words>>),
            pass!("bf16_narrow", Narrow, Bf16, Convert<convert::NarrowBf16<$words>>),
            pass!("i8_narrow", Narrow, I8, Convert<convert::NarrowI8<$words>>),
            pass!("u8_narrow", Narrow, U8, Convert<convert::NarrowU8<$words>>),
            routine!(
                concat!($prefix, "_i32_rescale"), for $target, built if $built:
                Rescale of I32, Rescale => $crate::generic::rescale::Rescaling<$words>
            ),
            pass!("f32_to_bf16_pairs", ToBf16Pairs, F32, Stage<forms::Bf16Pairs>),
            pass!("f32_to_groups32", ToGroups32, F32, groups::Round<$words, true>),
            pass!("f32_to_groups256", ToGroups256, F32, groups::Round<$words, false>),
            pass!("u8_to_u8_quads", ToU8Quads, U8, Stage<forms::ByteQuads<0, 4>>),
            pass!("i8_to_u8_quads", ToU8Quads, I8, Stage<forms::ByteQuads<128, 4>>),
            pass!("u8_to_i8_quads", ToI8Quads, U8, Stage<forms::ByteQuads<128, 32>>),
            pass!("i8_to_i8_quads", ToI8Quads, I8, Stage<forms::ByteQuads<0, 32>>),
            pass!("u8_to_u16_quads", ToU16Quads, U8, Stage<forms::WideQuads<0>>),
            pass!("i8_to_u16_quads", ToU16Quads, I8, Stage<forms::WideQuads<128>>),
        ];
        Rows { kernels: &KERNELS, extractors: EXTRACTORS, routines: ROUTINES, tiers: &[] }
    })};
}

/// The kernels of fast precision on one target: on packed blocks, and on byte panels. Tiles are features x tokens.
macro_rules! fast_rows {
    (
        tuned: $($tuned:ident $tuned_name:literal)*;
        other: $($other:ident $other_name:literal)*;
        $prefix:literal for $target:ident, built if $built:meta: $lanes:literal lanes of $words:ty, fused $fused:literal;
        $(blocks: $gemv:literal x 1 $(, $features:literal x $tokens:literal)*;)?
        $(blocks of other formats: $few_features:literal x $few_tokens:literal;)?
        $(bytes: $byte_features:literal x $byte_tokens:literal, other formats $other_features:literal x $other_tokens:literal;)?
    ) => {{
        use $crate::types::Format;
        use $crate::inventory::*;

        #[allow(unused_macros, reason = "a target may have only one of the two kinds")]
        macro_rules! packed {
            ($format:ident $name:literal, $wide:literal x $tall:literal) => {
                block_kernel!(
                    concat!($prefix, "_", $name), $target, $built, Layout::panels(Format::$format), Format::$format.groups().unwrap(), $fused,
                    Fast<$words, $crate::generic::blocks::Packed<{ Format::$format as usize }>>, $lanes, $wide x $tall
                )
            };
        }
        #[allow(unused_macros, reason = "as above")]
        macro_rules! unpacked {
            ($format:ident $name:literal, $wide:literal x $tall:literal) => {
                block_kernel!(
                    concat!($prefix, "_", $name, "_bytes"), $target, $built, Layout { format: Format::$format, order: Order::BytePanels },
                    Format::$format.groups().unwrap(), $fused, Fast<$words, $crate::generic::blocks::Unpacked<{ $crate::generic::blocks::first_alike(Format::$format) }>>, $lanes, $wide x $tall
                )
            };
        }
        macro_rules! kernels {
            (tuned $format:ident $name:literal) => {&[
                $(packed!($format $name, $gemv x 1), $(packed!($format $name, $features x $tokens),)*)?
                $(unpacked!($format $name, $byte_features x $byte_tokens))?
            ]};
            (other $format:ident $name:literal) => {
                &[
                    $(packed!($format $name, $gemv x 1),)?
                    $(packed!($format $name, $few_features x $few_tokens),)?
                    $(unpacked!($format $name, $other_features x $other_tokens))?
                ]
            };
        }

        const PARTS: &[&[Kernel]] = &[
            $(#[cfg(feature = $tuned_name)] kernels!(tuned $tuned $tuned_name),)*
            $(#[cfg(feature = $other_name)] kernels!(other $other $other_name),)*
        ];
        const KERNELS: [Kernel; $crate::generic::total_len(PARTS)] = $crate::generic::joined(PARTS);
        Rows { kernels: &KERNELS, ..Rows::NONE }
    }};
}

/// The [prefill kernels](crate::generic::blocks::spans) of fast precision on one target, whose vectors hold a panel.
/// Those with Winograd's inner product suit only some cores, so a tier must choose them.
macro_rules! span_rows {
    (
        tuned: $($tuned:ident $tuned_name:literal)*;
        other: $($other:ident $other_name:literal)*;
        $prefix:literal for $target:ident, built if $built:meta: $words:ty;
        winograd: $($small:ident $small_name:literal)*;
    ) => {{
        #[cfg($built)]
        use $crate::generic::blocks;
        use $crate::generic::blocks::spans;
        use $crate::inventory::*;
        use $crate::types::Format;

        #[allow(unused_macros, reason = "a build may have no such format")]
        macro_rules! kernel {
            ($format:ident $name:expr, $boost:literal, $unpacked:ty) => {
                &[row!(
                    KernelSpec {
                        boost: $boost,
                        ..$crate::generic::kernel_spec::<$target>(
                            concat!($prefix, "_", $name, "_32x128"), Layout::panels(Format::$format), Format::$format.groups().unwrap(),
                            [spans::TILE.features, spans::TILE.tokens, spans::TILE.features], true,
                        )
                    },
                    built if $built, spans::tiles::<$target, $words, blocks::Packed<{ Format::$format as usize }>, $unpacked>
                )]
            };
        }
        #[allow(unused_macros, reason = "as above")]
        macro_rules! bytes {
            ($format:ident) => { blocks::Unpacked<{ blocks::first_alike(Format::$format) }> };
        }

        const PARTS: &[&[Kernel]] = &[
            $(#[cfg(feature = $tuned_name)] kernel!($tuned $tuned_name, 0, bytes!($tuned)),)*
            $(#[cfg(feature = $other_name)] kernel!($other $other_name, 0, bytes!($other)),)*
            $(#[cfg(feature = $small_name)] kernel!($small concat!($small_name, "_winograd"), -1, blocks::Winograd<bytes!($small)>),)*
        ];
        const KERNELS: [Kernel; $crate::generic::total_len(PARTS)] = $crate::generic::joined(PARTS);
        Rows { kernels: &KERNELS, ..Rows::NONE }
    }};
}

/// The kernels of one [`LaneDot`](crate::generic::lanewise::LaneDot) on one target. Tiles are features x tokens.
macro_rules! lanewise_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $format:ident by $form:ident in $lanes:literal lanes of $dot:ty;
        tiles: $($features:literal x $tokens:literal),+;
    ) => { rows_of!($format, {
        use $crate::inventory::*;

        const KERNELS: &[Kernel] = &[$(row!(
            $crate::generic::kernel_spec::<$target>(
                concat!($prefix, "_", $features, "x", $tokens), Layout::panels($crate::types::Format::$format), Form::$form, [$features, $tokens, $lanes], true,
            ),
            built if $built,
            $crate::generic::target::tiles::<$target, $crate::generic::lanewise::Lanewise<$dot>, { $features / $lanes }, $tokens>
        )),+];
        Rows { kernels: KERNELS, ..Rows::NONE }
    })};
}
