//! Strided views of the caller's memory: the typed ones of the API, and the one raw view that operators work on.

mod matrix;
#[cfg(feature = "ndarray")]
mod ndarray;
mod raw;
mod room;
mod spec;
mod tensor;
mod weights;

pub(crate) use self::matrix::{Axis, Extent};
pub use self::matrix::{MatMut, MatRef, Shape};
pub(crate) use self::raw::{Raw, RawMatrix, RawShape, require};
pub(crate) use self::room::{Regions, Room, staged_stride};
pub use self::spec::TensorSpec;
pub(crate) use self::tensor::{Axes, BatchDims, MAX_RANK, NO_BATCH, count_of};
pub use self::tensor::{TensorMut, TensorRef};
pub(crate) use self::weights::{RawWeights, WeightShape};
