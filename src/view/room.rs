//! Scratch memory, from which views are made.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::{Raw, RawMatrix, RawShape, require};
use crate::types::{CACHE_LINE, DataType};

/// The stride of staged rows: an odd number of cache lines, so that rows do not compete for the same cache sets.
pub(crate) fn staged_stride(bytes: usize) -> usize {
    (bytes.div_ceil(CACHE_LINE) | 1).saturating_mul(CACHE_LINE)
}

/// Lays out scratch while a call is planned. Each region starts on a cache line.
#[derive(Clone, Copy, Default)]
pub(crate) struct Regions {
    pub bytes: usize,
}

impl Regions {
    /// Adds a region, and gives its offset.
    pub fn add(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes = offset.saturating_add(bytes.div_ceil(CACHE_LINE).saturating_mul(CACHE_LINE));
        offset
    }
}

/// Bytes of no type, which must be written before they are read. Its views keep the rules of any [`Raw`] view.
#[derive(Clone, Copy)]
pub(crate) struct Room<'a> {
    origin: *mut u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: as for a raw view.
unsafe impl Sync for Room<'_> {}

impl<'a> Room<'a> {
    /// For work that needs none.
    pub const EMPTY: Self = Self { origin: core::ptr::null_mut(), len: 0, borrow: PhantomData };

    /// The bytes of any value, such as an array on the stack.
    #[inline(always)]
    pub fn of<T>(memory: &'a mut [MaybeUninit<T>]) -> Self {
        Self { origin: memory.as_mut_ptr().cast(), len: size_of_val(memory), borrow: PhantomData }
    }

    /// # Safety
    /// The bytes must be valid to write for `'a`.
    #[inline(always)]
    pub unsafe fn new(origin: *mut u8, len: usize) -> Self {
        Self { origin, len, borrow: PhantomData }
    }

    /// What lies from this offset on.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        require(offset <= self.len);
        Self { origin: self.origin.wrapping_add(offset), len: self.len - offset, ..self }
    }

    /// Its address, for a kernel that uses this many bytes.
    #[inline(always)]
    pub fn origin_of(self, bytes: usize) -> *mut u8 {
        require(bytes <= self.len);
        self.origin
    }

    /// A writable view at its start. Strides are in bytes.
    #[inline(always)]
    pub fn view<const N: usize>(self, data: DataType, dims: [usize; N], strides: [usize; N]) -> Raw<'a, N> {
        let shape = RawShape { data, dims, strides: core::array::from_fn(|axis| strides[axis] as isize) };
        let (mut end, mut offsets) = (data.size(), self.origin.addr());
        for axis in 0..N {
            end = end.saturating_add(dims[axis].saturating_sub(1).saturating_mul(strides[axis]));
            offsets |= strides[axis];
        }
        require(offsets & (data.size() - 1) == 0 && (end <= self.len || shape.is_empty()));
        // SAFETY: all elements are aligned, and lie within the room.
        unsafe { Raw::new(self.origin, shape, true) }
    }

    /// A matrix of contiguous rows, which start `stride` bytes apart.
    #[inline(always)]
    pub fn rows(self, data: DataType, dims: [usize; 2], stride: usize) -> RawMatrix<'a> {
        self.view(data, dims, [stride, data.size()])
    }

    /// A matrix with no gaps.
    #[inline(always)]
    pub fn matrix(self, data: DataType, dims: [usize; 2]) -> RawMatrix<'a> {
        self.rows(data, dims, dims[1].wrapping_mul(data.size()))
    }
}
