//! The audit's text form, which folds what is alike.
//!
//! ```text
//! audit version 2
//! cpu haswell (x86_64): x86_64 avx avx2 fma f16c
//!   4096x4096 fast: q4_0 q5_0
//!     n = 1          */panels16  avx2_*_fast_16x1
//!   f32 routines: exp gelu-tanh
//!     by avx2_f32_*
//! cpu zen3 (x86_64): x86_64 avx avx2 fma f16c
//!   as haswell
//! plan -m 4096 -k 4096 -n 1
//!   on haswell zen3: blocked  avx2_f32_64x1  64 of 4096 features, 1024 of 4096 depths
//! ```

use std::collections::HashMap;
use std::hash::Hash;

use itertools::Itertools;

use super::facts::{FORMAT, spelt_in_rows};
use super::{Answer, Audit, AuditedClass, AuditedCpu, AuditedPlan, AuditedRoutine, Entry};
use crate::output::Report;

impl Report for Audit {
    // Nothing wraps and no width depends on the content, so a diff shows only what changed.
    fn paragraphs(&self) -> Vec<String> {
        let section = |AuditedCpu { cpu, arch, features, classes, routines, .. }: &AuditedCpu| {
            let body = match self.cpus.iter().find(|first| (&first.classes, &first.routines) == (classes, routines)) {
                Some(first) if first.cpu != *cpu => format!("  as {}", first.cpu),
                _ => format!("{}\n{}", folded(classes), folded_routines(routines)),
            };
            format!("cpu {cpu} ({arch}): {}\n{body}", features.join(" "))
        };
        let version = format!("audit version {}", self.version);
        [version].into_iter().chain(self.cpus.iter().map(section)).chain(folded_plans(&self.cpus)).collect()
    }
}

/// A paragraph for each call, with the CPUs that plan it alike on one line.
fn folded_plans(cpus: &[AuditedCpu]) -> Vec<String> {
    let plans = cpus.iter().flat_map(|cpu| cpu.plans.iter().map(|plan| (plan.heading(), (plan.line(), &cpu.cpu))));
    let paragraphs = grouped_in_order(plans).into_iter().map(|(call, plans)| {
        let mut lines =
            grouped_in_order(plans).into_iter().map(|(plan, cpus)| format!("  on {}: {plan}", cpus.iter().join(" ")));
        format!("plan {call}\n{}", lines.join("\n"))
    });
    paragraphs.collect()
}

/// The values of each key, with the keys in the order of their first appearance.
fn grouped_in_order<K: Clone + Eq + Hash, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::new());
    for (key, value) in pairs {
        let place = *places.entry(key.clone()).or_insert(groups.len());
        if place == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[place].1.push(value);
    }
    groups
}

impl AuditedPlan {
    fn heading(&self) -> String {
        self.phase.map_or(self.call.clone(), |phase| format!("{} (phase {phase})", self.call))
    }

    fn line(&self) -> String {
        let Self { algorithm, transposed, kernel, routine, extractor, blocking, threads, .. } = self;
        let parts = [
            Some(algorithm.clone().unwrap_or("GAP: no plan".into())),
            transposed.then(|| "transposed".into()),
            kernel.clone(),
            routine.clone(),
            extractor.as_ref().map(|extractor| format!("via {extractor}")),
            blocking.clone(),
            (*threads > 1).then(|| format!("{threads} threads")),
        ];
        parts.into_iter().flatten().join("  ")
    }
}

/// The classes, with those that differ only in the name of their format as one.
fn folded(classes: &[AuditedClass]) -> String {
    let key = |class: &AuditedClass| (class.title(), class.lines(FORMAT));
    let mut groups = classes.iter().into_group_map_by(|class| key(class));
    let mut texts = classes.iter().filter_map(|class| {
        let formats = groups.remove(&key(class))?.iter().map(|member| &member.weights).join(" ");
        let name = if formats == class.weights { &formats } else { FORMAT };
        Some(format!("  {}: {formats}\n{}", class.title(), class.lines(name)))
    });
    texts.join("\n")
}

/// The routines of each type, with those that differ only in the name of their operation as one.
fn folded_routines(routines: &[AuditedRoutine]) -> String {
    let key = |AuditedRoutine { operation, r#type: data, routine, gaps }: &AuditedRoutine| {
        let name = routine.as_ref().map(|name| name.replacen(&spelt_in_rows(operation), FORMAT, 1));
        (data.clone(), [name, gap_note(gaps)].into_iter().flatten().join("  "))
    };
    let groups = routines.iter().into_group_map_by(|routine| key(routine)).into_iter();
    let mut texts = groups.sorted_by(|(a, _), (b, _)| a.cmp(b)).map(|((data, answer), members)| {
        format!("  {data} routines: {}\n    by {answer}", members.iter().map(|member| &member.operation).join(" "))
    });
    texts.join("\n")
}

fn gap_note(gaps: &[String]) -> Option<String> {
    (!gaps.is_empty()).then(|| format!("GAP: {}", gaps.join(", ")))
}

impl AuditedClass {
    fn title(&self) -> String {
        let Self { m, k, order, activations, precision, sums, .. } = self;
        let by = activations.as_ref().map(|activations| format!("by {activations}"));
        let sums = sums.as_ref().map(|sums| format!("with {sums} sums"));
        [Some(format!("{m}x{k}")), order.clone(), by, precision.clone(), sums].into_iter().flatten().join(" ")
    }

    /// Its choices, with this name for its format.
    fn lines(&self, name: &str) -> String {
        let line = |Entry { n, answer: Answer { packing, kernel, extractor, gaps } }: &Entry| {
            let [packing, kernel, extractor] = [packing, kernel, extractor]
                .map(|text| text.as_ref().map(|text| text.replacen(&self.weights, name, 1)));
            let answer = [packing, kernel, extractor.map(|extractor| format!("via {extractor}")), gap_note(gaps)];
            format!("    n = {:<10}  {}", n.iter().join(","), answer.into_iter().flatten().join("  "))
        };
        self.choices.iter().map(line).join("\n")
    }
}
