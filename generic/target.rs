//! Where generic bodies become machine code for one instruction set.

use crate::inventory::{Entry, Job, Proof, Tile};
use crate::isa::IsaSet;

/// Code to be compiled for some [`Target`]. All that it calls must be `#[inline(always)]`, and free of closures around
/// vector operations, or it loses the target's features.
pub(crate) trait Body {
    type Job;

    /// # Safety
    /// The CPU must have the instructions of the body's vector type, and the pointers must be valid for the job.
    unsafe fn run(job: &Self::Job, first: *const u8, second: *const u8, output: *mut u8);
}

/// A set of features that code is compiled with. Declared by `target!`.
pub(crate) trait Target {
    const NEEDS: IsaSet;
    const PROOF: Proof;

    /// # Safety
    /// The CPU must have [`Target::NEEDS`], and the pointers must be valid for the job.
    unsafe extern "C" fn run<B: Body>(job: &B::Job, first: *const u8, second: *const u8, output: *mut u8);
}

/// Kernel bodies that differ only in their tile.
pub(crate) trait Family {
    /// The features in one vector.
    const LANES: usize;
    /// Tiles of up to this many vectors are only ever the edge of a wider row, so a job has one across.
    const EDGE_VECTORS: usize = 0;
    /// Whether a taller tile would gain nothing, so that the code for one token serves all.
    const ONE_TOKEN: bool = false;
    type Body<const VECTORS: usize, const TOKENS: usize>: Body<Job = Job>;

    /// The code for a tile that is narrower than one vector, if the family has its own for that.
    fn narrow<T: Target, const TOKENS: usize>(_features: usize) -> Option<Entry<Job>> {
        None
    }
}

/// A [`TileEntry`](crate::inventory::TileEntry) with a function for each tile up to `VECTORS` by `TOKENS`.
/// Rows of one family share the functions that they have in common.
pub(crate) fn tiles<T: Target, F: Family, const VECTORS: usize, const TOKENS: usize>(tile: Tile) -> Entry<Job> {
    const { assert!(F::EDGE_VECTORS < VECTORS && VECTORS <= 8 && TOKENS <= 8) };
    macro_rules! by_tokens {
        ($($count:literal)*) => {{
            $(if const { $count < TOKENS } && tile.tokens == $count {
                return of_height::<T, F, VECTORS, $count>(tile.features);
            })*
            of_height::<T, F, VECTORS, TOKENS>(tile.features)
        }};
    }
    if const { F::ONE_TOKEN } { of_height::<T, F, VECTORS, 1>(tile.features) } else { by_tokens!(1 2 3 4 5 6 7) }
}

fn of_height<T: Target, F: Family, const VECTORS: usize, const TOKENS: usize>(features: usize) -> Entry<Job> {
    if let Some(narrow) = F::narrow::<T, TOKENS>(features) {
        return narrow;
    }
    macro_rules! by_vectors {
        ($($count:literal)*) => {$(
            if const { $count < VECTORS } && features <= $count * F::LANES {
                return T::run::<F::Body<$count, TOKENS>>;
            }
        )*};
    }
    by_vectors!(1 2 3 4 5 6 7);
    T::run::<F::Body<VECTORS, TOKENS>>
}
