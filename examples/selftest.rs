//! Checks rows against the scalar reference, on a target where the `millstone` command is too much to build.
//!
//! With arguments, it checks only the rows whose names contain one of them.

use std::process::ExitCode;

use millstone::inventory::{Row, Spec};
use millstone::selftest::{self, Cause, Failure};
use millstone::{Engine, Error};

fn main() -> Result<ExitCode, Error> {
    let engine = Engine::native()?;
    let inventory = engine.dispatcher().inventory();
    let mut tally = Tally { words: std::env::args().skip(1).collect(), ..Tally::default() };
    tally.check(inventory.kernels(), |row| selftest::check_kernel(engine, row));
    tally.check(inventory.extractors(), |row| selftest::check_extractor(engine, row));
    tally.check(inventory.routines(), |row| selftest::check_routine(engine, row));

    let Tally { passed, failed, skipped, .. } = tally;
    println!("{passed} passed, {failed} failed, {skipped} skipped because this CPU or build cannot run them");
    Ok(if passed > 0 && failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[derive(Default)]
struct Tally {
    words: Vec<String>,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Tally {
    fn check<S: Spec + 'static>(
        &mut self,
        rows: impl Iterator<Item = &'static Row<S>>,
        check: impl Fn(&'static Row<S>) -> Result<usize, Failure>,
    ) {
        let is_named = |name: &str| self.words.is_empty() || self.words.iter().any(|word| name.contains(word));
        for row in rows.filter(|row| is_named(row.name())) {
            match check(row) {
                Ok(_) => self.passed += 1,
                Err(Failure { cause: Cause::NotRunnable(_), .. }) => self.skipped += 1,
                Err(failure) => {
                    println!("{failure}");
                    self.failed += 1;
                }
            }
        }
    }
}
