//! Keeps a model's outputs apart while tract's own loader translates it.

use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_hir::internal::*;

use crate::graph::append;

/// An operator that reads or makes a model's output. If tract finds that it does nothing, its input and its output would
/// become one value, with only one of their names.
#[derive(Clone, Debug)]
pub struct KeepsNames(pub Box<dyn InferenceOp>);

impl PartialEq for KeepsNames {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl Eq for KeepsNames {}

impl Op for KeepsNames {
    fn name(&self) -> StaticName {
        self.0.name()
    }

    not_a_typed_op!();
}

impl EvalOp for KeepsNames {
    fn eval(&self, context: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.0.eval(context, inputs)
    }

    fn eval_out_of_plan(&self, inputs: TVec<TValue>) -> TractResult<Option<TVec<TValue>>> {
        self.0.eval_out_of_plan(inputs)
    }
}

impl InferenceOp for KeepsNames {
    fn infer_facts(
        &mut self,
        inputs: TVec<&InferenceFact>,
        outputs: TVec<&InferenceFact>,
        observed: TVec<&InferenceFact>,
    ) -> TractResult<(TVec<InferenceFact>, TVec<InferenceFact>, TVec<InferenceFact>)> {
        self.0.infer_facts(inputs, outputs, observed)
    }

    fn nboutputs(&self) -> TractResult<usize> {
        self.0.nboutputs()
    }

    fn to_typed(
        &self,
        source: &InferenceModel,
        node: &InferenceNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
    ) -> TractResult<TVec<OutletId>> {
        let (earlier, mut outputs) = (target.nodes.len(), self.0.to_typed(source, node, target, mapping)?);
        for output in outputs.iter_mut().filter(|output| output.node < earlier) {
            let (name, fact) = (target.unique_name(&node.name).into_owned(), target.outlet_fact(*output)?.clone());
            *output = append(target, name, Box::new(Identity), &[*output], tvec!(fact))?[0];
        }
        Ok(outputs)
    }

    as_op!();
}
