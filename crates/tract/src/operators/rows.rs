//! Operators on whole rows. An output has its input's shape, and its last axes make a row.

use millstone::inventory::Operation;
use millstone::{DataType, MatMut, Norm, Routines};
use tract_onnx::tract_core::internal::*;

use super::{Binary, Call, Operator, Stage, Steps, elements, on};
use crate::layout::Layout;

#[derive(Debug)]
pub struct Softmax {
    /// Rows by columns, in order.
    pub input: Layout,
    pub log: bool,
    /// Whether it gives 0 in place of NaN.
    pub is_safe: bool,
}

pub fn zero_nans(values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = if value.is_nan() { 0.0 } else { *value });
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        "Softmax"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let output = call.runtime.output::<f32>(x.shape(), |y| {
            let (routines, io) = (on!(call, Routines::new()), (self.input.matrix::<f32>(x)?, &mut *y));
            if self.log { routines.log_softmax(io) } else { routines.softmax(io) }?;
            if self.is_safe {
                zero_nans(y);
            }
            Ok(())
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, _: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        vec![(if self.log { Operation::LogSoftmax } else { Operation::Softmax }, DataType::F32)]
    }
}

/// A layer norm or an RMS norm. Its steps are its scale and its bias.
#[derive(Debug)]
pub struct Normalize {
    /// Rows by columns, in order.
    pub input: Layout,
    pub epsilon: f32,
    pub subtracts_mean: bool,
}

impl Normalize {
    /// What a stage does, if its operand has one value for each column.
    fn per_column(&self, stage: &Stage) -> Option<Binary> {
        let Stage::Tensor { binary, spans } = stage else { return None };
        let all_are = |axis: usize, kind| self.input.0[axis].iter().all(|factor| spans[factor.axis] == Some(kind));
        (all_are(0, false) && all_are(1, true)).then_some(*binary)
    }
}

impl Operator for Normalize {
    fn name(&self) -> &'static str {
        if self.subtracts_mean { "LayerNorm" } else { "RmsNorm" }
    }

    fn accepts(&self, steps: &Steps, _: usize) -> bool {
        let binaries: Vec<_> = steps.0.iter().map(|stage| self.per_column(stage)).collect();
        matches!(binaries[..], [Some(Binary::Mul | Binary::Add)] | [Some(Binary::Mul), Some(Binary::Add)])
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let mut norm = Norm::new(self.epsilon);
        for (stage, operand) in call.steps.0.iter().zip(call.operands) {
            norm = match stage {
                Stage::Tensor { binary: Binary::Mul, .. } => norm.scale(elements(operand)?),
                _ => norm.bias(elements(operand)?),
            };
        }
        let x = &call.inputs[0];
        let output = call.runtime.output::<f32>(x.shape(), |y| {
            let (routines, x) = (on!(call, Routines::new()), self.input.matrix::<f32>(x)?);
            let io = (x, MatMut::row_major(y, x.shape().rows, x.shape().cols)?);
            Ok(if self.subtracts_mean { routines.layer_norm(norm, io) } else { routines.rms_norm(norm, io) }?)
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, _: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        vec![(if self.subtracts_mean { Operation::LayerNorm } else { Operation::RmsNorm }, DataType::F32)]
    }
}
