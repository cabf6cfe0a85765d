//! A mixture of experts (MoE), whose unit of work is an expert assignment: a token and one of its experts.
//!
//! A task is a band of features of one expert, or of all in turn if their results add up, so that no two threads ever
//! add to one output.

use core::ops::Range;
use core::ptr;

use super::input::{Input, Rows};
use super::routes::{Routes, SortedAssignments};
use super::{MAX_WORKER_BYTES, Member};
use crate::buffer::CACHE_LINE;
use crate::driver::blocking::{Blocking, Needs};
use crate::driver::worker::Worker;
use crate::driver::{Call, Geometry, Operands, Schedule, Scratch, Sums, Unstaged};
use crate::inventory::{Form, Operation, Pass, Strides};
use crate::{DataType, Engine, Error, Executor, Result};

// Scratch, by use. Each thread gathers the activations of the expert that it is at.
const MAX_GATHERED_BYTES: usize = 2 << 20;
const MAX_STAGED_BYTES: usize = 1 << 20;
const _: () = assert!(
    MAX_WORKER_BYTES + MAX_GATHERED_BYTES + MAX_STAGED_BYTES + SortedAssignments::bytes(Routes::MAX)
        <= Scratch::MAX_BYTES_PER_THREAD
);

/// Kernels are chosen for 1, 2, 4 and so on up to 128 tokens, so that dispatch is seldom asked.
const CLASSES: usize = 8;

/// Bands are multiples of this many features, which whole panels and most tiles fill.
const BAND: usize = 64;

/// Half as many where each task would gather the activations of all experts again.
const TASKS_PER_THREAD: usize = 4;

fn class(tokens: usize) -> usize {
    (tokens.next_power_of_two().ilog2() as usize).min(CLASSES - 1)
}

/// How one member is run.
pub(crate) struct Part {
    schedules: [Option<Schedule>; CLASSES],
    band: usize,
    tasks: Range<usize>,
}

/// Computes each member's product for every expert assignment. `parts` is room for one each.
///
/// # Safety
/// As for [`run`](super::run), but the rows of the source and of each output are either the tokens or the assignments,
/// and each assigned expert must have the member's geometry. Outputs with fewer rows than assignments must be
/// contiguous `f32`.
pub(crate) unsafe fn run_routed(
    engine: &Engine,
    source: &Unstaged,
    routes: Routes<'_>,
    members: &[Member<'_>],
    parts: &mut [Option<Part>],
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let count = routes.experts.len();
    if Rows::stride(Form::F32, source.depth) > MAX_GATHERED_BYTES {
        return Err(Error::InvalidArgument("an expert's depth is under 524,272"));
    }
    if count == 0 {
        return Ok(());
    }
    let (bytes, sorted_bytes) =
        (MAX_WORKER_BYTES + MAX_GATHERED_BYTES, SortedAssignments::bytes(count).next_multiple_of(CACHE_LINE));
    let shared = scratch.workers().shared(1, bytes, SortedAssignments::bytes(Routes::MAX) + MAX_STAGED_BYTES)?;
    // SAFETY: the shared scratch starts with room for them, and no later call asks for more than `bytes`.
    let sorted = unsafe { SortedAssignments::new(&routes, shared.at(0)) };
    let classes = (0..sorted.experts()).fold(0u32, |classes, expert| classes | 1 << class(sorted.of(expert).len()));

    let (mut input, mut threads) = (Input::new(*source), 1);
    for (member, part) in members.iter().zip(&mut *parts) {
        let part = part.insert(Part { schedules: [const { None }; CLASSES], band: 0, tasks: 0..0 });
        for class in (0..CLASSES).filter(|class| classes >> class & 1 == 1) {
            let (schedule, _) = scratch.schedule(engine, &Geometry { n: 1 << class, ..*member.geometry })?;
            input.want(schedule.choice.kernel.activations);
            threads = threads.max(schedule.useful_threads((count >> class).max(1) * members.len(), executor));
            part.schedules[class] = Some(schedule.clone());
        }
    }
    if input.bytes_within(MAX_STAGED_BYTES).is_some() {
        // SAFETY: the shared scratch has room for the rows after the sorted assignments.
        unsafe { input.stage(engine, shared, sorted_bytes) };
    }

    let group = Group { engine, routes, sorted, input };
    let per_thread = if count > group.sorted.experts() && members.iter().any(|member| group.adds_up(member)) {
        TASKS_PER_THREAD / 2
    } else {
        TASKS_PER_THREAD
    };
    let (wanted, mut tasks) = (if threads > 1 { threads * per_thread } else { 1 }, 0);
    for (member, part) in members.iter().zip(parts.iter_mut().flatten()) {
        let (m, tasks_per_band) = (member.geometry.m, if group.adds_up(member) { 1 } else { group.sorted.experts() });
        part.band = m.div_ceil(wanted.div_ceil(tasks_per_band * members.len())).max(1).next_multiple_of(BAND);
        part.tasks = tasks..tasks + m.div_ceil(part.band) * tasks_per_band;
        tasks = part.tasks.end;
    }
    let parts = &*parts;
    scratch.workers().run(executor, threads.min(tasks).max(1), tasks, bytes, &|scratch, claimed| {
        for task in claimed {
            let mut parts = members.iter().zip(parts.iter().flatten());
            if let Some((member, part)) = parts.find(|(_, part)| part.tasks.contains(&task)) {
                // SAFETY: the scratch is this thread's alone, and each task is claimed once.
                unsafe { group.run(member, part, task - part.tasks.start, scratch) };
            }
        }
    })
}

struct Group<'a> {
    engine: &'a Engine,
    routes: Routes<'a>,
    sorted: SortedAssignments<'a>,
    input: Input,
}

impl Group<'_> {
    /// Whether a token's assignments share a row of the output.
    fn adds_up(&self, member: &Member<'_>) -> bool {
        member.geometry.n < self.routes.experts.len()
    }

    unsafe fn run(&self, member: &Member<'_>, part: &Part, task: usize, scratch: *mut u8) {
        let Geometry { m, n, output: strides, .. } = *member.geometry;
        let bands = m.div_ceil(part.band);
        let features = task % bands * part.band..m.min((task % bands + 1) * part.band);
        let output = member.call.operands(0).output.wrapping_offset(strides.offset(0, features.start));
        // SAFETY: these features of the task's rows are this thread's alone.
        unsafe {
            if !self.adds_up(member) {
                return self.run_expert(member, part, self.sorted.of(task / bands), &features, output, scratch);
            }
            for token in 0..n {
                output.offset(strides.offset(token, 0)).cast::<f32>().write_bytes(0, features.len());
            }
            for expert in 0..self.sorted.experts() {
                self.run_expert(member, part, self.sorted.of(expert), &features, output, scratch);
            }
            member.call.finish(&Sums::new(0, 0..n, features, (output, strides.row), output));
        }
    }

    /// Computes some features of one expert's assignments. `output` is at the first of those features.
    unsafe fn run_expert(
        &self,
        member: &Member<'_>,
        part: &Part,
        assignments: &[u32],
        features: &Range<usize>,
        output: *mut u8,
        scratch: *mut u8,
    ) {
        let mut schedule = part.schedules[class(assignments.len())].clone().expect("each class in use has a schedule");
        let form = schedule.choice.kernel.activations;
        let expert = &member.experts[self.routes.experts[assignments[0] as usize] as usize];
        let weights = expert.as_read(member.geometry.activation_type);
        let weights = weights.origin().wrapping_offset(member.geometry.weights.offset(features.start, 0));
        let passes = assignments.len().div_ceil(MAX_GATHERED_BYTES / Rows::stride(form, self.input.source.depth));
        for assignments in assignments.chunks(assignments.len().div_ceil(passes)) {
            // SAFETY: the rows fit the scratch after the worker's.
            let rows = unsafe { self.gather(form, assignments, scratch.add(MAX_WORKER_BYTES)) };
            (schedule.geometry.m, schedule.geometry.n) = (features.len(), assignments.len());
            rows.feed(&mut schedule.geometry);
            let operands = Operands { weights, activations: rows.origin, output };
            let call = Scatter { group: self, member, assignments, first_feature: features.start, operands };
            let blocking = Blocking::new(&schedule, Needs::of(&call), 1);
            assert!(blocking.scratch.bytes <= MAX_WORKER_BYTES);
            let mut worker = Worker::new(self.engine, &schedule, &blocking, &call, scratch);
            // SAFETY: the weights and the rows have this geometry, and sums reach the output only through the call.
            (0..blocking.tasks_per_item()).for_each(|task| unsafe { worker.run(task) });
        }
    }

    /// The activations of these assignments, which are copied to `room` if need be.
    unsafe fn gather(&self, form: Form, assignments: &[u32], room: *mut u8) -> Rows {
        let (source, ready) = (self.input.source, self.input.rows(form));
        let assignments_per_row = if source.tokens < self.routes.experts.len() { self.routes.per_token } else { 1 };
        let row = |assignment: u32| assignment as usize / assignments_per_row;
        if let (Some(ready), &[assignment]) = (ready, assignments) {
            return Rows { origin: ready.row(row(assignment)), ..ready };
        }
        let stride = Rows::stride(form, source.depth);
        for (index, &assignment) in assignments.iter().enumerate().filter(|_| source.depth > 0) {
            // SAFETY: the source has this row, and the caller has room for one for each assignment.
            unsafe {
                let to = room.add(index * stride);
                if let Some(ready) = ready {
                    to.copy_from_nonoverlapping(ready.row(row(assignment)), form.bytes(source.depth));
                } else {
                    let origin = source.origin.offset(source.strides.offset(row(assignment), 0));
                    Unstaged { origin, tokens: 1, ..source }.stage(self.engine, form, to, stride);
                }
            }
        }
        Rows { form, origin: room, stride: stride as isize }
    }
}

/// One expert's product, whose rows of sums are scattered to the output rows of its assignments.
struct Scatter<'a> {
    group: &'a Group<'a>,
    member: &'a Member<'a>,
    assignments: &'a [u32],
    first_feature: usize,
    operands: Operands,
}

impl Call for Scatter<'_> {
    fn items(&self) -> usize {
        1
    }

    fn operands(&self, _: usize) -> Operands {
        self.operands
    }

    fn is_plain(&self) -> bool {
        false
    }

    /// This keeps sums out of the output, whose rows are not the product's.
    fn reads_output(&self) -> bool {
        true
    }

    unsafe fn finish(&self, block: &Sums) {
        let Group { engine, routes, .. } = self.group;
        let (adds_up, strides) = (self.group.adds_up(self.member), self.member.geometry.output);
        let features = self.first_feature + block.features.start..self.first_feature + block.features.end;
        let row = Strides { row: 0, col: size_of::<f32>() as isize };
        let pass = Pass { rows: 1, cols: features.len(), input: row, output: row, ..Pass::default() };
        for (index, &assignment) in self.assignments[block.tokens.clone()].iter().enumerate() {
            let (assignment, weight) =
                (assignment as usize, routes.weights.map(|weights| &weights[assignment as usize]));
            let target = if adds_up { assignment / routes.per_token } else { assignment };
            // SAFETY: the block has this row, and the output has the assignment's.
            unsafe {
                let sums = block.sums.offset(index as isize * block.sum_stride);
                let output = self.operands.output.offset(strides.offset(target, block.features.start));
                if adds_up {
                    let pass =
                        Pass { operand: row, scalars: [weight.map_or(1.0, |&weight| weight.into()), 1.0], ..pass };
                    engine.routine(Operation::Blend, DataType::F32)(&pass, sums, output, output);
                    continue;
                }
                if let Some(weight) = weight {
                    engine.routine(Operation::Mul, DataType::F32)(&pass, sums, ptr::from_ref(weight).cast(), sums);
                }
                self.member.call.finish(&Sums::new(0, target..target + 1, features.clone(), (sums, 0), output));
            }
        }
    }
}
