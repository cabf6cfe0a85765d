//! The new model, and the copies that it needs where a view will not do.

use std::collections::HashSet;
use std::sync::Arc;

use millstone::PackedWeights;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::konst::Const;

use super::value::{Store, Value};
use crate::graph::{Reshape, append, constant_fact};
use crate::layout::Layout;
use crate::operators::{Fused, Operator, Rearrange, Runtime, rearranged};

pub struct Builder {
    pub model: TypedModel,
    /// The name of the node that is being lowered.
    pub name: String,
    /// Float weights by their original outlet and view, so that layers which share them also share their packing.
    pub packed: HashMap<(OutletId, Layout), Arc<PackedWeights>>,
    /// The nodes whose first input has no other reader, among those that attention can absorb.
    sole_inputs: HashSet<usize>,
    pub allows_winograd: bool,
    runtime: Arc<Runtime>,
    /// The model holds each of these tensors, so no address is used twice.
    constants: HashMap<*const Tensor, OutletId>,
}

impl Builder {
    pub fn new(model: TypedModel, runtime: Arc<Runtime>, allows_winograd: bool) -> Self {
        Self {
            model,
            name: String::new(),
            packed: HashMap::new(),
            sole_inputs: HashSet::new(),
            allows_winograd,
            runtime,
            constants: HashMap::new(),
        }
    }

    fn add(
        &mut self,
        name: String,
        op: Box<dyn TypedOp>,
        inputs: &[OutletId],
        outputs: TVec<TypedFact>,
    ) -> TractResult<TVec<Value>> {
        let value = |outlet: OutletId, fact: &TypedFact| Value {
            plain: Some(outlet),
            ..Value::dense(Store::Outlet(outlet), &fact.shape, fact.datum_type)
        };
        let outlets = append(&mut self.model, name, op, inputs, outputs)?;
        outlets.into_iter().map(|outlet| Ok(value(outlet, self.model.outlet_fact(outlet)?))).collect()
    }

    /// Adds one of the original model's nodes as it is, but for the threads of one of ours.
    pub fn copy(&mut self, node: &TypedNode, inputs: &[OutletId]) -> TractResult<TVec<Value>> {
        let outputs = node.outputs.iter().map(|output| output.fact.clone()).collect();
        let mut op = node.op.clone();
        if let Some(fused) = op.downcast_mut::<Fused>() {
            fused.runtime = self.runtime.clone();
        }
        self.add(node.name.clone(), op, inputs, outputs)
    }

    /// Adds a node that stands for no original one.
    pub fn helper(&mut self, op: impl TypedOp, inputs: &[OutletId], output: TypedFact) -> TractResult<Value> {
        let name = format!("{}.{}.{}", self.name, op.name(), self.model.nodes.len());
        Ok(self.add(name, Box::new(op), inputs, tvec!(output))?.remove(0))
    }

    pub fn fuse(&self, operator: impl Operator, outputs: TVec<TypedFact>) -> Fused {
        Fused::new(operator, outputs, self.runtime.clone())
    }

    /// Adds an operator in place of the node that is being lowered.
    pub fn replace_with_many(
        &mut self,
        operator: impl Operator,
        inputs: &[OutletId],
        outputs: TVec<TypedFact>,
    ) -> TractResult<TVec<Value>> {
        let values = self.add(self.name.clone(), Box::new(self.fuse(operator, outputs.clone())), inputs, outputs)?;
        Ok(values.into_iter().map(|value| Value { plain: None, ..value }).collect())
    }

    /// The same for an operator with one output, on the tensors that store these values.
    pub fn replace(&mut self, operator: impl Operator, inputs: &[&Value], output: TypedFact) -> TractResult<Value> {
        let inputs = inputs.iter().map(|input| self.outlet(input)).collect::<TractResult<TVec<_>>>()?;
        Ok(self.replace_with_many(operator, &inputs, tvec!(output))?.remove(0))
    }

    /// The node of ours that makes a value's stored tensor.
    pub fn producer(&self, value: &Value) -> Option<(&TypedNode, &Fused)> {
        let Store::Outlet(outlet) = value.store else { return None };
        let node = self.model.node(outlet.node);
        Some((node, node.op_as()?))
    }

    /// The same if it may be changed, since only this value's one reader would notice.
    pub fn sole_producer(&self, value: &Value) -> Option<(&TypedNode, &Fused)> {
        self.producer(value).filter(|_| value.is_exclusive)
    }

    /// Records that the node which makes `y` reads `x`.
    pub fn note_reader(&mut self, x: &Value, y: &Value) {
        if let Some((node, _)) = self.producer(y).filter(|_| x.is_exclusive) {
            self.sole_inputs.insert(node.id);
        }
    }

    /// The node of ours that makes a node's first input, if that has been noted to have no other reader.
    pub fn sole_source(&self, node: &TypedNode) -> Option<(&TypedNode, &Fused)> {
        let source = self.model.node(node.inputs[0].node);
        Some((source, source.op_as()?)).filter(|_| self.sole_inputs.contains(&node.id))
    }

    /// The tensor that stores a value.
    pub fn outlet(&mut self, value: &Value) -> TractResult<OutletId> {
        let tensor = match &value.store {
            Store::Outlet(outlet) => return Ok(*outlet),
            Store::Constant(tensor) => tensor,
        };
        if let Some(&outlet) = self.constants.get(&Arc::as_ptr(tensor)) {
            return Ok(outlet);
        }
        let node = self.helper(Const::new(tensor.clone())?, &[], constant_fact(tensor))?;
        let outlet = self.outlet(&node)?;
        self.constants.insert(Arc::as_ptr(tensor), outlet);
        Ok(outlet)
    }

    /// The same value, stored in row-major order.
    pub fn in_order(&mut self, value: &Value) -> TractResult<Value> {
        if value.layout.is_in_order() {
            return Ok(value.clone());
        }
        let factors = value.viewed(value.layout.split());
        let copy = match &value.store {
            Store::Constant(tensor) => Value::constant(rearranged(tensor, &value.layout)?.into_arc_tensor()),
            Store::Outlet(outlet) => {
                let fact = value.datum_type.fact(&factors.shape);
                self.helper(self.fuse(Rearrange::new(&value.layout), tvec!(fact.clone())), &[*outlet], fact)?
            }
        };
        Ok(Value { layout: value.layout.compacted(), shape: value.shape.clone(), plain: None, ..copy })
    }

    /// The same value, with one stride for each axis.
    pub fn strided(&mut self, value: &Value) -> TractResult<Value> {
        if value.layout.is_strided() { Ok(value.clone()) } else { self.in_order(value) }
    }

    /// The same value as a tensor of its own shape.
    pub fn densely(&mut self, value: &Value) -> TractResult<Value> {
        let value = self.in_order(value)?;
        if value.stored == value.shape {
            return Ok(value);
        }
        if let Some(tensor) = value.tensor() {
            return Ok(Value::constant(
                Tensor::clone(tensor).into_shape(&value.layout.dims(tensor))?.into_arc_tensor(),
            ));
        }
        self.reshape_stored(&value, &value.shape)
    }

    /// The same, for tract's nodes to read.
    pub fn plain(&mut self, value: &Value) -> TractResult<OutletId> {
        match value.plain {
            Some(outlet) => Ok(outlet),
            None => self.densely(value).and_then(|value| self.outlet(&value)),
        }
    }

    /// A view in another shape, of a copy if need be.
    pub fn reshape(&mut self, value: &Value, shape: &[TDim]) -> TractResult<Value> {
        match value.reshaped(shape) {
            Some(view) => Ok(view),
            None => self.in_order(value).and_then(|value| self.reshape_stored(&value, shape)),
        }
    }

    fn reshape_stored(&mut self, value: &Value, shape: &[TDim]) -> TractResult<Value> {
        let input = self.outlet(value)?;
        self.helper(Reshape(shape.into()), &[input], value.datum_type.fact(shape))
    }
}
