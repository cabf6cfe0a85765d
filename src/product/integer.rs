//! The first part of an integer product's epilogue: zero points, then scales.
//!
//! Kernels sum `w * x` on the stored weights and the staged activations. The caller's sum is that, less `zx` times the
//! feature's sum of `w - zw`, less `zw` times the token's sum of `x`. All of it wraps, so only the result must fit.

use super::BiasClamp;
use crate::driver::{Geometry, Sums};
use crate::inventory::{Form, Operation, PostOps, Rescale, Token, Values};
use crate::pack::IntegerTerms;
use crate::routines::Place;
use crate::{DataType, Engine, Error, Quantization, Result};

#[derive(Clone, Copy)]
pub(crate) struct Integers<'a> {
    weights: &'a IntegerTerms,
    input: Quantization<'a>,
    /// What staging adds to each activation.
    shift: i32,
    /// Added to each feature's sums, unless it is empty.
    pub bias: &'a [i32],
    /// Present if the activations lie in no matrix.
    pub token_sums: Option<TokenSums>,
    /// Whether the sums are `f32`s that hold whole numbers.
    are_floats: bool,
}

/// The [sum](byte_sum) of each recent token's activations, at its number modulo the length.
#[derive(Clone, Copy)]
pub(crate) struct TokenSums {
    pub sums: *const i32,
    pub len: usize,
}

impl<'a> Integers<'a> {
    pub fn new(weights: &'a IntegerTerms, input: Quantization<'a>, geometry: &Geometry, form: Form) -> Result<Self> {
        Self::check(weights, input, geometry.activation_type, (geometry.n, geometry.k))?;
        Ok(Self::checked(weights, input, form.shift(geometry.activation_type)))
    }

    /// Checks the input's quantisation against its type and tokens, and that sums of this depth cannot overflow.
    pub fn check(
        weights: &IntegerTerms,
        input: Quantization<'_>,
        data: DataType,
        (tokens, depth): (usize, usize),
    ) -> Result<()> {
        let limit = i32::MAX as usize / (weights.reach * input.check(data, tokens)?);
        if depth <= limit { Ok(()) } else { Err(Error::DepthOverflow { depth, limit }) }
    }

    /// For an input that has been [checked](Integers::check).
    pub fn checked(weights: &'a IntegerTerms, input: Quantization<'a>, shift: i32) -> Self {
        Self { weights, input, shift, bias: &[], token_sums: None, are_floats: false }
    }

    /// For sums that are `f32`s, and whole numbers under 2²⁴.
    pub fn summed_as_floats(self) -> Self {
        Self { are_floats: true, ..self }
    }

    /// Whether the kernel's sums are already the caller's.
    pub fn is_plain(&self) -> bool {
        self.weights.zero_points.is_empty() && self.input.zero_points.iter().all(|zero| zero + self.shift == 0)
    }

    /// Whether an output of this type gets anything but the kernel's sums.
    pub fn changes_sums(&self, output: DataType) -> bool {
        !self.is_plain() || output != DataType::I32
    }

    /// Takes the zero points out of a block's sums, adds the bias, and brings them to the target's type.
    ///
    /// # Safety
    /// The block must hold sums of this geometry, and `activations` must be the origin of its bytes. The target must
    /// have contiguous rows that cover the block, and its bias must have been checked against the output.
    pub unsafe fn rescale(
        &self,
        (engine, geometry): (&Engine, &Geometry),
        activations: *const u8,
        block: &Sums,
        target: Target<'_>,
    ) {
        /// The tokens with terms of their own that go to the routine together.
        const TOKENS: usize = 32;
        let (first, weights, Target { place, bias_clamp, divisor, zero_point }) =
            (block.features.start, self.weights, target);
        let is_in_place = place.data == DataType::I32 && place.origin == block.sums;
        if is_in_place && self.is_plain() && self.bias.is_empty() && !self.are_floats {
            return;
        }
        let or_zero = |values: &[i32]| Values::new(if values.is_empty() { &[0] } else { values }, first);
        let bias = bias_clamp.bias.map_or(core::ptr::null(), |bias| bias[first..].as_ptr());
        let mut job = Rescale {
            rows: block.tokens.len(),
            cols: block.features.len(),
            strides: [block.sum_stride, place.strides.row],
            from_floats: self.are_floats,
            to: place.data,
            tokens: Values { first: core::ptr::null(), is_shared: true },
            bias: or_zero(self.bias),
            weight_sums: or_zero(&weights.sums),
            weight_zero_points: or_zero(&weights.zero_points),
            weight_scales: Values::new(&weights.scales, first),
            post_ops: PostOps { bias, bounds: bias_clamp.bounds.unwrap_or(PostOps::NONE.bounds), divisor },
            zero_point,
        };
        let mut run = |row: usize, rows: usize, tokens: &[Token]| {
            (job.rows, job.tokens) = (rows, Values::new(tokens, 0));
            // SAFETY: the rows lie within the block and the target, and each term covers the features.
            unsafe {
                let (sums, output) = (block.sums.offset(row as isize * block.sum_stride), place.from(row, 0).origin);
                engine.routine(Operation::Rescale, DataType::I32)(&job, sums, core::ptr::null(), output);
            }
        };
        // SAFETY: the block's tokens are among the activations'.
        let token = |index: usize| unsafe { self.token(geometry, activations, block.tokens.start + index) };
        if weights.zero_points.is_empty() && self.input.scales.len() == 1 && self.input.zero_points.len() == 1 {
            return run(0, block.tokens.len(), &[token(0)]);
        }
        let mut tokens = [Token::default(); TOKENS];
        for row in (0..block.tokens.len()).step_by(TOKENS) {
            let tokens = &mut tokens[..TOKENS.min(block.tokens.len() - row)];
            (row..).zip(&mut *tokens).for_each(|(index, own)| *own = token(index));
            run(row, tokens.len(), tokens);
        }
    }

    unsafe fn token(&self, geometry: &Geometry, activations: *const u8, index: usize) -> Token {
        // SAFETY: the caller's token is one of the activations'.
        let sum = unsafe {
            match self.token_sums {
                _ if self.weights.zero_points.is_empty() => 0,
                Some(TokenSums { sums, len }) => sums.add(index % len).read(),
                None => {
                    let first = activations.offset(geometry.activations.offset(index, 0));
                    byte_sum(first, geometry.activations.col, geometry.k, geometry.activation_type, self.shift)
                }
            }
        };
        Token { scale: self.input.scale(index), zero_point: self.input.zero_point(index) + self.shift, sum }
    }
}

/// Where [`Integers::rescale`] leaves its results, and its last steps.
pub(crate) struct Target<'a> {
    pub place: Place,
    /// For `f32`.
    pub bias_clamp: BiasClamp<'a>,
    /// Of both scales.
    pub divisor: f32,
    /// For `i8` and `u8`.
    pub zero_point: i32,
}

/// The sum of some 8-bit activations, each with `shift` added.
///
/// # Safety
/// There must be `len` bytes, `stride` apart, and few enough for their sum to fit.
pub(crate) unsafe fn byte_sum(first: *const u8, stride: isize, len: usize, data: DataType, shift: i32) -> i32 {
    let (flip, shift) = if data == DataType::I8 { (0x80, shift - 128) } else { (0, shift) };
    // SAFETY: the caller has the bytes.
    let sum_with =
        |stride| (0..len as isize).map(|at| i32::from(unsafe { *first.offset(at * stride) } ^ flip)).sum::<i32>();
    // Twice, so that the usual stride is a constant that the loop vectorises on.
    shift * len as i32 + if stride == 1 { sum_with(1) } else { sum_with(stride) }
}
