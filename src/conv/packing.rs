//! How filters are laid out. It follows from their sizes alone, so they serve any engine, and plans need no weights.
//!
//! Saved filters are read by these rules, so a change to them needs a new version of the record.

use super::image::{CHANNEL, COL, Image, LINE};
use crate::numerics::windows;
use crate::pack::PackedWeights;
use crate::types::{Block, Format, Layout, Order};
use crate::view::WeightShape;

/// The filters of a panel.
pub(super) const PANEL: usize = Block::PANEL;
/// The matrices of Winograd's F(2 x 2, 3 x 3).
pub(super) const MATRICES: usize = 16;

/// The sizes of filters.
#[derive(Clone, Copy, Debug)]
pub(super) struct FilterDims {
    pub taps: [usize; 2],
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
}

impl FilterDims {
    /// Whether depthwise filters are also packed as dense ones. Those have several outputs for each input, and so few
    /// taps that repeating the input may take longer than a product with empty lanes.
    fn is_also_dense(&self) -> bool {
        const TAPS_PER_OUTPUT: usize = 5;
        self.outputs > 1 && self.taps[0] * self.taps[1] <= TAPS_PER_OUTPUT * self.outputs
    }

    /// How many groups had best become one whose other weights are 0, to fill vectors and words. Only integers can,
    /// since an infinite input would spoil the other groups.
    fn merged_groups(&self, word: usize) -> usize {
        /// Deeper filters fill their words, and merging them would only crowd the cache.
        const DEEPEST: usize = 4096;
        let depth = self.taps[0] * self.taps[1] * self.inputs;
        let fits = |&merged: &usize| self.groups.is_multiple_of(merged) && depth <= DEEPEST / merged;
        let work = |&merged: &usize| {
            self.groups / merged * (merged * self.outputs).div_ceil(PANEL) * (merged * self.inputs).div_ceil(word)
        };
        (1..=PANEL).rev().filter(fits).min_by_key(work).unwrap_or(1)
    }
}

/// What the features and the depths of dense filters are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrangement {
    /// A feature for each filter, and a depth for each tap and input channel.
    Windows,
    /// A product for each of a group's Winograd matrices in turn, with a depth for each input channel.
    Winograd,
    /// For col2im: a feature for each tap and filter, and a depth for each input channel.
    Columns,
}

/// The forms in which some taps of all filters are kept. There is at least one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packing {
    /// As the weights of a product for each group.
    pub groups: Option<Groups>,
    /// The same again for bytes, with each run of taps starting a word, if those do not. The routine that sums whole
    /// windows needs that, while a GEMM would only multiply the gaps.
    pub in_words: Option<Groups>,
    /// What the weights of those products are.
    pub arrangement: Arrangement,
    /// As a row of `f32`s for each tap, with one for each output channel.
    pub is_depthwise: bool,
}

impl Packing {
    /// For `taps` of the filters' own, as a phase of a transposed convolution has.
    pub fn of_floats(dims: &FilterDims, taps: [usize; 2]) -> Self {
        let FilterDims { groups, inputs, outputs, .. } = *dims;
        let (spacing, is_depthwise) = (Spacing::new(inputs, taps[1], 1, true), windows::is_depthwise(inputs, outputs));
        let layout = match windows::has_few_filters(inputs, outputs) {
            true => Layout { format: Format::F32, order: Order::Rows },
            false => Layout::panels(Format::F32),
        };
        let groups = (!is_depthwise || dims.is_also_dense()).then(|| {
            let weights = WeightShape::packed(layout, layout.block(), outputs, spacing.depth(taps));
            Groups { count: groups, weights, spacing, has_zero_points: false }
        });
        Self { groups, in_words: None, arrangement: Arrangement::Windows, is_depthwise }
    }

    pub fn of_transforms(dims: &FilterDims) -> Self {
        Self { arrangement: Arrangement::Winograd, ..Self::of_floats(dims, [1, 1]) }
    }

    pub fn of_columns(&FilterDims { taps: [rows, cols], groups, inputs, outputs }: &FilterDims) -> Self {
        let (layout, spacing) = (Layout::panels(Format::F32), Spacing::new(inputs, 1, 1, true));
        let weights = WeightShape::packed(layout, layout.block(), rows * cols * outputs, inputs);
        let groups = Some(Groups { count: groups, weights, spacing, has_zero_points: false });
        Self { groups, in_words: None, arrangement: Arrangement::Columns, is_depthwise: false }
    }

    /// `is_dilated` is about the taps of a row.
    pub fn of_integers(dims: &FilterDims, has_zero_points: bool, is_dilated: bool) -> Self {
        let FilterDims { taps, inputs, outputs, .. } = *dims;
        let is_depthwise = windows::is_depthwise(inputs, outputs) && windows::is_exact_in_f32(taps[0] * taps[1]);
        let in_words_of = |word: usize| {
            let (merged, layout) = (dims.merged_groups(word), Layout::panels(Format::I8));
            let count = dims.groups / merged;
            let spacing = Spacing::new(merged * inputs, taps[1], word, count == 1 && !is_dilated);
            let weights = WeightShape::packed(layout, PackedWeights::I8_BLOCK, merged * outputs, spacing.depth(taps));
            Groups { count, weights, spacing, has_zero_points }
        };
        let groups = (!is_depthwise || dims.is_also_dense()).then(|| in_words_of(1));
        // That routine knows no zero points.
        let in_words = groups.filter(|_| !has_zero_points).map(|_| in_words_of(size_of::<i32>()));
        Self {
            groups,
            in_words: in_words.filter(|_| in_words != groups),
            arrangement: Arrangement::Windows,
            is_depthwise,
        }
    }

    /// The matrices of a bank of this many taps, for all groups together: dense, in words, and depthwise.
    #[cfg(feature = "saved")]
    pub fn shapes(&self, dims: &FilterDims, [rows, cols]: [usize; 2]) -> [Option<WeightShape>; 3] {
        let products = if self.arrangement == Arrangement::Winograd { MATRICES } else { 1 };
        let dense =
            |groups: Groups| WeightShape { features: groups.count * products * groups.pitch(), ..groups.weights };
        let layout = Layout { format: Format::F32, order: Order::Rows };
        let depthwise =
            WeightShape::packed(layout, layout.block(), rows * cols, depthwise_row(dims.groups * dims.outputs));
        [self.groups.map(dense), self.in_words.map(dense), self.is_depthwise.then_some(depthwise)]
    }
}

/// The length of a depthwise tap's row, which is whole vectors.
pub(super) fn depthwise_row(channels: usize) -> usize {
    channels.next_multiple_of(LINE)
}

/// Dense filters. Narrow groups of integers may have been merged, so these can be fewer than the caller's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Groups {
    pub count: usize,
    /// Of one group: a feature for each filter.
    pub weights: WeightShape,
    pub spacing: Spacing,
    /// Whether integers have any, once they are stored as `i8`.
    pub has_zero_points: bool,
}

impl Groups {
    /// Of one group.
    pub fn filters(&self) -> usize {
        self.weights.features
    }

    /// From one group's first filter to the next's. Each starts a panel.
    pub fn pitch(&self) -> usize {
        if self.weights.layout.order == Order::Rows { self.filters() } else { self.filters().next_multiple_of(PANEL) }
    }

    /// Of all groups.
    pub fn bytes(&self) -> usize {
        (self.weights.strides.row as usize).saturating_mul(self.count * self.pitch())
    }
}

/// Where a filter's taps lie in its depth. Any gaps between them hold zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Spacing {
    /// The input channels of one group, which are innermost.
    pub channels: usize,
    /// From one tap of a row to the next.
    pub tap: usize,
    /// From one row of taps to the next.
    pub row: usize,
}

impl Spacing {
    /// Each row starts a word. So does each tap, unless those of a row are `joined`.
    fn new(channels: usize, cols: usize, word: usize, joined: bool) -> Self {
        let tap = if joined { channels } else { channels.next_multiple_of(word) };
        Self { channels, tap, row: (cols * tap).next_multiple_of(word) }
    }

    /// Whether rows of this many taps have any gaps.
    pub fn has_gaps(&self, cols: usize) -> bool {
        self.row != cols * self.channels
    }

    /// Whether the taps of a row are one run, both here and in an image.
    pub fn joins_taps(&self, x: &Image<'_>, dilation: usize) -> bool {
        (self.tap, dilation) == (self.channels, 1)
            && x.strides[COL] == x.strides[CHANNEL].wrapping_mul(self.tap as isize)
    }

    /// The depth at which a tap starts.
    pub fn start(&self, [row, col]: [usize; 2]) -> usize {
        row * self.row + col * self.tap
    }

    /// The depth of a filter with this many taps.
    fn depth(&self, taps: [usize; 2]) -> usize {
        self.start(taps.map(|count| count - 1)) + self.channels
    }
}
