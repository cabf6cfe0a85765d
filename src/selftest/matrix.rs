//! Seeded values, and matrices that show a stray read or write.

use alloc::string::ToString;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use half::{bf16, f16};

use super::call::{Input, Output};
use super::{Cause, Expected};
use crate::inventory::Strides;
use crate::types::{CACHE_LINE, Element, Float, Result};
use crate::view::{Extent, Shape};

/// Knuth's 64-bit linear congruential generator.
pub(super) struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn step(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        self.0
    }

    pub fn byte(&mut self) -> u8 {
        self.step().to_be_bytes()[0]
    }

    /// A value between -1 and 1 that uses every bit, so that any other order of rounding shows.
    pub fn fraction(&mut self) -> f64 {
        self.step() as i64 as f64 / i64::MAX as f64
    }
}

/// Endless [fractions](Random::fraction).
pub(super) fn seeded<T: Float>(seed: u64) -> impl Iterator<Item = T> {
    let mut random = Random::new(seed);
    core::iter::repeat_with(move || T::from_f64(random.fraction()))
}

/// Any element, as checks make and compare it.
pub(super) trait Number: Element {
    /// A filler that few cases compute. Unlike NaN, it shows whatever is written over it.
    const UNTOUCHED: Self;
    /// A filler that spoils any result that uses it.
    const POISON: Self;

    /// Floats round, and integers saturate.
    fn nearest(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $untouched:expr, $poison:expr, |$value:ident| $nearest:expr;)*) => {$(
        impl Number for $type {
            const UNTOUCHED: Self = $untouched;
            const POISON: Self = $poison;

            fn nearest($value: f64) -> Self {
                $nearest
            }

            fn value(self) -> f64 {
                self.into()
            }
        }
    )*};
}
numbers! {
    f64: 7e30, f64::NAN, |value| value;
    f32: 7e30, f32::NAN, |value| value as f32;
    f16: f16::from_f32_const(7e3), f16::NAN, |value| f16::from_f32(value as f32);
    bf16: bf16::from_f32_const(7e30), bf16::NAN, |value| bf16::from_f32(value as f32);
    i32: 0x7777_7777, 0x5555_5555, |value| value as i32;
    i8: 0x77, 0x55, |value| value as i8;
    u8: 0x77, 0x55, |value| value as u8;
}

/// Checks one element of a case.
#[inline]
pub(super) fn compare(
    case: fmt::Arguments<'_>,
    at: Option<(usize, usize)>,
    expected: Expected,
    found: f64,
) -> core::result::Result<(), Cause> {
    match expected.admits(found) {
        true => Ok(()),
        false => Err(Cause::Wrong { case: case.to_string(), at, expected: expected.value, found }),
    }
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

impl<T: Number> Matrix<T> {
    /// In elements: at least a vector.
    const MARGIN: usize = CACHE_LINE / size_of::<T>();

    /// An input, whose filler spoils any result that uses it.
    pub fn input(shape: Shape, value: impl FnMut(usize, usize) -> T) -> Result<Self> {
        Ok(Self::filled(shape, T::POISON)?.with(value))
    }

    /// An output that has yet to be written.
    pub fn output(shape: Shape) -> Result<Self> {
        Self::filled(shape, T::UNTOUCHED)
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

    /// The bytes from its lowest address to row 0, column 0.
    fn origin(&self) -> isize {
        (self.extent.origin * size_of::<T>()) as isize
    }

    /// Lends it to a row's code, which is pointed to row 0, column 0. A job may not reach into the margins.
    pub fn as_input(&self) -> Input<'_> {
        Input::within(&self.memory, self.start..self.start + self.extent.len).offset(self.origin())
    }

    /// The same, for the code to write.
    pub fn as_output(&mut self) -> Output<'_> {
        let origin = self.origin();
        Output::within(&mut self.memory, self.start..self.start + self.extent.len).offset(origin)
    }

    /// Checks that an output holds the expected values, and that its filler is untouched.
    pub fn verify(
        self,
        case: fmt::Arguments<'_>,
        expected: impl Fn(usize, usize) -> T,
    ) -> core::result::Result<(), Cause> {
        self.verify_within(case, |row, col| Expected::exactly(expected(row, col).value()))
    }

    /// [`Matrix::verify`], where a value may have a tolerance.
    pub fn verify_within(
        self,
        case: fmt::Arguments<'_>,
        expected: impl Fn(usize, usize) -> Expected,
    ) -> core::result::Result<(), Cause> {
        for (row, col) in self.places() {
            compare(case, Some((row, col)), expected(row, col), self.at(row, col).value())?;
        }
        self.verify_surroundings(case)
    }

    /// Checks that an output's filler is untouched.
    pub fn verify_surroundings(self, case: fmt::Arguments<'_>) -> core::result::Result<(), Cause> {
        let written = self.with(|_, _| T::UNTOUCHED).memory.into_iter().find(|&found| found != T::UNTOUCHED);
        written.map_or(Ok(()), |found| compare(case, None, Expected::exactly(T::UNTOUCHED.value()), found.value()))
    }
}
