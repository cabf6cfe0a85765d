//! The raw view: a strided array whose type is known only at run time.
//!
//! Operators cut their operands and their scratch into blocks with it. Every cut is checked, so a view never reaches
//! past the one that it came from, and an input never becomes writable. A failed check is a fault of the library, and
//! panics.
//!
//! Views are `Copy` and cross threads, so one thing is left to their users: two threads must not touch the same
//! element unless both only read it. Operators ensure that by writing only the block that the scheduler gave a task.

use core::cell::Cell;
use core::marker::PhantomData;
use core::ops::{Deref, Range};
use core::{array, ptr, slice};

use crate::types::{DataType, Element, Strides};

/// Panics unless a view fits its use. All checks share one panic, which keeps them to a compare and a branch each.
#[inline(always)]
pub(crate) fn require(holds: bool) {
    #[cold]
    #[inline(never)]
    fn fail() -> ! {
        panic!("a view does not fit its use")
    }
    if !holds {
        fail()
    }
}

/// All of a view but its address, which is all that a plan may depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawShape<const N: usize> {
    pub data: DataType,
    pub dims: [usize; N],
    /// In bytes. One that is never followed may be anything, so arithmetic on them wraps.
    pub strides: [isize; N],
}

impl<const N: usize> RawShape<N> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.dims.contains(&0)
    }

    /// Whether neighbours along an axis lie side by side.
    #[inline(always)]
    pub fn is_contiguous(&self, axis: usize) -> bool {
        self.strides[axis] == self.data.size() as isize
    }

    /// Whether each step along `outer` goes on where `inner` ends, so that one stride leads through both.
    #[inline(always)]
    pub fn is_joinable(&self, outer: usize, inner: usize) -> bool {
        self.dims[outer] <= 1 || self.strides[outer] == self.strides[inner].wrapping_mul(self.dims[inner] as isize)
    }

    /// The shape of the elements of this type that its bytes make, if its rows are whole and contiguous ones.
    pub fn of_bytes_as(&self, data: DataType) -> Option<Self> {
        let (mut shape, size) = (Self { data, ..*self }, data.size());
        let has_whole_steps = |axis: usize| self.dims[axis] <= 1 || self.strides[axis] % size as isize == 0;
        let has_rows = self.data == DataType::U8 && self.is_contiguous(N - 1) && self.dims[N - 1].is_multiple_of(size);
        (shape.dims[N - 1], shape.strides[N - 1]) = (self.dims[N - 1] / size, size as isize);
        (has_rows && (0..N - 1).all(has_whole_steps)).then_some(shape)
    }

    /// The strides of two axes, as those of a matrix.
    #[inline(always)]
    pub fn strides_of(&self, rows: usize, cols: usize) -> Strides {
        Strides { row: self.strides[rows], col: self.strides[cols] }
    }
}

/// A whole word, for the same reason as a [`DataType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum Access {
    Read,
    Write,
}

/// A view of `N` dimensions. All its elements are valid for `'a`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Raw<'a, const N: usize> {
    origin: *mut u8,
    shape: RawShape<N>,
    access: Access,
    borrow: PhantomData<&'a [u8]>,
}

pub(crate) type RawMatrix<'a> = Raw<'a, 2>;

// SAFETY: its elements are plain numbers, and tasks keep their writes apart, as the top of this file says.
unsafe impl<const N: usize> Sync for Raw<'_, N> {}
// SAFETY: as above.
unsafe impl<const N: usize> Send for Raw<'_, N> {}

impl<const N: usize> Deref for Raw<'_, N> {
    type Target = RawShape<N>;

    #[inline(always)]
    fn deref(&self) -> &RawShape<N> {
        &self.shape
    }
}

impl<'a, const N: usize> Raw<'a, N> {
    /// # Safety
    /// For `'a`, each element must be aligned and valid to read; and if it `is_writable`, to write.
    #[inline(always)]
    pub const unsafe fn new(origin: *const u8, shape: RawShape<N>, is_writable: bool) -> Self {
        Self {
            origin: origin.cast_mut(),
            shape,
            access: if is_writable { Access::Write } else { Access::Read },
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub fn shape(&self) -> RawShape<N> {
        self.shape
    }

    /// The address of its first element, for a kernel to read from.
    #[inline(always)]
    pub fn origin(&self) -> *const u8 {
        self.origin
    }

    /// The same, for a kernel to write to.
    #[inline(always)]
    pub fn origin_mut(&self) -> *mut u8 {
        require(self.access == Access::Write);
        self.origin
    }

    /// A range of one axis.
    #[inline(always)]
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        require(range.start <= range.end && range.end <= self.dims[axis]);
        self.origin = self.origin.wrapping_offset(self.strides[axis].wrapping_mul(range.start as isize));
        self.shape.dims[axis] = range.end - range.start;
        self
    }

    /// Like [`Raw::slice`], but an axis of length 1 repeats, as in NumPy.
    #[inline(always)]
    pub fn broadcast_slice(mut self, axis: usize, range: Range<usize>) -> Self {
        if self.dims[axis] != 1 {
            return self.slice(axis, range);
        }
        (self.shape.dims[axis], self.shape.strides[axis]) = (range.len(), 0);
        Self { access: Access::Read, ..self }
    }

    /// `len` elements of one axis: every `step`th, from `first` on.
    #[inline(always)]
    pub fn stepped(self, axis: usize, first: usize, step: usize, len: usize) -> Self {
        let span = len.checked_sub(1).map_or(0, |steps| steps.saturating_mul(step).saturating_add(1));
        let mut part = self.slice(axis, first..first.saturating_add(span));
        (part.shape.dims[axis], part.shape.strides[axis]) = (len, self.strides[axis].wrapping_mul(step as isize));
        part
    }

    /// The view of these axes, at the first index of all others.
    #[inline(always)]
    pub fn axes<const M: usize>(self, axes: [usize; M]) -> Raw<'a, M> {
        for axis in 0..N {
            let uses = axes.iter().filter(|&&taken| taken == axis).count();
            require(uses == 1 || uses == 0 && self.dims[axis] > 0);
        }
        let (dims, strides) = (array::from_fn(|at| self.dims[axes[at]]), array::from_fn(|at| self.strides[axes[at]]));
        let shape = RawShape { data: self.data, dims, strides };
        Raw { origin: self.origin, shape, access: self.access, borrow: PhantomData }
    }

    /// The same elements with more axes, of length 1, at the front.
    #[inline(always)]
    pub fn with_outer_axes<const M: usize>(self) -> Raw<'a, M> {
        let own = |axis: usize| axis.checked_sub(const { M - N });
        let dims = array::from_fn(|axis| own(axis).map_or(1, |axis| self.dims[axis]));
        let strides = array::from_fn(|axis| own(axis).map_or(0, |axis| self.strides[axis]));
        let shape = RawShape { data: self.data, dims, strides };
        Raw { origin: self.origin, shape, access: self.access, borrow: PhantomData }
    }

    /// Its last axes, at the first index of all others. If one of those is empty, so is the first of these.
    #[inline(always)]
    pub fn last_axes<const M: usize>(self) -> Raw<'a, M> {
        let (mut dims, strides) =
            (array::from_fn(|at| self.dims[N - M + at]), array::from_fn(|at| self.strides[N - M + at]));
        if self.dims[..N - M].contains(&0) {
            dims[0] = 0;
        }
        Raw {
            origin: self.origin,
            shape: RawShape { data: self.data, dims, strides },
            access: self.access,
            borrow: PhantomData,
        }
    }

    /// Moves the whole of `outer` into `inner`. They must be [joinable](RawShape::is_joinable).
    #[inline(always)]
    pub fn joined(mut self, outer: usize, inner: usize) -> Self {
        require(outer != inner && self.is_joinable(outer, inner));
        (self.shape.dims[inner], self.shape.dims[outer]) = (self.dims[inner].saturating_mul(self.dims[outer]), 1);
        self
    }

    /// The inverse: `count` runs of `len` elements of `inner`, which start `step` apart, along an `outer` whose length
    /// is 1. Runs that overlap can only be read.
    #[inline(always)]
    pub fn runs(mut self, outer: usize, inner: usize, count: usize, step: usize, len: usize) -> Self {
        let span = count.checked_sub(1).map_or(0, |steps| steps.saturating_mul(step).saturating_add(len));
        require(outer != inner && self.dims[outer] == 1 && span <= self.dims[inner]);
        self.shape.strides[outer] = self.strides[inner].wrapping_mul(step as isize);
        (self.shape.dims[outer], self.shape.dims[inner]) = (count, len);
        Self { access: if step >= len { self.access } else { Access::Read }, ..self }
    }

    /// Takes the strides of a shape that has the same elements: they may differ only where they are never followed.
    #[inline(always)]
    pub fn restrided(self, shape: RawShape<N>) -> Self {
        let is_same = |axis: usize| self.dims[axis] <= 1 || self.strides[axis] == shape.strides[axis];
        require((shape.data, shape.dims) == (self.data, self.dims) && (self.is_empty() || (0..N).all(is_same)));
        Self { shape, ..self }
    }

    /// The same bits as another type of their size.
    #[inline(always)]
    pub fn cast(mut self, data: DataType) -> Self {
        require(data.size() == self.data.size());
        self.shape.data = data;
        self
    }

    /// Its [bytes as elements](RawShape::of_bytes_as) of this type, if they are aligned for those.
    pub fn bytes_as(self, data: DataType) -> Option<Self> {
        let shape =
            self.of_bytes_as(data).filter(|_| self.is_empty() || self.origin.addr().is_multiple_of(data.size()))?;
        Some(Self { shape, ..self })
    }

    /// The address of an element of this type.
    #[inline(always)]
    fn element<T: Element>(&self, index: [usize; N]) -> *mut T {
        require(T::TYPE == self.data && (0..N).all(|axis| index[axis] < self.dims[axis]));
        let offset = (0..N).fold(0isize, |sum, axis| sum.wrapping_add(self.strides[axis] * index[axis] as isize));
        self.origin.wrapping_offset(offset).cast()
    }

    #[inline(always)]
    pub fn get<T: Element>(&self, index: [usize; N]) -> T {
        // SAFETY: it is one of the view's elements.
        unsafe { self.element::<T>(index).read() }
    }

    #[inline(always)]
    pub fn set<T: Element>(&self, index: [usize; N], value: T) {
        require(self.access == Access::Write);
        // SAFETY: it is one of the view's elements.
        unsafe { self.element::<T>(index).write(value) }
    }
}

impl<'a> RawMatrix<'a> {
    /// A matrix of no elements, such as the operand of a step that has none.
    pub const EMPTY: Self = Self {
        origin: ptr::null_mut(),
        shape: RawShape { data: DataType::F32, dims: [0; 2], strides: [0; 2] },
        access: Access::Read,
        borrow: PhantomData,
    };

    /// One row that is read.
    #[inline(always)]
    pub fn of_slice<T: Element>(values: &'a [T]) -> Self {
        let shape = RawShape { data: T::TYPE, dims: [1, values.len()], strides: [0, size_of::<T>() as isize] };
        Self { origin: values.as_ptr().cast_mut().cast(), shape, access: Access::Read, borrow: PhantomData }
    }

    /// One row that is written.
    #[inline(always)]
    pub fn of_mut_slice<T: Element>(values: &'a mut [T]) -> Self {
        let shape = RawShape { data: T::TYPE, dims: [1, values.len()], strides: [0, size_of::<T>() as isize] };
        Self { origin: values.as_mut_ptr().cast(), shape, access: Access::Write, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.dims[0]
    }

    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.dims[1]
    }

    /// Its strides, as jobs take them.
    #[inline(always)]
    pub fn job_strides(&self) -> Strides {
        self.strides_of(0, 1)
    }

    #[inline(always)]
    pub fn has_contiguous_rows(&self) -> bool {
        self.is_contiguous(1) || self.cols() <= 1
    }

    #[inline(always)]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.slice(0, rows).slice(1, cols)
    }

    /// A block of the matrix that it stands for, where a single row or column repeats.
    #[inline(always)]
    pub fn broadcast_block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.broadcast_slice(0, rows).broadcast_slice(1, cols)
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        self.axes([1, 0])
    }

    #[inline(always)]
    pub fn transposed_if(self, transposed: bool) -> Self {
        if transposed { self.transposed() } else { self }
    }

    /// The address of a contiguous row of this type.
    #[inline(always)]
    fn row_origin<T: Element>(&self, row: usize) -> *mut T {
        require(T::TYPE == self.data && row < self.rows() && self.cols() > 0 && self.has_contiguous_rows());
        self.origin.wrapping_offset(self.strides[0] * row as isize).cast()
    }

    /// A contiguous row, for a loop that vectorises. Nothing may write to it while it is borrowed.
    #[inline(always)]
    pub fn with_row<T: Element, R>(&self, row: usize, read: impl FnOnce(&[T]) -> R) -> R {
        // SAFETY: these are the view's elements.
        read(unsafe { slice::from_raw_parts(self.row_origin(row), self.cols()) })
    }

    /// A contiguous row that is written. Cells, since other views may have it too.
    #[inline(always)]
    pub fn cells<T: Element>(&self, row: usize) -> &'a [Cell<T>] {
        require(self.access == Access::Write);
        // SAFETY: these are the view's elements.
        unsafe { slice::from_raw_parts(self.row_origin::<T>(row).cast(), self.cols()) }
    }

    /// Copies its one contiguous row to another.
    pub fn copy_row_to(&self, to: RawMatrix<'_>) {
        require(self.rows() == 1 && (self.data, self.dims) == (to.data, to.dims));
        require(self.has_contiguous_rows() && to.has_contiguous_rows());
        // SAFETY: these are the elements of both views.
        unsafe { self.origin.copy_to(to.origin_mut(), self.cols() * self.data.size()) }
    }

    /// Sets each byte of its rows, which must be contiguous. Zero bytes are the 0 of every type.
    pub fn fill(&self, byte: u8) {
        require(self.access == Access::Write && self.has_contiguous_rows());
        let whole = if self.is_joinable(0, 1) && self.is_contiguous(1) { self.joined(0, 1) } else { *self };
        let bytes = whole.cols() * whole.data.size();
        for row in 0..if bytes > 0 { whole.rows() as isize } else { 0 } {
            // SAFETY: these are the view's elements.
            unsafe { whole.origin.offset(row * whole.strides[0]).write_bytes(byte, bytes) };
        }
    }
}
