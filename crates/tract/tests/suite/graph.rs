//! Writes small ONNX models.

use std::cell::RefCell;

use tract_onnx::pb::attribute_proto::AttributeType;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::tensor_shape_proto::{Dimension, dimension};
use tract_onnx::pb::{
    self, AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, type_proto,
};
use tract_onnx::prelude::*;

use crate::support::random;

/// A value of the graph.
#[derive(Clone, Copy)]
pub struct Id(usize);

/// An optional input that is left out.
pub const ABSENT: Id = Id(0);

impl Id {
    pub fn name(self) -> String {
        if self.0 == ABSENT.0 { String::new() } else { format!("v{}", self.0) }
    }
}

pub enum Attribute<'a> {
    Int(i64),
    Ints(&'a [i64]),
    Float(f32),
    Text(&'a str),
    Texts(&'a [&'a str]),
    Body(GraphProto),
}

#[derive(Default)]
pub struct Graph {
    graph: RefCell<GraphProto>,
    values: RefCell<usize>,
}

fn data_type(datum_type: DatumType) -> i32 {
    (match datum_type {
        DatumType::U8 => DataType::Uint8,
        DatumType::I8 => DataType::Int8,
        DatumType::I32 => DataType::Int32,
        DatumType::F16 => DataType::Float16,
        DatumType::I64 => DataType::Int64,
        DatumType::Bool => DataType::Bool,
        DatumType::F64 => DataType::Double,
        _ => DataType::Float,
    }) as i32
}

impl Graph {
    fn next(&self) -> Id {
        *self.values.borrow_mut() += 1;
        Id(*self.values.borrow())
    }

    /// A shape is numbers and symbols, such as `"B S 8"`.
    pub fn input_of(&self, datum_type: DatumType, shape: &str) -> Id {
        let dimension = |len: &str| Dimension {
            value: Some(len.parse().map_or(dimension::Value::DimParam(len.into()), dimension::Value::DimValue)),
            ..Default::default()
        };
        let shape = Some(pb::TensorShapeProto { dim: shape.split_whitespace().map(dimension).collect() });
        let value = Some(type_proto::Value::TensorType(type_proto::Tensor { elem_type: data_type(datum_type), shape }));
        let (id, r#type) = (self.next(), Some(pb::TypeProto { value, ..Default::default() }));
        self.graph.borrow_mut().input.push(ValueInfoProto { name: id.name(), r#type, ..Default::default() });
        id
    }

    pub fn input(&self, shape: &str) -> Id {
        self.input_of(DatumType::F32, shape)
    }

    pub fn constant(&self, tensor: Tensor) -> Id {
        let id = self.next();
        self.graph.borrow_mut().initializer.push(TensorProto {
            name: id.name(),
            dims: tensor.shape().iter().map(|&len| len as i64).collect(),
            data_type: data_type(tensor.datum_type()),
            raw_data: tensor.as_bytes().to_vec(),
            ..Default::default()
        });
        id
    }

    pub fn weights_of(&self, datum_type: DatumType, shape: &[usize]) -> Id {
        let seed = *self.values.borrow() as u64;
        self.constant(random(datum_type, shape, &mut fastrand::Rng::with_seed(seed)))
    }

    pub fn weights(&self, shape: &[usize]) -> Id {
        self.weights_of(DatumType::F32, shape)
    }

    pub fn scalar(&self, value: f32) -> Id {
        self.constant(tensor0(value))
    }

    pub fn ints(&self, values: &[i64]) -> Id {
        self.constant(tensor1(values))
    }

    /// The nodes that `make` adds, as a graph of their own.
    pub fn body(&self, make: impl FnOnce() -> Id) -> GraphProto {
        let start = self.graph.borrow().node.len();
        let output = vec![ValueInfoProto { name: make().name(), ..Default::default() }];
        GraphProto { node: self.graph.borrow_mut().node.split_off(start), output, ..Default::default() }
    }

    pub fn node<const N: usize>(&self, operator: &str, inputs: &[Id], attributes: &[(&str, Attribute)]) -> [Id; N] {
        let attribute = |(name, value): &(&str, Attribute)| {
            let of = |kind| AttributeProto { name: name.to_string(), r#type: kind as i32, ..Default::default() };
            match *value {
                Attribute::Int(i) => AttributeProto { i, ..of(AttributeType::Int) },
                Attribute::Ints(ints) => AttributeProto { ints: ints.into(), ..of(AttributeType::Ints) },
                Attribute::Float(f) => AttributeProto { f, ..of(AttributeType::Float) },
                Attribute::Body(ref body) => AttributeProto { g: Some(body.clone()), ..of(AttributeType::Graph) },
                Attribute::Text(text) => AttributeProto { s: text.into(), ..of(AttributeType::String) },
                Attribute::Texts(texts) => AttributeProto {
                    strings: texts.iter().map(|&text| text.into()).collect(),
                    ..of(AttributeType::Strings)
                },
            }
        };
        let outputs = [(); N].map(|()| self.next());
        self.graph.borrow_mut().node.push(NodeProto {
            name: format!("{operator}{}", outputs[0].0),
            op_type: operator.into(),
            input: inputs.iter().map(|id| id.name()).collect(),
            output: outputs.map(Id::name).into(),
            attribute: attributes.iter().map(attribute).collect(),
            ..Default::default()
        });
        outputs
    }

    pub fn with(&self, operator: &str, inputs: &[Id], attributes: &[(&str, Attribute)]) -> Id {
        self.node::<1>(operator, inputs, attributes)[0]
    }

    pub fn op(&self, operator: &str, inputs: &[Id]) -> Id {
        self.with(operator, inputs, &[])
    }

    pub fn dense(&self, x: Id, depth: usize, features: usize) -> Id {
        self.op("Add", &[self.op("MatMul", &[x, self.weights(&[depth, features])]), self.weights(&[features])])
    }

    pub fn reshape(&self, x: Id, shape: &[i64]) -> Id {
        self.op("Reshape", &[x, self.ints(shape)])
    }

    pub fn transpose(&self, x: Id, order: &[i64]) -> Id {
        self.with("Transpose", &[x], &[("perm", Attribute::Ints(order))])
    }

    pub fn model(&self, outputs: &[Id]) -> ModelProto {
        let output = outputs.iter().map(|id| ValueInfoProto { name: id.name(), ..Default::default() }).collect();
        ModelProto {
            opset_import: vec![pb::OperatorSetIdProto { domain: String::new(), version: 17 }],
            graph: Some(GraphProto { output, ..self.graph.borrow().clone() }),
            ..Default::default()
        }
    }
}
