//! Masks, and what they do to a block of keys.

use half::{bf16, f16};

use super::problem::check_rank;
use crate::inventory::Attend;
use crate::types::{DataType, Element, Error, Result};
use crate::view::{Raw, RawMatrix, TensorRef, require};

/// What [`Attention`](super::Attention) adds to scores, or which keys it lets each query see.
///
/// Its dimensions are `[batch, query heads, queries, keys]`. Any of them may be 1 to broadcast, and leading ones may
/// then be left out. Blocks of keys that it hides from all nearby queries are skipped.
#[derive(Clone, Copy, Debug)]
pub struct Mask<'a> {
    pub(super) tensor: Raw<'a, 4>,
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
        check_rank(&[&tensor.axes])?;
        Ok(Self { tensor: tensor.raw() })
    }
}

/// What a mask does to some queries and keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Nothing,
    HidesAll,
    Mixed,
}

/// What these blocks of a mask do, none of which is empty.
#[inline(always)]
pub(super) fn effect<'a>(mask: &Raw<'_, 4>, blocks: impl Iterator<Item = RawMatrix<'a>>) -> Effect {
    if !mask.is_contiguous(3) {
        return Effect::Mixed;
    }
    match mask.data {
        DataType::U8 => effect_in(blocks, [1, 0], |seen: u8| seen),
        DataType::F16 => effect_in(blocks, [f16::ZERO, f16::NEG_INFINITY], f16::to_bits),
        DataType::Bf16 => effect_in(blocks, [bf16::ZERO, bf16::NEG_INFINITY], bf16::to_bits),
        _ => effect_in(blocks, [0.0, f32::NEG_INFINITY], f32::to_bits),
    }
}

/// The same on contiguous rows of one type, given the values that show a key and that hide it.
#[inline(always)]
fn effect_in<'a, T: Element, Bits: Copy + Eq>(
    blocks: impl Iterator<Item = RawMatrix<'a>>,
    [open, hidden]: [T; 2],
    bits: impl Fn(T) -> Bits,
) -> Effect {
    let (open, hidden, mut common) = (bits(open), bits(hidden), None);
    for matrix in blocks {
        for row in 0..if matrix.strides[0] == 0 { 1 } else { matrix.rows() } {
            let is_mixed = matrix.with_row(row, |row: &[T]| {
                let value = *common.get_or_insert(bits(row[0]));
                // With no early exit inside a row, the comparisons run in vectors.
                value != open && value != hidden
                    || row.iter().fold(false, |differs, &other| differs | (bits(other) != value))
            });
            if is_mixed {
                return Effect::Mixed;
            }
        }
    }
    if common == Some(open) { Effect::Nothing } else { Effect::HidesAll }
}

/// Writes contiguous rows of `f32` that hide each key whose byte is 0.
#[inline(always)]
pub(super) fn booleans_to_bias(from: RawMatrix<'_>, to: RawMatrix<'_>) {
    let bias_of = |seen: u8| if seen == 0 { f32::NEG_INFINITY } else { 0.0 };
    require(from.dims == to.dims);
    for row in 0..from.rows() {
        let bias = to.cells::<f32>(row);
        if from.has_contiguous_rows() {
            from.with_row(row, |seen: &[u8]| {
                // Going through arrays tells the compiler that the two rows do not overlap.
                let ((seen, last_seen), (bias, last_bias)) =
                    (seen.as_chunks::<{ Attend::LANES }>(), bias.as_chunks::<{ Attend::LANES }>());
                for (bias, &seen) in bias.iter().zip(seen) {
                    (0..Attend::LANES).for_each(|lane| bias[lane].set(bias_of(seen[lane])));
                }
                last_bias.iter().zip(last_seen).for_each(|(bias, &seen)| bias.set(bias_of(seen)));
            });
        } else {
            bias.iter().enumerate().for_each(|(col, bias)| bias.set(bias_of(from.get([row, col]))));
        }
    }
}
