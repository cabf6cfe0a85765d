//! The facts that the text of an audit unfolds to.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

/// Stands for the name of each format or operation in a group.
pub const FORMAT: &str = "*";
const PLAN: &str = ": the plan of ";
const LONGEST_NAME: usize = 32;
/// Folds multiply, so a small file could unfold to any size.
const MAX_UNFOLDED_BYTES: usize = 64 << 20;
/// What a fact takes in memory beside its text.
const FACT_BYTES: usize = 128;

pub fn spelt_in_rows(name: &str) -> String {
    name.replace('-', "_")
}

/// The version that an audit's text states.
pub fn version(text: &str) -> Result<u32> {
    let stated = text.lines().find_map(|line| match line.split_whitespace().collect_vec()[..] {
        ["audit", "version", number] => Some(number),
        _ => None,
    });
    stated.map_or(Ok(first_version()), |number| number.parse().context("its version is not a number"))
}

/// The version of an audit that states none.
pub fn first_version() -> u32 {
    1
}

/// Whether a subject is a CPU's plan for a call.
pub fn is_plan(subject: &str) -> bool {
    subject.contains(PLAN)
}

/// What the text says of each subject, whatever its spacing and folding. A stray line is a fact too, and so a change.
pub fn facts(text: &str) -> Result<BTreeMap<String, String>> {
    let mut facts = Facts::default();
    let (mut cpu, mut class, mut formats) = ("", String::new(), Vec::<&str>::new());
    let mut call = None;
    for line in text.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match (&words[..], words.iter().position(|word| word.ends_with(':'))) {
            ([] | ["audit", "version", _], _) => {}
            (["plan", words @ ..], _) => (call, formats) = (Some(words.join(" ")), Vec::new()),
            (["on", ..], Some(last)) if call.is_some() => {
                let (call, plan) = (call.as_deref().unwrap_or_default(), words[last + 1..].join(" "));
                for cpu in &words[1..=last] {
                    facts.add(cpu.trim_end_matches(':'), format!("{PLAN}{call}"), plan.clone())?;
                }
            }
            (["cpu", name, description @ ..], _) => {
                (cpu, formats, call) = (name, Vec::new(), None);
                facts.add(cpu, String::new(), description.join(" "))?;
            }
            (["as", other], _) if facts.by_cpu.contains_key(other) => {
                let choices = facts.by_cpu[other].iter().filter(|(subject, _)| !subject.is_empty());
                for (subject, fact) in choices.map(|(subject, fact)| (subject.clone(), fact.clone())).collect_vec() {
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
        self.bytes += FACT_BYTES + cpu.len() + subject.len() + fact.len();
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
