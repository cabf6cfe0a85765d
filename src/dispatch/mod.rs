//! From a query to a kernel, a packing and perhaps an extractor.
//!
//! Dispatch is a pure function of an inventory, a CPU description and a query. Kernels are narrowed in stages:
//! declared, built, runnable, suitable, chosen. The last stage asks the tiers, then applies preference and the shape
//! rules.
//!
//! ```
//! use millstone::dispatch::{Dispatcher, Query};
//! use millstone::{Format, inventory::Inventory, isa::Cpu};
//!
//! let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named("haswell")?);
//! let choice = dispatcher.choose(&Query::new(Format::F32).m(4096).k(4096).n(1))?;
//! assert_eq!(choice.kernel.name, "avx2_f32_64x1");
//! # Ok::<(), millstone::Error>(())
//! ```

mod cost;
mod rules;
mod suitable;
#[cfg(test)]
mod tests;
mod verdict;

use alloc::vec::Vec;
use core::cmp::Reverse;

pub(crate) use cost::{Costs, prefers_rows};
pub use verdict::{Choice, Explanation, Reason};

pub use crate::inventory::query::Query;
use crate::inventory::{Extractor, Inventory, Kernel, Layout, Operation, Proof, Routine, Row, Spec, Tier};
use crate::isa::{Cpu, Host, Permission};
use crate::{DataType, Error, Format, PERMISSIONS, Result, SystemBlas, generic};

/// The order of preference among rows: the architecture's own over portable, then ISA level plus boost.
type Rank = (bool, i16);

fn rank(spec: &impl Spec, boost: i8) -> Rank {
    (!spec.needs().is_empty(), i16::from(spec.needs().level()) + i16::from(boost))
}

/// By insertion, since each use of the standard sort is up to 10 KB of code, and these lists are short.
fn sorted<T, K: Ord>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut sorted = Vec::new();
    for item in items {
        sorted.insert(sorted.partition_point(|other| key(other) <= key(&item)), item);
    }
    sorted
}

/// An inventory seen from one CPU. It only answers questions; an [`Engine`](crate::Engine) runs the answers.
#[derive(Clone, Debug)]
pub struct Dispatcher {
    inventory: Inventory,
    cpu: Cpu,
    /// Whether rows need code in this build. For a described CPU they do not, so audits never depend on their host.
    native: bool,
    /// What rows may have to ask for. A described CPU has it all.
    permissions: &'static [Permission],
    unproven: bool,
    forced: Option<&'static Kernel>,
    system_blas: Option<SystemBlas>,
    /// The runnable rows and the tiers, each with the most preferred first.
    kernels: Vec<(Rank, &'static Kernel)>,
    by_format: Vec<Readers>,
    routines: Vec<&'static Routine>,
    tiers: Vec<&'static Tier>,
}

/// The runnable rows that weights of one format can reach.
#[derive(Clone, Debug)]
struct Readers {
    kernels: Vec<(Rank, &'static Kernel)>,
    extractors: Vec<&'static Extractor>,
}

impl Readers {
    fn new(format: Format, kernels: &[(Rank, &'static Kernel)], extractors: &[&'static Extractor]) -> Self {
        let extractors: Vec<_> = extractors.iter().copied().filter(|row| row.from.format == format).collect();
        let is_reached = |layout: Layout| layout.format == format || extractors.iter().any(|row| row.to == layout);
        Self { kernels: kernels.iter().copied().filter(|(_, kernel)| is_reached(kernel.packing)).collect(), extractors }
    }
}

impl Dispatcher {
    /// The dispatcher of a described CPU, for which every declared row counts as built.
    pub fn new(inventory: Inventory, cpu: Cpu) -> Self {
        Self::empty(inventory, cpu).filled()
    }

    pub(crate) fn native(inventory: Inventory, host: Host) -> Self {
        let (permissions, unproven) = (PERMISSIONS, host.admits_unproven());
        Self { native: true, permissions, unproven, ..Self::empty(inventory, *host.cpu()) }.filled()
    }

    fn empty(inventory: Inventory, cpu: Cpu) -> Self {
        Self {
            inventory,
            cpu,
            native: false,
            permissions: &[],
            unproven: false,
            forced: None,
            system_blas: None,
            kernels: Vec::new(),
            by_format: Vec::new(),
            routines: Vec::new(),
            tiers: Vec::new(),
        }
    }

    /// Lists the rows that its settings make runnable.
    fn filled(mut self) -> Self {
        let kernels = self.preferred(self.inventory.kernels(), |kernel| kernel.boost).into_iter();
        self.kernels = kernels.map(|kernel| (rank(&**kernel, kernel.boost), kernel)).collect();
        let extractors = self.preferred(self.inventory.extractors(), |_| 0);
        self.by_format = Format::ALL.iter().map(|&format| Readers::new(format, &self.kernels, &extractors)).collect();
        self.routines = self.preferred(self.inventory.routines(), |_| 0);
        self.tiers = sorted(self.inventory.tiers(), |tier| (Reverse(tier.precedence), tier.name));
        self
    }

    fn preferred<S: Spec>(
        &self,
        rows: impl Iterator<Item = &'static Row<S>>,
        boost: fn(&S) -> i8,
    ) -> Vec<&'static Row<S>> {
        let runnable = rows.filter(|row| self.check_runnable(row).is_ok());
        let keyed = runnable.map(|row| ((Reverse(rank(&**row, boost(row))), row.name()), row));
        sorted(keyed, |&(key, _)| key).into_iter().map(|(_, row)| row).collect()
    }

    /// This dispatcher with one kernel ahead of all tiers, for tests and benchmarks. Like a tier, it defers on queries
    /// that it does not suit. The kernel may be unproven.
    pub fn forcing(&self, kernel: &str) -> Result<Self> {
        Ok(Self { forced: Some(self.inventory.kernel(kernel)?), ..self.clone() }.filled())
    }

    /// This dispatcher with unproven rows admitted or not, as [`Host::with_unproven`] decides for an engine.
    pub fn with_unproven(self, admitted: bool) -> Self {
        if admitted == self.unproven { self } else { Self { unproven: admitted, ..self }.filled() }
    }

    /// Whether it may choose unproven rows.
    pub fn admits_unproven(&self) -> bool {
        self.unproven
    }

    pub(crate) fn with_system_blas(&self, blas: SystemBlas) -> Self {
        Self { system_blas: Some(blas), ..self.clone() }
    }

    /// The declared rows.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The CPU that it dispatches for.
    pub fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    /// Whether a row counts as built here.
    pub fn is_built<S: Spec>(&self, row: &Row<S>) -> bool {
        !self.native || row.is_built()
    }

    /// Why this CPU is not offered a row, if it is not.
    pub fn check_runnable<S: Spec>(&self, row: &Row<S>) -> core::result::Result<(), Reason> {
        self.check_row(row, self.unproven || self.forced.is_some_and(|forced| forced.name == row.name()))
    }

    /// Permission is asked for last, so only on behalf of a row that would then run.
    pub(crate) fn check_row<S: Spec>(&self, row: &Row<S>, may_be_unproven: bool) -> core::result::Result<(), Reason> {
        match row.needs().arch() {
            Some(arch) if arch != self.cpu.arch => Err(Reason::OtherArchitecture(arch)),
            _ if !self.is_built(row) => Err(Reason::NotBuilt),
            _ if !self.cpu.isa.includes(row.needs()) => {
                Err(Reason::MissingFeatures(row.needs().difference(self.cpu.isa)))
            }
            _ if row.proof() == Proof::Unproven && !may_be_unproven => Err(Reason::Unproven),
            _ => self.permissions.iter().try_for_each(|permission| {
                let needed = row.needs().intersection(permission.features);
                if needed.is_empty() || (permission.request)() { Ok(()) } else { Err(Reason::NotPermitted(needed)) }
            }),
        }
    }

    /// The kernels that this CPU can run, the most preferred first.
    pub fn runnable(&self) -> impl Iterator<Item = &'static Kernel> {
        self.kernels.iter().map(|&(_, kernel)| kernel)
    }

    /// Every way to serve a query.
    pub fn suitable(&self, query: &Query) -> impl Iterator<Item = Choice> {
        self.candidates(query).map(|(_, choice)| choice)
    }

    /// The layouts that weights of this format can be packed to, each with kernels for every n.
    pub fn packings(&self, format: Format) -> Vec<Layout> {
        let queries = [Query::new(format), Query::new(format).m(1)];
        let mut packings: Vec<_> =
            queries.iter().flat_map(|query| self.suitable(query)).map(|way| way.packing).collect();
        packings.sort_unstable();
        packings.dedup();
        packings
    }

    /// The best way to serve a query.
    ///
    /// A query has no epilogue, and no strides but the weights'. Where the answer is a [`SystemBlas`], it holds for the
    /// products that such a library takes.
    pub fn choose(&self, query: &Query) -> Result<Choice> {
        self.ask_system_blas(query).map_or_else(|| self.choose_kernel(query), Ok)
    }

    /// The best way among the inventory's kernels.
    pub(crate) fn choose_kernel(&self, query: &Query) -> Result<Choice> {
        let is_plain = |data| matches!(data, DataType::F32 | DataType::F64);
        if !(cfg!(feature = "conversions") || is_plain(query.activations) && is_plain(query.store)) {
            return Err(Error::NotInBuild { feature: "conversions" });
        }
        let choice = self.ask_tiers(query).or_else(|| self.apply_rules(query));
        choice.ok_or_else(|| generic::check_in_build(query.weights).err().unwrap_or(Error::NoKernel(*query)))
    }

    /// The choice for a query, and why each other declared kernel lost.
    pub fn explain(&self, query: &Query) -> Explanation {
        let choice = self.choose(query).ok();
        let mut losers: Vec<_> = (self.inventory.kernels())
            .filter(|&kernel| choice.is_none_or(|choice| choice.kernel != kernel))
            .map(|kernel| (kernel, self.why_not(kernel, query, choice.as_ref())))
            .collect();
        losers.sort_by_key(|&(kernel, reason)| (Reverse(reason.stage()), kernel.name));
        Explanation { choice, losers }
    }

    /// The preferred extractor between two layouts.
    pub(crate) fn extractor(&self, from: Layout, to: Layout) -> Option<&'static Extractor> {
        self.by_format[from.format as usize]
            .extractors
            .iter()
            .copied()
            .find(|extractor| (extractor.from, extractor.to) == (from, to))
    }

    /// The preferred routine for an operation.
    pub fn routine(&self, operation: Operation, data: DataType) -> Option<&'static Routine> {
        self.routines.iter().copied().find(|routine| (routine.operation, routine.data) == (operation, data))
    }

    #[inline]
    pub(crate) fn system_blas(&self) -> Option<&SystemBlas> {
        self.system_blas.as_ref()
    }

    /// It comes after a forced kernel, and before all other tiers.
    pub(crate) fn ask_system_blas(&self, query: &Query) -> Option<Choice> {
        let is_forced =
            || self.forced.is_some() && self.ask_tiers(query).is_some_and(|way| way.tier == Some(Choice::FORCED));
        self.system_blas()?.choose(query).filter(|_| !is_forced())
    }

    fn ask_tiers(&self, query: &Query) -> Option<Choice> {
        let forced = self.forced.map(|kernel| (Choice::FORCED, kernel.name));
        let named = self.tiers.iter().filter_map(|tier| Some((tier.name, (tier.choose)(&self.cpu, query)?)));
        forced.into_iter().chain(named).find_map(|(tier, name)| {
            let kernel = self.runnable().find(|kernel| kernel.name == name)?;
            Some(Choice { tier: Some(tier), ..self.way_to_serve(kernel, query).ok()? })
        })
    }

    fn why_not(&self, kernel: &'static Kernel, query: &Query, winner: Option<&Choice>) -> Reason {
        match (self.check_runnable(kernel).and_then(|()| self.way_to_serve(kernel, query)), winner) {
            (Err(reason), _) => reason,
            (Ok(_), Some(&Choice { tier: Some(tier), .. })) => Reason::Overruled(tier),
            (Ok(loser), _) => self.rule_against(&loser, query),
        }
    }
}
