//! The audit's text form, which folds what is alike, and the facts that it unfolds to.
//!
//! ```text
//! cpu haswell (x86_64): x86_64 avx avx2 fma f16c
//!   4096x4096 fast: q4_0 q5_0
//!     n = 1          */panels16  avx2_*_fast_16x1
//!   f32 routines: exp gelu-tanh
//!     by avx2_f32_*
//! cpu zen3 (x86_64): x86_64 avx avx2 fma f16c
//!   as haswell
//! ```

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Answer, Audit, AuditedClass, AuditedCpu, AuditedRoutine, Entry};
use crate::output::Report;

/// Stands for the name of each format or operation in a group.
const FORMAT: &str = "*";
const LONGEST_NAME: usize = 32;
/// Folds multiply, so a small file could unfold to any size.
const MAX_UNFOLDED_BYTES: usize = 64 << 20;

impl Report for Audit {
    // Nothing wraps and no width depends on the content, so a diff shows only what changed.
    fn paragraphs(&self) -> Vec<String> {
        let section = |AuditedCpu { cpu, arch, features, classes, routines }: &AuditedCpu| {
            let body = match self.cpus.iter().find(|first| (&first.classes, &first.routines) == (classes, routines)) {
                Some(first) if first.cpu != *cpu => format!("  as {}", first.cpu),
                _ => format!("{}\n{}", folded(classes), folded_routines(routines)),
            };
            format!("cpu {cpu} ({arch}): {}\n{body}", features.join(" "))
        };
        self.cpus.iter().map(section).collect()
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

fn spelt_in_rows(name: &str) -> String {
    name.replace('-', "_")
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

/// What the text says of each subject, whatever its spacing and folding. A stray line is a fact too, and so a change.
pub fn facts(text: &str) -> Result<BTreeMap<String, String>> {
    let mut facts = Facts::default();
    let (mut cpu, mut class, mut formats) = ("", String::new(), Vec::<&str>::new());
    for line in text.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match (&words[..], words.iter().position(|word| word.ends_with(':'))) {
            ([], _) => {}
            (["cpu", name, description @ ..], _) => {
                (cpu, formats) = (name, Vec::new());
                facts.add(cpu, String::new(), description.join(" "))?;
            }
            (["as", other], _) if facts.by_cpu.contains_key(other) => {
                for (subject, fact) in
                    facts.by_cpu[other].clone().into_iter().filter(|(subject, _)| !subject.is_empty())
                {
                    facts.add(cpu, subject, fact)?;
                }
            }
            (["n", "=", tokens, answer @ ..], _) if !formats.is_empty() => {
                for (format, n) in formats.iter().cartesian_product(tokens.split(',')) {
                    let fact = answer.iter().map(|word| word.replacen(FORMAT, format, 1));
                    facts.add(cpu, format!(": {format} {class}, n = {n}"), { fact }.join(" "))?;
                }
            }
            (["by", answer @ ..], _) if !formats.is_empty() => {
                for operation in &formats {
                    let fact = answer.join(" ").replacen(FORMAT, &spelt_in_rows(operation), 1);
                    facts.add(cpu, format!(": {operation} among the {class}"), fact)?;
                }
            }
            (_, Some(last)) if words.iter().all(|word| word.len() <= LONGEST_NAME) => {
                (class, formats) = (words[..=last].join(" ").replace(':', ""), words[last + 1..].to_vec());
            }
            _ => facts.add(cpu, ": a stray line".into(), words.join(" "))?,
        }
    }
    let named = facts
        .by_cpu
        .into_iter()
        .flat_map(|(cpu, facts)| facts.into_iter().map(move |(subject, fact)| (format!("{cpu}{subject}"), fact)));
    Ok(named.collect())
}

#[derive(Default)]
struct Facts<'a> {
    by_cpu: BTreeMap<&'a str, BTreeMap<String, String>>,
    bytes: usize,
}

impl<'a> Facts<'a> {
    fn add(&mut self, cpu: &'a str, subject: String, fact: String) -> Result<()> {
        self.bytes += cpu.len() + subject.len() + fact.len();
        ensure!(
            self.bytes <= MAX_UNFOLDED_BYTES,
            "it unfolds to more than the limit of {} MiB",
            MAX_UNFOLDED_BYTES >> 20
        );
        let entry = self.by_cpu.entry(cpu).or_default().entry(subject);
        entry.and_modify(|earlier| *earlier += &format!("; {fact}")).or_insert(fact);
        Ok(())
    }
}
