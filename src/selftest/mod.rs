//! Checks rows against one scalar reference, bit for bit, on the CPU that is running.
//!
//! The cases come from the row itself, so other crates' rows are checked like the built-in ones. All NaNs count as
//! equal, as do both zeros. Only hardware `bf16` sums, [activations](approximation), softmax and norms have a
//! [tolerance](Expected::tolerance).
//!
//! Each check returns the number of cases that passed. It also runs a row that is
//! [unproven](crate::inventory::Proof::Unproven), since this is how a row gets its proof, and asks the operating
//! system for any permission that the row needs.
//!
//! ```
//! use millstone::{Engine, selftest};
//!
//! let engine = Engine::native()?;
//! for kernel in engine.dispatcher().runnable() {
//!     println!("{}: {} cases", kernel.name, selftest::check_kernel(engine, kernel)?);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod approximation;
mod attention;
mod conversion;
mod convolve;
mod extractor;
mod f16_sums;
mod kernel;
mod matrix;
mod narrow;
mod reference;
mod rescale;
mod routine;
mod rowwise;
mod sample;
mod weights;
mod window;
mod winograd;

use alloc::string::String;
use core::fmt;

pub use self::approximation::approximation;
#[cfg(modelled)]
pub(crate) use self::f16_sums::f16_mul_add;
pub use self::sample::Expected;
// Random weights of any format, which the integration tests share with the checks here.
#[doc(hidden)]
pub use self::sample::Sample;
use crate::dispatch::Reason;
use crate::inventory::{Code, Extractor, Kernel, Operation, Routine, Row, Spec};
use crate::{DataType, Engine, Error, Format};

/// Runs products on a kernel of the engine's inventory: every edge tile, depth remainders and several segments.
pub fn check_kernel(engine: &Engine, kernel: &'static Kernel) -> Result<usize, Failure> {
    check(engine, kernel, |_| match kernel.packing.format {
        Format::F32 => kernel::check::<f32>(engine, kernel),
        Format::F64 => kernel::check::<f64>(engine, kernel),
        _ => narrow::check_kernel(engine, kernel),
    })
}

/// Checks the panels that an extractor writes, with their padding, and that it writes nothing else.
pub fn check_extractor(engine: &Engine, extractor: &'static Extractor) -> Result<usize, Failure> {
    // SAFETY: `check` gives only entries that this CPU can run, and the type is the extractor's.
    check(engine, extractor, |entry| unsafe {
        extractor.validate()?;
        match extractor.from.format {
            Format::F32 => extractor::check::<f32>(extractor, entry),
            Format::F64 => extractor::check::<f64>(extractor, entry),
            _ => narrow::check_extractor(engine, extractor, entry),
        }
    })
}

/// Checks a routine at every length of a few vectors, with each kind of stride, and in place.
pub fn check_routine(engine: &Engine, routine: &'static Routine) -> Result<usize, Failure> {
    // SAFETY: `check` gives only entries that this CPU can run, and the type is the routine's.
    check(engine, routine, |code| unsafe {
        routine.validate()?;
        match (code.0, routine.data) {
            (Code::Attend(entry), _) => attention::check(routine, entry),
            (Code::Convolve(entry), _) => convolve::check(routine, entry),
            (Code::Rescale(entry), _) => rescale::check(entry),
            (Code::Sweep(entry), _) => window::check_sweep(routine, entry),
            (Code::Planes(entry), _) => window::check_planes(routine, entry),
            (Code::Winograd(entry), _) => winograd::check(routine, entry),
            (Code::Pass(entry), _) if routine.operation == Operation::AddClamp => window::check_add_clamp(entry),
            (Code::Normalize(entry), _) => rowwise::check_norm(routine.operation, entry),
            (Code::Rotate(entry), _) => rowwise::check_rotary(routine.operation, entry),
            (Code::Pass(entry), DataType::F64) => routine::check::<f64>(routine, entry),
            (Code::Pass(entry), _) => routine::check::<f32>(routine, entry),
        }
    })
}

fn check<S: Spec>(
    engine: &Engine,
    row: &Row<S>,
    cases: impl FnOnce(S::Entry) -> Result<usize, Cause>,
) -> Result<usize, Failure> {
    let entry = engine.dispatcher().check_row(row, true).and_then(|()| row.entry().ok_or(Reason::NotBuilt));
    entry.map_err(Cause::NotRunnable).and_then(cases).map_err(|cause| Failure { row: row.name(), cause })
}

/// A row that did not pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The row's name.
    pub row: &'static str,
    /// What went wrong.
    pub cause: Cause,
}

/// Why a row did not pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Cause {
    /// This CPU or this build cannot run it.
    NotRunnable(Reason),
    /// Dispatch passes over the kernel even when it is forced.
    NotChosen(Reason),
    /// The library refused a case.
    Refused(Error),
    /// The first wrong element of a case, by row and column. One that has neither lies outside the output.
    Wrong { case: String, at: Option<(usize, usize)>, expected: f64, found: f64 },
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ", self.row)?;
        match &self.cause {
            Cause::NotRunnable(reason) => write!(f, "cannot run here: it {reason}"),
            Cause::NotChosen(reason) => write!(f, "is passed over even when forced: {reason}"),
            Cause::Refused(error) => write!(f, "cannot be checked: {error}"),
            Cause::Wrong { case, at: Some((row, col)), expected, found } => {
                write!(f, "is wrong at {case}: row {row}, column {col} is {found:?}, not {expected:?}")
            }
            Cause::Wrong { case, found, .. } => write!(f, "is wrong at {case}: it wrote {found:?} outside its output"),
        }
    }
}

impl core::error::Error for Failure {}
