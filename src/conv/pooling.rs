//! Max and average pooling.

use alloc::vec::Vec;
use core::slice;

use super::channelwise::{self, Fold};
use super::image::{Images, Sizes};
use super::sink::Sink;
use super::slide::{Slide, taps_within};
use super::{Channels, Layer, Window};
use crate::context::{Context, context_methods};
use crate::product::BiasClamp;
use crate::routines::are_surely_finite;
use crate::{DataType, Element, Error, Product, Result, Scratch, TensorMut, TensorRef};

/// A larger window with no padding often covers a whole plane, which is summed far faster in interleaved chains.
const MOST_TAPS_IN_A_CHAIN: usize = 32;

/// Looking through the averages of smaller windows for overflow would add much to their time.
const MOST_UNCHECKED_TAPS: usize = 1024;

/// The options of one pooling, over each channel on its own.
///
/// ```
/// use millstone::{Channels, Pooling, TensorMut, TensorRef, Window};
///
/// let (x, mut y) = ([1.0f32, 5.0, 2.0, 4.0, 3.0], [0.0; 3]);
/// Pooling::max(&[2], Window::new(Channels::First).strides(&[2]))
///     .ceil_mode(true)
///     .run(TensorRef::new(&x, &[1, 1, 5])?, TensorMut::new(&mut y, &[1, 1, 3])?)?;
/// assert_eq!(y, [5.0, 4.0, 3.0]);
/// # Ok::<(), millstone::Error>(())
/// ```
#[must_use = "a pooling does nothing until it is run"]
pub struct Pooling<'a> {
    is_max: bool,
    /// Absent if a window is the whole image.
    taps: Option<[usize; 2]>,
    window: Window,
    ceil_mode: bool,
    count_padding: bool,
    context: Context<'a>,
}

impl<'a> Pooling<'a> {
    #[inline]
    fn new(is_max: bool, size: Option<&[usize]>, mut window: Window) -> Self {
        let taps = size.map(|size| window.list(size, 1));
        Self { is_max, taps, window, ceil_mode: false, count_padding: false, context: Context::default() }
    }

    /// The greatest of each window of this size, for `f32`, `i8` or `u8` images. NaN wins, padding never does,
    /// and a zero is always plus zero.
    #[inline]
    pub fn max(size: &[usize], window: Window) -> Self {
        Self::new(true, Some(size), window)
    }

    /// The mean of each window of this size, for `f32` images.
    #[inline]
    pub fn average(size: &[usize], window: Window) -> Self {
        Self::new(false, Some(size), window)
    }

    /// [`Pooling::max`] over each whole image, which leaves one pixel.
    pub fn global_max(layout: Channels) -> Self {
        Self::new(true, None, Window::new(layout))
    }

    /// [`Pooling::average`] over each whole image, which leaves one pixel.
    pub fn global_average(layout: Channels) -> Self {
        Self::new(false, None, Window::new(layout))
    }

    /// Rounds the number of windows up, as ONNX does. The last may then overhang the padded image, even if it is the
    /// only one, but is dropped if it would start past the image itself.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Counts padding as zeros in an average, which by default leaves it out. An overhang is never counted.
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }

    context_methods!('a);

    /// The dimensions of the output for an input of these.
    pub fn output_dims(&self, input: &[usize]) -> Result<Vec<usize>> {
        let (sizes, _, _) = self.slides(&Sizes::of_dims(self.window.channels, input)?)?;
        Ok(sizes.dims(self.window.channels))
    }

    /// Pools each image of `x` into `y`.
    pub fn run<T: Element>(self, x: TensorRef<'_, T>, y: TensorMut<'_, T>) -> Result<()> {
        let x = Images::new(x.origin(), &x.axes, T::TYPE, self.window.channels)?;
        let y = Images::new(y.origin(), &y.axes, T::TYPE, self.window.channels)?;
        // SAFETY: both views are checked, and borrowed for the call.
        unsafe { self.run_images(x, y) }
    }

    /// The sizes of the output, how the window moves, and the padding after the image.
    fn slides(&self, x: &Sizes) -> Result<(Sizes, [Slide; 2], [usize; 2])> {
        let taps = self.taps.unwrap_or(x.pixels.map(|length| length.max(1)));
        self.window.check(x.rank, taps)?;
        let along = |axis: usize| self.window.slide(axis, x.pixels[axis], taps[axis], self.ceil_mode);
        let ((down, below), (across, right)) = (along(0)?, along(1)?);
        Ok((Sizes { pixels: [down.output, across.output], ..*x }, [down, across], [below, right]))
    }

    unsafe fn run_images(self, mut x: Images, y: Images) -> Result<()> {
        if x.data != DataType::F32 && !(self.is_max && x.data.is_byte()) {
            return Err(Error::InvalidArgument("pooling takes f32 images, and max pooling also i8 and u8"));
        }
        let (sizes, mut slides, after) = self.slides(&x.sizes)?;
        sizes.check_output(&y.sizes)?;
        let taps = slides.map(|slide| slide.taps);
        if slides.iter().all(Slide::is_global) && after == [0, 0] && x.has_even_pixels() && !sizes.is_empty() {
            // The same taps in the same order, with no ends of rows.
            let whole = |taps| Slide { input: taps, output: 1, taps, stride: 1, dilation: 1, before: 0 };
            (slides, x.sizes.pixels) = ([whole(1), whole(x.sizes.area())], [1, x.sizes.area()]);
        }
        let padded = |axis: usize| {
            let slide = slides[axis];
            Slide { input: slide.before as usize + slide.input + after[axis], before: 0, ..slide }
        };
        let is_whole = !self.window.is_padded() && !self.ceil_mode;
        let is_wide = is_whole && taps[0].saturating_mul(taps[1]) > MOST_TAPS_IN_A_CHAIN;
        let counted = if self.count_padding { [padded(0), padded(1)] } else { slides };
        let fold = if self.is_max { Fold::Maximum } else { Fold::Average { counted, is_wide, taps } };

        let (layout, product) = (self.window.channels, Product::within(self.context));
        let product = if y.data.is_byte() { product.output_quantization(1.0, 0) } else { product };
        let (finisher, Context { executor, scratch, .. }) = product.finisher(y.data, sizes.as_matrices(layout))?;
        if sizes.is_empty() {
            return Ok(());
        }
        let layer = Layer { x, slides, zero_point: 0, sink: Sink::new(&finisher, BiasClamp::default(), y, layout) };
        // SAFETY: the output has the input's channels, and the slides' pixels.
        Scratch::with(scratch, |scratch| unsafe { channelwise::run(&layer, fold, executor, scratch.workers()) })?;
        if !self.is_max && (self.taps.is_none() || taps[0].saturating_mul(taps[1]) > MOST_UNCHECKED_TAPS) {
            // SAFETY: as above, and averages are of `f32`s.
            unsafe { redo_overflowed_averages(&layer, &counted) };
        }
        Ok(())
    }
}

/// Takes each average that is not finite again in `f64`, since a sum may overflow `f32` although its average fits.
///
/// # Safety
/// The layer's images must be `f32`s, and its output must have been written.
unsafe fn redo_overflowed_averages(layer: &Layer<'_>, counted: &[Slide; 2]) {
    let (Layer { x, slides: [down, across], .. }, y) = (layer, &layer.sink.y);
    let pixels = (0..down.output).flat_map(|row| (0..across.output).map(move |col| [row, col]));
    for (image, pixel @ [row, col]) in (0..y.sizes.images).flat_map(|image| pixels.clone().map(move |at| (image, at))) {
        // SAFETY: the pixel has these channels, and the slice is made only if they are contiguous.
        let averages = || unsafe { slice::from_raw_parts(y.at(image, 0, pixel).cast(), y.sizes.channels) };
        if y.has_contiguous_channels() && are_surely_finite(layer.sink.finisher.engine, averages()) {
            continue;
        }
        for channel in 0..y.sizes.channels {
            let output = y.at(image, channel, pixel).cast::<f32>();
            // SAFETY: the output has this pixel, and only taps that lie within the input are read.
            unsafe {
                if output.read().is_finite() {
                    continue;
                }
                let mut sum = 0.0;
                for input_row in down.taps_of(row).map(|tap| down.input_of(row, tap)) {
                    for input_col in across.taps_of(col).map(|tap| across.input_of(col, tap)) {
                        sum += f64::from(x.at(image, channel, [input_row, input_col]).cast::<f32>().read());
                    }
                }
                output.write((sum / taps_within(counted, pixel)) as f32);
            }
        }
    }
}
