//! Products too large for scratch, which the driver must therefore take in pieces.

use millstone::isa::Caches;
use millstone::{Engine, Scratch};

use crate::support::case::{Api, Case, Kind, Op};
use crate::support::matrix::Lay;
use crate::support::{FLOATS, Spawner, effort, engine, engines, report_skipped, sample};

const SCRATCH_F32S: usize = Scratch::MAX_BYTES_PER_THREAD / size_of::<f32>();

/// Checks a case on the calling thread and on three, if the effort allows for it.
fn check_large(what: &str, case: Case) {
    if effort() < 50 {
        return report_skipped(&format!("at this effort: {what}"));
    }
    case.check(engine(), None);
    case.check(engine(), Some(&Spawner::new(3)));
}

#[test]
fn staged_rows_may_be_too_long_for_one_window() {
    let case = Case { activations: Lay::COLUMNS, ..Case::new(70, SCRATCH_F32S / 64 + 7, 67) };
    check_large("staged rows longer than a window", case);
}

#[test]
fn one_staged_row_may_exceed_scratch() {
    let case = Case { api: Api::Matmul, activations: Lay::SCATTERED, ..Case::new(2, SCRATCH_F32S + 7, 1) };
    check_large("a staged row longer than scratch", case);
}

#[test]
fn staged_tokens_may_exceed_scratch() {
    let case = Case { activations: Lay::COLUMNS, ..Case::new(5, 100, SCRATCH_F32S / 100 + 7) };
    check_large("more staged tokens than scratch holds", case);
}

#[test]
fn staged_sums_may_exceed_scratch_and_span_segments() {
    let repeated = Lay { direction: 0, ..Lay::ROWS };
    let case = Case { beta: 1.0, activations: repeated, ..Case::new(17, 1100, 6000) };
    check_large("more staged sums than scratch holds", case);
}

#[test]
fn extraction_and_staging_combine_over_several_segments() {
    let lays = [Lay::SCATTERED, Lay::ROWS, Lay::COLUMNS];
    let all = lays.into_iter().flat_map(|weights| FLOATS.map(|data| (weights, data)));
    for (weights, data) in sample(all) {
        let case = Case {
            data,
            api: Api::Matmul,
            weights,
            activations: Lay::SCATTERED,
            output: Lay::SCATTERED,
            beta: -0.7,
            steps: vec![Op::Add(Kind::PerColumn), Op::Mul(Kind::PerRow), Op::Relu],
            ..Case::new(75, 2100, 15)
        };
        for engine in engines() {
            case.check(&Engine::new(engine.host().with_caches(Caches { l1: 1, l2: 1, l3: 1 })).unwrap(), None);
        }
    }
}
