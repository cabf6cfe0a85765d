//! Matrix products of floats.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;

use super::node::{Node, Outputs};
use super::{broadcast, stock};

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
