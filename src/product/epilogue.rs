//! What happens to sums on their way to the output. Written once, as passes of the inventory's routines.

use core::ptr;

use super::batch::{Batch, BatchRef};
use super::request::Request;
use crate::driver::Block;
use crate::inventory::{Operation, Pass, Strides};
use crate::{Error, Float, MatRef, Result};

/// One step of an epilogue. Each rounds on its own, and NaN stays NaN.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Step<'a, T> {
    /// Adds a bias or a residual.
    Add(Operand<'a, T>),
    /// Multiplies by a scale or a gate.
    Mul(Operand<'a, T>),
    /// Holds values within bounds, which may be infinite.
    Clamp {
        /// The least value.
        min: T,
        /// The greatest value.
        max: T,
    },
    /// Replaces negative values with zero.
    Relu,
}

/// A value for each output.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a, T> {
    /// The same for all.
    Scalar(T),
    /// One for each column of the output: in [`linear`](super::Product::linear), for each feature.
    PerColumn(&'a [T]),
    /// One for each row of the output: in [`linear`](super::Product::linear), for each token.
    PerRow(&'a [T]),
    /// A matrix of the output's size, the same for all items of a batch.
    Matrix(MatRef<'a, T>),
    /// Matrices of the output's size, broadcast to its batch.
    Batch(&'a BatchRef<'a, T>),
}

impl<T: Float> Step<'_, T> {
    pub(super) fn check(&self, rows: usize, cols: usize, batch: &Batch) -> Result<()> {
        match self {
            Self::Add(operand) | Self::Mul(operand) => operand.check(rows, cols, batch),
            Self::Clamp { min, max } if min <= max => Ok(()),
            Self::Clamp { .. } => Err(Error::InvalidArgument("a clamp's min is above its max, or one of them is NaN")),
            Self::Relu => Ok(()),
        }
    }
}

impl<T: Float> Operand<'_, T> {
    fn check(&self, rows: usize, cols: usize, batch: &Batch) -> Result<()> {
        let shape = match self {
            Self::Scalar(_) => return Ok(()),
            Self::PerColumn(values) => return Error::check_size("values of a per-column operand", cols, values.len()),
            Self::PerRow(values) => return Error::check_size("values of a per-row operand", rows, values.len()),
            Self::Matrix(matrix) => matrix.shape(),
            Self::Batch(matrices) => batch.check_broadcast(matrices).map(|()| matrices.matrix())?,
        };
        Error::check_size("rows of an epilogue's matrix", rows, shape.rows)?;
        Error::check_size("columns of an epilogue's matrix", cols, shape.cols)
    }

    /// The operand's part for a block, with tokens as rows.
    fn locate(&self, request: &Request<'_, T>, block: &Block) -> (*const u8, Strides) {
        let size = size_of::<T>();
        let (origin, Strides { row, col }) = match self {
            Self::Scalar(value) => (ptr::from_ref(value).cast(), Strides::default()),
            Self::PerColumn(values) => (values.as_ptr().cast(), Strides { row: 0, col: size as isize }),
            Self::PerRow(values) => (values.as_ptr().cast(), Strides { row: size as isize, col: 0 }),
            Self::Matrix(matrix) => (matrix.origin(), matrix.shape().byte_strides(size)),
            Self::Batch(matrices) => (request.batch.locate(matrices, block.item), matrices.matrix().byte_strides(size)),
        };
        let (row, col) = request.orientation.turn(row, col);
        let strides = Strides { row, col };
        (origin.wrapping_offset(strides.offset(block.tokens.start, block.features.start)), strides)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a, T> {
    pub alpha: T,
    pub beta: T,
    pub steps: &'a [Step<'a, T>],
}

impl<T: Float> Epilogue<'_, T> {
    pub fn plain() -> Self {
        Self { alpha: T::one(), beta: T::zero(), steps: &[] }
    }

    pub fn passes(&self) -> usize {
        usize::from(!self.alpha.is_one() || !self.beta.is_zero()) + self.steps.len()
    }

    /// # Safety
    /// As for [`Call::finish`](crate::driver::Call::finish), with steps that have been checked against the output.
    pub unsafe fn apply(&self, request: &Request<'_, T>, block: &Block) {
        const NO_OPERAND: (*const u8, Strides) = (ptr::null(), Strides { row: 0, col: 0 });
        let sums = (block.sums, Strides { row: block.sum_stride, col: size_of::<T>() as isize });
        let output = (block.output, request.geometry.output);

        // Passes work in place, but the last one stores to the output if its rows are contiguous.
        let last_pass_stores = output.1.col == sums.1.col;
        let mut passes_left = self.passes();
        let needs_copy = block.sums != block.output && !(last_pass_stores && passes_left > 0);
        let mut pass = |operation, operand: (*const u8, Strides), scalars: [T; 2]| {
            let target = if passes_left == 0 || passes_left == 1 && last_pass_stores { output } else { sums };
            passes_left = passes_left.saturating_sub(1);
            let (rows, cols, scalars) = (block.tokens.len(), block.features.len(), scalars.map(T::as_));
            let pass = Pass { rows, cols, input: sums.1, operand: operand.1, output: target.1, scalars };
            // SAFETY: all three matrices cover the block.
            unsafe { request.engine.routine(operation, T::TYPE)(&pass, sums.0, operand.0, target.0) }
        };

        let unused = [T::zero(); 2];
        if !self.beta.is_zero() {
            pass(Operation::Blend, (output.0.cast_const(), output.1), [self.alpha, self.beta]);
        } else if !self.alpha.is_one() {
            pass(Operation::Mul, (ptr::from_ref(&self.alpha).cast(), Strides::default()), unused);
        }
        for step in self.steps {
            match step {
                Step::Add(operand) => pass(Operation::Add, operand.locate(request, block), unused),
                Step::Mul(operand) => pass(Operation::Mul, operand.locate(request, block), unused),
                Step::Clamp { min, max } => pass(Operation::Clamp, NO_OPERAND, [*min, *max]),
                Step::Relu => pass(Operation::Clamp, NO_OPERAND, [T::zero(), T::infinity()]),
            }
        }
        if needs_copy {
            pass(Operation::Copy, NO_OPERAND, unused);
        }
    }
}
