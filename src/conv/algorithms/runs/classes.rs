//! Classes of pixels whose windows lose the same taps to the padding, and whether they are worth telling apart.

use core::ops::Range;

use crate::conv::slide::Slide;
use crate::tuning::count;

/// How windows move along one axis, with only some of the filters' taps.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub slide: Slide,
    /// The first of the filters' taps that the slide has.
    pub first_tap: usize,
    /// Whether windows read the padding. If not, those at the edges have classes of their own.
    pub is_padded: bool,
    /// Whether they need not read it.
    may_skip: bool,
}

/// What the parts of a layer cost, in cycles.
pub(super) struct Costs {
    /// One tap of one pixel.
    pub tap: f64,
    /// In pixels: what the last tile of a class sums in vain, and the least that a class costs.
    pub spare_pixels: f64,
    pub least_pixels: f64,
    pub class: f64,
    /// Copying the input, if only the padding calls for that.
    pub band: f64,
    /// Whether rows of taps are summed apart anyway.
    pub is_segmented: bool,
}

impl Axis {
    /// It has one class. If it may skip, it leaves out the taps that never leave the padding.
    pub fn new(slide: Slide, may_skip: bool) -> Self {
        let (first, last) = (slide.taps_of(0), slide.taps_of(slide.output - 1));
        let mut this = Self { slide, first_tap: 0, is_padded: first.start > 0 || last.end < slide.taps, may_skip };
        if may_skip && last.start < first.end {
            this = this.narrowed(last.start..first.end);
            this.is_padded = first != last;
        }
        this
    }

    /// The same without any but these of the filters' taps.
    pub fn narrowed(mut self, taps: Range<usize>) -> Self {
        let skipped = taps.start.saturating_sub(self.first_tap);
        self.slide.taps = self.slide.taps.min(taps.end.saturating_sub(self.first_tap)).saturating_sub(skipped);
        self.slide.before -= (skipped * self.slide.dilation) as isize;
        Self { first_tap: self.first_tap + skipped, ..self }
    }

    /// The inputs that this many outputs cover, padding included.
    pub fn extent(&self, outputs: usize) -> usize {
        (outputs - 1) * self.slide.stride + self.slide.extent()
    }

    /// Cuts outputs into classes, each with its taps.
    pub fn classes(&self, mut outputs: Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> {
        core::iter::from_fn(move || {
            let (end, taps) = (!outputs.is_empty()).then(|| self.first_class(&outputs))?;
            Some([core::mem::replace(&mut outputs.start, end)..end, taps])
        })
    }

    /// Where it ends, and its taps.
    fn first_class(&self, outputs: &Range<usize>) -> (usize, Range<usize>) {
        if self.is_padded || self.slide.taps == 0 {
            return (outputs.end, 0..self.slide.taps);
        }
        let taps = self.slide.taps_of(outputs.start);
        let gains = if taps.start > 0 { self.slide.outputs_of(taps.start - 1).start } else { outputs.end };
        let loses = if taps.end > 0 { self.slide.outputs_of(taps.end - 1).end } else { outputs.end };
        (outputs.end.min(gains).min(loses), taps)
    }

    /// For all outputs in blocks of this many: the classes, the taps of those, and the taps of all outputs.
    #[inline(never)]
    fn census(&self, block: usize) -> [f64; 3] {
        let seams = (self.slide.output - 1) / block;
        let mut counts = [seams, seams * self.slide.taps, 0];
        for [outputs, taps] in self.classes(0..self.slide.output) {
            counts = [counts[0] + 1, counts[1] + taps.len(), counts[2] + outputs.len() * taps.len()];
        }
        counts.map(count)
    }
}

/// Skips the padding along the axes where that saves more than their classes cost, for blocks of these pixels.
pub(super) fn skip_padding(axes: &mut [Axis; 2], block: [usize; 2], costs: &Costs) {
    let mut ways = [[(false, [0.0; 3]); 2]; 2];
    for axis in 0..2 {
        let skipping = Axis { is_padded: axes[axis].is_padded && !axes[axis].may_skip, ..axes[axis] };
        ways[axis] = [axes[axis], skipping].map(|way| (way.is_padded, way.census(block[axis])));
    }
    if costs.is_segmented {
        let [(_, whole), (_, skipping)] = &mut ways[0];
        (skipping[0], skipping[1]) = (whole[0], whole[1]);
    }
    let mut least = f64::INFINITY;
    for (pads_rows, rows) in ways[0] {
        for (pads_cols, cols) in ways[1] {
            let [classes, class_taps, taps] = [0, 1, 2].map(|kind| rows[kind] * cols[kind]);
            let band = if pads_rows || pads_cols { costs.band } else { 0.0 };
            let billed = (taps + costs.spare_pixels * class_taps).max(costs.least_pixels * class_taps);
            let cost = billed * costs.tap + classes * costs.class + band;
            if cost < least {
                (least, axes[0].is_padded, axes[1].is_padded) = (cost, pads_rows, pads_cols);
            }
        }
    }
}
