//! The Rust side of native/contender.h.

use std::ffi::{CStr, c_char, c_void};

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

// SAFETY, for every accessor: the driver keeps every case and its buffers alive until the process ends.
impl Case {
    pub fn contender(&self) -> &str {
        unsafe { CStr::from_ptr(self.contender) }.to_str().unwrap()
    }
    pub fn kind(&self) -> &str {
        unsafe { CStr::from_ptr(self.kind) }.to_str().unwrap()
    }
    pub fn w<T>(&self) -> &'static [T] {
        unsafe { std::slice::from_raw_parts(self.w.cast(), self.w_bytes / size_of::<T>()) }
    }
    pub fn x<T>(&self) -> &'static [T] {
        unsafe { std::slice::from_raw_parts(self.x.cast(), self.n * self.k) }
    }
    pub fn y<T>(&self) -> &'static mut [T] {
        unsafe { std::slice::from_raw_parts_mut(self.y.cast(), self.n * self.m) }
    }
}
