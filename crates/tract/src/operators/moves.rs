//! Operators that only copy elements, or count them.

use millstone::inventory::Operation;
use millstone::{DataType, Element, MatRef, Routines, Shape};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::Downsample;
use tract_onnx::tract_core::ops::array::Slice;

use super::{Call, Operator, Steps, elements, on};
use crate::graph::Assumptions;
use crate::layout::Layout;

/// What a [`Rearrange`] gives, for a tensor of any type.
pub fn rearranged(tensor: &Tensor, view: &Layout) -> TractResult<Tensor> {
    let factors = view.split();
    let (dims, order) = (factors.dims(tensor), factors.stored_order());
    let stored: Vec<usize> = order.iter().map(|&axis| dims[axis]).collect();
    let mut inverse: Vec<usize> = (0..order.len()).collect();
    inverse.sort_by_key(|&axis| order[axis]);
    tensor.clone().into_shape(&stored)?.permute_axes(&inverse)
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
            DatumType::F32 => self.copy::<f32>(call)?,
            _ => rearranged(&call.inputs[0], &self.input)?.into(),
        }))
    }

    fn routines(&self, inputs: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        vec![(Operation::Copy, if inputs[0].datum_type().size_of() == 1 { DataType::U8 } else { DataType::F32 })]
    }
}

/// ONNX's `Slice`, whose starts and ends are the second and third inputs.
#[derive(Debug)]
pub struct SliceAt {
    pub axes: Vec<usize>,
    pub steps: Vec<i64>,
}

impl Operator for SliceAt {
    fn name(&self) -> &'static str {
        "Slice"
    }

    fn defines_lengths(&self) -> bool {
        true
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (starts, ends) = (call.inputs[1].cast_to::<i64>()?, call.inputs[2].cast_to::<i64>()?);
        let bounds = elements::<i64>(&starts)?.iter().zip(elements::<i64>(&ends)?);
        let mut x = call.inputs[0].clone();
        for ((&axis, &step), (&start, &end)) in self.axes.iter().zip(&self.steps).zip(bounds) {
            let bounds = [start, end].map(TDim::Val);
            let (start, end) = Assumptions::default().slice(&bounds, step, &x.shape()[axis].into());
            let context = EvalContext::out_of_plan();
            let part = Slice { axis, start, end }.eval(&context, tvec!(x))?;
            x = Downsample::new(axis, step as isize, 0).eval(&context, part)?.remove(0);
        }
        Ok(tvec!(x))
    }
}

/// An output's shape, from that of an input and the list that a node is given.
pub type ResolveShape = fn(&mut Assumptions, &mut [TDim], Vec<TDim>) -> TractResult<Vec<TDim>>;

/// Tells tract the lengths of a shape that depends on the data, as those of an empty tensor, after its first axis.
/// Its inputs are the list, and the tensor that the list applies to.
#[derive(Debug)]
pub struct Measure(pub ResolveShape);

impl Operator for Measure {
    fn name(&self) -> &'static str {
        "Measure"
    }

    fn defines_lengths(&self) -> bool {
        true
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let list = elements::<i64>(&call.inputs[0])?.iter().map(|&len| TDim::Val(len)).collect();
        let mut own: Vec<_> = call.inputs[1].shape().iter().map(TDim::from).collect();
        let shape = self.0(&mut Assumptions::default(), &mut own, list)?;
        let shape = [Ok(0)].into_iter().chain(shape.iter().map(TDim::to_usize)).collect::<Result<Vec<_>, _>>()?;
        Ok(tvec!(Tensor::zero::<u8>(&shape)?.into()))
    }
}
