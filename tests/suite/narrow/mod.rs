//! `f16`, `bf16`, integer and block-quantised weights.

#[cfg(feature = "full")]
mod errors;
#[cfg(feature = "f16")]
mod f16_sums;
#[cfg(feature = "full")]
mod faults;
#[cfg(feature = "full")]
mod packing;
mod products;
mod same_bits;
