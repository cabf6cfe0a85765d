//! 16-bit floats are computed in `f32`, as on ONNX Runtime's CPU provider. tract would round each partial sum to them.

use tract_onnx::tract_core::internal::*;

use super::Translate;
use super::node::{Node, Outputs};

/// These need no arithmetic, so a table or a KV cache that they read stays as small as it is.
const ONLY_MOVE: &[&str] = &[
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherBlockQuantized",
    "Identity",
    "If",
    "Reshape",
    "Scan",
    "Shape",
    "Size",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

fn is_half(datum_type: DatumType) -> bool {
    matches!(datum_type, DatumType::F16 | DatumType::BF16)
}

#[derive(Default)]
pub struct Widening {
    /// The `f32` result from which each 16-bit one was rounded. The next node reads that, and the rounding goes unused.
    wide: HashMap<OutletId, OutletId>,
}

impl Widening {
    pub fn translate(&mut self, node: &mut Node<'_>, translate: Translate) -> Outputs {
        let (operator, inputs) = (&*node.proto.op_type, node.inputs.iter().flatten());
        let narrow = inputs.clone().map(|&input| node.graph.fact(input).datum_type).find(DatumType::is_float);
        let is_computed = !ONLY_MOVE.contains(&operator) || inputs.clone().any(|input| self.wide.contains_key(input));
        if !is_computed || matches!(operator, "If" | "Scan" | "CastLike") {
            return translate(node);
        }
        for (slot, input) in node.inputs.iter_mut().enumerate() {
            // Scales and zero points are packed as they are, and a KV cache is read as it is.
            let is_kept = matches!(
                (operator, slot),
                ("MatMulNBits", 2 | 3) | ("GroupQueryAttention", 3 | 4) | ("MultiHeadAttention", 6 | 7)
            );
            if let Some(half) = input.filter(|&input| is_half(node.graph.fact(input).datum_type) && !is_kept) {
                *input =
                    Some(self.wide.get(&half).map_or_else(|| node.graph.cast(half, DatumType::F32), |&wide| Ok(wide))?);
            }
        }
        let mut outputs = translate(node)?;
        let Some(narrow) = narrow.filter(|&narrow| is_half(narrow) && operator != "Cast") else { return Ok(outputs) };
        for output in outputs.iter_mut() {
            if node.graph.fact(*output).datum_type == DatumType::F32 {
                let wide = std::mem::replace(output, node.graph.cast(*output, narrow)?);
                // Equal constants are one value, whatever they were rounded from.
                if node.graph.fact(wide).konst.is_none() {
                    self.wide.insert(*output, wide);
                }
            }
        }
        Ok(outputs)
    }
}
