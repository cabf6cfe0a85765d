//! Schedules that are remembered, since choosing a kernel takes microseconds.

use alloc::vec::Vec;

use super::blocks::cached_features;
use super::{Blocks, DirectCalls, Geometry, Needs, Schedule};
use crate::dispatch::{Applies, Planner, needs};
use crate::inventory::Job;
use crate::types::Result;
use crate::view::staged_stride;

/// The slots come in sets, so that a model's few shapes never evict one another.
const SLOTS: usize = 64;
const WAYS: usize = 4;

/// A schedule, with what short products would else spend much of their time working out.
#[derive(Clone, Debug)]
pub(crate) struct Prepared {
    pub schedule: Schedule,
    /// Whether its kernel can take it whole, with no blocking.
    pub is_direct: Applies,
    /// The calls that do so, if this build has their code.
    pub direct: Option<DirectCalls>,
    /// If those calls read activations that are staged first: the stride of their rows.
    pub staged_stride: Option<usize>,
    /// For one thread and the [usual](Needs::USUAL) needs.
    usual_blocks: Option<Blocks>,
}

impl Prepared {
    pub fn new(planner: &Planner<'_>, geometry: Geometry) -> Result<Self> {
        // What is remembered serves calls on any threads.
        let planner = &planner.dispatcher.planner(None);
        let (schedule, Geometry { m, k, n, weights, packed, .. }) = (Schedule::new(planner, geometry)?, geometry);
        let (form, tile) = (schedule.choice.kernel.activations, schedule.choice.kernel.tile);
        let staged_stride = (cfg!(feature = "conversions") && packed && !schedule.reads_in_place)
            .then(|| form.tight_stride(k).unwrap_or(staged_stride(form.bytes(k))));
        let is_direct = (|| {
            needs(schedule.choice.extractor.is_none(), "the kernel needs an extractor")?;
            let is_one_slab = staged_stride.is_some_and(|stride| stride.saturating_mul(n) <= planner.budgets.hot_block);
            needs(schedule.reads_in_place || is_one_slab, "the activations must be staged in slabs")?;
            needs(schedule.sums_fit_output(), "the kernel cannot write to this output")?;
            // One tile of tokens reads each weight once, so no cache need keep them.
            let is_one_block =
                n > 0 && m > 0 && (packed && n <= tile.tokens || m <= cached_features(planner, &schedule));
            needs(is_one_block && schedule.is_one_segment(), "the weights are more than one block")
        })();
        let job = Job {
            activation_stride: staged_stride.map_or(geometry.activations.row, |stride| stride as isize),
            ..geometry.job()
        };
        let direct = is_direct.ok().and_then(|()| DirectCalls::new(schedule.choice.kernel, job, weights.row));
        let is_short = planner.model.shares(schedule.work) == 0;
        let usual_blocks = is_short.then(|| Blocks::new(planner, &schedule, Needs::USUAL, 1));
        Ok(Self { schedule, is_direct, direct, staged_stride, usual_blocks })
    }

    /// The scratch that its direct calls need. The last row's padding may overhang its stride.
    #[inline]
    pub fn staged_bytes(&self) -> usize {
        let (Geometry { k, n, .. }, form) = (self.schedule.geometry, self.schedule.choice.kernel.activations);
        self.staged_stride.map_or(0, |stride| (n - 1) * stride + form.bytes(k))
    }

    /// Its blocks, on as many of the planner's threads as it repays. Any but the usual ones are put in `storage`.
    #[inline(always)]
    pub fn blocks<'a>(&'a self, planner: &Planner<'_>, needs: Needs, storage: &'a mut Option<Blocks>) -> &'a Blocks {
        let threads = planner.threads_for(self.schedule.work * crate::tuning::count(needs.items));
        match self.usual_blocks.as_ref().filter(|_| threads == 1 && !needs.reads_output && needs.gathered.is_none()) {
            Some(usual) if needs.items == 1 && !needs.accumulates => usual,
            Some(usual) => storage.insert(usual.serving(needs)),
            None => storage.insert(Blocks::new(planner, &self.schedule, needs, threads)),
        }
    }
}

#[derive(Default)]
pub(crate) struct Schedules(Vec<Option<Prepared>>);

impl Schedules {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn reserve(&mut self) {
        self.0.resize_with(SLOTS, || None);
    }

    /// That of a geometry, made now unless it is remembered.
    #[inline]
    pub fn get(&mut self, planner: &Planner<'_>, geometry: &Geometry) -> Result<&Prepared> {
        if self.0.is_empty() {
            self.reserve();
        }
        let Geometry { m, k, n, layout, output_type, output, .. } = *geometry;
        let kinds = (layout.format as usize) << 8 ^ (output_type as usize) << 14 ^ (output.row as usize) << 17;
        let terms = [(m, 0x9e37_79b1), (k, 0x85eb_ca6b), (n, 0xc2b2_ae35), (kinds, 0x27d4_eb2f)];
        let hash = terms.into_iter().fold(0u32, |hash, (size, factor)| hash ^ (size as u32).wrapping_mul(factor));
        let set = &mut self.0[(hash >> (u32::BITS - (SLOTS / WAYS).ilog2())) as usize * WAYS..][..WAYS];
        let is_wanted = |Prepared { schedule, .. }: &Prepared| {
            schedule.dispatcher == planner.dispatcher.id() && schedule.geometry == *geometry
        };
        let way = set.iter().position(|slot| slot.as_ref().is_some_and(is_wanted)).unwrap_or_else(|| {
            (1..WAYS).rev().for_each(|way| set.swap(way, way - 1));
            set[0] = None;
            0
        });
        Ok(match &mut set[way] {
            Some(known) => known,
            slot => slot.insert(Prepared::new(planner, *geometry)?),
        })
    }
}
