//! Some taps of all filters, in the order that their kernels read.

use alloc::vec::Vec;
use core::marker::PhantomData;

use super::channelwise::LINE;
use super::{Channels, winograd};
use crate::buffer::{self, Buffer};
use crate::pack::IntegerTerms;
use crate::{Error, MatRef, PackedWeights, Quantization, Result, TensorRef, Weight};

/// From this many filters on one channel, their product fills its vectors.
const DENSE_MULTIPLIER: usize = 8;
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
        self.inputs == 1 && self.outputs < DENSE_MULTIPLIER
    }

    /// One filter's weights at these taps, with the input channels innermost.
    fn filter(&self, group: usize, output: usize, [rows, cols]: &Taps) -> impl Iterator<Item = T> {
        assert!(group < self.groups && output < self.outputs);
        let taps = rows.taps().flat_map(move |row| cols.taps().map(move |col| (row, col)));
        taps.flat_map(move |(row, col)| {
            assert!(row < self.taps[0] && col < self.taps[1]);
            let place = [group, output, 0, row, col].into_iter().zip(self.strides);
            let first: isize = place.map(|(index, stride)| index as isize * stride).sum();
            // SAFETY: each index is within its dimension of a checked view.
            (0..self.inputs as isize).map(move |input| unsafe { *self.origin.offset(first + input * self.strides[2]) })
        })
    }

    /// Packs each group's filters, given as the rows of a matrix.
    fn dense(
        &self,
        taps: &Taps,
        pack: impl Fn(usize, MatRef<'_, T>) -> Result<PackedWeights>,
    ) -> Result<Vec<PackedWeights>> {
        let depth = taps[0].len * taps[1].len * self.inputs;
        let mut rows = buffer::zeros::<T>(self.outputs * depth)?;
        let pack_group = |group| {
            for (output, row) in rows.chunks_mut(depth).enumerate() {
                self.filter(group, output, taps).enumerate().for_each(|(index, weight)| row[index] = weight);
            }
            pack(group, MatRef::row_major(&rows, self.outputs, depth)?)
        };
        (0..self.groups).map(pack_group).collect()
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
        Ok(Bank::Depthwise { weights, stride, taps: count })
    }
}

pub(super) enum Bank {
    /// The weights of each group's product.
    Dense(Vec<PackedWeights>),
    /// For each group, the transformed weights of each of Winograd's matrices in turn.
    Winograd(Vec<PackedWeights>),
    /// For each tap a row of `f32`s, one for each output channel. Rows are `stride` bytes apart.
    Depthwise { weights: Buffer, stride: usize, taps: usize },
}

impl Bank {
    pub fn of_floats(source: &Source<'_, f32>, taps: &Taps) -> Result<Self> {
        match source.is_depthwise() {
            true => source.depthwise(taps, |_, weight| weight),
            false => source.dense(taps, |_, rows| PackedWeights::new(rows)).map(Self::Dense),
        }
    }

    /// The filters must have 3 x 3 taps.
    pub fn of_transforms(source: &Source<'_, f32>) -> Result<Self> {
        let (inputs, padded) = (source.inputs, source.outputs.next_multiple_of(winograd::PANEL));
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

    /// Also gives the terms of all groups together. The weights must be bytes.
    pub fn of_integers<T: Weight>(
        source: &Source<'_, T>,
        quantization: Quantization<'_>,
    ) -> Result<(Self, IntegerTerms)> {
        let (taps, channels) = (source.all_taps(), source.groups * source.outputs);
        let reach = quantization.check(T::TYPE, channels)?;
        let mut terms =
            IntegerTerms { scales: quantization.scales.to_vec(), zero_points: Vec::new(), sums: Vec::new(), reach };
        if source.is_depthwise() && source.taps[0] * source.taps[1] <= EXACT_TAPS {
            let value = |channel, weight: T| (integer(weight) - quantization.zero_point(channel)) as f32;
            return Ok((source.depthwise(&taps, value)?, terms));
        }

        let groups = source.dense(&taps, |group, rows| {
            let own = (group * source.outputs..).take(source.outputs).map(|channel| quantization.zero_point(channel));
            PackedWeights::from_integers(
                rows,
                Quantization { zero_points: &own.collect::<Vec<_>>(), ..Quantization::NONE },
            )
        })?;
        for group in groups.iter().filter_map(PackedWeights::integer) {
            terms.sums.extend(&group.sums);
            terms.zero_points.extend((0..source.outputs).map(|output| group.zero_points.get(output).unwrap_or(&0)));
        }
        if terms.zero_points.iter().all(|&zero_point| zero_point == 0) {
            terms.zero_points = Vec::new();
        }
        Ok((Self::Dense(groups), terms))
    }

    /// The products in one output's sum.
    pub fn depth(&self) -> usize {
        match self {
            Self::Dense(groups) | Self::Winograd(groups) => groups[0].depth(),
            Self::Depthwise { taps, .. } => *taps,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Dense(groups) | Self::Winograd(groups) => groups.iter().map(PackedWeights::bytes).sum(),
            Self::Depthwise { weights, .. } => weights.len(),
        }
    }
}

/// The value of an `i8` or a `u8`.
fn integer<T: Weight>(weight: T) -> i32 {
    let weight: &dyn core::any::Any = &weight;
    let signed = weight.downcast_ref::<i8>().map(|&weight| weight.into());
    signed.or(weight.downcast_ref::<u8>().map(|&weight| weight.into())).unwrap_or_default()
}
