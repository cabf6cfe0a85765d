//! Convolution and pooling. Inputs are views with channels last, and outputs are stored so.

use millstone::inventory::Operation;
use millstone::{Channels, DataType, Filters, Pooling, Product, TensorMut, Window};
use tract_onnx::tract_core::internal::*;

use super::steps::Frame;
use super::{Call, Operator, Steps, on};
use crate::layout::Layout;

#[derive(Debug)]
pub struct Convolve {
    pub input: Layout,
    pub filters: Filters,
    pub is_depthwise: bool,
}

fn frame(rank: usize) -> Frame<3> {
    [0..1, 1..rank - 1, rank - 1..rank]
}

impl Operator for Convolve {
    fn name(&self) -> &'static str {
        "Conv"
    }

    fn accepts(&self, steps: &Steps, rank: usize) -> bool {
        steps.fits(&frame(rank))
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let shape = self.filters.output_dims(&self.input.dims(x))?;
        let output = call.runtime.output::<f32>(&shape, |y| {
            call.steps.bind(call.operands, &shape, &frame(shape.len()))?.of_batch(|steps| {
                let (x, y) = (self.input.tensor::<f32>(x)?, TensorMut::new(y, &shape)?);
                Ok(on!(call, Product::new().epilogue(steps)).convolve(x, &self.filters, y)?)
            })
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, _: &[TValue], steps: &Steps) -> Vec<(Operation, DataType)> {
        self.is_depthwise.then_some((Operation::Depthwise, DataType::F32)).into_iter().chain(steps.routines()).collect()
    }
}

/// What is taken of each window.
#[derive(Debug)]
pub enum Pooled {
    Max { size: TVec<usize>, window: Window, ceil: bool },
    Mean { size: TVec<usize>, window: Window, ceil: bool, counts_padding: bool },
    GlobalMean,
}

impl Pooled {
    pub fn pooling<'a>(&self) -> Pooling<'a> {
        match self {
            Self::Max { size, window, ceil } => Pooling::max(size, *window).ceil_mode(*ceil),
            Self::Mean { size, window, ceil, counts_padding } => {
                Pooling::average(size, *window).ceil_mode(*ceil).count_padding(*counts_padding)
            }
            Self::GlobalMean => Pooling::global_average(Channels::Last),
        }
    }
}

#[derive(Debug)]
pub struct Pool {
    pub input: Layout,
    pub pooled: Pooled,
}

impl Operator for Pool {
    fn name(&self) -> &'static str {
        "Pool"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (x, pooling) = (&call.inputs[0], self.pooled.pooling());
        let shape = pooling.output_dims(&self.input.dims(x))?;
        let output = call.runtime.output::<f32>(&shape, |y| {
            Ok(on!(call, pooling).run(self.input.tensor::<f32>(x)?, TensorMut::new(y, &shape)?)?)
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, _: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        let is_max = matches!(self.pooled, Pooled::Max { .. });
        vec![(if is_max { Operation::MaxPool } else { Operation::AveragePool }, DataType::F32)]
    }
}
