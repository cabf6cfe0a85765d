//! Filters, packed once for images of any size.

use alloc::vec::Vec;
use core::fmt;

use super::bank::{Bank, Source};
use super::call::Terms;
use super::packing::FilterDims;
use super::phases::Taps;
use super::{Channels, FilterSpec, Window};
use crate::epilogue::Integers;
use crate::types::{Array, DataType, Error, IntegerTerms, Quantization, Result, Weight};
use crate::view::{TensorRef, TensorSpec};

/// The filters of a convolution with their window, for [`Product::convolve`](crate::Product::convolve).
///
/// They serve images of any size on any engine, and threads can share them. Weights are given in ONNX's order whatever
/// the images' layout; [`permuted`](TensorRef::permuted) brings any other order into it without a copy.
pub struct Filters {
    pub(super) spec: FilterSpec,
    /// One; or one for each phase of a transposed convolution, row by row.
    pub(super) banks: Vec<Bank>,
    /// Present if the weights are integers: their terms, and their bias unless it is empty.
    pub(super) integers: Option<(IntegerTerms, Array<i32>)>,
}

impl Filters {
    /// Packs weights of output channels x input channels of a group x H x W, or of no H for images of one dimension.
    pub fn new(weights: TensorRef<'_, f32>, groups: usize, window: Window) -> Result<Self> {
        Self::of_floats(weights, FilterSpec::new(&dims(&weights), groups, window)?)
    }

    /// [`Filters::new`], with Winograd's F(2 x 2, 3 x 3) where it applies: to 3 x 3 taps with no stride and no
    /// dilation, and from 16 to 4,095 channels in a group on both sides.
    ///
    /// Such filters take 4/9 of the multiplications and 16/9 of the memory. Their results still depend on neither
    /// layout, threads nor CPU, but they round otherwise: an output's error is relative to the largest inputs of its
    /// window, even where their weights are 0, and an infinite input gives NaN.
    pub fn winograd(weights: TensorRef<'_, f32>, groups: usize, window: Window) -> Result<Self> {
        Self::of_floats(weights, FilterSpec::winograd(&dims(&weights), groups, window)?)
    }

    /// [`Filters::new`] for `i8` or `u8` weights, with a scale and a zero point in all or for each output channel.
    /// They take 8-bit images, whose padding stands for the zero point.
    pub fn from_integers<T: Weight>(
        weights: TensorRef<'_, T>,
        quantization: Quantization<'_>,
        groups: usize,
        window: Window,
    ) -> Result<Self> {
        if !T::TYPE.is_byte() {
            return Err(Error::InvalidArgument("integer weights are i8 or u8"));
        }
        let stored_zero = if T::TYPE == DataType::U8 { 128 } else { 0 };
        let has_zero_points = quantization.zero_points.iter().any(|&zero_point| zero_point != stored_zero);
        let spec = FilterSpec::integers(&dims(&weights), has_zero_points, groups, window)?;
        let reach = quantization.check(T::TYPE, spec.dims.groups * spec.dims.outputs)?;
        let (bank, terms) = Bank::of_integers(&source(weights, &spec)?, &spec.packing, (quantization, reach))?;
        Ok(Self { spec, banks: [bank].into(), integers: Some((terms, Array::default())) })
    }

    /// Packs the weights of a transposed convolution: input channels x output channels of a group x H x W.
    ///
    /// `output_padding` adds pixels after the output, along each of its dimensions.
    pub fn transposed(
        weights: TensorRef<'_, f32>,
        groups: usize,
        window: Window,
        output_padding: &[usize],
    ) -> Result<Self> {
        Self::of_floats(weights, FilterSpec::transposed(&dims(&weights), groups, window, output_padding)?)
    }

    fn of_floats(weights: TensorRef<'_, f32>, spec: FilterSpec) -> Result<Self> {
        let bank = |(taps, packing)| Bank::of_floats(&Source { taps, ..source(weights, &spec)? }, &packing);
        Ok(Self { spec, banks: spec.banks().map(bank).collect::<Result<_>>()?, integers: None })
    }

    /// These 8-bit filters with a value for each output channel that is added to its integer sums, before any scale,
    /// as in `QLinearConv`. The addition wraps.
    pub fn with_integer_bias(mut self, bias: &[i32]) -> Result<Self> {
        let floats = Error::InvalidArgument("an integer bias is for 8-bit filters; add a float bias in the epilogue");
        let ((_, own), FilterDims { groups, outputs, .. }) = (self.integers.as_mut().ok_or(floats)?, self.spec.dims);
        Error::check_size("values of a bias, one for each output channel", groups * outputs, bias.len())?;
        *own = bias.to_vec().into();
        Ok(self)
    }

    /// All of them but their weights, for [asking about plans](crate::dispatch::Dispatcher::plan_convolution).
    pub fn spec(&self) -> &FilterSpec {
        &self.spec
    }

    /// The layout of the images that they take and make.
    pub fn layout(&self) -> Channels {
        self.spec.window.channels
    }

    /// The memory that they take, or borrow.
    pub fn bytes(&self) -> usize {
        let terms = self.integers.as_ref().map_or(0, |(terms, bias)| terms.bytes() + size_of_val(&**bias));
        self.banks.iter().map(Bank::bytes).sum::<usize>() + terms
    }

    /// The dimensions of the output for an input of these.
    pub fn output_dims(&self, input: &[usize]) -> Result<Vec<usize>> {
        self.spec.output_dims(input)
    }

    /// The terms of 8-bit filters on an 8-bit input, unless their sums could overflow.
    #[inline(always)]
    pub(super) fn terms<'a>(&'a self, data: DataType, input: &Option<Quantization<'a>>) -> Result<Option<Terms<'a>>> {
        let Some((weights, bias)) = self.integers.as_ref().filter(|_| data.is_byte()) else { return Ok(None) };
        let (input, FilterDims { taps, inputs, .. }) = (input.unwrap_or(Quantization::NONE), self.spec.dims);
        Integers::check(weights, input, data, (1, taps[0] * taps[1] * inputs))?;
        Ok(Some(Terms { weights, bias, input }))
    }
}

fn dims<T: Weight>(weights: &TensorRef<'_, T>) -> Vec<usize> {
    TensorSpec::from(weights).dims()
}

/// All taps of the weights that a spec was made for.
fn source<'a, T: Weight>(weights: TensorRef<'a, T>, spec: &'a FilterSpec) -> Result<Source<'a>> {
    Ok(Source {
        weights: Channels::First.input(&weights)?.1,
        dims: &spec.dims,
        is_transposed: spec.output_padding.is_some(),
        taps: spec.dims.taps.map(Taps::all),
    })
}

impl fmt::Debug for Filters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FilterDims { taps, groups, inputs, outputs } = self.spec.dims;
        let (inputs, outputs) = (groups * inputs, groups * outputs);
        write!(f, "Filters({inputs} to {outputs} channels, taps {:?})", &taps[2 - self.spec.rank..])
    }
}
