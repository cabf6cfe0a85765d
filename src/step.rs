//! The steps that epilogues and elementwise work are both made of.

use core::ops::Range;
use core::slice;

use half::{bf16, f16};

use crate::inventory::Operation;
use crate::types::{DataType, Error, Float, Result};
use crate::view::{BatchDims, MatRef, RawMatrix, TensorRef};

/// One step of a product's [epilogue](crate::Product::epilogue), or of a [map](crate::Routines::map).
///
/// Each rounds on its own, and NaN stays NaN. `docs/routines.md` gives the error bounds of the activations. `f64`
/// products take only `Add`, `Mul`, `Clamp` and `Relu`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Step<'a, T = f32> {
    /// Adds a bias or a residual.
    Add(Operand<'a, T>),
    /// Subtracts the operand.
    Sub(Operand<'a, T>),
    /// Multiplies by a scale or a gate.
    Mul(Operand<'a, T>),
    /// Divides by the operand.
    Div(Operand<'a, T>),
    /// Takes the lesser of a value and the operand, or NaN if either is.
    Min(Operand<'a, T>),
    /// Takes the greater of a value and the operand, or NaN if either is.
    Max(Operand<'a, T>),
    /// Holds values within bounds, which may be infinite.
    Clamp {
        /// The least value.
        min: T,
        /// The greatest value.
        max: T,
    },
    /// Replaces negative values with zero.
    Relu,
    /// Multiplies negative values by a slope.
    LeakyRelu(T),
    /// `alpha * x + beta`, held between 0 and 1.
    HardSigmoid {
        /// The slope.
        alpha: T,
        /// The value at 0.
        beta: T,
    },
    /// `x` times `x / 6 + 1 / 2` held between 0 and 1.
    HardSwish,
    /// eˣ.
    Exp,
    /// The hyperbolic tangent.
    Tanh,
    /// 1 / (1 + e⁻ˣ).
    Sigmoid,
    /// `x` times its sigmoid, also called swish.
    Silu,
    /// The error function.
    Erf,
    /// x (1 + erf(x / √2)) / 2.
    Gelu,
    /// x (1 + tanh(√(2 / π) (x + 0.044715 x³))) / 2.
    GeluTanh,
    /// ln(1 + eˣ).
    Softplus,
    /// The natural logarithm.
    Log,
    /// The square root.
    Sqrt,
    /// gpt-oss's SwiGLU, whose gate is `x`. With `g = min(x, limit)`, it is `g * sigmoid(alpha * g) * (up + 1)`, where
    /// `up` is first held within `±limit`.
    ClampedSwiglu {
        /// The linear half.
        up: Operand<'a, T>,
        /// It is finite. gpt-oss has 1.702.
        alpha: T,
        /// It is not negative, and may be infinite. gpt-oss has 7.
        limit: T,
    },
    /// The sine of an angle in radians.
    Sin,
    /// The cosine.
    Cos,
}

/// A value for each output.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a, T = f32> {
    /// The same for all.
    Scalar(T),
    /// One for each column of the output: in [`linear`](crate::Product::linear), for each feature. A slice that is
    /// [mapped](crate::Routines::map) is one row, so this has a value for each of its elements.
    PerColumn(&'a [T]),
    /// One for each row of the output: in [`linear`](crate::Product::linear), for each token.
    PerRow(&'a [T]),
    /// A matrix of the output's size, the same for all items of a batch.
    Matrix(MatRef<'a, T>),
    /// The same in `f16`. Zero strides broadcast it.
    F16(MatRef<'a, f16>),
    /// The same in `bf16`.
    Bf16(MatRef<'a, bf16>),
    /// Matrices of the output's size, broadcast to its batch.
    Batch(&'a TensorRef<'a, T>),
}

impl<'a, T: Float> Step<'a, T> {
    /// The operation whose [routine](crate::dispatch::Dispatcher::routine) does it.
    pub fn operation(&self) -> Operation {
        self.routine().0
    }

    /// The operation that does it, with its operand and scalars.
    #[inline(always)]
    pub(crate) fn routine(&self) -> (Operation, Option<&Operand<'a, T>>, [T; 2]) {
        let zero = T::zero();
        let (binary, unary) =
            (|operation, y| (operation, Some(y), [zero; 2]), |operation| (operation, None, [zero; 2]));
        match self {
            Self::Add(operand) => binary(Operation::Add, operand),
            Self::Sub(operand) => binary(Operation::Sub, operand),
            Self::Mul(operand) => binary(Operation::Mul, operand),
            Self::Div(operand) => binary(Operation::Div, operand),
            Self::Min(operand) => binary(Operation::Min, operand),
            Self::Max(operand) => binary(Operation::Max, operand),
            Self::Clamp { min, max } => (Operation::Clamp, None, [*min, *max]),
            Self::Relu => (Operation::Clamp, None, [zero, T::infinity()]),
            Self::LeakyRelu(slope) => (Operation::LeakyRelu, None, [*slope, zero]),
            Self::HardSigmoid { alpha, beta } => (Operation::HardSigmoid, None, [*alpha, *beta]),
            Self::HardSwish => unary(Operation::HardSwish),
            Self::Exp => unary(Operation::Exp),
            Self::Tanh => unary(Operation::Tanh),
            Self::Sigmoid => unary(Operation::Sigmoid),
            Self::Silu => unary(Operation::Silu),
            Self::Erf => unary(Operation::Erf),
            Self::Gelu => unary(Operation::Gelu),
            Self::GeluTanh => unary(Operation::GeluTanh),
            Self::Softplus => unary(Operation::Softplus),
            Self::Log => unary(Operation::Log),
            Self::Sqrt => unary(Operation::Sqrt),
            Self::Sin => unary(Operation::Sin),
            Self::Cos => unary(Operation::Cos),
            Self::ClampedSwiglu { up, alpha, limit } => (Operation::ClampedSwiglu, Some(up), [*alpha, *limit]),
        }
    }

    #[inline(always)]
    pub(crate) fn operand(&self) -> Option<&Operand<'a, T>> {
        self.routine().1
    }

    /// Checks it against an output of this size.
    #[inline(always)]
    pub(crate) fn check(&self, rows: usize, cols: usize) -> Result<()> {
        let (operation, operand, [a, b]) = self.routine();
        if !matches!(operation, Operation::Add | Operation::Mul | Operation::Clamp) {
            if T::TYPE == DataType::F64 {
                return Err(Error::InvalidArgument("the only steps in f64 are Add, Mul, Clamp and Relu"));
            } else if !cfg!(feature = "routines") {
                return Err(Error::NotInBuild { feature: "routines" });
            } else if operation == Operation::ClampedSwiglu && !(a.is_finite() && b >= T::zero()) {
                return Err(Error::InvalidArgument("a clamped SwiGLU has a finite alpha, and a limit of at least 0"));
            }
        }
        match operand {
            Some(operand) => operand.check(rows, cols),
            None if operation != Operation::Clamp || a <= b => Ok(()),
            None => Err(Error::InvalidArgument("a clamp's min is above its max, or one of them is NaN")),
        }
    }
}

impl<T: Float> Operand<'_, T> {
    #[inline(always)]
    fn check(&self, rows: usize, cols: usize) -> Result<()> {
        let shape = match self {
            Self::Scalar(_) => return Ok(()),
            Self::PerColumn(values) => return Error::check_size("values of a per-column operand", cols, values.len()),
            Self::PerRow(values) => return Error::check_size("values of a per-row operand", rows, values.len()),
            Self::F16(_) | Self::Bf16(_) if T::TYPE == DataType::F64 => {
                return Err(Error::InvalidArgument("a step in f64 takes no 16-bit operand"));
            }
            Self::F16(_) | Self::Bf16(_) if !cfg!(feature = "conversions") => {
                return Err(Error::NotInBuild { feature: "conversions" });
            }
            Self::Matrix(matrix) => matrix.shape(),
            Self::F16(matrix) => matrix.shape(),
            Self::Bf16(matrix) => matrix.shape(),
            Self::Batch(matrices) => matrices.matrix(),
        };
        Error::check_size("rows of a step's matrix", rows, shape.rows)?;
        Error::check_size("columns of a step's matrix", cols, shape.cols)
    }

    /// Its values for a block of an item's output. The block's `rows` are the output's columns if it `is_transposed`.
    #[inline(always)]
    pub(crate) fn block(
        &self,
        (batch, item): (&BatchDims, usize),
        is_transposed: bool,
        [rows, cols]: [Range<usize>; 2],
    ) -> RawMatrix<'_> {
        let all = match self {
            Self::Scalar(value) => RawMatrix::of_slice(slice::from_ref(value)),
            Self::PerColumn(values) => RawMatrix::of_slice(values),
            Self::PerRow(values) => RawMatrix::of_slice(values).transposed(),
            Self::Matrix(matrix) => matrix.raw(),
            Self::F16(matrix) => matrix.raw(),
            Self::Bf16(matrix) => matrix.raw(),
            Self::Batch(all) => all.raw().item(batch, item),
        };
        all.transposed_if(is_transposed).broadcast_block(rows, cols)
    }
}
