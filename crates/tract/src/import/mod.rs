//! Turns an ONNX graph into a [`Graph`], node by node.
//!
//! Types and shapes flow only forwards, from the inputs, so whatever an exporter declared for other values cannot get in
//! the way. Most operators are tract's own. The files here take over those that it gets wrong or must be helped with.

mod attention;
mod broadcast;
mod corrected;
mod half;
mod mean;
mod node;
mod order;
mod products;
mod registered;
mod respelled;
mod shapes;
mod slices;
mod stock;
mod whole;
mod windows;

use tract_onnx::model::ParsingContext;
use tract_onnx::pb::{GraphProto, NodeProto};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::source::TypedSource;

use self::half::Widening;
use self::node::{Node, Outputs, Scope, value_of};
pub use self::order::needed_nodes;
pub use self::registered::register;
use crate::graph::Graph;

type Translate = fn(&mut Node<'_>) -> Outputs;

const MICROSOFT: &str = "com.microsoft";
/// tract looks operators up by name alone. These are the ones of ONNX Runtime's domain that it or we mean by their names.
const MICROSOFT_OPERATORS: &[&str] = &[
    "Attention",
    "BiasGelu",
    "DequantizeLinear",
    "DynamicQuantizeMatMul",
    "FastGelu",
    "GatherBlockQuantized",
    "GatherND",
    "Gelu",
    "GridSample",
    "GroupQueryAttention",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "MultiHeadAttention",
    "QAttention",
    "QGemm",
    "QLinearAdd",
    "QLinearConcat",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearMul",
    "QLinearSigmoid",
    "QLinearSoftmax",
    "QuantizeLinear",
    "QuickGelu",
    "Range",
    "RotaryEmbedding",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    "Trilu",
];

fn translation(operator: &str) -> Translate {
    match operator {
        "Add" | "Sub" | "Mul" | "Div" | "Mod" | "Pow" | "Min" | "Max" | "Sum" | "Mean" | "Where" | "And" | "Or"
        | "Xor" | "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" | "BitwiseAnd" | "BitwiseOr"
        | "BitwiseXor" => broadcast::elementwise,
        "Attention" | "QAttention" => attention::standard,
        "AveragePool" | "MaxPool" => windows::pool,
        "BitShift" => broadcast::shift,
        "Cast" | "CastLike" => shapes::cast,
        "Compress" => respelled::compress,
        "Concat" => slices::concat,
        "ConstantOfShape" => broadcast::constant_of_shape,
        "Conv" => windows::convolution,
        "ConvInteger" | "QLinearConv" => whole::integer_convolution,
        "ConvTranspose" => windows::transposed_convolution,
        "Expand" => broadcast::expand,
        "Flatten" => shapes::flatten,
        "Gemm" => products::gemm,
        "GRU" | "LSTM" | "RNN" => whole::recurrent,
        "GroupQueryAttention" => attention::grouped_query,
        "MatMul" => products::matmul,
        "MatMulNBits" => whole::nbits,
        "MultiHeadAttention" => attention::multi_head,
        "Pad" => slices::pad,
        "PRelu" => broadcast::prelu,
        "DequantizeLinear" | "QuantizeLinear" | "QLinearLeakyRelu" | "QLinearSigmoid" | "QLinearSoftmax" => {
            whole::elementwise
        }
        "DynamicQuantizeMatMul"
        | "MatMulIntegerToFloat"
        | "QGemm"
        | "QLinearAdd"
        | "QLinearConcat"
        | "QLinearGlobalAveragePool"
        | "QLinearMul" => whole::quantized,
        "Reshape" => shapes::reshape,
        "Resize" | "Upsample" => respelled::resize,
        "RotaryEmbedding" => whole::rotary,
        "Shape" => shapes::shape,
        "Size" => shapes::size,
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => respelled::skip_norm,
        "Slice" => slices::slice,
        "Split" => slices::split,
        "Squeeze" => shapes::squeeze,
        "Unsqueeze" => shapes::unsqueeze,
        _ => stock::translate,
    }
}

fn name_of(node: &NodeProto) -> &str {
    if node.name.is_empty() { node.output.first().map_or("", String::as_str) } else { &node.name }
}

pub fn check_operator(context: &ParsingContext<'_>, node: &NodeProto) -> TractResult<()> {
    let is_known = match &*node.domain {
        "" | "ai.onnx" if node.op_type == "Upsample" => context.onnx_operator_set_version <= 9,
        "" | "ai.onnx" | "ai.onnx.ml" => context.framework.op_register.0.contains_key(&node.op_type),
        domain => domain == MICROSOFT && MICROSOFT_OPERATORS.contains(&&*node.op_type),
    };
    let dot = if node.domain.is_empty() { "" } else { "." };
    let (name, domain, operator) = (name_of(node), &node.domain, &node.op_type);
    ensure!(is_known, "node `{name}`: neither tract nor millstone has the operator {domain}{dot}{operator}");
    Ok(())
}

pub struct Importer<'a> {
    pub graph: Graph,
    context: &'a ParsingContext<'a>,
    values: Scope,
    widening: Widening,
}

impl<'a> Importer<'a> {
    /// `values` has the graph's inputs and initializers.
    pub fn new(graph: Graph, context: &'a ParsingContext<'a>, values: Scope) -> Self {
        Self { graph, context, values, widening: Widening::default() }
    }

    /// Adds the nodes that the outputs need, and returns those.
    pub fn import(&mut self, proto: &GraphProto) -> TractResult<TVec<OutletId>> {
        for node in needed_nodes(proto)? {
            check_operator(self.context, node)?;
            let context = || format!("node `{}` ({})", name_of(node), node.op_type);
            let outputs = self.import_node(node).with_context(context)?;
            let names = node.output.iter().filter(|name| !name.is_empty());
            let (wanted, made) = (names.clone().count(), outputs.len());
            ensure!(wanted == made, "{} has {wanted} outputs, and only {made} are supported", context());
            self.values.extend(names.cloned().zip(outputs.into_iter().map(Ok)));
        }
        proto.output.iter().map(|output| value_of(&self.values, &output.name)).collect()
    }

    fn import_node(&mut self, proto: &NodeProto) -> Outputs {
        let input = |name: &String| (!name.is_empty()).then(|| value_of(&self.values, name)).transpose();
        let inputs: Vec<_> = proto.input.iter().map(input).collect::<TractResult<_>>()?;
        if let ("If", &[Some(condition)]) = (&*proto.op_type, &inputs[..]) {
            if let Some(condition) = &self.graph.fact(condition).konst {
                let branch = if condition.cast_to_scalar()? { "then_branch" } else { "else_branch" };
                return self.inline(proto.get_attr(branch)?);
            }
            // A plan for each value of the input is faster than one with both branches, which would stay with tract.
            ensure!(self.graph.producer::<TypedSource>(condition).is_none(), "its condition must be known");
        }
        self.graph.name = name_of(proto).into();
        let mut node = Node { proto, inputs, graph: &mut self.graph, context: self.context, scope: &self.values };
        self.widening.translate(&mut node, translation(&proto.op_type))
    }

    fn inline(&mut self, body: &GraphProto) -> Outputs {
        for initializer in &body.initializer {
            let constant = self.graph.constant(self.context.load_tensor(initializer)?)?;
            self.values.insert(initializer.name.clone(), Ok(constant));
        }
        self.import(body)
    }
}
