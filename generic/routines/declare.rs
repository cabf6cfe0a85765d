//! The macros with which architectures declare their elementwise and row routines, and their recurrences.

/// The routines of one target that go beyond a product's needs, on a vector of `f32` and on words.
macro_rules! routine_rows {
    ($prefix:literal for $target:ident, built if $built:meta: $vector:ty, $words:ty) => { rows_with!("routines", {
        #[cfg($built)]
        use $crate::generic::{
            convert::{self, Convert},
            routines::{byte_add::ByteAdd, byte_copy::ByteCopy, elementwise, lookup::Lookup, norm::Norm, reductions::*, rotary::Rotation, softmax::Softmax},
        };
        use $crate::inventory::{Routine, Rows};

        macro_rules! named {
            ($name:literal, $operation:ident, $data:ident, $job:ident, $body:ty) => {
                routine!(concat!($prefix, "_", $name), for $target, built if $built: $operation of $data, $job => $body)
            };
        }
        macro_rules! map {
            ($name:literal, $operation:ident) => {
                named!($name, $operation, F32, Pass, elementwise::Map<$vector, elementwise::$operation>)
            };
        }

        const ROUTINES: &[Routine] = &[
            map!("f32_sub", Sub),
            map!("f32_div", Div),
            map!("f32_min", Min),
            map!("f32_max", Max),
            map!("f32_exp", Exp),
            map!("f32_tanh", Tanh),
            map!("f32_sigmoid", Sigmoid),
            map!("f32_erf", Erf),
            map!("f32_gelu", Gelu),
            map!("f32_gelu_tanh", GeluTanh),
            map!("f32_silu", Silu),
            map!("f32_leaky_relu", LeakyRelu),
            map!("f32_hard_sigmoid", HardSigmoid),
            map!("f32_hard_swish", HardSwish),
            map!("f32_softplus", Softplus),
            map!("f32_log", Log),
            map!("f32_sqrt", Sqrt),
            named!("f32_sin", Sin, F32, Pass, elementwise::Periodic<$vector, elementwise::Sin>),
            named!("f32_cos", Cos, F32, Pass, elementwise::Periodic<$vector, elementwise::Cos>),
            map!("f32_clamped_swiglu", ClampedSwiglu),
            named!("f32_row_sum", RowSum, F32, Pass, Summaries<$vector, RowSum>),
            named!("f32_row_min", RowMin, F32, Pass, Summaries<$vector, RowExtreme<false>>),
            named!("f32_row_max", RowMax, F32, Pass, Summaries<$vector, RowExtreme<true>>),
            named!("f32_row_range", RowRange, F32, Pass, Summaries<$vector, RowRange>),
            named!("f32_argmax", ArgMax, F32, Pass, Summaries<$vector, ArgMax>),
            named!("f32_softmax", Softmax, F32, Pass, Softmax<$vector, false>),
            named!("f32_log_softmax", LogSoftmax, F32, Pass, Softmax<$vector, true>),
            named!("f32_layer_norm", LayerNorm, F32, Normalize, Norm<$vector, true>),
            named!("f32_rms_norm", RmsNorm, F32, Normalize, Norm<$vector, false>),
            named!("f32_rotary_halves", RotaryHalves, F32, Rotate, Rotation<$vector, false>),
            named!("f32_rotary_adjacent", RotaryAdjacent, F32, Rotate, Rotation<$vector, true>),
            named!("i8_quantize", Quantize, I8, Pass, Convert<convert::QuantizeI8<$words>>),
            named!("u8_quantize", Quantize, U8, Pass, Convert<convert::QuantizeU8<$words>>),
            named!("i8_dequantize", Dequantize, I8, Pass, Convert<convert::DequantizeI8<$words>>),
            named!("u8_dequantize", Dequantize, U8, Pass, Convert<convert::DequantizeU8<$words>>),
            named!("u8_add_quantized", AddQuantized, U8, AddBytes, ByteAdd<$words>),
            named!("u8_lookup", Lookup, U8, Pass, Lookup<$words>),
            named!("u8_copy", Copy, U8, Pass, ByteCopy<$words>),
            named!("f16_copy", Copy, F16, Pass, convert::CopyRows<convert::CopyHalves>),
        ];
        Rows { routines: ROUTINES, ..Rows::NONE }
    })};
}

/// The recurrent layers of one target, with the vectors in a tile of each recurrence.
macro_rules! recurrence_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta: $vector:ty;
        delta rule: $delta_rule:literal, scan: $scan:literal;
    ) => {
        rows_with!("recurrence", {
            #[cfg($built)]
            use $crate::generic::routines::{recurrence::Recurrence, short_convolution::ShortConvolution};
            use $crate::inventory::{Routine, Rows};

            const ROUTINES: &[Routine] = &[
                routine!(
                    concat!($prefix, "_f32_delta_rule"), for $target, built if $built:
                    DeltaRule of F32, Recur => Recurrence<$vector, $delta_rule, true>
                ),
                routine!(
                    concat!($prefix, "_f32_selective_scan"), for $target, built if $built:
                    SelectiveScan of F32, Recur => Recurrence<$vector, $scan, false>
                ),
                routine!(
                    concat!($prefix, "_f32_short_convolution"), for $target, built if $built:
                    ShortConvolution of F32, Taps => ShortConvolution<$vector>
                ),
            ];
            Rows { routines: ROUTINES, ..Rows::NONE }
        })
    };
}
