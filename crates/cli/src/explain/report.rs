//! What `explain` prints: the CPU, the call and its plans.

use millstone::dispatch::Dispatcher;
use serde::Serialize;

use super::plan::Plan;
use super::{Planned, dims};
use crate::isa;
use crate::output::{self, Report, feature_names};

#[derive(Serialize)]
pub struct Explained {
    cpu: &'static str,
    arch: &'static str,
    native: bool,
    features: Vec<&'static str>,
    tuning: &'static str,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// A product has one plan, whose keys are at the top level.
    Product {
        operator: &'static str,
        query: String,
        notes: Vec<String>,
        #[serde(flatten)]
        plan: Box<Plan>,
    },
    Operator {
        operator: &'static str,
        query: String,
        output: Vec<usize>,
        plans: Vec<Plan>,
    },
}

impl Answer {
    pub(super) fn of_operator(Planned { operator, query, output, plans }: Planned, lists_all: bool) -> Self {
        Self::Operator {
            operator,
            query,
            output,
            plans: plans.iter().map(|plan| Plan::whole(plan, lists_all)).collect(),
        }
    }
}

impl Explained {
    pub fn new(dispatcher: &Dispatcher, native: bool, answer: Answer) -> Self {
        let (cpu, tuning) = (dispatcher.cpu(), dispatcher.tuning().name);
        Self { cpu: cpu.core, arch: cpu.arch.name(), native, features: feature_names(cpu.isa), tuning, answer }
    }

    /// The paragraphs of each phase of a transposed convolution.
    fn phases(&self, plans: &[Plan]) -> Vec<String> {
        let (mut paragraphs, mut last_kernels) = (Vec::new(), None);
        for (index, plan) in plans.iter().enumerate() {
            let title = ("phase", format!("{} of {}", index + 1, plans.len()));
            paragraphs.push(output::fields([title].into_iter().chain(plan.fields(self.tuning))));
            paragraphs.push(plan.losing_algorithms());
            // The table of kernels is long, and seldom differs from one phase to the next.
            let kernels = plan.losing_kernels();
            if last_kernels.as_ref() == Some(&kernels) && !kernels[0].is_empty() {
                paragraphs.push("The other kernels lost as in the phase before.".into());
            } else {
                paragraphs.extend(kernels.clone());
            }
            last_kernels = Some(kernels);
        }
        paragraphs
    }
}

impl Report for Explained {
    fn paragraphs(&self) -> Vec<String> {
        let whose = if self.native { "this machine" } else { "described" };
        let (Answer::Product { query, .. } | Answer::Operator { query, .. }) = &self.answer;
        let mut fields = vec![
            ("cpu", format!("{} ({}, {whose})", self.cpu, self.arch)),
            ("features", isa::listed(&self.features)),
            ("query", query.clone()),
        ];
        let (plan, notes) = match &self.answer {
            Answer::Product { plan, notes, .. } => (&**plan, notes.join("\n")),
            Answer::Operator { output, plans, .. } => {
                fields.push(("output", dims::text(output)));
                let [plan] = &plans[..] else { return [vec![output::fields(fields)], self.phases(plans)].concat() };
                (plan, String::new())
            }
        };
        fields.extend(plan.fields(self.tuning));
        [output::fields(fields), notes, plan.losing_algorithms()].into_iter().chain(plan.losing_kernels()).collect()
    }

    fn passed(&self) -> bool {
        !matches!(&self.answer, Answer::Product { plan, .. } if plan.kernel.is_none())
    }
}
