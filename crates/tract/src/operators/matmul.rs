//! Batches of products whose two sides both vary.

use millstone::{Product, TensorMut};
use tract_onnx::tract_core::internal::*;

use super::{Call, Operator, Steps, on};
use crate::layout::Layout;

/// Both sides and the output have the same batch axes, along which either side may broadcast.
#[derive(Clone, Debug)]
pub struct MatMul {
    pub sides: [Layout; 2],
}

impl MatMul {
    pub const MAX_BATCH_AXES: usize = 6;

    pub fn output_shape(&self, a: &Tensor, b: &Tensor) -> TVec<usize> {
        let [left, right] = &self.sides;
        let cols = left.0.len() - 1;
        let is_right = |axis: usize| axis == cols || axis < cols - 1 && left.0[axis].is_empty();
        (0..=cols).map(|axis| if is_right(axis) { right.len(axis, b) } else { left.len(axis, a) }).collect()
    }
}

impl Operator for MatMul {
    fn name(&self) -> &'static str {
        "MatMul"
    }

    fn accepts(&self, _: &Steps, _: usize) -> bool {
        true
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (a, b) = (&call.inputs[0], &call.inputs[1]);
        let shape = self.output_shape(a, b);
        let output = call.runtime.output::<f32>(&shape, |c| {
            let frame: TVec<_> = (0..shape.len()).map(|axis| axis..axis + 1).collect();
            call.steps.bind(call.operands, &shape, &frame)?.of_batch(|steps| {
                let (a, b, c) = (self.sides[0].tensor(a)?, self.sides[1].tensor(b)?, TensorMut::new(c, &shape)?);
                Ok(on!(call, Product::new().epilogue(steps)).matmul_batch(a, b, c)?)
            })
        })?;
        Ok(tvec!(output))
    }
}
