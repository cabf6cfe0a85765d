//! The raw view of weights, which may lie in panels and blocks.

use core::marker::PhantomData;
use core::ops::{Deref, Range};

use super::{RawMatrix, RawShape, require};
use crate::types::{Block, Layout, Order, Strides};

/// All of some weights but their address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WeightShape {
    pub features: usize,
    pub depth: usize,
    pub layout: Layout,
    pub block: Block,
    /// They lead to the start of any panel, at any block.
    pub strides: Strides,
}

impl WeightShape {
    /// Packed weights, with no gaps.
    pub fn packed(layout: Layout, block: Block, features: usize, depth: usize) -> Self {
        Self { features, depth, layout, block, strides: layout.packed_strides(block, depth) }
    }

    /// The bytes of packed weights, with the padding of their last panel, unless they overflow.
    pub fn checked_bytes(&self) -> Option<usize> {
        self.features.checked_next_multiple_of(self.layout.panel_width())?.checked_mul(self.block.row_bytes(self.depth))
    }

    /// The same, saturated.
    pub fn bytes(&self) -> usize {
        self.checked_bytes().unwrap_or(usize::MAX)
    }
}

/// Weights that are valid to read for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct RawWeights<'a> {
    origin: *const u8,
    shape: WeightShape,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: they are only read.
unsafe impl Sync for RawWeights<'_> {}

impl Deref for RawWeights<'_> {
    type Target = WeightShape;

    #[inline(always)]
    fn deref(&self) -> &WeightShape {
        &self.shape
    }
}

impl<'a> RawWeights<'a> {
    /// # Safety
    /// For `'a`, `origin` must hold weights of this shape, with the padding and the alignment of their layout.
    #[inline(always)]
    pub unsafe fn new(origin: *const u8, shape: WeightShape) -> Self {
        Self { origin, shape, borrow: PhantomData }
    }

    /// Unpacked floats, with a row for each feature. They must lie as the layout says.
    #[inline(always)]
    pub fn of_matrix(matrix: RawMatrix<'a>, layout: Layout) -> Self {
        let lies_so = match layout.order {
            Order::Rows => matrix.has_contiguous_rows(),
            Order::Columns => matrix.transposed().has_contiguous_rows(),
            order => order == Order::Scattered,
        };
        require(lies_so && layout.format.as_plain() == Some(matrix.data));
        let ([features, depth], block) = (matrix.dims, Block::plain(1, matrix.data.size()));
        let shape = WeightShape { features, depth, layout, block, strides: matrix.job_strides() };
        Self { origin: matrix.origin(), shape, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn origin(&self) -> *const u8 {
        self.origin
    }

    /// Some features, which must start a panel.
    #[inline(always)]
    pub fn of_features(mut self, features: Range<usize>) -> Self {
        require(features.start <= features.end && features.end <= self.features);
        require(features.start == 0 || features.start.is_multiple_of(self.layout.panel_width()));
        self.origin = self.origin.wrapping_offset(self.strides.offset(features.start, 0));
        self.shape.features = features.len();
        self
    }

    /// The first panel of plain floats, with a row for each feature.
    #[inline]
    pub fn panel(self) -> RawMatrix<'a> {
        let data = self.layout.format.decoded();
        require(self.layout == Layout::panels(self.layout.format) && self.layout.format.as_plain() == Some(data));
        let dims = [self.features.min(self.layout.panel_width()), self.depth];
        // SAFETY: at each depth, such a panel has the weights of its features side by side.
        unsafe {
            RawMatrix::new(
                self.origin,
                RawShape { data, dims, strides: [data.size() as isize, self.strides.col] },
                false,
            )
        }
    }

    /// Some depths, which must start a block.
    #[inline(always)]
    pub fn of_depths(mut self, depths: Range<usize>) -> Self {
        let step = usize::from(self.block.depth);
        let blocks = if depths.start == 0 || step == 1 { depths.start } else { depths.start / step };
        require(blocks * step == depths.start && depths.start <= depths.end && depths.end <= self.depth);
        self.origin = self.origin.wrapping_offset(self.strides.offset(0, blocks));
        self.shape.depth = depths.len();
        self
    }
}
