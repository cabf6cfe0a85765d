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

/// What is taken of the elements along some axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    /// The square root of the sum of squares.
    L2,
    LogSumExp,
    ArgMax {
        takes_last: bool,
    },
    ArgMin {
        takes_last: bool,
    },
}

/// Several nodes as one, on its way to the lowering. It cannot run before that.
#[derive(Clone, Debug, PartialEq)]
pub enum Composite {
    Norm {
        axes: TVec<usize>,
        epsilon: f32,
        subtracts_mean: bool,
    },
    /// A softmax that gives 0 in place of NaN, as for a query whose keys are all masked.
    SafeSoftmax {
        axes: TVec<usize>,
    },
    Reduce {
        axes: TVec<usize>,
        reduction: Reduction,
    },
}

impl Eq for Composite {}

impl Op for Composite {
    fn name(&self) -> StaticName {
        "Composite".into()
    }

    op_as_typed_op!();
}

impl EvalOp for Composite {
    not_out_of_plan!();
}

impl TypedOp for Composite {
    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        let mut fact = inputs[0].without_value();
        if let Self::Reduce { axes, reduction } = self {
            axes.iter().for_each(|&axis| fact.shape.set(axis, 1.into()));
            if matches!(reduction, Reduction::ArgMax { .. } | Reduction::ArgMin { .. }) {
                fact.datum_type = DatumType::I64;
            }
        }
        Ok(tvec!(fact))
    }

    as_op!();
}
