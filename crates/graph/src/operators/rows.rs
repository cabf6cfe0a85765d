//! Operators on whole rows, which are made of some of a tensor's axes.

use std::borrow::Cow;

use anyhow::{Context as _, Result};
use millstone::inventory::Operation;
use millstone::{Input, MatMut, Norm, Operand, Output, Routines};

use super::context::{Call, Context};
use super::epilogue::{Epilogue, place};
use super::steps::Placed;
use super::views::axis_of;
use super::{Arithmetic, Op};
use crate::tensor::{Dims, Layout, Tensor, Type, fits, with_type};

/// Some axes, which may count from the end.
#[derive(Clone, Debug, PartialEq)]
pub enum Axes {
    /// Just these.
    List(Vec<i64>),
    /// This one and all after it.
    From(i64),
}

impl Axes {
    /// Whether they are just the last of so many.
    pub(crate) fn is_last(&self, rank: usize) -> bool {
        let is_last = |axis: i64| rank > 0 && (axis == -1 || axis == rank as i64 - 1);
        match self {
            Self::List(axes) => matches!(axes[..], [axis] if is_last(axis)),
            Self::From(first) => is_last(*first),
        }
    }

    /// In rising order.
    pub(crate) fn of(&self, rank: usize) -> Result<Dims> {
        let mut axes: Dims = match *self {
            Self::List(ref axes) => axes.iter().map(|&axis| axis_of(axis, rank)).collect::<Result<_>>()?,
            Self::From(first) if first == rank as i64 => Dims::new(),
            Self::From(first) => (axis_of(first, rank)?..rank).collect(),
        };
        axes.sort_unstable();
        axes.dedup();
        Ok(axes)
    }
}

/// A tensor whose elements make a matrix with contiguous rows.
struct Rows<'a> {
    tensor: Cow<'a, Tensor>,
    dims: [usize; 2],
    /// That in which the same matrix with no gaps is a tensor like the original.
    layout: Layout,
}

impl<'a> Rows<'a> {
    fn new(cx: &Context<'_>, x: &'a Tensor, axes: &Axes) -> Result<Self> {
        if let (true, [outer @ .., cols]) = (x.layout.is_dense() && axes.is_last(x.rank()), x.dims()) {
            let dims = [outer.iter().product(), *cols];
            return Ok(Self { tensor: Cow::Borrowed(x), dims, layout: Layout::dense(x.dims()) });
        }
        let (x, axes) = (cx.strided(x)?, axes.of(x.rank())?);
        let mut order = x.layout.stored_order().context("it is strided")?;
        order.sort_by_key(|axis| axes.contains(axis));
        let (outer, inner) = order.split_at(order.len() - axes.len());
        let dims = [outer, inner].map(|axes| axes.iter().map(|&axis| x.dims()[axis]).product());
        let tensor = Cow::Owned(cx.with_contiguous_rows(&cx.permuted(&x, &order)?.reshaped(&dims))?);
        Ok(Self { tensor, dims, layout: Layout::ordered(x.dims(), &order) })
    }
}

/// Its stages are views of its output.
pub fn softmax(call: Call<'_, '_>, axes: &Axes, is_log: bool, is_safe: bool) -> Result<Tensor> {
    let (cx, Rows { tensor: x, dims, layout }) = (call.cx, Rows::new(call.cx, call.input(0)?, axes)?);
    let epilogue = Epilogue::limited(call.stages, Type::F32, layout, &dims, |stage| matches!(stage.op, Op::View(_)));
    epilogue.run(call, |y| {
        cx.note("Softmax", Some(if is_log { Operation::LogSoftmax } else { Operation::Softmax }));
        let io = (x.as_matrix::<f32>(dims)?, y.stored_mut::<f32>()?);
        if is_log { cx.routines().log_softmax(io) } else { cx.routines().softmax(io) }?;
        // A row is NaN throughout, or nowhere.
        let rows = y.stored_mut::<f32>()?.chunks_mut(dims[1]);
        rows.filter(|row| is_safe && row[0].is_nan()).for_each(|row| row.fill(0.0));
        Ok(())
    })
}

/// Its first stages may be its scale, its bias and the rounding of its output to 8 bits.
pub fn norm(call: Call<'_, '_>, axes: &Axes, epsilon: f32, subtracts_mean: bool) -> Result<Tensor> {
    /// So many floats stay in the L1 cache until they are rounded.
    const BLOCK: usize = 1 << 12;
    let (cx, Rows { tensor: x, dims: dims @ [rows, cols], layout }) =
        (call.cx, Rows::new(call.cx, call.input(0)?, axes)?);
    let (mut norm, mut stages) = (Norm::new(epsilon), call.stages);
    let mut take = |wanted: Arithmetic| {
        let (stage, rest) =
            stages.split_first().filter(|(own, _)| matches!(own.op, &Op::Arithmetic(own) if own == wanted))?;
        let operand = stage.operand().filter(|own| own.kind() == Type::F32 && fits(own.dims(), layout.dims()))?;
        let Placed::Ready(Operand::PerColumn(values)) = place(operand, &layout, &dims)? else { return None };
        stages = rest;
        Some(values)
    };
    norm = take(Arithmetic::Mul).into_iter().fold(norm, Norm::scale);
    norm = take(Arithmetic::Add).into_iter().fold(norm, Norm::bias);
    let epilogue = Epilogue::limited(stages, Type::F32, layout, &dims, |stage| matches!(stage.op, Op::Quantize));
    epilogue.run(call, |y| {
        let (pass, routine) = if subtracts_mean { ("LayerNorm", Operation::LayerNorm) } else { ("RmsNorm", Operation::RmsNorm) };
        cx.note(pass, Some(routine));
        let x = x.as_matrix::<f32>(dims)?;
        let Some(affine) = epilogue.quantization else {
            return normalize(cx.routines(), (norm, subtracts_mean), x, MatMut::row_major(y.stored_mut::<f32>()?, rows, cols)?);
        };
        let height = BLOCK.div_ceil(cols);
        with_type!(y.kind(), Y in [u8, i8], {
            cx.share(rows * cols, y.stored_mut::<Y>()?.chunks_mut(height * cols).enumerate(), |(block, y)| {
                let (mut floats, x) = (vec![0f32; y.len()], x.slice_rows(block * height..block * height + y.len() / cols)?);
                normalize(Routines::new(), (norm, subtracts_mean), x, &mut floats)?;
                affine.quantize(Routines::new(), &floats, y)
            })
        })
    })
}

fn normalize(
    routines: Routines<'_>,
    (norm, subtracts_mean): (Norm<'_>, bool),
    x: impl Input,
    y: impl Output,
) -> Result<()> {
    Ok(if subtracts_mean { routines.layer_norm(norm, (x, y)) } else { routines.rms_norm(norm, (x, y)) }?)
}
