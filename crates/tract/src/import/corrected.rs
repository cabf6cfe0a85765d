//! An operator of tract's own loader, with corrections to how it is wired.

use tract_onnx::tract_core::ops::cast::cast;
use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_hir::internal::*;

use crate::graph::append;

#[derive(Clone, Debug)]
pub struct Corrected {
    pub op: Box<dyn InferenceOp>,
    /// It reads or makes a model's output. If tract finds that it does nothing, its input and its output would become
    /// one value, with only one of their names.
    pub keeps_names: bool,
    /// tract holds what is cast to `i64` as lengths, and takes their remainders as if none were negative.
    pub needs_signs: bool,
}

fn cast_to(model: &mut TypedModel, name: &str, x: OutletId, to: DatumType) -> TractResult<OutletId> {
    Ok(model.wire_node(model.unique_name(format!("{name}.cast")).into_owned(), cast(to), &[x])?[0])
}

impl PartialEq for Corrected {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl Eq for Corrected {}

impl Op for Corrected {
    fn name(&self) -> StaticName {
        self.op.name()
    }

    not_a_typed_op!();
}

impl EvalOp for Corrected {
    fn eval(&self, context: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.op.eval(context, inputs)
    }

    fn eval_out_of_plan(&self, inputs: TVec<TValue>) -> TractResult<Option<TVec<TValue>>> {
        self.op.eval_out_of_plan(inputs)
    }
}

impl InferenceOp for Corrected {
    fn infer_facts(
        &mut self,
        inputs: TVec<&InferenceFact>,
        outputs: TVec<&InferenceFact>,
        observed: TVec<&InferenceFact>,
    ) -> TractResult<(TVec<InferenceFact>, TVec<InferenceFact>, TVec<InferenceFact>)> {
        self.op.infer_facts(inputs, outputs, observed)
    }

    fn nboutputs(&self) -> TractResult<usize> {
        self.op.nboutputs()
    }

    fn to_typed(
        &self,
        source: &InferenceModel,
        node: &InferenceNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
    ) -> TractResult<TVec<OutletId>> {
        let mut inputs = HashMap::from_iter(node.inputs.iter().map(|&input| (input, mapping[&input])));
        let facts = inputs.values().map(|&input| target.outlet_fact(input)).collect::<TractResult<Vec<_>>>()?;
        let as_integers = self.needs_signs
            && facts.iter().any(|fact| fact.datum_type == DatumType::TDim)
            && facts.iter().any(|fact| fact.konst.is_none());
        for input in inputs.values_mut().filter(|_| as_integers) {
            *input = cast_to(target, &node.name, *input, DatumType::I64)?;
        }
        let mut expected = node.clone();
        if as_integers {
            expected.outputs[0].fact.datum_type = DatumType::I64.into();
        }
        let (earlier, mut outputs) = (target.nodes.len(), self.op.to_typed(source, &expected, target, &inputs)?);
        if as_integers {
            outputs[0] = cast_to(target, &node.name, outputs[0], DatumType::TDim)?;
        }
        for output in outputs.iter_mut().filter(|output| self.keeps_names && output.node < earlier) {
            let (name, fact) = (target.unique_name(&node.name).into_owned(), target.outlet_fact(*output)?.clone());
            *output = append(target, name, Box::new(Identity), &[*output], tvec!(fact))?[0];
        }
        Ok(outputs)
    }

    as_op!();
}
