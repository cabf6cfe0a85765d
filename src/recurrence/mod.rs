//! The layers of hybrid models that carry a state from token to token.

mod algorithms;
mod batch;
mod call;
mod convolution;
mod problem;
mod staging;

use self::batch::{Sequences, check_rank};
use self::call::{Call, Rule};
use self::problem::Problem;
use crate::context::{Context, Resources, context_methods};
use crate::dispatch::{Dispatcher, ExplainedPlan};
use crate::inventory::Operation;
use crate::types::{Element, Result};
use crate::view::{TensorMut, TensorRef, TensorSpec};

/// The options of one call of a recurrent layer: the [gated delta rule](Self::gated_delta_rule), Mamba-2's
/// [selective scan](Self::selective_scan), or the [short convolution](Self::short_convolution) that comes before them.
///
/// Each takes any number of tokens, and updates an `f32` state in place. A new sequence's state is zeros. Tensors have
/// any strides, and leading dimensions of 1 may be left out. Inputs and outputs are `f32`, `f16` or `bf16`, and the
/// arithmetic is `f32`.
///
/// A sequence gives the same bits whether it is read whole, in chunks or token by token, alone or in a batch.
///
/// ```
/// use millstone::{DeltaRule, Recurrence, TensorMut, TensorRef};
///
/// // Two tokens of one head. The first stores 6 under a key, and the second moves that halfway to 2.
/// let (keys, mut state, mut output) = (TensorRef::new(&[1.0f32, 0.0, 1.0, 0.0], &[2, 1, 2])?, [0.0; 2], [0.0f32; 2]);
/// let inputs = DeltaRule {
///     queries: keys,
///     keys,
///     values: TensorRef::new(&[6.0, 2.0], &[2, 1, 1])?,
///     log_decays: TensorRef::new(&[0.0, 0.0], &[2, 1])?,
///     betas: TensorRef::new(&[1.0, 0.5], &[2, 1])?,
/// };
/// Recurrence::new().scale(1.0).gated_delta_rule(
///     inputs,
///     TensorMut::new(&mut state, &[1, 2, 1])?,
///     TensorMut::new(&mut output, &[2, 1, 1])?,
/// )?;
/// assert_eq!((output, state), ([6.0, 4.0], [4.0, 0.0]));
/// # Ok::<(), millstone::Error>(())
/// ```
#[derive(Default)]
#[must_use = "it does nothing until it is given an operator"]
pub struct Recurrence<'a> {
    options: Options<'a>,
    context: Context<'a>,
}

#[derive(Clone, Copy, Default)]
struct Options<'a> {
    scale: Option<f32>,
    tiles_heads: bool,
    sequences: Sequences<'a>,
}

/// The inputs of the gated delta rule, as in Gated DeltaNet and Qwen3-Next.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a, T> {
    /// `[batch, tokens, key heads, key size]`.
    pub queries: TensorRef<'a, T>,
    /// The same. Models normalise them first, without which the state may grow without bound.
    pub keys: TensorRef<'a, T>,
    /// `[batch, tokens, heads, value size]`.
    pub values: TensorRef<'a, T>,
    /// `[batch, tokens, heads]`: the natural logarithm of the share of the state that each token keeps, often called g.
    pub log_decays: TensorRef<'a, f32>,
    /// The same dimensions: how far each token moves what its key recalls towards its value.
    pub betas: TensorRef<'a, f32>,
}

/// The inputs of Mamba-2's selective scan, by their names in that model.
#[derive(Clone, Copy, Debug)]
pub struct SelectiveScan<'a, T> {
    /// `[batch, tokens, heads, head size]`. Errors and plans call these the values.
    pub x: TensorRef<'a, T>,
    /// `[batch, tokens, heads]`: the time steps, after their bias and [softplus](crate::Step::Softplus).
    pub dt: TensorRef<'a, f32>,
    /// The rate of each head, which is negative if its state decays.
    pub a: &'a [f32],
    /// `[batch, tokens, groups, state size]`: the keys.
    pub b: TensorRef<'a, T>,
    /// The same: the queries.
    pub c: TensorRef<'a, T>,
    /// For each head, the factor of `x` in the output.
    pub d: Option<&'a [f32]>,
}

impl<'a> Recurrence<'a> {
    /// The longest key, which Mamba-2 calls the state size.
    pub const MAX_KEY_SIZE: usize = 1024;
    /// The most taps of a short convolution.
    pub const MAX_TAPS: usize = 256;

    /// Each item of the batch is a sequence with a state of its own, on the native engine and the calling thread.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the delta rule's outputs by this instead of `1 / sqrt(key size)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Gives head `h` the key head `h % key heads`, as ggml's delta rule does. By default, neighbours share one.
    pub fn tiled_heads(mut self) -> Self {
        self.options.tiles_heads = true;
        self
    }

    /// Gives each sequence its own number of tokens, so that one call serves a continuous batch of prefill and decoding.
    ///
    /// All tensors but the state then have a batch of 1, and sequence `s` has their tokens from `starts[s]` up to
    /// `starts[s + 1]`. So there is one more start than there are sequences, the first is 0, and the last is the tokens.
    pub fn token_starts(mut self, starts: &'a [u32]) -> Self {
        self.options.sequences.starts = Some(starts);
        self
    }

    /// Says which of a pool of states each sequence has. Sequences that name the same one take it in turn.
    pub fn state_slots(mut self, slots: &'a [u32]) -> Self {
        self.options.sequences.slots = Some(slots);
        self
    }

    context_methods!('a);

    /// For each token and head: `S = exp(log decay) * S`, then `S += key (beta * (value - keyᵀ S))ᵀ`, and the output is
    /// `scale * queryᵀ S`.
    ///
    /// The state is `[sequences, heads, key size, value size]`, and is fastest with contiguous rows. The output has the
    /// values' dimensions.
    pub fn gated_delta_rule<T: Element, O: Element>(
        self,
        DeltaRule { queries, keys, values, log_decays, betas }: DeltaRule<'_, T>,
        state: TensorMut<'_, f32>,
        output: TensorMut<'_, O>,
    ) -> Result<()> {
        check_rank(4, &[&queries.axes, &keys.axes, &values.axes, &state.axes, &output.axes])?;
        check_rank(3, &[&log_decays.axes, &betas.axes])?;
        let (rule, state, output) = (Rule::Delta { scale: self.options.scale }, state.raw(), output.raw());
        let (queries, keys, values, gates, strengths) =
            (queries.raw(), keys.raw(), values.raw(), log_decays.raw(), betas.raw());
        self.run(&Call { rule, queries, keys, values, gates, strengths, state, output })
    }

    /// For each token and head: `S = exp(dt * a) * S + b (dt * x)ᵀ`, and the output is `cᵀ S + d * x`.
    ///
    /// The state is `[sequences, heads, state size, head size]`, and is fastest with contiguous rows. The output has the
    /// dimensions of `x`.
    pub fn selective_scan<T: Element, O: Element>(
        self,
        SelectiveScan { x, dt, a, b, c, d }: SelectiveScan<'_, T>,
        state: TensorMut<'_, f32>,
        output: TensorMut<'_, O>,
    ) -> Result<()> {
        check_rank(4, &[&x.axes, &b.axes, &c.axes, &state.axes, &output.axes])?;
        check_rank(3, &[&dt.axes])?;
        let (rule, state, output) = (Rule::Scan { rates: a, skips: d }, state.raw(), output.raw());
        let (queries, keys, values, dt) = (c.raw(), b.raw(), x.raw(), dt.raw());
        self.run(&Call { rule, queries, keys, values, gates: dt, strengths: dt, state, output })
    }

    fn run(self, call: &Call<'_>) -> Result<()> {
        let problem = Problem::new(call.rule.operation(), &self.options, &call.values, &call.state)?;
        call.check()?;
        if call.values.is_empty() {
            return Ok(());
        }
        self.context.open(|engine, planner, Resources { mut scheduler, log, .. }| {
            let plan = algorithms::plan(planner, &problem);
            log.record(None, || plan.summary(planner.dispatcher, &problem));
            call.run(engine, &problem, &plan, &mut scheduler)
        })
    }
}

impl Dispatcher {
    /// The plan of [`Recurrence::gated_delta_rule`] on these values and this state, unless there are no values. The
    /// options' executor gives the threads, and their engine is not looked at.
    pub fn plan_gated_delta_rule(
        &self,
        options: &Recurrence<'_>,
        values: TensorSpec,
        state: TensorSpec,
    ) -> Result<Option<ExplainedPlan>> {
        self.plan_recurrence(Operation::DeltaRule, options, [values, state])
    }

    /// The same for [`Recurrence::selective_scan`].
    pub fn plan_selective_scan(
        &self,
        options: &Recurrence<'_>,
        x: TensorSpec,
        state: TensorSpec,
    ) -> Result<Option<ExplainedPlan>> {
        self.plan_recurrence(Operation::SelectiveScan, options, [x, state])
    }

    fn plan_recurrence(
        &self,
        operation: Operation,
        Recurrence { options, context }: &Recurrence<'_>,
        tensors: [TensorSpec; 2],
    ) -> Result<Option<ExplainedPlan>> {
        check_rank(4, &[&tensors[0].axes, &tensors[1].axes])?;
        let [values, state] = tensors.map(|tensor| tensor.axes.raw(tensor.data));
        let problem = Problem::new(operation, options, &values, &state)?;
        Ok((!values.is_empty()).then(|| algorithms::explain(&self.planner(context.executor), &problem)))
    }
}
