//! The one GEMM loop nest around the microkernels, for every type and ISA. It owns cache blocking, edges and staging.
//!
//! ```text
//! for each task: a batch item, a block of tokens and a block of features       blocks.rs
//!   for each segment of the depth                                              nest.rs
//!     find the weights, or extract them; find the activations, or stage or gather them
//!     for each region of equal tiles: call the kernel                          calls.rs
//!     after each section of a very deep product: move the sums to totals       sections.rs
//!     after the last segment: apply the epilogue
//! ```
//!
//! `schedule.rs` settles the kernel and the segments, and `schedules.rs` remembers them. `group.rs` runs several nests
//! on activations that all threads stage together.

mod blocks;
mod calls;
mod gather;
mod group;
mod nest;
mod schedule;
mod schedules;
mod sections;

pub(crate) use self::blocks::{Blocks, MAX_SCRATCH_BYTES, Needs};
pub(crate) use self::calls::{Addresses, DirectCalls, JobOptions, Multiplier, for_each_call};
pub(crate) use self::gather::{Capacity, Gather, Wanted};
pub(crate) use self::group::{GroupPlan, MAX_NEST_BYTES, Member, Staging};
pub(crate) use self::nest::{Held, Nest};
pub(crate) use self::schedule::{Geometry, Schedule};
pub(crate) use self::schedules::{Prepared, Schedules};
use crate::epilogue::{BiasClamp, Sums};
use crate::view::{RawMatrix, RawWeights, Room};

/// One product's three matrices.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub weights: RawWeights<'a>,
    /// A row for each token: of elements, or of bytes if they are in a rounded form. Empty if they are gathered.
    pub activations: RawMatrix<'a>,
    /// A row for each token. Empty if the call places staged sums itself.
    pub output: RawMatrix<'a>,
}

/// The typed side of a call, as the driver sees it.
pub(crate) trait Call: Sync {
    fn operands(&self, item: usize) -> Operands<'_>;

    /// What kernels apply before the epilogue. There may be one only if the schedule [takes it](Schedule::takes_bias).
    fn bias(&self, _item: usize) -> BiasClamp<'_> {
        BiasClamp::default()
    }

    /// Where the activations come from, if they lie in no matrix.
    fn gather(&self) -> Option<&dyn Gather> {
        None
    }

    /// Applies the epilogue and stores the block. `workspace` is that in which its activations were gathered.
    fn finish(&self, block: &mut Sums<'_>, workspace: Room<'_>);
}
