//! Checked, strided views of up to eight dimensions.

use core::marker::PhantomData;
use core::ops::RangeBounds;

use super::{Axis, Extent, MatMut, MatRef, Raw, RawMatrix, RawShape, Shape};
use crate::types::{DataType, Element, Error, Result};

pub(crate) const MAX_RANK: usize = 8;

/// The dimensions of a batch of matrices, after as many of length 1 as fill the array.
pub(crate) type BatchDims = [usize; MAX_RANK - 2];
pub(crate) const NO_BATCH: BatchDims = [1; MAX_RANK - 2];

/// The product of some lengths. Those of an empty view may be anything, so it saturates.
pub(crate) fn count_of(dims: &[usize]) -> usize {
    dims.iter().fold(1, |count, &len| count.saturating_mul(len))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Axes {
    /// All dimensions, after as many of length 1 as fill the array.
    pub padded: [Axis; MAX_RANK],
    rank: usize,
}

impl Axes {
    #[inline]
    pub(super) fn new(dims: &[usize], strides: &[isize]) -> Result<Self> {
        Self::check_rank(dims.len())?;
        Error::check_size("strides, one for each dimension", dims.len(), strides.len())?;
        let mut padded = [Axis { len: 1, stride: 0 }; MAX_RANK];
        for (axis, (&len, &stride)) in padded[MAX_RANK - dims.len()..].iter_mut().zip(dims.iter().zip(strides)) {
            *axis = Axis { len, stride };
        }
        Ok(Self { padded, rank: dims.len() })
    }

    /// In row-major order, with no gaps.
    #[inline(always)]
    pub(super) fn contiguous(dims: &[usize]) -> Result<(Self, Extent)> {
        Self::check_rank(dims.len())?;
        let (mut padded, mut count) = ([Axis { len: 1, stride: 0 }; MAX_RANK], 1usize);
        // A loop of a fixed length unrolls, and then writes each axis straight to where the view will lie.
        for (axis, back) in padded.iter_mut().rev().zip(1..) {
            if let Some(&len) = dims.get(dims.len().wrapping_sub(back)) {
                *axis = Axis { len, stride: isize::try_from(count).unwrap_or(isize::MAX) };
                count = count.saturating_mul(len);
            }
        }
        isize::try_from(count).map_err(|_| Error::SizeOverflow)?;
        Ok((Self { padded, rank: dims.len() }, Extent { origin: 0, len: count }))
    }

    #[inline(always)]
    fn check_rank(rank: usize) -> Result<()> {
        let is_within = (2..=MAX_RANK).contains(&rank);
        if is_within { Ok(()) } else { Err(Error::InvalidArgument("a tensor has from 2 to 8 dimensions")) }
    }

    pub(super) fn of_matrix(shape: Shape) -> Self {
        let mut padded = [Axis { len: 1, stride: 0 }; MAX_RANK];
        padded[MAX_RANK - 2..].copy_from_slice(&shape.axes());
        Self { padded, rank: 2 }
    }

    /// The shape of the last two dimensions.
    #[inline]
    pub fn matrix(&self) -> Shape {
        let [.., rows, cols] = self.padded;
        Shape::strided(rows.len, cols.len, rows.stride, cols.stride)
    }

    /// The dimensions before those.
    #[inline]
    pub fn batch(&self) -> BatchDims {
        core::array::from_fn(|axis| self.padded[axis].len)
    }

    /// Checks that its batch broadcasts to that of an output, as in NumPy.
    pub fn check_broadcast(&self, output: &BatchDims) -> Result<()> {
        let mut moving = output.iter().zip(self.batch()).filter(|&(_, len)| len != 1);
        moving.try_for_each(|(&dim, len)| Error::check_size("a batch dimension, which is 1 or the output's", dim, len))
    }

    /// The shape of the last `N` dimensions, in bytes.
    #[inline]
    pub fn raw<const N: usize>(&self, data: DataType) -> RawShape<N> {
        let axis = |index: usize| self.padded[MAX_RANK - N + index];
        let strides = core::array::from_fn(|index| axis(index).stride.wrapping_mul(data.size() as isize));
        RawShape { data, dims: core::array::from_fn(|index| axis(index).len), strides }
    }

    /// The caller's own dimensions.
    #[inline]
    pub fn own(&self) -> &[Axis] {
        &self.padded[MAX_RANK - self.rank..]
    }

    /// Where one of the caller's dimensions lies among the padded ones.
    fn place_of(&self, axis: usize) -> Result<usize> {
        let missing = Error::InvalidArgument("the tensor has no dimension of that number");
        if axis < self.rank { Ok(MAX_RANK - self.rank + axis) } else { Err(missing) }
    }

    /// With several dimensions in place of one, or with none if its length is 1.
    fn unflattened(&self, axis: usize, dims: &[usize]) -> Result<Self> {
        let (place, rank) = (self.place_of(axis)?, self.rank - 1 + dims.len());
        Self::check_rank(rank)?;
        let Axis { len, mut stride } = self.padded[place];
        Error::check_size("the product of the dimensions that replace one", len, count_of(dims))?;
        let parts = dims.iter().rev().map(|&len| {
            let part = Axis { len, stride };
            stride = stride.wrapping_mul(len as isize);
            part
        });
        let [outer, inner] = [&self.padded[..place], &self.padded[place + 1..]].map(|axes| axes.iter().rev().copied());
        let mut padded = [Axis { len: 1, stride: 0 }; MAX_RANK];
        padded.iter_mut().rev().zip(inner.chain(parts).chain(outer)).for_each(|(slot, axis)| *slot = axis);
        Ok(Self { padded, rank })
    }

    /// The matrix of all its rows, if one stride leads through them.
    fn flattened(&self) -> Result<Shape> {
        let (mut shape, is_empty) = (self.matrix(), self.padded.iter().any(|axis| axis.len == 0));
        for outer in self.padded[..MAX_RANK - 2].iter().rev().filter(|axis| axis.len != 1) {
            if shape.rows == 1 {
                shape.row_stride = outer.stride;
            } else if !is_empty && shape.row_stride.checked_mul(shape.rows as isize) != Some(outer.stride) {
                return Err(Error::InvalidArgument("the tensor's rows are not evenly spaced, so it is no matrix"));
            }
            shape.rows = shape.rows.saturating_mul(outer.len);
        }
        Ok(shape)
    }

    fn permuted(mut self, order: &[usize]) -> Result<Self> {
        if order.len() != self.rank || !(0..self.rank).all(|axis| order.contains(&axis)) {
            return Err(Error::InvalidArgument("a permutation names each dimension once"));
        }
        let before = self;
        for (axis, &source) in self.padded[MAX_RANK - self.rank..].iter_mut().zip(order) {
            *axis = before.own()[source];
        }
        Ok(self)
    }
}

/// A tensor that is read. As a batch of matrices, its last two dimensions are rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a, T> {
    origin: *const T,
    pub(crate) axes: Axes,
    borrow: PhantomData<&'a [T]>,
}

/// A tensor that is written. Only its own elements are touched, never the gaps between them.
#[derive(Debug)]
pub struct TensorMut<'a, T> {
    origin: *mut T,
    pub(crate) axes: Axes,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&[T]` with an index.
unsafe impl<T: Sync> Send for TensorRef<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for TensorRef<'_, T> {}
// SAFETY: it is a `&mut [T]` with an index.
unsafe impl<T: Send> Send for TensorMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for TensorMut<'_, T> {}

macro_rules! tensor_methods {
    ($view:ident, $matrix:ident, $slice:ty, $pointer:ty, $extent:path, $is_writable:literal) => {
        impl<'a, T: Element> $view<'a, T> {
            /// A view of `data` in row-major order, with no gaps. It has from 2 to 8 dimensions.
            #[inline]
            pub fn new(data: $slice, dims: &[usize]) -> Result<Self> {
                let (axes, extent) = Axes::contiguous(dims)?;
                // Its elements cannot overlap, so an output needs no more checks than an input.
                Ok(Self { origin: extent.origin_in(data)?, axes, borrow: PhantomData })
            }

            /// A view with a stride for each dimension, under the same rules as a [`Shape`].
            pub fn strided(data: $slice, dims: &[usize], strides: &[isize]) -> Result<Self> {
                let axes = Axes::new(dims, strides)?;
                Ok(Self { origin: $extent(axes.own())?.origin_in(data)?, axes, borrow: PhantomData })
            }

            /// [`Self::strided`] on memory that is no slice.
            ///
            /// # Safety
            /// `origin` is the element whose coordinates are all 0. If there is a view, then while it lives, its
            /// elements must be as valid and as much its own as a reference would make them.
            pub unsafe fn from_raw(origin: $pointer, dims: &[usize], strides: &[isize]) -> Result<Self> {
                let axes = Axes::new(dims, strides)?;
                $extent(axes.own()).map(|_| Self { origin, axes, borrow: PhantomData })
            }

            /// The same elements with the last two dimensions exchanged. Nothing is copied.
            pub fn t(mut self) -> Self {
                self.axes.padded.swap(MAX_RANK - 2, MAX_RANK - 1);
                self
            }

            /// The view whose dimension `i` is this one's `order[i]`. Nothing is copied.
            pub fn permuted(self, order: &[usize]) -> Result<Self> {
                Ok(Self { axes: self.axes.permuted(order)?, ..self })
            }

            /// A range of one dimension. Nothing is copied.
            pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
                let place = self.axes.place_of(axis)?;
                self.origin = self.origin.wrapping_offset(self.axes.padded[place].narrow(range)?);
                Ok(self)
            }

            /// What lies before an index of one dimension, and the rest. They share no element.
            pub fn split(self, axis: usize, at: usize) -> Result<(Self, Self)> {
                Ok((Self { ..self }.slice(axis, ..at)?, self.slice(axis, at..)?))
            }

            /// What lies at one index of a dimension, without that dimension. At least two must remain.
            pub fn select(self, axis: usize, index: usize) -> Result<Self> {
                self.slice(axis, index..=index)?.unflatten(axis, &[])
            }

            /// Cuts one dimension into several, as from `[tokens, features]` to `[tokens, heads, head size]`.
            pub fn unflatten(self, axis: usize, dims: &[usize]) -> Result<Self> {
                Ok(Self { axes: self.axes.unflattened(axis, dims)?, ..self })
            }

            /// The length of each dimension.
            pub fn dims(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
                self.axes.own().iter().map(|axis| axis.len)
            }

            /// The stride of each dimension, in elements.
            pub fn strides(&self) -> impl ExactSizeIterator<Item = isize> + Clone {
                self.axes.own().iter().map(|axis| axis.stride)
            }

            /// The shape of the last two dimensions.
            pub fn matrix(&self) -> Shape {
                self.axes.matrix()
            }

            /// The address of the element whose coordinates are all 0.
            pub fn as_ptr(&self) -> *const T {
                self.origin
            }

            /// Its last `N` dimensions, at the first index of all others. Those must not be empty, unless `N` is all.
            #[inline]
            pub(crate) fn raw<const N: usize>(self) -> Raw<'a, N> {
                super::require(self.axes.padded[..MAX_RANK - N].iter().all(|axis| axis.len > 0));
                // SAFETY: the view is checked, and borrows its elements for as long.
                unsafe { Raw::new(self.origin as *const u8, self.axes.raw(T::TYPE), $is_writable) }
            }
        }

        impl<'a, T: Element> From<$matrix<'a, T>> for $view<'a, T> {
            #[inline]
            fn from(matrix: $matrix<'a, T>) -> Self {
                Self { origin: matrix.origin, axes: Axes::of_matrix(matrix.shape()), borrow: PhantomData }
            }
        }

        /// All dimensions but the last become the rows, which must be evenly spaced.
        impl<'a, T: Element> TryFrom<$view<'a, T>> for $matrix<'a, T> {
            type Error = Error;

            fn try_from(tensor: $view<'a, T>) -> Result<Self> {
                let shape = tensor.axes.flattened()?;
                // SAFETY: the shape has just the tensor's elements, and takes over their borrow.
                Ok(unsafe { Self::from_raw(tensor.origin, shape) })
            }
        }
    };
}
tensor_methods!(TensorRef, MatRef, &'a [T], *const T, Extent::of, false);
tensor_methods!(TensorMut, MatMut, &'a mut [T], *mut T, Extent::of_output, true);

impl<T> TensorMut<'_, T> {
    /// A view of the same elements for a shorter time, so that this one can be used again.
    #[inline]
    pub fn reborrow(&mut self) -> TensorMut<'_, T> {
        TensorMut { ..*self }
    }

    /// A view that reads the same elements.
    #[inline]
    pub fn as_ref(&self) -> TensorRef<'_, T> {
        TensorMut { ..*self }.into()
    }
}

impl<'a, T> From<TensorMut<'a, T>> for TensorRef<'a, T> {
    #[inline]
    fn from(TensorMut { origin, axes, .. }: TensorMut<'a, T>) -> Self {
        Self { origin, axes, borrow: PhantomData }
    }
}

impl<'a> Raw<'a, MAX_RANK> {
    /// The matrix of one item of a batch, to which its own batch broadcasts. Items are counted in row-major order.
    #[inline(never)]
    pub fn item(mut self, batch: &BatchDims, mut item: usize) -> RawMatrix<'a> {
        for axis in (0..MAX_RANK - 2).rev() {
            if item > 0 && batch[axis] > 1 {
                let index = if self.dims[axis] == 1 { 0 } else { item % batch[axis] };
                (self, item) = (self.slice(axis, index..index + 1), item / batch[axis]);
            }
        }
        let matrix = self.axes([MAX_RANK - 2, MAX_RANK - 1]);
        // The one element of a short row counts as contiguous, as it does in any other matrix.
        let col = if matrix.cols() <= 1 { matrix.data.size() as isize } else { matrix.strides[1] };
        matrix.restrided(RawShape { strides: [matrix.strides[0], col], ..matrix.shape() })
    }
}
