//! Attention that a model spells out, without its matrix of scores.
//!
//! The stages between its two products are read on each run. If they turn out to be more than a scale, a soft cap, a
//! mask and a softmax over the keys, they run as written.

use anyhow::{Context as _, Result};
use millstone::inventory::Operation;
use millstone::{Attention, Step, bf16, f16};

use super::context::{Call, Context, Stage};
use super::masks::{ABSORBS_SCORES, MAX_SCORE};
use super::matmul::{self, Sides, with_matrix};
use super::{Arithmetic, Op, View};
use crate::tensor::{Dims, Layout, Run, Tensor, Type, fits, with_type};

/// What the stages do to the scores.
struct Weighing {
    scale: f32,
    /// Whether the scaled scores go through a `tanh`, and by what they are then multiplied.
    soft_cap: Option<f32>,
    /// It is added, and has the scores' dimensions.
    mask: Option<Tensor>,
    is_safe: bool,
    /// Those of the weights.
    dims: Dims,
}

impl Weighing {
    fn new(cx: &Context<'_>, stages: &[Stage<'_>], scores: &[usize]) -> Result<Option<Self>> {
        let mut own = Self { scale: 1.0, soft_cap: None, mask: None, is_safe: false, dims: scores.into() };
        for stage in stages {
            let operand = |slot: usize| stage.inputs[slot].filter(|operand| fits(operand.dims(), &own.dims));
            let single = |slot: usize| operand(slot)?.single();
            let mut bias = None;
            match (stage.op, stage.side) {
                (Op::View(view @ View::Reshape { .. }), _) => {
                    let dims = view.of(&Layout::dense(&own.dims), stage.operand())?.context("it is dense")?;
                    own.dims = dims.dims().into();
                    if own.dims.last_chunk::<2>() != scores.last_chunk() {
                        return Ok(None);
                    }
                }
                (Op::Softmax { axes, is_log: false, is_safe }, _)
                    if *axes.of(own.dims.len())? == [own.dims.len() - 1] =>
                {
                    own.is_safe = *is_safe;
                }
                (Op::Arithmetic(arithmetic @ (Arithmetic::Mul | Arithmetic::Div)), side)
                    if own.mask.is_none() && (side == 0 || *arithmetic == Arithmetic::Mul) =>
                {
                    let Some(factor) = single(1 - side) else { return Ok(None) };
                    let scale = own.soft_cap.as_mut().unwrap_or(&mut own.scale);
                    *scale = if *arithmetic == Arithmetic::Mul { *scale * factor } else { *scale / factor };
                }
                (Op::Step(Step::Tanh), _) if own.mask.is_none() && own.soft_cap.is_none() => own.soft_cap = Some(1.0),
                (Op::Arithmetic(Arithmetic::Add), side) if operand(1 - side).is_some() => {
                    bias = operand(1 - side).cloned()
                }
                (Op::Where, side) if single(3 - side).is_some_and(|fill| fill <= ABSORBS_SCORES) => {
                    let (Some(condition), Some(fill)) = (operand(0), operand(3 - side)) else { return Ok(None) };
                    let (earlier, mut choices) = (own.mask.take(), [fill, fill]);
                    let kept =
                        earlier.map_or_else(|| Tensor::new(&[], &[0f32]), |mask| Ok(mask.reshaped(&own.dims)))?;
                    choices[side - 1] = &kept;
                    bias = Some(cx.select_mask([condition, choices[0], choices[1]])?);
                }
                _ => return Ok(None),
            }
            if let Some(mut bias) = bias {
                if let Some(earlier) = own.mask.take() {
                    bias = cx.add_masks([&earlier.reshaped(&own.dims), &bias])?;
                }
                own.mask = Some(cx.broadcast(&bias, &own.dims)?);
            }
        }
        let cap = own.soft_cap.unwrap_or(1.0);
        own.scale *= cap;
        Ok((own.scale.is_finite() && cap.is_normal() && cap > 0.0).then_some(own))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The outermost run of a batch of matrices' items, if it has several, and the innermost.
fn batch_runs(x: &Tensor, items: usize) -> [Option<Run>; 2] {
    let Some(axes) = x.layout.reshaped(&[items, x.len() / items]).by_axis() else { return [None; 2] };
    [axes.of(0).next().filter(|run| run.len < items), axes.of(0).last()]
}

/// A batch of matrices as `[sequences, heads, rows, columns]`, with one of each `group` heads that are the same.
fn by_head(cx: &Context<'_>, x: Tensor, [sequences, heads]: [usize; 2], group: usize) -> Result<Tensor> {
    let (rows, cols) = (x.dims()[x.rank() - 2], x.dims()[x.rank() - 1]);
    let first = match group {
        1 => x,
        _ => cx.sliced(&x.into_shape(&[sequences, heads / group, group, rows, cols]), 2, 0, 1)?,
    };
    let first = first.into_shape(&[sequences, heads / group, rows, cols]);
    if first.layout.is_strided() { Ok(first) } else { cx.strided(&first) }
}

/// Nothing if the model's own nodes would give something else.
fn fused(call: Call<'_, '_>) -> Result<Option<Tensor>> {
    let (cx, inputs) = (call.cx, [call.input(0)?, call.input(1)?, call.input(2)?]);
    if inputs.iter().any(|input| input.rank() < 2 || input.len() == 0) {
        return Ok(None);
    }
    let (Sides { a: q, b: k, batch, sizes: [queries, depth, keys], output }, v) =
        (Sides::new(cx, inputs[0], inputs[1])?, inputs[2]);
    let Some(weighing) = Weighing::new(cx, call.stages, &output)? else { return Ok(None) };
    let (mut dims, size) = (weighing.dims.clone(), v.dims()[v.rank() - 1]);
    let of_values = with_matrix(&dims[..dims.len() - 2], [keys, size]);
    if depth.max(size) > Attention::MAX_HEAD_SIZE || !fits(v.dims(), &of_values) || v.dims()[v.rank() - 2] != keys {
        return Ok(None);
    }
    let (k, v, items) = (cx.transposed(&k)?, cx.broadcast(v, &of_values)?, batch.iter().product::<usize>());

    // Exporters merge the batch with the heads, and repeat the heads of keys and values. Their runs still tell.
    let outer_run = |x: &Tensor| batch_runs(x, items)[0].map(|run| run.len);
    let sequences = weighing.mask.iter().chain([&q]).find_map(outer_run).unwrap_or(items / batch.last().unwrap_or(&1));
    let heads = items / sequences;
    let repeats = |x: &Tensor| batch_runs(x, items)[1].filter(|run| run.stride == 0).map_or(1, |run| run.len);
    let (group, shape) = (gcd(heads, gcd(repeats(&k), repeats(&v))), [sequences, heads]);
    let (q, k, v) = (by_head(cx, q, shape, 1)?, by_head(cx, k, shape, group)?, by_head(cx, v, shape, group)?);
    let mask = weighing.mask.map(|mask| cx.survey(&mask.into_shape(&[sequences, heads, queries, keys])));
    let mask = mask.transpose()?.unwrap_or_default();

    // millstone ignores a hidden key and its value, and gives zeros to a query that sees nothing. The model's own nodes
    // may give NaN for each.
    let has_reasonable_scores = || {
        let factor = f64::from(weighing.scale.abs().max(1.0)) * depth as f64;
        anyhow::Ok(cx.largest(&q)? * cx.largest(&k)? * factor < f64::from(MAX_SCORE))
    };
    if mask.blinds && !weighing.is_safe || mask.hides && !(has_reasonable_scores()? && cx.is_finite(&v)?) {
        return Ok(None);
    }
    let attention = Attention::new().executor(cx.executor).scale(weighing.scale).propagate_nan();
    let attention = mask.apply(weighing.soft_cap.into_iter().fold(attention, Attention::soft_cap))?;
    // The next product wants each query's heads together.
    let layout = Layout::ordered(&[sequences, heads, queries, size], &[0, 2, 1, 3]);
    let mut y = cx.allocate(Type::F32, layout.clone())?;
    with_type!(k.kind(), C in [f32, f16, bf16], {
        attention.run(q.view::<f32>()?, k.view::<C>()?, v.view::<C>()?, y.part_mut::<f32>(&layout)?)?;
    });
    let may_be_blind = !mask.hides && y.stored::<f32>().chunks(size).any(|row| row[0] == 0.0);
    if !cx.is_finite(&y)? || may_be_blind && !has_reasonable_scores()? {
        return Ok(None);
    }
    cx.note("Attention", Some(Operation::attention(queries, keys, [depth, size])));
    *dims.last_mut().context("weights are matrices")? = size;
    Ok(Some(y.into_shape(&dims)))
}

pub fn attend(call: Call<'_, '_>) -> Result<Tensor> {
    if let Some(y) = fused(call)? {
        return Ok(y);
    }
    let weights = matmul::floats(Call { targets: &[], ..call })?;
    matmul::floats(Call::new(call.cx, &[Some(&weights), call.optional(2)]))
}
