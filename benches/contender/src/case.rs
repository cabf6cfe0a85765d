//! The Rust side of `contender.h`, which the Rust peers share.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

/// One product to time: `y[n][m] = x[n][k] * w[m][k]ᵀ`.
///
/// The driver keeps the buffers alive and apart, in the types of the kind, and rewrites them only between calls.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Case {
    contender: *const c_char,
    kind: *const c_char,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub threads: usize,
    w: *const c_void,
    w_bytes: usize,
    x: *const c_void,
    y: *mut c_void,
    /// Of each matrix's rows and columns, in elements.
    pub w_strides: [usize; 2],
    pub x_strides: [usize; 2],
    pub y_strides: [usize; 2],
    x_len: usize,
    y_len: usize,
}

impl Case {
    pub fn contender(&self) -> &'static str {
        // SAFETY: the driver passes a C string that outlives the case.
        unsafe { CStr::from_ptr(self.contender) }.to_str().unwrap_or_default()
    }

    pub fn kind(&self) -> &'static str {
        // SAFETY: as above.
        unsafe { CStr::from_ptr(self.kind) }.to_str().unwrap_or_default()
    }

    #[inline]
    pub fn w<T>(&self) -> &'static [T] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts(self.w.cast(), self.w_bytes / size_of::<T>()) }
    }

    #[inline]
    pub fn x<T>(&self) -> &'static [T] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts(self.x.cast(), self.x_len) }
    }

    /// Each call's result must be dropped before the next.
    #[inline]
    pub fn y<T>(&self) -> &'static mut [T] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts_mut(self.y.cast(), self.y_len) }
    }
}
