//! Batches of matrices, and broadcasting between them.

use crate::tensor::{Axes, MAX_RANK};
use crate::view::Axis;
use crate::{Element, Error, Result, TensorMut, TensorRef};

const MAX_BATCH_RANK: usize = MAX_RANK - 2;

/// The byte strides of the batch dimensions; 0 where it broadcasts.
fn batch_strides<T>(axes: Axes) -> [isize; MAX_BATCH_RANK] {
    let bytes = |axis: Axis| if axis.len == 1 { 0 } else { axis.stride.wrapping_mul(size_of::<T>() as isize) };
    core::array::from_fn(|index| bytes(axes.padded[index]))
}

/// The items of one call: the output's batch dimensions, and how `a`, `b` and `c` move along them.
pub(super) struct Batch {
    items: usize,
    dims: [usize; MAX_BATCH_RANK],
    strides: [[isize; MAX_BATCH_RANK]; 3],
}

impl Batch {
    pub const SINGLE: Self = Self { items: 1, dims: [1; MAX_BATCH_RANK], strides: [[0; MAX_BATCH_RANK]; 3] };

    /// Items along one dimension, whose caller finds the matrices itself.
    #[inline]
    pub fn of_items(items: usize) -> Self {
        let mut batch = Self { items, ..Self::SINGLE };
        batch.dims[MAX_BATCH_RANK - 1] = items;
        batch
    }

    pub fn new<T>(a: &TensorRef<'_, T>, b: &TensorRef<'_, T>, c: &TensorMut<'_, T>) -> Result<Self> {
        let dims: [usize; MAX_BATCH_RANK] = core::array::from_fn(|index| c.axes.padded[index].len);
        // Only a batch of empty matrices can have more items than there are addresses.
        let items = dims.into_iter().fold(1, usize::saturating_mul);
        let batch = Self { items, dims, strides: [a.axes, b.axes, c.axes].map(batch_strides::<T>) };
        batch.check_broadcast(a)?;
        batch.check_broadcast(b)?;
        Ok(batch)
    }

    pub fn check_broadcast<T>(&self, input: &TensorRef<'_, T>) -> Result<()> {
        let mut moving = self.dims.iter().zip(input.axes.padded).filter(|(_, axis)| axis.len != 1);
        moving.try_for_each(|(&dim, axis)| {
            Error::check_size("a batch dimension, which is 1 or the output's", dim, axis.len)
        })
    }

    pub fn items(&self) -> usize {
        self.items
    }

    /// The origins of an item's `a`, `b` and `c`, given those of the first.
    #[inline]
    pub fn origins(&self, first: [*const u8; 3], item: usize) -> [*const u8; 3] {
        let offsets = self.walk(item, &self.strides);
        core::array::from_fn(|index| first[index].wrapping_offset(offsets[index]))
    }

    /// The first element of an item's matrix in another input.
    pub fn locate<T: Element>(&self, input: &TensorRef<'_, T>, item: usize) -> *const u8 {
        let [offset] = self.walk(item, &[batch_strides::<T>(input.axes)]);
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
