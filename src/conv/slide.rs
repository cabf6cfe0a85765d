//! Where windows lie along one axis, and which of their taps the padding takes.

use core::iter;
use core::ops::Range;

pub(super) use crate::inventory::Slide;
use crate::inventory::steps_within;

/// Rows and columns of pixels.
pub(super) type Area = [Range<usize>; 2];

/// Outputs whose windows have the same taps within the input.
#[derive(Clone)]
pub(super) struct Span {
    pub outputs: Range<usize>,
    pub taps: Range<usize>,
    /// The input under the first of those taps of the first window, if there are any.
    pub first_input: usize,
}

impl Slide {
    /// Windows that read nothing.
    pub(super) fn without_taps(output: usize) -> Self {
        Self { input: 0, output, taps: 0, stride: 1, dilation: 1, before: 0 }
    }

    /// Whether each output reads just the input in its own place.
    pub(super) fn is_identity(&self) -> bool {
        (self.taps, self.before, self.input) == (1, 0, self.output) && (self.stride == 1 || self.output == 1)
    }

    /// Whether the padding takes no tap of any window.
    pub(super) fn has_whole_windows(&self) -> bool {
        [0, self.output - 1].into_iter().all(|output| self.taps_of(output).len() == self.taps)
    }

    /// The slide of just some outputs.
    pub(super) fn part(&self, outputs: &Range<usize>) -> Self {
        Self { output: outputs.len(), before: -self.start(outputs.start), ..*self }
    }

    /// The slide of just some outputs, over just some inputs, which must have all that their windows read.
    pub(super) fn over(&self, outputs: &Range<usize>, inputs: &Range<usize>) -> Self {
        Self { input: inputs.len(), before: inputs.start as isize - self.start(outputs.start), ..self.part(outputs) }
    }

    /// The slide of just some taps, over just the inputs that they read. Also those inputs.
    pub(super) fn of_taps(&self, taps: &Range<usize>) -> (Self, Range<usize>) {
        let slide = Self { taps: taps.len(), before: self.before - (taps.start * self.dilation) as isize, ..*self };
        let reach = slide.reach(&(0..self.output));
        (slide.over(&(0..self.output), &reach), reach)
    }

    /// The slide, with no dilation, of one of its [phases](Slide::phases) over just the inputs that it reads. Also the
    /// first of those, which are a dilation apart.
    #[inline(never)]
    pub(super) fn phase(&self, phase: usize, (phases, stride): (usize, usize)) -> (Self, usize) {
        let (start, dilation) = (self.start(phase), self.dilation as isize);
        let (before, first) = (-start.div_euclid(dilation), start.rem_euclid(dilation));
        let input = steps_within(self.input as isize - first, self.dilation, self.input);
        let output = steps_within((self.output - phase) as isize, phases, self.output);
        (Self { input, output, taps: self.taps, stride, dilation: 1, before }, self.input.min(first as usize))
    }

    /// The outputs whose windows have this tap within the input.
    pub(super) fn outputs_of(&self, tap: usize) -> Range<usize> {
        let first = (tap * self.dilation) as isize - self.before;
        let within = |place: isize| steps_within(place - first, self.stride, self.output);
        within(0)..within(self.input as isize)
    }

    /// The outputs whose windows lose no tap to the padding. There must be a tap.
    pub(super) fn whole_windows(&self) -> Range<usize> {
        let first = self.outputs_of(0).start;
        first..first.max(self.outputs_of(self.taps - 1).end)
    }

    /// The outputs whose windows, with no dilation, cover any of these inputs.
    pub(super) fn windows_over(&self, inputs: &Range<usize>) -> Range<usize> {
        let starting_before = |place: isize| steps_within(place + self.before, self.stride, self.output);
        starting_before((inputs.start + 1) as isize - self.taps as isize)..starting_before(inputs.end as isize)
    }

    /// The input under a tap, which must lie within it.
    pub(super) fn input_of(&self, output: usize, tap: usize) -> usize {
        (self.start(output) + (tap * self.dilation) as isize) as usize
    }

    /// Cuts outputs into those whose windows are whole, and single ones at the edges.
    pub(super) fn spans(self, mut outputs: Range<usize>) -> impl Iterator<Item = Span> {
        iter::from_fn(move || {
            let first = outputs.clone().next()?;
            let (taps, start) = (self.taps_of(first), self.start(first));
            outputs.start = match taps.len() {
                whole if whole == self.taps => {
                    outputs.end.min(first + 1 + (self.input - self.extent() - start as usize) / self.stride)
                }
                _ => first + 1,
            };
            let first_input = if taps.is_empty() { 0 } else { self.input_of(first, taps.start) };
            Some(Span { outputs: first..outputs.start, taps, first_input })
        })
    }

    /// The inputs that the windows of some outputs cover. There must be at least one output.
    pub(super) fn reach(&self, outputs: &Range<usize>) -> Range<usize> {
        let within = |place: isize| place.clamp(0, self.input as isize) as usize;
        within(self.start(outputs.start))..within(self.start(outputs.end - 1) + self.extent() as isize)
    }

    /// The longest [reach](Slide::reach) of this many outputs.
    pub(super) fn longest_reach(&self, outputs: usize) -> usize {
        self.input.min((outputs.clamp(1, self.output) - 1) * self.stride + self.extent())
    }
}

/// The number of an output's taps that lie within the input. Those of padded windows may be too many for an integer.
pub(super) fn taps_within([down, across]: &[Slide; 2], [row, col]: [usize; 2]) -> f64 {
    down.taps_of(row).len() as f64 * across.taps_of(col).len() as f64
}

/// Cuts a run of pixels, counted row by row, into the end of a row, whole rows, and the start of a row.
pub(super) fn areas(mut pixels: Range<usize>, width: usize) -> impl Iterator<Item = Area> {
    iter::from_fn(move || {
        let first = pixels.clone().next()?;
        let (row, col) = (first / width, first % width);
        let area = match pixels.len() / width {
            rows @ 1.. if col == 0 => [row..row + rows, 0..width],
            _ => [row..row + 1, col..width.min(col + pixels.len())],
        };
        pixels.start += area[0].len() * area[1].len();
        Some(area)
    })
}

/// The inputs that the windows of an area cover.
pub(super) fn reach([down, across]: &[Slide; 2], [rows, cols]: &Area) -> Area {
    [down.reach(rows), across.reach(cols)]
}

/// The slides of an area over some inputs, which must have all of its [`reach`].
pub(super) fn over([down, across]: &[Slide; 2], [rows, cols]: &Area, inputs: &Area) -> [Slide; 2] {
    [down.over(rows, &inputs[0]), across.over(cols, &inputs[1])]
}

/// The most pixels that the windows of an area of this size cover. It saturates.
pub(super) fn largest_reach([down, across]: &[Slide; 2], [rows, cols]: [usize; 2]) -> usize {
    down.longest_reach(rows).saturating_mul(across.longest_reach(cols))
}
