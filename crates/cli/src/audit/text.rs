//! The audit's text form, which folds what is alike, and the facts that it unfolds to.
//!
//! ```text
//! cpu haswell (x86_64): x86_64 avx avx2 fma f16c
//!   4096x4096 fast: q4_0 q5_0
//!     n = 1          */panels16  avx2_*_fast_16x1
//! cpu zen3 (x86_64): x86_64 avx avx2 fma f16c
//!   as haswell
//! ```

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Answer, Audit, AuditedClass, AuditedCpu, Entry};
use crate::output::Report;

/// Stands for the name of each format in a group.
const FORMAT: &str = "*";
const LONGEST_NAME: usize = 16;
/// Folds multiply, so a small file could unfold to any size.
const MAX_UNFOLDED_BYTES: usize = 64 << 20;

impl Report for Audit {
    // Nothing wraps and no width depends on the content, so a diff shows only what changed.
    fn paragraphs(&self) -> Vec<String> {
        let section = |AuditedCpu { cpu, arch, features, classes }: &AuditedCpu| {
            let body = match self.cpus.iter().find(|first| first.classes == *classes) {
                Some(first) if first.cpu != *cpu => format!("  as {}", first.cpu),
                _ => folded(classes),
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

impl AuditedClass {
    fn title(&self) -> String {
        let Self { m, k, order, activations, precision, .. } = self;
        let by = activations.as_ref().map(|activations| format!("by {activations}"));
        [Some(format!("{m}x{k}")), order.clone(), by, precision.clone()].into_iter().flatten().join(" ")
    }

    /// Its choices, with this name for its format.
    fn lines(&self, name: &str) -> String {
        let line = |Entry { n, answer: Answer { packing, kernel, extractor, gaps } }: &Entry| {
            let [packing, kernel, extractor] = [packing, kernel, extractor]
                .map(|text| text.as_ref().map(|text| text.replacen(&self.weights, name, 1)));
            let gaps = (!gaps.is_empty()).then(|| format!("GAP: {}", gaps.join(", ")));
            let answer = [packing, kernel, extractor.map(|extractor| format!("via {extractor}")), gaps];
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
