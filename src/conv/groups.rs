//! The filters of a dense convolution, as the weights of one product for each group.

use alloc::vec::Vec;

use super::image::Images;
use crate::PackedWeights;
use crate::inventory::Block;

/// The filters of a panel.
pub(super) const PANEL: usize = Block::PANEL;

/// Where a filter's taps lie in its depth. Any gaps between them hold zeros.
#[derive(Clone, Copy)]
pub(super) struct Spacing {
    /// Each row of taps starts at a multiple of this.
    pub word: usize,
    /// The input channels of one group, which are innermost.
    pub channels: usize,
    /// From one tap of a row to the next.
    pub tap: usize,
    /// From one row of taps to the next.
    pub row: usize,
}

impl Spacing {
    /// Each tap starts a word too, unless those of a row are `joined`.
    pub fn new(channels: usize, cols: usize, word: usize, joined: bool) -> Self {
        let tap = if joined { channels } else { channels.next_multiple_of(word) };
        Self { word, channels, tap, row: (cols * tap).next_multiple_of(word) }
    }

    /// Whether rows of this many taps have any gaps.
    pub fn has_gaps(&self, cols: usize) -> bool {
        self.row != cols * self.channels
    }

    /// Whether the taps of a row are one run, both here and in an image.
    pub fn joins_taps(&self, x: &Images, dilation: usize) -> bool {
        self.tap == self.channels && x.steps([0, dilation]).col == x.channel_stride.wrapping_mul(self.tap as isize)
    }

    /// The depth at which a tap starts.
    pub fn start(&self, [row, col]: [usize; 2]) -> usize {
        row * self.row + col * self.tap
    }

    /// The depth of a filter with this many taps.
    pub fn depth(&self, taps: [usize; 2]) -> usize {
        self.start(taps.map(|count| count - 1)) + self.channels
    }
}

/// Narrow groups of integers may have been merged, so these can be fewer than the caller's.
pub(super) struct Groups {
    /// One for each group; or one for all, in which each group starts a panel.
    pub packed: Vec<PackedWeights>,
    pub count: usize,
    /// Of one group.
    pub filters: usize,
    pub spacing: Spacing,
}

impl Groups {
    /// It has the layout, the depth and the strides of all.
    pub fn weights(&self) -> &PackedWeights {
        &self.packed[0]
    }

    /// The weights of a group from a filter on, which must start a panel.
    pub fn origin(&self, group: usize, filter: usize) -> *const u8 {
        let (weights, first) = match &self.packed[..] {
            [all] => (all, group * self.filters.next_multiple_of(PANEL)),
            each => (&each[group], 0),
        };
        weights.origin().wrapping_offset(weights.strides().offset(first + filter, 0))
    }
}
