//! Uninitialised memory that starts on a cache line.

use alloc::vec::Vec;
use core::mem::MaybeUninit;

use crate::{Error, Result};

pub(crate) const CACHE_LINE: usize = 64;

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

    /// Makes room for `bytes`. The contents are lost if it has to grow.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.len() {
            *self = Self::default();
            *self = Self::new(bytes)?;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.capacity() * CACHE_LINE
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}
