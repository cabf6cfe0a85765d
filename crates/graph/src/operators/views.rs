//! Operators that only change how a tensor is seen, or tell its shape.

use std::ops::Range;

use anyhow::{Context as _, Result, ensure};

use super::context::Call;
use super::matmul::product_dims;
use crate::tensor::{Dims, Layout, Tensor, broadcast, volume};

type Numbers = smallvec::SmallVec<[i64; 8]>;

/// An operator that copies nothing. Any list that it takes is its second input.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    /// To the listed shape, in which -1 is whatever remains.
    Reshape {
        /// Whether 0 is a length, or else stands for the input's.
        allows_zero: bool,
    },
    /// To a matrix, whose columns start at this axis.
    Flatten(i64),
    /// Without the listed axes, or all of length 1.
    Squeeze,
    /// With new axes at the listed places.
    Unsqueeze,
    /// With the axes in this order, or reversed if it is empty.
    Transpose(Vec<usize>),
    /// With the last two axes exchanged.
    TransposeMatrices,
    /// Broadcast with the listed shape.
    Expand,
    /// With each index of each axis so many times in a row.
    Repeat(Vec<usize>),
    /// One of the parts of an axis, which have the listed lengths. With no list, all but the last are equal.
    Part {
        /// It may count from the end.
        axis: i64,
        /// Which part.
        index: usize,
        /// How many there are.
        count: usize,
    },
}

/// An axis or an index that may count from the end.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let counted = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&counted), "axis {axis} is out of range for {rank} axes");
    Ok(counted as usize)
}

fn lengths(list: &[i64]) -> Result<Dims> {
    list.iter().map(|&len| usize::try_from(len).with_context(|| format!("{list:?} has a negative length"))).collect()
}

fn reshaped(dims: &[usize], list: &[i64], allows_zero: bool) -> Option<Dims> {
    let len = |(axis, &len): (usize, &i64)| match len {
        0 if !allows_zero => dims.get(axis).copied(),
        -1 => Some(1),
        _ => len.try_into().ok(),
    };
    let (mut new, all): (Dims, usize) =
        (list.iter().enumerate().map(len).collect::<Option<_>>()?, dims.iter().product());
    if let Some(open) = list.iter().position(|&len| len == -1) {
        let known = volume(&new).ok()?;
        let nonzero = |dims: &[usize]| dims.iter().map(|&len| len.max(1)).product::<usize>();
        new[open] = all.checked_div(known).unwrap_or_else(|| nonzero(dims) / nonzero(&new));
    }
    (volume(&new).ok()? == all && list.iter().filter(|&&len| len == -1).count() <= 1).then_some(new)
}

impl View {
    /// Whether its output has each of its input's elements once.
    pub fn keeps_elements(&self) -> bool {
        !matches!(self, Self::Expand | Self::Repeat(_) | Self::Part { .. })
    }

    /// Whether it also leaves them in their order.
    pub(crate) fn keeps_order(&self) -> bool {
        matches!(self, Self::Reshape { .. } | Self::Flatten(_) | Self::Squeeze | Self::Unsqueeze)
    }

    /// Nothing if `x` must be copied first.
    pub(crate) fn of(&self, x: &Layout, list: Option<&Tensor>) -> Result<Option<Layout>> {
        let (dims, rank, has_list) = (x.dims(), x.dims().len(), list.is_some());
        let list = list.map(Tensor::integers).transpose()?.unwrap_or_default();
        let axes = |rank| list.iter().map(|&axis| axis_of(axis, rank)).collect::<Result<Dims>>();
        Ok(match self {
            Self::Reshape { allows_zero } => {
                let new = reshaped(dims, &list, *allows_zero);
                Some(x.reshaped(&new.with_context(|| format!("shape {dims:?} cannot become {list:?}"))?))
            }
            Self::Flatten(axis) => {
                let (outer, inner) = dims.split_at(if *axis == rank as i64 { rank } else { axis_of(*axis, rank)? });
                Some(x.reshaped(&[outer.iter().product(), inner.iter().product()]))
            }
            Self::Squeeze => {
                let axes = axes(rank)?;
                ensure!(axes.iter().all(|&axis| dims[axis] == 1), "axes {list:?} of {dims:?} are not of length 1");
                let stays = |axis: &usize| dims[*axis] != 1 || !axes.is_empty() && !axes.contains(axis);
                Some(x.reshaped(&(0..rank).filter(stays).map(|axis| dims[axis]).collect::<Dims>()))
            }
            Self::Unsqueeze => {
                let (axes, mut own) = (axes(rank + list.len())?, dims.iter().copied());
                let new = (0..rank + list.len()).map(|axis| if axes.contains(&axis) { Some(1) } else { own.next() });
                Some(x.reshaped(&new.collect::<Option<Dims>>().with_context(|| format!("{list:?} repeats an axis"))?))
            }
            Self::Transpose(order) if order.is_empty() => x.permuted(&(0..rank).rev().collect::<Dims>()),
            Self::Transpose(order) => {
                let is_order = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure!(is_order, "{order:?} is no order of {rank} axes");
                x.permuted(order)
            }
            Self::TransposeMatrices => {
                let rows = rank.checked_sub(2).context("a matrix has 2 axes")?;
                x.permuted(&(0..rows).chain([rows + 1, rows]).collect::<Dims>())
            }
            Self::Expand => x.broadcast(&broadcast(dims, &lengths(&list)?)?),
            Self::Repeat(times) => {
                ensure!(times.len() == rank, "it has {} factors for {rank} axes", times.len());
                volume(&[dims, times].concat())?;
                x.repeated(times)
            }
            &Self::Part { axis, index, count } => {
                let (axis, mut parts) = (axis_of(axis, rank)?, lengths(&list)?);
                let (len, each) = (dims[axis], dims[axis].div_ceil(count));
                if !has_list {
                    parts = (0..count).map(|part| each.min(len.saturating_sub(part * each))).collect();
                }
                let sum = parts.iter().try_fold(0usize, |sum, &part| sum.checked_add(part));
                ensure!(parts.len() == count && sum == Some(len), "{parts:?} are not {count} parts of {len}");
                x.sliced(axis, parts[..index].iter().sum(), parts[index], 1)
            }
        })
    }

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        call.cx.try_viewed(call.input(0)?, |layout| self.of(layout, call.optional(1)))
    }
}

/// An index that may count from the end, held within a range.
pub fn clamped(index: i64, len: usize, [least, greatest]: [i64; 2]) -> i64 {
    (if index < 0 { index + len as i64 } else { index }).max(least).min(greatest)
}

/// The other inputs are the starts, the ends, and perhaps the axes and the steps.
pub fn slice(call: Call<'_, '_>) -> Result<Tensor> {
    let (mut x, starts, ends) = (call.input(0)?.clone(), call.input(1)?.integers()?, call.input(2)?.integers()?);
    let axes = call.optional(3).map_or_else(|| Ok((0..starts.len() as i64).collect()), Tensor::integers)?;
    let steps = call.optional(4).map_or_else(|| Ok(vec![1; starts.len()].into()), Tensor::integers)?;
    ensure!([&ends, &axes, &steps].iter().all(|list| list.len() == starts.len()), "its lists differ in length");
    ensure!(!steps.contains(&0), "a step is 0");
    for (((&start, &end), &axis), &step) in starts.iter().zip(&*ends).zip(&*axes).zip(&*steps) {
        let axis = axis_of(axis, x.rank())?;
        let (len, back) = (x.dims()[axis], i64::from(step < 0));
        // Exporters write "to the end" as the greatest `i32` or `i64`, in either direction.
        let end = if step < 0 && [i32::MAX.into(), i64::MAX].contains(&end) { i64::MIN } else { end };
        let (start, end) = (clamped(start, len, [0, len as i64 - back]), clamped(end, len, [-back, len as i64 - back]));
        let count = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        x = match step > 0 {
            true => call.cx.viewed(&x, |layout| layout.sliced(axis, start as usize, count, step as usize))?,
            false => {
                call.cx.gather(&x, axis, &Vec::from_iter((0..count as i64).map(|at| start + at * step)), &[count])?
            }
        };
    }
    Ok(x)
}

/// Some lengths of the input, or of the product of two.
pub fn shape(call: Call<'_, '_>, start: i64, end: i64) -> Result<Tensor> {
    let own = call.input(0)?.dims();
    let dims = call.optional(1).map_or(Ok(Dims::from_slice(own)), |right| product_dims(own, right.dims()))?;
    let lengths: Numbers = dims[axes_between(start, end, dims.len())].iter().map(|&len| len as i64).collect();
    Tensor::new(&[lengths.len()], &lengths)
}

/// Those that ONNX's `Shape` tells of.
pub fn axes_between(start: i64, end: i64, rank: usize) -> Range<usize> {
    let [start, end] = [start, end].map(|axis| clamped(axis, rank, [0, rank as i64]) as usize);
    start.min(end)..end
}

/// An entry of a shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length<Source> {
    Number(i64),
    /// That of an axis of some tensor, times one positive number and then over another, rounded down.
    Of(Source, usize, [i64; 2]),
}

impl<Source> Length<Source> {
    pub(crate) fn with_source<New>(self, new: impl FnOnce(Source) -> New) -> Length<New> {
        match self {
            Self::Number(number) => Length::Number(number),
            Self::Of(source, axis, ratio) => Length::Of(new(source), axis, ratio),
        }
    }
}

pub fn listed(call: Call<'_, '_>, lengths: &[Length<usize>], dims: &[usize]) -> Result<Tensor> {
    let number = |length: &Length<usize>| match *length {
        Length::Number(number) => Ok(number),
        Length::Of(slot, axis, [factor, divisor]) => {
            let len = *call.input(slot)?.dims().get(axis).context("a tensor has fewer axes than declared")? as i64;
            Ok(len.saturating_mul(factor) / divisor)
        }
    };
    Tensor::new(dims, &lengths.iter().map(number).collect::<Result<Numbers>>()?)
}
