//! Max and average pooling.

use alloc::vec::Vec;

use super::algorithms::{self, POOLING};
use super::call::Call;
use super::image::{COL, Images, ROW, Shape, Sizes};
use super::layer::{Fold, Layer};
use super::sink::PostOps;
use super::slide::{Slide, taps_within};
use super::{Channels, Window};
use crate::context::{Context, context_methods};
use crate::dispatch::{Dispatcher, ExplainedPlan};
use crate::epilogue::{BiasClamp, Epilogue};
use crate::numerics::windows::{is_wide_average, redoes_overflowed_averages};
use crate::routines::are_surely_finite;
use crate::types::{DataType, Element, Error, Result};
use crate::view::{TensorMut, TensorRef, TensorSpec};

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
    pub fn run<T: Element>(self, x: TensorRef<'_, T>, mut y: TensorMut<'_, T>) -> Result<()> {
        let (x, y) = (self.window.channels.input(&x)?, self.window.channels.output(&mut y)?);
        self.run_images([&x.0, &y.0], [&x.1, &y.1])
    }

    /// The sizes of the output, how the window moves, and the padding after the image.
    #[inline(always)]
    fn slides(&self, x: &Sizes) -> Result<(Sizes, [Slide; 2], [usize; 2])> {
        let taps = self.taps.unwrap_or(x.pixels.map(|length| length.max(1)));
        self.window.check(x.rank, taps)?;
        let (down, below) = self.window.slide(ROW, x.pixels[ROW], taps[ROW], self.ceil_mode)?;
        let (across, right) = self.window.slide(COL, x.pixels[COL], taps[COL], self.ceil_mode)?;
        Ok((Sizes { pixels: [down.output, across.output], ..*x }, [down, across], [below, right]))
    }

    /// Checks a call. It has no layer if its output is empty.
    #[inline(always)]
    fn layer(&self, [x, y]: [&Shape; 2]) -> Result<Option<Layer>> {
        if x.raw.data != DataType::F32 && !(self.is_max && x.raw.data.is_byte()) || y.raw.data != x.raw.data {
            return Err(Error::InvalidArgument("pooling takes f32 images, and max pooling also i8 and u8"));
        }
        let (sizes, mut slides, after) = self.slides(&x.sizes())?;
        sizes.check_output(&y.sizes())?;
        let (mut x, y, taps) = (x.raw, &y.raw, [slides[ROW].taps, slides[COL].taps]);
        if y.is_empty() {
            return Ok(None);
        }
        if slides.iter().all(Slide::is_global) && after == [0, 0] && x.has_even_pixels() {
            // The same taps in the same order, with no ends of rows.
            let whole = |taps| Slide { input: taps, output: 1, taps, stride: 1, dilation: 1, before: 0 };
            (slides, x) = ([whole(1), whole(x.area())], x.every([1, 1], [1, x.area()]));
        }
        let padded = |axis: usize| {
            let slide = slides[axis];
            Slide { input: slide.before as usize + slide.input + after[axis], before: 0, ..slide }
        };
        let is_wide = is_wide_average(taps, !self.window.is_padded() && !self.ceil_mode);
        let counted = if self.count_padding { [padded(ROW), padded(COL)] } else { slides };
        let fold = if self.is_max { Fold::Maximum } else { Fold::Average { counted, is_wide, taps } };
        Ok(Some(Layer::new(&x, y, slides, fold)))
    }

    fn run_images(self, shapes: [&Shape; 2], [x, y]: [&Images<'_>; 2]) -> Result<()> {
        let Some(layer) = &self.layer(shapes)? else { return self.context.engine().map(drop) };
        let x = if layer.x.dims[ROW] == x.dims[ROW] { x } else { &x.joined(ROW, COL).restrided(layer.x) };
        let epilogue = Epilogue { output: y.data.is_byte().then_some((1.0, 0)), ..Epilogue::plain() };
        let post_ops = PostOps { bias_clamp: BiasClamp::default(), epilogue, layout: self.window.channels };
        self.context.open(|engine, planner, mut resources| {
            let call = Call::new(engine, layer, [x, y], &post_ops);
            algorithms::run(&POOLING, planner, &call, &mut resources)?;
            if let Fold::Average { counted, taps, .. } = &layer.fold
                && redoes_overflowed_averages(*taps, self.taps.is_none())
            {
                (0..layer.images()).for_each(|image| redo_overflowed_averages(&call, image, counted));
            }
            Ok(())
        })
    }
}

/// Takes each average that is not finite again in `f64`, since a sum may overflow `f32` although its average fits.
fn redo_overflowed_averages(call: &Call<'_>, image: usize, counted: &[Slide; 2]) {
    let ([down, across], channels) = (&call.layer.slides, 0..call.x.channels());
    let (x, y) = (call.x.image(image, channels.clone()), call.sink.y.image(image, channels.clone()));
    for pixel @ [row, col] in (0..down.output).flat_map(|row| (0..across.output).map(move |col| [row, col])) {
        let averages = y.line(row);
        if y.is_nhwc() && averages.with_row(col, |averages| are_surely_finite(call.engine, averages)) {
            continue;
        }
        for channel in channels.clone().filter(|&channel| !averages.get::<f32>([col, channel]).is_finite()) {
            let mut sum = 0.0;
            for input_row in down.taps_of(row).map(|tap| down.input_of(row, tap)) {
                for input_col in across.taps_of(col).map(|tap| across.input_of(col, tap)) {
                    sum += f64::from(x.get::<f32>([input_row, input_col, channel]));
                }
            }
            averages.set([col, channel], (sum / taps_within(counted, pixel)) as f32);
        }
    }
}

impl Dispatcher {
    /// The plan of [`Pooling::run`], or none if the output is empty. The options' executor gives the threads, and their
    /// engine is not looked at.
    pub fn plan_pooling(&self, options: &Pooling<'_>, x: TensorSpec, y: TensorSpec) -> Result<Vec<ExplainedPlan>> {
        let planner = self.planner(options.context.executor);
        let [x, y] = [x, y].map(|tensor| options.window.channels.shape(tensor.axes.own(), tensor.data));
        options.layer([&x?, &y?])?.iter().map(|layer| algorithms::explain(&POOLING, &planner, layer)).collect()
    }
}
