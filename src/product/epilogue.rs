//! The epilogue, or post-ops: what happens to sums on their way to the output. It is written once, as passes of the
//! inventory's routines.

use super::batch::Batch;
use super::integer::{Integers, Target};
use super::request::{Orientation, Request};
use crate::driver::Sums;
use crate::inventory::{Bias, Operation, PostOps, Strides};
use crate::routines::{Passes, Place};
use crate::{DataType, Error, Float, Operand, Quantization, Result, Step};

/// An operand's part for a block, with tokens as rows.
fn locate<T: Float>(operand: &Operand<'_, T>, request: &Request<'_, T>, block: &Sums) -> Place {
    let mut place = operand.place();
    if let Operand::Batch(matrices) = operand {
        place.origin = request.batch.locate(matrices, block.item).cast_mut();
    }
    let (row, col) = request.orientation.swap_if_transposed(place.strides.row, place.strides.col);
    Place { strides: Strides { row, col }, ..place }.from(block.tokens.start, block.features.start)
}

#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a, T> {
    pub alpha: T,
    pub beta: T,
    pub steps: &'a [Step<'a, T>],
    /// The scale and the zero point of an 8-bit output.
    pub output: Option<(f32, i32)>,
}

/// A bias and a clamp at the start of an epilogue, which an operator can apply while its sums are in registers. A ReLU
/// counts as a clamp.
#[derive(Clone, Copy, Default)]
pub(crate) struct BiasClamp<'a, T = f32> {
    pub bias: Option<&'a [T]>,
    pub bounds: Option<[T; 2]>,
}

impl<'a, T: Float> BiasClamp<'a, T> {
    /// It must be in `f32` already.
    fn in_f32(self) -> BiasClamp<'a> {
        assert!(T::TYPE == DataType::F32);
        // SAFETY: the elements are `f32`s.
        let bias = self.bias.map(|bias| unsafe { core::slice::from_raw_parts(bias.as_ptr().cast(), bias.len()) });
        BiasClamp { bias, bounds: self.bounds.map(|bounds| bounds.map(|bound| bound.as_() as f32)) }
    }

    /// As kernels take it, from this feature on. It must be in `f32`. Without a bias, it is nothing to them.
    pub fn for_kernels(&self, feature: usize) -> Bias {
        let bounds = self.bounds.map_or(PostOps::NONE.bounds, |bounds| bounds.map(|bound| bound.as_() as f32));
        self.bias.map_or_else(Bias::default, |bias| Bias { values: bias[feature..].as_ptr().cast(), bounds })
    }
}

impl<'a, T: Float> Epilogue<'a, T> {
    /// Takes away a first step that adds a value to each column, or else to each row, and a clamp that comes next.
    pub fn take_bias_clamp(&mut self, by_column: bool) -> BiasClamp<'a, T> {
        let mut bias_clamp = BiasClamp::default();
        if !self.alpha.is_one() || !self.beta.is_zero() {
            return bias_clamp;
        }
        (bias_clamp.bias, self.steps) = match self.steps {
            [Step::Add(Operand::PerColumn(bias)), rest @ ..] if by_column => (Some(*bias), rest),
            [Step::Add(Operand::PerRow(bias)), rest @ ..] if !by_column => (Some(*bias), rest),
            all => (None, all),
        };
        (bias_clamp.bounds, self.steps) = match self.steps {
            [Step::Clamp { min, max }, rest @ ..] => (Some([*min, *max]), rest),
            [Step::Relu, rest @ ..] => (Some([T::zero(), T::infinity()]), rest),
            all => (None, all),
        };
        bias_clamp
    }

    pub fn plain() -> Self {
        Self { alpha: T::one(), beta: T::zero(), steps: &[], output: None }
    }

    /// Checks it against an output of this type and size.
    #[inline]
    pub fn check(&self, store: DataType, (rows, cols): (usize, usize), batch: &Batch) -> Result<()> {
        for step in self.steps {
            if let Some(Operand::Batch(matrices)) = step.operand() {
                batch.check_broadcast(matrices)?;
            }
            step.check(rows, cols)?;
        }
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
    pub unsafe fn apply(mut self, request: &Request<'_, T>, block: &Sums) {
        let store = request.geometry.output_type;
        let sums = Place::new(block.sums.cast::<T>(), Strides { row: block.sum_stride, col: size_of::<T>() as isize });
        let output = Place { origin: block.output, strides: request.geometry.output, data: store };
        // SAFETY: the caller's promises are the same.
        if request.integers.as_ref().is_some_and(|own| unsafe { self.rescale(own, request, block, [sums, output]) }) {
            return;
        }
        let (scale, zero_point) = self.output.unwrap_or((1.0, 0));

        // Passes work in place, but the last one stores to the output if that has their type and contiguous rows.
        let last_pass_stores = store == T::TYPE && output.has_contiguous_rows();
        let mut passes_left = self.passes();
        let needs_store = block.sums != block.output && !(last_pass_stores && passes_left > 0);
        let passes = Passes { engine: request.engine, rows: block.tokens.len(), cols: block.features.len() };
        let mut pass = |operation, operand: Place, scalars: [T; 2]| {
            let target = if passes_left == 0 || passes_left == 1 && last_pass_stores { output } else { sums };
            passes_left = passes_left.saturating_sub(1);
            let data = if operation == Operation::Narrow { store } else { T::TYPE };
            // SAFETY: all three matrices cover the block.
            unsafe { passes.step(operation, data, [sums, operand, target], scalars.map(T::as_)) }
        };

        if !self.beta.is_zero() {
            pass(Operation::Blend, output, [self.alpha, self.beta]);
        } else if !self.alpha.is_one() {
            pass(Operation::Mul, Place::new(&raw const self.alpha, Strides::default()), [T::zero(); 2]);
        }
        for step in self.steps {
            let (operation, operand, scalars) = step.routine();
            pass(operation, operand.map_or(Place::NOWHERE, |operand| locate(operand, request, block)), scalars);
        }
        if needs_store {
            let operation = if store.size() == size_of::<T>() { Operation::Copy } else { Operation::Narrow };
            pass(operation, Place::NOWHERE, [scale.into(), zero_point.into()].map(T::from_f64));
        }
    }

    /// Does all that one pass over integer sums can, and takes that away. Returns whether it wrote the output.
    unsafe fn rescale(
        &mut self,
        integers: &Integers<'_>,
        request: &Request<'_, T>,
        block: &Sums,
        [sums, output]: [Place; 2],
    ) -> bool {
        let (mut divisor, mut zero_point, is_bare) = (1.0, 0, self.passes() == 0);
        if let Some((scale, zero)) = self.output.as_mut().filter(|_| is_bare) {
            // With nothing in between, all three scales make one factor, as ONNX has it.
            (divisor, zero_point) = (core::mem::replace(scale, 1.0), *zero);
        }
        let bias_clamp = self.take_bias_clamp(request.orientation == Orientation::RowsAreTokens).in_f32();
        let has_type =
            if output.data.size() == size_of::<f32>() { self.passes() == 0 } else { is_bare && output.data.is_byte() };
        let is_last = has_type && output.has_contiguous_rows();
        let data = if output.data == DataType::I32 { DataType::I32 } else { DataType::F32 };
        let target =
            Target { place: if is_last { output } else { Place { data, ..sums } }, bias_clamp, divisor, zero_point };
        // SAFETY: the sums are these weights' and activations', and both places cover the block.
        unsafe { integers.rescale((request.engine, request.geometry), request.origins[0], block, target) };
        is_last
    }
}
