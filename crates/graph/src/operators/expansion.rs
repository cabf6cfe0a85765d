//! A pointwise convolution and the depthwise one after it, a band of rows at a time.
//!
//! MobileNet and its kin expand their channels sixfold between the two. In bands, that tensor never leaves the L2 cache.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use millstone::inventory::Operation;
use millstone::{Engine, Filters, Product, Step, TensorMut, TensorRef};

use super::context::{Call, Context};
use super::epilogue::Epilogue;
use super::images::{Convolve, channels_first, channels_last};
use crate::tensor::{Layout, Tensor, Type};

#[derive(Clone, Debug)]
pub struct Expansion {
    pub pointwise: Convolve,
    /// How many of the stages are the pointwise convolution's.
    pub first_stages: usize,
    pub depthwise: Convolve,
    pub bands: Bands,
}

/// Depthwise filters of two dimensions, as they move down a band.
#[derive(Clone, Debug)]
pub struct Bands {
    /// With no padding above or below, since a band holds its own zeros.
    pub filters: Arc<Filters>,
    pub stride: usize,
    /// The rows that a window spans.
    pub extent: usize,
    /// The rows of padding above the image.
    pub top: usize,
}

impl Bands {
    /// The rows of the padded image that these of the output read.
    fn reach(&self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.stride..(rows.end - 1) * self.stride + self.extent
    }
}

/// The stages of a convolution with such NHWC output, if all are steps that treat every pixel alike.
fn channelwise<'a>(call: Call<'a, '_>, dims: &[usize]) -> Result<Option<Epilogue<'a>>> {
    let epilogue =
        Epilogue::new(call.stages, Type::F32, channels_first(dims)?, &[dims[0] * dims[1] * dims[2], dims[3]]);
    Ok((epilogue.steps.treats_rows_alike() && epilogue.kind == Type::F32).then_some(epilogue))
}

impl Expansion {
    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        let (cx, x, stages) =
            (call.cx, channels_last(call.cx, call.input(0)?)?, call.stages.split_at(self.first_stages));
        let (first, second) = (Call { stages: stages.0, targets: &[], ..call }, Call { stages: stages.1, ..call });
        let wide = self.pointwise.filters.output_dims(x.dims())?;
        let cache = Engine::native()?.host().cpu().caches.l2 / size_of::<f32>();
        if wide.iter().product::<usize>() > cache
            && let Some(before) = channelwise(first, &wide)?.filter(|own| own.rest.is_empty())
            && let Ok(dims) = self.depthwise.filters.output_dims(&wide)
            && let Some(after) = channelwise(second, &dims)?
        {
            return after.run(second, |y| {
                cx.note("Conv", None);
                cx.note("Conv", Some(Operation::Depthwise));
                before.steps.note(cx);
                let steps = [&before.steps.list[..], &after.steps.list];
                let (wide, dims) = (wide[..].try_into()?, dims[..].try_into()?);
                Banded { expansion: self, x: x.view()?, steps, wide, dims }.run(cx, cache, y.stored_mut()?)
            });
        }
        let wide = self.pointwise.run(first)?;
        self.depthwise.run(Call { inputs: &[Some(&wide)], ..second })
    }
}

/// One run in bands.
struct Banded<'a> {
    expansion: &'a Expansion,
    x: TensorRef<'a, f32>,
    /// Those of each convolution.
    steps: [&'a [Step<'a>]; 2],
    /// The NHWC dimensions between the two, and after both.
    wide: [usize; 4],
    dims: [usize; 4],
}

impl Banded<'_> {
    /// Threads take whole images, or else equal parts of each. The cache holds so many floats.
    fn run(&self, cx: &Context<'_>, cache: usize, y: &mut [f32]) -> Result<()> {
        let ([images, rows, cols, channels], bands, spares) = (self.dims, &self.expansion.bands, cx.spares);
        let (wide_row, output_row) = (self.wide[2] * channels, cols * channels);
        // A band shares the cache with the rows that it is made from, and those that it makes.
        let height = (cache / 4 / wide_row / bands.stride).clamp(1, rows);
        let share = rows.div_ceil(cx.executor.threads().div_ceil(images));
        let tasks = y.chunks_mut(rows * output_row).enumerate().flat_map(|(image, y)| {
            y.chunks_mut(share * output_row).enumerate().map(move |(part, y)| (image, part * share, y))
        });
        cx.share(self.wide.iter().product(), tasks, |(image, first, y)| {
            let layout = Layout::dense(&[bands.reach(0..height).len(), wide_row]);
            let (mut band, mut held) = (Tensor::allocate(Type::F32, layout, spares)?, 0..0);
            for (first, y) in (first..).step_by(height).zip(y.chunks_mut(height * output_row)) {
                let (band, count) = (band.stored_mut()?, y.len() / output_row);
                let reach = bands.reach(first..first + count);
                self.advance(image, band, held, reach.clone())?;
                let wide = TensorRef::new(&band[..reach.len() * wide_row], &[1, reach.len(), self.wide[2], channels])?;
                let y = TensorMut::new(y, &[1, count, cols, channels])?;
                Product::new().epilogue(self.steps[1]).convolve(wide, &bands.filters, y)?;
                held = reach;
            }
            Ok(())
        })
    }

    /// Has a band that holds some rows of a padded image hold later ones. Those that it has are not computed again.
    fn advance(&self, image: usize, band: &mut [f32], held: Range<usize>, wanted: Range<usize>) -> Result<()> {
        let ([_, height, cols, channels], top) = (self.wide, self.expansion.bands.top);
        let (row, kept) = (cols * channels, held.end.saturating_sub(wanted.start));
        band.copy_within((held.len() - kept) * row..held.len() * row, 0);
        let (new, place) = (wanted.start + kept..wanted.end, |index: usize| (index - wanted.start) * row);
        let [start, end] = [top, top + height].map(|edge| edge.clamp(new.start, new.end));
        band[place(new.start)..place(start)].fill(0.0);
        band[place(end)..place(new.end)].fill(0.0);
        if start < end {
            let x = self.x.slice(0, image..=image)?.slice(1, start - top..end - top)?;
            let y = TensorMut::new(&mut band[place(start)..place(end)], &[1, end - start, cols, channels])?;
            Product::new().epilogue(self.steps[0]).convolve(x, &self.expansion.pointwise.filters, y)?;
        }
        Ok(())
    }
}
