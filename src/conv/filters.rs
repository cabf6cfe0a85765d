//! Filters, packed once for images of any size.

use alloc::vec::Vec;
use core::fmt;

use super::bank::{Bank, Source};
use super::image::Sizes;
use super::phases::Phases;
use super::slide::Slide;
use super::{Channels, Window, winograd};
use crate::pack::IntegerTerms;
use crate::product::Integers;
use crate::{DataType, Error, Quantization, Result, TensorRef, Weight};

/// The filters of a convolution with their window, for [`Product::convolve`](crate::Product::convolve).
///
/// They serve images of any size, and threads can share them. Weights are given in ONNX's order whatever the images'
/// layout; [`permuted`](TensorRef::permuted) brings any other order into it without a copy.
pub struct Filters {
    pub(super) window: Window,
    /// An image's own dimensions: 1 or 2.
    rank: usize,
    pub(super) taps: [usize; 2],
    /// The channels of the input and of the output.
    channels: [usize; 2],
    /// The weights of one filter.
    depth: usize,
    /// For a transposed convolution: the pixels that are added after its output.
    pub(super) output_padding: Option<[usize; 2]>,
    /// One; or for a transposed convolution, one for each phase, row by row.
    pub(super) banks: Vec<Bank>,
    /// Present if the weights are integers.
    pub(super) terms: Option<Terms>,
}

/// What turns the sums of 8-bit filters into the caller's, for the channels of all groups.
pub(super) struct Terms {
    pub weights: IntegerTerms,
    bias: Vec<i32>,
}

impl Terms {
    pub fn integers<'a>(&'a self, input: Quantization<'a>, shift: i32) -> Integers<'a> {
        let mut integers = Integers::checked(&self.weights, input, shift);
        integers.bias = &self.bias;
        integers
    }
}

impl Filters {
    /// Packs weights of output channels x input channels of a group x H x W, or of no H for images of one dimension.
    pub fn new(weights: TensorRef<'_, f32>, groups: usize, window: Window) -> Result<Self> {
        let source = Source::new(&weights, groups, false)?;
        let mut filters = Self::without_banks(&source, window)?;
        filters.banks.push(Bank::of_floats(&source, &source.all_taps())?);
        Ok(filters)
    }

    /// [`Filters::new`], with Winograd's F(2 x 2, 3 x 3) where it applies: to 3 x 3 taps with no stride and no
    /// dilation, and from 16 to 4,095 channels in a group on both sides.
    ///
    /// Such filters take 4/9 of the multiplications and 16/9 of the memory. Their results still depend on neither
    /// layout, threads nor CPU, but they round otherwise: an output's error is relative to the largest inputs of its
    /// window, even where their weights are 0, and an infinite input gives NaN.
    pub fn winograd(weights: TensorRef<'_, f32>, groups: usize, window: Window) -> Result<Self> {
        let source = Source::new(&weights, groups, false)?;
        let is_small = source.taps == [3, 3] && [0, 1].iter().all(|&axis| window.steps(axis) == (1, 1));
        if !is_small || ![source.inputs, source.outputs].iter().all(|channels| winograd::CHANNELS.contains(channels)) {
            return Self::new(weights, groups, window);
        }
        let mut filters = Self::without_banks(&source, window)?;
        filters.banks.push(Bank::of_transforms(&source)?);
        Ok(filters)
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
        let source = Source::new(&weights, groups, false)?;
        let mut filters = Self::without_banks(&source, window)?;
        let (bank, weights) = Bank::of_integers(&source, quantization, window.steps(1).1 > 1)?;
        filters.banks.push(bank);
        Ok(Self { terms: Some(Terms { weights, bias: Vec::new() }), ..filters })
    }

    /// Packs the weights of a transposed convolution: input channels x output channels of a group x H x W.
    ///
    /// `output_padding` adds pixels after the output, along each of its dimensions.
    pub fn transposed(
        weights: TensorRef<'_, f32>,
        groups: usize,
        mut window: Window,
        output_padding: &[usize],
    ) -> Result<Self> {
        let (source, output_padding) = (Source::new(&weights, groups, true)?, Some(window.list(output_padding, 0)));
        let mut filters = Self { output_padding, ..Self::without_banks(&source, window)? };
        let [down, across] = filters.phases();
        for rows in down.taps() {
            for cols in across.taps() {
                filters.banks.push(Bank::of_floats(&source, &[rows, cols])?);
            }
        }
        Ok(filters)
    }

    fn without_banks<T>(source: &Source<'_, T>, window: Window) -> Result<Self> {
        let Source { rank, taps, groups, inputs, outputs, .. } = *source;
        window.check(rank, taps)?;
        let (channels, depth) = ([groups * inputs, groups * outputs], taps[0] * taps[1] * inputs);
        Ok(Self { window, rank, taps, channels, depth, output_padding: None, banks: Vec::new(), terms: None })
    }

    /// These 8-bit filters with a value for each output channel that is added to its integer sums, before any scale,
    /// as in `QLinearConv`. The addition wraps.
    pub fn with_integer_bias(mut self, bias: &[i32]) -> Result<Self> {
        let floats = Error::InvalidArgument("an integer bias is for 8-bit filters; add a float bias in the epilogue");
        let terms = self.terms.as_mut().ok_or(floats)?;
        Error::check_size("values of a bias, one for each output channel", self.channels[1], bias.len())?;
        terms.bias = bias.to_vec();
        Ok(self)
    }

    /// The layout of the images that they take and make.
    pub fn layout(&self) -> Channels {
        self.window.channels
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        let terms = self.terms.as_ref().map_or(0, |terms| terms.weights.bytes() + size_of_val(&*terms.bias));
        self.banks.iter().map(Bank::bytes).sum::<usize>() + terms
    }

    /// The dimensions of the output for an input of these.
    pub fn output_dims(&self, input: &[usize]) -> Result<Vec<usize>> {
        Ok(self.slides(&Sizes::of_dims(self.layout(), input)?)?.1.dims(self.layout()))
    }

    /// How the filters move over an input, and the sizes of the output. Transposed filters move over the output.
    pub(super) fn slides(&self, x: &Sizes) -> Result<([Slide; 2], Sizes)> {
        Error::check_size("dimensions of x, as many as the filters'", self.rank + 2, x.rank + 2)?;
        Error::check_size("channels of x", self.channels[0], x.channels)?;
        let along = |axis: usize| match self.output_padding {
            None => self.window.slide(axis, x.pixels[axis], self.taps[axis], false).map(|(slide, _)| slide),
            Some(extra) => self.window.transposed_slide(axis, x.pixels[axis], self.taps[axis], extra[axis]),
        };
        let slides = [along(0)?, along(1)?];
        let pixels = slides.map(|slide| if self.output_padding.is_some() { slide.input } else { slide.output });
        Ok((slides, Sizes { channels: self.channels[1], pixels, ..*x }))
    }

    pub(super) fn phases(&self) -> [Phases; 2] {
        [0, 1].map(|axis| Phases::new(self.taps[axis], self.window.steps(axis)))
    }

    /// Checks the types of a call, and gives the input's zero point.
    pub(super) fn check_types(&self, x: DataType, input: Option<Quantization<'_>>, y: DataType) -> Result<i32> {
        let why = match &self.terms {
            None if x != DataType::F32 => "f32 filters take f32 images",
            None if input.is_some() => "`input_quantization` is for i8 and u8 images",
            None if y == DataType::I32 => "only 8-bit filters give an i32 output",
            None => return Ok(0),
            Some(_) if !x.is_byte() => "8-bit filters take i8 or u8 images",
            Some(terms) => {
                let input = input.unwrap_or(Quantization::NONE);
                return Integers::check(&terms.weights, input, x, (1, self.depth)).map(|()| input.zero_point(0));
            }
        };
        Err(Error::InvalidArgument(why))
    }
}

impl fmt::Debug for Filters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [inputs, outputs] = self.channels;
        write!(f, "Filters({inputs} to {outputs} channels, taps {:?})", &self.taps[2 - self.rank..])
    }
}
