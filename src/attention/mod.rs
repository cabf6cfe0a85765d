//! Scaled dot-product attention, computed as flash attention: a block of keys at a time, with an online softmax.

mod addresses;
mod algorithms;
mod append;
mod batch;
mod call;
mod kv_cache;
mod layout;
mod mask;
mod problem;
mod rows;
mod walk;

use alloc::vec::Vec;

use self::batch::Sequences;
use self::call::Call;
use self::kv_cache::{KvCache, KvShape};
pub use self::mask::Mask;
use self::problem::{Problem, check_rank};
use crate::context::{Context, Resources, context_methods};
use crate::dispatch::{Dispatcher, ExplainedPlan};
use crate::types::{Element, Error, Format, Result};
use crate::view::{MAX_RANK, Raw, TensorMut, TensorRef, TensorSpec};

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
///
/// A query's bits depend only on it, on the keys and values that it sees, and on their positions. So a prompt gives the
/// same results whether it is read whole, in chunks or token by token, alone or in a batch, paged or not.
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
    sequences: Sequences<'a>,
    /// Of the keys and of the values, if they are given as bytes.
    formats: [Option<Format>; 2],
    mask: Option<Mask<'a>>,
    slopes: Option<&'a [f32]>,
    sinks: Option<&'a [f32]>,
    propagates_nan: bool,
    /// A column for each query, and whether the caller's view had too many dimensions.
    log_sum_exp: Option<(Raw<'a, 4>, bool)>,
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
        self.options.sequences.causal = true;
        self
    }

    /// Hides the keys that are this far or further from each query's [position](Attention::offset), on either side.
    /// A causal query then sees `keys` keys, counting its own.
    pub fn window(mut self, keys: usize) -> Self {
        self.options.sequences.window = Some(keys);
        self
    }

    /// Puts the first query at this position among the keys. By default the last query is at the last key.
    pub fn offset(mut self, position: isize) -> Self {
        self.options.sequences.offset = Some(position);
        self
    }

    /// Applies a mask, besides causality and the window.
    pub fn mask(mut self, mask: Mask<'a>) -> Self {
        self.options.mask = Some(mask);
        self
    }

    /// ALiBi: lowers each score by its query head's slope times the distance from the query's
    /// [position](Attention::offset) to the key. That comes after the soft cap.
    pub fn alibi(mut self, slopes: &'a [f32]) -> Self {
        self.options.slopes = Some(slopes);
        self
    }

    /// Gives each query head a sink, as gpt-oss has: one more score in each softmax, whose value is zeros.
    pub fn sinks(mut self, scores: &'a [f32]) -> Self {
        self.options.sinks = Some(scores);
        self
    }

    /// Lets a value that is infinite or NaN spoil results in which its weight is 0, as in a plain product.
    ///
    /// It then spoils those of all queries that see its key, and perhaps those of others. By default, results that are
    /// not finite are computed again without such values.
    pub fn propagate_nan(mut self) -> Self {
        self.options.propagates_nan = true;
        self
    }

    /// Also writes the natural logarithm of each query's sum of exponentials, with its sink's, to a view of `[batch,
    /// query heads, queries]`. With that, results on separate parts of the keys can be merged.
    pub fn log_sum_exp(mut self, output: TensorMut<'a, f32>) -> Self {
        let is_refused = output.axes.padded[..MAX_RANK - 3].iter().any(|axis| axis.len != 1);
        let column = output.raw::<MAX_RANK>().last_axes::<3>().with_outer_axes::<4>().axes([1, 2, 3, 0]);
        self.options.log_sum_exp = Some((column, is_refused));
        self
    }

    /// Gives each sequence of the batch its own number of keys, counting those of its queries.
    pub fn key_lengths(mut self, lengths: &'a [u32]) -> Self {
        self.options.sequences.key_lengths = Some(lengths);
        self
    }

    /// Gives each sequence its own number of queries, so that one call serves a continuous batch of prefill and decoding.
    ///
    /// The queries, the output and a mask then have a batch of 1, and sequence `s` has their rows from `starts[s]` up to
    /// `starts[s + 1]`. So there is one more start than there are sequences, and the first is 0.
    pub fn query_starts(mut self, starts: &'a [u32]) -> Self {
        self.options.sequences.query_starts = Some(starts);
        self
    }

    /// Makes the KV cache a paged one, of `[pages, heads, page size, head size]`. It needs [lengths](Self::key_lengths).
    ///
    /// The table has a row of page numbers for each sequence, all equally long. Entries for keys that a sequence lacks,
    /// or that causality and the window hide from all its queries, may be anything.
    pub fn block_table(mut self, pages: &'a [u32]) -> Self {
        self.options.sequences.block_table = Some(pages);
        self
    }

    /// Takes keys and values as `u8`: each row is the bytes that a GGUF file would hold for it in these formats, which
    /// may be `q8_0`, `q4_0`, `f16`, `bf16` or `f32`. Results are those of `f32` rows with the same values, bit for bit.
    pub fn cache_formats(mut self, keys: Format, values: Format) -> Self {
        self.options.formats = [Some(keys), Some(values)];
        self
    }

    context_methods!('a);

    /// Attends. Each type is `f32`, `f16` or `bf16`, unless the KV cache is [bytes](Self::cache_formats). The
    /// arithmetic is `f32`.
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

    fn run_raw(self, [queries, keys, values, output]: &[Raw<'_, 4>; 4]) -> Result<()> {
        let options = &self.options;
        let kv_cache = &[KvCache::new(keys, options.formats[0])?, KvCache::new(values, options.formats[1])?];
        let problem = Problem::new(options, queries, [kv_cache[0].shape(), kv_cache[1].shape()], output)?;
        self.context.open(|engine, planner, Resources { mut scheduler, log, .. }| {
            problem.for_each_part(|problem| {
                let plan = &algorithms::plan(planner, problem);
                log.record(None, || plan.summary(planner.dispatcher));
                (plan.run)(&Call::new(engine, problem, options, [queries, output], kv_cache), plan, &mut scheduler)
            })
        })
    }
}

impl Dispatcher {
    /// The plans of [`Attention::run`] on these queries, keys, values and output: none if the output is empty, and two if
    /// some sequences have many queries and others few. The options' executor gives the threads, and their engine is
    /// not looked at.
    pub fn plan_attention(&self, options: &Attention<'_>, tensors: [TensorSpec; 4]) -> Result<Vec<ExplainedPlan>> {
        if tensors[1].data != tensors[2].data {
            return Err(Error::InvalidArgument("the keys and the values have one type"));
        }
        check_rank(&tensors.each_ref().map(|tensor| &tensor.axes))?;
        let [queries, keys, values, output] = tensors.map(|tensor| tensor.axes.raw(tensor.data));
        let (planner, options) = (self.planner(options.context.executor), &options.options);
        let kv_cache = [KvShape::new(&keys, options.formats[0])?, KvShape::new(&values, options.formats[1])?];
        let mut plans = Vec::new();
        Problem::new(options, &queries, kv_cache, &output)?.for_each_part(|problem| {
            plans.push(algorithms::explain(&planner, problem));
            Ok(())
        })?;
        Ok(plans)
    }
}
