//! Batches of 8-bit products whose two sides both vary. Each matrix of the right side is packed as its turn comes.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use millstone::inventory::Operation;
use millstone::{Element, Executor, MatMut, Product, Quantization, Routines};

use super::context::{Call, Context, Serial, Stage};
use super::epilogue::{Epilogue, options};
use super::linear::{MAX_INTEGER_DEPTH, pack_bytes};
use super::matmul::{Sides, floats};
use super::quantize::{self, to_floats};
use super::{Arithmetic, Axes, Op, Outputs, rows};
use crate::tensor::{Layout, Number, Tensor, Type, with_type};

/// With fewer rows, packing a matrix of bytes costs more than it saves over multiplying in `f32`.
const MIN_PACKED_ROWS: usize = 96;
/// No sum of this many 8-bit products is rounded in `f32`.
const MAX_FLOAT_DEPTH: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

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

/// `MatMulInteger`.
pub fn integers(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, (a, b)) = (call.cx, (call.input(0)?, call.input(1)?));
    let sides = Sides::new(cx, a, b)?;
    let [rows, depth, _] = sides.sizes;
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
        with_type!(y.kind(), Y in [i32, f32, u8, i8], multiply_each(call, &sides, &epilogue, y.stored_mut::<Y>()?, |_, _| Ok(())))
    })
}

/// The weights of 8-bit attention: `MatMulInteger` and its stages, a softmax, and `DynamicQuantizeLinear`.
///
/// Each head's softmax, and the range of that, are taken while its scores are still in cache.
pub fn weights(call: Call<'_, '_>, axes: &Axes) -> Result<Outputs> {
    let (cx, call) = (call.cx, Call { targets: &[], ..call });
    let sides = Sides::new(cx, call.input(0)?, call.input(1)?)?;
    let epilogue = Epilogue::new(call.stages, Type::I32, Layout::dense(&sides.output), &sides.frame());
    let ([rows, depth, cols], dims) = (sides.sizes, epilogue.layout.dims());
    let has_rows = epilogue.layout.is_dense() && dims.last() == Some(&cols) && axes.is_last(dims.len());
    let is_packed = rows >= MIN_PACKED_ROWS && depth <= MAX_INTEGER_DEPTH;
    if !(has_rows && is_packed && epilogue.kind == Type::F32 && epilogue.rest.is_empty()) {
        let weights = rows::softmax(Call::new(cx, &[Some(&integers(call)?)]), axes, false, false)?;
        return quantize::dynamic(cx, &weights, None);
    }
    // The bits of magnitudes are in their order, with NaN above all.
    let greatest = AtomicU32::new(0);
    let weights = epilogue.run(call, |y| {
        multiply_each(call, &sides, &epilogue, y.stored_mut::<f32>()?, |scores, executor| {
            Routines::new().executor(executor).softmax(MatMut::row_major(scores, rows, cols)?)?;
            let [_, own] = Routines::new().executor(executor).range(&*scores)?;
            greatest.fetch_max(own.abs().to_bits(), Ordering::Relaxed);
            Ok(())
        })?;
        cx.note("Softmax", Some(Operation::Softmax));
        Ok(())
    })?;
    quantize::dynamic(cx, &weights, Some([0.0, f32::from_bits(greatest.into_inner())]))
}

/// Writes each matrix of `y`, and hands it to `finish` with the threads that it has.
fn multiply_each<Y: Number + Element<Epilogue = f32>>(
    call: Call<'_, '_>,
    sides: &Sides,
    epilogue: &Epilogue<'_>,
    y: &mut [Y],
    finish: impl Fn(&mut [Y], &dyn Executor) -> Result<()> + Sync,
) -> Result<()> {
    let (cx, [rows, depth, cols]) = (call.cx, sides.sizes);
    cx.note("MatMul", None);
    let (a, b) = (matrices(&cx.strided(&sides.a)?), matrices(&cx.strided(&sides.b)?));
    let zeros = [zero_points(cx, call.input(2)?, &sides.batch)?, zero_points(cx, call.input(3)?, &sides.batch)?];
    let operands = Vec::from_iter(epilogue.steps.pending.iter().map(|own| matrices(&own.tensor)));
    // Threads take whole matrices.
    let (executor, elements) =
        if a.len() == 1 { (cx.executor, 0) } else { (&Serial as _, y.len() + a.len() * depth * cols) };
    cx.share(elements, y.chunks_mut(rows * cols).enumerate(), |(item, y)| {
        let weights = pack_bytes(&b[item], Quantization { scales: &[1.0], zero_points: &zeros[1][item] })?;
        let input = Quantization { scales: &[epilogue.sum_scale], zero_points: &zeros[0][item] };
        let mut steps = epilogue.steps.clone();
        steps.pending.iter_mut().zip(&operands).for_each(|(own, all)| own.tensor = all[item].clone());
        steps.with(|steps| {
            let product = Product::new().executor(executor).input_quantization(input);
            let (product, y) = (options(product, steps, epilogue.quantization), MatMut::row_major(y, rows, cols)?);
            with_type!(a[item].kind(), A in [u8, i8], Ok(product.linear(a[item].matrix::<A>()?, &weights, y)?))
        })?;
        finish(y, executor)
    })
}
