//! Filters without their weights, and the layers that a convolution by them consists of.

use alloc::vec::Vec;

use super::image::{Shape, Sizes};
use super::layer::{Fold, Layer};
use super::packing::{Arrangement, FilterDims, Packing};
use super::phases::{Phases, Taps};
use super::sink::PostOps;
use super::slide::Slide;
use super::{Channels, Window};
use crate::epilogue::{BiasClamp, Epilogue};
use crate::numerics::windows::{WINOGRAD_CHANNELS, adds_columns};
use crate::types::{DataType, Error, Quantization, Result};
use crate::view::NO_BATCH;

/// The sizes, the kind and the window of [`Filters`](super::Filters), which is all that a plan depends on.
///
/// Each constructor takes the dimensions of the weights where that of `Filters` takes the weights.
#[derive(Clone, Copy, Debug)]
pub struct FilterSpec {
    pub(super) window: Window,
    /// An image's own dimensions: 1 or 2.
    pub(super) rank: usize,
    pub(super) dims: FilterDims,
    /// Of all taps together.
    pub(super) packing: Packing,
    pub(super) is_integer: bool,
    /// For a transposed convolution: the pixels that are added after its output.
    pub(super) output_padding: Option<[usize; 2]>,
}

impl FilterSpec {
    /// That of [`Filters::new`](super::Filters::new).
    pub fn new(dims: &[usize], groups: usize, window: Window) -> Result<Self> {
        Self::checked(dims, groups, window, None)
    }

    /// That of [`Filters::winograd`](super::Filters::winograd).
    pub fn winograd(dims: &[usize], groups: usize, window: Window) -> Result<Self> {
        let mut spec @ Self { dims, .. } = Self::new(dims, groups, window)?;
        let is_small = dims.taps == [3, 3] && [0, 1].map(|axis| window.steps(axis)) == [(1, 1); 2];
        if is_small && WINOGRAD_CHANNELS.contains(&dims.inputs) && WINOGRAD_CHANNELS.contains(&dims.outputs) {
            spec.packing = Packing::of_transforms(&dims);
        }
        Ok(spec)
    }

    /// That of [`Filters::from_integers`](super::Filters::from_integers). The weights have zero points unless all of
    /// those are 0 for `i8`, or 128 for `u8`.
    pub fn integers(dims: &[usize], has_zero_points: bool, groups: usize, window: Window) -> Result<Self> {
        let spec = Self::new(dims, groups, window)?;
        let packing = Packing::of_integers(&spec.dims, has_zero_points, window.steps(1).1 > 1);
        Ok(Self { packing, is_integer: true, ..spec })
    }

    /// That of [`Filters::transposed`](super::Filters::transposed).
    pub fn transposed(dims: &[usize], groups: usize, mut window: Window, output_padding: &[usize]) -> Result<Self> {
        let output_padding = window.list(output_padding, 0);
        let mut spec @ Self { dims, .. } = Self::checked(dims, groups, window, Some(output_padding))?;
        if adds_columns(dims.taps, [window.steps(0), window.steps(1)], dims.inputs, dims.outputs) {
            spec.packing = Packing::of_columns(&dims);
        }
        Ok(spec)
    }

    fn checked(dims: &[usize], groups: usize, window: Window, output_padding: Option<[usize; 2]>) -> Result<Self> {
        let Sizes { rank, images: all, channels: own, pixels: taps } = Sizes::of_dims(Channels::First, dims)?;
        if dims.contains(&0) {
            return Err(Error::InvalidArgument("filters have at least one channel and one tap"));
        }
        if !all.is_multiple_of(groups) {
            return Err(Error::UnevenGroups { channels: all, groups });
        }
        window.check(rank, taps)?;
        // Padding to panels and words grows them by less than this.
        dims.iter().try_fold(1 << 7, |count: usize, &len| count.checked_mul(len)).ok_or(Error::SizeOverflow)?;
        let (outputs, inputs) = if output_padding.is_some() { (own, all / groups) } else { (all / groups, own) };
        let dims = FilterDims { taps, groups, inputs, outputs };
        Ok(Self { window, rank, dims, packing: Packing::of_floats(&dims, taps), is_integer: false, output_padding })
    }

    /// The dimensions of the output for an input of these.
    pub fn output_dims(&self, input: &[usize]) -> Result<Vec<usize>> {
        let layout = self.window.channels;
        Ok(self.slides(&Sizes::of_dims(layout, input)?)?.1.dims(layout))
    }

    /// How the filters move over an input, and the sizes of the output. Transposed filters move over the output.
    #[inline(always)]
    fn slides(&self, x: &Sizes) -> Result<([Slide; 2], Sizes)> {
        let FilterDims { taps, groups, inputs, outputs } = self.dims;
        Error::check_size("dimensions of x, as many as the filters'", self.rank + 2, x.rank + 2)?;
        Error::check_size("channels of x", groups * inputs, x.channels)?;
        let (slides, pixels) = if let Some(extra) = self.output_padding {
            let along = |axis: usize| self.window.transposed_slide(axis, x.pixels[axis], taps[axis], extra[axis]);
            let (down, across) = (along(0)?, along(1)?);
            ([down, across], [down.input, across.input])
        } else {
            let (down, _) = self.window.slide(0, x.pixels[0], taps[0], false)?;
            let (across, _) = self.window.slide(1, x.pixels[1], taps[1], false)?;
            ([down, across], [down.output, across.output])
        };
        Ok((slides, Sizes { channels: groups * outputs, pixels, ..*x }))
    }

    /// Whether it is a transposed convolution that runs as one for each phase of its stride.
    fn has_phases(&self) -> bool {
        self.output_padding.is_some() && self.packing.arrangement == Arrangement::Windows
    }

    fn phases(&self) -> [Phases; 2] {
        [0, 1].map(|axis| Phases::new(self.dims.taps[axis], self.window.steps(axis)))
    }

    /// The taps and the packing of each bank: one for each phase, row by row, or else one of all taps.
    pub(super) fn banks(&self) -> impl Iterator<Item = ([Taps; 2], Packing)> {
        let [down, across] = self.phases();
        let phases = down.taps().flat_map(move |rows| across.taps().map(move |cols| [rows, cols]));
        let phases = phases.map(|taps| (taps, Packing::of_floats(&self.dims, taps.map(|taps| taps.len))));
        let whole = (!self.has_phases()).then_some((self.dims.taps.map(Taps::all), self.packing));
        whole.into_iter().chain(phases.take_while(|_| self.has_phases()))
    }

    /// Checks the types of a call, and gives the input's zero point.
    fn check_types(&self, x: DataType, input: Option<Quantization<'_>>, y: DataType) -> Result<i32> {
        let why = match self.is_integer {
            false if x != DataType::F32 => "f32 filters take f32 images",
            false if input.is_some() => "`input_quantization` is for i8 and u8 images",
            false if y == DataType::I32 => "only 8-bit filters give an i32 output",
            true if !x.is_byte() => "8-bit filters take i8 or u8 images",
            _ => return input.map_or(Ok(0), |input| input.check(x, 1).map(|_| input.zero_point(0))),
        };
        Err(Error::InvalidArgument(why))
    }

    /// Checks a call, and visits its layers: one, or one for each phase, or none if its
    /// output is empty.
    #[inline(always)]
    pub(super) fn for_each_layer(
        &self,
        (epilogue, input): (&Epilogue<'_>, &Option<Quantization<'_>>),
        [x, y]: [&Shape; 2],
        visit: &mut dyn FnMut(&Layer, &PostOps<'_>) -> Result<()>,
    ) -> Result<()> {
        let layout = self.window.channels;
        let (slides, sizes) = self.slides(&x.sizes())?;
        sizes.check_output(&y.sizes())?;
        let (x, y, mut batch) = (&x.raw, &y.raw, NO_BATCH);
        batch[NO_BATCH.len() - 1] = sizes.images;
        let (mut epilogue, is_last) = (Epilogue { batch: &batch, ..*epilogue }, layout == Channels::Last);
        epilogue.check(y.data, if is_last { [y.area(), y.channels()] } else { [y.channels(), y.area()] })?;
        let zero_point = self.check_types(x.data, *input, y.data)?;
        if y.is_empty() {
            return Ok(());
        }

        // At an alpha of 0, the input is not read.
        let wants_zeros = epilogue.alpha == 0.0;
        if wants_zeros {
            epilogue.alpha = 1.0;
        }
        let bias_clamp = if self.is_integer { BiasClamp::default() } else { epilogue.take_bias_clamp(is_last) };
        let post_ops = &PostOps { bias_clamp, epilogue, layout };
        let mut layer = Layer::new(x, y, slides, Fold::Filters { bank: 0, packing: self.packing });
        (layer.zero_point, layer.reads_output) = (zero_point, epilogue.reads_output());
        if wants_zeros {
            layer.fold = Fold::Zeros;
        } else if self.output_padding.is_none() {
            layer.skip_unread_pixels();
        } else if self.has_phases() {
            return self.for_each_phase(&layer, &mut |phase| visit(phase, post_ops));
        }
        visit(&layer, post_ops)
    }

    fn for_each_phase(&self, whole: &Layer, visit: &mut dyn FnMut(&Layer) -> Result<()>) -> Result<()> {
        let ([down, across], slides) = (self.phases(), whole.slides);
        let steps = slides.map(|slide| slide.stride);
        for (row, col) in down.of(slides[0]).flat_map(|row| across.of(slides[1]).map(move |col| (row, col))) {
            let (slides, first_output) = ([row.slide, col.slide], [row.first, col.first]);
            let fold = row.name.zip(col.name).map_or(Fold::Zeros, |(row, col)| Fold::Filters {
                bank: row * across.named() + col,
                packing: Packing::of_floats(&self.dims, slides.map(|slide| slide.taps)),
            });
            let y = whole.y.every(steps, slides.map(|slide| slide.output));
            visit(&Layer { y, slides, fold, first_output, output_steps: steps, ..*whole })?;
        }
        Ok(())
    }
}
