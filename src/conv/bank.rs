//! Some taps of all filters, in the order that their kernels read.

use alloc::vec;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Range;

use super::channelwise::LINE;
use super::groups::{Groups, PANEL, Spacing};
use super::{Channels, runs, winograd};
use crate::buffer::{self, Buffer};
use crate::pack::IntegerTerms;
use crate::{DataType, Element, Engine, Error, MatRef, PackedWeights, Quantization, Result, TensorRef, Weight};

/// From this many filters on one channel, their product fills its vectors.
const DENSE_MULTIPLIER: usize = 8;
/// With [a routine](has_routine), fewer do too if they have so few taps that repeating their input would take longer.
const TAPS_PER_MULTIPLE: usize = 5;
/// So few filters, on more than a vector of channels, may be packed as rows, which fill their vectors but need im2col.
const ROW_FILTERS: usize = 4;
/// Deeper filters fill their words, and merging them would only crowd the cache.
const MERGED_DEPTH: usize = 4096;
/// This many products of two bytes, each less its zero point, add up exactly in `f32`.
const EXACT_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

/// The taps that a bank has along one axis, in its order.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub first: usize,
    pub step: isize,
    pub len: usize,
}

impl Run {
    fn taps(self) -> impl Iterator<Item = usize> {
        (0..self.len as isize).map(move |index| self.first.wrapping_add_signed(index * self.step))
    }
}

type Taps = [Run; 2];

/// The caller's weights, checked.
pub(super) struct Source<'a, T> {
    pub rank: usize,
    pub taps: [usize; 2],
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    origin: *const T,
    /// From one group, output, input, row and column to the next.
    strides: [isize; 5],
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T: Weight> Source<'a, T> {
    /// The first dimension holds the outputs of all groups; or if `transposed`, their inputs.
    pub fn new(weights: &TensorRef<'a, T>, groups: usize, transposed: bool) -> Result<Self> {
        let axes @ [all, own, rows, cols] = Channels::First.axes(weights.axes.own())?;
        if axes.iter().any(|axis| axis.len == 0) {
            return Err(Error::InvalidArgument("filters have at least one channel and one tap"));
        }
        if !all.len.is_multiple_of(groups) {
            return Err(Error::UnevenGroups { channels: all.len, groups });
        }
        let shared = crate::view::Axis { len: all.len / groups, ..all };
        let (outputs, inputs) = if transposed { (own, shared) } else { (shared, own) };
        let group_stride = shared.stride.wrapping_mul(shared.len as isize);
        Ok(Self {
            rank: weights.axes.own().len() - 2,
            taps: [rows.len, cols.len],
            groups,
            inputs: inputs.len,
            outputs: outputs.len,
            origin: weights.origin().cast(),
            strides: [group_stride, outputs.stride, inputs.stride, rows.stride, cols.stride],
            borrow: PhantomData,
        })
    }

    pub fn all_taps(&self) -> Taps {
        self.taps.map(|len| Run { first: 0, step: 1, len })
    }

    fn is_depthwise(&self) -> bool {
        let is_small = self.taps[0] * self.taps[1] <= TAPS_PER_MULTIPLE * self.outputs;
        self.inputs == 1 && self.outputs < if is_small && has_routine(T::TYPE) { 2 } else { DENSE_MULTIPLIER }
    }

    /// One filter's weights at one tap.
    fn tap(&self, group: usize, output: usize, [row, col]: [usize; 2]) -> impl Iterator<Item = T> {
        assert!(group < self.groups && output < self.outputs && row < self.taps[0] && col < self.taps[1]);
        let place = [group, output, 0, row, col].into_iter().zip(self.strides);
        let first: isize = place.map(|(index, stride)| index as isize * stride).sum();
        // SAFETY: each index is within its dimension of a checked view.
        (0..self.inputs as isize).map(move |input| unsafe { *self.origin.offset(first + input * self.strides[2]) })
    }

    /// One filter's weights at these taps, with the input channels innermost.
    fn filter(&self, group: usize, output: usize, [rows, cols]: &Taps) -> impl Iterator<Item = T> {
        let taps = rows.taps().flat_map(move |row| cols.taps().map(move |col| [row, col]));
        taps.flat_map(move |tap| self.tap(group, output, tap))
    }

    /// The filters of some groups as the rows of a matrix. Each `merged` groups become one, which starts a
    /// panel. `value` is given an output channel and one of its weights, or none where it has none.
    fn matrix<V: Element>(
        &self,
        (groups, merged): (Range<usize>, usize),
        (taps, spacing): (&Taps, Spacing),
        value: impl Fn(usize, Option<T>) -> V,
    ) -> Result<Vec<V>> {
        let (depth, pitch) = (spacing.depth(taps.map(|run| run.len)), (merged * self.outputs).next_multiple_of(PANEL));
        let mut rows = buffer::zeros::<V>((groups.len() / merged).saturating_mul(pitch).saturating_mul(depth))?;
        for (index, group) in groups.enumerate() {
            for output in 0..self.outputs {
                let row = index / merged * pitch + index % merged * self.outputs + output;
                let (row, channel) = (&mut rows[row * depth..][..depth], group * self.outputs + output);
                row.fill(value(channel, None));
                for (down, tap_row) in taps[0].taps().enumerate() {
                    for (across, tap_col) in taps[1].taps().enumerate() {
                        let own = &mut row[spacing.start([down, across]) + index % merged * self.inputs..];
                        for (place, weight) in own.iter_mut().zip(self.tap(group, output, [tap_row, tap_col])) {
                            *place = value(channel, Some(weight));
                        }
                    }
                }
            }
        }
        Ok(rows)
    }

    /// How many groups had best become one whose other weights are 0, to fill vectors and words. Only integers can,
    /// since an infinite input would spoil the other groups.
    fn merged_groups(&self, word: usize) -> usize {
        let depth = self.taps[0] * self.taps[1] * self.inputs;
        let fits = |&merged: &usize| self.groups.is_multiple_of(merged) && merged * depth <= MERGED_DEPTH;
        let work = |&merged: &usize| {
            self.groups / merged * (merged * self.outputs).div_ceil(PANEL) * (merged * self.inputs).div_ceil(word)
        };
        (1..=PANEL).rev().filter(fits).min_by_key(work).unwrap_or(1)
    }

    /// `value` is given an output channel and one of its weights.
    fn depthwise(&self, taps: &Taps, value: impl Fn(usize, T) -> f32) -> Result<Bank> {
        let (channels, count) = (self.groups * self.outputs, taps[0].len * taps[1].len);
        let stride = channels.next_multiple_of(LINE).saturating_mul(size_of::<f32>());
        let mut weights = Buffer::new(stride.checked_mul(count).ok_or(Error::SizeOverflow)?)?;
        for channel in 0..channels {
            for (tap, weight) in self.filter(channel / self.outputs, channel % self.outputs, taps).enumerate() {
                // SAFETY: the buffer has a row of all channels for each tap.
                unsafe {
                    weights.as_mut_ptr().add(tap * stride).cast::<f32>().add(channel).write(value(channel, weight))
                };
            }
        }
        Ok(Bank::Depthwise { weights, stride })
    }
}

pub(super) enum Bank {
    /// The weights of each group's product.
    Dense(Groups),
    /// For each group, the transformed weights of each of Winograd's matrices in turn.
    Winograd(Vec<PackedWeights>),
    /// For each tap a row of `f32`s, one for each output channel. Rows are `stride` bytes apart.
    Depthwise { weights: Buffer, stride: usize },
}

impl Bank {
    pub fn of_floats(source: &Source<'_, f32>, taps: &Taps) -> Result<Self> {
        if source.is_depthwise() {
            return source.depthwise(taps, |_, weight| weight);
        }
        let (count, filters, spacing) =
            (source.groups, source.outputs, Spacing::new(source.inputs, taps[1].len, 1, true));
        let depth = spacing.depth(taps.map(|run| run.len));
        let pack = |groups: Range<usize>, rows: usize| {
            let matrix = source.matrix((groups, 1), (taps, spacing), |_, weight| weight.unwrap_or(0.0))?;
            PackedWeights::new(MatRef::row_major(&matrix[..rows * depth], rows, depth)?)
        };
        let packed = match filters <= ROW_FILTERS && source.inputs > LINE {
            true => (0..count).map(|group| pack(group..group + 1, filters)).collect::<Result<_>>()?,
            false => vec![pack(0..count, count * filters.next_multiple_of(PANEL))?],
        };
        Ok(Self::Dense(Groups { packed, count, filters, spacing }))
    }

    /// The filters must have 3 x 3 taps.
    pub fn of_transforms(source: &Source<'_, f32>) -> Result<Self> {
        let (inputs, padded) = (source.inputs, source.outputs.next_multiple_of(PANEL));
        let mut rows = buffer::zeros::<f32>(winograd::MATRICES * padded * inputs)?;
        let pack_group = |group| {
            for output in 0..source.outputs {
                let filter: Vec<_> = source.filter(group, output, &source.all_taps()).collect();
                for input in 0..inputs {
                    let taps = [0, 1, 2].map(|row| [0, 1, 2].map(|col| filter[(3 * row + col) * inputs + input]));
                    for (matrix, &weight) in winograd::transform(taps).as_flattened().iter().enumerate() {
                        rows[(matrix * padded + output) * inputs + input] = weight;
                    }
                }
            }
            PackedWeights::new(MatRef::row_major(&rows, winograd::MATRICES * padded, inputs)?)
        };
        (0..source.groups).map(pack_group).collect::<Result<_>>().map(Self::Winograd)
    }

    /// Also gives the terms of all groups together. The weights must be bytes. `is_dilated` is about the taps of a row.
    pub fn of_integers<T: Weight>(
        source: &Source<'_, T>,
        quantization: Quantization<'_>,
        is_dilated: bool,
    ) -> Result<(Self, IntegerTerms)> {
        let (taps, channels) = (source.all_taps(), source.groups * source.outputs);
        let reach = quantization.check(T::TYPE, channels)?;
        let mut terms =
            IntegerTerms { scales: quantization.scales.to_vec(), zero_points: Vec::new(), sums: Vec::new(), reach };
        if source.is_depthwise() && source.taps[0] * source.taps[1] <= EXACT_TAPS {
            let value = |channel, weight: T| (integer(weight) - quantization.zero_point(channel)) as f32;
            return Ok((source.depthwise(&taps, value)?, terms));
        }

        // Weights are stored as `i8`.
        let shift = if T::TYPE == DataType::U8 { -128 } else { 0 };
        let zero_point = |channel: usize| quantization.zero_point(channel) + shift;
        if (0..channels).any(|channel| zero_point(channel) != 0) {
            terms.zero_points = (0..channels).map(zero_point).collect();
        }
        let word = if terms.zero_points.is_empty() && has_routine(T::TYPE) { size_of::<i32>() } else { 1 };
        let merged = source.merged_groups(word);
        let (count, filters) = (source.groups / merged, merged * source.outputs);
        let spacing = Spacing::new(merged * source.inputs, taps[1].len, word, count == 1 && !is_dilated);
        let (depth, pitch) = (spacing.depth(source.taps), filters.next_multiple_of(PANEL));
        let value = |channel, weight: Option<T>| weight.map_or(zero_point(channel), |own| integer(own) + shift) as i8;
        let matrix = source.matrix((0..source.groups, merged), (&taps, spacing), value)?;
        let packed =
            PackedWeights::from_integers(MatRef::row_major(&matrix, count * pitch, depth)?, Quantization::NONE)?;
        let sums = packed.integer().map_or(&[][..], |terms| &terms.sums);
        let sum = |channel: usize| {
            sums[channel / filters * pitch + channel % filters]
                .wrapping_sub(zero_point(channel).wrapping_mul(depth as i32))
        };
        terms.sums = (0..channels).map(sum).collect();
        Ok((Self::Dense(Groups { packed: vec![packed], count, filters, spacing }), terms))
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Dense(Groups { packed, .. }) | Self::Winograd(packed) => {
                packed.iter().map(PackedWeights::bytes).sum()
            }
            Self::Depthwise { weights, .. } => weights.len(),
        }
    }
}

/// Whether this CPU sums whole windows of this type. Packing to suit that changes no result.
fn has_routine(data: DataType) -> bool {
    Engine::native().is_ok_and(|engine| runs::routine(engine, data).is_some())
}

/// The value of an `i8` or a `u8`.
fn integer<T: Weight>(weight: T) -> i32 {
    let weight: &dyn core::any::Any = &weight;
    let signed = weight.downcast_ref::<i8>().map(|&weight| weight.into());
    signed.or(weight.downcast_ref::<u8>().map(|&weight| weight.into())).unwrap_or_default()
}
