//! The short causal convolution, as elementwise passes over blocks that stay in the L1 cache.

use core::ops::Range;

use super::Recurrence;
use super::batch::{Batch, Sequence, Sequences, check_dims, check_rank, check_types, dims_of};
use crate::context::Resources;
use crate::dispatch::{Blocking, Dispatcher, ExplainedPlan, PlanSummary, Planner};
use crate::engine::Engine;
use crate::epilogue::{Epilogue, Sums};
use crate::executor::{Tasks, pieces};
use crate::inventory::Operation;
use crate::step::Step;
use crate::tuning::{Cycles, count};
use crate::types::{CACHE_LINE, DataType, Element, Error, Result};
use crate::view::{MatRef, Raw, RawMatrix, RawShape, Regions, Room, TensorMut, TensorRef, TensorSpec};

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
            log.record(None, || plan.summary(&problem));
            scheduler.run(&plan.tasks, |[channels, sequences], room, (): &mut ()| {
                let task = Task::new(call, engine, plan, room, channels);
                sequences.for_each(|index| task.run(&problem.batch.sequence(index)));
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
            self.explained((plan.summary(&problem), Some(plan.work)), alloc::vec::Vec::new(), None)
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
    /// Offsets in scratch.
    weights: usize,
    sums: usize,
    terms: usize,
}

impl Plan {
    fn new(planner: &Planner<'_>, &Problem { batch, channels, taps }: &Problem<'_>) -> Self {
        const LINE: usize = CACHE_LINE / size_of::<f32>();
        let (model, block) = (planner.model, planner.budgets.passes / size_of::<f32>());
        let work = count(batch.tokens()) * model.vectors_of(channels) * count(2 * taps) * model.copy;
        let width = (block / taps).max(1).next_multiple_of(LINE).min(channels);
        let tokens = (block / width).clamp(1, batch.most_tokens());
        let mut regions = Regions::default();
        let [weights, sums, terms] = [taps, tokens, tokens].map(|rows| regions.add(rows * width * size_of::<f32>()));
        let tasks =
            Tasks { scratch: regions.bytes, ..batch.tasks([channels, 0], [width, 0], planner.threads_for(work)) };
        Self { work, tasks, tokens, weights, sums, terms }
    }

    #[cold]
    fn summary(&self, problem: &Problem<'_>) -> PlanSummary {
        let blocking = Blocking::of(["channels", "sequences"], &self.tasks);
        PlanSummary::on_routine("tap-passes", None, blocking.with("tokens", problem.batch.most_tokens(), self.tokens))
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

/// Some channels.
struct Task<'a> {
    call: &'a Call<'a>,
    engine: &'a Engine,
    plan: &'a Plan,
    room: Room<'a>,
    channels: Range<usize>,
    /// Contiguous rows of `f32`.
    weights: RawMatrix<'a>,
}

impl<'a> Task<'a> {
    fn new(call: &'a Call<'a>, engine: &'a Engine, plan: &'a Plan, room: Room<'a>, channels: Range<usize>) -> Self {
        let mut weights = call.weights.slice(1, channels.clone());
        if weights.data != DataType::F32 || !weights.has_contiguous_rows() {
            let staged = room.at(plan.weights).matrix(DataType::F32, weights.dims);
            engine.copy(weights, staged);
            weights = staged;
        }
        Self { call, engine, plan, room, channels, weights }
    }

    fn run(&self, own: &Sequence) {
        let Self { call, engine, plan, room, .. } = *self;
        let matrix =
            |all: Raw<'a, 3>, item: usize| all.slice(0, item..item + 1).slice(2, self.channels.clone()).axes([1, 2]);
        let (state, y) = (matrix(call.state, own.slot), matrix(call.y, own.item));
        let history = History([state, matrix(call.x, own.item).slice(0, own.tokens.clone())]);
        for tokens in pieces(own.tokens.clone(), plan.tokens) {
            let [sums, terms] =
                [plan.sums, plan.terms].map(|at| room.at(at).matrix(DataType::F32, [tokens.len(), y.cols()]));
            for tap in 0..self.weights.rows() {
                let (weights, products) = (self.weights.slice(0, tap..tap + 1), if tap == 0 { sums } else { terms });
                // The inputs are the operand, since that may have any strides and 16 bits.
                history.for_each_part(tokens.start - own.tokens.start + tap, products, |inputs, products| {
                    let weights = weights.broadcast_slice(0, 0..inputs.rows());
                    engine.elementwise(Operation::Mul, [weights, inputs, products], [0.0; 2]);
                });
                if tap > 0 {
                    engine.elementwise(Operation::Add, [sums, terms, sums], [0.0; 2]);
                }
            }
            let (corner, output) = ([tokens.start, self.channels.start], y.slice(0, tokens));
            call.epilogue.apply(engine, &Sums { item: own.item, corner, is_transposed: false, sums, output }, None);
        }
        // Row by row, since the state's later rows may move up to its earlier ones.
        for row in (0..state.rows()).filter(|_| !own.tokens.is_empty()) {
            history
                .for_each_part(own.tokens.len() + row, state.slice(0, row..row + 1), |from, to| engine.copy(from, to));
        }
    }
}

/// The rows of the state and then those of the new tokens, as one matrix that is never made.
struct History<'a>([RawMatrix<'a>; 2]);

impl History<'_> {
    /// Pairs its rows from `first` on with those of another matrix, in the one or two parts that hold them.
    #[inline(always)]
    fn for_each_part(&self, mut first: usize, mut other: RawMatrix<'_>, work: impl Fn(RawMatrix<'_>, RawMatrix<'_>)) {
        for part in self.0 {
            let rows = part.rows().saturating_sub(first).min(other.rows());
            if rows > 0 {
                work(part.slice(0, first..first + rows), other.slice(0, 0..rows));
            }
            (first, other) = (first.saturating_sub(part.rows()), other.slice(0, rows..other.rows()));
        }
    }
}
