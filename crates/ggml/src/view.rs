//! Strided memory in ggml's terms, and its conversion to millstone's views. Operators touch memory only through it.

use std::marker::PhantomData;
use std::ops::Range;

use millstone::{Element, Error, MatMut, MatRef, Result, Shape, TensorMut, TensorRef};

use crate::host::Type;

/// Gives `$body` the Rust type of a float [`Type`].
macro_rules! with_float {
    ($kind:expr, $T:ident => $body:expr) => {
        match $kind {
            $crate::host::Type::F16 => {
                type $T = millstone::f16;
                $body
            }
            $crate::host::Type::BF16 => {
                type $T = millstone::bf16;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}
pub(crate) use with_float;

/// Four dimensions, the innermost first, with strides in bytes. Along a row of blocks, the stride is a block's.
///
/// As in ggml, it is not tracked who writes: an operator writes only its node's view or a [`Temporary`], and reads nothing
/// that overlaps what it is writing, except in place.
#[derive(Clone, Copy)]
pub struct View<'a> {
    origin: *mut u8,
    kind: Type,
    dims: [usize; 4],
    strides: [usize; 4],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it only points to plain numbers, and tasks that share a view write different rows of it.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// # Safety
    /// Unless no element is ever accessed, all must be valid for `'a`.
    pub unsafe fn new(origin: *mut u8, kind: Type, dims: [usize; 4], strides: [usize; 4]) -> Self {
        Self { origin, kind, dims, strides, borrow: PhantomData }
    }

    pub fn kind(&self) -> Type {
        self.kind
    }

    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    pub fn rows(&self) -> usize {
        self.dims[1..].iter().product()
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.dims[0] == 1 || self.strides[0] == self.kind.block().1
    }

    pub fn is_contiguous(&self) -> bool {
        let tight = contiguous_strides(self.kind, self.dims);
        (0..4).all(|axis| self.dims[axis] == 1 || self.strides[axis] == tight[axis])
    }

    /// The addresses from its first byte to its last.
    pub fn span(&self) -> Range<usize> {
        if self.dims.contains(&0) {
            return 0..0;
        }
        let (block_len, block_bytes) = self.kind.block();
        let outer: usize = (1..4).map(|axis| (self.dims[axis] - 1) * self.strides[axis]).sum();
        let blocks = if block_len == 1 { self.dims[0] } else { self.dims[0] / block_len };
        self.origin.addr()..self.origin.addr() + (blocks - 1) * self.strides[0] + outer + block_bytes
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.span(), other.span());
        own.start < other.end && other.start < own.end
    }

    pub fn starts_with(&self, other: &Self) -> bool {
        self.origin == other.origin
    }

    /// Whether both have the same elements in the same places.
    pub fn is(&self, other: &Self) -> bool {
        (self.origin, self.kind, self.dims) == (other.origin, other.kind, other.dims)
            && (0..4).all(|axis| self.dims[axis] == 1 || self.strides[axis] == other.strides[axis])
    }

    /// Along a row, the range has whole blocks.
    #[inline]
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.dims[axis], "a slice lies within its view");
        let steps = if axis == 0 { range.start / self.kind.block().0 } else { range.start };
        (self.origin, self.dims[axis]) = (self.origin.wrapping_add(steps * self.strides[axis]), range.len());
        self
    }

    #[inline]
    pub fn at(self, axis: usize, index: usize) -> Self {
        self.slice(axis, index..index + 1)
    }

    /// The row with this index in each outer dimension.
    #[inline]
    pub fn row(self, [first, second, third]: [usize; 3]) -> Self {
        self.at(1, first).at(2, second).at(3, third)
    }

    /// The outer indices of a row that is counted in order.
    #[inline]
    pub fn row_indices(&self, row: usize) -> [usize; 3] {
        [row % self.dims[1], row / self.dims[1] % self.dims[2], row / self.dims[1] / self.dims[2]]
    }

    /// With its two middle dimensions exchanged, which are the heads and the tokens.
    pub fn with_middle_swapped(mut self) -> Self {
        self.dims.swap(1, 2);
        self.strides.swap(1, 2);
        self
    }

    /// Stretches dimensions of 1, if the others agree.
    pub fn broadcast(mut self, dims: [usize; 4]) -> Option<Self> {
        for (axis, len) in dims.into_iter().enumerate() {
            if self.dims[axis] != len {
                (self.dims[axis] == 1).then_some(())?;
                (self.dims[axis], self.strides[axis]) = (len, 0);
            }
        }
        Some(self)
    }

    /// The same elements in the same order, if they are contiguous and the new rows have whole blocks.
    pub fn reshaped(self, dims: [usize; 4]) -> Option<Self> {
        let fits =
            dims.iter().product::<usize>() == self.dims.iter().product() && dims[0].is_multiple_of(self.kind.block().0);
        (fits && self.is_contiguous()).then(|| Self { dims, strides: contiguous_strides(self.kind, dims), ..self })
    }

    /// Joins each run of rows along the second dimension into one row, if they follow one another.
    pub fn with_joined_rows(mut self) -> Option<Self> {
        let follows = self.dims[1] == 1 || self.strides[1] == self.kind.row_bytes(self.dims[0]);
        (self.has_contiguous_rows() && follows).then(|| {
            (self.dims[0], self.dims[1], self.strides[0]) = (self.dims[0] * self.dims[1], 1, self.kind.block().1);
            self
        })
    }

    /// The same bits as another type of their size.
    pub fn cast(self, kind: Type) -> Self {
        assert!(kind.block() == self.kind.block());
        Self { kind, ..self }
    }

    /// The bytes from each row to the next, if that is the same for all.
    #[inline]
    pub fn row_stride(&self) -> Option<usize> {
        let mut axes = (1..4).filter(|&axis| self.dims[axis] > 1);
        let Some(first) = axes.next() else { return Some(0) };
        let mut next = self.strides[first] * self.dims[first];
        axes.all(|axis| std::mem::replace(&mut next, self.strides[axis] * self.dims[axis]) == self.strides[axis])
            .then_some(self.strides[first])
    }

    /// Checks that it holds aligned values of this size.
    #[inline]
    fn origin_of<T>(&self) -> Result<*mut T> {
        let bits = self.strides.iter().fold(self.origin.addr(), |bits, stride| bits | stride);
        if self.kind.block() != (1, size_of::<T>()) || !bits.is_multiple_of(size_of::<T>()) {
            return Err(Error::InvalidArgument(
                "a tensor has another type than its operator takes, or is not aligned for it",
            ));
        }
        Ok(self.origin.cast())
    }

    #[inline]
    fn shape<T>(&self) -> Result<Shape> {
        let stride = self.row_stride().ok_or(Error::InvalidArgument("a tensor's rows are not evenly spaced"))?;
        let col_stride = if self.dims[0] == 1 { 1 } else { self.strides[0] / size_of::<T>() };
        Ok(Shape::strided(self.rows(), self.dims[0], (stride / size_of::<T>()) as isize, col_stride as isize))
    }

    /// All its rows, which must be evenly spaced.
    #[inline]
    pub fn matrix<T: Element>(&self) -> Result<MatRef<'a, T>> {
        // SAFETY: those are its own elements.
        Ok(unsafe { MatRef::from_raw(self.origin_of::<T>()?, self.shape::<T>()?) })
    }

    #[inline]
    pub fn matrix_mut<T: Element>(&self) -> Result<MatMut<'a, T>> {
        // SAFETY: as above. A node's elements have an address each.
        Ok(unsafe { MatMut::from_raw(self.origin_of::<T>()?, self.shape::<T>()?) })
    }

    /// The dimensions and strides in millstone's order, for elements of this size.
    fn axes(&self, size: usize) -> ([usize; 4], [isize; 4]) {
        ([3, 2, 1, 0].map(|axis| self.dims[axis]), [3, 2, 1, 0].map(|axis| (self.strides[axis] / size) as isize))
    }

    pub fn tensor<T: Element>(&self) -> Result<TensorRef<'a, T>> {
        let (dims, strides) = self.axes(size_of::<T>());
        // SAFETY: those are its own elements.
        unsafe { TensorRef::from_raw(self.origin_of::<T>()?, &dims, &strides) }
    }

    pub fn tensor_mut<T: Element>(&self) -> Result<TensorMut<'a, T>> {
        let (dims, strides) = self.axes(size_of::<T>());
        // SAFETY: as above.
        unsafe { TensorMut::from_raw(self.origin_of::<T>()?, &dims, &strides) }
    }

    /// The bytes of its rows, which must be contiguous.
    pub fn byte_tensor(&self) -> Result<TensorRef<'a, u8>> {
        assert!(self.has_contiguous_rows());
        let (mut dims, mut strides) = self.axes(1);
        (dims[3], strides[3]) = (self.kind.row_bytes(self.dims[0]), 1);
        // SAFETY: those are its own bytes.
        unsafe { TensorRef::from_raw(self.origin, &dims, &strides) }
    }

    /// All its bytes, which must be contiguous.
    #[inline]
    fn memory(&self) -> *mut [u8] {
        assert!(self.is_contiguous(), "a tensor that is taken as a slice is contiguous");
        std::ptr::slice_from_raw_parts_mut(self.origin, self.kind.row_bytes(self.dims[0]) * self.rows())
    }

    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        // SAFETY: those are its own bytes, and ggml's memory starts as zeros.
        unsafe { &*self.memory() }
    }

    #[inline]
    pub fn bytes_mut(&self) -> &'a mut [u8] {
        // SAFETY: as above, and the operator holds no other slice of them.
        unsafe { &mut *self.memory() }
    }

    /// All its elements, which must be contiguous. `T` is a plain number.
    #[inline]
    pub fn values<T: Copy>(&self) -> Result<&'a [T]> {
        // SAFETY: as for `bytes`.
        Ok(unsafe { std::slice::from_raw_parts(self.origin_of()?, self.memory().len() / size_of::<T>()) })
    }

    #[inline]
    pub fn values_mut<T: Copy>(&self) -> Result<&'a mut [T]> {
        // SAFETY: as for `bytes_mut`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.origin_of()?, self.memory().len() / size_of::<T>()) })
    }

    /// An element of `i32` or `i64`.
    #[inline]
    pub fn integer(&self, indices: [usize; 4]) -> i64 {
        assert!((0..4).all(|axis| indices[axis] < self.dims[axis]) && matches!(self.kind, Type::I32 | Type::I64));
        let place = self.origin.wrapping_add((0..4).map(|axis| indices[axis] * self.strides[axis]).sum());
        // SAFETY: it is one of its elements.
        unsafe {
            if self.kind == Type::I32 {
                place.cast::<i32>().read_unaligned().into()
            } else {
                place.cast::<i64>().read_unaligned()
            }
        }
    }

    /// The same as an index into something of this length.
    #[inline]
    pub fn index(&self, indices: [usize; 4], len: usize) -> Result<usize> {
        let index = usize::try_from(self.integer(indices)).unwrap_or(usize::MAX);
        if index < len { Ok(index) } else { Err(Error::IndexOutOfRange { index, len }) }
    }
}

#[inline]
fn contiguous_strides(kind: Type, dims: [usize; 4]) -> [usize; 4] {
    let row = kind.row_bytes(dims[0]);
    [kind.block().1, row, row * dims[1], row * dims[1] * dims[2]]
}

/// A vector of so many values, or an error where the allocator refuses.
pub fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
    values.resize(len, value);
    Ok(values)
}

#[derive(Clone)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Memory for an operator's intermediate results, which the next one reuses.
#[derive(Default)]
pub struct Temporary(Vec<CacheLine>);

impl Temporary {
    /// A contiguous view with unspecified contents.
    pub fn view(&mut self, kind: Type, dims: [usize; 4]) -> Result<View<'_>> {
        let strides = contiguous_strides(kind, dims);
        let lines = (strides[3] * dims[3]).div_ceil(size_of::<CacheLine>());
        if lines > self.0.len() {
            self.0 = Vec::new();
            self.0 = filled(CacheLine([0; 64]), lines)?;
        }
        // SAFETY: the lines hold it, and are borrowed.
        Ok(unsafe { View::new(self.0.as_mut_ptr().cast(), kind, dims, strides) })
    }
}
