//! Our translations as operators of tract's own loader, for programs that build their models with that.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use tract_onnx::Onnx;
use tract_onnx::model::ParsingContext;
use tract_onnx::pb::{ModelProto, NodeProto};
use tract_onnx::tract_hir::internal::*;

use super::corrected::Corrected;
use super::half::Widening;
use super::node::Node;
use super::{check_operator, mean, stock, translation};
use crate::graph::{Assumptions, Graph, replay};

/// Those that tract misreads. What their translations assume of symbolic lengths is checked as their nodes run.
const MISREAD: &[&str] = &[
    "Attention",
    "AveragePool",
    "BitShift",
    "ConstantOfShape",
    "Conv",
    "ConvTranspose",
    "GroupQueryAttention",
    "MatMulNBits",
    "MaxPool",
    "MultiHeadAttention",
    "RotaryEmbedding",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    "Slice",
];

pub static STOCK: LazyLock<Onnx> = LazyLock::new(tract_onnx::onnx);

pub fn register(onnx: &mut Onnx) {
    onnx.op_register.0.values_mut().for_each(|builder| *builder = build);
}

fn build(context: &ParsingContext<'_>, proto: &NodeProto) -> TractResult<(Box<dyn InferenceOp>, Vec<String>)> {
    let is_early_resize = proto.op_type == "Resize" && context.onnx_operator_set_version <= 10;
    let (op, captured) = if MISREAD.contains(&&*proto.op_type)
        || is_early_resize
        || stock::ignored_attribute(proto).is_some()
    {
        check_operator(context, proto)?;
        (expand(Registered { proto: Arc::new(proto.clone()), version: context.onnx_operator_set_version }), Vec::new())
    } else if proto.op_type == "ReduceMean" {
        mean::build(context, proto)?
    } else {
        STOCK.op_register.0[&proto.op_type](context, proto)?
    };
    let outputs = context.model.graph.iter().flat_map(|graph| &graph.output);
    let keeps_names =
        outputs.into_iter().any(|output| proto.input.iter().chain(&proto.output).any(|name| *name == output.name));
    let needs_signs = proto.op_type == "Mod";
    Ok((if keeps_names || needs_signs { Box::new(Corrected { op, keeps_names, needs_signs }) } else { op }, captured))
}

#[derive(Clone, Debug)]
struct Registered {
    proto: Arc<NodeProto>,
    version: i64,
}

impl Registered {
    /// The inputs whose values the outputs' shapes depend on.
    fn parameters(&self, inputs: usize) -> std::ops::Range<usize> {
        match &*self.proto.op_type {
            "ConstantOfShape" => 0..inputs,
            "Resize" | "Slice" => 1..inputs,
            _ => 0..0,
        }
    }

    /// A model of this node alone.
    fn translate(&self, symbols: SymbolScope, facts: &[TypedFact]) -> TractResult<TypedModel> {
        let assumptions = Assumptions::new(symbols.all_symbols().into_iter().collect(), None);
        let (mut graph, mut values) = (Graph::new(symbols, assumptions).without_patterns(), Vec::new());
        for (slot, fact) in facts.iter().enumerate() {
            let source = graph.input(&format!("input {slot}"), fact.without_value())?;
            let value = fact.konst.clone().filter(|_| self.parameters(facts.len()).contains(&slot));
            values.push(value.map_or(Ok(source), |value| graph.constant(value))?);
        }
        let mut values = values.into_iter();
        let inputs = self.proto.input.iter().map(|name| if name.is_empty() { None } else { values.next() }).collect();
        let context = ParsingContext {
            onnx_operator_set_version: self.version,
            framework: &STOCK,
            model: &ModelProto::default(),
            parent_graphs: Vec::new(),
            model_dir: None,
            template: InferenceModel::default(),
        };
        let mut node =
            Node { proto: &self.proto, inputs, graph: &mut graph, context: &context, scope: &HashMap::new() };
        graph.model.outputs = Widening::default().translate(&mut node, translation(&self.proto.op_type))?.into_vec();
        Ok(graph.model)
    }

    /// Tells the solver what the outputs are. If the translation fails, it may yet do with more values.
    fn infer<'r>(&self, solver: &mut Solver<'r>, facts: &[TypedFact], outputs: &'r [TensorProxy]) -> InferenceResult {
        let values = facts.iter().filter_map(|fact| fact.konst.as_ref()?.to_plain_array_view::<TDim>().ok()).flatten();
        let symbols = facts
            .iter()
            .flat_map(|fact| fact.shape.iter())
            .chain(values)
            .find_map(TDim::find_scope)
            .unwrap_or_default();
        let known = HashSet::from_iter(symbols.all_symbols());
        let Ok(model) = self.translate(symbols, facts) else { return Ok(()) };
        for (output, &outlet) in outputs.iter().zip(&model.outputs) {
            let fact = model.outlet_fact(outlet)?;
            solver.equals(&output.datum_type, fact.datum_type)?;
            solver.equals(&output.rank, fact.rank() as i64)?;
            // A length that only a run can tell gets its symbol when the node is wired.
            for (axis, len) in fact.shape.iter().enumerate().filter(|(_, len)| len.symbols().is_subset(&known)) {
                solver.equals(&output.shape[axis], len)?;
            }
        }
        Ok(())
    }
}

impl Expansion for Registered {
    fn name(&self) -> StaticName {
        self.proto.op_type.clone().into()
    }

    fn nboutputs(&self) -> TractResult<usize> {
        Ok(self.proto.output.iter().filter(|name| !name.is_empty()).count())
    }

    fn rules<'r, 'p: 'r, 's: 'r>(
        &'s self,
        solver: &mut Solver<'r>,
        inputs: &'p [TensorProxy],
        outputs: &'p [TensorProxy],
    ) -> InferenceResult {
        solver.given_all(inputs.iter().map(|input| &input.datum_type), move |solver, types: Vec<DatumType>| {
            solver.given_all(inputs.iter().map(|input| &input.shape), move |solver, shapes: Vec<TVec<TDim>>| {
                let facts: Vec<_> =
                    types.iter().zip(shapes).map(|(datum_type, shape)| datum_type.fact(shape)).collect();
                let parameters = self.parameters(inputs.len());
                solver.given_all(inputs[parameters.clone()].iter().map(|input| &input.value), move |solver, values| {
                    let mut facts = facts.clone();
                    facts[parameters.clone()].iter_mut().zip(values).for_each(|(fact, value)| fact.konst = Some(value));
                    self.infer(solver, &facts, outputs)
                })
            })
        })
    }

    fn wire(&self, name: &str, target: &mut TypedModel, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        let facts = inputs.iter().map(|&input| target.outlet_fact(input).cloned()).collect::<TractResult<Vec<_>>>()?;
        replay(&self.translate(target.symbols.clone(), &facts)?, inputs, |node, inputs| {
            target.wire_node(target.unique_name(name).into_owned(), node.op.clone(), inputs)
        })
    }
}
