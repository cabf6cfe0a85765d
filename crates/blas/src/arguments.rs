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
    pub fn of(code: c_int) -> Option<Self> {
        match code {
            111 | 114 => Some(Self::No),
            112 | 113 => Some(Self::Yes),
            _ => None,
        }
    }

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
fn matrix(order: Order, transpose: Transpose, [rows, cols]: [usize; 2], leading: c_int) -> Option<Shape> {
    let (by_rows, leading) = ((order == Order::RowMajor) == (transpose == Transpose::No), leading as isize);
    let (shape, length) = match by_rows {
        true => (Shape::strided(rows, cols, leading, 1), cols),
        false => (Shape::strided(rows, cols, 1, leading), rows),
    };
    (leading >= length.max(1) as isize).then_some(shape)
}

/// The shapes of `op(A)`, `op(B)` and `C`.
#[derive(Clone, Copy)]
pub struct Gemm(pub [Shape; 3]);

impl Gemm {
    #[inline(always)]
    pub fn new(
        order: Option<Order>,
        [trans_a, trans_b]: [Option<Transpose>; 2],
        [m, n, k]: [c_int; 3],
        [lda, ldb, ldc]: [c_int; 3],
    ) -> Result<Self, Position> {
        let (order, trans_a, trans_b) = (order.ok_or(1)?, trans_a.ok_or(2)?, trans_b.ok_or(3)?);
        let (m, n, k) = (size(m, 4)?, size(n, 5)?, size(k, 6)?);
        Ok(Self([
            matrix(order, trans_a, [m, k], lda).ok_or(9)?,
            matrix(order, trans_b, [k, n], ldb).ok_or(11)?,
            matrix(order, Transpose::No, [m, n], ldc).ok_or(14)?,
        ]))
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

/// The shapes of `op(A)`, and of `x` and `y` as columns.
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
        let a = matrix(order, Transpose::No, [size(m, 3)?, size(n, 4)?], lda).ok_or(7)?;
        let a = if transpose == Transpose::Yes { a.transposed() } else { a };
        let vector = |length, step: c_int| (step != 0).then_some(Shape::strided(length, 1, step as isize, 1));
        Ok(Self([a, vector(a.cols, inc_x).ok_or(9)?, vector(a.rows, inc_y).ok_or(12)?]))
    }
}
