//! ONNX Runtime's `MatMulNBits`.

use millstone::{MatMut, MatRef, NBits, PackedWeights, Precision, Product, Scales, ZeroPoints};
use tract_onnx::tract_core::internal::*;

use super::{Call, Operator, elements, on};

/// The inputs are the activations, the quants, the scales and perhaps the zero points.
///
/// It packs its weights on each run. Where they are constant, the lowering packs them once and replaces it.
#[derive(Debug)]
pub struct MatMulNBits {
    pub features: usize,
    pub depth: usize,
    pub bits: usize,
    pub block_size: usize,
    pub precision: Precision,
}

fn scales(tensor: &Tensor) -> TractResult<Scales<'_>> {
    Ok(match tensor.datum_type() {
        DatumType::F16 => Scales::F16(elements(tensor)?),
        DatumType::BF16 => Scales::Bf16(elements(tensor)?),
        _ => Scales::F32(elements(tensor)?),
    })
}

impl MatMulNBits {
    /// For the inputs after the first.
    pub fn pack(&self, tensors: &[&Tensor]) -> TractResult<PackedWeights> {
        let zero_points = match tensors.get(2) {
            None => ZeroPoints::Absent,
            Some(packed) if packed.datum_type() == DatumType::U8 => ZeroPoints::Packed(elements(packed)?),
            Some(floats) => ZeroPoints::Floats(scales(floats)?),
        };
        let Self { features, depth, bits, block_size, .. } = *self;
        let (quants, scales) = (elements(tensors[0])?, scales(tensors[1])?);
        Ok(PackedWeights::from_nbits(NBits { features, depth, bits, block_size, quants, scales, zero_points })?)
    }
}

impl Operator for MatMulNBits {
    fn name(&self) -> &'static str {
        "MatMulNBits"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (x, weights) =
            (&call.inputs[0], self.pack(&Vec::from_iter(call.inputs[1..].iter().map(|input| &**input)))?);
        let tokens = &x.shape()[..x.rank() - 1];
        let rows = tokens.iter().product();
        let output = call.runtime.output::<f32>(&[tokens, &[self.features]].concat(), |y| {
            let (x, y) =
                (MatRef::row_major(elements::<f32>(x)?, rows, self.depth)?, MatMut::row_major(y, rows, self.features)?);
            Ok(on!(call, Product::new().precision(self.precision)).linear(x, &weights, y)?)
        })?;
        Ok(tvec!(output))
    }
}
