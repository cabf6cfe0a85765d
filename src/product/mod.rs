//! The safe API for products.

mod algorithms;
mod explain;
mod grouped;
mod plan;
mod problem;
mod request;
mod rounded;

pub use grouped::{Grouped, Projection, Routes};
pub use plan::Plan;
pub use rounded::RoundedActivations;

use self::algorithms::Small;
use self::problem::{Blend, Oriented, Problem, Quantized};
use self::request::{Matrices, Request};
use crate::context::{Context, Resources, context_methods};
use crate::driver::{Geometry, Prepared};
use crate::epilogue::Epilogue;
use crate::inventory::Strides;
use crate::pack::PackedWeights;
use crate::step::Step;
use crate::types::{DataType, Element, Error, Float, IntegerTerms, Precision, Quantization, Result};
use crate::view::{Axes, BatchDims, MatMut, MatRef, NO_BATCH, RawShape, TensorMut, TensorRef, WeightShape};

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
    pub(crate) epilogue: Epilogue<'a, T>,
    precision: Precision,
    f16_sums: bool,
    pub(crate) input: Option<Quantization<'a>>,
    pub(crate) context: Context<'a>,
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
        Self {
            epilogue: Epilogue::plain(),
            precision: Precision::Exact,
            f16_sums: false,
            input: None,
            context: Context::default(),
        }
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

    /// Applies these steps (post-ops) in order, after alpha and beta, while the sums are still in cache.
    #[inline]
    pub fn epilogue(mut self, steps: &'a [Step<'a, T>]) -> Self {
        self.epilogue.steps = steps;
        self
    }

    /// Lets [`linear`](Product::linear) round float activations, where that is faster.
    #[inline]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Lets [`linear`](Product::linear) on `f16` weights round its activations to `f16`, and sum short runs in `f16`,
    /// where the CPU does that at nearly twice the rate. No [`Precision`] implies it, since it can overflow.
    ///
    /// An output is then off by at most 1/15 of the sum of its products' magnitudes, besides underflow, and typically
    /// by 0.15% of an output's size. It is infinite or NaN if an activation or a run's sum passes 65,504.
    #[inline]
    pub fn allow_f16_sums(self, allowed: bool) -> Self {
        Self { f16_sums: allowed, ..self }
    }

    /// Says what 8-bit activations stand for, in all or token by token. By default they stand for themselves.
    ///
    /// An `i32` output gets the exact sums less the zero points. Any other gets them scaled, and then the epilogue.
    #[inline]
    pub fn input_quantization(self, input: Quantization<'a>) -> Self {
        Self { input: Some(input), ..self }
    }

    /// Says what an 8-bit output stands for. It gets `round(value / scale) + zero_point`, saturated, with ties to even.
    #[inline]
    pub fn output_quantization(mut self, scale: f32, zero_point: i32) -> Self {
        self.epilogue.output = Some((scale, zero_point));
        self
    }

    context_methods!('a);

    /// `c = a * b`. To transpose an operand, pass its [`t`](MatRef::t).
    #[inline(always)]
    pub fn matmul(self, a: MatRef<'_, T>, b: MatRef<'_, T>, c: MatMut<'_, T>) -> Result<()> {
        let shape = Oriented::of_matrices(T::FORMAT, a.shape(), b.shape(), c.shape())?;
        self.run_single(shape, Matrices::Unpacked([a.raw(), b.raw(), c.raw()]), None, None)
    }

    /// [`matmul`](Product::matmul) for the BLAS, which does nothing and says so unless the product is small. It
    /// follows only the engine, alpha and beta. If those are finite, it raises no floating-point flag that its sums do not.
    #[doc(hidden)]
    #[inline(always)]
    pub fn matmul_if_small(self, a: MatRef<'_, T>, b: MatRef<'_, T>, c: &mut MatMut<'_, T>) -> Result<bool> {
        let shape = Oriented::of_matrices(T::FORMAT, a.shape(), b.shape(), c.shape())?;
        let mut product =
            Self { epilogue: Epilogue { steps: &[], output: None, ..self.epilogue }, input: None, ..self };
        product.context.scratch = None;
        product.run_if_small(&shape, &Matrices::Unpacked([a.raw(), b.raw(), c.reborrow().raw()]))
    }

    /// `c[i] = a[i] * b[i]` for each item of a batch. The inputs' batch dimensions broadcast to `c`'s, as in NumPy.
    pub fn matmul_batch(self, a: TensorRef<'_, T>, b: TensorRef<'_, T>, c: TensorMut<'_, T>) -> Result<()> {
        let (shape, batch) = batch_shape::<T>([&a.axes, &b.axes, &c.axes])?;
        let (tensors, epilogue) = ([a.raw(), b.raw(), c.raw()], Epilogue { batch: &batch, ..self.epilogue });
        let quantized = Quantized { weights: None, input: self.input };
        Request { shape: &shape, matrices: &Matrices::Batch(&tensors), epilogue, quantized }.run(self.context, None)
    }

    /// `y = x * weightsᵀ`: `x` has a row of k activations for each token, and `y` a row of m outputs.
    ///
    /// | Weights | `x` | `y` |
    /// | --- | --- | --- |
    /// | `f64` | `f64` | `f64` |
    /// | any other | `f32`, `f16`, `bf16` | those, `i8`, `u8` |
    /// | `i8`, `u8` | `i8`, `u8` | all the above, `i32` |
    #[inline(always)]
    pub fn linear<X: Element, Y: Element<Epilogue = T>>(
        self,
        x: MatRef<'_, X>,
        weights: &PackedWeights,
        y: MatMut<'_, Y>,
    ) -> Result<()> {
        let (x, weights, y) = (x.raw(), weights.as_read(X::TYPE), y.raw());
        let shape =
            Oriented { geometry: self.rounding(linear_geometry(&weights.raw(), &x, &y)?), is_transposed: false };
        self.run_single(shape, Matrices::Packed(x, weights, y), weights.integer().filter(|_| X::TYPE.is_byte()), None)
    }

    /// [`linear`](Product::linear) in fast precision, on activations that were rounded beforehand.
    pub fn linear_rounded<Y: Element<Epilogue = T>>(
        self,
        x: &RoundedActivations,
        weights: &PackedWeights,
        y: MatMut<'_, Y>,
    ) -> Result<()> {
        let ((form, rows), weights, y) = (x.rows_for(weights)?, weights.as_read(DataType::F32), y.raw());
        let floats = RawShape { data: DataType::F32, dims: x.sizes(), strides: [0; 2] };
        let geometry = Geometry {
            precision: Precision::Fast,
            activation_form: Some(form),
            activations: Strides { row: rows.strides[0], col: size_of::<f32>() as isize },
            ..self.rounding(linear_geometry(&weights.raw(), &floats, &y)?)
        };
        self.run_single(Oriented { geometry, is_transposed: false }, Matrices::Packed(rows, weights, y), None, None)
    }

    /// `c = a * b` with the shapes and engine of a plan.
    #[inline]
    pub fn planned(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let is_plain = self.epilogue.passes() == 0 && self.epilogue.output.is_none() && self.input.is_none();
        if is_plain && self.context.scratch.is_none() && plan.is_direct_with(self.context.executor.is_some()) {
            return plan.run(a, b, c);
        }
        self.planned_in_full(plan, a, b, c)
    }

    /// Out of line, so that callers of the direct path pay nothing for it.
    #[inline(never)]
    fn planned_in_full(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let product = Product { context: Context { engine: Some(&plan.engine), ..self.context }, ..self };
        product.run_single(plan.shape, plan.matrices(a, b, c)?, None, Some(&plan.prepared))
    }

    /// A geometry with the rounding that these options allow.
    #[inline(always)]
    fn rounding(&self, geometry: Geometry) -> Geometry {
        Geometry { precision: self.precision, f16_sums: self.f16_sums, ..geometry }
    }

    /// The shape must be that of the matrices.
    #[inline(always)]
    fn run_single(
        mut self,
        shape: Oriented,
        matrices: Matrices<'_>,
        integers: Option<&IntegerTerms>,
        held: Option<&Prepared>,
    ) -> Result<()> {
        if self.run_if_small(&shape, &matrices)? {
            return Ok(());
        }
        // Copies, so that the path above can keep the originals in registers.
        let (shape, matrices, quantized) =
            (&{ shape }, &{ matrices }, Quantized { weights: integers, input: self.input });
        Request { shape, matrices, epilogue: self.epilogue, quantized }.run(self.context, held)
    }

    /// Runs the small algorithm if the planner would choose it, which takes only a few comparisons to know.
    #[inline(always)]
    fn run_if_small(&mut self, shape: &Oriented, matrices: &Matrices<'_>) -> Result<bool> {
        let (engine, epilogue) = (self.context.engine()?, &self.epilogue);
        let only_blends = epilogue.steps.is_empty() && epilogue.output.is_none() && self.input.is_none();
        let has_type = shape.geometry.output_type == T::TYPE && !epilogue.alpha.is_zero();
        let small = Small::new(engine.dispatcher(), &shape.geometry, Blend::of(epilogue));
        let Some(small) = small.filter(|_| only_blends && has_type) else { return Ok(false) };
        let mut scheduler = self.context.scratch.as_deref_mut().map(|scratch| {
            let Resources { scheduler, log, .. } = scratch.resources(None);
            let shape = *shape;
            log.record(small.kernel(engine).ok(), move || {
                algorithms::ProductPlan::Small(&small).summary(engine.dispatcher(), &Problem::plain(shape))
            });
            scheduler
        });
        // SAFETY: the shape is that of the matrices.
        unsafe { small.run(engine, matrices.addresses(shape, &NO_BATCH, 0), epilogue, scheduler.as_mut()) }
            .map(|()| true)
    }
}

/// Checks the sizes of `y = x * weightsᵀ`, and gives its geometry in exact precision.
#[inline(always)]
fn linear_geometry(weights: &WeightShape, x: &RawShape<2>, y: &RawShape<2>) -> Result<Geometry> {
    Error::check_size("columns of x, the weights' depth", weights.depth, x.dims[1])?;
    Error::check_size("rows of y, one for each token", x.dims[0], y.dims[0])?;
    Error::check_size("columns of y, one for each feature", weights.features, y.dims[1])?;
    Ok(Geometry::new(weights, x, y))
}

/// Checks the sizes of a batch of `c = a * b`, and gives the shape of an item and the dimensions of the batch.
fn batch_shape<T: Float>([a, b, c]: [&Axes; 3]) -> Result<(Oriented, BatchDims)> {
    let shape = Oriented::of_matrices(T::FORMAT, a.matrix(), b.matrix(), c.matrix())?;
    a.check_broadcast(&c.batch())?;
    b.check_broadcast(&c.batch())?;
    Ok((shape, c.batch()))
}
