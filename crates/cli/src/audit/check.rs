//! `millstone audit --check`

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::{Audit, HEADINGS};
use crate::input;
use crate::output::{NONE, Report, count, printable};

#[derive(Serialize)]
pub struct Comparison {
    changed: bool,
    changes: Vec<Change>,
}

#[derive(Serialize)]
struct Change {
    subject: String,
    saved: Option<String>,
    now: Option<String>,
}

pub fn check(path: &Path) -> Result<Comparison> {
    let saved = read(path).with_context(|| format!("cannot read the audit {}", path.display()))?;
    let now = facts(&super::run().text());
    let subjects = saved.keys().merge(now.keys()).dedup();
    let all = subjects.map(|subject| Change {
        subject: subject.clone(),
        saved: saved.get(subject).cloned(),
        now: now.get(subject).cloned(),
    });
    let changes: Vec<_> = all.filter(|change| change.saved != change.now).collect();
    Ok(Comparison { changed: !changes.is_empty(), changes })
}

fn read(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut text = input::read_text(path)?;
    if text.trim_start().starts_with('{') {
        text = serde_json::from_str::<Audit>(&text).context("it is not the JSON of an audit")?.text();
    }
    ensure!(text.lines().any(|line| line.starts_with("cpu ")), "it names no CPU; save one with `millstone audit`");
    Ok(facts(&text))
}

/// What an audit's text says of each subject, whatever its spacing. A stray line is a fact too, and so a change.
fn facts(text: &str) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::<String, String>::new();
    let mut add = |subject, words: &[&str]| {
        let fact = words.iter().filter(|&&word| word != NONE).join(" ");
        facts.entry(subject).and_modify(|earlier| *earlier += &format!("; {fact}")).or_insert(fact);
    };
    let mut cpu = "";
    for line in text.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match words[..] {
            [] => {}
            _ if words.join(" ") == HEADINGS.join(" ") => {}
            ["cpu", name, ref description @ ..] => {
                cpu = name;
                add(cpu.to_string(), description);
            }
            [weights, shape, tokens, ref answer @ ..] => {
                tokens.split(',').for_each(|n| add(format!("{cpu}: {weights} {shape}, n = {n}"), answer));
            }
            _ => add(format!("{cpu}: a stray line"), &words),
        }
    }
    facts
}

impl Report for Comparison {
    fn paragraphs(&self) -> Vec<String> {
        let side = |fact: &Option<String>| printable(fact.as_deref().unwrap_or("(absent)"));
        let mut changes = self.changes.iter().map(|Change { subject, saved, now }| {
            format!("{}\n  saved  {}\n  now    {}", printable(subject), side(saved), side(now))
        });
        let verdict = match self.changes.len() {
            0 => "The audit is unchanged.".into(),
            changes => format!("{}. If that is intended, save the audit again.", count(changes, "change", "changes")),
        };
        vec![changes.join("\n"), verdict]
    }

    fn passed(&self) -> bool {
        !self.changed
    }
}
