//! Checks a caller's tensors, and lends them as the safe API's views.

use std::ops::Deref;
use std::ptr::{self, NonNull};

use millstone::{Element, Error, MatMut, MatRef, Shape, TensorMut, TensorRef};

use crate::pointers::check_address;
use crate::status::Result;
use crate::tensor::{MILLSTONE_MAX_RANK, millstone_tensor};
use crate::types::{Tagged, describe, millstone_type};

/// The addresses that a call will write. Outputs are checked first, and each later argument against their spans.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    name: &'static str,
    start: usize,
    end: usize,
}

/// A tensor whose elements lie within its memory, and apart from the call's outputs.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    tensor: &'a millstone_tensor,
    span: Span,
}

/// The same for a tensor that is written. It lends its memory once.
pub(crate) struct Output<'a>(Input<'a>);

impl millstone_tensor {
    #[inline(always)]
    pub(crate) fn input(&self, name: &'static str, outputs: &[Span]) -> Result<Input<'_>> {
        let size = match describe(self.r#type) {
            Some((_, size)) => size,
            None if self.is_absent() => return refuse!(MILLSTONE_NULL_POINTER, "`{name}` is absent"),
            None => return refuse!(MILLSTONE_INVALID_ARGUMENT, "`{name}` has the unknown type {}", self.r#type),
        };
        if self.rank as usize > MILLSTONE_MAX_RANK {
            return refuse!(MILLSTONE_INVALID_ARGUMENT, "`{name}` needs from 0 to {MILLSTONE_MAX_RANK} dimensions");
        }
        let needed = self.spanned_bytes(size).ok_or(Error::SizeOverflow)?;
        let (start, bytes) = (self.data.addr(), self.bytes);
        if needed > 0 {
            check_address(start, size, name)?;
        }
        if needed > bytes {
            return refuse!(MILLSTONE_BUFFER_TOO_SHORT, "`{name}` spans {needed} bytes, but has {bytes}");
        }
        let end = start.checked_add(needed).ok_or(Error::SizeOverflow)?;
        match outputs.iter().find(|output| start.max(output.start) < end.min(output.end)) {
            Some(&Span { name: output, .. }) => refuse!(MILLSTONE_OVERLAP, "`{name}` overlaps the output `{output}`"),
            None => Ok(Input { tensor: self, span: Span { name, start, end } }),
        }
    }

    #[inline(always)]
    pub(crate) fn optional(&self, name: &'static str, outputs: &[Span]) -> Result<Option<Input<'_>>> {
        (!self.is_absent()).then(|| self.input(name, outputs)).transpose()
    }

    /// The elements of an input that may be absent.
    #[inline(always)]
    pub(crate) fn optional_slice<T: Tagged>(&self, name: &'static str, outputs: &[Span]) -> Result<Option<&[T]>> {
        self.optional(name, outputs)?.map(Input::slice).transpose()
    }

    #[inline(always)]
    pub(crate) fn output(&self, name: &'static str, earlier: &[Span]) -> Result<Output<'_>> {
        self.input(name, earlier).map(Output)
    }

    /// The same sizes and strides on memory that passes every check, and must not be touched.
    pub(crate) fn with_any_memory(self) -> Self {
        Self { data: NonNull::<u64>::dangling().as_ptr().cast(), bytes: usize::MAX, ..self }
    }

    /// Whether both are one view of the same elements.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let head = |tensor: &Self| (tensor.data, tensor.bytes, tensor.r#type, tensor.rank);
        head(self) == head(other) && self.axes().eq(other.axes())
    }

    /// Data with no type is a mistake, not an absence.
    fn is_absent(&self) -> bool {
        self.r#type == 0 && self.data.is_null()
    }

    /// The length and the stride of each dimension.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.dims.iter().zip(&self.strides).take(self.rank as usize).map(|(&len, &stride)| (len, stride))
    }

    #[inline(always)]
    fn spanned_bytes(&self, size: usize) -> Option<usize> {
        let mut span = 1usize;
        for (len, stride) in self.axes() {
            let Some(steps) = len.checked_sub(1) else { return Some(0) };
            span = span.saturating_add(steps.saturating_mul(stride.unsigned_abs()));
        }
        span.checked_mul(size).filter(|&bytes| bytes <= isize::MAX as usize)
    }

    /// The same with leading dimensions of 1, if it has fewer than two.
    fn with_two_dimensions(&self) -> Self {
        let mut tensor = *self;
        while tensor.rank < 2 {
            (tensor.dims[1], tensor.strides[1]) = (tensor.dims[0], tensor.strides[0]);
            (tensor.rank, tensor.dims[0], tensor.strides[0]) = (tensor.rank + 1, 1, 0);
        }
        tensor
    }

    /// The same with a row or a column repeated to this size, if it has only one.
    pub(crate) fn broadcast(&self, size: [usize; 2]) -> Self {
        let mut tensor = self.with_two_dimensions();
        let last = (tensor.rank as usize).min(MILLSTONE_MAX_RANK) - 1;
        for (axis, len) in [last - 1, last].into_iter().zip(size) {
            if tensor.dims[axis] == 1 {
                (tensor.dims[axis], tensor.strides[axis]) = (len, 0);
            }
        }
        tensor
    }
}

impl<'a> Input<'a> {
    pub fn tag(&self) -> millstone_type {
        self.tensor.r#type
    }

    pub fn dims(&self) -> &'a [usize] {
        &self.tensor.dims[..self.tensor.rank as usize]
    }

    /// The lengths of its last two dimensions.
    #[inline(always)]
    pub fn size(&self) -> [usize; 2] {
        let shape = self.last_matrix();
        [shape.rows, shape.cols]
    }

    #[inline(always)]
    pub fn refuse_type<T>(&self, taken: &[millstone_type]) -> Result<T> {
        wrong_type(self.span.name, self.tag(), taken)
    }

    /// Whether it is row-major with no gaps.
    pub fn is_dense(&self) -> bool {
        let follow = |inner: usize, (len, stride): (usize, isize)| {
            (len == 1 || stride.try_into() == Ok(inner)).then(|| inner.saturating_mul(len))
        };
        self.span.start == self.span.end || self.tensor.axes().rev().try_fold(1, follow).is_some()
    }

    /// Its elements in order, whatever its dimensions.
    pub fn slice<T: Tagged>(self) -> Result<&'a [T]> {
        self.check_dense()?;
        self.borrow()
    }

    /// The same for I32s that count. A negative one becomes one that is out of range.
    pub fn indices(self) -> Result<&'a [u32]> {
        // SAFETY: both types have the same layout.
        Ok(unsafe { self.slice::<i32>()?.align_to() }.1)
    }

    #[inline(always)]
    pub fn matrix<T: Tagged + Element>(self) -> Result<MatRef<'a, T>> {
        Ok(MatRef::new(self.borrow()?, self.shape()?)?)
    }

    #[inline(always)]
    pub fn tensor<T: Tagged + Element>(self) -> Result<TensorRef<'a, T>> {
        let millstone_tensor { rank, dims, strides, .. } = self.tensor.with_two_dimensions();
        Ok(TensorRef::strided(self.borrow()?, &dims[..rank as usize], &strides[..rank as usize])?)
    }

    fn check_dense(&self) -> Result<()> {
        if self.is_dense() {
            return Ok(());
        }
        refuse!(MILLSTONE_INVALID_ARGUMENT, "`{}` must be row-major with no gaps", self.span.name)
    }

    #[inline(always)]
    fn last_matrix(&self) -> Shape {
        match (self.dims(), &self.tensor.strides[..self.dims().len()]) {
            (&[.., rows, cols], &[.., row_stride, col_stride]) => Shape::strided(rows, cols, row_stride, col_stride),
            (&[cols], &[col_stride]) => Shape::strided(1, cols, 0, col_stride),
            _ => Shape::strided(1, 1, 0, 1),
        }
    }

    #[inline(always)]
    pub fn shape(&self) -> Result<Shape> {
        match (self.tensor.rank, self.span.name) {
            (0..=2, _) => Ok(self.last_matrix()),
            (rank, name) => refuse!(MILLSTONE_INVALID_ARGUMENT, "`{name}` is a matrix, but has {rank} dimensions"),
        }
    }

    /// The elements that it spans, if it has this type.
    pub fn len<T: Tagged>(&self) -> Result<usize> {
        Ok(self.memory::<T>()?.len())
    }

    /// All that it spans, if it has this type.
    #[inline(always)]
    fn memory<T: Tagged>(&self) -> Result<*mut [T]> {
        if self.tag() != T::TAG {
            return self.refuse_type(&[T::TAG]);
        }
        let len = (self.span.end - self.span.start) / size_of::<T>();
        let start = if len == 0 { NonNull::dangling().as_ptr() } else { self.tensor.data.cast() };
        Ok(ptr::slice_from_raw_parts_mut(start, len))
    }

    #[inline(always)]
    fn borrow<T: Tagged>(self) -> Result<&'a [T]> {
        // SAFETY: the span is aligned, within the bytes that the caller vouches for, and apart from all outputs.
        Ok(unsafe { &*self.memory()? })
    }
}

/// It takes no view, since one whose address is lent out cannot stay in registers.
#[cold]
fn wrong_type<T>(name: &str, tag: millstone_type, taken: &[millstone_type]) -> Result<T> {
    let named = |&tag| describe(tag).map_or("", |(name, _)| name);
    let taken = taken.iter().map(named).collect::<Vec<_>>().join(", ");
    refuse!(MILLSTONE_UNSUPPORTED, "`{name}` is {}, but here it can only be: {taken}", named(&tag))
}

impl<'a> Deref for Output<'a> {
    type Target = Input<'a>;

    fn deref(&self) -> &Input<'a> {
        &self.0
    }
}

impl<'a> Output<'a> {
    pub fn span(&self) -> Span {
        self.0.span
    }

    pub fn slice<T: Tagged>(self) -> Result<&'a mut [T]> {
        self.check_dense()?;
        self.borrow_mut()
    }

    #[inline(always)]
    pub fn matrix<T: Tagged + Element>(self) -> Result<MatMut<'a, T>> {
        let shape = self.shape()?;
        Ok(MatMut::new(self.borrow_mut()?, shape)?)
    }

    #[inline(always)]
    pub fn tensor<T: Tagged + Element>(self) -> Result<TensorMut<'a, T>> {
        let millstone_tensor { rank, dims, strides, .. } = self.0.tensor.with_two_dimensions();
        Ok(TensorMut::strided(self.borrow_mut()?, &dims[..rank as usize], &strides[..rank as usize])?)
    }

    #[inline(always)]
    fn borrow_mut<T: Tagged>(self) -> Result<&'a mut [T]> {
        // SAFETY: as for an input, and no other argument overlaps it.
        Ok(unsafe { &mut *self.memory()? })
    }
}
