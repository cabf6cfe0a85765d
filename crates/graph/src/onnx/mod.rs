//! ONNX's operators, and those of ONNX Runtime, as nodes of a [`Graph`].
//!
//! 16-bit floats are computed in `f32`, as on ONNX Runtime's CPU provider. So a value may be wider than the model says,
//! and a host casts the outputs that it takes.

mod attention;
mod elementwise;
mod layers;
mod quantized;
mod reader;
mod recurrent;
mod tensors;
mod windows;

use anyhow::{Result, bail, ensure};

use self::reader::Reader;
use crate::graph::{Graph, Value};
use crate::tensor::{Tensor, Type};

/// The domain of ONNX Runtime's own operators.
pub const MICROSOFT: &str = "com.microsoft";

/// The value of an attribute.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "they are ONNX's own")]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Texts(Vec<String>),
    Tensor(Tensor),
}

/// A node of a model, but for its inputs.
#[derive(Clone, Debug)]
pub struct Node {
    /// Such as `MatMul`.
    pub operator: String,
    /// It is empty for ONNX's own operators.
    pub domain: String,
    /// That of the domain's operators, or the one since which this operator has had its form.
    pub version: i64,
    /// By name.
    pub attributes: Vec<(String, Attribute)>,
    /// Whether each output is wanted.
    pub outputs: Vec<bool>,
}

/// The type that has this number in ONNX, if tensors can have it.
pub fn type_of(code: i64) -> Option<Type> {
    const CODES: [(i64, Type); 9] = [
        (1, Type::F32),
        (2, Type::U8),
        (3, Type::I8),
        (6, Type::I32),
        (7, Type::I64),
        (9, Type::Bool),
        (10, Type::F16),
        (11, Type::F64),
        (16, Type::Bf16),
    ];
    CODES.into_iter().find_map(|(own, kind)| (own == code).then_some(kind))
}

type Outputs = Result<Vec<Value>>;

/// Adds a node, and gives a value for each output that is wanted. The others are [absent](Value::ABSENT).
///
/// It refuses, with the reason, any operator, type, attribute, input or output that it would not compute as specified.
pub fn translate(graph: &mut Graph, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
    ensure!(["", "ai.onnx", MICROSOFT].contains(&&*node.domain), "it has no operators of {}", node.domain);
    let mut reader = Reader::new(graph, node, inputs);
    let mut outputs = operator(&mut reader, &node.operator)?;
    reader.check_all_was_read()?;
    if let Some(slot) = (0..node.outputs.len())
        .find(|&slot| node.outputs[slot] && outputs.get(slot).is_none_or(|own| own.present().is_none()))
    {
        bail!("its output {slot} is not supported");
    }
    outputs.resize(node.outputs.len(), Value::ABSENT);
    Ok(outputs
        .into_iter()
        .zip(&node.outputs)
        .map(|(output, &is_wanted)| if is_wanted { output } else { Value::ABSENT })
        .collect())
}

fn operator(node: &mut Reader<'_>, name: &str) -> Outputs {
    let single = match name {
        "Attention" | "QAttention" if node.is_microsofts() => return attention::with_projections(node),
        "Attention" => return attention::standard(node),
        "GroupQueryAttention" => return attention::grouped_query(node),
        "MultiHeadAttention" => return attention::multi_head(node),
        "DynamicQuantizeLinear" => return quantized::dynamic(node),
        "GRU" | "LSTM" | "RNN" => return recurrent::translate(node, name),
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => return layers::skip_norm(node),
        "Split" => return tensors::split(node),
        "RotaryEmbedding" => Some(attention::rotary(node)?),
        _ => [tensors::translate, elementwise::translate, layers::translate, windows::translate, quantized::translate]
            .into_iter()
            .find_map(|translate| translate(node, name).transpose())
            .transpose()?,
    };
    single.map_or_else(|| bail!("it is not one of millstone's operators"), |output| Ok(vec![output]))
}
