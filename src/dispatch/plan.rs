//! Plans, as they are shown.

use alloc::vec::Vec;
use core::fmt;

use super::{Choice, Reason};
use crate::executor::Tasks;
use crate::inventory::{Kernel, Query, Routine};

/// What a call runs. It is read off the plan that the call executes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlanSummary {
    /// The name of the algorithm, or of the [back end](crate::backend::Backend).
    pub algorithm: &'static str,
    /// Whether it computes the transposed product, in which weights and activations exchange roles.
    pub is_transposed: bool,
    /// Its kernel, packing and extractor, unless a routine makes its sums.
    pub choice: Option<Choice>,
    /// That routine.
    pub routine: Option<&'static Routine>,
    /// Its blocks and threads.
    pub blocking: Blocking,
}

impl PlanSummary {
    pub(crate) fn on_kernel(algorithm: &'static str, choice: Choice, blocking: Blocking) -> Self {
        Self { algorithm, is_transposed: false, choice: Some(choice), routine: None, blocking }
    }

    pub(crate) fn on_routine(algorithm: &'static str, routine: Option<&'static Routine>, blocking: Blocking) -> Self {
        Self { algorithm, is_transposed: false, choice: None, routine, blocking }
    }
}

/// How a call is cut up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blocking {
    /// The sides of the work, each with that of a block.
    pub sides: Vec<Side>,
    /// The blocks that threads share out.
    pub tasks: usize,
    /// The threads that it uses.
    pub threads: usize,
    /// The scratch that each of them needs.
    pub scratch_bytes: usize,
}

/// One side of a call's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Side {
    /// What it counts, such as `features` or `rows`.
    pub name: &'static str,
    /// Its whole length.
    pub total: usize,
    /// The most that one block has of it.
    pub block: usize,
}

impl Blocking {
    pub(crate) fn of<const N: usize>(names: [&'static str; N], tasks: &Tasks<N>) -> Self {
        let (count, scratch_bytes) = (tasks.count(), tasks.scratch);
        let blocking =
            Self { sides: Vec::new(), tasks: count, threads: tasks.threads.min(count).max(1), scratch_bytes };
        (0..N).fold(blocking, |blocking, side| blocking.with(names[side], tasks.totals[side], tasks.block[side]))
    }

    /// With one more side, which each task goes through a block at a time.
    pub(crate) fn with(mut self, name: &'static str, total: usize, block: usize) -> Self {
        self.sides.push(Side { name, total, block: block.min(total) });
        self
    }

    /// The side of this name.
    pub fn side(&self, name: &str) -> Option<Side> {
        self.sides.iter().copied().find(|side| side.name == name)
    }
}

impl fmt::Display for Blocking {
    /// The sides that are longer than 1, such as `64 of 4096 features, 12 tokens`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for Side { name, total, block } in self.sides.iter().filter(|side| side.total != 1) {
            f.write_str(core::mem::replace(&mut separator, ", "))?;
            if block < total {
                write!(f, "{block} of ")?;
            }
            write!(f, "{total} {name}")?;
        }
        if separator.is_empty() { f.write_str("one element") } else { Ok(()) }
    }
}

/// A plan, with its reasons.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExplainedPlan {
    /// What would run.
    pub plan: PlanSummary,
    /// Its modelled cost over all threads, in cycles of one core. A back end has none.
    pub cycles: Option<f64>,
    /// Every other algorithm and back end of the operator, those that came closest first.
    pub algorithms: Vec<(&'static str, Loss)>,
    /// What was asked to find its kernel, if it has one.
    pub query: Option<Query>,
    /// Every other declared kernel, those that came closest first.
    pub kernels: Vec<(&'static Kernel, Reason)>,
}

/// Why an algorithm or a back end was not chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Loss {
    /// It does not apply, for this reason.
    Declined(&'static str),
    /// A back end or a forced row comes first.
    Overruled,
    /// It is modelled at this many cycles, which is no fewer than the winner's.
    Costlier(f64),
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Declined(why) => f.write_str(why),
            Self::Overruled => f.write_str("a back end or a forced row comes first"),
            Self::Costlier(cycles) => write!(f, "is modelled at {} cycles", *cycles as u64),
        }
    }
}
