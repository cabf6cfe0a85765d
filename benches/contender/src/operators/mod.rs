//! millstone behind `benches/operators/native/operator.h`, with one file for each family of operators.

mod abi;
mod attention;
mod conv;
mod routines;

use millstone::Pool;

use self::abi::{Job, Operator};

/// Makes the job of an operator if it is one of the family's. All that a user would do only once is done here.
type Family = fn(&'static Operator, Option<&'static Pool>) -> Option<Job>;

const FAMILIES: &[Family] = &[attention::prepare, conv::prepare, routines::prepare];

#[unsafe(no_mangle)]
extern "C" fn operator_prepare(operator: &'static Operator) -> Option<Box<Job>> {
    FAMILIES.iter().find_map(|prepare| prepare(operator, crate::pool(operator.threads))).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn operator_run(job: &mut Job) {
    job();
}
