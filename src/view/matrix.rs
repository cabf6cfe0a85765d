//! Checked, strided views of matrices.

use core::marker::PhantomData;
use core::ops::{Bound, Index, IndexMut, RangeBounds};
use core::ptr::NonNull;

use super::{RawMatrix, RawShape, require};
use crate::types::{DataType, Element, Error, Format, Layout, Order, Result, Strides};

/// The sizes of a matrix, and its strides in elements.
///
/// Strides may be negative, and those of an input may be zero. The slice under a view always starts at the view's
/// lowest address, so with a negative stride the first row or column lies at its far end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Number of rows.
    pub rows: usize,
    /// Number of columns.
    pub cols: usize,
    /// Elements from one row to the next.
    pub row_stride: isize,
    /// Elements from one column to the next.
    pub col_stride: isize,
}

impl Shape {
    /// Rows that follow one another with no gaps.
    #[inline]
    pub const fn row_major(rows: usize, cols: usize) -> Self {
        let row_stride = if cols > isize::MAX as usize { isize::MAX } else { cols as isize };
        Self::strided(rows, cols, row_stride, 1)
    }

    /// Columns that follow one another with no gaps.
    #[inline]
    pub const fn col_major(rows: usize, cols: usize) -> Self {
        Self::row_major(cols, rows).transposed()
    }

    /// Any strides. A row-major matrix with leading dimension `ld` has strides `ld` and 1.
    #[inline]
    pub const fn strided(rows: usize, cols: usize, row_stride: isize, col_stride: isize) -> Self {
        Self { rows, cols, row_stride, col_stride }
    }

    /// The same elements with rows and columns exchanged.
    #[inline]
    pub const fn transposed(self) -> Self {
        Self::strided(self.cols, self.rows, self.col_stride, self.row_stride)
    }

    /// The length of the shortest slice that holds a matrix of this shape.
    pub fn span(self) -> Result<usize> {
        Ok(Extent::of(&self.axes())?.len)
    }

    #[inline]
    pub(crate) fn axes(self) -> [Axis; 2] {
        [Axis { len: self.rows, stride: self.row_stride }, Axis { len: self.cols, stride: self.col_stride }]
    }

    #[inline]
    pub(crate) fn has_contiguous_rows(self) -> bool {
        self.col_stride == 1 || self.cols <= 1
    }

    /// The layout of unpacked weights, from their m x k self.
    #[inline]
    pub(crate) fn layout(self, format: Format) -> Layout {
        let order = match (self.col_stride, self.row_stride) {
            // One feature would leave all lanes but one empty in kernels that read columns, unless it is very short.
            (1, _) if self.rows == 1 && self.cols > 4 => Order::Rows,
            _ if self.transposed().has_contiguous_rows() => Order::Columns,
            _ if self.has_contiguous_rows() => Order::Rows,
            _ => Order::Scattered,
        };
        Layout { format, order }
    }

    /// The shape of a raw view, in elements.
    pub(crate) fn of_raw(RawShape { data, dims, strides }: &RawShape<2>) -> Self {
        let size = data.size() as isize;
        Self::strided(dims[0], dims[1], strides[0] / size, strides[1] / size)
    }

    /// The inverse.
    #[inline(always)]
    pub(crate) fn raw(self, data: DataType) -> RawShape<2> {
        let Strides { row, col } = self.byte_strides(data.size());
        RawShape { data, dims: [self.rows, self.cols], strides: [row, col] }
    }

    /// The offset of an element, which must lie within it.
    fn offset(self, (row, col): (usize, usize)) -> isize {
        assert!(row < self.rows && col < self.cols, "no element ({row}, {col}) in {} x {}", self.rows, self.cols);
        row as isize * self.row_stride + col as isize * self.col_stride
    }

    /// The strides in bytes. One that is never followed may be anything, so it may wrap.
    #[inline]
    pub(crate) fn byte_strides(self, element_size: usize) -> Strides {
        let bytes = |stride: isize| stride.wrapping_mul(element_size as isize);
        Strides { row: bytes(self.row_stride), col: bytes(if self.cols <= 1 { 1 } else { self.col_stride }) }
    }
}

/// One dimension of a view.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Axis {
    pub len: usize,
    pub stride: isize,
}

impl Axis {
    /// Keeps only a range of it, and gives the elements by which its first moves.
    #[inline]
    pub(super) fn narrow(&mut self, range: impl RangeBounds<usize>) -> Result<isize> {
        let after = |index: &usize| index.checked_add(1).ok_or(Error::SizeOverflow);
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => after(before)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => after(last)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(Error::RangeOutOfBounds { start, end, len: self.len });
        }
        self.len = end - start;
        // It can only wrap if the part is empty, and then its address is never used.
        Ok(self.stride.wrapping_mul(start as isize))
    }
}

/// Where a view lies in its slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// The index of the element whose coordinates are all zero.
    pub origin: usize,
    pub len: usize,
}

impl Extent {
    #[inline(always)]
    pub fn of(axes: &[Axis]) -> Result<Self> {
        if axes.iter().any(|axis| axis.len == 0) {
            return Ok(Self { origin: 0, len: 0 });
        }
        // Plain loops unroll for a matrix, where compilers leave `try_fold` as a call.
        let (mut origin, mut len, mut count) = (0usize, 1usize, 1usize);
        for axis in axes {
            let reach = (axis.len - 1).saturating_mul(axis.stride.unsigned_abs());
            origin = origin.wrapping_add(if axis.stride < 0 { reach } else { 0 });
            (len, count) = (len.saturating_add(reach), count.saturating_mul(axis.len));
        }
        if len.max(count) <= isize::MAX as usize { Ok(Self { origin, len }) } else { Err(Error::SizeOverflow) }
    }

    /// The extent of an output, where each axis must step over all those with shorter strides.
    #[inline(always)]
    pub fn of_output(axes: &[Axis]) -> Result<Self> {
        let extent = Self::of(axes)?;
        if extent.len == 0 {
            return Ok(extent);
        }
        for (index, axis) in axes.iter().enumerate() {
            let (stride, mut stepped_over) = (axis.stride.unsigned_abs(), 0usize);
            for (other, inner) in axes.iter().enumerate() {
                if other != index && inner.stride.unsigned_abs() <= stride {
                    stepped_over += (inner.len - 1) * inner.stride.unsigned_abs();
                }
            }
            if axis.len > 1 && stepped_over >= stride {
                return Err(Error::OverlappingOutput);
            }
        }
        Ok(extent)
    }

    /// Checks that memory could hold it, with elements of this type.
    pub fn check_bytes(self, data: DataType) -> Result<()> {
        if self.len <= isize::MAX as usize / data.size() { Ok(()) } else { Err(Error::SizeOverflow) }
    }

    /// The address of the origin, if the slice holds the whole extent.
    #[inline]
    pub fn origin_in<T>(self, slice: impl Into<NonNull<[T]>>) -> Result<*mut T> {
        let slice = slice.into();
        Error::check_len(self.len, slice.len())?;
        Ok(slice.cast::<T>().as_ptr().wrapping_add(self.origin))
    }
}

/// A matrix that is read.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a, T> {
    pub(super) origin: *const T,
    shape: Shape,
    borrow: PhantomData<&'a [T]>,
}

/// A matrix that is written. Only its own elements are touched, never the gaps between them.
#[derive(Debug)]
pub struct MatMut<'a, T> {
    pub(super) origin: *mut T,
    shape: Shape,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&[T]` with an index.
unsafe impl<T: Sync> Send for MatRef<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for MatRef<'_, T> {}
// SAFETY: it is a `&mut [T]` with an index.
unsafe impl<T: Send> Send for MatMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for MatMut<'_, T> {}

macro_rules! view_methods {
    ($view:ident, $slice:ty, $pointer:ty, $extent:path) => {
        impl<'a, T: Element> $view<'a, T> {
            /// A view of `data` with any shape.
            #[inline(always)]
            pub fn new(data: $slice, shape: Shape) -> Result<Self> {
                let origin = $extent(&shape.axes())?.origin_in(data)?;
                Ok(Self { origin, shape, borrow: PhantomData })
            }

            /// A view of memory that is no slice, such as one block of a matrix whose others are being written.
            ///
            /// # Safety
            /// `origin` is the element of row 0 and column 0. [`Self::new`] must accept the shape, and while the view
            /// lives, its elements must be as valid and as much its own as a reference would make them.
            #[inline]
            pub unsafe fn from_raw(origin: $pointer, shape: Shape) -> Self {
                Self { origin, shape, borrow: PhantomData }
            }

            /// A view whose rows follow one another with no gaps.
            #[inline]
            pub fn row_major(data: $slice, rows: usize, cols: usize) -> Result<Self> {
                Self::new(data, Shape::row_major(rows, cols))
            }

            /// A view whose columns follow one another with no gaps.
            #[inline]
            pub fn col_major(data: $slice, rows: usize, cols: usize) -> Result<Self> {
                Self::new(data, Shape::col_major(rows, cols))
            }

            /// The transpose. Nothing is copied.
            #[inline]
            pub fn t(self) -> Self {
                Self { shape: self.shape.transposed(), ..self }
            }

            /// A range of its rows. Nothing is copied.
            #[inline]
            pub fn slice_rows(self, rows: impl RangeBounds<usize>) -> Result<Self> {
                let [mut axis, _] = self.shape.axes();
                let origin = self.origin.wrapping_offset(axis.narrow(rows)?);
                Ok(Self { origin, shape: Shape { rows: axis.len, ..self.shape }, ..self })
            }

            /// A range of its columns.
            #[inline]
            pub fn slice_cols(self, cols: impl RangeBounds<usize>) -> Result<Self> {
                self.t().slice_rows(cols).map(Self::t)
            }

            /// The rows before this one, and the rest. They share no element, so two threads may each take one.
            #[inline]
            pub fn split_rows(self, at: usize) -> Result<(Self, Self)> {
                Ok((Self { ..self }.slice_rows(..at)?, self.slice_rows(at..)?))
            }

            /// The columns before this one, and the rest.
            #[inline]
            pub fn split_cols(self, at: usize) -> Result<(Self, Self)> {
                self.t().split_rows(at).map(|(left, right)| (left.t(), right.t()))
            }

            /// Its sizes and strides.
            #[inline]
            pub fn shape(&self) -> Shape {
                self.shape
            }

            /// The address of the element in row 0 and column 0.
            #[inline]
            pub fn as_ptr(&self) -> *const T {
                self.origin
            }
        }

        /// The element of a row and a column. It panics if there is none, as a slice does.
        impl<T> Index<(usize, usize)> for $view<'_, T> {
            type Output = T;

            fn index(&self, index: (usize, usize)) -> &T {
                // SAFETY: it is one of the view's elements.
                unsafe { &*self.origin.offset(self.shape.offset(index)) }
            }
        }
    };
}
view_methods!(MatRef, &'a [T], *const T, Extent::of);
view_methods!(MatMut, &'a mut [T], *mut T, Extent::of_output);

impl<'a, T: Element> MatRef<'a, T> {
    #[inline(always)]
    pub(crate) fn raw(self) -> RawMatrix<'a> {
        // SAFETY: the view is checked, and borrows its elements for as long.
        unsafe { RawMatrix::new(self.origin.cast(), self.shape.raw(T::TYPE), false) }
    }

    /// The inverse, for a view that nothing writes.
    pub(crate) fn of_raw(raw: RawMatrix<'a>) -> Self {
        require(raw.data == T::TYPE);
        Self { origin: raw.origin().cast(), shape: Shape::of_raw(&raw), borrow: PhantomData }
    }
}

impl<T> MatMut<'_, T> {
    /// A view of the same elements for a shorter time, so that this one can be used again.
    #[inline]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut { ..*self }
    }

    /// A view that reads the same elements.
    #[inline]
    pub fn as_ref(&self) -> MatRef<'_, T> {
        MatMut { ..*self }.into()
    }

    /// The address of the element in row 0 and column 0.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.origin
    }
}

impl<'a, T: Element> MatMut<'a, T> {
    #[inline(always)]
    pub(crate) fn raw(self) -> RawMatrix<'a> {
        // SAFETY: the view is checked, and borrows its elements for as long.
        unsafe { RawMatrix::new(self.origin.cast(), self.shape.raw(T::TYPE), true) }
    }
}

impl<'a, T> From<MatMut<'a, T>> for MatRef<'a, T> {
    #[inline]
    fn from(MatMut { origin, shape, .. }: MatMut<'a, T>) -> Self {
        Self { origin, shape, borrow: PhantomData }
    }
}

impl<T> IndexMut<(usize, usize)> for MatMut<'_, T> {
    fn index_mut(&mut self, index: (usize, usize)) -> &mut T {
        // SAFETY: it is one of the view's elements.
        unsafe { &mut *self.origin.offset(self.shape.offset(index)) }
    }
}
