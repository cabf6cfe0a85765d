//! The safe API for products.

mod batch;
mod epilogue;
mod finisher;
mod grouped;
mod integer;
mod plan;
mod request;
mod rounded;

pub use grouped::{Grouped, Projection};
pub use plan::Plan;
pub use rounded::RoundedActivations;

use self::batch::Batch;
pub(crate) use self::epilogue::BiasClamp;
use self::epilogue::Epilogue;
pub(crate) use self::finisher::Finisher;
pub(crate) use self::integer::{Integers, TokenSums, byte_sum};
use self::request::{Orientation, Request};
use crate::context::{Context, context_methods};
use crate::driver::{self, Geometry, Schedule, Small};
use crate::inventory::{Bias, Form, Strides};
use crate::pack::IntegerTerms;
use crate::system_blas::BlasCall;
use crate::{
    DataType, Element, Error, Float, MatMut, MatRef, PackedWeights, Precision, Quantization, Result, Scratch, Step,
    TensorMut, TensorRef,
};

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
    precision: Precision,
    f16_sums: bool,
    input: Option<Quantization<'a>>,
    /// Set by a call on 8-bit activations.
    integer_weights: Option<&'a IntegerTerms>,
    context: Context<'a>,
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
            integer_weights: None,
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
    pub fn matmul(self, a: MatRef<'_, T>, b: MatRef<'_, T>, mut c: MatMut<'_, T>) -> Result<()> {
        let (orientation, geometry) = Orientation::of::<T>(a.shape(), b.shape(), c.shape())?;
        // SAFETY: the views are checked, and the geometry is theirs.
        unsafe { self.run_single(geometry, orientation, [a.origin(), b.origin(), c.origin().cast_const()], None) }
    }

    /// [`matmul`](Product::matmul) for the BLAS, which does nothing and says so unless the product is small. It
    /// follows only the engine, alpha and beta. If those are finite, it raises no floating-point flag that its sums do not.
    #[doc(hidden)]
    #[inline(always)]
    pub fn matmul_if_small(self, a: MatRef<'_, T>, b: MatRef<'_, T>, c: &mut MatMut<'_, T>) -> Result<bool> {
        let (orientation, geometry) = Orientation::of::<T>(a.shape(), b.shape(), c.shape())?;
        let (engine, origins) = (self.context.engine()?, [a.origin(), b.origin(), c.origin().cast_const()]);
        let small = Small::new(&geometry, self.epilogue.alpha, self.epilogue.beta);
        let (Some(small), Some(known)) = (small, engine.shortcuts()) else { return Ok(false) };
        // SAFETY: the views are checked, and the geometry is theirs.
        unsafe { small.run(engine, known, orientation.operands(origins), None) }.map(|()| true)
    }

    /// `c[i] = a[i] * b[i]` for each item of a batch. The inputs' batch dimensions broadcast to `c`'s, as in NumPy.
    pub fn matmul_batch(self, a: TensorRef<'_, T>, b: TensorRef<'_, T>, c: TensorMut<'_, T>) -> Result<()> {
        let (orientation, geometry) = Orientation::of::<T>(a.matrix(), b.matrix(), c.matrix())?;
        let batch = Batch::new(&a, &b, &c)?;
        // SAFETY: the views are checked, and the geometry and the batch are theirs.
        unsafe { self.run(geometry, orientation, [a.origin(), b.origin(), c.origin()], &batch, None) }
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
        let (shape, weights) = (x.shape(), weights.as_read(X::TYPE));
        let geometry = Geometry {
            activation_type: X::TYPE,
            activation_form: Form::of_contiguous(X::TYPE, shape.cols).filter(|_| shape.has_contiguous_rows()),
            activations: shape.byte_strides(size_of::<X>()),
            ..self.linear_geometry((shape.rows, shape.cols), weights, &y)?
        };
        let product = Product { integer_weights: weights.integer().filter(|_| X::TYPE.is_byte()), ..self };
        // SAFETY: the view is checked, and the geometry is its own.
        unsafe { product.run_linear(geometry, x.origin(), weights, y) }
    }

    /// [`linear`](Product::linear) in fast precision, on activations that were rounded beforehand.
    pub fn linear_rounded<Y: Element<Epilogue = T>>(
        self,
        x: &RoundedActivations,
        weights: &PackedWeights,
        y: MatMut<'_, Y>,
    ) -> Result<()> {
        let ((form, origin), weights) = (x.rows_for(weights)?, weights.as_read(DataType::F32));
        let geometry = Geometry {
            precision: Precision::Fast,
            activation_form: Some(form),
            activations: Strides { row: form.bytes(weights.depth()) as isize, col: size_of::<f32>() as isize },
            ..self.linear_geometry(x.sizes(), weights, &y)?
        };
        // SAFETY: the rows are in this form, with no gaps.
        unsafe { self.run_linear(geometry, origin, weights, y) }
    }

    /// Checks the sizes, and gives a geometry that lacks only the activations' type and strides.
    #[inline(always)]
    fn linear_geometry<Y: Element>(
        &self,
        (n, depth): (usize, usize),
        weights: &PackedWeights,
        y: &MatMut<'_, Y>,
    ) -> Result<Geometry> {
        let (m, k) = (weights.features(), weights.depth());
        Error::check_size("columns of x, the weights' depth", k, depth)?;
        Error::check_size("rows of y, one for each token", n, y.shape().rows)?;
        Error::check_size("columns of y, one for each feature", m, y.shape().cols)?;
        Ok(Geometry {
            m,
            k,
            n,
            layout: weights.layout(),
            block: weights.block(),
            packed: true,
            precision: self.precision,
            f16_sums: self.f16_sums,
            activation_type: DataType::F32,
            activation_form: None,
            output_type: Y::TYPE,
            weights: weights.strides(),
            activations: Strides::default(),
            output: y.shape().byte_strides(size_of::<Y>()),
        })
    }

    /// # Safety
    /// `x` must be the origin of activations that have this geometry, which must be the weights' and `y`'s too.
    #[inline(always)]
    unsafe fn run_linear<Y>(
        self,
        geometry: Geometry,
        x: *const u8,
        weights: &PackedWeights,
        mut y: MatMut<'_, Y>,
    ) -> Result<()> {
        let origins = [x, weights.origin(), y.origin().cast_const()];
        // SAFETY: the caller's promises are the same.
        unsafe { self.run_single(geometry, Orientation::RowsAreTokens, origins, None) }
    }

    /// `c = a * b` with the shapes and engine of a plan.
    #[inline]
    pub fn planned(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let is_plain = self.epilogue.passes() == 0 && self.epilogue.output.is_none() && self.input.is_none();
        if is_plain && plan.schedule().direct_on(1, self.context.executor).is_some() {
            return plan.run(a, b, c);
        }
        self.planned_in_full(plan, a, b, c)
    }

    /// Out of line, so that callers of the direct path pay nothing for it.
    #[inline(never)]
    fn planned_in_full(self, plan: &Plan<T>, a: &[T], b: &[T], c: &mut [T]) -> Result<()> {
        let (schedule, origins) = (plan.schedule(), plan.origins(a, b, c)?);
        let product = Product { context: Context { engine: Some(plan.engine()), ..self.context }, ..self };
        // SAFETY: the slices hold the plan's shapes.
        unsafe { product.run_single(schedule.geometry, plan.orientation(), origins, Some(schedule)) }
    }

    /// # Safety
    /// As for [`Self::run`], on a single product.
    #[inline(always)]
    unsafe fn run_single(
        self,
        geometry: Geometry,
        orientation: Orientation,
        origins: [*const u8; 3],
        planned: Option<&Schedule>,
    ) -> Result<()> {
        let (engine, Epilogue { alpha, beta, steps, output }) = (self.context.engine()?, self.epilogue);
        let only_blends = steps.is_empty() && output.is_none() && self.input.is_none();
        // SAFETY: the caller's promises are the same.
        unsafe {
            match (Small::new(&geometry, alpha, beta), engine.shortcuts()) {
                (Some(small), Some(known)) if only_blends => {
                    small.run(engine, known, orientation.operands(origins), self.context.scratch)
                }
                _ => self.run(geometry, orientation, origins, &Batch::SINGLE, planned),
            }
        }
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
        let Self { mut epilogue, input, integer_weights, context, .. } = self;
        let (engine, Context { executor, scratch, .. }) = (context.engine()?, context);
        epilogue.check(geometry.output_type, orientation.swap_if_transposed(geometry.n, geometry.m), batch)?;
        if input.is_some() && !geometry.activation_type.is_byte() {
            return Err(Error::InvalidArgument("`input_quantization` is for i8 and u8 activations"));
        }
        if epilogue.alpha.is_zero() || geometry.k == 0 {
            (epilogue.alpha, geometry.k, planned) = (T::one(), 0, None);
        }
        if let Some(call) = BlasCall::new(engine, &geometry).filter(|_| epilogue.steps.is_empty()) {
            for item in 0..batch.items() {
                // SAFETY: the caller vouches for each item's operands.
                unsafe { call.run(epilogue.alpha, epilogue.beta, orientation.operands(batch.origins(origins, item))) };
            }
            Scratch::with(scratch, |scratch| scratch.last_kernel = Some(call.choice.kernel));
            return Ok(());
        }
        Scratch::with(scratch, |scratch| {
            let (schedule, workers) = match planned {
                Some(schedule) => (schedule, scratch.workers()),
                None => scratch.schedule(engine, &geometry)?,
            };
            let form = schedule.choice.kernel.activations;
            let input = input.unwrap_or(Quantization::NONE);
            let integers = integer_weights.map(|weights| Integers::new(weights, input, &geometry, form)).transpose()?;
            // With no depth the sums are zero bytes, which are also the float 0.
            let integers = integers.filter(|_| geometry.k > 0);
            let is_plain =
                epilogue.passes() == 0 && !integers.is_some_and(|own| own.changes_sums(geometry.output_type));
            if let Some(direct) = schedule.direct_on(batch.items(), executor).filter(|_| is_plain) {
                for item in 0..batch.items() {
                    // SAFETY: the caller vouches for each item's operands.
                    unsafe { direct.run(orientation.operands(batch.origins(origins, item))) };
                }
                return Ok(());
            }
            // One segment's sums get the same bits from a kernel's addition as from a pass of its own.
            let accumulates = epilogue.alpha.is_one()
                && epilogue.beta.is_one()
                && integers.is_none()
                && schedule.is_one_segment()
                && schedule.sums_fit_output();
            let mut epilogue = Epilogue { beta: if accumulates { T::zero() } else { epilogue.beta }, ..epilogue };
            let mut bias = Bias::default();
            if schedule.takes_bias() && !accumulates {
                let mut rest = epilogue;
                bias = rest.take_bias_clamp(orientation == Orientation::RowsAreTokens).for_kernels(0);
                epilogue = if bias.values.is_null() { epilogue } else { rest };
            }
            let request = Request {
                engine,
                geometry: &geometry,
                orientation,
                batch,
                origins,
                epilogue,
                integers,
                accumulates,
                bias,
            };
            // SAFETY: the caller vouches for the operands, and the schedule is the engine's.
            unsafe { driver::run(engine, schedule, &request, executor, workers) }
        })
    }
}
