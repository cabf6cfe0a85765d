//! The Rust side of `benches/operators/native/operator.h`. The Rust peers use this file too.

#![allow(dead_code, reason = "each library that includes this file needs only a part")]

use std::ffi::{CStr, c_char, c_void};
use std::slice;

/// What is timed.
pub type Job = Box<dyn FnMut()>;

/// A row-major tensor, which stays alive until the process ends and is rewritten only between calls.
#[repr(C)]
pub struct Tensor {
    data: *mut c_void,
    data_type: *const c_char,
    rank: usize,
    dims: [usize; 4],
}

#[repr(C)]
struct Setting {
    name: *const c_char,
    value: f64,
}

/// One case to time. `benches/operators/README.md` lists each operator's tensors and settings.
#[repr(C)]
pub struct Operator {
    name: *const c_char,
    variant: *const c_char,
    pub threads: usize,
    pub inputs: [Tensor; 3],
    pub output: Tensor,
    settings: *const Setting,
    setting_count: usize,
}

fn text(pointer: *const c_char) -> &'static str {
    // SAFETY: the caller's C strings stay alive until the process ends.
    unsafe { CStr::from_ptr(pointer) }.to_str().expect("names are ASCII")
}

impl Tensor {
    /// `f32`, `f16`, `bf16`, `u8` or `i8`.
    pub fn data_type(&self) -> &str {
        text(self.data_type)
    }

    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    #[inline]
    pub fn elements<T>(&self) -> &[T] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts(self.data.cast(), self.dims().iter().product()) }
    }

    /// With the setting `inplace` the output is the first input, which must then be left alone.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the memory is the caller's")]
    pub fn elements_mut<T>(&self) -> &mut [T] {
        // SAFETY: see the type. A job holds one such slice at a time.
        unsafe { slice::from_raw_parts_mut(self.data.cast(), self.dims().iter().product()) }
    }
}

impl Operator {
    pub fn name(&self) -> &str {
        text(self.name)
    }

    /// For millstone's convolution and pooling, `nchw` or `nhwc`.
    pub fn variant(&self) -> &str {
        text(self.variant)
    }

    /// Zero if it is absent. Read settings while preparing, not in the job.
    pub fn setting(&self, name: &str) -> f64 {
        // SAFETY: the caller passes that many settings.
        let settings = unsafe { slice::from_raw_parts(self.settings, self.setting_count) };
        settings.iter().find(|setting| text(setting.name) == name).map_or(0.0, |setting| setting.value)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.setting(name) != 0.0
    }
}
