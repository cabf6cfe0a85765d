//! Translates a caller's `c = a * b` into the driver's weights, activations and output.

use super::batch::Batch;
use super::epilogue::Epilogue;
use super::integer::Integers;
use crate::dispatch::Costs;
use crate::driver::{Call, Geometry, Operands, Sums};
use crate::inventory::{Bias, Form, Layout, Order};
use crate::{Engine, Error, Float, Precision, Result, Shape};

/// Kernels run along the output's contiguous side, so that side is the features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Orientation {
    /// `a` holds the activations and `b` the transposed weights.
    RowsAreTokens,
    /// The transposed product: `b` holds the transposed activations and `a` the weights.
    RowsAreFeatures,
}

impl Orientation {
    /// Checks that the shapes make a product, and finds its geometry.
    #[inline(always)]
    pub fn of<T: Float>(a: Shape, b: Shape, c: Shape) -> Result<(Self, Geometry)> {
        Error::check_size("rows of b, one for each column of a", a.cols, b.rows)?;
        Error::check_size("rows of c, one for each row of a", a.rows, c.rows)?;
        Error::check_size("columns of c, one for each column of b", b.cols, c.cols)?;
        let lies_by_rows = c.rows == 1 || c.cols != 1 && c.col_stride.unsigned_abs() <= c.row_stride.unsigned_abs();
        let by_rows = match lies_by_rows {
            true => !repays_transposing::<T>(b.transposed(), a, c),
            false => repays_transposing::<T>(a, b.transposed(), c.transposed()),
        };
        let (orientation, weights, activations, output) = match by_rows {
            true => (Self::RowsAreTokens, b.transposed(), a, c),
            false => (Self::RowsAreFeatures, a, b.transposed(), c.transposed()),
        };
        let geometry = Geometry {
            m: weights.rows,
            k: weights.cols,
            n: activations.rows,
            layout: Layout::of_view(T::FORMAT, weights),
            block: const { Layout::panels(T::FORMAT).block() },
            packed: false,
            precision: Precision::Exact,
            f16_sums: false,
            activation_form: Form::of_contiguous(T::TYPE, weights.cols).filter(|_| activations.has_contiguous_rows()),
            activation_type: T::TYPE,
            output_type: T::TYPE,
            weights: weights.byte_strides(size_of::<T>()),
            activations: activations.byte_strides(size_of::<T>()),
            output: output.byte_strides(size_of::<T>()),
        };
        Ok((orientation, geometry))
    }

    /// Maps a pair that is given for `c`'s rows and columns to tokens and features, or back. The two change places if
    /// the product is computed transposed.
    #[inline(always)]
    pub fn swap_if_transposed<V>(self, rows: V, cols: V) -> (V, V) {
        if self == Self::RowsAreTokens { (rows, cols) } else { (cols, rows) }
    }

    #[inline(always)]
    pub fn operands(self, [a, b, c]: [*const u8; 3]) -> Operands {
        let (activations, weights) = self.swap_if_transposed(a, b);
        Operands { weights, activations, output: c.cast_mut() }
    }
}

/// Whether to compute the transposed product, in which activations and weights exchange roles. Its sums must be
/// transposed back, but it may fill more lanes, or find its operands laid out as a kernel wants them.
#[inline(always)]
fn repays_transposing<T: Float>(weights: Shape, activations: Shape, output: Shape) -> bool {
    /// The steps of a product that takes no longer than asking the model would.
    const BRIEF: usize = 128;
    let steps = weights.cols.saturating_mul(activations.rows);
    let is_settled = if weights.rows < 64 { steps <= BRIEF } else { weights.row_stride == 1 };
    if is_settled && output.col_stride == 1 {
        return false;
    }
    let costs = Costs::new([weights.rows, weights.cols, activations.rows], size_of::<T>());
    if weights.row_stride == 1 && output.col_stride == 1 && costs.across() <= 2 * costs.transposing_sums() {
        return false;
    }
    transposing_costs_less::<T>(weights, activations, output)
}

#[inline(never)]
fn transposing_costs_less<T: Float>(weights: Shape, activations: Shape, output: Shape) -> bool {
    // The model knows no caches, so where the activations leave them it must promise to save a fifth.
    let transposed = cost::<T>(activations, weights, output.transposed());
    let is_large = activations.rows.saturating_mul(activations.cols) > 1 << 18;
    transposed + if is_large { transposed / 4 } else { 0 } < cost::<T>(weights, activations, output)
}

/// What the best algorithm for these operands costs, with the transposing passes that it needs.
#[inline(always)]
fn cost<T: Float>(weights: Shape, activations: Shape, output: Shape) -> u64 {
    let costs = Costs::new([weights.rows, weights.cols, activations.rows], size_of::<T>());
    let unless = |is_free: bool, cost: u64| if is_free { 0 } else { cost };
    // Many lines that share a few sets of the L1 cache miss it with each store, and transposing takes several for each.
    let is_crowded = output.cols > 8 && output.col_stride % (2048 / size_of::<T>() as isize) == 0;
    let sums = unless(output.has_contiguous_rows(), costs.transposing_sums() * if is_crowded { 16 } else { 1 });
    sums + match Layout::of_view(T::FORMAT, weights).order {
        Order::Columns => costs.across(),
        Order::Rows if !costs.repays_transposing_rows(Costs::SMALL_BREAK_EVEN) => {
            costs.along(Costs::BREAK_EVEN) + unless(activations.has_contiguous_rows(), costs.transposing_activations())
        }
        _ => costs.across() + costs.transposing_weights(),
    }
}

/// One call, checked.
pub(super) struct Request<'a, T> {
    pub engine: &'a Engine,
    pub geometry: &'a Geometry,
    pub orientation: Orientation,
    pub batch: &'a Batch,
    pub origins: [*const u8; 3],
    pub epilogue: Epilogue<'a, T>,
    /// Present if the sums are integers.
    pub integers: Option<Integers<'a>>,
    /// See [`Call::accumulates`].
    pub accumulates: bool,
    /// See [`Call::bias`].
    pub bias: Bias,
}

// SAFETY: the origins stand for borrowed views. The inputs are only read, and each task writes its own outputs.
unsafe impl<T: Sync> Sync for Request<'_, T> {}

impl<T: Float> Call for Request<'_, T> {
    fn items(&self) -> usize {
        self.batch.items()
    }

    fn operands(&self, item: usize) -> Operands {
        self.orientation.operands(self.batch.origins(self.origins, item))
    }

    fn is_plain(&self) -> bool {
        self.epilogue.passes() == 0 && !self.integers.is_some_and(|own| own.changes_sums(self.geometry.output_type))
    }

    fn reads_output(&self) -> bool {
        !self.epilogue.beta.is_zero()
    }

    fn accumulates(&self) -> bool {
        self.accumulates
    }

    fn bias(&self, _item: usize) -> Bias {
        self.bias
    }

    unsafe fn finish(&self, block: &Sums) {
        // SAFETY: the steps were checked against the output, and the driver vouches for the block.
        unsafe { self.epilogue.apply(self, block) }
    }
}
