//! Products with packed weights.

use std::array;
use std::sync::Arc;

use millstone::inventory::Operation;
use millstone::{DataType, Element, Grouped, MatMut, PackedWeights, Precision, Product, Projection, Quantization};
use tract_onnx::tract_core::internal::*;

use super::runtime::elements_mut;
use super::steps::Frame;
use super::{Call, Operator, Steps, elements, on};
use crate::layout::Layout;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Floats(Precision),
    /// On 8-bit activations, whose zero points and scales are the next two inputs. An 8-bit output has a scale and a
    /// zero point too.
    Integers {
        output: DatumType,
        quantization: Option<(f32, i32)>,
    },
}

/// The output has an axis for each factor of the tokens, and one for the features.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Tokens by depth.
    pub input: Layout,
    pub weights: Arc<PackedWeights>,
    pub arithmetic: Arithmetic,
}

fn frame(rank: usize) -> Frame<3> {
    [0..0, 0..rank - 1, rank - 1..rank]
}

impl Linear {
    fn output_shape(&self, x: &Tensor) -> TVec<usize> {
        self.input.0[0].iter().map(|factor| factor.len_in(x)).chain([self.weights.features()]).collect()
    }

    fn multiply<X: Datum + Element, Y: Datum + Element<Epilogue = f32>>(
        &self,
        mut call: Call<'_>,
        product: Product<'_>,
    ) -> TractResult<TValue> {
        let (x, shape) = (&call.inputs[0], self.output_shape(&call.inputs[0]));
        call.runtime.output::<Y>(&shape, |y| {
            let bound = call.steps.bind(call.operands, &shape, &frame(shape.len()))?;
            let (steps, y) = (bound.of_item(0)?, MatMut::row_major(y, bound.dims[1], bound.dims[2])?);
            Ok(on!(call, product.epilogue(&steps)).linear(self.input.matrix::<X>(x)?, &self.weights, y)?)
        })
    }

    fn multiply_bytes<Y>(&self, call: Call<'_>, product: Product<'_>) -> TractResult<TValue>
    where
        Y: Datum + Element<Epilogue = f32>,
    {
        let (zero_point, scales) = (call.inputs[1].cast_to_scalar::<i32>()?, elements(&call.inputs[2])?);
        let zero_points = [zero_point];
        let product = product.input_quantization(Quantization { scales, zero_points: &zero_points });
        match call.inputs[0].datum_type() {
            DatumType::I8 => self.multiply::<i8, Y>(call, product),
            _ => self.multiply::<u8, Y>(call, product),
        }
    }
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        "Linear"
    }

    fn accepts(&self, steps: &Steps, rank: usize) -> bool {
        steps.fits(&frame(rank))
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let product = Product::new();
        Ok(tvec!(match self.arithmetic {
            Arithmetic::Floats(precision) => self.multiply::<f32, f32>(call, product.precision(precision))?,
            Arithmetic::Integers { output, quantization } => match (output, quantization) {
                (DatumType::I8, Some((scale, zero))) =>
                    self.multiply_bytes::<i8>(call, product.output_quantization(scale, zero))?,
                (_, Some((scale, zero))) =>
                    self.multiply_bytes::<u8>(call, product.output_quantization(scale, zero))?,
                (DatumType::I32, None) => self.multiply_bytes::<i32>(call, product)?,
                (_, None) => self.multiply_bytes::<f32>(call, product)?,
            },
        }))
    }
}

/// Two or three float products of one input, each with its steps. Their operands follow the input, in order.
#[derive(Debug)]
pub struct Projections {
    pub members: Vec<(Linear, Steps)>,
    pub precision: Precision,
}

impl Projections {
    pub const MAX_MEMBERS: usize = 3;

    fn project<const N: usize>(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (x, mut operands) = (&call.inputs[0], &call.inputs[1..]);
        let outputs = self.members.iter().map(|(linear, _)| call.runtime.unwritten::<f32>(&linear.output_shape(x)));
        let mut outputs = outputs.collect::<TractResult<TVec<_>>>()?;
        if x.len() > 0 {
            let (mut epilogues, mut matrices) = (TVec::new(), TVec::new());
            for ((_, steps), y) in self.members.iter().zip(&mut outputs) {
                let own = operands.split_off(..steps.operands()).context("a projection lacks its operands")?;
                let bound = steps.bind(own, y.shape(), &frame(y.rank()))?;
                epilogues.push(bound.of_item(0)?);
                matrices.push(MatMut::row_major(elements_mut::<f32>(y)?, bound.dims[1], bound.dims[2])?);
            }
            let projections: [_; N] = array::from_fn(|index| {
                Projection::new(&self.members[index].0.weights, matrices.remove(0)).epilogue(&epilogues[index])
            });
            let x = self.members[0].0.input.matrix::<f32>(x)?;
            on!(call, Grouped::new().precision(self.precision)).linear(x, projections)?;
        }
        Ok(outputs.into_iter().map(TValue::from).collect())
    }
}

impl Operator for Projections {
    fn name(&self) -> &'static str {
        "Projections"
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        match self.members.len() {
            Self::MAX_MEMBERS => self.project::<{ Self::MAX_MEMBERS }>(call),
            _ => self.project::<2>(call),
        }
    }

    fn routines(&self, _: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        self.members.iter().flat_map(|(_, steps)| steps.routines()).collect()
    }
}
