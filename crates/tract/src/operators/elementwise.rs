//! Operators that take each element on its own.

use millstone::inventory::Operation;
use millstone::{DataType, Element, MatMut, MatRef, Routines, Shape};
use tract_onnx::tract_core::internal::*;

use super::{Call, Operator, Steps, elements, on};
use crate::layout::Layout;

/// Only its steps.
#[derive(Debug)]
pub struct Map;

impl Operator for Map {
    fn name(&self) -> &'static str {
        "Map"
    }

    fn accepts(&self, steps: &Steps, rank: usize) -> bool {
        steps.fits(&steps.widest_frame(rank))
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let output = call.runtime.output::<f32>(x.shape(), |y| {
            let bound = call.steps.bind(call.operands, x.shape(), &call.steps.widest_frame(x.rank()))?;
            let (rows, cols) = (bound.dims[1], bound.dims[2]);
            for (item, (x, y)) in elements::<f32>(x)?.chunks(rows * cols).zip(y.chunks_mut(rows * cols)).enumerate() {
                on!(call, Routines::new()).map(&bound.of_item(item)?, (x, MatMut::row_major(y, rows, cols)?))?;
            }
            Ok(())
        })?;
        Ok(tvec!(output))
    }
}

/// `DynamicQuantizeLinear`.
#[derive(Debug)]
pub struct Quantize {
    /// tract's own, which gives an answer even if the input is not finite.
    pub original: Box<dyn TypedOp>,
}

impl Operator for Quantize {
    fn name(&self) -> &'static str {
        "Quantize"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (x, mut found) = (&call.inputs[0], None);
        let bytes = call.runtime.output::<u8>(x.shape(), |y| {
            found = on!(call, Routines::new()).quantize_dynamic((elements::<f32>(x)?, y)).ok();
            Ok(())
        })?;
        match found {
            Some((scale, zero_point)) => Ok(tvec!(bytes, tensor0(scale).into(), tensor0(zero_point as u8).into())),
            None => self.original.eval(&EvalContext::out_of_plan(), tvec!(x.clone())),
        }
    }

    fn routines(&self, _: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        vec![(Operation::Quantize, DataType::U8)]
    }
}

/// Copies a view into a dense tensor that has an axis for each of its factors.
#[derive(Debug)]
pub struct Rearrange {
    /// The view, with as few axes as it can have, and at least two.
    input: Layout,
}

impl Rearrange {
    /// For a view that is not in order.
    pub fn new(view: &Layout) -> Self {
        Self { input: view.merged() }
    }

    fn copy<T: Datum + Element>(&self, mut call: Call<'_>) -> TractResult<TValue> {
        let x = &call.inputs[0];
        let (dims, strides) = (self.input.dims(x), self.input.strides(x));
        let outer = dims.len() - 2;
        let columns = Shape::strided(dims[outer], dims[outer + 1], strides[outer], strides[outer + 1]).transposed();
        call.runtime.output::<T>(&self.input.factors().map(|factor| factor.len_in(x)).collect::<TVec<_>>(), |y| {
            let matrices = y.chunks_mut(columns.rows * columns.cols);
            for (index, y) in tract_ndarray::indices(&dims[..outer]).into_iter().zip(matrices) {
                let start: usize = (0..outer).map(|axis| index[axis] * strides[axis] as usize).sum();
                on!(call, Routines::new()).transpose(MatRef::new(&elements::<T>(x)?[start..], columns)?, y)?;
            }
            Ok(())
        })
    }
}

impl Operator for Rearrange {
    fn name(&self) -> &'static str {
        "Rearrange"
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        Ok(tvec!(match call.inputs[0].datum_type() {
            DatumType::U8 => self.copy::<u8>(call)?,
            DatumType::I8 => self.copy::<i8>(call)?,
            DatumType::I32 => self.copy::<i32>(call)?,
            _ => self.copy::<f32>(call)?,
        }))
    }

    fn routines(&self, inputs: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        vec![(Operation::Copy, if inputs[0].datum_type().size_of() == 1 { DataType::U8 } else { DataType::F32 })]
    }
}
