//! Borrowed memory, which knows whether a job's sizes and strides stay within it.

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr;

use super::require;
use crate::inventory::Strides;
use crate::pack::PackedWeights;
use crate::types::{CACHE_LINE, Element, Result};

/// The size of an `f32` or an `i32`.
pub(super) const WORD: usize = size_of::<f32>();

/// A count, and the bytes from each to the next.
pub(super) type Axis = (usize, isize);

/// The axes of a matrix.
pub(super) fn grid([rows, cols]: [usize; 2], strides: Strides) -> [Axis; 2] {
    [(rows, strides.row), (cols, strides.col)]
}

/// Memory that a row's code may read, and the place in it that the code is pointed to.
#[derive(Clone, Copy)]
pub(in crate::selftest) struct Input<'a> {
    start: *const u8,
    bytes: usize,
    /// In bytes from the start. It may lie outside.
    origin: isize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Input<'a> {
    /// A null pointer, which holds nothing.
    pub const NULL: Self = Self { start: ptr::null(), bytes: 0, origin: 0, borrow: PhantomData };

    pub fn new<T: Element>(values: &'a [T]) -> Self {
        Self::within(values, 0..values.len())
    }

    /// Part of an allocation. The pointer is made from all of it, since flawed code may stray into the rest.
    pub fn within<T: Element>(memory: &'a [T], part: Range<usize>) -> Self {
        Self { start: memory.as_ptr().wrapping_add(part.start).cast(), bytes: size_of_val(&memory[part]), ..Self::NULL }
    }

    /// All the panels of packed weights, with their padding.
    pub(super) fn packed(weights: &'a PackedWeights) -> Self {
        let features = weights.features().next_multiple_of(weights.layout().panel_width());
        Self { start: weights.origin(), bytes: features * weights.block().row_bytes(weights.depth()), ..Self::NULL }
    }

    /// The same memory, with its origin this many bytes further on.
    pub fn offset(self, bytes: isize) -> Self {
        Self { origin: self.origin.wrapping_add(bytes), ..self }
    }

    pub(super) fn as_ptr(self) -> *const u8 {
        self.start.wrapping_offset(self.origin)
    }

    pub(super) fn is_on_cache_line(self) -> bool {
        self.as_ptr().addr().is_multiple_of(CACHE_LINE)
    }

    /// Whether it has `run` contiguous elements of this size, aligned to that size, wherever the axes lead.
    pub(super) fn holds(self, axes: &[Axis], run: usize, size: usize) -> bool {
        if run == 0 || axes.iter().any(|&(count, _)| count == 0) {
            return true;
        }
        let (mut before, mut after) = (0usize, run.saturating_mul(size));
        for &(count, stride) in axes {
            let side = if stride < 0 { &mut before } else { &mut after };
            *side = side.saturating_add((count - 1).saturating_mul(stride.unsigned_abs()));
        }
        let is_aligned = self.as_ptr().addr().is_multiple_of(size)
            && axes.iter().all(|&(count, stride)| count == 1 || stride.unsigned_abs().is_multiple_of(size));
        let is_within = |origin: usize| before <= origin && origin.saturating_add(after) <= self.bytes;
        is_aligned && usize::try_from(self.origin).is_ok_and(is_within)
    }
}

/// Memory that a row's code may also write. Any bits are a valid [`Element`], whatever type the code takes them for.
pub(in crate::selftest) struct Output<'a>(Input<'a>);

impl<'a> Output<'a> {
    /// As [`Input::within`].
    pub fn within<T: Element>(memory: &'a mut [T], part: Range<usize>) -> Self {
        let (first, bytes) = (part.start, size_of_val(&memory[part]));
        Self(Input { start: memory.as_mut_ptr().wrapping_add(first).cast(), bytes, ..Input::NULL })
    }

    /// The same memory, with its origin this many bytes further on.
    pub fn offset(self, bytes: isize) -> Self {
        Self(self.0.offset(bytes))
    }

    pub(super) fn as_mut_ptr(&self) -> *mut u8 {
        self.0.as_ptr().cast_mut()
    }

    pub(super) fn as_input(&self) -> Input<'_> {
        self.0
    }

    /// As [`Input::holds`].
    pub(super) fn holds(&self, axes: &[Axis], run: usize, size: usize) -> bool {
        self.0.holds(axes, run, size)
    }

    /// The memory that a source stands for. In place, it must lie as the output does, which the caller says.
    pub(super) fn resolve(&self, source: Source<'a>, lies_as_output: bool) -> Result<Input<'a>> {
        match source {
            Source::Apart(input) => Ok(input),
            Source::InPlace => require(lies_as_output).map(|()| self.0),
        }
    }
}

/// An input of a job that can work in place.
#[derive(Clone, Copy)]
pub(in crate::selftest) enum Source<'a> {
    Apart(Input<'a>),
    /// The output is this input too.
    InPlace,
}

impl<'a> Source<'a> {
    pub const NULL: Self = Self::Apart(Input::NULL);

    pub fn new(input: Input<'a>, in_place: bool) -> Self {
        if in_place { Self::InPlace } else { Self::Apart(input) }
    }
}

/// The address of at least `count` floats, or null if there are none.
pub(super) fn optional(values: Option<&[f32]>, count: usize) -> Result<*const f32> {
    require(values.is_none_or(|values| values.len() >= count))?;
    Ok(values.map_or(ptr::null(), <[f32]>::as_ptr))
}
