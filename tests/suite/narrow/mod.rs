//! `f16`, `bf16`, integer and block-quantised weights.

mod errors;
#[cfg(feature = "f16")]
mod f16_sums;
mod faults;
mod packing;
mod products;
mod same_bits;
