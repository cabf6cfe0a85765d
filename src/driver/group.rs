//! Several products on the same activations, in one parallel call.
//!
//! The threads first stage the activations together, once for each form that a kernel reads, and then share out the
//! tasks of all products. Activations too many for scratch go through both steps a slab of tokens at a time.

use core::ops::Range;

use super::{Blocks, Call, Held, MAX_SCRATCH_BYTES, Needs, Nest, Operands, Schedule};
use crate::dispatch::{PlanSummary, Planner};
use crate::engine::Engine;
use crate::epilogue::{BiasClamp, Sums};
use crate::executor::{Scheduler, Tasks, even, pieces};
use crate::inventory::Form;
use crate::tuning::{CostModel, count};
use crate::types::{DataType, Result};
use crate::view::{RawMatrix, RawShape, Regions, Room, staged_stride};

/// The most scratch that the loop nest needs if it stages no activations.
pub(crate) const MAX_NEST_BYTES: usize = 2 << 20;

/// How activations are brought into each form that is wanted, in memory that all threads share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Staging {
    source: RawShape<2>,
    /// A bit for each form.
    forms: u16,
    threads: usize,
}

impl Staging {
    /// With no forms yet.
    pub fn new(source: RawShape<2>) -> Self {
        Self { source, forms: 0, threads: 1 }
    }

    /// Whether the source is in this form already.
    pub fn is_in(&self, form: Form) -> bool {
        self.source.dims[1] == 0
            || (form, self.source.data) == (Form::F32, DataType::F32) && self.source.is_contiguous(1)
    }

    /// Notes that a kernel reads this form.
    pub fn want(&mut self, planner: &Planner<'_>, form: Form) {
        self.forms |= u16::from(!self.is_in(form)) << form as usize;
        let [tokens, depth] = self.source.dims;
        let lines =
            f64::from(self.forms.count_ones()) * count(tokens) * CostModel::lines(depth, self.source.data.size());
        self.threads = planner.threads_for(lines * planner.model.convert);
    }

    /// From one staged token to the next.
    pub fn stride(&self, form: Form) -> usize {
        staged_stride(form.bytes(self.source.dims[1]))
    }

    /// The wanted forms, each with the offset of its rows.
    fn regions(&self, tokens: usize) -> impl Iterator<Item = (Form, usize)> {
        let (forms, mut regions) =
            (Form::ALL.iter().filter(|&&form| self.forms >> form as usize & 1 == 1), Regions::default());
        forms.map(move |&form| (form, regions.add(self.stride(form).saturating_mul(tokens))))
    }

    /// The bytes of one token in all wanted forms.
    pub fn token_bytes(&self) -> usize {
        self.regions(0).map(|(form, _)| self.stride(form)).fold(0, usize::saturating_add)
    }

    /// Stages some tokens, on as many threads as that repays.
    pub fn run(
        &self,
        engine: &Engine,
        source: RawMatrix<'_>,
        room: Room<'_>,
        scheduler: &mut Scheduler<'_>,
    ) -> Result<()> {
        let mut tasks = Tasks::new([source.rows()], [source.rows()], self.threads);
        tasks.split_for_threads(0, |_| true);
        scheduler.run(&tasks, |[tokens], _, (): &mut ()| {
            for (form, offset) in self.regions(source.rows()) {
                let stride = self.stride(form);
                engine.stage(source.slice(0, tokens.clone()), form, room.at(offset + tokens.start * stride), stride);
            }
        })
    }

    /// Those tokens in a form: where they were staged, or else the source itself.
    pub fn rows<'a>(&self, form: Form, source: RawMatrix<'a>, room: Room<'a>) -> RawMatrix<'a> {
        let staged = self.regions(source.rows()).find(|&(wanted, _)| wanted == form);
        let dims = [source.rows(), form.bytes(source.cols())];
        staged.map_or(source, |(_, offset)| room.at(offset).rows(DataType::U8, dims, self.stride(form)))
    }
}

/// One product of a group, as it would be run alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub schedule: Schedule,
    needs: Needs,
    /// Those of one slab, once the group is planned.
    blocks: Option<Blocks>,
}

impl Member {
    pub fn new(schedule: Schedule, needs: Needs) -> Self {
        Self { schedule, needs, blocks: None }
    }
}

/// How a group is run, besides its members' own blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupPlan {
    staging: Staging,
    /// The tokens that are staged together.
    slab: usize,
    threads: usize,
}

impl GroupPlan {
    /// The most tokens of this many bytes that are staged together. With too few to repay reading the weights, each
    /// thread stages its own instead, as in a single product.
    pub fn most_tokens(tokens: usize, token_bytes: usize) -> Option<usize> {
        const LEAST: usize = 64;
        let most = (MAX_SCRATCH_BYTES - MAX_NEST_BYTES) / token_bytes.max(1);
        (most >= tokens.clamp(1, LEAST)).then_some(if token_bytes > 0 { most } else { usize::MAX })
    }

    /// Plans a group on these activations, and gives each member its blocks.
    pub fn new(planner: &Planner<'_>, source: RawShape<2>, members: &mut [Member]) -> Self {
        let (mut staging, tokens) = (Staging::new(source), source.dims[0]);
        members.iter().for_each(|member| staging.want(planner, member.schedule.choice.kernel.activations));
        let most = Self::most_tokens(tokens, staging.token_bytes());
        if most.is_none() {
            staging.forms = 0;
        }
        let slab = even(tokens.max(1), most.unwrap_or(usize::MAX));
        let work: f64 = members.iter().map(|member| member.schedule.work).sum();
        let threads = planner.threads_for(work * count(slab) / count(tokens.max(1)));
        let features = members.iter().map(|member| member.schedule.geometry.m).fold(0, usize::saturating_add);
        for Member { schedule, needs, blocks } in members {
            let (m, form) = (schedule.geometry.m, schedule.choice.kernel.activations);
            if staging.is_in(form) {
                schedule.geometry.n = slab;
            } else if most.is_some() {
                *schedule = schedule.on_staged(m, slab, staging.stride(form) as isize);
            }
            // As if the group were a batch of such members, so that all are cut into tasks of about one size.
            let own = Blocks::new(planner, schedule, Needs { items: (features / m.max(1)).max(1), ..*needs }, threads);
            *blocks = Some(own.serving(*needs));
        }
        Self { staging, slab, threads }
    }

    /// The plan of one member.
    pub fn summary(&self, algorithm: &'static str, member: &Member) -> PlanSummary {
        let mut summary = member.blocks.expect("the group is planned").summary(algorithm, &member.schedule);
        summary.blocking = summary.blocking.with("staged tokens", self.staging.source.dims[0], self.slab);
        summary
    }

    /// Computes each member's product through its call, whose own activations must be the source.
    pub fn run(
        &self,
        engine: &Engine,
        source: RawMatrix<'_>,
        (members, calls): (&[Member], &[&dyn Call]),
        scheduler: &mut Scheduler<'_>,
    ) -> Result<()> {
        let shared = self.slab * self.staging.token_bytes();
        let blocks = || members.iter().filter_map(|member| member.blocks.as_ref());
        let bytes = blocks().map(|blocks| blocks.tasks.scratch).max().unwrap_or(0);
        let tasks = blocks().map(|blocks| blocks.tasks.count()).sum();
        let (mut scheduler, staged) = scheduler.with_shared(bytes, shared)?;
        for tokens in pieces(0..source.rows(), self.slab) {
            let source = source.slice(0, tokens.clone());
            if shared > 0 {
                self.staging.run(engine, source, staged, &mut scheduler)?;
            }
            scheduler.run_numbered(self.threads, tasks, bytes, &|room, claims| {
                let (mut held, mut latest) = (Held::default(), 0);
                claims.for_each(&mut |mut task| {
                    for (index, blocks) in blocks().enumerate() {
                        if task >= blocks.tasks.count() {
                            task -= blocks.tasks.count();
                            continue;
                        }
                        // Each member lays out scratch in its own way.
                        if core::mem::replace(&mut latest, index) != index {
                            held = Held::default();
                        }
                        let schedule = &members[index].schedule;
                        let activations = self.staging.rows(schedule.choice.kernel.activations, source, staged);
                        let slab = Slab { call: calls[index], activations, tokens: tokens.clone() };
                        // The last slab may be shorter.
                        let [features, rows, item] = blocks.tasks.block(task);
                        let rows = rows.start.min(source.rows())..rows.end.min(source.rows());
                        if !rows.is_empty() {
                            Nest::new(engine, schedule, blocks, &slab).run_task(
                                [features, rows, item],
                                room,
                                &mut held,
                            );
                        }
                        return;
                    }
                });
            })?;
        }
        Ok(())
    }
}

/// A member's call on one slab of the tokens.
struct Slab<'a> {
    call: &'a dyn Call,
    activations: RawMatrix<'a>,
    tokens: Range<usize>,
}

impl Call for Slab<'_> {
    fn operands(&self, item: usize) -> Operands<'_> {
        let Operands { weights, output, .. } = self.call.operands(item);
        Operands { weights, activations: self.activations, output: output.slice(0, self.tokens.clone()) }
    }

    fn bias(&self, item: usize) -> BiasClamp<'_> {
        self.call.bias(item)
    }

    fn finish(&self, block: &mut Sums<'_>, workspace: Room<'_>) {
        block.corner[0] += self.tokens.start;
        self.call.finish(block, workspace);
    }
}
