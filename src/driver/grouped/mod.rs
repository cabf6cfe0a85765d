//! Several products in one parallel call. Their tasks are numbered one after another, and each is run by the
//! driver's own [`Worker`].

mod input;
mod routed;
mod routes;

use self::input::Input;
pub(crate) use self::routed::run_routed;
pub use self::routes::Routes;
use super::blocking::{Blocking, Needs};
use super::worker::Worker;
use super::{Call, Geometry, Operands, Schedule, Scratch, Sums, Unstaged};
use crate::{Engine, Executor, PackedWeights, Result};

/// The most scratch that a worker needs if it stages no activations.
const MAX_WORKER_BYTES: usize = 2 << 20;

/// One product of a group, as it would be run alone.
pub(crate) struct Member<'a> {
    pub geometry: &'a Geometry,
    pub call: &'a dyn Call,
    pub experts: &'a [PackedWeights],
}

/// How one member is run.
pub(crate) struct Part<'a> {
    schedule: Schedule,
    call: Share<'a>,
    blocking: Option<Blocking>,
}

/// A member's call, on the group's activations.
struct Share<'a> {
    call: &'a dyn Call,
    operands: Operands,
    /// How many such members would make up the group, so that blocking cuts all into tasks of about one size.
    shares: usize,
}

impl Call for Share<'_> {
    fn items(&self) -> usize {
        self.shares
    }

    fn operands(&self, _: usize) -> Operands {
        self.operands
    }

    fn is_plain(&self) -> bool {
        self.call.is_plain()
    }

    fn reads_output(&self) -> bool {
        self.call.reads_output()
    }

    unsafe fn finish(&self, block: &Sums) {
        // SAFETY: the caller's promises are the same.
        unsafe { self.call.finish(block) }
    }
}

/// Computes each member's product. `parts` is room for one each.
///
/// # Safety
/// Each member's operands must be valid for its geometry, with `source` as their activations. No two outputs may
/// overlap.
pub(crate) unsafe fn run<'a>(
    engine: &Engine,
    source: &Unstaged,
    members: &[Member<'a>],
    parts: &mut [Option<Part<'a>>],
    executor: Option<&dyn Executor>,
    scratch: &mut Scratch,
) -> Result<()> {
    let features = members.iter().map(|member| member.geometry.m).fold(0, usize::saturating_add);
    let (mut input, mut threads) = (Input::new(*source), 1);
    for (&Member { geometry, call, .. }, part) in members.iter().zip(&mut *parts) {
        let (schedule, _) = scratch.schedule(engine, geometry)?;
        if geometry.m > 0 && geometry.n > 0 {
            let call = Share { call, operands: call.operands(0), shares: features / geometry.m };
            input.want(schedule.choice.kernel.activations);
            threads = threads.max(schedule.useful_threads(call.shares, executor));
            *part = Some(Part { schedule: schedule.clone(), call, blocking: None });
        }
    }

    // Activations that do not fit are many, and each worker stages its own slabs of them as in a single product.
    let (staged, mut tasks, mut bytes) = (input.bytes_within(Scratch::MAX_BYTES_PER_THREAD - MAX_WORKER_BYTES), 0, 0);
    if let Some(staged) = staged {
        // SAFETY: there is room for the rows.
        unsafe { input.stage(engine, scratch.workers().shared(threads, MAX_WORKER_BYTES, staged)?, 0) };
    }
    for Part { schedule, call, blocking } in parts.iter_mut().flatten() {
        if let Some(rows) = input.rows(schedule.choice.kernel.activations) {
            rows.feed(&mut schedule.geometry);
            call.operands.activations = rows.origin;
        }
        let blocking = blocking.insert(Blocking::new(schedule, Needs::of(call), threads));
        (tasks, bytes) = (tasks + blocking.tasks_per_item(), bytes.max(blocking.scratch.bytes));
    }
    assert!(staged.is_none() || bytes <= MAX_WORKER_BYTES);

    let parts = &*parts;
    scratch.workers().run(executor, threads.min(tasks).max(1), tasks, bytes, &|scratch, claimed| {
        let mut next = claimed.next();
        while next.is_some() {
            let mut end = 0;
            for Part { schedule, call, blocking } in parts.iter().flatten() {
                let Some(blocking) = blocking else { continue };
                let own = end..end + blocking.tasks_per_item();
                let mut worker = Worker::new(engine, schedule, blocking, call, scratch);
                while let Some(task) = next.filter(|task| own.contains(task)) {
                    // SAFETY: the scratch is this worker's alone, and each task is claimed once.
                    unsafe { worker.run(task - own.start) };
                    next = claimed.next();
                }
                end = own.end;
            }
        }
    })
}
