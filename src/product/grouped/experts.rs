//! A mixture of experts (MoE), whose unit of work is an expert assignment: a token and one of its experts.
//!
//! A task is a band of features of one expert, or of all in turn if their results add up, so that no two threads ever
//! add to one output.

use core::ops::Range;

use super::Projection;
use super::routes::{Routes, SortedAssignments};
use crate::context::Resources;
use crate::dispatch::{Blocking, PlanSummary, Planner};
use crate::driver::{
    Blocks, Call, Geometry, Held, MAX_NEST_BYTES, MAX_SCRATCH_BYTES, Needs, Nest, Operands, Schedule, Staging,
};
use crate::engine::Engine;
use crate::epilogue::Sums;
use crate::executor::Tasks;
use crate::inventory::{Form, Operation};
use crate::tuning::count;
use crate::types::{DataType, Error, Result};
use crate::view::{RawMatrix, Room};

// Scratch, by use. Each thread gathers the activations of the expert that it is at.
const MAX_GATHERED_BYTES: usize = 2 << 20;
const THREAD_BYTES: usize = MAX_NEST_BYTES + MAX_GATHERED_BYTES;
const SORTED_BYTES: usize = SortedAssignments::bytes(Routes::MAX);
const MAX_STAGED_BYTES: usize = MAX_SCRATCH_BYTES - THREAD_BYTES - SORTED_BYTES;

/// Kernels are chosen for 1, 2, 4 and so on up to 128 tokens, so that dispatch is seldom asked.
const CLASSES: usize = 8;

/// Bands are multiples of this many features, which whole panels and most tiles fill.
const BAND: usize = 64;

/// Half as many where each task would gather the activations of all experts again.
const TASKS_PER_THREAD: usize = 4;

fn class(tokens: usize) -> usize {
    (tokens.next_power_of_two().ilog2() as usize).min(CLASSES - 1)
}

/// One projection, and its plan.
pub(super) struct Part<'a> {
    projection: &'a Projection<'a>,
    /// With the output's rows as tokens.
    geometry: Geometry,
    schedules: [Option<Schedule>; CLASSES],
    /// Bands of features, and experts; or if they add up, all experts as one.
    tasks: Tasks<2>,
}

impl<'a> Part<'a> {
    pub fn new(projection: &'a Projection<'a>, geometry: Geometry) -> Self {
        Self { projection, geometry, schedules: [None; CLASSES], tasks: Tasks::new([0; 2], [1; 2], 1) }
    }

    /// Whether a token's assignments share a row of the output, which is then contiguous `f32`.
    fn adds_up(&self, routes: &Routes<'_>) -> bool {
        self.geometry.n < routes.experts.len()
    }
}

/// Computes each projection for every expert assignment. The rows of the source and of each output are either the
/// tokens or the assignments.
pub(super) fn run(
    engine: &Engine,
    planner: &Planner<'_>,
    (source, routes): (RawMatrix<'_>, Routes<'_>),
    parts: &mut [Part<'_>],
    Resources { mut scheduler, schedules, log }: Resources<'_>,
) -> Result<()> {
    let (assignments, mut staging) = (routes.experts.len(), Staging::new(source.shape()));
    if staging.stride(Form::F32) > MAX_GATHERED_BYTES {
        return Err(Error::InvalidArgument("an expert's depth is under 524,272"));
    }
    if assignments == 0 {
        return Ok(());
    }
    let (mut scheduler, shared) = scheduler.with_shared(THREAD_BYTES, SORTED_BYTES + MAX_STAGED_BYTES)?;
    let sorted = SortedAssignments::new(&routes, shared);
    let classes = (0..sorted.experts()).fold(0u32, |classes, expert| classes | 1 << class(sorted.of(expert).len()));

    let (mut threads, projections) = (1, parts.len());
    for part in &mut *parts {
        for class in (0..CLASSES).filter(|class| classes >> class & 1 == 1) {
            let schedule = schedules.get(planner, &Geometry { n: 1 << class, ..part.geometry })?.schedule;
            staging.want(planner, schedule.choice.kernel.activations);
            threads =
                threads.max(planner.threads_for(schedule.work * count((assignments >> class).max(1) * projections)));
            part.schedules[class] = Some(schedule);
        }
    }
    let gathers_again = assignments > sorted.experts() && parts.iter().any(|part| part.adds_up(&routes));
    let wanted = if threads > 1 { threads * TASKS_PER_THREAD / if gathers_again { 2 } else { 1 } } else { 1 };
    for part in &mut *parts {
        let (m, together) = (part.geometry.m, if part.adds_up(&routes) { sorted.experts() } else { 1 });
        let bands = wanted.div_ceil(sorted.experts() / together * projections);
        let band = m.div_ceil(bands).max(1).next_multiple_of(BAND);
        part.tasks = Tasks { scratch: THREAD_BYTES, ..Tasks::new([m, sorted.experts()], [band, together], threads) };
        for schedule in part.schedules.iter().flatten() {
            let blocking =
                || Blocking::of(["features", "experts"], &part.tasks).with("depths", part.geometry.k, schedule.segment);
            log.record(Some(schedule.choice.kernel), || PlanSummary::on_kernel("experts", schedule.choice, blocking()));
        }
    }

    // Activations too many to stage beforehand are staged as they are gathered.
    let staged =
        (staging.token_bytes().saturating_mul(source.rows()) <= MAX_STAGED_BYTES).then(|| shared.at(SORTED_BYTES));
    if let Some(staged) = staged.filter(|_| staging.token_bytes() > 0) {
        staging.run(engine, source, staged, &mut scheduler)?;
    }
    let (mixture, parts) = (Mixture { engine, planner, routes, sorted, source, staging, staged }, &*parts);
    scheduler.run_numbered(threads, parts.iter().map(|part| part.tasks.count()).sum(), THREAD_BYTES, &|room, claims| {
        claims.for_each(&mut |mut task| {
            for part in parts {
                match task.checked_sub(part.tasks.count()) {
                    Some(later) => task = later,
                    None => return mixture.run_task(part, part.tasks.block(task), room),
                }
            }
        });
    })
}

struct Mixture<'a> {
    engine: &'a Engine,
    planner: &'a Planner<'a>,
    routes: Routes<'a>,
    sorted: SortedAssignments<'a>,
    source: RawMatrix<'a>,
    staging: Staging,
    staged: Option<Room<'a>>,
}

impl Mixture<'_> {
    fn run_task(&self, part: &Part<'_>, [features, experts]: [Range<usize>; 2], room: Room<'_>) {
        let (output, adds_up) = (part.projection.output.slice(1, features.clone()), part.adds_up(&self.routes));
        if adds_up {
            output.fill(0);
        }
        experts.for_each(|expert| self.run_expert(part, self.sorted.of(expert), &features, room));
        if adds_up {
            let block = Sums { item: 0, corner: [0, features.start], is_transposed: false, sums: output, output };
            part.projection.epilogue.apply(self.engine, &block, None);
        }
    }

    /// Computes some features of one expert's assignments.
    fn run_expert(&self, part: &Part<'_>, assignments: &[u32], features: &Range<usize>, room: Room<'_>) {
        let schedule = part.schedules[class(assignments.len())].as_ref().expect("each class in use has a schedule");
        let form = schedule.choice.kernel.activations;
        let expert = &part.projection.weights[self.routes.experts[assignments[0] as usize] as usize];
        let weights = expert.as_read(self.source.data).raw().of_features(features.clone());
        let passes = assignments.len().div_ceil(MAX_GATHERED_BYTES / self.staging.stride(form));
        for assignments in assignments.chunks(assignments.len().div_ceil(passes)) {
            let activations = self.gather(form, assignments, room.at(MAX_NEST_BYTES));
            let schedule = schedule.on_staged(features.len(), assignments.len(), activations.strides[0]);
            // The output's rows are not the product's, so sums stay in scratch.
            let blocks = Blocks::new(self.planner, &schedule, Needs { reads_output: true, ..Needs::USUAL }, 1);
            let operands = Operands { weights, activations, output: RawMatrix::EMPTY };
            let call = Scatter { mixture: self, part, assignments, first_feature: features.start, operands };
            let (nest, mut held) = (Nest::new(self.engine, &schedule, &blocks, &call), Held::default());
            assert!(blocks.tasks.scratch <= MAX_NEST_BYTES);
            (0..blocks.tasks.count()).for_each(|task| nest.run_task(blocks.tasks.block(task), room, &mut held));
        }
    }

    /// The activations of these assignments, which are copied to the room if need be.
    fn gather<'r>(&'r self, form: Form, assignments: &[u32], room: Room<'r>) -> RawMatrix<'r> {
        let in_place = self.staging.is_in(form).then_some(self.source);
        let ready = in_place.or(self.staged.map(|staged| self.staging.rows(form, self.source, staged)));
        let per_row = if self.source.rows() < self.routes.experts.len() { self.routes.per_token } else { 1 };
        let row = |assignment: u32| assignment as usize / per_row..assignment as usize / per_row + 1;
        if let (Some(ready), &[assignment]) = (ready, assignments) {
            return ready.slice(0, row(assignment));
        }
        let stride = self.staging.stride(form);
        for (index, &assignment) in assignments.iter().enumerate().filter(|_| self.source.cols() > 0) {
            let room = room.at(index * stride);
            match ready.map(|ready| ready.slice(0, row(assignment))) {
                Some(ready) => ready.copy_row_to(room.matrix(ready.data, ready.dims)),
                None => drop(self.engine.stage(self.source.slice(0, row(assignment)), form, room, stride)),
            }
        }
        room.rows(DataType::U8, [assignments.len(), form.bytes(self.source.cols())], stride)
    }
}

/// One expert's product, whose rows of sums are scattered to the output rows of its assignments.
struct Scatter<'a> {
    mixture: &'a Mixture<'a>,
    part: &'a Part<'a>,
    assignments: &'a [u32],
    first_feature: usize,
    operands: Operands<'a>,
}

impl Call for Scatter<'_> {
    fn operands(&self, _: usize) -> Operands<'_> {
        self.operands
    }

    fn finish(&self, &mut block: &mut Sums<'_>, _: Room<'_>) {
        let (Mixture { engine, routes, .. }, projection) = (self.mixture, self.part.projection);
        let (adds_up, first) = (self.part.adds_up(routes), self.first_feature + block.corner[1]);
        for (index, &assignment) in self.assignments[block.tokens()].iter().enumerate() {
            let (assignment, sums) = (assignment as usize, block.sums.slice(0, index..index + 1));
            let weight = routes.weights.map(|weights| &weights[assignment..=assignment]);
            let row = if adds_up { assignment / routes.per_token } else { assignment };
            let output = projection.output.block(row..row + 1, first..first + sums.cols());
            if let Some(biases) = projection.biases {
                let expert = routes.experts[assignment] as usize;
                let biases = biases.block(expert..expert + 1, first..first + sums.cols());
                engine.elementwise(Operation::Add, [sums, biases, sums], [0.0; 2]);
            }
            if adds_up {
                let factors = [weight.map_or(1.0, |weight| weight[0].into()), 1.0];
                engine.elementwise(Operation::Blend, [sums, output, output], factors);
                continue;
            }
            if let Some(weight) = weight {
                let weight = RawMatrix::of_slice(weight).broadcast_block(0..1, 0..sums.cols());
                engine.elementwise(Operation::Mul, [sums, weight, sums], [0.0; 2]);
            }
            projection.epilogue.apply(engine, &Sums { corner: [row, first], sums, output, ..block }, None);
        }
    }
}
