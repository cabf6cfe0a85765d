//! The first part of an integer product's epilogue: zero points, then scales.
//!
//! Kernels sum `w * x` on the stored weights and the staged activations. The caller's sum is that, less `zx` times the
//! feature's sum of `w - zw`, less `zw` times the token's sum of `x`. All of it wraps, so only the result must fit.

use core::ops::Range;

use crate::driver::{Geometry, Sums};
use crate::inventory::{Form, Operation, Pass, Strides};
use crate::pack::IntegerTerms;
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
        Self { weights, input, shift, bias: &[], token_sums: None }
    }

    /// Whether the kernel's sums are already the caller's.
    pub fn is_plain(&self) -> bool {
        self.weights.zero_points.is_empty() && self.input.zero_points.iter().all(|zero| zero + self.shift == 0)
    }

    /// Takes the zero points out of the sums, and adds the bias.
    ///
    /// # Safety
    /// The block must hold `i32` sums of this geometry, and `activations` must be the origin of its bytes.
    pub unsafe fn subtract_zero_points(
        &self,
        engine: &Engine,
        geometry: &Geometry,
        activations: *const u8,
        block: &Sums,
    ) {
        for tokens in runs(&block.tokens, self.input.zero_points.len()) {
            let zero_point = self.input.zero_point(tokens.start) + self.shift;
            if zero_point != 0 {
                // SAFETY: there is a sum for each feature.
                unsafe {
                    pass(engine, Operation::Offset, block, tokens, &self.weights.sums, [-f64::from(zero_point), 0.0])
                };
            }
        }
        for token in block.tokens.clone().filter(|_| !self.weights.zero_points.is_empty()) {
            // SAFETY: the token is one of the activations', and there is one zero point, or one for each feature.
            unsafe {
                let sum = match self.token_sums {
                    Some(TokenSums { sums, len }) => sums.add(token % len).read(),
                    None => {
                        let first = activations.offset(geometry.activations.offset(token, 0));
                        byte_sum(first, geometry.activations.col, geometry.k, geometry.activation_type, self.shift)
                    }
                };
                pass(
                    engine,
                    Operation::Offset,
                    block,
                    token..token + 1,
                    &self.weights.zero_points,
                    [-f64::from(sum), 0.0],
                );
            }
        }
        if !self.bias.is_empty() {
            // SAFETY: there is a bias for each feature.
            unsafe { pass(engine, Operation::Offset, block, block.tokens.clone(), self.bias, [1.0, 0.0]) };
        }
    }

    /// Turns the sums into `f32` in place: times both scales, over `divisor`.
    ///
    /// # Safety
    /// The block must hold `i32` sums of these weights.
    pub unsafe fn dequantize(&self, engine: &Engine, block: &Sums, divisor: f32) {
        for tokens in runs(&block.tokens, self.input.scales.len()) {
            let scalars = [self.input.scale(tokens.start), divisor].map(f64::from);
            // SAFETY: there is one scale, or one for each feature.
            unsafe { pass(engine, Operation::Dequantize, block, tokens, &self.weights.scales, scalars) };
        }
    }
}

/// The runs of tokens that share a value, when there are `values` of them: one in all, or one each.
fn runs(tokens: &Range<usize>, values: usize) -> impl Iterator<Item = Range<usize>> {
    let length = if values == 1 { tokens.len() } else { 1 };
    tokens.clone().step_by(length).map(move |start| start..start + length)
}

/// Applies a routine in place to some of a block's tokens, with one 32-bit operand for all features or one for each.
unsafe fn pass<T>(
    engine: &Engine,
    operation: Operation,
    block: &Sums,
    tokens: Range<usize>,
    operand: &[T],
    scalars: [f64; 2],
) {
    let sums = Strides { row: block.sum_stride, col: size_of::<i32>() as isize };
    let strides = Strides { row: 0, col: if operand.len() == 1 { 0 } else { sums.col } };
    let pass =
        Pass { rows: tokens.len(), cols: block.features.len(), input: sums, operand: strides, output: sums, scalars };
    // SAFETY: the caller vouches for the block and the operand.
    unsafe {
        let rows = block.sums.offset(sums.offset(tokens.start - block.tokens.start, 0));
        let operand = operand.as_ptr().cast::<u8>().offset(strides.offset(0, block.features.start));
        engine.routine(operation, DataType::I32)(&pass, rows, operand, rows);
    }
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
