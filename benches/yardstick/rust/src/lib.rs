//! The Rust peers: tract-linalg, rten-gemm and faer.

#[path = "../../../contender/src/operators/abi.rs"]
mod abi;
#[path = "../../../contender/src/case.rs"]
mod case;
mod faer;
mod rten;
mod tract;
mod tract_routines;

use abi::Job;
use case::Case;

#[unsafe(no_mangle)]
extern "C" fn yard_prepare(case: &'static Case) -> Option<Box<Job>> {
    let job = match case.contender() {
        "tract" => tract::prepare(case),
        "rten" => rten::prepare(case),
        "faer" => faer::prepare(case),
        _ => None,
    };
    job.map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn yard_run(job: &mut Job) {
    job()
}
