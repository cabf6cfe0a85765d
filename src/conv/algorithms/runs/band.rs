//! The input of a block that cannot be read in place. It is copied to a band of rows in scratch: transposed to NHWC,
//! padded, or both.

use core::ops::Range;

use super::{Input, Runs, WORD};
use crate::conv::call::Call;
use crate::conv::copies::copy;
use crate::conv::image::{Block, CHANNEL, COL, Image, ROW};
use crate::conv::layer::Layer;
use crate::generic::tile::prefetch_far;
use crate::types::{CACHE_LINE, DataType};
use crate::view::Room;

/// Shorter rows are transposed whole, since a transposition is fast only for many contiguous pixels together.
pub(super) const LONG_ROW: usize = 64;

impl Runs {
    /// The room for a block's input, padded or transposed. A last word may overhang it.
    pub(super) fn band_bytes(&self, layer: &Layer) -> usize {
        let [_, groups, cols, rows, _] = self.tasks.block;
        let pixel = groups * layer.word_groups().spacing.channels * self.data.size();
        let (rows, cols) =
            (self.axes[ROW].extent(rows), self.axes[COL].extent(cols).max(self.whole_row().unwrap_or(0)));
        if self.pads || self.transposes {
            pixel.saturating_mul(rows).saturating_mul(cols).saturating_add(WORD)
        } else {
            0
        }
    }

    /// The width of the input, if its rows are transposed whole.
    fn whole_row(&self) -> Option<usize> {
        Some(self.axes[COL].slide.input).filter(|&width| self.transposes && width < LONG_ROW)
    }

    /// What a block reads of some channels. The bands hold it already, unless it `is_new`.
    #[inline]
    pub(super) fn input<'a>(
        &self,
        call: &Call<'a>,
        block: &Block,
        channels: Range<usize>,
        scratch: Room<'a>,
        is_new: bool,
    ) -> Input<'a> {
        let reach = [ROW, COL].map(|axis| self.axes[axis].slide.reach(&block.area[axis]));
        let read = [reach[ROW].clone(), self.whole_row().map_or(reach[COL].clone(), |width| 0..width)];
        let x = call.input(block.image, channels, &read, self.transposes.then(|| scratch.at(self.bands[0])), is_new);
        if !self.pads {
            if self.prefetches_input && !self.transposes && is_new {
                prefetch(&x);
            }
            return Input { x, corner: [read[ROW].start as isize, read[COL].start as isize] };
        }
        let corner = [ROW, COL].map(|axis| self.axes[axis].slide.start(block.area[axis].start));
        let extent = [ROW, COL].map(|axis| self.axes[axis].extent(block.area[axis].len()));
        let room = scratch.at(self.bands[1]);
        let band = room.image(x.data, extent, x.channels());
        if is_new {
            let x = x.slice(COL, reach[COL].start - read[COL].start..reach[COL].end - read[COL].start);
            let len = band.area() * band.channels() * band.data.size();
            let (bytes, kept) =
                (room.matrix(DataType::U8, [1, len + WORD]), if x.pixels() == extent { len } else { 0 });
            bytes.slice(1, kept..len + WORD).fill(call.layer.zero_point as u8);
            if !x.is_empty() {
                let within = |axis: usize, input: usize| (input as isize - corner[axis]) as usize;
                let area = [ROW, COL].map(|axis| within(axis, reach[axis].start)..within(axis, reach[axis].end));
                copy(call.engine, &x, &band.cropped(&area));
            }
            // The routine reads `u8`s.
            if x.data == DataType::I8 {
                bytes.cells::<u8>(0)[..len].iter().for_each(|byte| byte.set(byte.get() ^ 0x80));
            }
        }
        Input { x: band, corner }
    }
}

/// Prefetches the rows of a block's input, unless they have gaps. Windows read several rows side by side, which hardware
/// prefetchers do not follow.
fn prefetch(x: &Image<'_>) {
    let (planes, pixel) = if x.is_nhwc() { (1, x.channels() * x.data.size()) } else { (x.channels(), x.data.size()) };
    for plane in 0..if x.strides[COL] == pixel as isize { planes } else { 0 } {
        for row in 0..x.dims[ROW] {
            let first = x.origin().addr().wrapping_add_signed(x.strides_of(CHANNEL, ROW).offset(plane, row));
            (0..x.dims[COL] * pixel).step_by(CACHE_LINE).for_each(|line| prefetch_far(first.wrapping_add(line)));
        }
    }
}
