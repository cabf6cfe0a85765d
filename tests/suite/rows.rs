//! Every row of the inventory against the scalar reference.

use std::io::Write;

use millstone::Engine;
use millstone::inventory::{Row, Spec};
use millstone::isa::Host;
use millstone::selftest::{self, Cause, Failure};

type Check<S> = fn(&Engine, &'static Row<S>) -> Result<usize, Failure>;

fn check_all<S: Spec>(engine: &Engine, rows: impl Iterator<Item = &'static Row<S>>, check: Check<S>) {
    let (mut passed, mut skipped, mut failed) = (0, vec![], vec![]);
    for row in rows {
        match check(engine, row) {
            Ok(cases) => passed += usize::from(cases > 0),
            Err(Failure { cause: Cause::NotRunnable(_), .. }) => skipped.push(row.name()),
            Err(failure) => failed.push(failure.to_string()),
        }
    }
    if !skipped.is_empty() {
        #[expect(clippy::explicit_write, reason = "the harness would hide an `eprintln!`")]
        writeln!(std::io::stderr(), "SKIPPED, since this CPU or build cannot run them: {}", skipped.join(" ")).unwrap();
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
    assert!(passed > 0, "the portable rows run everywhere");
}

#[test]
fn kernels_match_the_reference() {
    let engine = Engine::new(Host::detect()).unwrap();
    check_all(&engine, engine.dispatcher().inventory().kernels(), selftest::check_kernel);
}

#[test]
fn extractors_match_the_reference() {
    let engine = Engine::new(Host::detect()).unwrap();
    check_all(&engine, engine.dispatcher().inventory().extractors(), selftest::check_extractor);
}

#[test]
fn routines_match_the_reference() {
    let engine = Engine::new(Host::detect()).unwrap();
    check_all(&engine, engine.dispatcher().inventory().routines(), selftest::check_routine);
}
