//! Products whose shapes are known beforehand.

use core::marker::PhantomData;

use super::Product;
use super::algorithms::{self, ProductPlan, Source, Storage};
use super::problem::{Oriented, Problem};
use super::request::Matrices;
use crate::dispatch::{Choice, PlanSummary};
use crate::driver::{Addresses, DirectCalls, Prepared};
use crate::engine::Engine;
use crate::types::{Error, Float, Result};
use crate::view::{Extent, MatMut, MatRef, Shape};

/// `c = a * b` for fixed shapes, checked and dispatched once. A small product then calls its kernel directly.
///
/// ```
/// use millstone::{Plan, Shape};
///
/// let square = Shape::row_major(2, 2);
/// let plan = Plan::<f32>::new(square, square, square)?;
/// let mut c = [0.0; 4];
/// plan.run(&[1.0, 2.0, 3.0, 4.0], &[0.0, 1.0, 1.0, 0.0], &mut c)?;
/// assert_eq!(c, [2.0, 1.0, 4.0, 3.0]);
/// # Ok::<(), millstone::Error>(())
/// ```
///
/// For alpha, beta, an epilogue or threads, pass it to [`Product::planned`].
#[derive(Clone, Debug)]
pub struct Plan<T> {
    pub(super) engine: Engine,
    pub(crate) shape: Oriented,
    pub(crate) prepared: Prepared,
    /// Of a product with no epilogue, on one thread.
    summary: PlanSummary,
    /// Present if kernel calls are all that there is to that product.
    calls: Option<DirectCalls>,
    /// Whether those are its plan on any threads too.
    is_single_threaded: bool,
    shapes: [Shape; 3],
    extents: [Extent; 3],
    element: PhantomData<T>,
}

impl<T: Float> Plan<T> {
    /// A plan on the native engine.
    pub fn new(a: Shape, b: Shape, c: Shape) -> Result<Self> {
        Self::for_engine(Engine::native()?, a, b, c)
    }

    /// A plan on this engine.
    pub fn for_engine(engine: &Engine, a: Shape, b: Shape, c: Shape) -> Result<Self> {
        let extents = [Extent::of(&a.axes())?, Extent::of(&b.axes())?, Extent::of_output(&c.axes())?];
        extents.iter().try_for_each(|extent| extent.check_bytes(T::TYPE))?;
        let (shape, planner) = (Oriented::of_matrices(T::FORMAT, a, b, c)?, &engine.dispatcher().planner(None));
        let (problem, prepared) = (Problem::plain(shape), Prepared::new(planner, shape.geometry)?);
        let storage = &mut Storage::default();
        let (plan, _) = algorithms::plan(planner, &problem, Source::Held(&prepared), storage)?;
        let (calls, is_single_threaded) = match &plan {
            ProductPlan::Small(small) => (small.calls(engine), true),
            ProductPlan::Direct(_) => (prepared.direct.clone(), planner.model.shares(prepared.schedule.work) <= 1),
            _ => (None, false),
        };
        let summary = plan.summary(engine.dispatcher(), &problem);
        summary.choice.ok_or(Error::NoKernel(shape.geometry.query()))?;
        let (engine, shapes, element) = (engine.clone(), [a, b, c], PhantomData);
        Ok(Self { engine, shape, prepared, summary, calls, is_single_threaded, shapes, extents, element })
    }

    /// Computes the product on the calling thread. Each slice must [span](Shape::span) its shape.
    #[inline]
    pub fn run(&self, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let Some(calls) = &self.calls else { return Product::new().planned_in_full(self, a, b, c) };
        let [a, b, c] = self.origins(a, b, c)?;
        let [activations, weights] = self.shape.swapped(a, b);
        // SAFETY: the slices hold the shapes that the engine's calls were made for.
        unsafe { calls.run(Addresses(weights.cast(), activations.cast(), c.cast())) };
        Ok(())
    }

    /// The kernel of its [summary](Plan::summary).
    pub fn choice(&self) -> Choice {
        self.summary.choice.expect("a product has a kernel")
    }

    /// What [`run`](Plan::run) runs.
    pub fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    /// Whether [`run`](Plan::run) is no more than kernel calls, and is also the plan of a call that has threads.
    #[inline]
    pub(super) fn is_direct_with(&self, has_threads: bool) -> bool {
        self.calls.is_some() && (self.is_single_threaded || !has_threads)
    }

    #[inline]
    fn origins(&self, a: &[T], b: &[T], c: &mut [T]) -> Result<[*mut T; 3]> {
        let [in_a, in_b, in_c] = self.extents;
        Ok([in_a.origin_in(a)?, in_b.origin_in(b)?, in_c.origin_in(c)?])
    }

    #[inline]
    pub(super) fn matrices<'a>(&self, a: &'a [T], b: &'a [T], c: &'a mut [T]) -> Result<Matrices<'a>> {
        let ([a, b, c], shapes) = (self.origins(a, b, c)?, self.shapes);
        // SAFETY: the slices hold the shapes, which were checked, and are borrowed for as long.
        let (a, b, c) =
            unsafe { (MatRef::from_raw(a, shapes[0]), MatRef::from_raw(b, shapes[1]), MatMut::from_raw(c, shapes[2])) };
        Ok(Matrices::Unpacked([a.raw(), b.raw(), c.raw()]))
    }
}
