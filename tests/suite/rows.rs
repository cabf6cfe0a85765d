//! Every row of the inventory against the scalar reference.

use millstone::Engine;
use millstone::dispatch::Reason;
use millstone::inventory::{Row, Spec};
use millstone::selftest::{self, Cause, Failure};

use crate::support::{engine, is_selected, report_skipped};

type Check<S> = fn(&Engine, &'static Row<S>) -> Result<usize, Failure>;

fn check_all<S: Spec>(rows: impl Iterator<Item = &'static Row<S>>, check: Check<S>) {
    let (mut passed, mut skipped, mut failed) = (0, vec![], vec![]);
    for row in rows.filter(|row| is_selected(row.name())) {
        match check(engine(), row) {
            Ok(0) => failed.push(format!("`{}` has no cases", row.name())),
            Ok(_) => passed += 1,
            Err(Failure { cause: Cause::NotRunnable(Reason::OtherArchitecture(_)), .. }) => {}
            Err(Failure { cause: Cause::NotRunnable(_), .. }) => skipped.push(row.name()),
            Err(failure) => failed.push(failure.to_string()),
        }
    }
    report_skipped(&format!(
        "the rows of other architectures, and {} of this one: {}",
        skipped.len(),
        skipped.join(" ")
    ));
    assert!(failed.is_empty(), "{}", failed.join("\n"));
    assert!(passed > 0, "the portable rows run everywhere, so none is selected");
}

#[test]
fn kernels_match_the_reference() {
    check_all(engine().dispatcher().inventory().kernels(), selftest::check_kernel);
}

#[test]
fn extractors_match_the_reference() {
    check_all(engine().dispatcher().inventory().extractors(), selftest::check_extractor);
}

#[test]
fn routines_match_the_reference() {
    check_all(engine().dispatcher().inventory().routines(), selftest::check_routine);
}
