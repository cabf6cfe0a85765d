//! im2col: each output pixel's window of the input, its *patch*, is copied to one row of a product's activations. The
//! whole matrix never exists, since a few rows are gathered at a time, just before a kernel reads them.
//!
//! A patch runs through its taps in row-major order, and through the channels within each tap. In NHWC a row of taps is
//! then one copy. Other images are first transposed to NHWC, a band of rows at a time.

use core::ops::Range;

use super::Layer;
use super::copies::Grid;
use super::groups::{Groups, Spacing};
use super::image::Images;
use super::slide::{self, Area};
use crate::driver::{Capacity, Gather, Unstaged, Wanted, staged_stride};
use crate::inventory::{Form, KernelSpec, PACKED_SEGMENT, Strides};
use crate::product::{TokenSums, byte_sum};
use crate::types::CACHE_LINE;

/// The part of the im2col matrix that is gathered at once.
const IM2COL_BYTES: usize = 256 << 10;
/// The input of a task, which should stay in the L2 cache beside its weights.
const BAND_BYTES: usize = 256 << 10;
/// Past this, patches are gathered straight from the image, whatever its strides.
const MAX_BAND_BYTES: usize = 2 << 20;
/// The pixels of a task. Each task reads all its weights again, which takes a few hundred pixels to repay.
const TASK_TOKENS: Range<usize> = 256..4096;
/// The fewest pixels in a task. Fewer would be transposed one element at a time, and not in vectors.
const LEAST_TOKENS: usize = 28;
/// Forms of bytes are padded to runs of this length.
const BYTE_RUN: usize = 32;

pub(super) struct Im2col<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    form: Form,
    capacity: Capacity,
    /// From one gathered patch to the next.
    stride: usize,
    /// Where the parts of the workspace start, if they are needed. The kernel's rows come first.
    unstaged: Option<usize>,
    token_sums: Option<usize>,
    band: Option<usize>,
}

impl<'a> Im2col<'a> {
    /// With `sums_tokens`, it also keeps [each patch's sum](Im2col::token_sums).
    pub fn new(layer: &'a Layer<'a>, groups: &'a Groups, kernel: &KernelSpec, sums_tokens: bool) -> Self {
        let (x, form, [down, across]) = (&layer.x, kernel.activations, layer.slides);
        let channels = groups.spacing.channels;
        let whole_tiles = |tokens: usize| (tokens / kernel.tile.tokens).max(1) * kernel.tile.tokens;
        let band_bytes = |tokens: usize| {
            let pixels = match down.output {
                1 => down.longest_reach(1).saturating_mul(across.longest_reach(tokens)),
                _ => down.longest_reach((tokens - 1).div_ceil(across.output) + 1).saturating_mul(across.input),
            };
            pixels.saturating_mul(channels * x.data.size())
        };
        let mut task_tokens = (down.output * across.output).min(TASK_TOKENS.end);
        while task_tokens >= 2 * TASK_TOKENS.start && band_bytes(task_tokens) > BAND_BYTES {
            task_tokens = task_tokens.div_ceil(2);
        }
        let task_tokens = task_tokens.next_multiple_of(kernel.tile.tokens);

        let row_bytes = form.bytes(groups.weights().depth().min(PACKED_SEGMENT));
        let stride = staged_stride(row_bytes);
        let tokens = whole_tiles(IM2COL_BYTES / stride).min(task_tokens);
        let mut bytes = tokens * stride;
        let mut part = |is_needed: bool, size: usize| {
            let start = is_needed.then_some(bytes)?;
            bytes += size.next_multiple_of(CACHE_LINE);
            Some(start)
        };
        let unstaged = part(form.quant_size() != x.data.size() || form.shift(x.data) != 0, tokens * stride);
        let token_sums = part(sums_tokens, task_tokens * size_of::<i32>());
        let band_bytes = band_bytes(task_tokens);
        let band = part(!x.has_contiguous_channels() && band_bytes <= MAX_BAND_BYTES, band_bytes);
        // An NCHW output is transposed as it is finished, which is fast only for many pixels together. The fewer
        // features a task has, the more pixels' sums fit in the L1 cache.
        let task_features = match (layer.sink.y.has_contiguous_channels(), layer.is_pointwise()) {
            (true, _) => usize::MAX,
            (false, true) => 64,
            (false, false) => 128,
        };
        let capacity = Capacity { task_features, least_tokens: LEAST_TOKENS, task_tokens, tokens, bytes };
        Self { layer, groups, form, capacity, stride, unstaged, token_sums, band }
    }

    /// The sums of the patches that a task has gathered in this workspace.
    pub fn token_sums(&self, workspace: *const u8) -> Option<TokenSums> {
        let sums = workspace.wrapping_add(self.token_sums?).cast();
        Some(TokenSums { sums, len: self.capacity.task_tokens })
    }

    /// The image and the group that a task reads, or its band of them.
    unsafe fn source(&self, wanted: &Wanted<'_>) -> Images {
        let [down, across] = self.layer.slides;
        let (groups, channels) = (self.groups.count, self.groups.spacing.channels);
        let x = self.layer.x.from(wanted.item / groups, wanted.item % groups * channels);
        let Some(band) = self.band else { return x };
        let rows = wanted.task.start / across.output..wanted.task.end.div_ceil(across.output);
        let area = [down.reach(&rows), if down.output == 1 { across.reach(wanted.task) } else { 0..across.input }];
        let band = x.slab(wanted.workspace.wrapping_add(band), x.data, &area, channels);
        if wanted.is_new {
            // SAFETY: the workspace has room for the band of any task.
            unsafe { x.copy_to(self.layer.sink.finisher.engine, &band, &area) };
        }
        band
    }

    /// Writes a row for each of an area's pixels, one run of taps at a time.
    unsafe fn gather(&self, x: &Images, [rows, cols]: &Area, depth: &Range<usize>, patches: *mut u8) {
        let (down, across) = (self.layer.slides[0].part(rows), self.layer.slides[1].part(cols));
        let (size, stride) = (x.data.size(), self.stride as isize);
        let (input, output) =
            (x.steps([down.stride, across.stride]), Strides { row: stride * cols.len() as isize, col: stride });
        let spacing @ Spacing { channels, row: row_depth, .. } = self.groups.spacing;
        let whole =
            if spacing.has_gaps(across.taps) { [0..0, 0..0] } else { [down.whole_windows(), across.whole_windows()] };
        // SAFETY: each patch has room for the depth.
        unsafe { self.pad(&whole, [rows.len(), cols.len()], (patches, output), depth.len() * size) };

        let is_dense = spacing.joins_taps(x, across.dilation);
        let tap_rows = if depth.len() == down.taps * row_depth {
            0..down.taps
        } else {
            depth.start / row_depth..depth.end.div_ceil(row_depth)
        };
        let copy = |cols: Range<usize>, taps: Range<usize>| {
            for row in tap_rows.clone() {
                let (rows, start) = (down.outputs_of(row), spacing.start([row, taps.start]));
                let run = start.max(depth.start)..depth.end.min(start + taps.len() * channels);
                if run.is_empty() || rows.is_empty() || cols.is_empty() {
                    continue;
                }
                let first = [down.input_of(rows.start, row), across.input_of(cols.start, taps.start)];
                let from = x.at(0, 0, first).wrapping_offset((run.start - start) as isize * x.channel_stride);
                let to = patches
                    .wrapping_offset(output.offset(rows.start, cols.start))
                    .wrapping_add((run.start - depth.start) * size);
                let grid = Grid::new([rows.len(), cols.len()], (from, input), (to, output));
                // SAFETY: these taps of these patches lie within the image.
                unsafe { grid.copy(self.layer.sink.finisher.engine, x.data, run.len(), x.channel_stride) };
            }
        };
        match is_dense {
            true => across.spans(0..across.output).for_each(|span| copy(span.outputs, span.taps)),
            false => (0..across.taps).for_each(|tap| copy(across.outputs_of(tap), tap..tap + 1)),
        }
    }

    /// Fills the patches that lie around those with whole windows and no gaps. A float's padding is zero bytes.
    unsafe fn pad(
        &self,
        [rows, cols]: &Area,
        [height, width]: [usize; 2],
        (patches, strides): (*mut u8, Strides),
        bytes: usize,
    ) {
        let fill = |row: usize, cols: Range<usize>| {
            if let Some(gaps) = cols.len().checked_sub(1) {
                // SAFETY: the patches of a row follow one another.
                unsafe {
                    patches
                        .offset(strides.offset(row, cols.start))
                        .write_bytes(self.layer.zero_point as u8, gaps * self.stride + bytes)
                }
            }
        };
        for row in 0..height {
            let whole = if rows.contains(&row) { cols.clone() } else { 0..0 };
            fill(row, 0..whole.start);
            fill(row, whole.end..width);
        }
    }

    /// Adds up gathered bytes if that is needed, and brings them into the kernel's form.
    unsafe fn stage_bytes(&self, wanted: &Wanted<'_>, rows: *mut u8) {
        let (data, depth, shift) = (self.layer.x.data, wanted.depth.len(), self.form.shift(self.layer.x.data));
        let padded = depth.next_multiple_of(BYTE_RUN);
        // SAFETY: the workspace has a padded row for each token in both places, and a sum for each.
        unsafe {
            if padded > depth {
                let (zeros, rows) =
                    ([-shift as u8; BYTE_RUN], (rows.add(depth), Strides { row: 0, col: self.stride as isize }));
                Grid::new([1, wanted.tokens.len()], (zeros.as_ptr(), Strides::default()), rows)
                    .copy_bytes(padded - depth);
            }
            if let Some(TokenSums { sums, len }) = self.token_sums(wanted.workspace) {
                for (index, token) in wanted.tokens.clone().enumerate() {
                    let sum = sums.add(token % len).cast_mut();
                    let before = if wanted.depth.start > 0 { sum.read() } else { 0 };
                    sum.write(before + byte_sum(rows.add(index * self.stride), 1, depth, data, shift));
                }
            }
            if self.unstaged.is_some() {
                let strides = Strides { row: self.stride as isize, col: 1 };
                let source = Unstaged { origin: rows, data, strides, tokens: wanted.tokens.len(), depth: padded };
                source.stage(self.layer.sink.finisher.engine, self.form, wanted.workspace, self.stride);
            }
        }
    }
}

impl Gather for Im2col<'_> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    unsafe fn rows(&self, wanted: &Wanted<'_>) -> (*const u8, isize) {
        assert!(wanted.task.len() <= self.capacity.task_tokens && wanted.tokens.len() <= self.capacity.tokens);
        // SAFETY: the tokens are within the capacity, which the workspace has room for.
        unsafe {
            let x = self.source(wanted);
            let is_formed = Form::of_contiguous(x.data, self.groups.spacing.channels) == Some(self.form)
                && self.token_sums.is_none();
            if self.layer.is_pointwise() && is_formed && x.has_contiguous_channels() && x.has_even_pixels() {
                return (x.at(0, wanted.depth.start, [0, wanted.tokens.start]), x.pixel_strides.col);
            }
            let rows = wanted.workspace.add(self.unstaged.unwrap_or(0));
            let mut next = rows;
            for area in slide::areas(wanted.tokens.clone(), self.layer.slides[1].output) {
                let pixels = area[0].len() * area[1].len();
                self.gather(&x, &area, wanted.depth, next);
                next = next.add(pixels * self.stride);
            }
            if x.data.is_byte() {
                self.stage_bytes(wanted, rows);
            }
            (wanted.workspace, self.stride as isize)
        }
    }
}
