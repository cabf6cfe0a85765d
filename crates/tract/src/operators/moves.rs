//! Operators whose outputs' lengths depend on the data.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::Downsample;
use tract_onnx::tract_core::ops::array::Slice;

use super::{Operator, elements};
use crate::graph::Assumptions;

/// ONNX's `Slice`, whose starts and ends are the second and third inputs.
#[derive(Debug)]
pub struct SliceAt {
    pub axes: Vec<usize>,
    pub steps: Vec<i64>,
}

impl Operator for SliceAt {
    fn name(&self) -> &str {
        "Slice"
    }

    fn defines_lengths(&self) -> bool {
        true
    }

    fn run(&self, inputs: &[TValue]) -> TractResult<TVec<TValue>> {
        let (starts, ends) = (inputs[1].cast_to::<i64>()?, inputs[2].cast_to::<i64>()?);
        let bounds = elements::<i64>(&starts)?.iter().zip(elements::<i64>(&ends)?);
        let mut x = inputs[0].clone();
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
    fn name(&self) -> &str {
        "Measure"
    }

    fn defines_lengths(&self) -> bool {
        true
    }

    fn run(&self, inputs: &[TValue]) -> TractResult<TVec<TValue>> {
        let list = elements::<i64>(&inputs[0])?.iter().map(|&len| TDim::Val(len)).collect();
        let mut own: Vec<_> = inputs[1].shape().iter().map(TDim::from).collect();
        let shape = self.0(&mut Assumptions::default(), &mut own, list)?;
        let shape = [Ok(0)].into_iter().chain(shape.iter().map(TDim::to_usize)).collect::<Result<Vec<_>, _>>()?;
        Ok(tvec!(Tensor::zero::<u8>(&shape)?.into()))
    }
}
