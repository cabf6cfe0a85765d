//! Seeded values, and matrices that show a stray read or write.

use alloc::string::ToString;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use super::Cause;
use crate::buffer::CACHE_LINE;
use crate::inventory::Strides;
use crate::view::Extent;
use crate::{Float, Result, Shape};

/// Values between -1 and 1 that use every bit, so that any other order of rounding shows.
pub(super) fn seeded<T: Float>(mut state: u64) -> impl Iterator<Item = T> {
    core::iter::repeat_with(move || {
        // Knuth's 64-bit linear congruential generator.
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        T::from_f64(state as i64 as f64 / i64::MAX as f64)
    })
}

/// Rows that are contiguous, with a gap after each.
pub(super) fn padded(rows: usize, cols: usize) -> Shape {
    Shape::strided(rows, cols, cols as isize + 3, 1)
}

/// Neither rows nor columns are contiguous, and the rows run backwards.
pub(super) fn scattered(rows: usize, cols: usize) -> Shape {
    Shape::strided(rows, cols, -(2 * cols as isize + 1), 2)
}

/// A matrix that starts on a cache line, with a filler in its gaps and around it.
pub(super) struct Matrix<T> {
    memory: Vec<T>,
    /// The index of its lowest address.
    start: usize,
    extent: Extent,
    shape: Shape,
}

impl<T: Float> Matrix<T> {
    /// In elements: at least a vector.
    const MARGIN: usize = CACHE_LINE / size_of::<T>();
    /// A filler that no case computes. Unlike NaN, it shows whatever is written over it.
    const UNTOUCHED: f64 = 7e30;

    /// An input, whose filler is NaN: that spoils any result that uses it.
    pub fn input(shape: Shape, value: impl FnMut(usize, usize) -> T) -> Result<Self> {
        Ok(Self::filled(shape, T::nan())?.with(value))
    }

    /// An output that has yet to be written.
    pub fn output(shape: Shape) -> Result<Self> {
        Self::filled(shape, T::from_f64(Self::UNTOUCHED))
    }

    fn filled(shape: Shape, filler: T) -> Result<Self> {
        let extent = Extent::of(&shape.axes())?;
        let memory = vec![filler; extent.len + 3 * Self::MARGIN];
        let start = Self::MARGIN + memory.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        Ok(Self { memory, start, extent, shape })
    }

    /// This matrix with a value for each row and column.
    pub fn with(mut self, mut value: impl FnMut(usize, usize) -> T) -> Self {
        for (row, col) in self.places() {
            let index = self.index(row, col);
            self.memory[index] = value(row, col);
        }
        self
    }

    fn places(&self) -> impl Iterator<Item = (usize, usize)> + use<T> {
        let Shape { rows, cols, .. } = self.shape;
        (0..rows).flat_map(move |row| (0..cols).map(move |col| (row, col)))
    }

    fn index(&self, row: usize, col: usize) -> usize {
        let offset = row as isize * self.shape.row_stride + col as isize * self.shape.col_stride;
        (self.start + self.extent.origin).wrapping_add_signed(offset)
    }

    pub fn at(&self, row: usize, col: usize) -> T {
        self.memory[self.index(row, col)]
    }

    /// A row, which must be contiguous.
    pub fn row(&self, row: usize) -> &[T] {
        &self.memory[self.index(row, 0)..][..self.shape.cols]
    }

    /// The slice and the shape of a view of its first rows. Its columns must not run backwards.
    pub fn first_rows(&self, rows: usize) -> (&[T], Shape) {
        let lowest = self.index(0, 0).min(self.index(rows - 1, 0));
        (&self.memory[lowest..], Shape { rows, ..self.shape })
    }

    pub fn slice_mut(&mut self) -> &mut [T] {
        &mut self.memory[self.start..][..self.extent.len]
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn strides(&self) -> Strides {
        self.shape.byte_strides(size_of::<T>())
    }

    /// The address of row 0, column 0.
    pub fn origin(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.index(0, 0)).cast()
    }

    /// Checks that an output holds the expected values, and that its filler is untouched.
    pub fn verify(
        mut self,
        case: fmt::Arguments<'_>,
        expected: impl Fn(usize, usize) -> T,
    ) -> core::result::Result<(), Cause> {
        let untouched = T::from_f64(Self::UNTOUCHED);
        let compare = |at, expected: T, found: T| match expected == found || expected.is_nan() && found.is_nan() {
            true => Ok(()),
            false => Err(Cause::Wrong { case: case.to_string(), at, expected: expected.as_(), found: found.as_() }),
        };
        for (row, col) in self.places() {
            let index = self.index(row, col);
            compare(Some((row, col)), expected(row, col), core::mem::replace(&mut self.memory[index], untouched))?;
        }
        self.memory.iter().try_for_each(|&found| compare(None, untouched, found))
    }
}
