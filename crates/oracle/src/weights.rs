//! Each way to pack weights. Strings name tensors, except for `format`.

use anyhow::Result;
use millstone::{Fp8, MatRef, NBits, PackedWeights, Quantization, Scales, Weight, ZeroPoints, bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;

use crate::tensors::{Stored, Tensors};

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Weights {
    Bytes { format: String, bytes: String, depth: usize },
    Integers { values: String, quantization: Affine },
    NBits { depth: usize, bits: usize, block_size: usize, quants: String, scales: String, zero_points: Option<String> },
    Fp8 { codes: String, scales: String, tile: [usize; 2] },
}

/// An owned [`Quantization`].
#[derive(Deserialize)]
pub struct Affine {
    scales: Vec<f32>,
    zero_points: Vec<i32>,
}

impl Affine {
    pub fn view(&self) -> Quantization<'_> {
        Quantization { scales: &self.scales, zero_points: &self.zero_points }
    }
}

impl Weights {
    pub fn pack(&self, tensors: &Tensors<'_>) -> Result<PackedWeights> {
        match *self {
            Self::Bytes { ref format, ref bytes, depth } => {
                Ok(PackedWeights::from_bytes(format.parse()?, &tensors.get(bytes)?, tensors.sizes(bytes)?[0], depth)?)
            }
            Self::Integers { ref values, ref quantization } => match tensors.dtype(values)? {
                Dtype::I8 => integers::<i8>(tensors, values, quantization),
                _ => integers::<u8>(tensors, values, quantization),
            },
            Self::NBits { depth, bits, block_size, ref quants, ref scales, ref zero_points } => {
                let (features, quants) = (tensors.sizes(scales)?[0], &tensors.get(quants)?);
                with_scales(tensors, scales, |scales| {
                    let pack = |zero_points: ZeroPoints<'_>| {
                        let node = NBits { features, depth, bits, block_size, quants, scales, zero_points };
                        Ok(PackedWeights::from_nbits(node)?)
                    };
                    match zero_points {
                        None => pack(ZeroPoints::Absent),
                        Some(name) if tensors.dtype(name)? == Dtype::U8 => {
                            pack(ZeroPoints::Packed(&tensors.get(name)?))
                        }
                        Some(name) => with_scales(tensors, name, |floats| pack(ZeroPoints::Floats(floats))),
                    }
                })
            }
            Self::Fp8 { ref codes, ref scales, tile: [tile_features, tile_depth] } => {
                let ([features, depth], codes) = (tensors.sizes(codes)?, tensors.get(codes)?);
                let codes = MatRef::row_major(&codes, features, depth)?;
                with_scales(tensors, scales, |scales| {
                    Ok(PackedWeights::from_fp8(Fp8 { codes, scales, tile_features, tile_depth })?)
                })
            }
        }
    }
}

fn integers<T: Stored + Weight>(tensors: &Tensors<'_>, name: &str, quantization: &Affine) -> Result<PackedWeights> {
    let ([features, depth], values) = (tensors.sizes(name)?, tensors.get::<T>(name)?);
    Ok(PackedWeights::from_integers(MatRef::row_major(&values, features, depth)?, quantization.view())?)
}

fn with_scales<R>(tensors: &Tensors<'_>, name: &str, then: impl FnOnce(Scales<'_>) -> Result<R>) -> Result<R> {
    match tensors.dtype(name)? {
        Dtype::F16 => then(Scales::F16(&tensors.get::<f16>(name)?)),
        Dtype::BF16 => then(Scales::Bf16(&tensors.get::<bf16>(name)?)),
        _ => then(Scales::F32(&tensors.get(name)?)),
    }
}
