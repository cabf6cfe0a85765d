//! Keeps a product from raising floating-point exceptions that its sums do not deserve.
//!
//! Kernels also compute lanes of padding, where an infinity times zero raises the invalid flag though no output is NaN.
//! NumPy warns of such a flag, and Fortran programs trap on it.

use millstone::{Shape, bf16};

use crate::fenv::{self, DIVIDE, FloatEnvironment, INVALID, OVERFLOW};

/// Computes these products by calling `work`. Of the invalid, overflow and divide exceptions that it raises, the caller
/// gets only those that the outputs bear out.
pub fn raising_only_deserved<I: Classify, O: Classify>(
    products: impl IntoIterator<Item = Operands<I, O>> + Clone,
    work: impl FnOnce(),
) {
    const HELD: u64 = INVALID | OVERFLOW | DIVIDE;
    let callers = FloatEnvironment::get();
    callers.replace_with(callers.holding(HELD));
    work();
    let after = FloatEnvironment::get();
    let raised = after.flags();
    let overflows =
        raised & OVERFLOW != 0 && products.clone().into_iter().any(|product| product.has_nonfinite_output());
    let is_invalid = raised & INVALID != 0 && products.into_iter().any(|product| product.made_nan(overflows));
    // Looking at the operands may itself have raised a flag.
    let now = if raised & HELD == 0 { after } else { FloatEnvironment::get() };
    now.replace_with(callers.with_flags(raised & !HELD));
    if overflows {
        fenv::raise_overflow();
    }
    if is_invalid {
        fenv::raise_invalid();
    }
}

/// Of several operands, the last class in this order decides what their result shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Finite,
    Infinite,
    QuietNan,
    SignallingNan,
}

pub trait Classify: Copy {
    fn class(self) -> Class;
    fn is_zero(self) -> bool;
}

macro_rules! classify {
    ($($float:ty),*) => {$(
        impl Classify for $float {
            #[inline(always)]
            fn class(self) -> Class {
                let is_quiet = self.to_bits() >> (Self::MANTISSA_DIGITS - 2) & 1 == 1;
                match (self.is_finite(), self.is_nan()) {
                    (true, _) => Class::Finite,
                    (_, false) => Class::Infinite,
                    _ if is_quiet => Class::QuietNan,
                    _ => Class::SignallingNan,
                }
            }

            fn is_zero(self) -> bool {
                self.to_bits() << 1 == 0
            }
        }
    )*};
}
classify!(f32, f64, bf16);

/// A matrix that may be read.
#[derive(Clone, Copy)]
struct Matrix<T>(*const T, Shape);

impl<T: Classify> Matrix<T> {
    fn row(self, row: usize) -> impl Iterator<Item = Class> {
        let Self(origin, Shape { cols, row_stride, col_stride, .. }) = self;
        // SAFETY: `Operands::new` was promised each element of the shape, and callers keep to its rows.
        (0..cols as isize)
            .map(move |col| unsafe { *origin.offset(row as isize * row_stride + col * col_stride) }.class())
    }

    fn class_of_row(self, row: usize) -> Class {
        self.row(row).fold(Class::Finite, Class::max)
    }

    fn has(self, least: Class) -> bool {
        (0..self.1.rows).any(|row| self.class_of_row(row) >= least)
    }
}

/// Those of `c = alpha * a * b + beta * c`.
#[derive(Clone, Copy)]
pub struct Operands<I, O> {
    a: Matrix<I>,
    b: Matrix<I>,
    c: Matrix<O>,
    factors: [O; 2],
}

impl<I: Classify, O: Classify> Operands<I, O> {
    /// # Safety
    /// The pointers must be valid for their shapes while it is in use. If alpha is 0, only the output's need be.
    pub unsafe fn new(shapes: [Shape; 3], [a, b]: [*const I; 2], c: *const O, factors: [O; 2]) -> Self {
        let depth = if factors[0].is_zero() { 0 } else { shapes[0].cols };
        let (a, b) = (Matrix(a, Shape { cols: depth, ..shapes[0] }), Matrix(b, Shape { rows: depth, ..shapes[1] }));
        Self { a, b, c: Matrix(c, shapes[2]), factors }
    }

    fn has_nonfinite_output(&self) -> bool {
        self.c.has(Class::Infinite)
    }

    /// Whether an invalid operation made one of the outputs NaN. To pass on a quiet NaN is not one.
    fn made_nan(&self, overflowed: bool) -> bool {
        if !self.c.has(Class::QuietNan) {
            return false;
        }
        let (b, factors) =
            (Matrix(self.b.0, self.b.1.transposed()), self.factors[0].class().max(self.factors[1].class()));
        let columns: Vec<_> = (0..b.1.rows).map(|col| b.class_of_row(col).max(factors)).collect();
        (0..self.c.1.rows).any(|row| {
            let class_of_row = self.a.class_of_row(row);
            let mut nans = self.c.row(row).zip(&columns).filter(|&(output, _)| output >= Class::QuietNan);
            nans.any(|(_, &column)| match class_of_row.max(column) {
                // Unless a sum overflowed, the NaN is the one that the output held before.
                Class::Finite => overflowed,
                Class::QuietNan => false,
                Class::Infinite | Class::SignallingNan => true,
            })
        })
    }
}
