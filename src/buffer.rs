//! Memory that starts on a cache line, and allocation that can fail.

use alloc::vec::Vec;
use core::mem::MaybeUninit;

#[cfg(feature = "saved")]
use crate::types::Borrowed;
use crate::types::{CACHE_LINE, Error, Result};

#[repr(C, align(64))]
struct Line(MaybeUninit<[u8; CACHE_LINE]>);

/// Raw bytes. Whoever reads them must have written them first.
#[derive(Default)]
pub(crate) struct Buffer(Vec<Line>);

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(bytes.div_ceil(CACHE_LINE)).map_err(|_| Error::OutOfMemory { bytes })?;
        Ok(Self(lines))
    }

    /// A buffer that kernels will stream through again and again.
    pub fn for_streaming(bytes: usize) -> Result<Self> {
        let mut buffer = Self::new(bytes)?;
        advise_huge_pages(buffer.as_uninit());
        Ok(buffer)
    }

    /// A buffer for streaming that starts with these bytes.
    #[cfg(feature = "saved")]
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::for_streaming(bytes.len())?;
        buffer.first(bytes.len()).write_copy_of_slice(bytes);
        Ok(buffer)
    }

    /// Makes room for `bytes`. The contents are lost if it has to grow.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.len() {
            *self = Self::default();
            *self = Self::new(bytes)?;
        }
        Ok(())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.capacity() * CACHE_LINE
    }

    pub fn as_uninit(&mut self) -> &mut [MaybeUninit<u8>] {
        self.first(usize::MAX)
    }

    /// Its first bytes. No others are borrowed, so pointers to those stay valid.
    #[inline]
    pub fn first(&mut self, bytes: usize) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the allocation is at least this long, and borrowed.
        unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), bytes.min(self.len())) }
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Where packed weights lie. Either starts on a cache line, and can be read to the end of its last one.
pub(crate) enum Storage {
    Own(Buffer),
    #[cfg(feature = "saved")]
    Borrowed(Borrowed<u8>),
    /// Whole cache lines of a [writable](Borrowed::writable) owner, which nothing else reads while they are packed.
    #[cfg(feature = "saved")]
    Lent(Borrowed<u8>),
}

impl Storage {
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        match self {
            Self::Own(buffer) => buffer.as_ptr(),
            #[cfg(feature = "saved")]
            Self::Borrowed(bytes) | Self::Lent(bytes) => bytes.as_ptr(),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Own(buffer) => buffer.len(),
            #[cfg(feature = "saved")]
            Self::Borrowed(bytes) | Self::Lent(bytes) => bytes.len().next_multiple_of(CACHE_LINE),
        }
    }

    /// The bytes that a packer may write. Borrowed memory has none.
    pub fn as_uninit(&mut self) -> &mut [MaybeUninit<u8>] {
        match self {
            Self::Own(buffer) => buffer.as_uninit(),
            #[cfg(feature = "saved")]
            Self::Borrowed(_) => &mut [],
            #[cfg(feature = "saved")]
            Self::Lent(bytes) => {
                let len = bytes.len();
                // SAFETY: they may be written, and are borrowed with the storage. Packers write only initialised bytes.
                unsafe { core::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), len) }
            }
        }
    }
}

/// An empty vector with room for `len` values, or an error where the allocator refuses.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
    Ok(values)
}

pub(crate) fn zeros<T: Copy + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = with_capacity(len)?;
    values.resize(len, T::default());
    Ok(values)
}

#[cfg(feature = "saved")]
pub(crate) fn copy_of<T: Copy>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = with_capacity(values.len())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

/// Asks for huge pages where whole ones fit, which spares packing its page faults and kernels their TLB misses.
#[cfg(all(feature = "std", target_os = "linux"))]
fn advise_huge_pages(memory: &mut [MaybeUninit<u8>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = memory.as_ptr().align_offset(HUGE_PAGE).min(memory.len());
    let pages = &mut memory[skipped..];
    if pages.len() >= HUGE_PAGE {
        // SAFETY: the range is ours, and the advice changes no contents. If it is refused, nothing is lost.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(all(feature = "std", target_os = "linux")))]
fn advise_huge_pages(_: &mut [MaybeUninit<u8>]) {}
