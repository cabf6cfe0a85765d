//! The short causal convolution, in blocks that stay in the L1 cache for their steps.

use alloc::vec::Vec;
use core::ops::Range;

use super::Recurrence;
use super::batch::{Batch, Sequence, Sequences, check_dims, check_rank, check_types, dims_of};
use super::staging::Staging;
use crate::context::Resources;
use crate::dispatch::{Blocking, Dispatcher, ExplainedPlan, PlanSummary, Planner};
use crate::epilogue::{Epilogue, Sums};
use crate::executor::{Tasks, pieces};
use crate::inventory::{Operation, Taps};
use crate::step::Step;
use crate::tuning::{Cycles, count};
use crate::types::{CACHE_LINE, DataType, Element, Error, Result};
use crate::view::{MatRef, Raw, RawMatrix, RawShape, Regions, TensorMut, TensorRef, TensorSpec};

impl Recurrence<'_> {
    /// A causal convolution of each channel along the tokens, and then the steps, such as a bias and SiLU.
    ///
    /// `x` and `y` are `[batch, tokens, channels]`. The weights are `[taps, channels]`, and the last tap meets the
    /// newest token. The state is `[sequences, taps - 1, channels]`: the inputs before these, the oldest first. All are
    /// fastest with contiguous channels. The steps' operands have the dimensions of `y`.
    ///
    /// ```
    /// use millstone::{MatRef, Recurrence, TensorMut, TensorRef};
    ///
    /// let (mut state, mut y) = ([1.0, 2.0], [0.0f32; 2]);
    /// Recurrence::new().short_convolution(
    ///     TensorRef::new(&[3.0f32, 4.0], &[2, 1])?,
    ///     MatRef::row_major(&[100.0f32, 10.0, 1.0], 3, 1)?,
    ///     &[],
    ///     TensorMut::new(&mut state, &[2, 1])?,
    ///     TensorMut::new(&mut y, &[2, 1])?,
    /// )?;
    /// assert_eq!((y, state), ([123.0, 234.0], [3.0, 4.0]));
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn short_convolution<X: Element, W: Element, Y: Element>(
        self,
        x: TensorRef<'_, X>,
        weights: MatRef<'_, W>,
        steps: &[Step<'_>],
        state: TensorMut<'_, f32>,
        y: TensorMut<'_, Y>,
    ) -> Result<()> {
        check_rank(3, &[&x.axes, &state.axes, &y.axes])?;
        let batch = y.axes.batch();
        let epilogue = Epilogue { steps, batch: &batch, ..Epilogue::plain() };
        self.convolve(&Call { x: x.raw(), weights: weights.raw(), epilogue, state: state.raw(), y: y.raw() })
    }

    fn convolve(self, call: &Call<'_>) -> Result<()> {
        let problem = Problem::new(self.options.sequences, &call.x, &call.state)?;
        check_types(&[call.weights.data, call.y.data], call.state.data)?;
        let names = ["the taps of the weights, one more than the state's rows", "the channels of the weights"];
        check_dims(names, [problem.taps, problem.channels], call.weights.dims)?;
        check_dims(dims_of!("y": "batch", "tokens", "channels"), call.x.dims, call.y.dims)?;
        call.epilogue.check(call.y.data, [call.y.dims[1], problem.channels])?;
        if call.x.is_empty() {
            return Ok(());
        }
        self.context.open(|engine, planner, Resources { mut scheduler, log, .. }| {
            let plan = &Plan::new(planner, &problem);
            log.record(None, || plan.summary(planner.dispatcher, &problem));
            scheduler.run(&plan.tasks, |[channels, sequences], room, (): &mut ()| {
                let staging = Staging { engine, room };
                let band = (&channels, staging.fetch(call.weights.slice(1, channels.clone()), plan.weights));
                sequences.for_each(|index| call.run(plan, staging, band, &problem.batch.sequence(index)));
            })
        })
    }
}

impl Dispatcher {
    /// The plan of [`Recurrence::short_convolution`] on this input and state, unless the input is empty. The options'
    /// executor gives the threads, and their engine is not looked at.
    pub fn plan_short_convolution(
        &self,
        options: &Recurrence<'_>,
        x: TensorSpec,
        state: TensorSpec,
    ) -> Result<Option<ExplainedPlan>> {
        check_rank(3, &[&x.axes, &state.axes])?;
        let (x, state) = (x.axes.raw(x.data), state.axes.raw(state.data));
        let problem = Problem::new(options.options.sequences, &x, &state)?;
        Ok((!x.is_empty()).then(|| {
            let plan = Plan::new(&self.planner(options.context.executor), &problem);
            self.explained((plan.summary(self, &problem), Some(plan.work)), Vec::new(), None)
        }))
    }
}

struct Problem<'a> {
    batch: Batch<'a>,
    channels: usize,
    taps: usize,
}

impl<'a> Problem<'a> {
    fn new(sequences: Sequences<'a>, x: &RawShape<3>, state: &RawShape<3>) -> Result<Self> {
        let ([items, tokens, channels], [states, past, _]) = (x.dims, state.dims);
        check_types(&[x.data], state.data)?;
        Error::check_size("the channels of the state", channels, state.dims[2])?;
        if past >= Recurrence::MAX_TAPS {
            return Err(Error::InvalidArgument("a short convolution has at most 256 taps"));
        }
        Ok(Self { batch: Batch::new(sequences, [items, tokens], states)?, channels, taps: past + 1 })
    }
}

struct Plan {
    work: Cycles,
    /// Its sides are the channels and the sequences.
    tasks: Tasks<2>,
    /// Of a block.
    tokens: usize,
    /// Where in scratch a block of each is staged, if it is not contiguous `f32`.
    weights: usize,
    state: usize,
    x: usize,
    y: usize,
}

impl Plan {
    fn new(planner: &Planner<'_>, &Problem { batch, channels, taps }: &Problem<'_>) -> Self {
        /// The rows that a block reads side by side. They often compete for the same sets of the cache.
        const TOKENS: usize = 4;
        /// The most weights of a task, which bounds its scratch.
        const WEIGHTS: usize = 1 << 16;
        let (model, tokens) = (planner.model, TOKENS.min(batch.most_tokens()));
        let work = count(batch.tokens()) * model.vectors_of(channels) * count(taps + 1) * model.copy;
        let width = (planner.budgets.passes / size_of::<f32>() / tokens).min(WEIGHTS / taps);
        let width = width.next_multiple_of(CACHE_LINE / size_of::<f32>()).min(channels);
        let mut regions = Regions::default();
        let [weights, state, x, y] =
            [taps, taps - 1, tokens, tokens].map(|rows| regions.add(rows * width * size_of::<f32>()));
        let tasks = batch.tasks([channels, 0], [width, 0], planner.threads_for(work));
        Self { work, tasks: Tasks { scratch: regions.bytes, ..tasks }, tokens, weights, state, x, y }
    }

    #[cold]
    fn summary(&self, dispatcher: &Dispatcher, problem: &Problem<'_>) -> PlanSummary {
        let blocking = Blocking::of(["channels", "sequences"], &self.tasks);
        let routine = dispatcher.routine(Operation::ShortConvolution, DataType::F32);
        PlanSummary::on_routine(
            "channel-bands",
            routine,
            blocking.with("tokens", problem.batch.most_tokens(), self.tokens),
        )
    }
}

struct Call<'a> {
    x: Raw<'a, 3>,
    weights: RawMatrix<'a>,
    epilogue: Epilogue<'a>,
    /// Each task writes only its own channels of this and of `y`.
    state: Raw<'a, 3>,
    y: Raw<'a, 3>,
}

impl Call<'_> {
    /// Convolves some channels of one sequence, by their weights in contiguous `f32`.
    fn run(
        &self,
        plan: &Plan,
        staging: Staging<'_>,
        (channels, weights): (&Range<usize>, RawMatrix<'_>),
        own: &Sequence,
    ) {
        let [home, x, y] = [(self.state, own.slot), (self.x, own.item), (self.y, own.item)]
            .map(|(all, item)| all.slice(0, item..item + 1).slice(2, channels.clone()).axes([1, 2]));
        let routine = staging.engine.routine(Operation::ShortConvolution, DataType::F32);
        let state = staging.fetch(home, plan.state);
        for tokens in pieces(own.tokens.clone(), plan.tokens) {
            let (rows, output) = (x.slice(0, tokens.clone()), y.slice(0, tokens.clone()));
            let (input, sums) = (staging.fetch(rows, plan.x), staging.workplace(output, plan.y));
            let job = Taps {
                tokens: tokens.len(),
                channels: channels.len(),
                taps: weights.rows(),
                state: state.origin_mut().cast(),
                state_stride: state.strides[0],
                input_stride: input.strides[0],
                weight_stride: weights.strides[0],
                output_stride: sums.strides[0],
                is_followed: tokens.end < own.tokens.end && input.origin() == rows.origin(),
            };
            // SAFETY: all rows are contiguous `f32`s of these channels, and the taps were checked against the state.
            unsafe { routine(&job, input.origin(), weights.origin(), sums.origin_mut()) };
            let block =
                Sums { item: own.item, corner: [tokens.start, channels.start], is_transposed: false, sums, output };
            self.epilogue.apply(staging.engine, &block, None);
        }
        staging.deliver(state, home);
    }
}
