//! The Rust side of `contender.h`.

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
}

impl Case {
    pub fn kind(&self) -> Option<&str> {
        // SAFETY: the driver passes a C string that outlives the case.
        unsafe { CStr::from_ptr(self.kind) }.to_str().ok()
    }

    /// Whether the contender is the one named `exact`, which rounds no activations.
    pub fn is_exact(&self) -> bool {
        // SAFETY: the driver passes a C string that outlives the case.
        unsafe { CStr::from_ptr(self.contender) == c"exact" }
    }

    pub fn w<W>(&self) -> &[W] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts(self.w.cast(), self.w_bytes / size_of::<W>()) }
    }

    #[inline]
    pub fn buffers<W, X, Y>(&mut self) -> (&[W], &[X], &mut [Y]) {
        // SAFETY: see the type.
        unsafe {
            let x = slice::from_raw_parts(self.x.cast(), self.n * self.k);
            (self.w(), x, slice::from_raw_parts_mut(self.y.cast(), self.n * self.m))
        }
    }
}
