//! Batches of products whose two sides both vary.

use anyhow::{Result, ensure};

use super::Op;
use super::context::{Call, Context};
use super::copies::MAX_RANK;
use super::epilogue::Epilogue;
use crate::tensor::{Dims, Layout, Tensor, Type, broadcast};

/// The shape of a product, as in NumPy.
pub fn product_dims(a: &[usize], b: &[usize]) -> Result<Dims> {
    ensure!(!a.is_empty() && !b.is_empty(), "it takes no scalar");
    let [(left, a), (right, b)] = [a, b].map(|dims| dims.split_at(dims.len().saturating_sub(2)));
    ensure!(a[a.len() - 1] == b[0], "the depths of its two sides are {} and {}", a[a.len() - 1], b[0]);
    let mut dims = broadcast(left, right)?;
    a[..a.len() - 1].iter().chain(&b[1..]).for_each(|&len| dims.push(len));
    Ok(dims)
}

/// The shape of a batch of such matrices.
pub fn with_matrix(batch: &[usize], matrix: [usize; 2]) -> Dims {
    let mut dims = Dims::from_slice(batch);
    matrix.into_iter().for_each(|len| dims.push(len));
    dims
}

/// Both sides as batches of matrices, which have the same batch axes.
pub struct Sides {
    pub a: Tensor,
    pub b: Tensor,
    pub batch: Dims,
    /// The rows, the depth and the columns.
    pub sizes: [usize; 3],
    pub output: Dims,
}

impl Sides {
    pub fn new(cx: &Context<'_>, a: &Tensor, b: &Tensor) -> Result<Self> {
        let output = product_dims(a.dims(), b.dims())?;
        let a = if a.rank() == 1 { a.reshaped(&[1, a.len()]) } else { a.clone() };
        let b = if b.rank() == 1 { b.reshaped(&[b.len(), 1]) } else { b.clone() };
        let batch = broadcast(&a.dims()[..a.rank() - 2], &b.dims()[..b.rank() - 2])?;
        let sizes = [a.dims()[a.rank() - 2], a.dims()[a.rank() - 1], b.dims()[b.rank() - 1]];
        let side = |x: Tensor, matrix| match with_matrix(&batch, matrix) {
            dims if x.dims() == &dims[..] => Ok(x),
            dims => cx.broadcast(&x, &dims),
        };
        Ok(Self { a: side(a, [sizes[0], sizes[1]])?, b: side(b, [sizes[1], sizes[2]])?, batch, sizes, output })
    }

    /// Those of the output's matrices.
    pub fn frame(&self) -> Dims {
        with_matrix(&self.batch, [self.sizes[0], self.sizes[2]])
    }
}

pub fn floats(call: Call<'_, '_>) -> Result<Tensor> {
    let cx = call.cx;
    let mut sides = Sides::new(cx, &cx.cast(call.input(0)?, Type::F32)?, &cx.cast(call.input(1)?, Type::F32)?)?;
    if sides.a.rank() > MAX_RANK {
        let (items, [rows, depth, cols]) = (sides.batch.iter().product(), sides.sizes);
        (sides.a, sides.b) = (sides.a.reshaped(&[items, rows, depth]), sides.b.reshaped(&[items, depth, cols]));
        sides.batch = Dims::from_slice(&[items]);
    }
    let (frame, layout) = (sides.frame(), Layout::dense(&sides.output));
    let epilogue = Epilogue::limited(call.stages, Type::F32, layout, &frame, |stage| !matches!(stage.op, Op::Quantize));
    let (a, b) = (cx.strided(&sides.a)?, cx.strided(&sides.b)?);
    epilogue.run_product(call, "MatMul", |product, y| {
        Ok(product.matmul_batch(a.view()?, b.view()?, y.part_mut(&Layout::dense(&frame))?)?)
    })
}
