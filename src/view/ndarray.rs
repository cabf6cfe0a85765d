//! Conversions from the views of the `ndarray` crate. Nothing is copied, and strides may be negative.

use ndarray::{ArrayView, ArrayView2, ArrayViewMut, ArrayViewMut2, Dimension};

use super::{MatMut, MatRef, Shape, TensorMut, TensorRef};
use crate::types::{Element, Error, Result};

impl<'a, T: Element> From<ArrayView2<'a, T>> for MatRef<'a, T> {
    fn from(view: ArrayView2<'a, T>) -> Self {
        let shape = Shape::strided(view.nrows(), view.ncols(), view.strides()[0], view.strides()[1]);
        // SAFETY: it takes over the view's borrow, and `ndarray` bounds sizes and spans as `new` does.
        unsafe { Self::from_raw(view.as_ptr(), shape) }
    }
}

/// It fails only for rows that interleave, which `ndarray`'s safe constructors refuse too.
impl<'a, T: Element> TryFrom<ArrayViewMut2<'a, T>> for MatMut<'a, T> {
    type Error = Error;

    fn try_from(view: ArrayViewMut2<'a, T>) -> Result<Self> {
        TensorMut::try_from(view)?.try_into()
    }
}

/// The view must have from 2 to 8 dimensions.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for TensorRef<'a, T> {
    type Error = Error;

    fn try_from(view: ArrayView<'a, T, D>) -> Result<Self> {
        // SAFETY: it takes over the view's borrow.
        unsafe { Self::from_raw(view.as_ptr(), view.shape(), view.strides()) }
    }
}

/// The view must have from 2 to 8 dimensions.
impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for TensorMut<'a, T> {
    type Error = Error;

    fn try_from(mut view: ArrayViewMut<'a, T, D>) -> Result<Self> {
        // SAFETY: it takes over the view's borrow.
        unsafe { Self::from_raw(view.as_mut_ptr(), view.shape(), view.strides()) }
    }
}
