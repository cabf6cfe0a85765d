//! What routines read and write: slices and matrices, in place or not.

use alloc::vec::Vec;

use crate::types::{DataType, Element, Error, Result};
use crate::view::{MatMut, MatRef, RawMatrix};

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

/// The traits' methods, which give raw views. Other crates can neither name nor call them.
#[allow(private_interfaces, reason = "that is what keeps them from being called")]
pub(super) mod sealed {
    use super::{Io, Result, View};

    pub trait Readable {
        fn view<'a>(self) -> View<'a>
        where
            Self: 'a;
    }

    pub trait Writable {
        fn view<'a>(self) -> View<'a>
        where
            Self: 'a;
    }

    pub trait Resolvable {
        fn resolve<'a>(self) -> Result<Io<'a>>
        where
            Self: 'a;
    }
}

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub matrix: RawMatrix<'a>,
    is_slice: bool,
}

impl<'a> View<'a> {
    /// Its elements as a matrix of this size.
    #[inline(always)]
    fn shaped(self, [rows, cols]: [usize; 2]) -> Result<RawMatrix<'a>> {
        let Self { matrix, is_slice } = self;
        if is_slice {
            Error::check_size("elements of a slice, one for each on the other side", rows * cols, matrix.cols())?;
            return Ok(matrix.runs(0, 1, rows, cols, cols));
        }
        Error::check_size("rows of the output", rows, matrix.rows())?;
        Error::check_size("columns of the output", cols, matrix.cols())?;
        Ok(matrix)
    }
}

/// An input and an output of one size. They are the same elements, or have none in common.
#[derive(Clone, Copy)]
pub(super) struct Io<'a> {
    pub input: RawMatrix<'a>,
    pub output: RawMatrix<'a>,
}

impl<'a> Io<'a> {
    #[inline(always)]
    pub fn of_floats(io: impl InOut + 'a) -> Result<Self> {
        let io = io.resolve()?;
        check_float(io.input.data)?;
        check_float(io.output.data)?;
        Ok(io)
    }

    #[inline]
    pub fn dims(&self) -> [usize; 2] {
        self.input.dims
    }

    #[inline]
    pub fn is_workable(&self) -> bool {
        is_workable(&self.input) && is_workable(&self.output)
    }

    #[inline]
    pub fn has_workable_side(&self) -> bool {
        is_workable(&self.input) || is_workable(&self.output)
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.input.is_contiguous(1) && self.output.is_contiguous(1)
    }

    /// The same elements, transposed if need be so that rows run along the output; and whether they were transposed.
    #[inline(always)]
    pub fn along_output(self) -> (Self, bool) {
        let (Self { input, output }, [rows, cols]) = (self, self.dims());
        let is_tighter = output.strides[0].unsigned_abs() < output.strides[1].unsigned_abs();
        if rows <= 1 || cols > 1 && !is_tighter {
            return (self, false);
        }
        (Self { input: input.transposed(), output: output.transposed() }, true)
    }
}

/// Whether routines can compute on a matrix where it lies.
#[inline(always)]
pub(super) fn is_workable(matrix: &RawMatrix<'_>) -> bool {
    matrix.data == DataType::F32 && matrix.strides[1] == size_of::<f32>() as isize
}

#[inline(always)]
pub(super) fn check_float(data: DataType) -> Result<()> {
    if data.widens_to_f32() { Ok(()) } else { Err(Error::InvalidArgument("a routine's floats are f32, f16 or bf16")) }
}

macro_rules! views {
    ($($trait:ident for $type:ty $([$length:ident])?: $raw:expr, $is_slice:literal;)*) => {$(
        #[allow(private_interfaces)]
        impl<T: Element $(, const $length: usize)?> sealed::$trait for $type {
            #[inline(always)]
            fn view<'a>(self) -> View<'a> where Self: 'a {
                View { matrix: $raw(self), is_slice: $is_slice }
            }
        }
    )*};
}

views! {
    Readable for &[T]: RawMatrix::of_slice, true;
    Readable for &[T; N] [N]: RawMatrix::of_slice, true;
    Readable for &Vec<T>: RawMatrix::of_slice, true;
    Readable for MatRef<'_, T>: MatRef::raw, false;
    Writable for &mut [T]: RawMatrix::of_mut_slice, true;
    Writable for &mut [T; N] [N]: RawMatrix::of_mut_slice, true;
    Writable for &mut Vec<T>: RawMatrix::of_mut_slice, true;
    Writable for MatMut<'_, T>: MatMut::raw, false;
}

#[allow(private_interfaces)]
impl<O: sealed::Writable> sealed::Resolvable for O {
    #[inline(always)]
    fn resolve<'a>(self) -> Result<Io<'a>>
    where
        Self: 'a,
    {
        let matrix = self.view().matrix;
        Ok(Io { input: matrix, output: matrix })
    }
}

#[allow(private_interfaces)]
impl<I: sealed::Readable, O: sealed::Writable> sealed::Resolvable for (I, O) {
    #[inline(always)]
    fn resolve<'a>(self) -> Result<Io<'a>>
    where
        Self: 'a,
    {
        let (input, output) = (self.0.view(), self.1.view());
        let dims = if input.is_slice && !output.is_slice { output.matrix.dims } else { input.matrix.dims };
        Ok(Io { input: input.shaped(dims)?, output: output.shaped(dims)? })
    }
}
