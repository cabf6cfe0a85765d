//! A model that is simplified as its nodes are added.
//!
//! This stands in for tract's decluttering, some of whose rewrites change what a model computes. Each rule here looks
//! back from the new node and changes no other, so a second reader of any value is always safe.

mod assumptions;
mod einsum;
mod folding;
mod ops;
mod patterns;

use std::collections::HashSet;
use std::sync::Arc;

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::Downsample;
use tract_onnx::tract_core::ops::array::{Gather, MultiBroadcastTo, Pad, Slice, TypedConcat};
use tract_onnx::tract_core::ops::binary::{BinMiniOp, TypedBinOp};
use tract_onnx::tract_core::ops::cast::{Cast, cast};
use tract_onnx::tract_core::ops::element_wise::ElementWiseOp;
use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_core::ops::konst::Const;
use tract_onnx::tract_core::ops::logic::Iff;

pub use self::assumptions::{Assumptions, falls_as_lengths_grow};
pub use self::folding::{SMALL_BYTES, evaluate};
use self::ops::First;
pub use self::ops::Reshape;
use crate::operators::{Operator, Own, elements};

/// Constants of up to this many elements are merged by value, and may hold lengths.
const MAX_LENGTHS: usize = 64;

pub struct Graph {
    pub model: TypedModel,
    pub assumptions: Assumptions,
    /// What the nodes that are added next are called.
    pub name: String,
    /// Whether a shape that is not known may be left for the run to find, with a new symbol for each length.
    pub measures_shapes: bool,
    /// Whether it may take nodes apart, or join them, for the lowering's sake.
    finds_patterns: bool,
    name_counts: HashMap<String, usize>,
    /// Simple nodes by their operator's text and their inputs, so that each is computed once.
    known: HashMap<(String, TVec<OutletId>), OutletId>,
}

/// Whether tract evaluates it well as it is, with no state and no code generation.
pub fn is_simple(op: &dyn TypedOp) -> bool {
    op.is::<TypedBinOp>()
        || op.is::<ElementWiseOp>()
        || op.is::<Cast>()
        || op.is::<Iff>()
        || op.is::<Pad>()
        || only_moves_data(op)
}

/// Whether each element of its output is one of an input's.
fn only_moves_data(op: &dyn TypedOp) -> bool {
    op.is::<AxisOp>()
        || op.is::<Reshape>()
        || op.is::<Slice>()
        || op.is::<Downsample>()
        || op.is::<TypedConcat>()
        || op.is::<Gather>()
        || op.is::<MultiBroadcastTo>()
        || op.is::<Identity>()
}

/// The same model, simplified.
pub fn simplified(model: TypedModel) -> TractResult<TypedModel> {
    let mut graph = Graph::new(model.symbols.clone(), Assumptions::default());
    let mut input = |&outlet: &OutletId| graph.input(&model.node(outlet.node).name, model.outlet_fact(outlet)?.clone());
    let inputs = model.inputs.iter().map(&mut input).collect::<TractResult<Vec<_>>>()?;
    graph.model.outputs = graph.splice(&model, &inputs, true)?.into_vec();
    graph.model.properties.clone_from(&model.properties);
    graph.model.into_compact()
}

impl Graph {
    pub fn new(symbols: SymbolScope, assumptions: Assumptions) -> Self {
        Self {
            model: TypedModel { symbols, ..TypedModel::default() },
            assumptions,
            name: String::new(),
            measures_shapes: false,
            finds_patterns: true,
            name_counts: HashMap::new(),
            known: HashMap::new(),
        }
    }

    /// For a model that tract may run without the transform.
    pub fn without_patterns(self) -> Self {
        Self { finds_patterns: false, ..self }
    }

    pub fn fact(&self, outlet: OutletId) -> &TypedFact {
        &self.model.node(outlet.node).outputs[outlet.slot].fact
    }

    pub fn shape(&self, outlet: OutletId) -> TVec<TDim> {
        self.fact(outlet).shape.to_tvec()
    }

    /// The operator that makes a value, if it is of this type, and its inputs.
    pub fn producer<O: Op>(&self, outlet: OutletId) -> Option<(&O, &[OutletId])> {
        let node = self.model.node(outlet.node);
        Some((node.op_as()?, &node.inputs))
    }

    pub fn input(&mut self, name: &str, fact: TypedFact) -> TractResult<OutletId> {
        self.name_counts.insert(name.into(), 1);
        self.model.add_source(name, fact)
    }

    pub fn constant(&mut self, tensor: impl IntoArcTensor) -> TractResult<OutletId> {
        let tensor = tensor.into_arc_tensor();
        let is_small = tensor.len() <= MAX_LENGTHS && tensor.is_plain_ram();
        let text = match tensor.datum_type() {
            DatumType::TDim if is_small => format!("{:?} {:?}", tensor.shape(), elements::<TDim>(&tensor)?),
            other if other.is_copy() && is_small => format!("{other:?} {:?} {:?}", tensor.shape(), tensor.as_bytes()),
            // The model holds the tensor, so no other gets its address.
            _ => format!("{:p}", Arc::as_ptr(&tensor)),
        };
        let key = (text, tvec!());
        if let Some(&outlet) = self.known.get(&key) {
            return Ok(outlet);
        }
        let fact = constant_fact(&tensor);
        let outlet = self.push(Box::new(Const::new(tensor)?), &[], tvec!(fact))?[0];
        self.known.insert(key, outlet);
        Ok(outlet)
    }

    /// Adds a node of one output.
    pub fn add(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: &[OutletId]) -> TractResult<OutletId> {
        Ok(self.add_many(op.into(), inputs)?[0])
    }

    pub fn add_many(&mut self, op: Box<dyn TypedOp>, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        let facts = op.output_facts(&inputs.iter().map(|&input| self.fact(input)).collect::<TVec<_>>())?;
        self.insert(op, inputs, facts)
    }

    /// Adds one of our own operators.
    pub fn operator(
        &mut self,
        operator: impl Operator,
        inputs: &[OutletId],
        outputs: TVec<TypedFact>,
    ) -> TractResult<TVec<OutletId>> {
        self.add_many(Box::new(Own::new(operator, outputs)), inputs)
    }

    /// Adds all nodes of another model, which reads these values as its inputs. Returns its outputs.
    pub fn splice(
        &mut self,
        other: &TypedModel,
        inputs: &[OutletId],
        keeps_names: bool,
    ) -> TractResult<TVec<OutletId>> {
        replay(other, inputs, |node, inputs| {
            if keeps_names {
                self.name.clone_from(&node.name);
            }
            self.insert(node.op.clone(), inputs, node.outputs.iter().map(|output| output.fact.clone()).collect())
        })
    }

    /// Sets the outputs. A node such as `NonZero` stays even if only its shape is read, since a run must find that out.
    pub fn finish(&mut self, outputs: Vec<OutletId>) -> TractResult<()> {
        self.model.outputs = outputs;
        let used = HashSet::<usize>::from_iter(self.model.eval_order()?);
        let unused = self.model.nodes.iter().filter(|node| node.op.mints_runtime_symbols() && !used.contains(&node.id));
        let values = unused.flat_map(|node| (0..node.outputs.len()).map(|slot| OutletId::new(node.id, slot)));
        let is_measured = |&value: &OutletId| !self.shape(value).iter().all(|len| self.assumptions.is_decidable(len));
        let measured: Vec<_> = values.filter(is_measured).collect();
        if let Some(&first) = self.model.outputs.first().filter(|_| !measured.is_empty()) {
            self.model.outputs[0] = self.after(first, &measured)?;
        }
        Ok(())
    }

    /// `x`, once the others have been computed.
    pub fn after(&mut self, x: OutletId, others: &[OutletId]) -> TractResult<OutletId> {
        Ok(self.push(Box::new(First), &[&[x], others].concat(), tvec!(self.fact(x).without_value()))?[0])
    }

    fn insert(
        &mut self,
        op: Box<dyn TypedOp>,
        inputs: &[OutletId],
        facts: TVec<TypedFact>,
    ) -> TractResult<TVec<OutletId>> {
        if let Some(constant) = op.downcast_ref::<Const>() {
            return match constant.val().is_plain_ram() {
                true => Ok(tvec!(self.constant(constant.val().clone())?)),
                false => self.push(op, inputs, facts),
            };
        }
        // What else tract knows of a value would only feed its own rewrites.
        let facts: TVec<_> = facts.iter().map(TypedFact::without_value).collect();
        let key = is_simple(&*op).then(|| (format!("{op:?}"), TVec::from(inputs)));
        if let Some(&outlet) = key.as_ref().and_then(|key| self.known.get(key)) {
            return Ok(tvec!(outlet));
        }
        let outputs = if let Some(outputs) = self.fold(&*op, inputs, &facts)? {
            outputs
        } else if let Some(output) = self.rewrite(&*op, inputs, &facts[0])? {
            tvec!(output)
        } else {
            self.push(op, inputs, facts)?
        };
        self.known.extend(key.map(|key| (key, outputs[0])));
        Ok(outputs)
    }

    fn push(
        &mut self,
        op: Box<dyn TypedOp>,
        inputs: &[OutletId],
        facts: TVec<TypedFact>,
    ) -> TractResult<TVec<OutletId>> {
        let base = if op.is::<Const>() { format!("{}.constant", self.name) } else { self.name.clone() };
        let count = self.name_counts.entry(base.clone()).or_default();
        let name = if *count == 0 { base } else { format!("{base}#{count}") };
        *count += 1;
        append(&mut self.model, name, op, inputs, facts)
    }

    pub fn cast(&mut self, x: OutletId, to: DatumType) -> TractResult<OutletId> {
        self.add(cast(to), &[x])
    }

    pub fn reshape(&mut self, x: OutletId, shape: &[TDim]) -> TractResult<OutletId> {
        self.add(Reshape(shape.into()), &[x])
    }

    /// The same value with leading axes of length 1.
    pub fn with_rank(&mut self, x: OutletId, rank: usize) -> TractResult<OutletId> {
        let shape = self.shape(x);
        ensure!(shape.len() <= rank, "an input has {} axes where {rank} is the most", shape.len());
        self.reshape(x, &[&vec![TDim::Val(1); rank - shape.len()], &shape[..]].concat())
    }

    /// For inputs whose lengths are the same or 1, in any rank.
    pub fn binary(&mut self, op: impl BinMiniOp, a: OutletId, b: OutletId) -> TractResult<OutletId> {
        let rank = self.fact(a).rank().max(self.fact(b).rank());
        let inputs = [self.with_rank(a, rank)?, self.with_rank(b, rank)?];
        self.add(TypedBinOp(Box::new(op), None), &inputs)
    }
}

/// Has `add` make a new node for each of a model's, on the new values of its inputs. Returns those of its outputs.
pub fn replay(
    model: &TypedModel,
    inputs: &[OutletId],
    mut add: impl FnMut(&TypedNode, &[OutletId]) -> TractResult<TVec<OutletId>>,
) -> TractResult<TVec<OutletId>> {
    let mut values: HashMap<_, _> = model.inputs.iter().copied().zip(inputs.iter().copied()).collect();
    for node in model.eval_order()?.into_iter().map(|id| model.node(id)) {
        if !values.contains_key(&node.id.into()) {
            let outputs = add(node, &node.inputs.iter().map(|input| values[input]).collect::<TVec<_>>())?;
            values.extend(outputs.into_iter().enumerate().map(|(slot, new)| (OutletId::new(node.id, slot), new)));
        }
    }
    Ok(model.outputs.iter().map(|output| values[output]).collect())
}

/// It leaves out whether all elements are the same, which only tract's rewrites ask.
pub fn constant_fact(tensor: &Arc<Tensor>) -> TypedFact {
    TypedFact { konst: Some(tensor.clone()), ..TypedFact::shape_and_dt_of(tensor) }
}

/// Adds a node whose facts are known. tract's `wire_node` would search the whole model each time.
pub fn append(
    model: &mut TypedModel,
    name: String,
    op: Box<dyn TypedOp>,
    inputs: &[OutletId],
    facts: TVec<TypedFact>,
) -> TractResult<TVec<OutletId>> {
    let (outputs, node) = (facts.len(), model.add_node(name, op, facts)?);
    for (slot, &input) in inputs.iter().enumerate() {
        model.add_edge(input, InletId::new(node, slot))?;
    }
    Ok((0..outputs).map(|slot| OutletId::new(node, slot)).collect())
}
