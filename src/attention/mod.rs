//! Scaled dot-product attention, computed as flash attention: a block of keys at a time, with an online softmax.

mod decode;
mod mask;
mod prefill;
mod problem;
mod rows;
mod totals;
mod walk;

pub use self::mask::Mask;
use self::problem::Problem;
use self::rows::Heads;
use crate::context::{Context, context_methods};
use crate::inventory::Attend;
use crate::{Element, Result, Scratch, TensorMut, TensorRef};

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
        let tensors = [
            Heads::new(queries.origin(), &queries.axes, Q::TYPE)?,
            Heads::new(keys.origin(), &keys.axes, C::TYPE)?,
            Heads::new(values.origin(), &values.axes, C::TYPE)?,
            Heads::new(output.origin(), &output.axes, O::TYPE)?,
        ];
        // SAFETY: the views are checked, and borrowed until the call ends.
        unsafe { self.run_erased(tensors) }
    }

    /// # Safety
    /// The tensors must be valid, and the last one writable.
    unsafe fn run_erased(self, tensors: [Heads; 4]) -> Result<()> {
        let Some(problem) = Problem::new(self.context.engine()?, self.options, tensors)? else { return Ok(()) };
        let Context { executor, scratch, .. } = self.context;
        // SAFETY: the problem's tensors are the caller's.
        Scratch::with(scratch, |scratch| unsafe {
            match problem.is_decoding() {
                true => decode::run(&problem, executor, scratch.workers()),
                false => prefill::run(&problem, executor, scratch.workers()),
            }
        })
    }
}

/// Lays out scratch, in floats. Each part starts on a cache line.
#[derive(Default)]
struct Parts {
    floats: usize,
}

impl Parts {
    fn add(&mut self, floats: usize) -> usize {
        let start = self.floats;
        self.floats += floats.next_multiple_of(Attend::LANES);
        start
    }

    fn bytes(&self) -> usize {
        self.floats * size_of::<f32>()
    }
}
