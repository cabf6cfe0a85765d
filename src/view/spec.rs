//! Operands that are described, for asking what a call on them would do.

use alloc::vec::Vec;

use super::{Axes, Extent, MatMut, MatRef, Shape, TensorMut, TensorRef};
use crate::types::{DataType, Element, Result};

/// The type, sizes and strides of a matrix or a tensor, with no memory. [Plans](crate::dispatch) depend on no more.
///
/// A reference to any view converts into one.
#[derive(Clone, Copy, Debug)]
pub struct TensorSpec {
    pub(crate) data: DataType,
    pub(crate) axes: Axes,
}

impl TensorSpec {
    /// In row-major order, with no gaps. It has from 2 to 8 dimensions.
    pub fn new(data: DataType, dims: &[usize]) -> Result<Self> {
        Self::checked(data, Axes::contiguous(dims)?.0)
    }

    /// With a stride for each dimension, in elements.
    pub fn strided(data: DataType, dims: &[usize], strides: &[isize]) -> Result<Self> {
        Self::checked(data, Axes::new(dims, strides)?)
    }

    /// A matrix of this shape.
    pub fn matrix(data: DataType, shape: Shape) -> Result<Self> {
        Self::strided(data, &[shape.rows, shape.cols], &[shape.row_stride, shape.col_stride])
    }

    fn checked(data: DataType, axes: Axes) -> Result<Self> {
        Extent::of(axes.own())?.check_bytes(data)?;
        Ok(Self { data, axes })
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.data
    }

    /// The length of each dimension.
    pub fn dims(&self) -> Vec<usize> {
        self.axes.own().iter().map(|axis| axis.len).collect()
    }
}

macro_rules! from_views {
    ($($view:ident: |$this:ident| $axes:expr;)*) => {$(
        impl<T: Element> From<&$view<'_, T>> for TensorSpec {
            #[inline]
            fn from($this: &$view<'_, T>) -> Self {
                Self { data: T::TYPE, axes: $axes }
            }
        }
    )*};
}
from_views! {
    MatRef: |view| Axes::of_matrix(view.shape());
    MatMut: |view| Axes::of_matrix(view.shape());
    TensorRef: |view| view.axes;
    TensorMut: |view| view.axes;
}
