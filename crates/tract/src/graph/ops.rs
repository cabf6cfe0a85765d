//! The operators that a graph has besides tract's.

use tract_onnx::tract_core::internal::*;

/// The same elements in this shape. Unlike tract's own, it needs no proof that the volumes agree, and checks as it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reshape(pub TVec<TDim>);

impl Op for Reshape {
    fn name(&self) -> StaticName {
        "Reshape".into()
    }

    op_as_typed_op!();
}

impl EvalOp for Reshape {
    op_out_of_plan!();

    fn eval(&self, context: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let len = |len: &TDim| Ok(usize::try_from(len.eval_to_i64(context.symbols)?)?);
        let shape = self.0.iter().map(len).collect::<TractResult<TVec<_>>>()?;
        Ok(tvec!(inputs.remove(0).into_tensor().into_shape(&shape)?.into()))
    }
}

impl TypedOp for Reshape {
    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(inputs[0].datum_type.fact(&self.0)))
    }

    fn set_symbols(
        &self,
        _: &TypedModel,
        node: &TypedNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
        values: &HashMap<Symbol, TDim>,
    ) -> TractResult<TVec<OutletId>> {
        let shape = self.0.iter().map(|len| len.substitute_all(values)).collect::<TractResult<_>>()?;
        target.wire_node(&node.name, Self(shape), &[mapping[&node.inputs[0]]])
    }

    as_op!();
}

/// Its first input. The others are only there to be computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct First;

impl Op for First {
    fn name(&self) -> StaticName {
        "First".into()
    }

    op_as_typed_op!();
}

impl EvalOp for First {
    op_out_of_plan!();

    fn eval(&self, _: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        inputs.truncate(1);
        Ok(inputs)
    }
}

impl TypedOp for First {
    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(inputs[0].without_value()))
    }

    as_op!();
}
