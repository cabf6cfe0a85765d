//! The patches of an image as a product's tokens, gathered a few at a time just before a kernel reads them.
//!
//! A patch runs through its taps in row-major order, and through the channels within each tap. With channels last, a
//! row of taps is then one copy. Other images are first turned that way, a band of rows at a time.

use core::ops::Range;

use super::Layer;
use super::image::{self, Images};
use super::slide::{self, Area, Line, Span};
use crate::buffer::CACHE_LINE;
use crate::driver::{Capacity, Gather, Unstaged, Wanted, staged_stride};
use crate::inventory::{Form, KernelSpec, PACKED_SEGMENT, Pass, Strides};
use crate::product::{TokenSums, byte_sum};

/// The patches that are gathered together.
const PATCH_BYTES: usize = 256 << 10;
/// The input of a task, which should stay in the L2 cache beside its weights.
const BAND_BYTES: usize = 256 << 10;
/// Past this, patches are gathered straight from the image, whatever its strides.
const MAX_BAND_BYTES: usize = 2 << 20;
/// Each task reads its weights afresh, which takes a few hundred tokens to repay.
const TASK_TOKENS: Range<usize> = 256..4096;
/// Fewer pixels than this would be turned one element at a time.
const LEAST_TOKENS: usize = 28;
/// Forms of bytes are padded to runs of this length.
const BYTE_RUN: usize = 32;

pub(super) struct Patches<'a> {
    layer: &'a Layer<'a>,
    groups: usize,
    /// Of one group.
    channels: usize,
    form: Form,
    capacity: Capacity,
    /// From one gathered patch to the next.
    stride: usize,
    /// Where the parts of the workspace start, if they are needed. The kernel's rows come first.
    unstaged: Option<usize>,
    token_sums: Option<usize>,
    band: Option<usize>,
}

impl<'a> Patches<'a> {
    /// With `sums_tokens`, it also keeps [each patch's sum](Patches::token_sums).
    pub fn new(layer: &'a Layer<'a>, groups: usize, kernel: &KernelSpec, sums_tokens: bool) -> Self {
        let (x, form, [down, across]) = (&layer.x, kernel.activations, layer.slides);
        let channels = x.sizes.channels / groups;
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

        let row_bytes = form.bytes((down.taps * across.taps * channels).min(PACKED_SEGMENT));
        let stride = staged_stride(row_bytes);
        let tokens = whole_tiles(PATCH_BYTES / stride).min(task_tokens);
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
        // The fewer the features, the more pixels are finished together, and turning them wants many.
        let task_features = match (layer.sink.y.has_contiguous_channels(), layer.is_pointwise()) {
            (true, _) => usize::MAX,
            (false, true) => 64,
            (false, false) => 128,
        };
        let capacity = Capacity { task_features, least_tokens: LEAST_TOKENS, task_tokens, tokens, bytes };
        Self { layer, groups, channels, form, capacity, stride, unstaged, token_sums, band }
    }

    /// The sums of the patches that a task has gathered in this workspace.
    pub fn token_sums(&self, workspace: *const u8) -> Option<TokenSums> {
        let sums = workspace.wrapping_add(self.token_sums?).cast();
        Some(TokenSums { sums, len: self.capacity.task_tokens })
    }

    /// The image and the group that a task reads, or its band of them.
    unsafe fn source(&self, wanted: &Wanted<'_>) -> Images {
        let [down, across] = self.layer.slides;
        let x = self.layer.x.from(wanted.item / self.groups, wanted.item % self.groups * self.channels);
        let Some(band) = self.band else { return x };
        let rows = wanted.task.start / across.output..wanted.task.end.div_ceil(across.output);
        let area = [down.reach(&rows), if down.output == 1 { across.reach(wanted.task) } else { 0..across.input }];
        let band = x.slab(wanted.workspace.wrapping_add(band), x.data, &area, self.channels);
        if wanted.is_new {
            // SAFETY: the workspace has room for the band of any task.
            unsafe { x.copy_to(self.layer.sink.finisher.engine, &band, &area) };
        }
        band
    }

    /// Writes a row for each of an area's pixels.
    unsafe fn gather(&self, x: &Images, area: Area, depth: &Range<usize>, rows: *mut u8) {
        let slides @ [down, across] = self.layer.slides;
        let (top, left, stride) = (area[0].start, area[1].start, self.stride as isize);
        let input = x.steps([down.stride, across.stride]);
        let output = Strides { row: stride * area[1].len() as isize, col: stride };
        for spans in slide::rectangles(slides, area) {
            let from = x.at(0, 0, spans.each_ref().map(|span| span.first_input));
            let to = rows.wrapping_offset(output.offset(spans[0].outputs.start - top, spans[1].outputs.start - left));
            for line in slide::lines(&spans, (from, to), [input, output]) {
                // SAFETY: the line lies within the area.
                unsafe { self.gather_line(x, &spans, depth, &line) };
            }
        }
    }

    unsafe fn gather_line(&self, x: &Images, [rows, cols]: &[Span; 2], depth: &Range<usize>, line: &Line) {
        let ([down, across], size) = (self.layer.slides, x.data.size());
        let taps = x.steps([down.dilation, across.dilation]);
        let is_dense = taps.col == x.channel_stride.wrapping_mul(self.channels as isize);
        let taps_in_run = if is_dense { cols.taps.len().max(1) } else { 1 };
        let place = |at: usize| line.output.0.wrapping_add((at - depth.start) * size);
        let pad = |gap: Range<usize>| {
            for patch in 0..if gap.is_empty() { 0 } else { line.pixels as isize } {
                // SAFETY: each of the line's rows has room for the depth. A float's padding is zero bytes.
                unsafe {
                    place(gap.start)
                        .offset(patch * line.output.1)
                        .write_bytes(self.layer.zero_point as u8, gap.len() * size)
                }
            }
        };

        let mut written = depth.start;
        for row in rows.taps.clone() {
            for col in cols.taps.clone().step_by(taps_in_run) {
                let start = (row * across.taps + col) * self.channels;
                let run = start.max(depth.start)..depth.end.min(start + taps_in_run * self.channels);
                if run.is_empty() {
                    continue;
                }
                pad(written..run.start);
                written = run.end;
                let tap = taps.offset(row - rows.taps.start, col - cols.taps.start);
                let from = line.input.0.wrapping_offset(tap + (run.start - start) as isize * x.channel_stride);
                let pass = Pass {
                    rows: line.pixels,
                    cols: run.len(),
                    input: Strides { row: line.input.1, col: x.channel_stride },
                    output: Strides { row: line.output.1, col: size as isize },
                    ..Pass::default()
                };
                // SAFETY: these taps of the line's patches lie within the image.
                unsafe { image::copy(self.layer.sink.finisher.engine, x.data, &pass, from, place(run.start)) };
            }
        }
        pad(written..depth.end);
    }

    /// Adds up gathered bytes if that is needed, and brings them into the kernel's form.
    unsafe fn stage_bytes(&self, wanted: &Wanted<'_>, rows: *mut u8) {
        let (data, depth, shift) = (self.layer.x.data, wanted.depth.len(), self.form.shift(self.layer.x.data));
        let padded = depth.next_multiple_of(BYTE_RUN);
        // SAFETY: the workspace has a padded row for each token in both places, and a sum for each.
        unsafe {
            for (index, token) in wanted.tokens.clone().enumerate() {
                let row = rows.add(index * self.stride);
                row.add(depth).write_bytes(-shift as u8, padded - depth);
                if let Some(TokenSums { sums, len }) = self.token_sums(wanted.workspace) {
                    let sum = sums.add(token % len).cast_mut();
                    let before = if wanted.depth.start > 0 { sum.read() } else { 0 };
                    sum.write(before + byte_sum(row, 1, depth, data, shift));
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

impl Gather for Patches<'_> {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    unsafe fn rows(&self, wanted: &Wanted<'_>) -> (*const u8, isize) {
        assert!(wanted.task.len() <= self.capacity.task_tokens && wanted.tokens.len() <= self.capacity.tokens);
        // SAFETY: the tokens are within the capacity, which the workspace has room for.
        unsafe {
            let x = self.source(wanted);
            if self.layer.is_pointwise() && self.form == Form::F32 && x.has_contiguous_channels() && x.has_even_pixels()
            {
                return (x.at(0, wanted.depth.start, [0, wanted.tokens.start]), x.pixel_strides.col);
            }
            let rows = wanted.workspace.add(self.unstaged.unwrap_or(0));
            let mut next = rows;
            for area in slide::areas(wanted.tokens.clone(), self.layer.slides[1].output) {
                let pixels = area[0].len() * area[1].len();
                self.gather(&x, area, wanted.depth, next);
                next = next.add(pixels * self.stride);
            }
            if x.data.is_byte() {
                self.stage_bytes(wanted, rows);
            }
            (wanted.workspace, self.stride as isize)
        }
    }
}
