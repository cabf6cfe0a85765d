//! Convolution and pooling.
//!
//! | Step | Files |
//! | --- | --- |
//! | pack once | `filters`, `bank`, `groups` |
//! | find where windows lie | `window`, `slide`, and for a transposed convolution `phases` |
//! | multiply, on the product driver | `dense` with `im2col`, `pointwise` |
//! | or in blocks of their own | `runs`, `planar`, `direct`, `winograd`, `channelwise` with `sweeps`, `planes`, with `tasks` |
//! | keep the sums of large windows accurate | `pieces` |
//! | read and write any layout | `image`, `copies`, `sink` |

mod bank;
mod channelwise;
mod copies;
mod dense;
mod direct;
mod filters;
mod groups;
mod im2col;
mod image;
mod phases;
mod pieces;
mod planar;
mod planes;
mod pointwise;
mod pooling;
mod runs;
mod sink;
mod slide;
mod sweeps;
mod tasks;
mod window;
mod winograd;

pub use self::filters::Filters;
pub use self::pooling::Pooling;
pub use self::window::{Channels, Same, Window};

use core::ops::Range;

use self::bank::Bank;
use self::channelwise::Fold;
use self::filters::Terms;
use self::image::Images;
use self::sink::Sink;
use self::slide::{Area, Slide};
use crate::context::Context;
use crate::product::BiasClamp;
use crate::{Element, Executor, Product, Quantization, Result, Scratch, TensorMut, TensorRef};

impl Product<'_, f32> {
    /// Convolves each image of `x` into `y`, whose dimensions [`Filters::output_dims`] gives.
    ///
    /// | Filters | `x` | `y` |
    /// | --- | --- | --- |
    /// | `f32` | `f32` | `f32`, `f16`, `bf16`, `i8`, `u8` |
    /// | `i8`, `u8` | `i8`, `u8` | all the above, `i32` |
    ///
    /// The epilogue sees each image of `y` as a matrix. [`Channels::per_channel`] makes a bias for it, and
    /// [`Channels::matrices`] a residual.
    ///
    /// ```
    /// use millstone::{Channels, Filters, Product, Step, TensorMut, TensorRef, Window};
    ///
    /// // One 2 x 2 filter on one channel, with a column of padding on the left.
    /// let window = Window::new(Channels::First).padding(&[0, 1], &[0, 0]);
    /// let filters = Filters::new(TensorRef::new(&[1.0; 4], &[1, 1, 2, 2])?, 1, window)?;
    /// let (x, dims) = ([1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1, 1, 2, 3]);
    /// let mut y = [0.0f32; 3];
    /// Product::new()
    ///     .epilogue(&[Step::Add(Channels::First.per_channel(&[-10.0])), Step::Relu])
    ///     .convolve(TensorRef::new(&x, &dims)?, &filters, TensorMut::new(&mut y, &filters.output_dims(&dims)?)?)?;
    /// assert_eq!(y, [0.0, 2.0, 6.0]);
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn convolve<X: Element, Y: Element<Epilogue = f32>>(
        self,
        x: TensorRef<'_, X>,
        filters: &Filters,
        y: TensorMut<'_, Y>,
    ) -> Result<()> {
        let x = Images::new(x.origin(), &x.axes, X::TYPE, filters.layout())?;
        let y = Images::new(y.origin(), &y.axes, Y::TYPE, filters.layout())?;
        // SAFETY: both views are checked, and borrowed for the call.
        unsafe { convolve(self, x, filters, y) }
    }
}

/// # Safety
/// `x` must be readable and `y` writable.
unsafe fn convolve(product: Product<'_>, x: Images, filters: &Filters, y: Images) -> Result<()> {
    let (slides, sizes) = filters.slides(&x.sizes)?;
    sizes.check_output(&y.sizes)?;
    let (mut finisher, Context { executor, scratch, .. }) =
        product.finisher(y.data, sizes.as_matrices(filters.layout()))?;
    let zero_point = filters.check_types(x.data, finisher.input, y.data)?;
    if sizes.is_empty() {
        return Ok(());
    }
    let bias_clamp = if x.data.is_byte() {
        BiasClamp::default()
    } else {
        finisher.take_bias_clamp(filters.layout() == Channels::Last)
    };
    let layer = Layer { x, slides, zero_point, sink: Sink::new(&finisher, bias_clamp, y, filters.layout()) };
    // SAFETY: the images have the filters' channels, types and slides.
    Scratch::with(scratch, |scratch| unsafe {
        if finisher.wants_zeros {
            return layer.run(None, None, executor, scratch);
        }
        if filters.output_padding.is_none() {
            let (bank, terms) = (filters.banks.first(), filters.terms.as_ref());
            return layer.without_skipped_pixels().run(bank, terms, executor, scratch);
        }
        let [down, across] = filters.phases();
        for (row, col) in down.of(slides[0]).flat_map(|row| across.of(slides[1]).map(move |col| (row, col))) {
            let bank = row.name.zip(col.name).map(|(row, col)| &filters.banks[row * across.named() + col]);
            let steps = slides.map(|slide| slide.stride);
            let sink = layer.sink.part([row.first, col.first], steps, [row.slide.output, col.slide.output]);
            Layer { slides: [row.slide, col.slide], sink, ..layer }.run(bank, None, executor, scratch)?;
        }
        Ok(())
    })
}

/// Windows over an input, and the output that they make, which is not empty.
#[derive(Clone, Copy)]
struct Layer<'a> {
    x: Images,
    slides: [Slide; 2],
    /// What the padding holds.
    zero_point: i32,
    sink: Sink<'a>,
}

impl Layer<'_> {
    /// Whether each output pixel reads just the input pixel in its own place.
    fn is_pointwise(&self) -> bool {
        self.slides.iter().all(Slide::is_identity)
    }

    /// Whether its input is its own im2col matrix of `f32`s already: a row of contiguous channels for each output
    /// pixel.
    fn is_matrix(&self) -> bool {
        let x = &self.x;
        self.is_pointwise() && !x.data.is_byte() && x.has_contiguous_channels() && x.has_even_pixels()
    }

    /// The same layer on just the pixels that it reads, if strides skip some that would else be copied for nothing.
    fn without_skipped_pixels(mut self) -> Self {
        // A transposition to NHWC is fast only on contiguous pixels, and on short rows only if they join into one run.
        // So only NHWC images skip columns, and others skip rows only if those are long.
        let is_nhwc = self.x.has_contiguous_channels();
        let may_skip = [is_nhwc || self.slides[1].input >= 2 * channelwise::LINE, is_nhwc];
        let mut steps = [1; 2];
        for (axis, slide) in self.slides.iter_mut().enumerate() {
            if may_skip[axis] && slide.taps == 1 && slide.stride > 1 && slide.has_whole_windows() {
                (steps[axis], slide.input, slide.stride) = (slide.stride, slide.output, 1);
            }
        }
        self.x = self.x.part([0, 0], steps, self.slides.map(|slide| slide.input));
        self
    }

    /// Some channels of an image, as far as an area of the output reads them: where they lie, or else in a `band`.
    ///
    /// # Safety
    /// All must lie within the layer. A band must have room for them, and hold them already unless it `is_new`.
    unsafe fn input_of(
        &self,
        image: usize,
        channels: Range<usize>,
        area: &Area,
        band: Option<*mut u8>,
        is_new: bool,
    ) -> Images {
        let x = self.x.from(image, channels.start);
        let Some(memory) = band else { return x };
        let reach = [0, 1].map(|axis| self.slides[axis].reach(&area[axis]));
        let band = x.slab(memory, x.data, &reach, channels.len());
        if is_new {
            // SAFETY: the reach lies within the image, and the band was made for it.
            unsafe { x.copy_to(self.sink.finisher.engine, &band, &reach) };
        }
        band
    }

    /// Convolves with a bank by the first algorithm that suits it. With no bank, the sums are zeros.
    ///
    /// # Safety
    /// The bank and its terms must fit the layer, and have been checked against it.
    unsafe fn run(
        &self,
        bank: Option<&Bank>,
        terms: Option<&Terms>,
        executor: Option<&dyn Executor>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match bank {
                Some(Bank::Dense(groups)) => {
                    if pointwise::suits(self, groups) {
                        pointwise::run(self, groups, executor, scratch)
                    } else if direct::suits(self, groups) {
                        direct::run(self, groups, executor, scratch)
                    } else if let Some(algorithm) = planar::PlanarAlgorithm::new(self, groups) {
                        algorithm.run(executor, scratch.workers())
                    } else if let Some(algorithm) = &mut runs::RunsAlgorithm::new(self, groups, terms) {
                        algorithm.run(executor, scratch.workers())
                    } else {
                        dense::run(self, groups, terms, executor, scratch)
                    }
                }
                Some(Bank::Winograd(groups)) => winograd::run(self, groups, executor, scratch),
                Some(Bank::Depthwise { weights, stride }) => {
                    // The zero points are taken off before these sums are made.
                    let input =
                        Quantization { zero_points: &[0], ..self.sink.finisher.input.unwrap_or(Quantization::NONE) };
                    let integers = terms.map(|terms| terms.integers(input, 0).summed_as_floats());
                    let fold = Fold::Weighted { weights: weights.as_ptr(), stride: *stride, integers };
                    channelwise::run(self, fold, executor, scratch.workers())
                }
                None => {
                    let layer = Self { slides: self.sink.y.sizes.pixels.map(Slide::without_taps), ..*self };
                    channelwise::run(&layer, Fold::ZEROS, executor, scratch.workers())
                }
            }
        }
    }
}
