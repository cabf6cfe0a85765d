//! The pages of the manual whose programs run as doctests.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/guide.md")]
mod guide {}

#[cfg(any(unix, windows))]
#[doc = include_str!("../docs/saved-weights.md")]
mod saved_weights {}

#[doc = include_str!("../docs/from-tract-linalg.md")]
mod from_tract_linalg {}

#[doc = include_str!("../docs/architectures.md")]
mod architectures {}
