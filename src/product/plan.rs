//! Products whose shapes are known beforehand.

use super::Product;
use super::request::Orientation;
use crate::dispatch::Choice;
use crate::driver::{Schedule, Small};
use crate::system_blas::BlasCall;
use crate::view::Extent;
use crate::{Engine, Float, Result, Shape};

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
    engine: Engine,
    schedule: Schedule,
    small: Option<Small<T>>,
    orientation: Orientation,
    extents: [Extent; 3],
}

impl<T: Float> Plan<T> {
    /// A plan on the native engine.
    pub fn new(a: Shape, b: Shape, c: Shape) -> Result<Self> {
        Self::for_engine(Engine::native()?, a, b, c)
    }

    /// A plan on this engine.
    pub fn for_engine(engine: &Engine, a: Shape, b: Shape, c: Shape) -> Result<Self> {
        let extents = [Extent::of(&a.axes())?, Extent::of(&b.axes())?, Extent::of_output(&c.axes())?];
        if extents.iter().any(|extent| extent.len > isize::MAX as usize / size_of::<T>()) {
            return Err(crate::Error::SizeOverflow);
        }
        let (orientation, geometry) = Orientation::of::<T>(a, b, c)?;
        let mut schedule = Schedule::new(engine, geometry)?;
        schedule.direct.take_if(|_| BlasCall::new(engine, &geometry).is_some());
        let small = Small::new(&geometry, T::one(), T::zero());
        Ok(Self { engine: engine.clone(), schedule, small, orientation, extents })
    }

    /// Computes the product on the calling thread. Each slice must [span](Shape::span) its shape.
    #[inline]
    pub fn run(&self, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let Some(direct) = &self.schedule.direct else { return self.run_blocked(a, b, c) };
        let operands = self.orientation.operands(self.origins(a, b, c)?);
        // SAFETY: the slices hold the shapes that the schedule was made for.
        unsafe { direct.run(operands) };
        Ok(())
    }

    #[inline(never)]
    fn run_blocked(&self, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let (Some(small), Some(known)) = (&self.small, self.engine.shortcuts()) else {
            return Product::new().planned_in_full(self, a, b, c);
        };
        let operands = self.orientation.operands(self.origins(a, b, c)?);
        // SAFETY: the slices hold the shapes that it was made for.
        unsafe { small.run(&self.engine, known, operands, None) }
    }

    /// What dispatch chose for a product with no epilogue.
    pub fn choice(&self) -> Choice {
        BlasCall::new(&self.engine, &self.schedule.geometry).map_or(self.schedule.choice, |call| call.choice)
    }

    #[inline]
    pub(super) fn origins(&self, a: &[T], b: &[T], c: &mut [T]) -> Result<[*const u8; 3]> {
        let [in_a, in_b, in_c] = self.extents;
        Ok([in_a.origin_in(a)?, in_b.origin_in(b)?, in_c.origin_in(c)?].map(|origin| origin.cast_const().cast()))
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(crate) fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub(super) fn orientation(&self) -> Orientation {
        self.orientation
    }
}
