//! The macro with which architectures declare the rows of attention.

/// The routines of attention on one target. A prefill tile is vectors of queries by keys, and a decoding tile has up to
/// that many queries: on `f16`, which is the usual cache, and on the rest.
macro_rules! attention_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta;
        prefill: $vectors:literal x $rows:literal of $vector:ty;
        decode: $queries:literal and $other_queries:literal of $words:ty;
    ) => {
        attention_rows! {
            $prefix for $target, built if $built;
            prefill: $vectors x $rows of $vector;
            decode: $queries of kv_cache::Halves<$words, false>;
            others: $other_queries of kv_cache::Halves<$words, true>, kv_cache::Blocks<$words, 8>, kv_cache::Blocks<$words, 4>;
        }
    };
    (
        $prefix:literal for $target:ident, built if $built:meta;
        prefill: $vectors:literal x $rows:literal of $vector:ty;
        decode: $queries:literal of $f16:ty;
        others: $other_queries:literal of $bf16:ty, $q8_0:ty, $q4_0:ty;
    ) => { rows_with!("attention", {
        #[cfg($built)]
        use $crate::generic::attention::{decode::Decode, kv_cache, prefill::Prefill};
        use $crate::inventory::{Routine, Rows};

        macro_rules! attention {
            ($name:literal, $operation:ident, $data:ident, $body:ty) => {
                routine!(concat!($prefix, "_", $name), for $target, built if $built: $operation of $data, Attend => $body)
            };
        }

        const ROUTINES: &[Routine] = &[
            attention!("f32_attention_prefill", Prefill, F32, Prefill<$target, $vector, $vectors, $rows>),
            attention!("f32_attention_decode", Decode, F32, Decode<$target, kv_cache::F32<$vector>, $other_queries>),
            attention!("f16_attention_decode", Decode, F16, Decode<$target, $f16, $queries>),
            attention!("bf16_attention_decode", Decode, Bf16, Decode<$target, $bf16, $other_queries>),
            attention!("q8_0_attention_decode", DecodeQ8_0, U8, Decode<$target, $q8_0, $other_queries>),
            attention!("q4_0_attention_decode", DecodeQ4_0, U8, Decode<$target, $q4_0, $other_queries>),
        ];
        Rows { routines: ROUTINES, ..Rows::NONE }
    })};
}
