//! Masks, and what they do to a block of keys.

use core::marker::PhantomData;
use core::ops::Range;

use half::{bf16, f16};

use super::rows::{Heads, Matrix, Queries};
use crate::{DataType, Element, Error, Result, TensorRef};

/// What [`Attention`](super::Attention) adds to scores, or which keys it lets each query see.
///
/// Its dimensions are `[batch, query heads, queries, keys]`. Any of them may be 1 to broadcast, and leading ones may
/// then be left out. Blocks of keys that it hides from all nearby queries are skipped.
#[derive(Clone, Copy, Debug)]
pub struct Mask<'a> {
    pub(super) heads: Heads,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Mask<'a> {
    /// Values of `f32`, `f16` or `bf16` that are added to the scores. Minus infinity hides a key.
    pub fn additive<T: Element>(bias: TensorRef<'a, T>) -> Result<Self> {
        if !T::TYPE.widens_to_f32() {
            return Err(Error::InvalidArgument("an additive mask is f32, f16 or bf16"));
        }
        Self::new(bias)
    }

    /// Whether each key is seen, in row-major order with no gaps.
    pub fn boolean(seen: &'a [bool], dims: &[usize]) -> Result<Self> {
        // SAFETY: a `bool` is a byte, and is only read.
        let bytes = unsafe { core::slice::from_raw_parts(seen.as_ptr().cast::<u8>(), seen.len()) };
        Self::nonzero(TensorRef::new(bytes, dims)?)
    }

    /// A boolean mask with any strides: a key is seen unless its byte is 0.
    pub fn nonzero(seen: TensorRef<'a, u8>) -> Result<Self> {
        Self::new(seen)
    }

    fn new<T: Element>(tensor: TensorRef<'a, T>) -> Result<Self> {
        Ok(Self { heads: Heads::new(tensor.origin(), &tensor.axes, T::TYPE)?, borrow: PhantomData })
    }
}

/// What a mask does to some queries and keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Nothing,
    HidesAll,
    Mixed,
}

/// # Safety
/// The mask must broadcast to these queries and keys, of which there are some.
pub(super) unsafe fn effect(mask: &Heads, queries: &Queries, keys: &Range<usize>) -> Effect {
    // SAFETY: each arm reads elements of the mask's size.
    unsafe {
        match mask.data {
            DataType::U8 => effect_in(mask, queries, keys, [1u8, 0]),
            DataType::F16 => effect_in(mask, queries, keys, [0, f16::NEG_INFINITY.to_bits()]),
            DataType::Bf16 => effect_in(mask, queries, keys, [0, bf16::NEG_INFINITY.to_bits()]),
            _ => effect_in(mask, queries, keys, [0, f32::NEG_INFINITY.to_bits()]),
        }
    }
}

unsafe fn effect_in<T: Copy + Eq>(
    mask: &Heads,
    queries: &Queries,
    keys: &Range<usize>,
    [open, hidden]: [T; 2],
) -> Effect {
    let mut common = None;
    for run in mask.runs(queries) {
        let matrix = run.matrix.from(0, keys.start);
        if !matrix.has_contiguous_rows() {
            return Effect::Mixed;
        }
        for row in 0..if matrix.strides.row == 0 { 1 } else { run.rows } {
            // SAFETY: the row is contiguous, and has these keys.
            let row = unsafe { core::slice::from_raw_parts(matrix.from(row, 0).origin.cast::<T>(), keys.len()) };
            let value = *common.get_or_insert(row[0]);
            // With no early exit inside a row, the comparisons run in vectors.
            if value != open && value != hidden || row.iter().fold(false, |differs, &other| differs | (other != value))
            {
                return Effect::Mixed;
            }
        }
    }
    if common == Some(open) { Effect::Nothing } else { Effect::HidesAll }
}

/// # Safety
/// Both matrices must have these sizes, and the rows of `to` must be contiguous `f32`.
pub(super) unsafe fn booleans_to_bias(from: Matrix, to: Matrix, rows: usize, cols: usize) {
    for row in 0..rows {
        let (seen, bias) = (from.from(row, 0).origin, to.from(row, 0).origin.cast::<f32>());
        let convert = |stride: isize| {
            for col in 0..cols {
                // SAFETY: both rows have this column.
                unsafe {
                    bias.add(col).write(if *seen.offset(col as isize * stride) == 0 { f32::NEG_INFINITY } else { 0.0 })
                }
            }
        };
        // Twice, so that the usual stride is a constant that the loop vectorises on.
        if from.strides.col == 1 { convert(1) } else { convert(from.strides.col) }
    }
}
