//! What happens to sums on their way to the output. Written once, as passes of the inventory's routines.

use core::ptr;

use super::batch::Batch;
use super::request::Request;
use crate::driver::Sums;
use crate::inventory::{Operation, Pass, Strides};
use crate::{DataType, Error, Float, MatRef, Quantization, Result, TensorRef};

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
    Batch(&'a TensorRef<'a, T>),
}

impl<T: Float> Step<'_, T> {
    fn check(&self, rows: usize, cols: usize, batch: &Batch) -> Result<()> {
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
    fn locate(&self, request: &Request<'_, T>, block: &Sums) -> (*const u8, Strides) {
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
    /// The scale and the zero point of an 8-bit output.
    pub output: Option<(f32, i32)>,
}

impl<T: Float> Epilogue<'_, T> {
    pub fn plain() -> Self {
        Self { alpha: T::one(), beta: T::zero(), steps: &[], output: None }
    }

    /// Checks it against an output of this type and size.
    #[inline]
    pub fn check(&self, store: DataType, (rows, cols): (usize, usize), batch: &Batch) -> Result<()> {
        self.steps.iter().try_for_each(|step| step.check(rows, cols, batch))?;
        if store == T::TYPE && self.output.is_none() { Ok(()) } else { self.check_conversion(store) }
    }

    fn check_conversion(&self, store: DataType) -> Result<()> {
        let why = match self.output {
            Some(_) if !store.is_byte() => "only an i8 or u8 output is quantised",
            Some((scale, _)) if !(scale > 0.0 && scale.is_finite()) => "an output's scale is positive and finite",
            None if store.is_byte() => "an 8-bit output needs `output_quantization`",
            _ if !self.beta.is_zero() => "beta needs an output of the product's own type; add a residual step instead",
            _ if store == DataType::I32 && self.passes() > 0 => "an i32 output takes no alpha and no epilogue",
            Some((scale, zero)) => {
                return Quantization { scales: &[scale], zero_points: &[zero] }.check(store, 1).map(drop);
            }
            None => return Ok(()),
        };
        Err(Error::InvalidArgument(why))
    }

    pub fn passes(&self) -> usize {
        usize::from(!self.alpha.is_one() || !self.beta.is_zero()) + self.steps.len()
    }

    /// # Safety
    /// As for [`Call::finish`](crate::driver::Call::finish), with steps that have been checked against the output.
    pub unsafe fn apply(&self, request: &Request<'_, T>, block: &Sums) {
        const NO_OPERAND: (*const u8, Strides) = (ptr::null(), Strides { row: 0, col: 0 });
        let sums = (block.sums, Strides { row: block.sum_stride, col: size_of::<T>() as isize });
        let output = (block.output, request.geometry.output);
        let store = request.geometry.output_type;
        let (mut scale, zero_point) = self.output.unwrap_or((1.0, 0));

        if let Some(integers) = &request.integers {
            // SAFETY: the sums are these weights' and activations'.
            unsafe {
                integers.subtract_zero_points(request.engine, request.geometry, request.origins[0], block);
                if store != DataType::I32 {
                    // With nothing in between, all three scales make one factor, as ONNX has it.
                    let divisor = if self.passes() == 0 { core::mem::replace(&mut scale, 1.0) } else { 1.0 };
                    integers.dequantize(request.engine, block, divisor);
                }
            }
        }

        // Passes work in place, but the last one stores to the output if that has their type and contiguous rows.
        let last_pass_stores = store == T::TYPE && output.1.col == sums.1.col;
        let mut passes_left = self.passes();
        let needs_store = block.sums != block.output && !(last_pass_stores && passes_left > 0);
        let mut pass = |operation, operand: (*const u8, Strides), scalars: [T; 2]| {
            let target = if passes_left == 0 || passes_left == 1 && last_pass_stores { output } else { sums };
            passes_left = passes_left.saturating_sub(1);
            let (rows, cols, scalars) = (block.tokens.len(), block.features.len(), scalars.map(T::as_));
            let pass = Pass { rows, cols, input: sums.1, operand: operand.1, output: target.1, scalars };
            let data = if operation == Operation::Narrow { store } else { T::TYPE };
            // SAFETY: all three matrices cover the block.
            unsafe { request.engine.routine(operation, data)(&pass, sums.0, operand.0, target.0) }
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
        if needs_store {
            let operation = if store.size() == size_of::<T>() { Operation::Copy } else { Operation::Narrow };
            pass(operation, NO_OPERAND, [scale.into(), zero_point.into()].map(T::from_f64));
        }
    }
}
