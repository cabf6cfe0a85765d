//! Convolution and pooling.

pub mod case;
mod convolutions;
pub mod depthwise;
mod errors;
mod large_windows;
pub mod pooling;
mod same_bits;
pub mod tensor;
