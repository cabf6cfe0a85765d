//! Pointwise (1 x 1) convolution on NCHW images, as the transposed product: pixels are features, and filters are
//! tokens.
//!
//! Neither image is transposed, only the filters. Each output is the same chain as in [`dense`](super::dense).

use super::groups::{Groups, PANEL};
use super::{Layer, copies, dense};
use crate::driver::{self, Call, Capacity, Gather, Geometry, Operands, Sums, Wanted, staged_stride};
use crate::inventory::{KernelSpec, Layout, Order, Pass, Strides};
use crate::{DataType, Executor, Format, PackedWeights, Result, Scratch};

const PANELS: Layout = Layout::panels(Format::F32);
/// Few enough that they stay near while all filters pass over them.
const TASK_PIXELS: usize = 256;
const MAX_FILTER_BYTES: usize = 3 << 20;

struct Pointwise<'a> {
    layer: &'a Layer<'a>,
    groups: &'a Groups,
    /// From one filter's row to the next.
    stride: usize,
    /// The most filters in a task.
    filters: usize,
}

fn row_stride(weights: &PackedWeights) -> usize {
    staged_stride(weights.depth() * size_of::<f32>())
}

/// Whether this algorithm can serve a layer, and is faster than transposing to NHWC and back.
pub(super) fn suits(layer: &Layer<'_>, groups: &Groups) -> bool {
    /// Transposing an element takes about as long as this many multiply-adds.
    const TRANSPOSE: u128 = 6;
    let (x, y, weights) = (&layer.x, &layer.sink.y, groups.weights());
    let serves = layer.is_pointwise() && weights.layout() == PANELS && layer.sink.is_whole();
    let fits = row_stride(weights) <= MAX_FILTER_BYTES / KernelSpec::MAX_TILE_SIDE;
    serves && fits && x.has_contiguous_pixels() && y.has_contiguous_pixels() && {
        let [m, k, n] = [groups.filters, weights.depth(), y.sizes.area()].map(|size| size as u128);
        let padded = |size: u128| size.next_multiple_of(PANEL as u128);
        (padded(n) + TRANSPOSE) * m * k <= n * (padded(m) * k + TRANSPOSE * (m + k))
    }
}

/// # Safety
/// The layer must fit the filters of these groups, and [suit](suits) this algorithm.
pub(super) unsafe fn run(
    layer: &Layer<'_>,
    groups: &Groups,
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let (y, engine, weights) = (&layer.sink.y, layer.sink.finisher.engine, groups.weights());
    let geometry = Geometry {
        m: y.sizes.area(),
        n: groups.filters,
        layout: Layout { order: Order::Columns, ..PANELS },
        output_type: y.data,
        weights: layer.x.by_pixel(),
        output: y.by_pixel().transposed(),
        ..dense::geometry(weights)
    };
    let (schedule, workers) = scratch.schedule(engine, &geometry)?;
    let (stride, tile) = (row_stride(weights), schedule.choice.kernel.tile.tokens);
    let filters = (MAX_FILTER_BYTES / stride / tile * tile).min(geometry.n.next_multiple_of(tile));
    // SAFETY: the schedule is the engine's, and each item's operands are the geometry's.
    unsafe { driver::run(engine, schedule, &Pointwise { layer, groups, stride, filters }, executor, workers) }
}

impl Call for Pointwise<'_> {
    fn items(&self) -> usize {
        self.layer.x.sizes.images * self.groups.count
    }

    fn operands(&self, item: usize) -> Operands {
        let (image, group) = (item / self.groups.count, item % self.groups.count);
        Operands {
            weights: self.layer.x.at(image, group * self.groups.spacing.channels, [0, 0]),
            activations: self.groups.origin(group, 0),
            output: self.layer.sink.y.at(image, group * self.groups.filters, [0, 0]),
        }
    }

    fn is_plain(&self) -> bool {
        false
    }

    fn reads_output(&self) -> bool {
        self.layer.sink.finisher.reads_output()
    }

    fn gather(&self) -> Option<&dyn Gather> {
        Some(self)
    }

    unsafe fn finish(&self, block: &Sums) {
        let (image, group) = (block.item / self.groups.count, block.item % self.groups.count);
        let first = group * self.groups.filters;
        let tokens = first + block.tokens.start..first + block.tokens.end;
        let sums = Sums { item: image, tokens, features: block.features.clone(), ..*block };
        // SAFETY: the driver vouches for the block.
        unsafe { self.layer.sink.finish_by_channel(&sums, false) }
    }
}

impl Gather for Pointwise<'_> {
    fn capacity(&self) -> Capacity {
        Capacity {
            task_features: TASK_PIXELS,
            least_tokens: 1,
            task_tokens: self.filters,
            tokens: self.filters,
            bytes: self.filters * self.stride,
        }
    }

    /// Transposes all of a task's filters from panels into rows, once for all its pixels.
    unsafe fn rows(&self, wanted: &Wanted<'_>) -> (*const u8, isize) {
        const SIZE: isize = size_of::<f32>() as isize;
        assert!(wanted.task.len() <= self.filters);
        let (group, weights) = (wanted.item % self.groups.count, self.groups.weights());
        let input = Strides { row: SIZE, col: weights.strides().col };
        let output = Strides { row: self.stride as isize, col: SIZE };
        let row =
            |filter: usize, depth| wanted.workspace.wrapping_offset(output.offset(filter - wanted.task.start, depth));
        let mut filter = if wanted.is_new { wanted.task.start } else { wanted.task.end };
        while filter < wanted.task.end {
            let (lane, end) = (filter % PANEL, wanted.task.end.min((filter + 1).next_multiple_of(PANEL)));
            let from = self.groups.origin(group, filter - lane).wrapping_offset(input.offset(lane, 0));
            let pass = Pass { rows: end - filter, cols: weights.depth(), input, output, ..Pass::default() };
            // SAFETY: the filters lie within one panel, and the workspace has a row for each of the task's.
            unsafe { copies::copy(self.layer.sink.finisher.engine, DataType::F32, &pass, from, row(filter, 0)) };
            filter = end;
        }
        (row(wanted.tokens.start, wanted.depth.start), output.row)
    }
}
