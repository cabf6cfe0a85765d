//! One plan with its losers, as it is printed.

use itertools::Itertools;
use millstone::Format;
use millstone::dispatch::{self, Choice, ExplainedPlan, Loss, Reason};
use millstone::inventory::Kernel;
use serde::Serialize;

use crate::output::Column::{Prose, Word};
use crate::output::{self, count};

/// A product of unknown size has only a kernel, and some algorithms have a routine in its place.
#[derive(Default, Serialize)]
pub struct Plan {
    algorithm: Option<&'static str>,
    transposed: Option<bool>,
    pub kernel: Option<&'static str>,
    routine: Option<&'static str>,
    packing: Option<String>,
    extractor: Option<&'static str>,
    tier: Option<&'static str>,
    blocking: Option<Blocking>,
    modelled_cycles: Option<u64>,
    losing_algorithms: Vec<LosingAlgorithm>,
    losers: Vec<LosingKernel>,
}

#[derive(Serialize)]
struct Blocking {
    text: String,
    sides: Vec<Side>,
    tasks: usize,
    threads: usize,
    scratch_bytes: usize,
}

#[derive(Serialize)]
struct Side {
    name: &'static str,
    total: usize,
    block: usize,
}

#[derive(Serialize)]
struct LosingAlgorithm {
    algorithm: &'static str,
    reason: String,
    modelled_cycles: Option<u64>,
}

#[derive(Serialize)]
struct LosingKernel {
    kernel: &'static str,
    reason: String,
    runnable: bool,
    suitable: bool,
    /// The group that the table counts it in, instead of listing it.
    #[serde(skip)]
    folded: Option<String>,
}

impl Plan {
    /// The choice of a kernel that reads weights of this format.
    pub fn of_kernel(choice: Option<Choice>, losers: &[(&Kernel, Reason)], weights: Format, lists_all: bool) -> Self {
        let losers = losers.iter().map(|&(kernel, reason)| LosingKernel {
            kernel: kernel.name,
            reason: reason.to_string(),
            runnable: reason.was_runnable(),
            suitable: reason.was_suitable(),
            folded: unrelated(kernel, reason, weights).filter(|_| !lists_all),
        });
        Self {
            kernel: choice.map(|choice| choice.kernel.name),
            packing: choice.map(|choice| choice.packing.to_string()),
            extractor: choice.and_then(|choice| choice.extractor).map(|extractor| extractor.name),
            tier: choice.and_then(|choice| choice.tier),
            losers: losers.collect(),
            ..Self::default()
        }
    }

    pub fn whole(
        ExplainedPlan { plan, cycles, algorithms, query, kernels, .. }: &ExplainedPlan,
        lists_all: bool,
    ) -> Self {
        let algorithms = algorithms.iter().map(|&(algorithm, loss)| LosingAlgorithm {
            algorithm,
            reason: loss.to_string(),
            modelled_cycles: if let Loss::Costlier(cycles) = loss { Some(cycles as u64) } else { None },
        });
        Self {
            algorithm: Some(plan.algorithm),
            transposed: Some(plan.is_transposed),
            routine: plan.routine.map(|routine| routine.name),
            blocking: Some(Blocking::new(&plan.blocking)),
            modelled_cycles: cycles.map(|cycles| cycles as u64),
            losing_algorithms: algorithms.collect(),
            ..Self::of_kernel(plan.choice, kernels, query.map_or(Format::F32, |query| query.weights), lists_all)
        }
    }

    pub fn fields(&self, tuning: &str) -> Vec<(&'static str, String)> {
        let mut fields = Vec::from_iter(self.algorithm.map(|algorithm| ("algorithm", algorithm.into())));
        if let Some(is_transposed) = self.transposed {
            let order = if is_transposed { "transposed: weights and activations exchange roles" } else { "as given" };
            fields.push(("operands", order.into()));
        }
        fields.extend(self.routine.map(|routine| ("routine", routine.into())));
        match (self.kernel, &self.packing) {
            (Some(kernel), Some(packing)) => fields.extend([
                ("kernel", kernel.into()),
                ("packing", packing.clone()),
                ("extractor", self.extractor.unwrap_or("none").into()),
                ("tier", self.tier.unwrap_or("none: preference and the shape rules chose").into()),
            ]),
            _ if self.algorithm.is_none() => fields.push(("kernel", "none suits this query".into())),
            _ if self.routine.is_none() => fields.push(("kernel", "none: the algorithm needs no row".into())),
            _ => {}
        }
        if let Some(Blocking { text, tasks, threads, scratch_bytes, .. }) = &self.blocking {
            let cycles =
                self.modelled_cycles.map(|cycles| format!("{cycles} over all threads (modelled, not measured)"));
            fields.extend([
                ("blocking", text.clone()),
                ("threads", format!("{threads}, for {}", count(*tasks, "task", "tasks"))),
                ("scratch", format!("{} for each thread", count(*scratch_bytes, "byte", "bytes"))),
                ("tuning", tuning.into()),
                ("cycles", cycles.unwrap_or("not modelled for a back end".into())),
            ]);
        }
        fields
    }

    pub fn losing_algorithms(&self) -> String {
        let rows = self.losing_algorithms.iter().map(|loser| [loser.algorithm.into(), loser.reason.clone()]);
        output::table([Word("other algorithm"), Prose("why not")], rows)
    }

    /// A table of those that were in the running, and a count of the others.
    pub fn losing_kernels(&self) -> [String; 2] {
        let listed = self.losers.iter().filter(|loser| loser.folded.is_none());
        let groups = self.losers.iter().filter_map(|loser| loser.folded.as_ref()).sorted().dedup_with_count();
        let folded = groups.map(|(kernels, group)| format!("{kernels} for {group}")).join(", ");
        [
            output::table(
                [Word("lost"), Prose("why")],
                listed.map(|loser| [loser.kernel.into(), loser.reason.clone()]),
            ),
            if folded.is_empty() { folded } else { format!("Kernels that --all would list too: {folded}.") },
        ]
    }
}

impl Blocking {
    fn new(blocking: &dispatch::Blocking) -> Self {
        let dispatch::Blocking { tasks, threads, scratch_bytes, .. } = *blocking;
        let sides = blocking.sides.iter().map(|side| Side { name: side.name, total: side.total, block: side.block });
        Self { text: blocking.to_string(), sides: sides.collect(), tasks, threads, scratch_bytes }
    }
}

/// What a kernel is for, if it was never in the running.
fn unrelated(kernel: &Kernel, reason: Reason, weights: Format) -> Option<String> {
    match reason {
        Reason::OtherArchitecture(arch) => Some(arch.to_string()),
        _ if reason.was_suitable() || reason == Reason::ExtractorForbidden => None,
        _ => (kernel.packing.format != weights).then(|| "other types".into()),
    }
}
