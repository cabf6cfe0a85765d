//! `f16`, `bf16`, integer and block-quantised weights.

mod errors;
mod faults;
mod packing;
mod products;
mod same_bits;
