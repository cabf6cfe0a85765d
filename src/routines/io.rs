//! What routines read and write: slices and matrices, in place or not.

use alloc::vec::Vec;

use super::place::Place;
use crate::{DataType, Element, Error, MatMut, MatRef, Result, Shape};

/// A slice, an array, a `Vec` or a [`MatRef`] that a routine reads. All but the last are one row.
pub trait Input: sealed::Readable {}

/// A slice, an array, a `Vec` or a [`MatMut`] that a routine writes. All but the last are one row.
pub trait Output: sealed::Writable {}

/// An [`Output`] to work on in place, or a pair of an [`Input`] and an [`Output`] of one size.
///
/// A slice that is paired with a matrix takes its rows and columns, in row-major order.
pub trait InOut: sealed::Resolvable {}

impl<T: sealed::Readable> Input for T {}
impl<T: sealed::Writable> Output for T {}
impl<T: sealed::Resolvable> InOut for T {}

/// The traits' methods, which trust their implementations with memory. Other crates can neither name nor call them.
#[allow(private_interfaces, reason = "that is what keeps them from being called")]
pub(super) mod sealed {
    use super::{Io, Result, View};

    pub trait Readable {
        fn view(self) -> View;
    }

    pub trait Writable {
        fn view(self) -> View;
    }

    pub trait Resolvable {
        fn resolve(self) -> Result<Io>;
    }
}

#[derive(Clone, Copy)]
pub(super) struct View {
    pub place: Place,
    pub rows: usize,
    pub cols: usize,
    is_slice: bool,
}

impl View {
    #[inline]
    fn slice<T: Element>(origin: *const T, len: usize) -> Self {
        Self { place: Place::dense(origin, len), rows: 1, cols: len, is_slice: true }
    }

    #[inline]
    fn matrix<T: Element>(origin: *const T, shape: Shape) -> Self {
        let place = Place::new(origin, shape.byte_strides(size_of::<T>()));
        Self { place, rows: shape.rows, cols: shape.cols, is_slice: false }
    }

    /// Its place as a matrix of this size.
    #[inline(always)]
    pub fn shaped(mut self, rows: usize, cols: usize) -> Result<Place> {
        if self.is_slice {
            Error::check_size("elements of a slice, one for each on the other side", rows * cols, self.cols)?;
            self.place.strides.row = self.place.strides.col.wrapping_mul(cols as isize);
        } else {
            Error::check_size("rows of the output", rows, self.rows)?;
            Error::check_size("columns of the output", cols, self.cols)?;
        }
        Ok(self.place)
    }
}

/// An input and an output of one size. They are the same elements, or have none in common.
#[derive(Clone, Copy)]
pub(super) struct Io {
    pub input: Place,
    pub output: Place,
    pub rows: usize,
    pub cols: usize,
}

impl Io {
    #[inline(always)]
    pub fn of_floats(io: impl InOut) -> Result<Self> {
        let io = io.resolve()?;
        check_float(io.input.data)?;
        check_float(io.output.data)?;
        Ok(io)
    }

    #[inline]
    pub fn is_workable(&self) -> bool {
        self.input.is_workable() && self.output.is_workable()
    }

    #[inline]
    pub fn has_workable_side(&self) -> bool {
        self.input.is_workable() || self.output.is_workable()
    }

    /// The same elements, transposed if need be so that rows run along the output; and whether they were transposed.
    #[inline(always)]
    pub fn along_output(self) -> (Self, bool) {
        let Self { input, output, rows, cols } = self;
        let is_tighter = output.strides.row.unsigned_abs() < output.strides.col.unsigned_abs();
        if rows <= 1 || cols > 1 && !is_tighter {
            return (self, false);
        }
        (Self { input: input.transposed_if(true), output: output.transposed_if(true), rows: cols, cols: rows }, true)
    }
}

#[inline(always)]
pub(super) fn check_float(data: DataType) -> Result<()> {
    if data.widens_to_f32() { Ok(()) } else { Err(Error::InvalidArgument("a routine's floats are f32, f16 or bf16")) }
}

macro_rules! views {
    ($($trait:ident for $type:ty $([$length:ident])?: |$this:ident| $view:expr;)*) => {$(
        #[allow(private_interfaces, unused_mut)]
        impl<T: Element $(, const $length: usize)?> sealed::$trait for $type {
            #[inline(always)]
            fn view(self) -> View {
                let mut $this = self;
                $view
            }
        }
    )*};
}

views! {
    Readable for &[T]: |slice| View::slice(slice.as_ptr(), slice.len());
    Readable for &[T; N] [N]: |array| View::slice(array.as_ptr(), N);
    Readable for &Vec<T>: |vec| View::slice(vec.as_ptr(), vec.len());
    Readable for MatRef<'_, T>: |matrix| View::matrix(matrix.origin().cast::<T>(), matrix.shape());
    Writable for &mut [T]: |slice| View::slice(slice.as_mut_ptr(), slice.len());
    Writable for &mut [T; N] [N]: |array| View::slice(array.as_mut_ptr(), N);
    Writable for &mut Vec<T>: |vec| View::slice(vec.as_mut_ptr(), vec.len());
    Writable for MatMut<'_, T>: |matrix| View::matrix(matrix.origin().cast::<T>(), matrix.shape());
}

#[allow(private_interfaces)]
impl<O: sealed::Writable> sealed::Resolvable for O {
    #[inline(always)]
    fn resolve(self) -> Result<Io> {
        let View { place, rows, cols, .. } = self.view();
        Ok(Io { input: place, output: place, rows, cols })
    }
}

#[allow(private_interfaces)]
impl<I: sealed::Readable, O: sealed::Writable> sealed::Resolvable for (I, O) {
    #[inline(always)]
    fn resolve(self) -> Result<Io> {
        let (input, output) = (self.0.view(), self.1.view());
        let View { rows, cols, .. } = if input.is_slice && !output.is_slice { output } else { input };
        Ok(Io { input: input.shaped(rows, cols)?, output: output.shaped(rows, cols)?, rows, cols })
    }
}
