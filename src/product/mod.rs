//! The safe API for products.

mod batch;
mod epilogue;
mod plan;
mod request;

pub use batch::{BatchMut, BatchRef};
pub use epilogue::{Operand, Step};
pub use plan::Plan;

use self::batch::Batch;
use self::epilogue::Epilogue;
use self::request::{Orientation, Request};
use crate::driver::{self, Geometry, Schedule};
use crate::{Element, Engine, Error, Executor, Float, MatMut, MatRef, PackedWeights, Result, Scratch};

/// `c = a * b`, on the calling thread.
#[inline]
pub fn matmul<T: Float>(a: MatRef<'_, T>, b: MatRef<'_, T>, c: MatMut<'_, T>) -> Result<()> {
    Product::new().matmul(a, b, c)
}

/// The options of one call: `output = epilogue(alpha * sums + beta * output)`, computed in `T`.
///
/// ```
/// use millstone::{MatMut, MatRef, Operand, PackedWeights, Pool, Product, Step};
///
/// // Two output features, each with three weights; packed once.
/// let weights = PackedWeights::new(MatRef::row_major(&[1.0f32, 1.0, 1.0, -1.0, -1.0, -1.0], 2, 3)?)?;
/// let (pool, bias) = (Pool::new(), [0.5f32, 0.5]);
///
/// let (x, mut y) = ([1.0f32, 2.0, 3.0], [0.0f32; 2]);
/// Product::new()
///     .epilogue(&[Step::Add(Operand::PerColumn(&bias)), Step::Relu])
///     .executor(&pool)
///     .linear(MatRef::row_major(&x, 1, 3)?, &weights, MatMut::row_major(&mut y, 1, 2)?)?;
/// assert_eq!(y, [6.5, 0.0]);
/// # Ok::<(), millstone::Error>(())
/// ```
#[must_use = "a product does nothing until it is given its matrices"]
pub struct Product<'a, T = f32> {
    epilogue: Epilogue<'a, T>,
    engine: Option<&'a Engine>,
    executor: Option<&'a dyn Executor>,
    scratch: Option<&'a mut Scratch>,
}

impl<T: Float> Default for Product<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Float> Product<'a, T> {
    /// A plain product, on the native engine and the calling thread.
    #[inline]
    pub fn new() -> Self {
        Self { epilogue: Epilogue::plain(), engine: None, executor: None, scratch: None }
    }

    /// Scales the sums. At 0 the inputs are not read, as in BLAS.
    #[inline]
    pub fn alpha(mut self, alpha: T) -> Self {
        self.epilogue.alpha = alpha;
        self
    }

    /// Adds this multiple of the output's old values. At 0, the default, they are not read, even if they are NaN.
    #[inline]
    pub fn beta(mut self, beta: T) -> Self {
        self.epilogue.beta = beta;
        self
    }

    /// Applies these steps in order, after alpha and beta, while the sums are still in cache.
    #[inline]
    pub fn epilogue(mut self, steps: &'a [Step<'a, T>]) -> Self {
        self.epilogue.steps = steps;
        self
    }

    /// Uses these threads if the product is large enough to gain. The result is the same, bit for bit.
    #[inline]
    pub fn executor(self, executor: &'a dyn Executor) -> Self {
        Self { executor: Some(executor), ..self }
    }

    /// Dispatches with this engine instead of [`Engine::native`].
    #[inline]
    pub fn engine(self, engine: &'a Engine) -> Self {
        Self { engine: Some(engine), ..self }
    }

    /// Works in this memory instead of the calling thread's own.
    #[inline]
    pub fn scratch(self, scratch: &'a mut Scratch) -> Self {
        Self { scratch: Some(scratch), ..self }
    }

    /// `c = a * b`. To transpose an operand, pass its [`t`](MatRef::t).
    #[inline]
    pub fn matmul(self, a: MatRef<'_, T>, b: MatRef<'_, T>, mut c: MatMut<'_, T>) -> Result<()> {
        let (orientation, geometry) = Orientation::of::<T>(a.shape(), b.shape(), c.shape())?;
        let origins = [a.origin(), b.origin(), c.origin().cast_const()];
        // SAFETY: the views are checked, and the geometry is theirs.
        unsafe { self.run(geometry, orientation, origins, &Batch::SINGLE, None) }
    }

    /// `c[i] = a[i] * b[i]` for each item of a batch. The inputs' batch dimensions broadcast to `c`'s, as in NumPy.
    pub fn matmul_batch(self, a: BatchRef<'_, T>, b: BatchRef<'_, T>, c: BatchMut<'_, T>) -> Result<()> {
        let (orientation, geometry) = Orientation::of::<T>(a.matrix(), b.matrix(), c.matrix())?;
        let batch = Batch::new(&a, &b, &c)?;
        // SAFETY: the views are checked, and the geometry and the batch are theirs.
        unsafe { self.run(geometry, orientation, [a.origin(), b.origin(), c.origin()], &batch, None) }
    }

    /// `y = x * weightsᵀ`: `x` has a row of k activations for each token, and `y` a row of m outputs.
    #[inline]
    pub fn linear<X: Element, Y: Element>(
        self,
        x: MatRef<'_, X>,
        weights: &PackedWeights,
        mut y: MatMut<'_, Y>,
    ) -> Result<()> {
        let (m, k, n) = (weights.features(), weights.depth(), x.shape().rows);
        Error::check_size("columns of x, the weights' depth", k, x.shape().cols)?;
        Error::check_size("rows of y, one for each token", n, y.shape().rows)?;
        Error::check_size("columns of y, one for each feature", m, y.shape().cols)?;
        let geometry = Geometry {
            m,
            k,
            n,
            layout: weights.layout(),
            packed: true,
            activation_type: X::TYPE,
            output_type: Y::TYPE,
            weights: weights.strides(),
            activations: x.shape().byte_strides(size_of::<X>()),
            output: y.shape().byte_strides(size_of::<Y>()),
        };
        let origins = [x.origin(), weights.origin(), y.origin().cast_const()];
        // SAFETY: the views are checked, and the geometry is theirs and the weights'.
        unsafe { self.run(geometry, Orientation::RowsAreTokens, origins, &Batch::SINGLE, None) }
    }

    /// `c = a * b` with the shapes and engine of a plan.
    #[inline]
    pub fn planned(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let schedule = plan.schedule();
        if schedule.direct.is_some() && self.epilogue.passes() == 0 && schedule.useful_threads(1, self.executor) == 1 {
            return plan.run(a, b, c);
        }
        self.planned_in_full(plan, a, b, c)
    }

    /// Out of line, so that callers of the direct path pay nothing for it.
    #[inline(never)]
    fn planned_in_full(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let (schedule, origins) = (plan.schedule(), plan.origins(a, b, c)?);
        let product = Product { engine: Some(plan.engine()), ..self };
        // SAFETY: the slices hold the plan's shapes.
        unsafe { product.run(schedule.geometry, plan.orientation(), origins, &Batch::SINGLE, Some(schedule)) }
    }

    /// # Safety
    /// `origins` must be those of `a`, `b` and a writable `c` that have this geometry, orientation and batch.
    /// `planned` must be this geometry's schedule on this engine.
    #[inline]
    unsafe fn run(
        self,
        mut geometry: Geometry,
        orientation: Orientation,
        origins: [*const u8; 3],
        batch: &Batch,
        mut planned: Option<&Schedule>,
    ) -> Result<()> {
        let Self { mut epilogue, engine, executor, scratch } = self;
        let engine = if let Some(engine) = engine { engine } else { Engine::native()? };
        if epilogue.alpha.is_zero() || geometry.k == 0 {
            (epilogue.alpha, geometry.k, planned) = (T::one(), 0, None);
        }
        let request = Request::new(engine, &geometry, orientation, origins, batch, epilogue)?;
        Scratch::with(scratch, |scratch| {
            let (schedule, seats) = match planned {
                Some(schedule) => (schedule, scratch.seats()),
                None => scratch.schedule(engine, &geometry)?,
            };
            if schedule.choice.kernel.accumulator != T::TYPE {
                return Err(Error::InvalidArgument(
                    "the product's type is not the one that these weights are summed in",
                ));
            }
            // SAFETY: the caller vouches for the operands, and the schedule is the engine's.
            unsafe { driver::run(engine, schedule, &request, executor, seats) }
        })
    }
}
