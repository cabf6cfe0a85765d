//! Batches of products whose two sides both vary.

use anyhow::{Result, ensure};
use millstone::{MatMut, Product, Quantization};

use super::context::{Call, Context, Serial, Stage};
use super::copies::MAX_RANK;
use super::epilogue::{Epilogue, options};
use super::linear::{MAX_INTEGER_DEPTH, pack_bytes};
use super::quantize::to_floats;
use super::{Arithmetic, Op};
use crate::tensor::{Dims, Layout, Number, Tensor, Type, broadcast, with_type};

/// With fewer rows, packing a matrix of bytes costs more than it saves over multiplying in `f32`.
const MIN_PACKED_ROWS: usize = 96;
/// No sum of this many 8-bit products is rounded in `f32`.
const MAX_FLOAT_DEPTH: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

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
    fn frame(&self) -> Dims {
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
    let epilogue =
        Epilogue::limited(call.stages, Type::F32, layout, &frame, |_, stage| !matches!(stage.op, Op::Quantize));
    let (a, b) = (cx.strided(&sides.a)?, cx.strided(&sides.b)?);
    epilogue.run_product(call, "MatMul", |product, y| {
        Ok(product.matmul_batch(a.view()?, b.view()?, y.part_mut(&Layout::dense(&frame))?)?)
    })
}

/// Each matrix of a strided batch, in order.
fn matrices(x: &Tensor) -> Vec<Tensor> {
    let (strides, outer) = (x.layout.strides().unwrap_or_default(), x.rank() - 2);
    let mut starts = vec![x.layout.offset];
    for (&len, &stride) in x.dims()[..outer].iter().zip(&strides) {
        starts = starts.into_iter().flat_map(|start| (0..len).map(move |index| start + index * stride)).collect();
    }
    starts.into_iter().map(|start| x.viewed(Layout::strided(&x.dims()[outer..], &strides[outer..], start))).collect()
}

/// The zero points of one side for each item of a batch: one, or one for each row or column.
fn zero_points(cx: &Context<'_>, all: &Tensor, batch: &[usize]) -> Result<Vec<Vec<i32>>> {
    if all.rank() <= 1 {
        return Ok(vec![all.numbers()?; batch.iter().product()]);
    }
    let all = cx.broadcast(all, &[batch, &all.dims()[all.rank() - 2..]].concat())?;
    matrices(&cx.strided(&all)?).iter().map(Tensor::numbers).collect()
}

/// `MatMulInteger`, which packs each matrix of the right side as it comes to it.
pub fn integers(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, (a, b)) = (call.cx, (call.input(0)?, call.input(1)?));
    let sides = Sides::new(cx, a, b)?;
    let [rows, depth, cols] = sides.sizes;
    if depth > MAX_INTEGER_DEPTH {
        let [first, second] = [(0, depth / 2), (depth / 2, depth - depth / 2)].map(|(start, len)| {
            let (a, b) = (cx.sliced(a, a.rank() - 1, start, len)?, cx.sliced(b, b.rank().max(2) - 2, start, len)?);
            integers(Call::new(cx, &[Some(&a), Some(&b), call.optional(2), call.optional(3)]))
        });
        return cx.apply(cx.arithmetic(Arithmetic::Add, &first?, &second?)?, call.stages, call.target(0));
    }
    if let ([Stage { op: Op::Cast(Type::F32), .. }, stages @ ..], true) =
        (call.stages, rows < MIN_PACKED_ROWS && depth <= MAX_FLOAT_DEPTH)
        && [2, 3].iter().all(|&slot| call.optional(slot).is_some_and(|zero_point| zero_point.len() == 1))
    {
        let one = Tensor::new(&[], &[1f32])?;
        let [a, b] = [0, 1].map(|side| to_floats(cx, &[call.optional(side), Some(&one), call.optional(side + 2)]));
        return floats(Call { inputs: &[Some(&a?), Some(&b?)], stages, ..call });
    }
    let epilogue = Epilogue::new(call.stages, Type::I32, Layout::dense(&sides.output), &sides.frame());
    epilogue.run(call, |y| {
        cx.note("MatMul", None);
        let (a, b) = (matrices(&cx.strided(&sides.a)?), matrices(&cx.strided(&sides.b)?));
        let zeros = [zero_points(cx, call.input(2)?, &sides.batch)?, zero_points(cx, call.input(3)?, &sides.batch)?];
        let operands = Vec::from_iter(epilogue.steps.pending.iter().map(|own| matrices(&own.tensor)));
        // Threads take whole matrices.
        let executor = if a.len() == 1 { cx.executor } else { &Serial };
        let (scales, output) = ([epilogue.sum_scale], epilogue.quantization);
        let elements = y.len();
        with_type!(y.kind(), Y in [i32, f32, u8, i8], {
            let tasks = y.stored_mut::<Y>()?.chunks_mut(rows * cols).enumerate();
            cx.share(if a.len() == 1 { 0 } else { elements + a.len() * depth * cols }, tasks, |(item, y)| {
                let input = Quantization { scales: &scales, zero_points: &zeros[0][item] };
                let mut steps = epilogue.steps.clone();
                steps.pending.iter_mut().zip(&operands).for_each(|(own, all)| own.tensor = all[item].clone());
                steps.with(|steps| {
                    let product = options(Product::new().executor(executor).input_quantization(input), steps, output);
                    multiply_bytes(product, [&a[item], &b[item]], &zeros[1][item], MatMut::row_major(y, rows, cols)?)
                })
            })
        })
    })
}

fn multiply_bytes<Y: Number + millstone::Element<Epilogue = f32>>(
    product: Product<'_>,
    [a, b]: [&Tensor; 2],
    zero_points: &[i32],
    y: MatMut<'_, Y>,
) -> Result<()> {
    let weights = pack_bytes(b, Quantization { scales: &[1.0], zero_points })?;
    with_type!(a.kind(), A in [u8, i8], Ok(product.linear(a.matrix::<A>()?, &weights, y)?))
}
