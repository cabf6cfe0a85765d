//! A group's activations, brought once into each form that its kernels read.

use crate::buffer::CACHE_LINE;
use crate::driver::tasks::Shared;
use crate::driver::{Geometry, Unstaged};
use crate::inventory::{Form, Strides};
use crate::{DataType, Engine};

/// Rows of activations in some form.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub form: Form,
    pub origin: *const u8,
    pub stride: isize,
}

impl Rows {
    /// The stride of rows in scratch: an odd number of cache lines, so that they spread over all cache sets.
    pub fn stride(form: Form, depth: usize) -> usize {
        (form.bytes(depth).div_ceil(CACHE_LINE) | 1).saturating_mul(CACHE_LINE)
    }

    pub fn row(self, index: usize) -> *const u8 {
        self.origin.wrapping_offset(index as isize * self.stride)
    }

    /// Makes a product read these rows.
    pub fn feed(self, geometry: &mut Geometry) {
        (geometry.activation_form, geometry.activations) = (Some(self.form), Strides { row: self.stride, col: 0 });
    }
}

pub(super) struct Input {
    pub source: Unstaged,
    /// For each form, where its rows start in the staged ones.
    offsets: [Option<usize>; Form::ALL.len()],
    bytes: usize,
    staged: Option<*const u8>,
}

// SAFETY: its rows are only read once they are staged.
unsafe impl Sync for Input {}

impl Input {
    pub fn new(source: Unstaged) -> Self {
        Self { source, offsets: [None; Form::ALL.len()], bytes: 0, staged: None }
    }

    fn is_in(&self, form: Form) -> bool {
        let Unstaged { data, strides, depth, .. } = self.source;
        depth == 0 || (form, data, strides.col) == (Form::F32, DataType::F32, size_of::<f32>() as isize)
    }

    /// Notes that a kernel reads this form.
    pub fn want(&mut self, form: Form) {
        if !self.is_in(form) && self.offsets[form as usize].is_none() {
            self.offsets[form as usize] = Some(self.bytes);
            let bytes = Rows::stride(form, self.source.depth).saturating_mul(self.source.tokens);
            self.bytes = self.bytes.saturating_add(bytes);
        }
    }

    /// The bytes of all wanted forms, if there are any and they are within a limit.
    pub fn bytes_within(&self, limit: usize) -> Option<usize> {
        (1..=limit).contains(&self.bytes).then_some(self.bytes)
    }

    /// # Safety
    /// The source must be valid, and the memory must have room for all wanted forms from `start` on.
    pub unsafe fn stage(&mut self, engine: &Engine, memory: Shared, start: usize) {
        for (&form, offset) in Form::ALL.iter().zip(self.offsets) {
            if let Some(offset) = offset {
                // SAFETY: the caller vouches for both sides.
                unsafe {
                    self.source.stage(engine, form, memory.at(start + offset), Rows::stride(form, self.source.depth))
                };
            }
        }
        self.staged = Some(memory.at(start));
    }

    /// Its rows in a wanted form, unless they have yet to be brought into it.
    pub fn rows(&self, form: Form) -> Option<Rows> {
        if self.is_in(form) {
            return Some(Rows { form, origin: self.source.origin, stride: self.source.strides.row });
        }
        let origin = self.staged?.wrapping_add(self.offsets[form as usize]?);
        Some(Rows { form, origin, stride: Rows::stride(form, self.source.depth) as isize })
    }
}
