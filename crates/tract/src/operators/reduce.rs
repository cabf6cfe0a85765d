//! Reductions. tract's own lose minus infinity, add 64-bit integers in 32 bits, and drift on long sums of floats.

use millstone::{MatRef, Routines};
use tract_num_traits::AsPrimitive;
use tract_onnx::tract_core::internal::*;

use super::{Call, Operator, elements, on};
use crate::graph::Reduction;
use crate::layout::Layout;

#[derive(Debug)]
pub struct Reduce {
    /// Three axes in order, of which the middle one is reduced.
    pub input: Layout,
    pub reduction: Reduction,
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

impl Reduce {
    /// Floats are added in `f64`. The result may have a wider type than it should.
    fn reduce<T>(&self, x: &Tensor, dims: [usize; 3], range: [T; 2]) -> TractResult<Tensor>
    where
        T: Datum + PartialOrd + AsPrimitive<f64> + AsPrimitive<i64>,
    {
        let x = x.cast_to::<T>()?;
        let (columns, float) = (Columns { elements: elements::<T>(&x)?, dims }, AsPrimitive::<f64>::as_);
        let sum = |term: fn(f64) -> f64| columns.fold_from(0.0, |sum, value, _| *sum += term(float(value)));
        let each =
            |values: Vec<f64>, finish: &dyn Fn(f64) -> f64| tensor1(&Vec::from_iter(values.into_iter().map(finish)));
        Ok(match self.reduction {
            Reduction::Sum if x.datum_type().is_integer() => {
                tensor1(&columns.fold_from(0i64, |sum, value, _| *sum = sum.wrapping_add(value.as_())))
            }
            Reduction::Sum => tensor1(&columns.fold_from(0.0, |sum, value, _| *sum += float(value))),
            Reduction::Mean => each(sum(|value| value), &|sum| sum / dims[1] as f64),
            Reduction::L2 => each(sum(|value| value * value), &f64::sqrt),
            Reduction::LogSumExp => {
                let shift = |greatest: T| (Some(float(greatest)).filter(|shift| shift.is_finite()).unwrap_or(0.0), 0.0);
                let shifts = columns.extreme(true, range).into_iter().map(shift).collect();
                let sums = columns
                    .fold(shifts, |(shift, sum): &mut (f64, f64), value, _| *sum += (float(value) - *shift).exp());
                tensor1(&Vec::from_iter(sums.into_iter().map(|(shift, sum)| shift + sum.ln())))
            }
            Reduction::Max => tensor1(&columns.extreme(true, range)),
            Reduction::Min => tensor1(&columns.extreme(false, range)),
            Reduction::ArgMax { takes_last } => tensor1(&columns.place_of_extreme(true, takes_last)),
            Reduction::ArgMin { takes_last } => tensor1(&columns.place_of_extreme(false, takes_last)),
        })
    }

    fn reduce_rows(&self, mut call: Call<'_>, [rows, cols]: [usize; 2]) -> TractResult<TValue> {
        let x = MatRef::row_major(elements::<f32>(&call.inputs[0])?, rows, cols)?;
        call.runtime.output::<f32>(&[rows, 1, 1], |y| {
            let routines = on!(call, Routines::new());
            match self.reduction {
                Reduction::Max => routines.max(x, y)?,
                Reduction::Min => routines.min(x, y)?,
                _ => routines.sum(x, y)?,
            }
            if self.reduction == Reduction::Mean {
                y.iter_mut().for_each(|sum| *sum /= cols as f32);
            }
            Ok(())
        })
    }
}

impl Operator for Reduce {
    fn name(&self) -> &'static str {
        "Reduce"
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>> {
        let x = &call.inputs[0];
        let (dims, own) = ([0, 1, 2].map(|axis| self.input.len(axis, x)), x.datum_type());
        let has_routine = matches!(self.reduction, Reduction::Sum | Reduction::Mean | Reduction::Max | Reduction::Min);
        if has_routine && own == DatumType::F32 && dims[1] > 0 && dims[2] == 1 {
            return Ok(tvec!(self.reduce_rows(call, [dims[0], dims[1]])?));
        }
        let is_place = matches!(self.reduction, Reduction::ArgMax { .. } | Reduction::ArgMin { .. });
        let (datum_type, shape) = (if is_place { DatumType::I64 } else { own }, [dims[0], 1, dims[2]]);
        let y = match own {
            _ if shape.contains(&0) => Tensor::zero_dt(datum_type, &shape)?,
            DatumType::F32 => self.reduce(x, dims, [f32::NEG_INFINITY, f32::INFINITY])?,
            _ if own.is_float() => self.reduce(x, dims, [f64::NEG_INFINITY, f64::INFINITY])?,
            _ => self.reduce(x, dims, [i64::MIN, i64::MAX])?,
        };
        Ok(tvec!(y.cast_to_dt(datum_type)?.into_owned().into_shape(&shape)?.into()))
    }
}
