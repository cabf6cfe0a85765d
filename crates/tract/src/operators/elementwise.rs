//! Operators that take each element on its own.

use millstone::inventory::Operation;
use millstone::{DataType, Element, MatMut, Quantization, Routines};
use tract_ndarray::{ArrayViewD, ArrayViewMutD, Zip};
use tract_onnx::tract_core::internal::*;

use super::steps::{Spans, spanned};
use super::{Call, Operator, Steps, elements, on};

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

/// `QuantizeLinear`. The second and third inputs are one scale and one zero point, which has the output's type.
#[derive(Debug)]
pub struct Quantize;

impl Quantize {
    fn round<T: Datum + Element>(mut call: Call<'_>) -> TractResult<TValue> {
        let (x, scales, zero_points) =
            (&call.inputs[0], elements(&call.inputs[1])?, &[call.inputs[2].cast_to_scalar()?]);
        call.runtime.output::<T>(x.shape(), |y| {
            Ok(on!(call, Routines::new()).quantize(Quantization { scales, zero_points }, (elements::<f32>(x)?, y))?)
        })
    }
}

impl Operator for Quantize {
    fn name(&self) -> &'static str {
        "Quantize"
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let is_signed = call.inputs[2].datum_type() == DatumType::I8;
        Ok(tvec!(if is_signed { Self::round::<i8>(call) } else { Self::round::<u8>(call) }?))
    }
}

/// `DynamicQuantizeLinear`.
#[derive(Debug)]
pub struct QuantizeDynamic {
    /// tract's own, which gives an answer even if the input is not finite.
    pub original: Box<dyn TypedOp>,
}

impl Operator for QuantizeDynamic {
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

/// `Where` with a constant on one side. The second input is the condition, in the order of the first.
#[derive(Clone, Debug)]
pub struct Fill {
    pub value: f32,
    /// The condition under which an element is replaced.
    pub when: bool,
    /// Which of the input's axes the condition has.
    pub spans: Spans,
}

impl Operator for Fill {
    fn name(&self) -> &'static str {
        "Fill"
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let output = call.runtime.output::<f32>(x.shape(), |y| {
            let conditions = ArrayViewD::from_shape(&*spanned(&self.spans, x.shape()), elements(&call.inputs[1])?)?;
            Zip::from(ArrayViewMutD::from_shape(x.shape(), y)?)
                .and(x.to_plain_array_view()?)
                .and_broadcast(conditions)
                .for_each(|y, &x, &condition: &bool| *y = if condition == self.when { self.value } else { x });
            Ok(())
        })?;
        Ok(tvec!(output))
    }
}
