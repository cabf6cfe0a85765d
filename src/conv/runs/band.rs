//! The input of a block that cannot be read in place. It is copied to a band of rows in scratch: transposed to NHWC,
//! padded, or both.

use core::ops::Range;

use super::{RunsAlgorithm, WORD};
use crate::DataType;
use crate::conv::copies::Grid;
use crate::conv::image::Images;
use crate::conv::slide::Area;

/// Shorter rows are transposed whole, since a transposition is fast only for many contiguous pixels together.
const LONG_ROW: usize = 64;

impl RunsAlgorithm<'_> {
    /// The room for a block's input, padded or transposed. A last word may overhang it.
    pub(super) fn band_bytes(&self) -> usize {
        let pixel = self.block_groups * self.groups.spacing.channels * self.layer.x.data.size();
        let [rows, cols] = [0, 1].map(|axis| self.axes[axis].extent(self.pixels[axis]));
        let cols = cols.max(self.whole_row().unwrap_or(0));
        if self.pads || self.transposes {
            pixel.saturating_mul(rows).saturating_mul(cols).saturating_add(WORD)
        } else {
            0
        }
    }

    /// The width of the input, if its rows are transposed whole.
    fn whole_row(&self) -> Option<usize> {
        Some(self.layer.slides[1].input).filter(|&width| self.transposes && width < LONG_ROW)
    }

    /// What an area reads of some channels, and where the first pixel of that lies in the image. The bands must hold it
    /// already, unless it `is_new`.
    pub(super) unsafe fn input(
        &self,
        mut x: Images,
        channels: usize,
        area: &Area,
        [transposed, padded]: [*mut u8; 2],
        is_new: bool,
    ) -> (Images, [isize; 2]) {
        if !self.transposes && !self.pads {
            return (x, [0; 2]);
        }
        let reach = [0, 1].map(|axis| self.axes[axis].slide.reach(&area[axis]));
        if self.transposes {
            let rows = [reach[0].clone(), self.whole_row().map_or(reach[1].clone(), |width| 0..width)];
            let band = x.slab(transposed, x.data, &rows, channels);
            if is_new {
                // SAFETY: the rows lie within the image, and the band was made for them.
                unsafe { x.copy_to(self.layer.sink.finisher.engine, &band, &rows) };
            }
            x = band;
        }
        if !self.pads {
            return (x, [0; 2]);
        }
        let corner = [0, 1].map(|axis| self.axes[axis].slide.start(area[axis].start));
        let extent = [0, 1].map(|axis| self.axes[axis].extent(area[axis].len()));
        let band = x.slab(padded, x.data, &extent.map(|length| 0..length), channels);
        if is_new {
            // SAFETY: the reach lies within the image and the extent, and the band has room for one more word.
            unsafe { self.pad(&x, &reach, &band, corner, extent) };
        }
        (band, corner)
    }

    /// Fills a band with an image's `reach`, and with padding around it. Its bytes become `u8`s.
    unsafe fn pad(&self, x: &Images, reach: &Area, band: &Images, corner: [isize; 2], extent: [usize; 2]) {
        let (memory, pixel) = (band.at(0, 0, [0, 0]), band.pixel_strides.col as usize);
        let (bytes, pixels @ [rows, cols]) = (extent[0] * extent[1] * pixel, reach.each_ref().map(Range::len));
        let kept = if pixels == extent { bytes } else { 0 };
        // SAFETY: the caller's promises are the same.
        unsafe {
            memory.add(kept).write_bytes(self.layer.zero_point as u8, bytes - kept + WORD);
            if rows > 0 && cols > 0 {
                let first = reach.each_ref().map(|inputs| inputs.start);
                let to = band.at(0, 0, [0, 1].map(|axis| (first[axis] as isize - corner[axis]) as usize));
                let (runs, length) =
                    if x.pixel_strides.col == pixel as isize { (1, cols * pixel) } else { (cols, pixel) };
                Grid::new([rows, runs], (x.at(0, 0, first), x.pixel_strides), (to, band.pixel_strides))
                    .copy_bytes(length);
            }
            if x.data == DataType::I8 {
                core::slice::from_raw_parts_mut(memory, bytes).iter_mut().for_each(|byte| *byte ^= 0x80);
            }
        }
    }
}
