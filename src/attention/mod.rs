//! Scaled dot-product attention, computed as flash attention: a block of keys at a time, with an online softmax.

mod algorithms;
mod call;
mod layout;
mod mask;
mod problem;
mod rows;
mod totals;
mod walk;

use alloc::vec::Vec;

use self::call::Call;
pub use self::mask::Mask;
use self::problem::{Problem, check_rank};
use crate::context::{Context, Resources, context_methods};
use crate::dispatch::{Dispatcher, ExplainedPlan};
use crate::types::{Element, Error, Result};
use crate::view::{Raw, TensorMut, TensorRef, TensorSpec};

/// The options of one call: `output = softmax(scale * queries * keysᵀ + mask) * values`.
///
/// Tensors are `[batch, heads, length, head size]`, with any strides, so any layout of a KV cache is a view. Leading
/// dimensions of 1 may be left out.
///
/// ```
/// use millstone::{Attention, TensorMut, TensorRef, f16};
///
/// // GQA: two query heads share one head of a KV cache, which has room for 8 tokens and holds 3.
/// let (queries, mut output) = ([0.5f32; 2 * 4], [0.0f32; 2 * 4]);
/// let (keys, values) = ([f16::ONE; 8 * 4], [f16::from_f32(2.0); 8 * 4]);
/// Attention::new().causal().run(
///     TensorRef::new(&queries, &[2, 1, 4])?,
///     TensorRef::strided(&keys, &[1, 3, 4], &[8 * 4, 4, 1])?,
///     TensorRef::strided(&values, &[1, 3, 4], &[8 * 4, 4, 1])?,
///     TensorMut::new(&mut output, &[2, 1, 4])?,
/// )?;
/// assert_eq!(output, [2.0; 8]);
/// # Ok::<(), millstone::Error>(())
/// ```
///
/// A hidden key and its value never affect a result, even if they hold NaN. A query that sees no key gives zeros.
#[derive(Default)]
#[must_use = "attention does nothing until it is run"]
pub struct Attention<'a> {
    options: Options<'a>,
    context: Context<'a>,
}

#[derive(Clone, Copy, Default)]
struct Options<'a> {
    scale: Option<f32>,
    cap: Option<f32>,
    causal: bool,
    window: Option<usize>,
    offset: Option<isize>,
    mask: Option<Mask<'a>>,
}

impl<'a> Attention<'a> {
    /// The longest query, key or value.
    pub const MAX_HEAD_SIZE: usize = 1024;

    /// Each query sees all keys, on the native engine and the calling thread.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies scores by this instead of `1 / sqrt(head size)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Turns each scaled score `s` into `cap * tanh(s / cap)`, before the mask is added.
    pub fn soft_cap(mut self, cap: f32) -> Self {
        self.options.cap = Some(cap);
        self
    }

    /// Hides the keys after each query's [position](Attention::offset).
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// Hides the keys that are this far or further from each query's [position](Attention::offset), on either side.
    /// A causal query then sees `keys` keys, counting its own.
    pub fn window(mut self, keys: usize) -> Self {
        self.options.window = Some(keys);
        self
    }

    /// Puts the first query at this position among the keys. By default the last query is at the last key.
    pub fn offset(mut self, position: isize) -> Self {
        self.options.offset = Some(position);
        self
    }

    /// Applies a mask, besides causality and the window.
    pub fn mask(mut self, mask: Mask<'a>) -> Self {
        self.options.mask = Some(mask);
        self
    }

    context_methods!('a);

    /// Attends. Each type is `f32`, `f16` or `bf16`, and the arithmetic is `f32`.
    ///
    /// In grouped-query attention (GQA), with `g` query heads for each KV head, query head `h` uses KV head `h / g`.
    /// The output has the queries' dimensions, but the values' head size.
    pub fn run<Q: Element, C: Element, O: Element>(
        self,
        queries: TensorRef<'_, Q>,
        keys: TensorRef<'_, C>,
        values: TensorRef<'_, C>,
        output: TensorMut<'_, O>,
    ) -> Result<()> {
        check_rank(&[&queries.axes, &keys.axes, &values.axes, &output.axes])?;
        self.run_raw(&[queries.raw(), keys.raw(), values.raw(), output.raw()])
    }

    fn run_raw(self, tensors: &[Raw<'_, 4>; 4]) -> Result<()> {
        let options = &self.options;
        self.context.open(|engine, planner, Resources { mut scheduler, log, .. }| {
            let [queries, keys, values, output] = tensors;
            let Some(problem) = &Problem::new(options, [queries, keys, values, output])? else { return Ok(()) };
            let plan = &algorithms::plan(planner, problem);
            log.record(None, || plan.summary(planner.dispatcher));
            (plan.run)(&Call::new(engine, problem, tensors, &options.mask), plan, &mut scheduler)
        })
    }
}

impl Dispatcher {
    /// The plan of [`Attention::run`] on these queries, keys, values and output, or none if the output is empty. The
    /// options' executor gives the threads, and their engine is not looked at.
    pub fn plan_attention(&self, options: &Attention<'_>, tensors: [TensorSpec; 4]) -> Result<Vec<ExplainedPlan>> {
        if tensors[1].data != tensors[2].data {
            return Err(Error::InvalidArgument("the keys and the values have one type"));
        }
        check_rank(&tensors.each_ref().map(|tensor| &tensor.axes))?;
        let shapes = tensors.map(|tensor| tensor.axes.raw(tensor.data));
        let problem = Problem::new(&options.options, shapes.each_ref())?;
        let planner = self.planner(options.context.executor);
        Ok(problem.iter().map(|problem| algorithms::explain(&planner, problem)).collect())
    }
}
