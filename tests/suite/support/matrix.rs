//! Matrices with any strides, in memory that shows a stray access.

use millstone::{Element, MatMut, MatRef, Shape, bf16, f16};
use num_traits::AsPrimitive;
use proptest::prelude::*;
use region::Protection;

/// A matrix's value at a row and a column.
pub type Value<'a> = &'a (dyn Fn(usize, usize) -> f64 + Sync);

/// Any element, to and from the `f64`s that tests are written in.
pub trait Number: Element {
    /// What the gaps of a matrix hold. It spoils any sum that reads it, and few results equal it.
    const GAP: Self;

    /// Floats round, and integers saturate.
    fn nearest(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $gap:expr, $nearest:expr;)*) => {$(
        impl Number for $type {
            const GAP: Self = $gap;

            fn nearest(value: f64) -> Self {
                $nearest(value)
            }

            fn value(self) -> f64 {
                self.into()
            }
        }
    )*};
}
numbers! {
    f64: 7e30, f64::from;
    f32: 7e30, f64::as_;
    f16: f16::MAX, |value| f16::from_f32(f64::as_(value));
    bf16: bf16::MAX, |value| bf16::from_f32(f64::as_(value));
    i32: i32::MAX, f64::as_;
    i8: 77, f64::as_;
    u8: 77, f64::as_;
}

/// How a matrix of any size is strided. Its lines are its rows or its columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lay {
    pub by_rows: bool,
    /// The stride within a line.
    pub step: isize,
    /// The elements between lines.
    pub gap: isize,
    /// Lines run forwards (1), backwards (-1), or are all the same line (0).
    pub direction: isize,
}

impl Lay {
    pub const ROWS: Self = Self { by_rows: true, step: 1, gap: 0, direction: 1 };
    pub const COLUMNS: Self = Self { by_rows: false, ..Self::ROWS };
    pub const SCATTERED: Self = Self { step: 2, gap: 1, ..Self::ROWS };

    pub fn gapped(self, gap: isize) -> Self {
        Self { gap, ..self }
    }

    pub fn shape(self, rows: usize, cols: usize) -> Shape {
        if !self.by_rows {
            return Self { by_rows: true, ..self }.shape(cols, rows).transposed();
        }
        Shape::strided(rows, cols, self.direction * (cols as isize * self.step.abs() + self.gap), self.step)
    }

    /// What a view reads when the matrix is filled with `value`: along a zero stride, the first element repeats.
    pub fn read(self, value: Value, row: usize, col: usize) -> f64 {
        let (same_lines, same_elements) = (self.direction == 0, self.step == 0);
        let (same_rows, same_cols) =
            if self.by_rows { (same_lines, same_elements) } else { (same_elements, same_lines) };
        value(if same_rows { 0 } else { row }, if same_cols { 0 } else { col })
    }

    pub fn any_input() -> impl Strategy<Value = Self> {
        let step = prop_oneof![6 => Just(1), 2 => -2..=3isize];
        let direction = prop_oneof![3 => Just(1), 2 => -1..=1isize];
        (any::<bool>(), step, 0..4isize, direction).prop_map(|(by_rows, step, gap, direction)| {
            // Lines of one repeated element need a gap to tell them apart.
            Self { by_rows, step, gap: gap + isize::from(step == 0), direction }
        })
    }

    pub fn any_output() -> impl Strategy<Value = Self> {
        let moving = |stride| if stride == 0 { -1 } else { stride };
        Self::any_input().prop_map(move |lay| Self { step: moving(lay.step), direction: moving(lay.direction), ..lay })
    }
}

/// Where a matrix's slice lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// One element into an allocation, so that it is aligned for no vector.
    Offset,
    /// Right after a page that faults.
    AfterGuard,
    /// Right before a page that faults.
    BeforeGuard,
}

/// Elements in one of the places.
pub enum Memory<T> {
    Heap(Vec<T>),
    Guarded { pages: region::Allocation, offset: usize, len: usize },
}

impl<T: Number> Memory<T> {
    pub fn new(len: usize, place: Place) -> Self {
        if place == Place::Offset {
            return Self::Heap(vec![T::default(); len + 1]);
        }
        let (page, bytes) = (region::page::size(), len * size_of::<T>());
        let usable = bytes.max(1).next_multiple_of(page);
        let pages = region::alloc(usable + 2 * page, Protection::NONE).unwrap();
        // SAFETY: these are the allocation's own pages, but for its first and last.
        unsafe { region::protect(pages.as_ptr::<u8>().add(page), usable, Protection::READ_WRITE).unwrap() };
        Self::Guarded { pages, offset: page + if place == Place::BeforeGuard { usable - bytes } else { 0 }, len }
    }

    fn slice(&self) -> &[T] {
        match self {
            Self::Heap(values) => &values[1..],
            // SAFETY: the elements lie in the readable pages, which start as zeros.
            Self::Guarded { pages, offset, len } => unsafe {
                std::slice::from_raw_parts(pages.as_ptr::<T>().byte_add(*offset), *len)
            },
        }
    }

    pub fn slice_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(values) => &mut values[1..],
            // SAFETY: as in `slice`, and the pages are writable.
            Self::Guarded { pages, offset, len } => unsafe {
                std::slice::from_raw_parts_mut(pages.as_mut_ptr::<T>().byte_add(*offset), *len)
            },
        }
    }
}

/// A matrix in a slice that is just long enough.
pub struct Matrix<T> {
    memory: Memory<T>,
    pub shape: Shape,
}

impl<T: Number> Matrix<T> {
    pub fn new(rows: usize, cols: usize, lay: Lay, place: Place, value: Value) -> Self {
        let shape = lay.shape(rows, cols);
        let mut memory = Memory::new(shape.span().unwrap(), place);
        let slice = memory.slice_mut();
        slice.fill(T::GAP);
        for (row, col) in places(rows, cols) {
            slice[index(shape, row, col)] = T::nearest(lay.read(value, row, col));
        }
        Self { memory, shape }
    }

    pub fn slice(&self) -> &[T] {
        self.memory.slice()
    }

    pub fn slice_mut(&mut self) -> &mut [T] {
        self.memory.slice_mut()
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::new(self.slice(), self.shape).unwrap()
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::new(self.memory.slice_mut(), self.shape).unwrap()
    }

    /// The elements row by row, or `None` if a gap has been written.
    pub fn into_elements(mut self) -> Option<Vec<f64>> {
        let (shape, gap, slice) = (self.shape, T::GAP, self.slice_mut());
        let take = |(row, col)| std::mem::replace(&mut slice[index(shape, row, col)], gap).value();
        let elements = places(shape.rows, shape.cols).map(take).collect();
        slice.iter().all(|&value| value == gap).then_some(elements)
    }
}

/// Each row and column, row by row.
pub fn places(rows: usize, cols: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |row| (0..cols).map(move |col| (row, col)))
}

fn index(shape: Shape, row: usize, col: usize) -> usize {
    let along = |at, len: usize, stride: isize| if stride < 0 { len - 1 - at } else { at } * stride.unsigned_abs();
    along(row, shape.rows, shape.row_stride) + along(col, shape.cols, shape.col_stride)
}
