//! Edges: how a kernel's tiles cover a block of any size.

use core::ops::Range;

use super::{KernelSpec, Tile};

/// The quotient and the remainder. Dividing takes much of a tiny product's time, where the quotient is mostly 0.
#[inline(always)]
pub(crate) fn div_rem(number: usize, divisor: usize) -> (usize, usize) {
    if number < divisor { (0, number) } else { (number / divisor, number % divisor) }
}

/// A rectangle of equal tiles.
pub(crate) struct Region {
    pub features: Range<usize>,
    pub tokens: Range<usize>,
    pub tile: Tile,
}

/// The regions of a block: at most two widths by two heights.
///
/// Features left over get one narrower tile. Tokens are shared out evenly, since a last tile of one or two would
/// leave the pipes idle: 13 tokens in tiles of 6 go as 5, 4 and 4.
pub(crate) struct Cover {
    /// Where each band starts and ends, and the size of its tiles.
    widths: [(usize, usize, usize); 2],
    heights: [(usize, usize, usize); 2],
    /// A bit for each region that is not empty, and is yet to come.
    left: u32,
}

impl Cover {
    pub const MAX_REGIONS: usize = 4;

    /// Both sizes must be at least 1.
    #[inline]
    pub fn new(kernel: &KernelSpec, features: usize, tokens: usize) -> Self {
        let wide = kernel.tile.features;
        let (_, narrow) = div_rem(features, wide);
        let in_wide = features - narrow;

        let tiles = 1 + div_rem(tokens - 1, kernel.tile.tokens).0;
        let (short, taller) = if tiles == 1 { (tokens, 0) } else { div_rem(tokens, tiles) };
        let in_tall = taller * (short + 1);
        Self {
            widths: [(0, in_wide, wide), (in_wide, features, narrow)],
            heights: [(0, in_tall, short + 1), (in_tall, tokens, short)],
            left: (u32::from(in_wide > 0) | u32::from(narrow > 0) << 1) * (0b100 | u32::from(taller > 0)),
        }
    }
}

impl Iterator for Cover {
    type Item = Region;

    #[inline]
    fn next(&mut self) -> Option<Region> {
        let index = (self.left != 0).then(|| self.left.trailing_zeros() as usize)?;
        self.left &= self.left - 1;
        let ((left, right, features), (top, bottom, tokens)) = (self.widths[index % 2], self.heights[index / 2 % 2]);
        Some(Region { features: left..right, tokens: top..bottom, tile: Tile { features, tokens } })
    }
}
