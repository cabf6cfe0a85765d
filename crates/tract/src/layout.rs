//! Reshapes and transposes as views: where a value's axes lie in the dense tensor that stores it.

use millstone::{Element, MatRef, Shape, TensorRef};
use tract_onnx::tract_core::internal::*;

use crate::operators::elements;

/// A stored axis, or a part of one whose length is a number. Symbolic axes are never split, so no symbol is evaluated
/// at run time: the tensor's own shape has their lengths.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    pub axis: usize,
    /// The distance along the stored axis from one index to the next.
    step: usize,
    pub len: TDim,
}

impl Factor {
    pub fn len_in(&self, tensor: &Tensor) -> usize {
        if let TDim::Val(len) = self.len { len as usize } else { tensor.shape()[self.axis] }
    }

    /// Sorts the outermost first.
    fn position(&self) -> (usize, isize) {
        (self.axis, -(self.step as isize))
    }
}

/// The factors of each axis of a value, outermost first. An axis of length 1 has none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout(pub Vec<Vec<Factor>>);

impl Layout {
    /// A tensor of this shape, as it is stored.
    pub fn dense(shape: &[TDim]) -> Self {
        let factors = |(axis, len): (usize, &TDim)| match is_unit(len) {
            true => Vec::new(),
            false => vec![Factor { axis, step: 1, len: len.clone() }],
        };
        Self(shape.iter().enumerate().map(factors).collect())
    }

    pub fn factors(&self) -> impl Iterator<Item = &Factor> {
        self.0.iter().flatten()
    }

    /// The same elements in another shape, unless an axis would end inside a factor that cannot be split there.
    pub fn reshaped(&self, shape: &[TDim]) -> Option<Self> {
        let mut factors: Vec<Factor> = self.0.iter().flatten().rev().cloned().collect();
        let axes = shape.iter().map(|len| take_factors(&mut factors, len.clone())).collect::<Option<_>>()?;
        factors.is_empty().then_some(Self(axes))
    }

    /// One axis for each group of this layout's axes.
    pub fn grouped(&self, groups: &[impl AsRef<[usize]>]) -> Self {
        let merge = |axes: &[usize]| axes.iter().flat_map(|&axis| self.0[axis].clone()).collect();
        Self(groups.iter().map(|group| merge(group.as_ref())).collect())
    }

    /// One axis for each factor.
    pub fn split(&self) -> Self {
        Self(self.factors().map(|factor| vec![factor.clone()]).collect())
    }

    /// One axis for each longest run of factors that are stored together.
    pub fn merged(&self) -> Self {
        let factors: Vec<_> = self.factors().cloned().collect();
        Self(factors.chunk_by(|outer, inner| self.are_adjacent(outer, inner)).map(<[_]>::to_vec).collect())
    }

    /// The same axes in a dense tensor that has an axis for each factor, in this order.
    pub fn compacted(&self) -> Self {
        let mut axes = 0..;
        let renumber = |(factor, axis): (&Factor, usize)| Factor { axis, step: 1, len: factor.len.clone() };
        Self(self.0.iter().map(|factors| factors.iter().zip(&mut axes).map(renumber).collect()).collect())
    }

    /// Where an axis starts in storage. Axes of length 1 come first.
    pub fn position(&self, axis: usize) -> Option<(usize, isize)> {
        self.0[axis].first().map(Factor::position)
    }

    /// The axes in the order in which they are stored.
    pub fn stored_order(&self) -> Vec<usize> {
        let mut axes: Vec<usize> = (0..self.0.len()).collect();
        axes.sort_by_key(|&axis| self.position(axis));
        axes
    }

    /// Whether the elements are stored in row-major order.
    pub fn is_in_order(&self) -> bool {
        self.factors().is_sorted_by_key(Factor::position)
    }

    /// Whether each axis has one stride, as the methods below need.
    pub fn is_strided(&self) -> bool {
        (0..self.0.len()).all(|axis| self.has_one_stride(axis))
    }

    pub fn has_one_stride(&self, axis: usize) -> bool {
        self.0[axis].is_sorted_by(|outer, inner| self.are_adjacent(outer, inner))
    }

    fn are_adjacent(&self, outer: &Factor, inner: &Factor) -> bool {
        let (outer, inner) = (outer.position(), inner.position());
        outer < inner && !self.factors().any(|other| outer < other.position() && other.position() < inner)
    }

    pub fn len(&self, axis: usize, tensor: &Tensor) -> usize {
        self.0[axis].iter().map(|factor| factor.len_in(tensor)).product()
    }

    pub fn dims(&self, tensor: &Tensor) -> TVec<usize> {
        (0..self.0.len()).map(|axis| self.len(axis, tensor)).collect()
    }

    /// An axis of length 1 has stride 0, so it broadcasts to any length.
    pub fn strides(&self, tensor: &Tensor) -> TVec<isize> {
        // tract's own stride is arbitrary for an axis that turns out to have length 1.
        let stride =
            |factor: &Factor| (tensor.shape()[factor.axis + 1..].iter().product::<usize>() * factor.step) as isize;
        self.0.iter().map(|factors| factors.last().map_or(0, stride)).collect()
    }

    pub fn tensor<'a, T: Datum + Element>(&self, tensor: &'a Tensor) -> TractResult<TensorRef<'a, T>> {
        Ok(TensorRef::strided(elements(tensor)?, &self.dims(tensor), &self.strides(tensor))?)
    }

    /// For a layout of two axes.
    pub fn matrix<'a, T: Datum + Element>(&self, tensor: &'a Tensor) -> TractResult<MatRef<'a, T>> {
        let (dims, strides) = (self.dims(tensor), self.strides(tensor));
        Ok(MatRef::new(elements(tensor)?, Shape::strided(dims[0], dims[1], strides[0], strides[1].max(1)))?)
    }
}

pub fn is_unit(len: &TDim) -> bool {
    *len == TDim::Val(1)
}

/// Pops the factors of an axis of this length.
fn take_factors(stack: &mut Vec<Factor>, mut len: TDim) -> Option<Vec<Factor>> {
    let mut taken = Vec::new();
    while !is_unit(&len) {
        let mut factor = stack.pop()?;
        if let (&TDim::Val(whole), &TDim::Val(outer)) = (&factor.len, &len)
            && (1..whole).contains(&outer)
            && whole % outer == 0
        {
            stack.push(Factor { len: TDim::Val(whole / outer), ..factor });
            (factor.step, factor.len) = (factor.step * (whole / outer) as usize, len.clone());
        }
        len = match len == factor.len {
            true => TDim::Val(1),
            false => len.maybe_div(&factor.len).ok().filter(|&(_, divisor)| divisor == 1)?.0,
        };
        taken.push(factor);
    }
    Some(taken)
}
