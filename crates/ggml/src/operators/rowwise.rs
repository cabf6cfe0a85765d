//! Norms, softmax and sums, each along the rows.

use millstone::{Norm, Operand, Result, Step};

use super::elementwise::{Elementwise, transform};
use crate::context::Context;
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::View;

/// Whether it goes from contiguous rows of `f32` to the same, which routines take at any length.
fn has_plain_rows(node: Tensor<'_>) -> bool {
    [node.source(0), node].iter().all(|tensor| tensor.kind() == Type::F32 && tensor.view().has_contiguous_rows())
}

pub fn accepts_norm(node: Tensor<'_>) -> bool {
    has_plain_rows(node) && node.float(0) >= 0.0 && node.float(0).is_finite()
}

/// A norm's input, options and output. It takes on the product by its weights that usually follows.
fn norm_of<'g>(node: Tensor<'g>, later: &mut Later<'g>) -> (View<'g>, Norm<'g>, View<'g>) {
    let (y, norm) = (node.view(), Norm::new(node.float(0)));
    let scaling = Elementwise::take_in_place(later, &y, |next| next.column_scales().is_some());
    (node.source(0).view(), scaling.and_then(|next| next.column_scales()).map_or(norm, |scales| norm.scale(scales)), y)
}

pub fn rms_norm<'g>(node: Tensor<'g>, later: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (x, norm, y) = norm_of(node, later);
    transform!(x, y, io => context.calls.routines().rms_norm(norm, io))
}

pub fn layer_norm<'g>(node: Tensor<'g>, later: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (x, norm, y) = norm_of(node, later);
    transform!(x, y, io => context.calls.routines().layer_norm(norm, io))
}

/// Its row leaves out sinks and ALiBi, which only attention without `FLASH_ATTN_EXT` has.
pub fn accepts_softmax(node: Tensor<'_>) -> bool {
    has_plain_rows(node) && node.optional_source(1).is_none_or(|mask| matches!(mask.kind(), Type::F32 | Type::F16))
}

pub fn softmax<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (x, y, calls) = (node.source(0).view(), node.view(), &mut context.calls);
    let (scale, [_, queries, heads, sequences]) = (Step::Mul(Operand::Scalar(node.float(0))), y.dims());
    let Some(mask) = node.optional_source(1).map(Tensor::view) else {
        transform!(x, y, io => calls.routines().map(&[scale], io))?;
        return calls.routines().softmax(y.tensor_mut::<f32>()?);
    };
    for (head, sequence) in (0..heads * sequences).map(|index| (index % heads, index / heads)) {
        let [x, y] = [x, y].map(|view| view.at(2, head).at(3, sequence));
        let mask = mask.slice(1, 0..queries).at(2, head % mask.dims()[2]).at(3, sequence % mask.dims()[3]);
        let mask =
            if mask.kind() == Type::F16 { Operand::F16(mask.matrix()?) } else { Operand::Matrix(mask.matrix()?) };
        transform!(x, y, io => calls.routines().map(&[scale, Step::Add(mask)], io))?;
        calls.routines().softmax(y.matrix_mut::<f32>()?)?;
    }
    Ok(())
}

pub fn accepts_sum(node: Tensor<'_>) -> bool {
    has_plain_rows(node) && node.view().is_contiguous()
}

pub fn sum<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    context.calls.routines().sum(node.source(0).view().tensor::<f32>()?, node.view().values_mut()?)
}
