//! `millstone selftest`

use anyhow::{Result, ensure};
use itertools::Itertools;
use millstone::Engine;
use millstone::inventory::Row;
use millstone::selftest::{self, Cause, Failure};
use serde::Serialize;

use crate::filter::{Filter, Filtered, Kind};
use crate::input;
use crate::output::Column::{Number, Prose, Word};
use crate::output::{self, Report, count};

const EXAMPLES: &str = "\
Examples:
  millstone selftest
  millstone selftest --weights q4_k --all
  TRACT_CPU_ISA='=generic' millstone selftest --json";

/// Test every kernel, extractor and routine that this CPU can run, unproven ones too, against the scalar reference
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// List each row, instead of counting those that passed or were skipped
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
pub struct Tested {
    passed: usize,
    failed: usize,
    skipped: usize,
    rows: Vec<Outcome>,
    #[serde(skip)]
    list_all: bool,
}

#[derive(Serialize)]
struct Outcome {
    name: &'static str,
    kind: Kind,
    status: &'static str,
    cases: usize,
    reason: Option<String>,
}

const PASSED: &str = "passed";
const FAILED: &str = "failed";
const SKIPPED: &str = "skipped";

/// A row's name, and its test yet to be run.
type Pending = (&'static str, Box<dyn FnOnce() -> Outcome>);

fn pending<S: Filtered>(
    engine: &'static Engine,
    filter: &Filter,
    row: &'static Row<S>,
    check: fn(&Engine, &'static Row<S>) -> Result<usize, Failure>,
) -> Option<Pending> {
    let test = move || {
        let (status, cases, reason) = match check(engine, row) {
            Ok(cases) => (PASSED, cases, None),
            Err(Failure { cause: Cause::NotRunnable(reason), .. }) => (SKIPPED, 0, Some(reason.to_string())),
            Err(failure) => (FAILED, 0, Some(failure.to_string())),
        };
        Outcome { name: row.name(), kind: S::KIND, status, cases, reason }
    };
    filter.keeps(row).then(|| (row.name(), Box::new(test) as _))
}

pub fn run(args: &Args) -> Result<Tested> {
    let engine = input::native_engine()?;
    let inventory = engine.dispatcher().inventory();
    let filter = &args.filter;
    let tests: Vec<_> = (inventory.kernels().map(|row| pending(engine, filter, row, selftest::check_kernel)))
        .chain(inventory.extractors().map(|row| pending(engine, filter, row, selftest::check_extractor)))
        .chain(inventory.routines().map(|row| pending(engine, filter, row, selftest::check_routine)))
        .flatten()
        .collect();
    ensure!(!tests.is_empty(), "no row passes all these filters");
    let progress = output::progress(tests.len());
    let outcomes = progress.wrap_iter(tests.into_iter()).map(|(name, test)| {
        progress.set_message(name);
        test()
    });
    Ok(Tested::new(outcomes.collect(), args.all))
}

impl Tested {
    fn new(rows: Vec<Outcome>, list_all: bool) -> Self {
        let [passed, failed, skipped] =
            [PASSED, FAILED, SKIPPED].map(|status| rows.iter().filter(|row| row.status == status).count());
        Self { passed, failed, skipped, rows, list_all }
    }
}

impl Report for Tested {
    fn paragraphs(&self) -> Vec<String> {
        let (listed, counted): (Vec<_>, Vec<_>) =
            self.rows.iter().partition(|row| self.list_all || row.status == FAILED);
        let listed = listed.iter().map(|row| {
            [row.name.into(), row.status.into(), row.cases.to_string(), row.reason.clone().unwrap_or_default()]
        });
        let skips = counted.iter().filter_map(|row| row.reason.clone()).sorted().dedup_with_count();
        let cases = self.rows.iter().map(|row| row.cases).sum();
        let (passed, cases) = (count(self.passed, "row", "rows"), count(cases, "case", "cases"));
        vec![
            output::table([Word("row"), Word("result"), Number("cases"), Prose("why")], listed),
            output::table([Number("skipped"), Prose("why")], skips.map(|(rows, why)| [rows.to_string(), why])),
            format!("{passed} passed ({cases}), {} failed, {} skipped.", self.failed, self.skipped),
        ]
    }

    fn passed(&self) -> bool {
        self.failed == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_listed_and_fails_the_run() {
        let reason = Some("wrong sum".into());
        let tested =
            Tested::new(vec![Outcome { name: "odd", kind: Kind::Kernel, status: FAILED, cases: 0, reason }], false);
        assert!(!tested.passed());
        assert!(tested.text().contains("odd  failed      0  wrong sum"), "{}", tested.text());
    }
}
