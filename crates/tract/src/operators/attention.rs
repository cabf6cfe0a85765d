//! Attention, without its matrix of scores.

use millstone::inventory::Operation;
use millstone::{Attention, DataType, Mask, TensorMut, TensorRef};
use tract_onnx::tract_core::internal::*;

use super::{Call, MatMul, Operator, Steps, elements, on};
use crate::layout::Layout;

/// The inputs are the queries, the keys, the values and perhaps a mask to add to the scores.
#[derive(Debug)]
pub struct Attend {
    /// The product of the queries and the keys.
    pub scores: MatMul,
    pub values: Layout,
    pub scale: f32,
    /// Which of the scores' axes the mask has.
    pub mask: Option<Vec<Option<bool>>>,
    /// Whether the output is stored with its queries before its heads, as the next product wants it.
    pub merges_heads: bool,
}

impl Attend {
    pub const MAX_BATCH_AXES: usize = 2;

    /// Turns the output's axes into the stored ones, and back.
    pub fn swap_heads<T>(&self, axes: &mut [T]) {
        if self.merges_heads {
            axes.swap(axes.len() - 3, axes.len() - 2);
        }
    }
}

/// A view whose batch axes are broadcast to these.
fn broadcast<'a>(layout: &Layout, tensor: &'a Tensor, batch: &[usize]) -> TractResult<TensorRef<'a, f32>> {
    let mut dims = layout.dims(tensor);
    dims[..batch.len()].copy_from_slice(batch);
    Ok(TensorRef::strided(elements(tensor)?, &dims, &layout.strides(tensor))?)
}

impl Operator for Attend {
    fn name(&self) -> &'static str {
        "Attention"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (queries, keys, values) = (&call.inputs[0], &call.inputs[1], &call.inputs[2]);
        let scores = self.scores.output_shape(queries, keys);
        let (batch, last) = (&scores[..scores.len() - 2], scores.len() - 1);
        let mut dims = scores.clone();
        dims[last] = self.values.len(last, values);
        let mut stored = dims.clone();
        self.swap_heads(&mut stored);

        let output = call.runtime.output::<f32>(&stored, |output| {
            let mut attention = Attention::new().scale(self.scale);
            if let Some(spans) = &self.mask {
                let len = |(&spans, &len)| if spans == Some(true) { len } else { 1 };
                let dims: TVec<_> = spans.iter().zip(&scores).map(len).collect();
                attention = attention.mask(Mask::additive(TensorRef::new(elements::<f32>(&call.inputs[3])?, &dims)?)?);
            }
            let mut strides = natural_strides(&stored);
            self.swap_heads(&mut strides);
            Ok(on!(call, attention).run(
                broadcast(&self.scores.sides[0], queries, batch)?,
                broadcast(&self.scores.sides[1], keys, batch)?.t(),
                broadcast(&self.values, values, batch)?,
                TensorMut::strided(output, &dims, &strides)?,
            )?)
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, inputs: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        let scores = self.scores.output_shape(&inputs[0], &inputs[1]);
        let last = scores.len() - 1;
        let sizes = [self.scores.sides[0].len(last, &inputs[0]), self.values.len(last, &inputs[2])];
        vec![(Operation::attention(scores[last - 1], scores[last], sizes), DataType::F32)]
    }
}
