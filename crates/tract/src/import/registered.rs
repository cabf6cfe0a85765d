//! Our translations as operators of tract's own loader, for programs that build their models with that.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use tract_onnx::Onnx;
use tract_onnx::model::ParsingContext;
use tract_onnx::pb::{ModelProto, NodeProto};
use tract_onnx::tract_hir::internal::*;

use super::half::Widening;
use super::node::Node;
use super::{check_operator, translation};
use crate::graph::{Assumptions, Graph, replay};

/// Those that tract gets wrong. What their translations assume of symbolic lengths is checked as their nodes run.
const OPERATORS: &[&str] =
    &["Attention", "AveragePool", "ConvTranspose", "GroupQueryAttention", "MatMulNBits", "MaxPool", "MultiHeadAttention"];

static STOCK: LazyLock<Onnx> = LazyLock::new(tract_onnx::onnx);

pub fn register(onnx: &mut Onnx) {
    for operator in OPERATORS {
        onnx.op_register.insert(operator, |context, proto| {
            check_operator(context, proto)?;
            let registered = Registered { proto: Arc::new(proto.clone()), version: context.onnx_operator_set_version };
            Ok((expand(registered), Vec::new()))
        });
    }
}

#[derive(Clone, Debug)]
struct Registered {
    proto: Arc<NodeProto>,
    version: i64,
}

impl Registered {
    /// A model of this node alone.
    fn translate(&self, symbols: SymbolScope, facts: impl Iterator<Item = TypedFact>) -> TractResult<TypedModel> {
        let mut graph = Graph::new(symbols, Assumptions::default()).without_patterns();
        let mut sources = Vec::new();
        for (slot, fact) in facts.enumerate() {
            sources.push(graph.input(&format!("input {slot}"), fact.without_value())?);
        }
        let mut sources = sources.into_iter();
        let inputs = self.proto.input.iter().map(|name| if name.is_empty() { None } else { sources.next() }).collect();
        let context = ParsingContext {
            onnx_operator_set_version: self.version,
            framework: &STOCK,
            model: &ModelProto::default(),
            parent_graphs: Vec::new(),
            model_dir: None,
            template: InferenceModel::default(),
        };
        let mut node = Node { proto: &self.proto, inputs, graph: &mut graph, context: &context, scope: &HashMap::new() };
        graph.model.outputs = Widening::default().translate(&mut node, translation(&self.proto.op_type))?.into_vec();
        Ok(graph.model)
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
                let symbols = shapes.iter().flatten().find_map(TDim::find_scope).unwrap_or_default();
                let known = HashSet::<Symbol>::from_iter(symbols.all_symbols());
                let model = self.translate(symbols, types.iter().zip(shapes).map(|(datum_type, shape)| datum_type.fact(shape)))?;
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
            })
        })
    }

    fn wire(&self, name: &str, target: &mut TypedModel, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        let facts = inputs.iter().map(|&input| target.outlet_fact(input).cloned()).collect::<TractResult<Vec<_>>>()?;
        let model = self.translate(target.symbols.clone(), facts.into_iter())?;
        replay(&model, inputs, |node, inputs| {
            target.wire_node(target.unique_name(name).into_owned(), node.op.clone(), inputs)
        })
    }
}
