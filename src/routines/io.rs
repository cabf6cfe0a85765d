//! What routines read and write: slices, matrices and tensors, in place or not.

use alloc::vec::Vec;

use super::stack::Stack;
use crate::types::{DataType, Element, Error, Result};
use crate::view::{BatchDims, MAX_RANK, MatMut, MatRef, NO_BATCH, Raw, RawMatrix, TensorMut, TensorRef};

/// A slice, an array, a `Vec`, a [`MatRef`] or a [`TensorRef`] that a routine reads.
///
/// The first three are one row. A tensor's rows run along its last dimension, and are counted in row-major order.
pub trait Input: sealed::Readable {}

/// A slice, an array, a `Vec`, a [`MatMut`] or a [`TensorMut`] that a routine writes. Its rows are as an [`Input`]'s.
pub trait Output: sealed::Writable {}

/// An [`Output`] to work on in place, or a pair of an [`Input`] and an [`Output`] of one size.
///
/// A slice that is paired with a matrix or a tensor takes its dimensions, in row-major order. A matrix that is paired
/// with a tensor has a row for each of the tensor's.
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
pub(super) enum View<'a> {
    Slice(RawMatrix<'a>),
    Matrix(RawMatrix<'a>),
    Tensor(Raw<'a, MAX_RANK>),
}

impl<'a> View<'a> {
    /// Its elements as a matrix of this size. Of a tensor, that is the first.
    #[inline(always)]
    pub fn shaped(self, [rows, cols]: [usize; 2]) -> Result<RawMatrix<'a>> {
        let matrix = match self {
            Self::Slice(row) => {
                Error::check_size("elements of a slice, one for each on the other side", rows * cols, row.cols())?;
                return Ok(row.runs(0, 1, rows, cols, cols));
            }
            Self::Matrix(matrix) => matrix,
            Self::Tensor(tensor) => tensor.last_axes(),
        };
        check_output([rows, cols], matrix.dims).map(|()| matrix)
    }

    /// As both sides of a call.
    #[inline(always)]
    pub fn in_place(self) -> Io<'a> {
        match self {
            Self::Slice(matrix) | Self::Matrix(matrix) => Io::of_matrices(matrix, matrix),
            Self::Tensor(tensor) => Io::of_stack(Stack::in_place(tensor)),
        }
    }
}

#[inline(always)]
pub(super) fn check_output([rows, cols]: [usize; 2], found: [usize; 2]) -> Result<()> {
    Error::check_size("rows of the output", rows, found[0])?;
    Error::check_size("columns of the output", cols, found[1])
}

/// An input and an output of one size. They are the same elements, or have none in common.
///
/// Each is a matrix, or the first of a stack of matrices that all have the same strides. Copying this would take
/// much of a small call's time, so it is changed in place.
pub(super) struct Io<'a> {
    pub input: RawMatrix<'a>,
    pub output: RawMatrix<'a>,
    /// Whether the rows here are the caller's columns.
    pub is_transposed: bool,
    stack: Option<Stack<'a>>,
}

impl<'a> Io<'a> {
    #[inline(always)]
    pub fn of_matrices(input: RawMatrix<'a>, output: RawMatrix<'a>) -> Self {
        Self { input, output, is_transposed: false, stack: None }
    }

    fn of_stack(stack: Stack<'a>) -> Self {
        let [input, output] = stack.item(0);
        Self { stack: (stack.batch() != NO_BATCH).then_some(stack), ..Self::of_matrices(input, output) }
    }

    /// Puts the same rows, in the same order, in as few matrices as their strides allow.
    #[inline(always)]
    pub fn flatten(&mut self) -> &mut Self {
        if let Some(stack) = &self.stack {
            *self = Self::of_stack(stack.flattened());
        }
        self
    }

    /// The input as both sides.
    #[inline(always)]
    pub fn without_output(&self) -> Self {
        match &self.stack {
            None => Self::of_matrices(self.input, self.input),
            Some(stack) => Self::of_stack(stack.without_output()),
        }
    }

    #[inline(always)]
    pub fn of_floats(io: impl InOut + 'a) -> Result<Self> {
        let io = io.resolve()?;
        check_float(io.input.data)?;
        check_float(io.output.data)?;
        Ok(io)
    }

    /// Those of each matrix.
    #[inline]
    pub fn dims(&self) -> [usize; 2] {
        self.input.dims
    }

    /// Those of each of the caller's matrices, even if there are none.
    #[inline]
    pub fn given_dims(&self) -> [usize; 2] {
        self.stack.as_ref().map_or(self.input.dims, Stack::matrix_dims)
    }

    #[inline]
    pub fn is_one_matrix(&self) -> bool {
        self.stack.is_none()
    }

    #[inline]
    pub fn batch(&self) -> BatchDims {
        self.stack.as_ref().map_or(NO_BATCH, Stack::batch)
    }

    #[inline]
    pub fn items(&self) -> usize {
        self.stack.as_ref().map_or(1, Stack::items)
    }

    /// The input and the output of one item of the batch.
    #[inline(always)]
    pub fn item(&self, item: usize) -> [RawMatrix<'a>; 2] {
        match &self.stack {
            None => [self.input, self.output],
            Some(stack) => stack.item(item).map(|matrix| matrix.transposed_if(self.is_transposed)),
        }
    }

    /// The rows of all the matrices.
    #[inline]
    pub fn all_rows(&self) -> usize {
        self.items().saturating_mul(self.input.rows())
    }

    #[inline]
    pub fn elements(&self) -> usize {
        self.all_rows() * self.input.cols()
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

    /// Transposes both sides if need be, so that rows run along the output.
    #[inline(always)]
    pub fn run_along_output(&mut self) -> &mut Self {
        let ([rows, cols], [row_stride, col_stride]) = (self.dims(), self.output.strides.map(isize::unsigned_abs));
        if rows > 1 && (cols <= 1 || row_stride < col_stride) {
            (self.input, self.output, self.is_transposed) = (self.input.transposed(), self.output.transposed(), true);
        }
        self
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
    ($($trait:ident for $type:ty $([$length:ident])?: $kind:ident($raw:expr);)*) => {$(
        #[allow(private_interfaces)]
        impl<T: Element $(, const $length: usize)?> sealed::$trait for $type {
            #[inline(always)]
            fn view<'a>(self) -> View<'a> where Self: 'a {
                View::$kind($raw(self))
            }
        }
    )*};
}

views! {
    Readable for &[T]: Slice(RawMatrix::of_slice);
    Readable for &[T; N] [N]: Slice(RawMatrix::of_slice);
    Readable for &Vec<T>: Slice(RawMatrix::of_slice);
    Readable for MatRef<'_, T>: Matrix(MatRef::raw);
    Readable for TensorRef<'_, T>: Tensor(TensorRef::raw);
    Writable for &mut [T]: Slice(RawMatrix::of_mut_slice);
    Writable for &mut [T; N] [N]: Slice(RawMatrix::of_mut_slice);
    Writable for &mut Vec<T>: Slice(RawMatrix::of_mut_slice);
    Writable for MatMut<'_, T>: Matrix(MatMut::raw);
    Writable for TensorMut<'_, T>: Tensor(TensorMut::raw);
}

#[allow(private_interfaces)]
impl<O: sealed::Writable> sealed::Resolvable for O {
    #[inline(always)]
    fn resolve<'a>(self) -> Result<Io<'a>>
    where
        Self: 'a,
    {
        Ok(self.view().in_place())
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
        let dims = match (&input, &output) {
            (View::Tensor(tensor), _) | (_, View::Tensor(tensor)) => {
                return Stack::new(&tensor.dims, &input, &output).map(Io::of_stack);
            }
            (View::Slice(_), View::Matrix(matrix)) | (View::Slice(matrix) | View::Matrix(matrix), _) => matrix.dims,
        };
        Ok(Io::of_matrices(input.shaped(dims)?, output.shaped(dims)?))
    }
}
