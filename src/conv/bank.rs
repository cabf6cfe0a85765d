//! Packs some taps of all filters, in the order that their kernels read.

use alloc::vec::Vec;

use super::packing::{Arrangement, FilterDims, Groups, MATRICES, Packing, depthwise_row};
use super::phases::Taps;
use crate::buffer::zeros;
use crate::pack::{PackedWeights, read_piece};
use crate::types::{Array, DataType, Element, IntegerTerms, Order, Quantization, Result};
use crate::view::{MatRef, Raw, RawMatrix, RawWeights};

/// The caller's weights, and the taps to take of them.
pub(super) struct Source<'a> {
    /// Rows, columns, the channels of one group on one side, and those of all groups on the other.
    pub weights: Raw<'a, 4>,
    pub dims: &'a FilterDims,
    /// Whether the channels of all groups are the inputs, and not the outputs.
    pub is_transposed: bool,
    pub taps: [Taps; 2],
}

impl Source<'_> {
    /// Visits one output channel's weights, each with its place among the taps and its input channel.
    #[inline]
    fn for_each_weight<T: Element>(&self, channel: usize, mut visit: impl FnMut([usize; 2], usize, T)) {
        self.for_each_tap(channel, T::TYPE, |tap, weights| {
            (0..weights.cols()).for_each(|input| visit(tap, input, weights.get([0, input])));
        });
    }

    /// The same a tap at a time, with a row of its weights.
    #[inline]
    fn for_each_tap(&self, channel: usize, data: DataType, mut visit: impl FnMut([usize; 2], RawMatrix<'_>)) {
        let (FilterDims { inputs, outputs, .. }, weights) = (*self.dims, self.weights.cast(data));
        let filter = match self.is_transposed {
            true => weights.slice(2, channel % outputs..outputs).slice(3, channel / outputs * inputs..weights.dims[3]),
            false => weights.slice(3, channel..channel + 1).axes([0, 1, 3, 2]),
        };
        for (down, row) in self.taps[0].iter().enumerate() {
            for (across, col) in self.taps[1].iter().enumerate() {
                visit(
                    [down, across],
                    filter.slice(0, row..row + 1).slice(1, col..col + 1).last_axes().block(0..1, 0..inputs),
                );
            }
        }
    }

    fn channels(&self) -> usize {
        self.dims.groups * self.dims.outputs
    }

    /// All filters as the rows of a matrix. `gap` gives what an output channel has between its weights.
    fn matrix<T: Element>(&self, groups: &Groups, gap: impl Fn(usize) -> T) -> Result<Vec<T>> {
        let (depth, filters) = (groups.weights.depth, groups.filters());
        let mut rows = zeros::<T>((groups.count * groups.pitch()).saturating_mul(depth))?;
        for channel in 0..self.channels() {
            let row = &mut rows[(channel / filters * groups.pitch() + channel % filters) * depth..][..depth];
            row.fill(gap(channel));
            // The groups that were merged each have their own inputs.
            let own = &mut row[channel % filters / self.dims.outputs * self.dims.inputs..];
            self.for_each_tap(channel, T::TYPE, |tap, weights| {
                read_piece(weights, 0, 0, &mut own[groups.spacing.start(tap)..][..weights.cols()]);
            });
        }
        Ok(rows)
    }

    /// The same for Winograd's matrices of 3 x 3 filters. Each weight is rounded once.
    fn transforms(&self, groups: &Groups) -> Result<Vec<f32>> {
        let (FilterDims { inputs, outputs, .. }, pitch) = (*self.dims, groups.pitch());
        let mut rows = zeros::<f32>((groups.count * MATRICES).saturating_mul(pitch * inputs))?;
        let mut filter = zeros::<[[f64; 3]; 3]>(inputs)?;
        let spread = |[a, b, c]: [f64; 3]| [a, (a + b + c) / 2.0, (a - b + c) / 2.0, c];
        for channel in 0..self.channels() {
            self.for_each_weight(channel, |[row, col], input, weight: f32| filter[input][row][col] = weight.into());
            for (input, taps) in filter.iter().enumerate() {
                let across = taps.map(spread);
                for col in 0..4 {
                    for (row, weight) in spread(across.map(|taps| taps[col])).into_iter().enumerate() {
                        let matrix = channel / outputs * MATRICES + 4 * row + col;
                        rows[(matrix * pitch + channel % outputs) * inputs + input] = weight as f32;
                    }
                }
            }
        }
        Ok(rows)
    }

    /// The same with a row for each tap and filter.
    fn columns(&self, groups: &Groups) -> Result<Vec<f32>> {
        let FilterDims { taps: [_, cols], inputs, outputs, .. } = *self.dims;
        let mut rows = zeros::<f32>((groups.count * groups.pitch()).saturating_mul(inputs))?;
        for channel in 0..self.channels() {
            let first = channel / outputs * groups.pitch() + channel % outputs;
            self.for_each_weight(channel, |[row, col], input, weight| {
                rows[(first + (row * cols + col) * outputs) * inputs + input] = weight;
            });
        }
        Ok(rows)
    }

    /// `value` is given an output channel and one of its weights.
    fn depthwise<T: Element>(&self, value: impl Fn(usize, T) -> f32) -> Result<PackedWeights> {
        let ([rows, cols], width) = (self.taps.map(|taps| taps.len), depthwise_row(self.channels()));
        let mut taps = zeros::<f32>((rows * cols).saturating_mul(width))?;
        for channel in 0..self.channels() {
            self.for_each_weight(channel, |[row, col], _, weight| {
                taps[(row * cols + col) * width + channel] = value(channel, weight);
            });
        }
        PackedWeights::portable(MatRef::row_major(&taps, rows * cols, width)?, Order::Rows)
    }
}

/// The weights in each form of a [`Packing`].
pub(super) struct Bank {
    dense: Option<PackedWeights>,
    in_words: Option<PackedWeights>,
    depthwise: Option<PackedWeights>,
}

impl Bank {
    pub fn of_floats(source: &Source<'_>, packing: &Packing) -> Result<Self> {
        let dense = |groups: &Groups| {
            let rows = match packing.arrangement {
                Arrangement::Windows => source.matrix(groups, |_| 0.0)?,
                Arrangement::Winograd => source.transforms(groups)?,
                Arrangement::Columns => source.columns(groups)?,
            };
            let (depth, order) = (groups.weights.depth, groups.weights.layout.order);
            PackedWeights::portable(MatRef::row_major(&rows, rows.len() / depth, depth)?, order)
        };
        Ok(Self {
            dense: packing.groups.as_ref().map(dense).transpose()?,
            in_words: None,
            depthwise: packing.is_depthwise.then(|| source.depthwise(|_, weight: f32| weight)).transpose()?,
        })
    }

    /// Also gives the terms of all groups together. The quantisation must have been checked, and have this reach.
    pub fn of_integers(
        source: &Source<'_>,
        packing: &Packing,
        (quantization, reach): (Quantization<'_>, usize),
    ) -> Result<(Self, IntegerTerms)> {
        // Weights are stored as `i8`.
        let (flip, shift) = if source.weights.data == DataType::U8 { (i8::MIN, -128) } else { (0, 0) };
        let zero_point = |channel: usize| quantization.zero_point(channel) + shift;
        let centred = |channel, weight: i8| (i32::from(weight ^ flip) - zero_point(channel)) as f32;
        let depthwise = packing.is_depthwise.then(|| source.depthwise(centred)).transpose()?;
        let scales = quantization.scales.to_vec().into();
        let mut terms = IntegerTerms { scales, zero_points: Array::default(), sums: Array::default(), reach };
        let Some(groups) = &packing.groups else { return Ok((Self { dense: None, in_words: None, depthwise }, terms)) };

        let (depth, filters) = (groups.weights.depth, groups.filters());
        let pack = |groups: &Groups| {
            let (mut rows, depth) =
                (source.matrix(groups, |channel| zero_point(channel) as i8 ^ flip)?, groups.weights.depth);
            // The rows that only fill a group's last panel stay 0.
            for group in rows.chunks_mut(groups.pitch() * depth).filter(|_| flip != 0) {
                group[..groups.filters() * depth].iter_mut().for_each(|weight| *weight ^= flip);
            }
            PackedWeights::from_integers(MatRef::row_major(&rows, rows.len() / depth, depth)?, Quantization::NONE)
        };
        let (dense, in_words) = (pack(groups)?, packing.in_words.as_ref().map(pack).transpose()?);
        let sums = dense.integer().map_or(&[][..], |terms| &terms.sums);
        let sum = |channel: usize| {
            let stored = sums[channel / filters * groups.pitch() + channel % filters];
            stored.wrapping_sub(zero_point(channel).wrapping_mul(depth as i32))
        };
        terms.sums = Vec::from_iter((0..source.channels()).map(sum)).into();
        if groups.has_zero_points {
            terms.zero_points = Vec::from_iter((0..source.channels()).map(zero_point)).into();
        }
        Ok((Self { dense: Some(dense), in_words, depthwise }, terms))
    }

    /// The dense weights of all groups.
    #[inline]
    pub fn dense(&self) -> RawWeights<'_> {
        self.dense.as_ref().expect("a plan reads only forms that were packed").raw()
    }

    /// The same with each run of taps starting a word.
    #[inline]
    pub fn in_words(&self) -> RawWeights<'_> {
        self.in_words.as_ref().map_or_else(|| self.dense(), PackedWeights::raw)
    }

    /// A feature for each tap, and a depth for each output channel.
    #[inline]
    pub fn depthwise(&self) -> RawWeights<'_> {
        self.depthwise.as_ref().expect("a plan reads only forms that were packed").raw()
    }

    /// The forms that it has.
    pub fn matrices(&self) -> impl Iterator<Item = &PackedWeights> {
        self.dense.iter().chain(&self.in_words).chain(&self.depthwise)
    }

    pub fn bytes(&self) -> usize {
        self.matrices().map(PackedWeights::bytes).sum()
    }

    /// Makes each form that is present, in the order of [`Bank::matrices`].
    #[cfg(feature = "saved")]
    pub fn of_forms<T>(forms: [Option<T>; 3], mut make: impl FnMut(T) -> Result<PackedWeights>) -> Result<Self> {
        let [dense, in_words, depthwise] = forms.map(|form| form.map(&mut make).transpose());
        Ok(Self { dense: dense?, in_words: in_words?, depthwise: depthwise? })
    }

    #[cfg(feature = "saved")]
    pub fn to_huge_pages(&self) -> Result<Self> {
        Self::of_forms([&self.dense, &self.in_words, &self.depthwise].map(Option::as_ref), PackedWeights::to_huge_pages)
    }
}
