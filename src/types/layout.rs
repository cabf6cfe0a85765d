//! How weights lie in memory.

use core::fmt;

use super::{Block, CACHE_LINE, Encoding, Format};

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
    /// The last panel is padded with zeros. Narrow formats go [a block](Block) at a time.
    Panels(u16),
    /// Panels of 16 features of a block format, with a byte for each quant and `f32` scales. Only extractors write
    /// these, so that many tokens share the work of unpacking.
    BytePanels,
    /// As byte panels, for instructions that multiply signed bytes: the format's zero is taken off the quants, and each
    /// feature has this many in a row, 4 or 8.
    SignedPanels(u8),
    /// The weights of each feature are contiguous.
    Rows,
    /// The weights of each depth are contiguous.
    Columns,
    /// Any strides. Only extractors read these.
    Scattered,
}

impl Layout {
    /// The library's packing of a format, the same on every CPU: as many features as there are sums in a cache line.
    #[inline]
    pub const fn panels(format: Format) -> Self {
        Self { format, order: Order::Panels((CACHE_LINE / format.decoded().size()) as u16) }
    }

    /// How its blocks are decoded, if its format has any.
    pub(crate) const fn encoding(self) -> Option<Encoding> {
        match (self.format.encoding(), self.order) {
            (Some(encoding), Order::BytePanels) => Some(encoding.unpacked()),
            (Some(encoding), Order::SignedPanels(_)) => Some(encoding.signed()),
            (encoding, _) => encoding,
        }
    }

    /// Its block. For formats whose weights choose their own, a typical one.
    pub const fn block(self) -> Block {
        match (self.encoding(), self.format) {
            (Some(encoding), _) => encoding.block(),
            (None, Format::F16) => Block::plain(1, 2),
            (None, Format::Bf16) => Block::plain(2, 4),
            (None, format) => Block::plain(1, format.decoded().size()),
        }
    }

    /// Strides that lead to the start of any panel, at any block, when weights of this depth are packed.
    pub(crate) fn packed_strides(self, block: Block, depth: usize) -> Strides {
        Strides { row: block.row_bytes(depth) as isize, col: (usize::from(block.bytes) * self.panel_width()) as isize }
    }

    /// The [`Job::weight_stride`](crate::inventory::Job::weight_stride) of weights with these strides.
    #[inline]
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
    #[inline]
    pub(crate) const fn panel_width(self) -> usize {
        match self.order {
            Order::Panels(width) => width as usize,
            Order::BytePanels | Order::SignedPanels(_) => Block::PANEL,
            _ => 1,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.order {
            Order::Panels(width) => write!(f, "{}/panels{width}", self.format),
            Order::BytePanels => write!(f, "{}/bytes", self.format),
            Order::SignedPanels(run) => write!(f, "{}/signed{run}", self.format),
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
    /// The distance from the first element to this one. It wraps, since the strides of an empty matrix are unchecked.
    #[inline(always)]
    pub fn offset(self, row: usize, col: usize) -> isize {
        (row as isize).wrapping_mul(self.row).wrapping_add((col as isize).wrapping_mul(self.col))
    }

    /// The strides of the transpose.
    #[inline(always)]
    pub(crate) fn transposed(self) -> Self {
        Self { row: self.col, col: self.row }
    }
}
