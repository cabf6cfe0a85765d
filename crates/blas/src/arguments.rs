//! Checks BLAS arguments, and turns them into shapes.

use std::ffi::{c_char, c_int};

use millstone::Shape;

/// The place of the first bad argument in a CBLAS call, from 1. A Fortran call has no order, so its place is one less.
pub type Position = c_int;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    RowMajor,
    ColumnMajor,
}

impl Order {
    #[inline]
    pub fn of(code: c_int) -> Option<Self> {
        match code {
            101 => Some(Self::RowMajor),
            102 => Some(Self::ColumnMajor),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transpose {
    No,
    Yes,
}

impl Transpose {
    /// Real numbers are their own conjugates. 114 is OpenBLAS's `CblasConjNoTrans`.
    #[inline]
    pub fn of(code: c_int) -> Option<Self> {
        match code {
            111 | 114 => Some(Self::No),
            112 | 113 => Some(Self::Yes),
            _ => None,
        }
    }

    #[inline]
    pub fn of_letter(letter: c_char) -> Option<Self> {
        match letter.to_ne_bytes()[0].to_ascii_uppercase() {
            b'N' => Some(Self::No),
            b'T' | b'C' => Some(Self::Yes),
            _ => None,
        }
    }
}

#[inline(always)]
fn size(value: c_int, position: Position) -> Result<usize, Position> {
    usize::try_from(value).map_err(|_| position)
}

/// The shape of `op(X)`, if the leading dimension leaves room for it.
#[inline(always)]
fn matrix(
    order: Order,
    transpose: Transpose,
    [rows, cols]: [usize; 2],
    leading: c_int,
    position: Position,
) -> Result<Shape, Position> {
    let (by_rows, leading) = ((order == Order::RowMajor) == (transpose == Transpose::No), leading as isize);
    let (shape, length) = match by_rows {
        true => (Shape::strided(rows, cols, leading, 1), cols),
        false => (Shape::strided(rows, cols, 1, leading), rows),
    };
    if leading >= length.max(1) as isize { Ok(shape) } else { Err(position) }
}

/// A product whose output has contiguous rows: the caller's, or else its transpose.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// Of the two inputs and the output.
    pub shapes: [Shape; 3],
    transposed: bool,
}

impl Gemm {
    #[inline(always)]
    pub fn new(
        order: Option<Order>,
        [trans_a, trans_b]: [Option<Transpose>; 2],
        [m, n, k]: [c_int; 3],
        [lda, ldb, ldc]: [c_int; 3],
    ) -> Result<Self, Position> {
        let Some(order) = order else { return Err(1) };
        let Some(trans_a) = trans_a else { return Err(2) };
        let Some(trans_b) = trans_b else { return Err(3) };
        let (m, n, k, transposed) = (size(m, 4)?, size(n, 5)?, size(k, 6)?, order == Order::ColumnMajor);
        let (a, b) = ((trans_a, m, lda, 9), (trans_b, n, ldb, 11));
        let (left, right) = if transposed { (b, a) } else { (a, b) };
        let shapes = [
            matrix(Order::RowMajor, left.0, [left.1, k], left.2, left.3)?,
            matrix(Order::RowMajor, right.0, [k, right.1], right.2, right.3)?,
            matrix(Order::RowMajor, Transpose::No, [left.1, right.1], ldc, 14)?,
        ];
        Ok(Self { shapes, transposed })
    }

    /// What the caller gave for `A` and `B`, in the order of the shapes.
    #[inline(always)]
    pub fn in_order<T>(&self, [a, b]: [T; 2]) -> [T; 2] {
        if self.transposed { [b, a] } else { [a, b] }
    }
}

#[derive(Clone, Copy)]
pub struct Batch {
    pub gemm: Gemm,
    pub strides: [isize; 3],
    pub items: usize,
}

impl Batch {
    pub fn new(gemm: Result<Gemm, Position>, strides: [c_int; 3], items: c_int) -> Result<Self, Position> {
        // A stride follows each leading dimension.
        let gemm = gemm.map_err(|position| position + Position::from(position > 9) + Position::from(position > 11))?;
        Ok(Self { gemm, strides: strides.map(|stride| stride as isize), items: size(items, 18)? })
    }
}

/// The shapes of `x` as a row, of the transpose of `op(A)`, and of `y` as a row.
#[derive(Clone, Copy)]
pub struct Gemv(pub [Shape; 3]);

impl Gemv {
    #[inline(always)]
    pub fn new(
        order: Option<Order>,
        transpose: Option<Transpose>,
        [m, n]: [c_int; 2],
        lda: c_int,
        [inc_x, inc_y]: [c_int; 2],
    ) -> Result<Self, Position> {
        let (order, transpose) = (order.ok_or(1)?, transpose.ok_or(2)?);
        let a = matrix(order, Transpose::No, [size(m, 3)?, size(n, 4)?], lda, 7)?;
        let a = if transpose == Transpose::Yes { a } else { a.transposed() };
        let vector = |length, step: c_int| (step != 0).then_some(Shape::strided(1, length, 0, step as isize));
        Ok(Self([vector(a.rows, inc_x).ok_or(9)?, a, vector(a.cols, inc_y).ok_or(12)?]))
    }
}
