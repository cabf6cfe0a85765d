//! `millstone audit --check`

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::facts::{self, facts, is_plan};
use super::{Audit, VERSION};
use crate::input;
use crate::output::{Report, count, printable};

/// A new kernel can change thousands of choices.
const MOST_LISTED: usize = 40;
/// Folding compares each with all those before it.
const MAX_CPUS: usize = 256;

#[derive(Serialize)]
pub struct Comparison {
    changed: bool,
    changes: Vec<Change>,
    saved_version: u32,
    /// The choices that a version 1 audit lacks, besides all plans.
    not_compared: usize,
}

#[derive(Serialize)]
struct Change {
    subject: String,
    saved: Option<String>,
    now: Option<String>,
}

pub fn check(path: &Path, unproven: bool) -> Result<Comparison> {
    let (saved_version, saved) = read(path).with_context(|| format!("cannot read the audit {}", path.display()))?;
    let mut now = facts(&super::run(unproven).text())?;
    let mut not_compared = 0;
    if saved_version < VERSION {
        not_compared = now.keys().filter(|&subject| !is_plan(subject) && !saved.contains_key(subject)).count();
        now.retain(|subject, _| saved.contains_key(subject));
    }
    let subjects = saved.keys().merge(now.keys()).dedup();
    let all = subjects.map(|subject| Change {
        subject: subject.clone(),
        saved: saved.get(subject).cloned(),
        now: now.get(subject).cloned(),
    });
    let changes: Vec<_> = all.filter(|change| change.saved != change.now).collect();
    Ok(Comparison { changed: !changes.is_empty(), changes, saved_version, not_compared })
}

fn read(path: &Path) -> Result<(u32, BTreeMap<String, String>)> {
    let mut text = input::read_text(path)?;
    if text.trim_start().starts_with('{') {
        let audit: Audit = serde_json::from_str(&text).context("it is not the JSON of an audit")?;
        ensure!(audit.cpus.len() <= MAX_CPUS, "it is past the limit of {MAX_CPUS} CPUs");
        text = audit.text();
    }
    let version = facts::version(&text)?;
    ensure!((1..=VERSION).contains(&version), "it is of version {version}, and this command reads 1 to {VERSION}");
    ensure!(text.lines().any(|line| line.starts_with("cpu ")), "it names no CPU; save one with `millstone audit`");
    let facts = facts(&text)?;
    // One that has lost its first line is still told by its plans.
    Ok((if facts.keys().any(|subject| is_plan(subject)) { VERSION } else { version }, facts))
}

impl Report for Comparison {
    fn paragraphs(&self) -> Vec<String> {
        let side = |fact: &Option<String>| printable(fact.as_deref().unwrap_or("(absent)"));
        let mut changes = self.changes.iter().take(MOST_LISTED).map(|Change { subject, saved, now }| {
            format!("{}\n  saved  {}\n  now    {}", printable(subject), side(saved), side(now))
        });
        let verdict = match self.changes.len() {
            0 => "The audit is unchanged.".into(),
            changes => format!("{}. If that is intended, save the audit again.", count(changes, "change", "changes")),
        };
        let more = self.changes.len().saturating_sub(MOST_LISTED);
        let more = if more > 0 { format!("... and {more} more, which --json lists.") } else { String::new() };
        let age = match self.not_compared {
            _ if self.saved_version == VERSION => String::new(),
            0 => "The saved audit is of version 1 and has no plans, so none were compared.".into(),
            others => format!(
                "The saved audit is of version 1 and has no plans, so none were compared, nor {} that it lacks.",
                count(others, "choice", "choices")
            ),
        };
        vec![changes.join("\n"), more, age, verdict]
    }

    fn passed(&self) -> bool {
        !self.changed
    }
}
