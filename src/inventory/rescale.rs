//! The contract of the routine that finishes integer sums.

use super::PostOps;
use crate::types::DataType;

/// One call of [`Operation::Rescale`](super::Operation::Rescale), whose pointers are the sums, null and the output.
///
/// Both have a contiguous row for each token, and may be the same block. The rules of a [`Job`](super::Job) hold too.
/// With `t` the token, each sum becomes in turn:
///
/// | Output | Value |
/// | --- | --- |
/// | `i32` | `sum + bias - t.zero_point * weight_sum - t.sum * weight_zero_point`, wrapping |
/// | `f32` | that times `t.scale * weight_scale / divisor`, with the bias and clamp of the post-ops |
/// | `i8`, `u8` | that rounded to nearest even, plus `zero_point`, saturated. NaN gives `zero_point` |
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Rescale {
    /// At least 1.
    pub rows: usize,
    /// At least 1.
    pub cols: usize,
    /// The bytes from one row of the sums to the next, and the same for the output.
    pub strides: [isize; 2],
    /// Whether the sums are `f32`s that hold whole numbers under 2²⁴, and not `i32`s. Any other gives some integer.
    pub from_floats: bool,
    /// The type of the output.
    pub to: DataType,
    /// By row.
    pub tokens: Values<Token>,
    /// By column, as are the next three.
    pub bias: Values<i32>,
    /// The sums of the weights, each less its zero point.
    pub weight_sums: Values<i32>,
    /// Those of the weights as they are stored.
    pub weight_zero_points: Values<i32>,
    /// What a step of a weight is worth.
    pub weight_scales: Values<f32>,
    /// Its divisor is the scales'. An 8-bit output takes neither its bias nor its bounds.
    pub post_ops: PostOps,
    /// Of an 8-bit output.
    pub zero_point: i32,
}

/// What a [`Rescale`] needs of one token's activations.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Token {
    pub scale: f32,
    pub zero_point: i32,
    pub sum: i32,
}

/// One value for all rows or columns, or contiguous values for each.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Values<T> {
    pub first: *const T,
    pub is_shared: bool,
}

impl<T> Values<T> {
    /// Those from an index on, unless there is just one.
    pub(crate) fn new(values: &[T], first: usize) -> Self {
        let is_shared = values.len() == 1;
        Self { first: values[if is_shared { 0 } else { first }..].as_ptr(), is_shared }
    }
}
