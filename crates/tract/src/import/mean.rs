//! `ReduceMean`. ONNX leaves the mean of no integers undefined, and tract divides by zero. Here it is ONNX Runtime's 0.

use tract_onnx::model::ParsingContext;
use tract_onnx::pb::NodeProto;
use tract_onnx::tract_core::ops::cast::cast;
use tract_onnx::tract_core::ops::math;
use tract_onnx::tract_hir::internal::*;

use super::registered::STOCK;

#[derive(Clone, Debug)]
struct Mean {
    stock: Box<dyn InferenceOp>,
    /// Over the same axes.
    sum: Box<dyn InferenceOp>,
}

pub fn build(context: &ParsingContext<'_>, proto: &NodeProto) -> TractResult<(Box<dyn InferenceOp>, Vec<String>)> {
    // The node keeps its operator's name, by which tract tells whether the axes are an attribute or an input.
    let read_as = |operator: &str| STOCK.op_register.0[operator](context, proto).map(|(op, _)| op);
    Ok((Box::new(Mean { stock: read_as("ReduceMean")?, sum: read_as("ReduceSum")? }), Vec::new()))
}

impl Mean {
    fn op_for(&self, inputs: &[TValue]) -> &dyn InferenceOp {
        let has_no_integers = inputs.first().is_some_and(|x| x.len() == 0 && !x.datum_type().is_float());
        if has_no_integers { &*self.sum } else { &*self.stock }
    }
}

impl PartialEq for Mean {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl Eq for Mean {}

impl Op for Mean {
    fn name(&self) -> StaticName {
        self.stock.name()
    }

    not_a_typed_op!();
}

impl EvalOp for Mean {
    fn eval(&self, context: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.op_for(&inputs).eval(context, inputs)
    }

    fn eval_out_of_plan(&self, inputs: TVec<TValue>) -> TractResult<Option<TVec<TValue>>> {
        self.op_for(&inputs).eval_out_of_plan(inputs)
    }
}

impl InferenceOp for Mean {
    fn infer_facts(
        &mut self,
        inputs: TVec<&InferenceFact>,
        outputs: TVec<&InferenceFact>,
        observed: TVec<&InferenceFact>,
    ) -> TractResult<(TVec<InferenceFact>, TVec<InferenceFact>, TVec<InferenceFact>)> {
        self.stock.infer_facts(inputs, outputs, observed)
    }

    fn to_typed(
        &self,
        source: &InferenceModel,
        node: &InferenceNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
    ) -> TractResult<TVec<OutletId>> {
        let x = target.outlet_fact(mapping[&node.inputs[0]])?.without_value();
        if x.datum_type.is_float() || x.shape.volume().as_i64().is_some_and(|volume| volume > 0) {
            return self.stock.to_typed(source, node, target, mapping);
        }
        let sum = self.sum.to_typed(source, node, target, mapping)?[0];
        let sums = target.outlet_fact(sum)?.without_value();
        let name = |part: &str| format!("{}.{part}", node.name);
        // Only a run may tell whether a length is 0, so the graph itself keeps each divisor at 1 or more.
        let one = target.add_const(name("one"), tensor0(1i64).broadcast_into_rank(sums.rank())?)?;
        let mut count = |part: &str, fact: &TypedFact| {
            let volume = tensor0(fact.shape.volume().clone()).broadcast_into_rank(sums.rank())?;
            let volume = target.add_const(name(part), volume)?;
            let volume = target.wire_node(name(&format!("{part}.cast")), cast(DatumType::I64), &[volume])?[0];
            TractResult::Ok(target.wire_node(name(&format!("{part}.max")), math::max(), &[volume, one])?[0])
        };
        let counts = [count("terms", &x)?, count("sums", &sums)?];
        let each = target.wire_node(name("each"), math::div(), &counts)?[0];
        let each = target.wire_node(name("each.max"), math::max(), &[each, one])?;
        let each = target.wire_node(name("each.cast"), cast(sums.datum_type), &each)?[0];
        target.wire_node(name("mean"), math::div(), &[sum, each])
    }

    as_op!();
}
