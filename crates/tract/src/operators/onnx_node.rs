//! An ONNX node that the graph translates whole, because tract lacks it or would take it apart.

use millstone_graph::onnx::{self, Attribute};
use millstone_graph::{Graph, Runtime, Value};
use tract_onnx::pb::attribute_proto::AttributeType;
use tract_onnx::pb::{AttributeProto, NodeProto};
use tract_onnx::tract_core::internal::*;

use super::{Island, Operator, datum_type_of, value_of};

#[derive(Debug)]
pub struct OnnxNode {
    node: onnx::Node,
    /// By their places in ONNX, with gaps for those that are left out.
    inputs: Vec<Option<TypedFact>>,
    /// For a model that is not transformed, the node on its own. It packs its weights on each run.
    alone: Island,
}

fn attribute(proto: &AttributeProto) -> TractResult<(String, Attribute)> {
    let text = |bytes: &Vec<u8>| String::from_utf8(bytes.clone());
    let value = match proto.r#type() {
        AttributeType::Int => Attribute::Int(proto.i),
        AttributeType::Ints => Attribute::Ints(proto.ints.clone()),
        AttributeType::Float => Attribute::Float(proto.f),
        AttributeType::Floats => Attribute::Floats(proto.floats.clone()),
        AttributeType::String => Attribute::Text(text(&proto.s)?),
        AttributeType::Strings => Attribute::Texts(proto.strings.iter().map(text).collect::<Result<_, _>>()?),
        _ => bail!("its attribute `{}` is not supported", proto.name),
    };
    Ok((proto.name.clone(), value))
}

impl OnnxNode {
    /// Also gives the type of each output that the node names. It fails if the graph refuses the node.
    pub fn new(proto: &NodeProto, version: i64, inputs: Vec<Option<TypedFact>>) -> TractResult<(Self, Vec<DatumType>)> {
        let node = onnx::Node {
            operator: proto.op_type.clone(),
            domain: proto.domain.clone(),
            version,
            attributes: proto.attribute.iter().map(attribute).collect::<TractResult<_>>()?,
            outputs: proto.output.iter().map(|name| !name.is_empty()).collect(),
        };
        let own = Self { node, inputs, alone: Island::default() };
        let (graph, outputs) = own.graph()?;
        Ok((own, outputs.into_iter().map(|output| datum_type_of(graph.kind(output))).collect()))
    }

    /// `present` has a value for each input that is not left out.
    pub fn translate(&self, graph: &mut Graph, present: &[Value]) -> TractResult<Vec<Value>> {
        let mut present = present.iter().copied();
        let inputs =
            self.inputs.iter().map(|input| input.as_ref().and_then(|_| present.next()).unwrap_or(Value::ABSENT));
        let mut outputs = onnx::translate(graph, &self.node, &Vec::from_iter(inputs))?;
        outputs.retain(|&output| output != Value::ABSENT);
        Ok(outputs)
    }

    fn graph(&self) -> TractResult<(Graph, Vec<Value>)> {
        let mut graph = Graph::new();
        let inputs =
            self.inputs.iter().flatten().map(|fact| value_of(&mut graph, fact)).collect::<TractResult<Vec<_>>>()?;
        let outputs = self.translate(&mut graph, &inputs)?;
        Ok((graph, outputs))
    }

    /// Whether it dequantises weights, which are to be packed as they are stored.
    pub fn holds_weights(&self) -> bool {
        self.node.operator == "DequantizeLinear" && self.inputs[0].as_ref().is_some_and(|weights| weights.rank() > 1)
    }
}

impl Operator for OnnxNode {
    fn name(&self) -> &str {
        &self.node.operator
    }

    fn run(&self, inputs: &[TValue]) -> TractResult<TVec<TValue>> {
        if self.alone.program.get().is_none() {
            let (graph, outputs) = self.graph()?;
            _ = self.alone.program.set(graph.compile(&outputs, &Runtime::default())?);
        }
        self.alone.run(inputs)
    }

    fn defines_lengths(&self) -> bool {
        self.node.operator == "GroupQueryAttention"
    }
}
