//! Images with any strides, in memory that shows a stray access.

use itertools::iproduct;
use millstone::{Channels, TensorMut, TensorRef};
use proptest::prelude::*;

use crate::support::matrix::{Lay, Matrix, Number, Place};

/// An image, a channel, a row and a column.
pub type Index = [usize; 4];

pub fn indices([images, channels, rows, cols]: Index) -> impl Iterator<Item = Index> {
    iproduct!(0..images, 0..channels, 0..rows, 0..cols).map(Index::from)
}

/// The dimensions that a caller sees, of values that are given for image, channel, row and column.
pub fn arranged<T: Copy>(layout: Channels, rank: usize, [image, channel, row, col]: [T; 4]) -> Vec<T> {
    let pixel = &[row, col][2 - rank..];
    match layout {
        Channels::First => [&[image, channel], pixel].concat(),
        Channels::Last => [&[image], pixel, &[channel]].concat(),
    }
}

/// How images lie in memory, whatever the order of their dimensions.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub order: Channels,
    /// The unused elements after each entry of a dimension.
    pub gaps: Index,
    /// The dimension that runs backwards, if it is under 4.
    pub reversed: usize,
    pub place: Place,
}

impl Storage {
    pub fn dense(order: Channels) -> Self {
        Self { order, gaps: [0; 4], reversed: 4, place: Place::BeforeGuard }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let gaps = prop::array::uniform4(prop_oneof![7 => Just(0), 1 => 1..3usize]);
        let place = prop::sample::select(&[Place::Offset, Place::AfterGuard, Place::BeforeGuard][..]);
        (any_layout(), gaps, 0..20usize, place).prop_map(|(order, gaps, reversed, place)| Self {
            order,
            gaps,
            reversed,
            place,
        })
    }
}

pub fn any_layout() -> impl Strategy<Value = Channels> {
    prop_oneof![Just(Channels::First), Just(Channels::Last)]
}

pub struct Tensor<T> {
    memory: Matrix<T>,
    sizes: Index,
    strides: [isize; 4],
}

impl<T: Number> Tensor<T> {
    pub fn new(sizes: Index, storage: Storage, value: impl Fn(Index) -> f64) -> Self {
        let (mut strides, mut span) = ([0; 4], usize::from(!sizes.contains(&0)));
        for axis in arranged(storage.order, 2, [0, 1, 2, 3]).into_iter().rev() {
            let stride = span + storage.gaps[axis];
            strides[axis] = stride as isize * if axis == storage.reversed { -1 } else { 1 };
            span += stride * sizes[axis].saturating_sub(1) * span.min(1);
        }
        let memory = Matrix::new(1, span, Lay::ROWS, storage.place, &|_, _| T::GAP.value());
        let mut this = Self { memory, sizes, strides };
        indices(sizes).for_each(|index| *this.at(index) = T::nearest(value(index)));
        this
    }

    fn at(&mut self, index: Index) -> &mut T {
        let along = |axis: usize| match self.strides[axis] {
            ..0 => (self.sizes[axis] - 1 - index[axis]) * self.strides[axis].unsigned_abs(),
            stride => index[axis] * stride as usize,
        };
        let offset: usize = (0..4).map(along).sum();
        &mut self.memory.slice_mut()[offset]
    }

    pub fn view(&self, layout: Channels, rank: usize) -> TensorRef<'_, T> {
        let (dims, strides) = (arranged(layout, rank, self.sizes), arranged(layout, rank, self.strides));
        TensorRef::strided(self.memory.slice(), &dims, &strides).unwrap()
    }

    pub fn view_mut(&mut self, layout: Channels, rank: usize) -> TensorMut<'_, T> {
        let (dims, strides) = (arranged(layout, rank, self.sizes), arranged(layout, rank, self.strides));
        TensorMut::strided(self.memory.slice_mut(), &dims, &strides).unwrap()
    }

    /// The elements in the order of [`indices`]. No gap may have been written.
    pub fn into_elements(mut self) -> Vec<f64> {
        let elements = indices(self.sizes).map(|index| std::mem::replace(self.at(index), T::GAP).value()).collect();
        assert!(self.memory.slice().iter().all(|&value| value == T::GAP), "a gap was written");
        elements
    }
}

/// Names the first element that differs. All NaNs are equal.
#[track_caller]
pub fn assert_elements(sizes: Index, found: &[f64], expected: impl Fn(Index) -> f64, case: &dyn std::fmt::Debug) {
    for (index, &found) in indices(sizes).zip(found) {
        let expected = expected(index);
        assert!(
            found == expected || found.is_nan() && expected.is_nan(),
            "{index:?} is {found}, not {expected}, in {case:?}"
        );
    }
}
