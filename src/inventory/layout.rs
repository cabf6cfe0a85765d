//! How weights lie in memory.

use core::fmt;

use crate::buffer::CACHE_LINE;
use crate::{Format, Shape};

/// A weight format in a memory order. Kernels that read equal layouts can share the same packed weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Layout {
    /// The encoding of the weights.
    pub format: Format,
    /// Their order.
    pub order: Order,
}

/// The order of an m x k matrix of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Order {
    /// Panels of this many features, each stored whole: all its weights of depth 0, then those of depth 1, and so on.
    /// The last panel is padded with zeros.
    Panels(u16),
    /// The weights of each feature are contiguous.
    Rows,
    /// The weights of each depth are contiguous.
    Columns,
    /// Any strides. Only extractors read these.
    Scattered,
}

impl Layout {
    /// The library's packing of a format, the same on every CPU: panels that take one cache line a depth step.
    pub const fn panels(format: Format) -> Self {
        Self { format, order: Order::Panels((CACHE_LINE / format.decoded().size()) as u16) }
    }

    /// The layout of unpacked weights, from their m x k shape.
    pub(crate) fn of_view(format: Format, shape: Shape) -> Self {
        let order = match (shape.col_stride, shape.row_stride) {
            // One feature would leave all lanes but one empty in kernels that read columns.
            (1, _) if shape.rows == 1 => Order::Rows,
            _ if shape.transposed().has_contiguous_rows() => Order::Columns,
            _ if shape.has_contiguous_rows() => Order::Rows,
            _ => Order::Scattered,
        };
        Self { format, order }
    }

    /// Strides that lead to the start of any panel, at any depth, when weights of this depth are packed.
    pub(crate) fn packed_strides(self, depth: usize) -> Strides {
        let weight = self.format.bytes(1);
        Strides { row: depth.wrapping_mul(weight) as isize, col: (weight * self.panel_width()) as isize }
    }

    /// The [`Job::weight_stride`](super::Job::weight_stride) of weights with these strides.
    pub(crate) fn kernel_stride(self, strides: Strides) -> isize {
        match self.order {
            Order::Columns => strides.col,
            _ => strides.row.wrapping_mul(self.panel_width() as isize),
        }
    }

    /// Packed rows are summed in an order of their own, which kernels on panels do not follow.
    pub(crate) fn keeps_bits_when_extracted(self) -> bool {
        self.order != Order::Rows
    }

    /// Blocks of weights start at multiples of this many features.
    pub(crate) const fn panel_width(self) -> usize {
        if let Order::Panels(width) = self.order { width as usize } else { 1 }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.order {
            Order::Panels(width) => write!(f, "{}/panels{width}", self.format),
            Order::Rows => write!(f, "{}/rows", self.format),
            Order::Columns => write!(f, "{}/columns", self.format),
            Order::Scattered => write!(f, "{}/scattered", self.format),
        }
    }
}

/// The strides of a matrix, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Strides {
    /// From one row to the next.
    pub row: isize,
    /// From one column to the next.
    pub col: isize,
}

impl Strides {
    /// The distance from the first element to this one.
    #[inline(always)]
    pub fn offset(self, row: usize, col: usize) -> isize {
        row as isize * self.row + col as isize * self.col
    }

    /// The strides of the transpose.
    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row: self.col, col: self.row }
    }
}
