//! Batches of matrices, and broadcasting between them.

use core::marker::PhantomData;

use crate::view::{Axis, Extent};
use crate::{Element, Error, Result, Shape};

const MAX_RANK: usize = 8;
const MAX_BATCH_RANK: usize = MAX_RANK - 2;

/// All dimensions, padded in front with ones of length 1. The last two are the matrix's.
#[derive(Clone, Copy, Debug)]
struct Axes([Axis; MAX_RANK]);

impl Axes {
    fn new(dims: &[usize], strides: &[isize]) -> Result<Self> {
        if !(2..=MAX_RANK).contains(&dims.len()) {
            return Err(Error::InvalidArgument("a batch has from 2 to 8 dimensions, the last two being the matrix's"));
        }
        Error::check_size("strides, one for each dimension", dims.len(), strides.len())?;
        let mut axes = [Axis { len: 1, stride: 0 }; MAX_RANK];
        for (axis, (&len, &stride)) in axes[MAX_RANK - dims.len()..].iter_mut().zip(dims.iter().zip(strides)) {
            *axis = Axis { len, stride };
        }
        Ok(Self(axes))
    }

    fn contiguous(dims: &[usize]) -> Result<Self> {
        let mut axes = Self::new(dims, &[0; MAX_RANK][..dims.len().min(MAX_RANK)])?;
        let mut stride = 1usize;
        for axis in axes.0.iter_mut().rev() {
            axis.stride = isize::try_from(stride).unwrap_or(isize::MAX);
            stride = stride.saturating_mul(axis.len);
        }
        Ok(axes)
    }

    fn matrix(&self) -> Shape {
        let [.., rows, cols] = self.0;
        Shape::strided(rows.len, cols.len, rows.stride, cols.stride)
    }

    /// The byte strides of the batch dimensions; 0 where it broadcasts.
    fn batch_strides<T>(&self) -> [isize; MAX_BATCH_RANK] {
        let bytes = |axis: Axis| if axis.len == 1 { 0 } else { axis.stride.wrapping_mul(size_of::<T>() as isize) };
        core::array::from_fn(|index| bytes(self.0[index]))
    }
}

/// A batch of matrices that is read: up to eight dimensions, of which the last two are rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct BatchRef<'a, T> {
    origin: *const T,
    axes: Axes,
    borrow: PhantomData<&'a [T]>,
}

/// A batch of matrices that is written: up to eight dimensions, of which the last two are rows and columns.
#[derive(Debug)]
pub struct BatchMut<'a, T> {
    origin: *mut T,
    axes: Axes,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&[T]` with an index.
unsafe impl<T: Sync> Send for BatchRef<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for BatchRef<'_, T> {}
// SAFETY: it is a `&mut [T]` with an index.
unsafe impl<T: Send> Send for BatchMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for BatchMut<'_, T> {}

macro_rules! batch_methods {
    ($view:ident, $slice:ty, $extent:path) => {
        impl<'a, T: Element> $view<'a, T> {
            /// A view of `data` in row-major order, with no gaps.
            pub fn new(data: $slice, dims: &[usize]) -> Result<Self> {
                Self::with_axes(data, Axes::contiguous(dims)?)
            }

            /// A view with a stride for each dimension, under the same rules as a [`Shape`].
            pub fn strided(data: $slice, dims: &[usize], strides: &[isize]) -> Result<Self> {
                Self::with_axes(data, Axes::new(dims, strides)?)
            }

            fn with_axes(data: $slice, axes: Axes) -> Result<Self> {
                Ok(Self { origin: $extent(&axes.0)?.origin_in(data)?, axes, borrow: PhantomData })
            }

            /// The batch of the transposes. Nothing is copied.
            pub fn t(mut self) -> Self {
                self.axes.0.swap(MAX_RANK - 2, MAX_RANK - 1);
                self
            }

            /// The shape of each matrix.
            pub fn matrix(&self) -> Shape {
                self.axes.matrix()
            }

            pub(super) fn origin(&self) -> *const u8 {
                self.origin as *const u8
            }
        }
    };
}
batch_methods!(BatchRef, &'a [T], Extent::of);
batch_methods!(BatchMut, &'a mut [T], Extent::of_output);

/// The items of one call: the output's batch dimensions, and how `a`, `b` and `c` move along them.
pub(super) struct Batch {
    items: usize,
    dims: [usize; MAX_BATCH_RANK],
    strides: [[isize; MAX_BATCH_RANK]; 3],
}

impl Batch {
    pub const SINGLE: Self = Self { items: 1, dims: [1; MAX_BATCH_RANK], strides: [[0; MAX_BATCH_RANK]; 3] };

    pub fn new<T>(a: &BatchRef<'_, T>, b: &BatchRef<'_, T>, c: &BatchMut<'_, T>) -> Result<Self> {
        let dims: [usize; MAX_BATCH_RANK] = core::array::from_fn(|index| c.axes.0[index].len);
        // Only a batch of empty matrices can have more items than there are addresses.
        let items = dims.into_iter().fold(1, usize::saturating_mul);
        let batch = Self { items, dims, strides: [a.axes, b.axes, c.axes].map(|axes| axes.batch_strides::<T>()) };
        batch.check_broadcast(a)?;
        batch.check_broadcast(b)?;
        Ok(batch)
    }

    pub fn check_broadcast<T>(&self, input: &BatchRef<'_, T>) -> Result<()> {
        let mut moving = self.dims.iter().zip(input.axes.0).filter(|(_, axis)| axis.len != 1);
        moving.try_for_each(|(&dim, axis)| {
            Error::check_size("a batch dimension, which is 1 or the output's", dim, axis.len)
        })
    }

    pub fn items(&self) -> usize {
        self.items
    }

    /// The distances in bytes to an item's `a`, `b` and `c`.
    #[inline]
    pub fn offsets(&self, item: usize) -> [isize; 3] {
        self.walk(item, &self.strides)
    }

    /// The first element of an item's matrix in another input.
    pub fn locate<T: Element>(&self, input: &BatchRef<'_, T>, item: usize) -> *const u8 {
        let [offset] = self.walk(item, &[input.axes.batch_strides::<T>()]);
        input.origin().wrapping_offset(offset)
    }

    #[inline]
    fn walk<const N: usize>(&self, mut item: usize, strides: &[[isize; MAX_BATCH_RANK]; N]) -> [isize; N] {
        let mut offsets = [0isize; N];
        let mut axis = MAX_BATCH_RANK;
        while item > 0 {
            axis -= 1;
            let index = (item % self.dims[axis]) as isize;
            item /= self.dims[axis];
            for (offset, strides) in offsets.iter_mut().zip(strides) {
                // The strides of an empty input are unchecked, and its address is never used.
                *offset = offset.wrapping_add(index.wrapping_mul(strides[axis]));
            }
        }
        offsets
    }
}
