//! Attention that a model spells out, without its matrix of scores.

use millstone::inventory::Operation;
use millstone::{Attention, DataType, Mask, MatMut, MatRef, Product, Routines, Shape, TensorMut, TensorRef};
use tract_ndarray::{ArrayViewD, ArrayViewMut2, Axis, Dimension, Zip};
use tract_onnx::tract_core::internal::*;

use super::rows::zero_nans;
use super::steps::{Spans, spanned};
use super::{Call, Fill, MatMul, Operator, Steps, elements, on};
use crate::layout::Layout;

#[derive(Debug)]
pub enum Masking {
    Added(Spans),
    /// With a value so low that adding it to a finite score gives the same.
    Filled(Fill),
}

/// The inputs are the queries, the keys, the values and perhaps a mask.
#[derive(Debug)]
pub struct Attend {
    /// The product of the queries and the keys.
    pub scores: MatMul,
    pub values: Layout,
    pub scale: f32,
    pub mask: Option<Masking>,
    /// Whether the softmax gives 0 in place of NaN.
    pub is_safe: bool,
    /// Whether the output is stored with its queries before its heads, as the next product wants it.
    pub merges_heads: bool,
}

/// What is added to the scores, with its shape.
type Bias<'a> = (Cow<'a, [f32]>, TVec<usize>);

/// The output, in the order of the scores' axes.
struct Output<'a> {
    elements: &'a mut [f32],
    dims: TVec<usize>,
    strides: TVec<isize>,
}

fn are_finite(values: &[f32]) -> bool {
    // Without an early exit, the loop is vectorised.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// The largest magnitude, or NaN if there is one. Magnitudes are ordered as their bits are, with NaN last.
fn largest(values: &[f32]) -> f64 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits() as i32)) as u32).into()
}

/// A view whose batch axes are broadcast to these.
fn broadcast<'a>(layout: &Layout, tensor: &'a Tensor, batch: &[usize]) -> TractResult<TensorRef<'a, f32>> {
    let mut dims = layout.dims(tensor);
    dims[..batch.len()].copy_from_slice(batch);
    Ok(TensorRef::strided(elements(tensor)?, &dims, &layout.strides(tensor))?)
}

/// Where the matrix at this index of a batch starts, and its shape.
fn matrix_at(index: &[usize], dims: &[usize], strides: &[isize]) -> (usize, Shape) {
    let (start, rows) = (index.iter().zip(strides).map(|(&index, &stride)| index * stride as usize).sum(), index.len());
    (start, Shape::strided(dims[rows], dims[rows + 1], strides[rows], strides[rows + 1].max(1)))
}

impl Attend {
    pub const MAX_BATCH_AXES: usize = 2;

    /// Turns the output's axes into the stored ones, and back.
    pub fn swap_heads<T>(&self, axes: &mut [T]) {
        if self.merges_heads {
            axes.swap(axes.len() - 3, axes.len() - 2);
        }
    }

    fn bias<'a>(&self, inputs: &'a [TValue], scores: &[usize]) -> TractResult<Option<Bias<'a>>> {
        Ok(match &self.mask {
            None => None,
            Some(Masking::Added(spans)) => Some((elements(&inputs[3])?.into(), spanned(spans, scores))),
            Some(Masking::Filled(Fill { value, when, spans })) => {
                let bias = |condition: &bool| if condition == when { *value } else { 0.0 };
                Some((elements(&inputs[3])?.iter().map(bias).collect(), spanned(spans, scores)))
            }
        })
    }

    /// Whether the queries and keys are too small for any score to be infinite, before its scale or after.
    fn has_finite_scores(&self, inputs: &[TValue]) -> TractResult<bool> {
        let term = largest(elements(&inputs[0])?) * largest(elements(&inputs[1])?);
        let factor = f64::from(self.scale.abs().max(1.0)) * Attention::MAX_HEAD_SIZE as f64;
        Ok(term * factor < f64::from(f32::MAX / 2.0))
    }

    /// millstone's attention ignores a masked key and any value whose weight is 0, and gives zeros to a query whose
    /// scores are all minus infinity. The model's own nodes may give NaN for each.
    fn hides_nans(&self, inputs: &[TValue], bias: Option<&Bias<'_>>, output: &[f32]) -> TractResult<bool> {
        let sees_nothing = |row: &[f32]| row.iter().all(|&bias| bias == f32::NEG_INFINITY);
        let (bias, keys) = bias.map_or((&[][..], 1), |(bias, dims)| (&bias[..], dims[dims.len() - 1].max(1)));
        let may_hide_scores = bias.iter().any(|&bias| bias != 0.0) || output.contains(&0.0);
        Ok(!self.is_safe && bias.chunks(keys).any(sees_nothing)
            || !are_finite(elements(&inputs[2])?)
            || may_hide_scores && !self.has_finite_scores(inputs)?)
    }

    /// The model's own steps, a head at a time.
    fn spell_out(
        &self,
        mut call: Call<'_>,
        shape: &[usize],
        bias: Option<&Bias<'_>>,
        y: Output<'_>,
    ) -> TractResult<()> {
        let (batch, &[queries, keys]) = shape.split_last_chunk().context("scores are matrices")?;
        let (mut scores, replaces) = (vec![0f32; queries * keys], matches!(self.mask, Some(Masking::Filled(_))));
        let bias = bias.map(|(bias, dims)| ArrayViewD::from_shape(&**dims, bias)).transpose()?;
        for index in tract_ndarray::indices(batch) {
            let side = |slot: usize, layout: &Layout| {
                let tensor = &call.inputs[slot];
                let (start, shape) = matrix_at(index.slice(), &layout.dims(tensor), &layout.strides(tensor));
                TractResult::Ok(MatRef::new(&elements::<f32>(tensor)?[start..], shape)?)
            };
            let (q, k, v) = (side(0, &self.scores.sides[0])?, side(1, &self.scores.sides[1])?, side(2, &self.values)?);
            on!(call, Product::new()).matmul(q, k, MatMut::row_major(&mut scores, queries, keys)?)?;
            scores.iter_mut().for_each(|score| *score *= self.scale);
            if let Some(bias) = &bias {
                let bias = bias.broadcast(shape).context("the mask broadcasts")?;
                Zip::from(ArrayViewMut2::from_shape((queries, keys), &mut scores)?.into_dyn())
                    .and(index.slice().iter().fold(bias, |bias, &index| bias.index_axis_move(Axis(0), index)))
                    .for_each(|score, &bias| *score = if replaces && bias != 0.0 { bias } else { *score + bias });
            }
            on!(call, Routines::new()).softmax(MatMut::row_major(&mut scores, queries, keys)?)?;
            if self.is_safe {
                zero_nans(&mut scores);
            }
            let (start, shape) = matrix_at(index.slice(), &y.dims, &y.strides);
            let (weights, y) =
                (MatRef::row_major(&scores, queries, keys)?, MatMut::new(&mut y.elements[start..], shape)?);
            on!(call, Product::new()).matmul(weights, v, y)?;
        }
        Ok(())
    }
}

impl Operator for Attend {
    fn name(&self) -> &'static str {
        "Attention"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (queries, keys, values) = (&call.inputs[0], &call.inputs[1], &call.inputs[2]);
        let scores = self.scores.output_shape(queries, keys);
        let (batch, last) = (&scores[..scores.len() - 2], scores.len() - 1);
        let mut dims = scores.clone();
        dims[last] = self.values.len(last, values);
        let mut stored = dims.clone();
        self.swap_heads(&mut stored);
        let mut strides = natural_strides(&stored);
        self.swap_heads(&mut strides);

        let output = call.runtime.output::<f32>(&stored, |elements| {
            let (mut attention, bias) = (Attention::new().scale(self.scale), self.bias(call.inputs, &scores)?);
            if let Some((bias, dims)) = &bias {
                attention = attention.mask(Mask::additive(TensorRef::new(bias, dims)?)?);
            }
            on!(call, attention).run(
                broadcast(&self.scores.sides[0], queries, batch)?,
                broadcast(&self.scores.sides[1], keys, batch)?.t(),
                broadcast(&self.values, values, batch)?,
                TensorMut::strided(elements, &dims, &strides)?,
            )?;
            if scores[last] > 0 && (self.hides_nans(call.inputs, bias.as_ref(), elements)? || !are_finite(elements)) {
                self.spell_out(call, &scores, bias.as_ref(), Output { elements, dims, strides })?;
            }
            Ok(())
        })?;
        Ok(tvec!(output))
    }

    fn routines(&self, inputs: &[TValue], _: &Steps) -> Vec<(Operation, DataType)> {
        let scores = self.scores.output_shape(&inputs[0], &inputs[1]);
        let last = scores.len() - 1;
        let sizes = [self.scores.sides[0].len(last, &inputs[0]), self.values.len(last, &inputs[2])];
        vec![(Operation::attention(scores[last - 1], scores[last], sizes), DataType::F32)]
    }
}
