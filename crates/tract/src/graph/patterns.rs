//! Better ways to a value, among tract's own operators.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Pad, PadMode};
use tract_onnx::tract_core::ops::binary::TypedBinOp;
use tract_onnx::tract_core::ops::cast::Cast;
use tract_onnx::tract_core::ops::cnn::{Conv, PaddingSpec};
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::math;
use tract_onnx::tract_core::ops::nn::{DataFormat, Reduce, Reducer};

use super::Graph;

impl Graph {
    /// Another value that is equal to the node's output, if there is a better way to it.
    pub(super) fn rewrite(
        &mut self,
        op: &dyn TypedOp,
        inputs: &[OutletId],
        output: &TypedFact,
    ) -> TractResult<Option<OutletId>> {
        rule_if!(self.finds_patterns);
        if let Some(einsum) = op.downcast_ref::<EinSum>() {
            return self.decompose(einsum, inputs);
        }
        if let Some(reduce) = op.downcast_ref::<Reduce>() {
            // The reductions that take the place of tract's have no other integers.
            use DatumType::{I16, U16, U32, U64};
            rule_if!(matches!(self.fact(inputs[0]).datum_type, I16 | U16 | U32 | U64));
            let wide = self.cast(inputs[0], DatumType::I64)?;
            let y = self.add(reduce.clone(), &[wide])?;
            return self.cast(y, output.datum_type).map(Some);
        }
        rule_if!(output.datum_type == DatumType::F32 && inputs.iter().all(|&input| self.fact(input).is_plain()));
        if let Some(convolution) = op.downcast_ref::<Conv>() {
            return self.absorb_padding(convolution, inputs);
        }
        rule_if!(op.downcast_ref::<TypedBinOp>().is_some_and(|op| op.0.is::<math::Div>()));
        self.mean(inputs[0], inputs[1])
    }

    /// A sum over its count, which may be symbolic.
    fn mean(&mut self, sum: OutletId, mut divisor: OutletId) -> TractResult<Option<OutletId>> {
        rule_if_let!(Some((Reduce { axes, reducer: Reducer::Sum }, &[x])) = self.producer(sum));
        let (count, fact): (TDim, _) =
            (axes.iter().map(|&axis| &self.fact(x).shape[axis]).product(), self.fact(divisor));
        rule_if!(fact.shape.volume().is_one());
        let number = fact.konst.as_ref().and_then(|tensor| tensor.cast_to_scalar::<f32>().ok());
        let is_number = count.as_i64().is_some_and(|count| number == Some(count as f32));
        while let Some((_, inputs)) = self.producer::<AxisOp>(divisor) {
            divisor = inputs[0];
        }
        let lengths = self.producer::<Cast>(divisor).and_then(|(_, inputs)| self.lengths(inputs[0]));
        rule_if!(is_number || lengths.is_some_and(|lengths| lengths.first() == Some(&count)));
        self.add(Reduce { axes: axes.clone(), reducer: Reducer::Mean }, &[x]).map(Some)
    }

    /// Has a convolution add the zeros that a `Pad` would, which saves a copy of its image.
    fn absorb_padding(&mut self, op: &Conv, inputs: &[OutletId]) -> TractResult<Option<OutletId>> {
        rule_if_let!(Some((Pad { pads, mode: PadMode::Constant(fill) }, image)) = self.producer(inputs[0]));
        rule_if!(op.pool_spec.data_format == DataFormat::NCHW && pads[..2] == [(0, 0); 2] && fill.is_zero()?);
        let (mut before, mut after): (TVec<_>, TVec<_>) = pads[2..].iter().copied().unzip();
        match &op.pool_spec.padding {
            PaddingSpec::Valid => {}
            PaddingSpec::Explicit(own_before, own_after) => {
                let own = own_before.iter().chain(own_after);
                before.iter_mut().chain(&mut after).zip(own).for_each(|(pad, own)| *pad += own);
            }
            _ => return Ok(None),
        }
        let (mut op, inputs) = (op.clone(), [image, &inputs[1..]].concat());
        op.pool_spec.padding = PaddingSpec::Explicit(before, after);
        self.add(op, &inputs).map(Some)
    }
}
