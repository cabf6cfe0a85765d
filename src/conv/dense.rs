//! Convolution as a batch of GEMMs, one for each image and group: pixels are tokens, and filters are weights. The
//! activations come from [im2col](super::im2col), or are the image itself if the layer is 1 x 1 on NHWC `f32`s.

use super::Layer;
use super::filters::Terms;
use super::groups::Groups;
use super::im2col::Im2col;
use super::sink::Block;
use crate::driver::{self, Call, Gather, Geometry, Operands, Schedule, Sums, WorkerStates};
use crate::inventory::{Bias, Form, Strides};
use crate::product::Integers;
use crate::{DataType, Error, Executor, PackedWeights, Precision, Quantization, Result, Scratch};

struct Dense<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    /// Absent if the image is its own im2col matrix already.
    im2col: Option<Im2col<'a>>,
    integers: Option<Integers<'a>>,
    /// Whether the kernel applies the sink's bias and clamp, in registers.
    kernel_applies_bias: bool,
}

// SAFETY: only the token sums of `integers` are not `Sync`, and each block gets its own.
unsafe impl Sync for Dense<'_> {}

/// A product of `f32`s on these weights, with no tokens yet.
pub(super) fn geometry(weights: &PackedWeights) -> Geometry {
    Geometry {
        m: weights.features(),
        k: weights.depth(),
        n: 0,
        layout: weights.layout(),
        block: weights.block(),
        packed: true,
        precision: Precision::Exact,
        f16_sums: false,
        activation_type: DataType::F32,
        activation_form: None,
        output_type: DataType::F32,
        weights: weights.strides(),
        activations: Strides::default(),
        output: Strides::default(),
    }
}

/// The schedule of an algorithm that calls kernels itself, and so cannot use one that needs an extractor.
pub(super) fn plain_schedule<'a>(
    layer: &Layer<'_>,
    geometry: &Geometry,
    scratch: &'a mut Scratch,
) -> Result<(&'a Schedule, &'a mut WorkerStates)> {
    let (schedule, workers) = scratch.schedule(layer.sink.finisher.engine, geometry)?;
    if schedule.choice.extractor.is_none() { Ok((schedule, workers)) } else { Err(Error::NoKernel(geometry.query())) }
}

/// # Safety
/// The layer must fit the filters of these groups, and `terms` must be theirs and have been checked against it.
pub(super) unsafe fn run(
    layer: &Layer<'_>,
    groups: &Groups,
    terms: Option<&Terms>,
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let (x, y, finisher, weights) = (&layer.x, &layer.sink.y, layer.sink.finisher, groups.weights());
    let is_matrix = layer.is_matrix();
    let geometry = Geometry {
        m: groups.filters,
        n: y.sizes.area(),
        activation_type: x.data,
        activation_form: is_matrix.then_some(Form::F32),
        output_type: y.data,
        activations: if is_matrix { x.by_pixel() } else { Strides::default() },
        output: y.by_pixel(),
        ..geometry(weights)
    };
    let (schedule, workers) = scratch.schedule(finisher.engine, &geometry)?;
    let kernel = schedule.choice.kernel;
    let sums_tokens = terms.is_some_and(|terms| !terms.weights.zero_points.is_empty());
    let im2col = (!is_matrix).then(|| Im2col::new(layer, groups, kernel, sums_tokens));
    let input = finisher.input.unwrap_or(Quantization::NONE);
    let integers = terms.map(|terms| terms.integers(input, kernel.activations.shift(x.data)));
    let kernel_applies_bias = schedule.takes_bias() && layer.sink.bias_clamp.bias.is_some();
    // SAFETY: the schedule is the engine's, and each item's operands are the geometry's.
    unsafe {
        driver::run(
            finisher.engine,
            schedule,
            &Dense { layer, groups, im2col, integers, kernel_applies_bias },
            executor,
            workers,
        )
    }
}

impl Call for Dense<'_> {
    fn items(&self) -> usize {
        self.layer.x.sizes.images * self.groups.count
    }

    fn operands(&self, item: usize) -> Operands {
        let (image, group) = (item / self.groups.count, item % self.groups.count);
        Operands {
            weights: self.groups.origin(group, 0),
            activations: self.layer.x.at(image, group * self.groups.spacing.channels, [0, 0]),
            output: self.layer.sink.y.at(image, group * self.groups.filters, [0, 0]),
        }
    }

    fn is_plain(&self) -> bool {
        false
    }

    fn reads_output(&self) -> bool {
        !(self.layer.sink.holds_sums() && self.layer.sink.y.has_even_pixels())
    }

    fn bias(&self, item: usize) -> Bias {
        let first = item % self.groups.count * self.groups.filters;
        if self.kernel_applies_bias { self.layer.sink.bias_clamp.for_kernels(first) } else { Bias::default() }
    }

    fn gather(&self) -> Option<&dyn Gather> {
        self.im2col.as_ref().map(|im2col| im2col as _)
    }

    unsafe fn finish(&self, block: &Sums) {
        let (image, group) = (block.item / self.groups.count, block.item % self.groups.count);
        let first = group * self.groups.filters;
        let channels = first + block.features.start..first + block.features.end;
        let mut integers = self.integers;
        if let (Some(integers), Some(im2col)) = (&mut integers, &self.im2col) {
            integers.token_sums = im2col.token_sums(block.workspace);
        }
        let width = self.layer.slides[1].output as isize;
        let strides = Strides { row: block.sum_stride.wrapping_mul(width), col: block.sum_stride };
        let sums =
            Block { image, channels, sums: block.sums, strides, integers, post_ops_done: self.kernel_applies_bias };
        // SAFETY: the driver vouches for the block.
        unsafe { self.layer.sink.finish_pixels(sums, block.tokens.clone()) }
    }
}
