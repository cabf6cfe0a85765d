//! Products with packed weights.

use std::array;
use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use millstone::{
    Grouped, MatMut, NBits, PackedWeights, Precision, Product, Projection, Quantization, Scales, ZeroPoints,
};
use smallvec::SmallVec;

use super::Outputs;
use super::context::{Call, Context, Stage};
use super::epilogue::Epilogue;
use crate::tensor::{Dims, Layout, Tensor, Type, with_type};

/// No sum of this many 8-bit products can overflow, whatever the zero points.
pub const MAX_INTEGER_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// For 8 bits, the third input is the activations' zero points.
#[derive(Clone, Debug)]
pub struct Linear {
    pub weights: Arc<PackedWeights>,
    pub precision: Precision,
}

/// `y = x * weightsᵀ` on so many tokens of any type that a graph multiplies.
fn multiply(
    product: Product<'_>,
    (x, tokens): (&Tensor, usize),
    weights: &PackedWeights,
    y: &mut Tensor,
) -> Result<()> {
    with_type!(x.kind(), X in [f32, u8, i8], with_type!(y.kind(), Y in [f32, i32, u8, i8], {
        let y = MatMut::row_major(y.stored_mut::<Y>()?, tokens, weights.features())?;
        Ok(product.linear(x.as_matrix::<X>([tokens, weights.depth()])?, weights, y)?)
    }))
}

/// Packs a matrix of bytes that has a column for each feature.
pub fn pack_bytes(weights: &Tensor, quantization: Quantization<'_>) -> Result<PackedWeights> {
    // The packer reads along the depth, and a transpose of its own is much faster than reading across rows.
    let cx = Context::detached();
    let rows = cx.transposed(weights)?;
    let rows = if rows.layout.strides().is_some_and(|strides| strides[1] <= 1) { rows } else { cx.dense(&rows)? };
    with_type!(rows.kind(), W in [u8, i8], Ok(PackedWeights::from_integers(rows.matrix::<W>()?, quantization)?))
}

impl Linear {
    /// The elements as a matrix of tokens by depth, and the number of tokens.
    fn tokens<'a>(&self, cx: &Context<'_>, x: &'a Tensor) -> Result<(Cow<'a, Tensor>, usize)> {
        let (&depth, tokens) = x.dims().split_last().context("it takes no scalar")?;
        ensure!(depth == self.weights.depth(), "the depths of its two sides are {depth} and {}", self.weights.depth());
        let (tokens, is_matrix) = (tokens.iter().product(), x.layout.matrix_strides(depth).is_some());
        Ok((if is_matrix { Cow::Borrowed(x) } else { Cow::Owned(cx.strided(&x.reshaped(&[tokens, depth]))?) }, tokens))
    }

    fn epilogue<'a>(&self, stages: &'a [Stage<'a>], x: &Tensor, tokens: usize) -> Epilogue<'a> {
        let (mut dims, features) = (Dims::from_slice(x.dims()), self.weights.features());
        dims[x.rank() - 1] = features;
        let kind = if x.kind().is_byte() { Type::I32 } else { Type::F32 };
        Epilogue::new(stages, kind, Layout::dense(&dims), &[tokens, features])
    }

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        let (x, tokens) = self.tokens(call.cx, call.input(0)?)?;
        let epilogue = self.epilogue(call.stages, call.input(0)?, tokens);
        let zero_points = x.kind().is_byte().then(|| zero_points(call.input(2)?)).transpose()?;
        epilogue.run_product(call, "Linear", |product, y| match &zero_points {
            Some(zero_points) => {
                let input = Quantization { scales: &[epilogue.sum_scale], zero_points };
                multiply(product.input_quantization(input), (&x, tokens), &self.weights, y)
            }
            None => multiply(product.precision(self.precision), (&x, tokens), &self.weights, y),
        })
    }
}

/// Those of 8-bit activations, which usually have just one.
pub fn zero_points(bytes: &Tensor) -> Result<SmallVec<[i32; 1]>> {
    bytes.single().map_or_else(|| Ok(bytes.numbers()?.into()), |only| Ok([only as i32].into()))
}

/// Two or three float products of one input, each with its number of the stages. None of those quantises.
#[derive(Clone, Debug)]
pub struct Projections(pub Vec<(Linear, usize)>);

impl Projections {
    pub(crate) const MAX_MEMBERS: usize = 3;

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Outputs> {
        if self.0.len() == Self::MAX_MEMBERS {
            self.project::<{ Self::MAX_MEMBERS }>(call)
        } else {
            self.project::<2>(call)
        }
    }

    fn project<const N: usize>(&self, call: Call<'_, '_>) -> Result<Outputs> {
        let (cx, input, mut stages, first) = (call.cx, call.input(0)?, call.stages, &self.0[0].0);
        let (x, tokens) = first.tokens(cx, input)?;
        let epilogues: [_; N] = array::from_fn(|member| {
            let (linear, own) = &self.0[member];
            linear.epilogue(stages.split_off(..*own).unwrap_or_default(), input, tokens)
        });
        let outputs = epilogues.iter().enumerate().map(|(member, own)| own.allocate(cx, call.target(member)));
        let mut outputs = outputs.collect::<Result<SmallVec<[_; 3]>>>()?;
        if x.len() > 0 {
            let mut projections = SmallVec::<[_; 3]>::new();
            for (((linear, _), y), epilogue) in self.0.iter().zip(&mut outputs).zip(&epilogues) {
                let y = MatMut::row_major(y.stored_mut::<f32>()?, tokens, linear.weights.features())?;
                projections.push(Projection::new(&linear.weights, y).epilogue(&epilogue.steps.list));
            }
            let projections: [_; N] = array::from_fn(|_| projections.remove(0));
            cx.with_scratch("Projections", |scratch| {
                let grouped = Grouped::new().precision(first.precision).executor(cx.executor);
                Ok(scratch
                    .into_iter()
                    .fold(grouped, Grouped::scratch)
                    .linear(x.as_matrix::<f32>([tokens, first.weights.depth()])?, projections)?)
            })?;
            epilogues.iter().for_each(|own| own.steps.note(cx));
        }
        (0..N).zip(outputs).map(|(member, y)| cx.apply(y, epilogues[member].rest, call.target(member))).collect()
    }
}

/// ONNX Runtime's. After the activations come the quants, the scales and perhaps the zero points.
#[derive(Clone, Debug)]
pub struct MatMulNBits {
    pub features: usize,
    pub depth: usize,
    pub bits: usize,
    pub block_size: usize,
    pub precision: Precision,
}

fn scales(tensor: &Tensor) -> Result<Scales<'_>> {
    Ok(match tensor.kind() {
        Type::F16 => Scales::F16(tensor.stored()),
        Type::Bf16 => Scales::Bf16(tensor.stored()),
        kind => with_type!(kind, T in [f32], Scales::F32(tensor.stored::<T>())),
    })
}

impl MatMulNBits {
    /// For the inputs after the first.
    pub(crate) fn pack(&self, inputs: &[Option<&Tensor>]) -> Result<Linear> {
        let cx = Context::detached();
        let tensors = inputs.iter().flatten().map(|tensor| cx.dense(tensor)).collect::<Result<Vec<_>>>()?;
        let zero_points = match tensors.get(2) {
            None => ZeroPoints::Absent,
            Some(packed) if packed.kind() == Type::U8 => ZeroPoints::Packed(packed.stored()),
            Some(floats) => ZeroPoints::Floats(scales(floats)?),
        };
        let Self { features, depth, bits, block_size, precision } = *self;
        let narrow = cx.narrowed(&tensors[1], &[Type::F16])?;
        let (quants, scales) = (tensors[0].stored(), scales(&narrow)?);
        let weights =
            PackedWeights::from_nbits(NBits { features, depth, bits, block_size, quants, scales, zero_points })?;
        Ok(Linear { weights: weights.into(), precision })
    }
}
