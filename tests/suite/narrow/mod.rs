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
#[cfg(all(feature = "half", feature = "i8", feature = "q4_0", feature = "q8_0"))]
mod sources;
