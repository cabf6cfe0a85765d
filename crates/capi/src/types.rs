//! Type tags, and the way from a tag to generic code.

use millstone::{DataType, Precision, bf16, f16};

use crate::status::{Result, unknown};

/// The type of a tensor's elements, from `MILLSTONE_F32` to `MILLSTONE_SIZE`. 0 marks a tensor that is absent.
pub type millstone_type = u32;
/// `float`.
pub const MILLSTONE_F32: millstone_type = 1;
/// `double`.
pub const MILLSTONE_F64: millstone_type = 2;
/// IEEE binary16.
pub const MILLSTONE_F16: millstone_type = 3;
/// bfloat16.
pub const MILLSTONE_BF16: millstone_type = 4;
/// `int8_t`.
pub const MILLSTONE_I8: millstone_type = 5;
/// `uint8_t`; also `bool`, and FP8 codes.
pub const MILLSTONE_U8: millstone_type = 6;
/// `int32_t`.
pub const MILLSTONE_I32: millstone_type = 7;
/// `size_t`, for indices.
pub const MILLSTONE_SIZE: millstone_type = 8;

/// Whether float activations may be rounded for speed: `MILLSTONE_EXACT` or `MILLSTONE_FAST`.
pub type millstone_precision = u32;
/// The `float` product on the dequantised weights, bit for bit.
pub const MILLSTONE_EXACT: millstone_precision = 0;
/// Activations are rounded to 8 bits against block formats and `i8`, and perhaps to bfloat16 against `bf16`.
pub const MILLSTONE_FAST: millstone_precision = 1;

/// A Rust type that a tag names. Any bits are a value of it, and its alignment divides its size.
pub(crate) trait Tagged: Copy + 'static {
    const TAG: millstone_type;
}

macro_rules! tags {
    ($($tag:ident: $rust:ty $(as $data:ident)?),*) => {
        $(impl Tagged for $rust {
            const TAG: millstone_type = $tag;
        })*

        /// A tag's name, and the size of its elements.
        pub(crate) fn describe(tag: millstone_type) -> Option<(&'static str, usize)> {
            match tag {
                $($tag => Some((stringify!($tag), size_of::<$rust>())),)*
                _ => None,
            }
        }

        pub(crate) fn data_type(tag: millstone_type) -> Result<DataType> {
            match tag {
                $($($tag => Ok(DataType::$data),)?)*
                _ => unknown("millstone_type of activations or outputs", tag),
            }
        }
    };
}
tags! {
    MILLSTONE_F32: f32 as F32, MILLSTONE_F64: f64 as F64, MILLSTONE_F16: f16 as F16, MILLSTONE_BF16: bf16 as Bf16,
    MILLSTONE_I8: i8 as I8, MILLSTONE_U8: u8 as U8, MILLSTONE_I32: i32 as I32, MILLSTONE_SIZE: usize
}

/// `with_type!(T: [f32, f64] = view => body)` evaluates the body with `T` as the view's type, and refuses any type that
/// is not listed. `floats` lists the types that are computed in `f32`, and `outputs` adds the integers.
macro_rules! with_type {
    ($alias:ident: floats = $($rest:tt)*) => {
        with_type!($alias: [f32, ::millstone::f16, ::millstone::bf16] = $($rest)*)
    };
    ($alias:ident: outputs = $($rest:tt)*) => {
        with_type!($alias: [f32, ::millstone::f16, ::millstone::bf16, i8, u8, i32] = $($rest)*)
    };
    ($alias:ident: [$($rust:ty),*] = $view:expr => $body:expr) => {
        match $view.tag() {
            $(<$rust as $crate::types::Tagged>::TAG => {
                type $alias = $rust;
                $body.map_err($crate::status::Failure::from)
            })*
            _ => $view.refuse_type(&[$(<$rust as $crate::types::Tagged>::TAG),*]),
        }
    };
}

#[inline(always)]
pub(crate) fn precision(value: millstone_precision) -> Result<Precision> {
    match value {
        MILLSTONE_EXACT => Ok(Precision::Exact),
        MILLSTONE_FAST => Ok(Precision::Fast),
        _ => unknown("millstone_precision", value),
    }
}
