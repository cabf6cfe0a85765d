//! The first part of an integer product's epilogue: zero points, then scales.
//!
//! Kernels sum `w * x` on the stored weights and the staged activations. The caller's sum is that, less `zx` times the
//! feature's sum of `w - zw`, less `zw` times the token's sum of `x`. All of it wraps, so only the result must fit.

use core::ops::Range;

use super::{BiasClamp, Sums};
use crate::engine::Engine;
use crate::executor::pieces;
use crate::generic::sum_bytes;
use crate::inventory::{Operation, PostOps, Rescale, Token, Values};
use crate::types::{DataType, Error, IntegerTerms, Quantization, Result};
use crate::view::{RawMatrix, require};

#[derive(Clone, Copy)]
pub(crate) struct Integers<'a> {
    weights: &'a IntegerTerms,
    input: Quantization<'a>,
    /// What staging adds to each activation.
    shift: i32,
    /// Added to each feature's sums, unless it is empty.
    pub bias: &'a [i32],
    /// Only weights with zero points need them.
    pub token_sums: TokenSums<'a>,
    /// Whether the sums are `f32`s that hold whole numbers.
    pub are_floats: bool,
}

/// Where each token's [sum](byte_sum) of activations comes from.
#[derive(Clone, Copy)]
pub(crate) enum TokenSums<'a> {
    /// The activations themselves.
    Of(RawMatrix<'a>),
    /// A row that has those of recent tokens, each at its number modulo the length.
    Recent(RawMatrix<'a>),
}

impl<'a> Integers<'a> {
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
    pub fn new(weights: &'a IntegerTerms, input: Quantization<'a>, shift: i32) -> Self {
        Self { weights, input, shift, bias: &[], token_sums: TokenSums::Of(RawMatrix::EMPTY), are_floats: false }
    }

    /// The shift with which a kernel's sums are already the caller's, if there is one.
    pub fn plain_shift(weights: &IntegerTerms, input: Quantization<'_>) -> Option<i32> {
        let (first, rest) = input.zero_points.split_first()?;
        (weights.zero_points.is_empty() && rest.iter().all(|zero| zero == first)).then_some(-first)
    }

    /// Takes the zero points out of a block's sums, adds the bias, and brings them to the target's type.
    pub(super) fn rescale(&self, engine: &Engine, block: &Sums<'_>, target: Target<'_>) {
        /// The tokens with terms of their own that go to the routine together.
        const TOKENS: usize = 32;
        let (Target { matrix, bias_clamp, divisor, zero_point }, sums, weights) = (target, block.sums, self.weights);
        let is_in_place = matrix.data == DataType::I32 && matrix.origin() == sums.origin();
        let is_plain = || Self::plain_shift(weights, self.input) == Some(self.shift);
        if sums.is_empty() || is_in_place && self.bias.is_empty() && !self.are_floats && is_plain() {
            return;
        }
        require(sums.data.size() == size_of::<i32>() && sums.has_contiguous_rows() && matrix.has_contiguous_rows());
        require(sums.dims == matrix.dims && bias_clamp.bias.is_none_or(|bias| bias.len() == sums.cols()));
        let mut job = Rescale {
            rows: sums.rows(),
            strides: [sums.strides[0], matrix.strides[0]],
            post_ops: PostOps { divisor, ..bias_clamp.post_ops() },
            ..self.job(block.features(), matrix.data, zero_point)
        };
        let mut run = |rows: Range<usize>, tokens: &[Token]| {
            (job.rows, job.tokens) = (rows.len(), covering(tokens, 0..rows.len()));
            let (from, to) = (sums.slice(0, rows.clone()).origin(), matrix.slice(0, rows).origin_mut());
            // SAFETY: both have these contiguous rows, and each term covers them.
            unsafe { engine.routine(Operation::Rescale, DataType::I32)(&job, from, core::ptr::null(), to) };
        };
        let token = |row: usize| self.token(block.corner[0] + row);
        if let Some(shared) = self.shared_token() {
            return run(0..sums.rows(), &[shared]);
        }
        let mut tokens = [Token::default(); TOKENS];
        for rows in pieces(0..sums.rows(), TOKENS) {
            let tokens = &mut tokens[..rows.len()];
            rows.clone().zip(&mut *tokens).for_each(|(row, own)| *own = token(row));
            run(rows, tokens);
        }
    }

    /// A job for these features that has no rows and no tokens yet.
    fn job(&self, features: Range<usize>, to: DataType, zero_point: i32) -> Rescale {
        let or_zero = |values: &'a [i32]| covering(if values.is_empty() { &[0] } else { values }, features.clone());
        Rescale {
            rows: 0,
            cols: features.len(),
            strides: [0; 2],
            from_floats: self.are_floats,
            to,
            tokens: Values { first: core::ptr::null(), is_shared: true },
            bias: or_zero(self.bias),
            weight_sums: or_zero(&self.weights.sums),
            weight_zero_points: or_zero(&self.weights.zero_points),
            weight_scales: covering(&self.weights.scales, features.clone()),
            post_ops: PostOps::NONE,
            zero_point,
        }
    }

    /// The terms of all tokens, if they are the same.
    pub fn shared_token(&self) -> Option<Token> {
        let is_shared = self.input.scales.len() == 1 && self.input.zero_points.len() == 1;
        (is_shared && self.weights.zero_points.is_empty()).then(|| self.token(0))
    }

    /// For a routine that requantises these features' sums itself, to bytes of this scale and zero point. The job
    /// points at the token.
    pub fn requantizing(&self, features: Range<usize>, token: &Token, to: DataType, output: (f32, i32)) -> Rescale {
        let (tokens, post_ops) =
            (Values { first: token, is_shared: true }, PostOps { divisor: output.0, ..PostOps::NONE });
        Rescale { tokens, post_ops, ..self.job(features, to, output.1) }
    }

    fn token(&self, index: usize) -> Token {
        let sum = match self.token_sums {
            _ if self.weights.zero_points.is_empty() => 0,
            TokenSums::Of(activations) => byte_sum(activations, index, self.shift),
            TokenSums::Recent(sums) => sums.get([0, index % sums.cols()]),
        };
        Token { scale: self.input.scale(index), zero_point: self.input.zero_point(index) + self.shift, sum }
    }
}

/// The values of a range of features or tokens, from one for all or one for each.
fn covering<T>(values: &[T], range: Range<usize>) -> Values<T> {
    require(values.len() == 1 || range.end <= values.len());
    Values::new(values, range.start)
}

/// Where [`Integers::rescale`] leaves its results, and its last steps.
pub(super) struct Target<'a> {
    pub matrix: RawMatrix<'a>,
    /// For `f32`.
    pub bias_clamp: BiasClamp<'a>,
    /// Of both scales.
    pub divisor: f32,
    /// For `i8` and `u8`.
    pub zero_point: i32,
}

/// The sum of a row of 8-bit activations, each with `shift` added. They must be few enough for it to fit.
pub(crate) fn byte_sum(activations: RawMatrix<'_>, row: usize, shift: i32) -> i32 {
    let (flip, shift) = if activations.data == DataType::I8 { (0x80, shift - 128) } else { (0, shift) };
    let bytes = activations.cast(DataType::U8);
    let sum: i32 = match bytes.has_contiguous_rows() {
        true => bytes.with_row(row, |row| sum_bytes(row, flip)),
        false => (0..bytes.cols()).map(|col| i32::from(bytes.get::<u8>([row, col]) ^ flip)).sum(),
    };
    shift * bytes.cols() as i32 + sum
}
