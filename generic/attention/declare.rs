//! The macro with which architectures declare the rows of attention.

/// The routines of attention on one target. A prefill tile is vectors of queries by keys, and a decoding tile has up to
/// that many queries.
macro_rules! attention_rows {
    (
        $prefix:literal for $target:ident, built if $built:meta;
        prefill: $vectors:literal x $rows:literal of $vector:ty;
        decode: $queries:literal of $words:ty;
    ) => { rows_with!("attention", {
        #[cfg($built)]
        use $crate::generic::attention::{decode::Decode, prefill::Prefill};
        use $crate::inventory::{Routine, Rows};

        macro_rules! attention {
            ($name:literal, $operation:ident, $data:ident, $body:ty) => {
                routine!(concat!($prefix, "_", $name), for $target, built if $built: $operation of $data, Attend => $body)
            };
        }

        const ROUTINES: &[Routine] = &[
            attention!("f32_attention_prefill", Prefill, F32, Prefill<$vector, $vectors, $rows>),
            attention!("f32_attention_decode", Decode, F32, Decode<$words, f32, $queries>),
            attention!("f16_attention_decode", Decode, F16, Decode<$words, half::f16, $queries>),
            attention!("bf16_attention_decode", Decode, Bf16, Decode<$words, half::bf16, $queries>),
        ];
        Rows { routines: ROUTINES, ..Rows::NONE }
    })};
}
