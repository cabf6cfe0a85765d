//! Reductions, in whatever order their axes are stored.

use anyhow::{Context as _, Result};
use millstone::inventory::Operation;
use millstone::{Channels, Input, Pooling};
use num_traits::AsPrimitive;

use super::Axes;
use super::context::{Call, Context};
use crate::tensor::{Dims, Layout, Number, Tensor, Type};

/// What is taken of the elements along some axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are ONNX's own")]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    L2,
    LogSumExp,
    ArgMax { takes_last: bool },
    ArgMin { takes_last: bool },
}

/// A batch of matrices, each of whose columns is folded into one value.
struct Columns<'a, T> {
    elements: &'a [T],
    dims: [usize; 3],
}

impl<T: Copy + PartialOrd> Columns<'_, T> {
    /// `step` also gets the element's row.
    fn fold<A: Clone>(&self, mut totals: Vec<A>, step: impl Fn(&mut A, T, usize)) -> Vec<A> {
        let [_, rows, cols] = self.dims;
        for (totals, matrix) in totals.chunks_mut(cols).zip(self.elements.chunks((rows * cols).max(1))) {
            for (row, values) in matrix.chunks(cols).enumerate() {
                totals.iter_mut().zip(values).for_each(|(total, &value)| step(total, value, row));
            }
        }
        totals
    }

    fn fold_from<A: Clone>(&self, start: A, step: impl Fn(&mut A, T, usize)) -> Vec<A> {
        self.fold(vec![start; self.dims[0] * self.dims[2]], step)
    }

    /// The least or the greatest, given the range of the type. NaN wins.
    fn extreme(&self, is_max: bool, [least, greatest]: [T; 2]) -> Vec<T> {
        self.fold_from(if is_max { least } else { greatest }, |best, value, _| {
            let is_better = if is_max { value > *best } else { value < *best };
            *best = if is_better || value.partial_cmp(&value).is_none() { value } else { *best };
        })
    }

    fn place_of_extreme(&self, is_max: bool, takes_last: bool) -> Vec<i64> {
        let found = self.fold_from(None, |found: &mut Option<(T, usize)>, value, row| {
            let is_better = |(best, _)| takes_last && value == best || if is_max { value > best } else { value < best };
            if found.is_none_or(is_better) {
                *found = Some((value, row));
            }
        });
        found.into_iter().map(|found| found.map_or(0, |(_, row)| row as i64)).collect()
    }
}

impl Reduction {
    /// With a routine, which gives the sum for all but the extremes.
    fn of_rows(self, cx: &Context<'_>, x: impl Input, y: &mut [f32]) -> Result<()> {
        Ok(match self {
            Self::Max => cx.routines().max(x, y),
            Self::Min => cx.routines().min(x, y),
            _ => cx.routines().sum(x, y),
        }?)
    }

    /// Floats are added in `f64`. The result may have a wider type than it should.
    fn of_columns<T>(self, cx: &Context<'_>, x: &Tensor, dims: [usize; 3], range: [T; 2]) -> Result<Tensor>
    where
        T: Number + AsPrimitive<f64> + AsPrimitive<i64>,
    {
        fn list<T: Number>(values: impl IntoIterator<Item = T>) -> Result<Tensor> {
            let values = Vec::from_iter(values);
            Tensor::new(&[values.len()], &values)
        }
        let x = cx.cast(x, T::TYPE)?;
        let (columns, float) = (Columns { elements: x.stored::<T>(), dims }, AsPrimitive::<f64>::as_);
        let sums = || columns.fold_from(0.0, |sum, value, _| *sum += float(value));
        match self {
            Self::Sum if T::TYPE == Type::I64 => {
                list(columns.fold_from(0i64, |sum, value, _| *sum = sum.wrapping_add(value.as_())))
            }
            Self::Sum => list(sums()),
            Self::Mean => list(sums().into_iter().map(|sum| sum / dims[1] as f64)),
            Self::L2 => {
                list(columns.fold_from(0.0, |sum, value, _| *sum += float(value).powi(2)).into_iter().map(f64::sqrt))
            }
            Self::LogSumExp => {
                let shift = |greatest: T| (Some(float(greatest)).filter(|shift| shift.is_finite()).unwrap_or(0.0), 0.0);
                let shifts = columns.extreme(true, range).into_iter().map(shift).collect();
                let sums = columns
                    .fold(shifts, |(shift, sum): &mut (f64, f64), value, _| *sum += (float(value) - *shift).exp());
                list(sums.into_iter().map(|(shift, sum)| shift + sum.ln()))
            }
            Self::Max | Self::Min => list(columns.extreme(self == Self::Max, range)),
            Self::ArgMax { takes_last } => list(columns.place_of_extreme(true, takes_last)),
            Self::ArgMin { takes_last } => list(columns.place_of_extreme(false, takes_last)),
        }
    }

    /// Along the middle axis of a dense tensor of three.
    fn along(self, cx: &Context<'_>, x: &Tensor, dims @ [outer, len, inner]: [usize; 3]) -> Result<Tensor> {
        let is_place = matches!(self, Self::ArgMax { .. } | Self::ArgMin { .. });
        let (kind, reduced) = (if is_place { Type::I64 } else { x.kind() }, Layout::dense(&[outer, 1, inner]));
        let has_routine =
            matches!(self, Self::Sum | Self::Mean | Self::Max | Self::Min) && x.kind() == Type::F32 && len > 0;
        if reduced.len() == 0 {
            return cx.allocate(kind, reduced);
        }
        if has_routine && inner > 1 && self == Self::Mean {
            let (mut y, pooling) = (cx.allocate(kind, reduced.clone())?, Pooling::global_average(Channels::Last));
            cx.note("Pool", Some(Operation::AveragePool));
            pooling.executor(cx.executor).run(x.reshaped(&dims).view::<f32>()?, y.part_mut(&reduced)?)?;
            return Ok(y);
        }
        cx.note("Reduce", None);
        if has_routine && inner == 1 {
            let mut y = cx.allocate(kind, reduced)?;
            self.of_rows(cx, x.reshaped(&[outer, len]).matrix::<f32>()?, y.stored_mut()?)?;
            y.stored_mut::<f32>()?.iter_mut().filter(|_| self == Self::Mean).for_each(|sum| *sum /= len as f32);
            return Ok(y);
        }
        let y = match x.kind() {
            Type::F64 => self.of_columns(cx, x, dims, [f64::NEG_INFINITY, f64::INFINITY]),
            own if own.is_float() => self.of_columns(cx, x, dims, [f32::NEG_INFINITY, f32::INFINITY]),
            Type::Bool => self.of_columns(cx, x, dims, [0i64, 1]),
            Type::U8 => self.of_columns(cx, x, dims, [0, i64::from(u8::MAX)]),
            Type::I8 => self.of_columns(cx, x, dims, [i8::MIN, i8::MAX].map(i64::from)),
            Type::I32 => self.of_columns(cx, x, dims, [i32::MIN, i32::MAX].map(i64::from)),
            _ => self.of_columns(cx, x, dims, [i64::MIN, i64::MAX]),
        };
        cx.cast(&y?, kind)
    }
}

pub fn reduce(call: Call<'_, '_>, axes: &Axes, reduction: Reduction, keeps_axes: bool) -> Result<Tensor> {
    let (cx, x) = (call.cx, call.cx.strided(call.input(0)?)?);
    let (axes, mut order) = (axes.of(x.rank())?, x.layout.stored_order().context("it is strided")?);
    order.retain(|&mut axis| x.dims()[axis] != 1);
    // Axes that are stored apart are copied together.
    let first = order.iter().position(|axis| axes.contains(axis)).unwrap_or(order.len());
    let (outer, rest) = order.split_at_mut(first);
    rest.sort_by_key(|axis| !axes.contains(axis));
    let (along, inner) = rest.split_at(rest.iter().filter(|axis| axes.contains(axis)).count());
    let sizes = [&*outer, along, inner].map(|axes| axes.iter().map(|&axis| x.dims()[axis]).product());
    let y = reduction.along(cx, &cx.dense(&cx.permuted(&x, &order)?)?, sizes)?;

    let dims: Dims = (0..x.rank()).map(|axis| if axes.contains(&axis) { 1 } else { x.dims()[axis] }).collect();
    let kept: Dims = (0..x.rank()).filter(|axis| keeps_axes || !axes.contains(axis)).map(|axis| dims[axis]).collect();
    Ok(y.viewed(Layout::ordered(&dims, &order).reshaped(&kept)))
}
