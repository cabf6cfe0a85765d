//! Products whose tokens are routed to experts.

use anyhow::Result;
use itertools::Itertools;
use millstone::{Format, Grouped, MatMut, Operand, PackedWeights, Projection, Routes, Step};
use serde::Deserialize;

use crate::tensors::{Output, Tensors};

#[derive(Deserialize)]
pub struct Call {
    x: String,
    weights: String,
    /// A row for each expert assignment.
    bias: Option<String>,
    experts: Vec<u32>,
    per_token: usize,
}

impl Call {
    pub fn run<T: Output>(&self, tensors: &Tensors<'_>, y: MatMut<'_, T>) -> Result<()> {
        let (stack, format) = (tensors.0.tensor(&self.weights)?, T::TYPE.name().parse::<Format>()?);
        let [count, features, depth] = stack.shape().try_into()?;
        let bytes = features * depth * size_of::<T>();
        let pack = |index| PackedWeights::from_bytes(format, &stack.data()[index * bytes..][..bytes], features, depth);
        let experts: Vec<_> = (0..count).map(pack).try_collect()?;
        let bias = self.bias.as_ref().map(|name| tensors.load::<f32>(name)).transpose()?;
        let steps: Vec<_> = bias.iter().map(|bias| bias.matrix().map(Operand::Matrix).map(Step::Add)).try_collect()?;
        let (x, routes) = (tensors.load::<T>(&self.x)?, Routes::new(&self.experts, self.per_token));
        Ok(Grouped::new().routed(x.matrix()?, routes, [Projection::experts(&experts, y).epilogue(&steps)])?)
    }
}
