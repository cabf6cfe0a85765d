//! The cases of a product kernel, which run through the public API with the kernel forced.

use alloc::vec;
use alloc::vec::Vec;

use super::Cause;
use super::matrix::{Matrix, padded, scattered, seeded};
use super::reference::{self, Real};
use super::weights::Weights;
use crate::dispatch::{Query, Reason};
use crate::engine::Engine;
use crate::inventory::{Kernel, Layout, Order, Tile};
use crate::numerics::PACKED_SEGMENT;
use crate::product::{Plan, Product};
use crate::step::{Operand, Step};
use crate::view::{MatMut, MatRef};

/// Two rounds of the longest unrolled loop, and a remainder.
const SHALLOW: usize = 35;
/// A product with fewer features may be packed as rows or computed transposed, and miss the kernel under test. So
/// narrower edges are tested after whole tiles.
const MIN_FEATURES: usize = 16;

pub(super) fn check<T: Real>(engine: &Engine, kernel: &'static Kernel) -> Result<usize, Cause> {
    let engine = engine.forcing(kernel.name)?;
    // Where nothing is packed to the kernel's layout, it reads a view, directly or through an extractor.
    let is_packed = require_chosen(&engine, kernel, &Query::new(kernel.packing.format)).is_ok();
    let mut views =
        [Order::Rows, Order::Columns, Order::Scattered].into_iter().map(|order| Layout { order, ..kernel.packing });
    let unpacked = views.find(|&view| !is_packed && require_chosen(&engine, kernel, &Query::stored(view)).is_ok());
    let bench = Bench { engine, kernel, unpacked };

    let (Tile { features: wide, tokens: tall }, lanes) = (kernel.tile, kernel.lanes);
    let every_height = |m: usize| {
        let m = if m < MIN_FEATURES { m + MIN_FEATURES.next_multiple_of(wide) } else { m };
        (1..=tall).map(move |n| (m, n))
    };
    let several_tiles = (MIN_FEATURES.next_multiple_of(wide) + wide + 1, 2 * tall + 1);
    let every_edge: Vec<_> = (1..=wide).flat_map(every_height).chain([several_tiles]).collect();
    let ragged_widths = (lanes..=wide).step_by(lanes).map(|m| m - lanes / 2);
    let every_tile: Vec<_> = ragged_widths.chain([1, wide]).flat_map(every_height).collect();
    let whole_and_ragged = [(MIN_FEATURES.next_multiple_of(wide), tall), (MIN_FEATURES + 1, tall + 1)];

    let mut cases = bench.run::<T>(SHALLOW / 2 + 2, &every_edge)?;
    for k in 1..=SHALLOW {
        cases += bench.run::<T>(k, &whole_and_ragged)?;
    }
    // The second segment is the first to accumulate, and the third shows the order in which segments add.
    cases += bench.run::<T>(PACKED_SEGMENT + 3, &every_tile)?;
    Ok(cases + bench.run::<T>(2 * PACKED_SEGMENT + 5, &[(MIN_FEATURES + 1, 2)])?)
}

pub(super) fn require_chosen(engine: &Engine, kernel: &'static Kernel, query: &Query) -> Result<(), Cause> {
    if engine.dispatcher().choose_kernel(query).is_ok_and(|choice| choice.kernel == kernel) {
        return Ok(());
    }
    let losers = engine.dispatcher().explain(query).losers;
    let reason = losers.into_iter().find_map(|(loser, reason)| (loser == kernel).then_some(reason));
    Err(Cause::NotChosen(reason.unwrap_or(Reason::Outranked)))
}

/// A kernel, and the way by which weights reach it.
struct Bench {
    engine: Engine,
    kernel: &'static Kernel,
    /// The layout of the view that it is given, or `None` if the library packs the weights.
    unpacked: Option<Layout>,
}

impl Bench {
    /// Checks products of one depth and each m and n. All are corners of one product, so the slow reference runs once.
    fn run<T: Real>(&self, k: usize, sizes: &[(usize, usize)]) -> Result<usize, Cause> {
        let (features, tokens) = sizes.iter().fold((0, 0), |(most_m, most_n), &(m, n)| (m.max(most_m), n.max(most_n)));
        let weights = Weights::<T>::new(features, k)?;
        let stored = self.unpacked.map(|layout| weights.stored(layout)).transpose()?;
        let mut values = seeded(!(k as u64));
        let activations = Matrix::input(padded(tokens, k), |_, _| values.next().unwrap_or_default())?;
        // Every other depth tries what only some kernels do: activations with a step, or a bias and a clamp.
        let has_step = k % 2 == 1 && self.kernel.packing.order == Order::Columns;
        let has_bias = k % 2 == 1 && self.kernel.takes_bias && stored.is_none();
        let apart = Matrix::input(scattered(tokens, k), |token, depth| activations.at(token, depth))?;
        let (bias, min, max): (Vec<T>, _, _) = (values.take(features).collect(), -T::one(), T::one());

        let (mut summed_segment, mut sums) = (0, vec![]);
        for &(m, n) in sizes {
            let ((x, x_shape), y_shape) = (if has_step { &apart } else { &activations }.first_rows(n), padded(n, m));
            let mut y = Matrix::output(y_shape)?;
            let segment = if let Some((stored, _)) = &stored {
                let (w, w_shape) = stored.first_rows(m);
                let plan = Plan::<T>::for_engine(&self.engine, x_shape, w_shape.transposed(), y_shape)?;
                require_chosen(&self.engine, self.kernel, &plan.shape.geometry.query())?;
                plan.run(x, w, y.slice_mut())?;
                plan.prepared.schedule.segment
            } else {
                require_chosen(&self.engine, self.kernel, &Query::new(self.kernel.packing.format).m(m).k(k))?;
                let packed = weights.packed(&self.engine, m)?;
                require_chosen(&self.engine, self.kernel, &packed.query(n, T::TYPE, crate::types::Precision::Exact))?;
                let (x, y) = (MatRef::new(x, x_shape)?, MatMut::new(y.slice_mut(), y_shape)?);
                let steps = [Step::Add(Operand::PerColumn(&bias[..m])), Step::Clamp { min, max }];
                Product::<T>::new()
                    .engine(&self.engine)
                    .epilogue(if has_bias { &steps } else { &[] })
                    .linear(x, &packed, y)?;
                PACKED_SEGMENT
            };
            if segment != summed_segment {
                let sum = |index| {
                    let (token, feature) = (index / features, index % features);
                    let sum = reference::sum(self.kernel, weights.decoded(feature), activations.row(token), segment);
                    if has_bias { num_traits::clamp(sum + bias[feature], min, max) } else { sum }
                };
                (summed_segment, sums) = (segment, (0..tokens * features).map(sum).collect());
            }
            y.verify(format_args!("m = {m}, k = {k}, n = {n}"), |token, feature| sums[token * features + feature])?;
        }
        Ok(sizes.len())
    }
}
