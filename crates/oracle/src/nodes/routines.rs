//! Elementwise and row operators, whose variants have the names of ONNX's.

use std::any::{Any, type_name};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use millstone::{Element, MatRef, Norm, Operand, Pairing, Rotary, Routines, Step};
use serde::Deserialize;

use crate::tensors::{Loaded, Output, Tensors, with_type};
use crate::weights::Affine;

#[derive(Deserialize)]
pub struct Call {
    x: String,
    #[serde(flatten)]
    kind: Kind,
}

#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Kind {
    Map { steps: Vec<Mapping> },
    Rows { routine: Rows },
    Rotary { cos: String, sin: String, positions: Option<Vec<usize>>, heads: usize, adjacent: bool },
    QuantizeLinear { quantization: Affine },
    DequantizeLinear { quantization: Affine },
    DynamicQuantizeLinear { finds: (f32, i32) },
    Transpose,
}

#[derive(Deserialize)]
enum Mapping {
    Add(Other),
    Sub(Other),
    Mul(Other),
    Div(Other),
    Min(Other),
    Max(Other),
    LeakyRelu(f32),
    HardSigmoid(f32, f32),
    HardSwish,
    Relu,
    Exp,
    Tanh,
    Sigmoid,
    Silu,
    Erf,
    Gelu,
    GeluTanh,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Other {
    Scalar(String),
    PerColumn(String),
    Matrix(String),
}

#[derive(Deserialize)]
enum Rows {
    Softmax,
    LogSoftmax,
    ReduceSum,
    ReduceMin,
    ReduceMax,
    ArgMax,
    LayerNormalization(Normalization),
    #[serde(rename = "RMSNormalization")]
    RmsNormalization(Normalization),
}

#[derive(Deserialize)]
struct Normalization {
    epsilon: f32,
    scale: String,
    bias: Option<String>,
}

impl Call {
    pub fn run<Y: Output>(&self, tensors: &Tensors<'_>, y: &mut Vec<Y>) -> Result<()> {
        with_type!(tensors.dtype(&self.x)?, X => self.kind.run(tensors, tensors.load::<X>(&self.x)?.matrix()?, y))
    }
}

impl Kind {
    fn run<X: Element, Y: Output>(&self, tensors: &Tensors<'_>, x: MatRef<'_, X>, y: &mut Vec<Y>) -> Result<()> {
        let routines = Routines::new();
        match self {
            Self::Map { steps } => {
                let mut operands: Vec<_> = steps.iter().map(|_| None).collect();
                let steps: Vec<_> =
                    steps.iter().zip(&mut operands).map(|(step, room)| step.step(tensors, room)).try_collect()?;
                routines.map(&steps, (x, y))?;
            }
            Self::Rows { routine } => routine.run(tensors, x, y)?,
            Self::Rotary { cos, sin, positions, heads, adjacent } => {
                let (cos, sin) = (tensors.load(cos)?, tensors.load(sin)?);
                let pairing = if *adjacent { Pairing::Adjacent } else { Pairing::Halves };
                let rotary = Rotary::new(pairing, cos.matrix()?, sin.matrix()?).heads(*heads);
                routines
                    .rotary(positions.as_deref().map_or(rotary, |positions| rotary.positions(positions)), (x, y))?;
            }
            Self::QuantizeLinear { quantization } => routines.quantize(quantization.view(), (x, y))?,
            Self::DequantizeLinear { quantization } => routines.dequantize(quantization.view(), (x, y))?,
            Self::DynamicQuantizeLinear { finds } => {
                let found = routines.quantize_dynamic((x, y))?;
                ensure!(found == *finds, "the scale and zero point are {found:?}, not {finds:?}");
            }
            Self::Transpose => routines.transpose(x, y)?,
        }
        Ok(())
    }
}

impl Mapping {
    /// Its operand, if it has one, is kept in `room`.
    fn step<'a>(&self, tensors: &Tensors<'_>, room: &'a mut Option<Loaded<f32>>) -> Result<Step<'a>> {
        let operand = move |other: &Other| -> Result<Operand<'a>> {
            let (Other::Scalar(name) | Other::PerColumn(name) | Other::Matrix(name)) = other;
            let loaded = &*{ room }.insert(tensors.load(name)?);
            Ok(match other {
                Other::Scalar(_) => Operand::Scalar(loaded.values[0]),
                Other::PerColumn(_) => Operand::PerColumn(&loaded.values),
                Other::Matrix(_) => Operand::Matrix(loaded.matrix()?),
            })
        };
        Ok(match self {
            Self::Add(other) => Step::Add(operand(other)?),
            Self::Sub(other) => Step::Sub(operand(other)?),
            Self::Mul(other) => Step::Mul(operand(other)?),
            Self::Div(other) => Step::Div(operand(other)?),
            Self::Min(other) => Step::Min(operand(other)?),
            Self::Max(other) => Step::Max(operand(other)?),
            &Self::LeakyRelu(slope) => Step::LeakyRelu(slope),
            &Self::HardSigmoid(alpha, beta) => Step::HardSigmoid { alpha, beta },
            Self::HardSwish => Step::HardSwish,
            Self::Relu => Step::Relu,
            Self::Exp => Step::Exp,
            Self::Tanh => Step::Tanh,
            Self::Sigmoid => Step::Sigmoid,
            Self::Silu => Step::Silu,
            Self::Erf => Step::Erf,
            Self::Gelu => Step::Gelu,
            Self::GeluTanh => Step::GeluTanh,
        })
    }
}

/// The output of a routine that makes only one type.
fn of_type<T: 'static>(y: &mut dyn Any) -> Result<&mut Vec<T>> {
    y.downcast_mut().with_context(|| format!("the answer is not {}", type_name::<T>()))
}

impl Rows {
    fn run<X: Element, Y: Output>(&self, tensors: &Tensors<'_>, x: MatRef<'_, X>, y: &mut Vec<Y>) -> Result<()> {
        let routines = Routines::new();
        match self {
            Self::Softmax => routines.softmax((x, y))?,
            Self::LogSoftmax => routines.log_softmax((x, y))?,
            Self::ReduceSum => routines.sum(x, of_type(y)?)?,
            Self::ReduceMin => routines.min(x, of_type(y)?)?,
            Self::ReduceMax => routines.max(x, of_type(y)?)?,
            Self::ArgMax => {
                let mut columns = vec![usize::MAX; y.len()];
                routines.argmax(x, &mut columns)?;
                of_type::<i32>(y)?.iter_mut().zip(columns).for_each(|(y, column)| *y = column as i32);
            }
            Self::LayerNormalization(given) | Self::RmsNormalization(given) => {
                let scale = tensors.get(&given.scale)?;
                let bias = given.bias.as_ref().map(|name| tensors.get(name)).transpose()?;
                let norm = bias.as_deref().into_iter().fold(Norm::new(given.epsilon).scale(&scale), Norm::bias);
                match self {
                    Self::LayerNormalization(_) => routines.layer_norm(norm, (x, y))?,
                    _ => routines.rms_norm(norm, (x, y))?,
                }
            }
        }
        Ok(())
    }
}
