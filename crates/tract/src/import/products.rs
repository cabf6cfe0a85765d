//! Matrix products, and the rounding of their inputs.

use millstone::Precision;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::math;

use super::node::{Node, Outputs};
use super::{broadcast, stock};
use crate::operators::{MatMulNBits, Quantize};

/// The `accuracy_level` that lets activations be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;
const DEPTHS: &str = "the depths of its two sides";

pub fn matmul(node: &mut Node<'_>) -> Outputs {
    let ranks = [node.shape(0)?.len(), node.shape(1)?.len()];
    ensure!(!ranks.contains(&0), "it takes no scalar");
    node.require_same_length(DEPTHS, &[(0, ranks[0] - 1), (1, ranks[1].saturating_sub(2))])?;
    broadcast::align(node, &[0, 1], 2)?;
    if ranks != [1, 1] {
        return stock::translate(node);
    }
    let inputs = [node.input(0)?, node.input(1)?];
    let dot_product = EinSum::with_default_compute("k,k->".parse()?, node.graph.fact(inputs[0]).datum_type);
    Ok(tvec!(node.graph.add(dot_product, &inputs)?))
}

pub fn gemm(node: &mut Node<'_>) -> Outputs {
    let [a, b] = [node.int("transA", 0)?, node.int("transB", 0)?].map(|is_transposed| usize::from(is_transposed != 0));
    node.require_same_length(DEPTHS, &[(0, 1 - a), (1, b)])?;
    stock::translate(node)
}

/// tract's own rounds the scales to `f16` and forgets `accuracy_level`.
pub fn nbits(node: &mut Node<'_>) -> Outputs {
    node.refuse_inputs(4, &["g_idx"])?;
    ensure!(node.int("weight_prepacked", 0)? == 0, "weights that are packed for a GPU are not supported");
    let operator = MatMulNBits {
        features: node.proto.get_attr("N")?,
        depth: node.proto.get_attr("K")?,
        bits: node.proto.get_attr_opt("bits")?.unwrap_or(4),
        block_size: node.proto.get_attr("block_size")?,
        precision: if node.int("accuracy_level", 0)? == INT8_ACCURACY { Precision::Fast } else { Precision::Exact },
    };
    let mut shape = node.shape(0)?;
    let last = shape.len().checked_sub(1).context("it takes no scalar")?;
    node.require_length(DEPTHS, 0, last, &operator.depth.into())?;
    shape[last] = operator.features.into();
    let inputs: Vec<_> = [node.input(0)?, node.input(1)?, node.input(2)?].into_iter().chain(node.optional(3)).collect();
    let y = node.graph.operator(operator, &inputs, tvec!(f32::fact(shape)))?;
    let Some(bias) = node.optional(5) else { return Ok(y) };
    Ok(tvec!(node.graph.binary(math::Add, y[0], bias)?))
}

/// tract's own multiplies by the scale's reciprocal, and so rounds some ties the other way.
pub fn quantize(node: &mut Node<'_>) -> Outputs {
    let zero_point = node.optional(2).map_or_else(|| node.graph.constant(tensor0(0u8)), Ok)?;
    let inputs = [node.input(0)?, node.input(1)?, zero_point];
    let [x, scale, zero_point] = inputs.map(|input| node.graph.fact(input));
    let is_plain =
        (x.datum_type, scale.datum_type) == (DatumType::F32, DatumType::F32) && scale.shape.volume().is_one();
    if !is_plain || !matches!(zero_point.datum_type, DatumType::U8 | DatumType::I8) || node.int("output_dtype", 0)? != 0
    {
        return stock::translate(node);
    }
    let fact = zero_point.datum_type.fact(x.shape.clone());
    node.graph.operator(Quantize, &inputs, tvec!(fact))
}
